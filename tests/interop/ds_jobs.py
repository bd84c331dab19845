"""Small real DeepSpeed jobs, for features that the oracle's models do not have. Call them from the oracle's ranks."""

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import deepspeed
import torch
import torch.distributed as dist
from torch import nn

launch = ds_oracle.launch


class Net(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.embed = nn.Embedding(37, width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.act = nn.GELU()
        self.down = nn.Linear(2 * width + 1, width)
        self.mix = nn.Linear(width, width, bias=False)
        self.lm_head = nn.Linear(width, 37)

    def forward(self, tokens):
        x = self.embed(tokens)
        return ds_oracle.token_loss(self.lm_head(self.mix(x + self.down(self.act(self.up(x))))), tokens.roll(1, 1))


def start(model, stage, dtype="bf16", lr=1e-2, zero=None, **config):
    config = {"train_micro_batch_size_per_gpu": 2, "steps_per_print": 10**6,
              "optimizer": {"type": "AdamW", "params": {"lr": lr, "torch_adam": True}},
              "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6,
                                    **(zero or {})},
              "bf16": {"enabled": dtype == "bf16"}, "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 4},
              **config}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]


def tokens_of(seed):
    return torch.randint(37, (2, 8), generator=torch.Generator().manual_seed(seed))


def train(engine, steps=2, data=0, loss_of=lambda engine, tokens: engine(tokens)):
    """Every rank gets the same batch, so that the result does not depend on their number."""
    for index in range(steps):
        loss = loss_of(engine, tokens_of(100 * data + index))
        engine.backward(loss)
        engine.step()
    return loss.item()


def seeded(seed, make, *arguments):
    torch.manual_seed(seed)
    return make(*arguments)


def keep(value, path):
    """Hands a value of rank 0 to the test."""
    if dist.get_rank() == 0:
        torch.save(value, path)


def shard(checkpoint, dp, mp=0):
    return next(checkpoint.rglob(f"*zero_pp_rank_{dp}_mp_rank_{mp:02}_optim_states.pt"))
