"""A user's DeepSpeed script. It is given its last step, and a step at which rank 1 is killed unless it has resumed."""

import os
import signal
import sys

import deepspeed
import deepspeed.comm.torch
import shardscope
import torch

last_step, fatal_step = map(int, sys.argv[-2:])
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Plain gloo needs no compiler.
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 8))
config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**4},
          "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
shardscope.watch(engine)
if resume := os.environ.get("SHARDSCOPE_RESUME"):
    engine.load_checkpoint(*os.path.split(resume))
while engine.global_steps < last_step:
    if engine.global_steps == fatal_step and engine.global_rank == 1 and not resume:
        os.kill(os.getpid(), signal.SIGKILL)
    # Every rank gets the same batch, so that the result does not depend on their number.
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(engine.global_steps))
    engine.backward((engine(inputs) - inputs).square().mean())
    engine.step()
    if engine.global_steps % 4 == 0:
        engine.save_checkpoint("saves")
print("ended after step", engine.global_steps)
