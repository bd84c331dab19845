"""Trains a Python model on the engine at each stage, and compares it with PyTorch's AdamW on the CPU."""

import copy
import sys

import shardscope.torch
import torch
from torch import nn

shardscope.torch.init_distributed()
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.manual_seed(0)
start = nn.Sequential(*(nn.Sequential(nn.Linear(33, 33), nn.Tanh()) for _ in range(4)))
batches = torch.randn(6, ranks, 4, 33)
adam = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}

expected = copy.deepcopy(start)
optimizer = torch.optim.AdamW(expected.parameters(), **adam)
for batch in batches:
    optimizer.zero_grad()
    expected(batch).square().mean().backward()
    optimizer.step()

for stage in range(4):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": adam},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1500, "stage3_param_persistence_threshold": 50},
    }
    ends = []
    for resumes in (False, True):
        engine, *_ = shardscope.torch.initialize(model=copy.deepcopy(start), config=config)
        if resumes:
            engine.load_checkpoint(f"{sys.argv[1]}/{stage}")
        for batch in batches[engine.global_steps:]:
            engine.backward(engine(batch[rank].to(engine.device)).square().mean())
            engine.step()
            if engine.global_steps == 3:
                engine.save_checkpoint(f"{sys.argv[1]}/{stage}", background=True)
        engine.wait_for_checkpoint()
        engine.destroy()
        ends.append(engine.module.cpu().state_dict())
    torch.testing.assert_close(ends[0], expected.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(ends[1], ends[0], atol=0, rtol=0)
