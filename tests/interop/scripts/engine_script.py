"""A script as DeepSpeed's tutorials have it, with the one import changed."""

import argparse

import shardscope.torch as deepspeed
import torch

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--save")
arguments = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
inputs = torch.randn(192, 8)
data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
engine, _, loader, _ = deepspeed.initialize(args=arguments, model=model, model_parameters=model.parameters(),
                                            training_data=data)
assert torch.distributed.get_world_size() == 2
for values, targets in loader:
    engine.backward(torch.nn.functional.mse_loss(engine(values), targets))
    engine.step()
engine.save_checkpoint(arguments.save)
torch.distributed.destroy_process_group()
