"""What the kernels are timed against: the same work in PyTorch. Each function returns one step of it."""

import statistics

import torch


def compression(count, device):
    momentum, error = torch.randn(count, device=device), torch.randn(count, device=device)
    places = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8, device=device)

    def step():
        error.add_(momentum)
        scale = error.norm() / count**0.5
        positive = error >= 0
        error.sub_(torch.where(positive, scale, -scale))
        return scale, (positive.view(torch.uint8).view(-1, 8) * places).sum(1, dtype=torch.uint8)

    return step


def adamw(count, device):
    master = torch.randn(count, device=device)
    master.grad = torch.empty_like(master)
    gradient, weights = torch.randn_like(master).bfloat16(), master.bfloat16()
    optimizer = torch.optim.AdamW([master], fused=True)

    def step():
        master.grad.copy_(gradient)
        optimizer.step()
        weights.copy_(master)

    return step


def seconds_of(peer, count):
    """The median of eleven steps after a first one, as gpu_kernels times its own."""
    step = peer(count, "cuda")
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        step()
        mark.record()
    torch.cuda.synchronize()
    del step
    torch.cuda.empty_cache()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])) / 1000
