"""A user's script for torchrun. It hangs on one rank for as long as the file that it is given exists."""

import os
import sys
import time

import shardscope
import torch
import torch.distributed as dist


def load_batch():
    while dist.get_rank() == 1 and os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    return torch.randn(16, 8)


def save(step):
    print("saving at", step)
    path = os.path.join(os.environ["SHARDSCOPE_CHECKPOINTS"], f"step-{step}.pt")
    if dist.get_rank() == 0:
        torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path)
    return path


dist.init_process_group("gloo")
os.write(2, f"hello from rank {dist.get_rank()}\n".encode())
layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())
watcher = shardscope.watch(model, optimizer, save=save)
for _ in range(20_000):
    inputs = load_batch()
    loss = (model(inputs) - inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    watcher.log(loss=loss)
    time.sleep(0.01)
