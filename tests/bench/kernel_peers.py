"""What the kernels are timed against: the same work in PyTorch. Calling an object does one step."""

import torch


class Compression:
    def __init__(self, count, device):
        self.momentum, self.error = torch.randn(count, device=device), torch.randn(count, device=device)
        self.places = torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8, device=device)

    def __call__(self):
        self.error.add_(self.momentum)
        scale = self.error.norm() / len(self.error) ** 0.5
        positive = self.error >= 0
        self.error.sub_(torch.where(positive, scale, -scale))
        return scale, (positive.view(torch.uint8).view(-1, 8) * self.places).sum(1, dtype=torch.uint8)


class AdamW:
    def __init__(self, count, device):
        self.master = torch.randn(count, device=device)
        self.master.grad = torch.empty_like(self.master)
        self.gradient, self.weights = torch.randn_like(self.master).bfloat16(), self.master.bfloat16()
        self.optimizer = torch.optim.AdamW([self.master], fused=True)

    def __call__(self):
        self.master.grad.copy_(self.gradient)
        self.optimizer.step()
        self.weights.copy_(self.master)
