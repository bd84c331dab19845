"""The real torchtitan and PyTorch's distributed checkpoint (DCP) on CPU ranks, as judges of checkpoint code.

torchtitan's own CheckpointManager saves and loads its own optimizer, scheduler and EMA containers. The model is ours,
and `Progress` and `Loader` stand in for its Trainer and its Grain data loader, with their keys.

A save also writes expected.pt, whose values come from the live run. A load fails unless it ends up holding exactly
those values, and trains on. Ranks talk over loopback.
"""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import ds_oracle
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import EMA, AdamW, LRSchedulersContainer, OptimizersContainer

SAVED_STEP = 2


@dataclass
class Job:
    case: Path
    # These are the sizes of the mesh. Without `shard`, every rank holds plain tensors.
    replicate: int = 1
    shard: int | None = 2
    tp: int = 1
    pp: int = 1
    width: int = 6
    layers: int = 2
    ema: bool = False

    @property
    def data_ranks(self):
        return self.replicate * (self.shard or 1)

    @property
    def ranks(self):
        return self.data_ranks * self.tp * self.pp


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, width + 4), nn.Linear(width + 4, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stage(nn.Module):
    """A pipeline stage keeps the global numbers of its layers. Here each trains on a loss of its own."""

    def __init__(self, job, stage):
        super().__init__()
        blocks = {str(index): Block(job.width) for index in range(job.layers)}
        self.layers = nn.ModuleDict({k: v for k, v in blocks.items() if int(k) * job.pp // job.layers == stage})

    def forward(self, x):
        for block in self.layers.values():
            x = block(x)
        return x.square().mean()


def parallel_model(job, seed):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    mesh = dist.init_device_mesh("cpu", (job.pp, job.replicate, job.shard or 1, job.tp),
                                 mesh_dim_names=("pp", "replicate", "shard", "tp"))
    torch.manual_seed(seed)
    model = Stage(job, mesh["pp"].get_local_rank())
    for block in model.layers.values() if job.tp > 1 else ():
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if job.shard:
        fully_shard(model, mesh=mesh["replicate", "shard"] if job.replicate > 1 else mesh["shard"])
    return model


def take_step(job, model, optimizer):
    model(torch.randn(3, job.width)).backward()
    optimizer.step()
    optimizer.zero_grad()


def full(value):
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def live_state(model, optimizers, averages=()):
    """Gathers the tensors and each parameter's settings from all stages."""
    tensors, settings = {}, {}
    for name, parameter in model.named_parameters():
        tensors[name] = full(parameter.detach())
        for optimizer in (each for each in optimizers if parameter in each.state):
            state = optimizer.state[parameter]
            tensors |= {f"optimizer.{key}.{name}": full(state[key]) for key in ds_oracle.MOMENTS}
            settings[name] = [state["step"].item(), *(optimizer.param_groups[0][k] for k in ("lr", "weight_decay"))]
        for average in averages:
            tensors |= {f"ema.state.{name}.ema_params.{key}": full(value)
                        for key, value in average.state[parameter]["ema_params"].items()}
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, (tensors, settings))
    return {key: {k: v for stage in stages for k, v in stage[at].items()}
            for at, key in enumerate(("tensors", "settings"))}


def keep_or_compare(job, live, compares):
    if compares:
        torch.testing.assert_close(live, torch.load(job.case / "expected.pt"), rtol=0, atol=0)
    elif dist.get_rank() == 0:
        job.case.mkdir(parents=True, exist_ok=True)
        torch.save(live, job.case / "expected.pt")


class Progress:
    def __init__(self):
        self.state = {"step": 0, "ntokens_seen": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


class Loader(Progress):
    def __init__(self, job, step):
        rank = dist.get_rank() // job.tp % job.data_ranks
        self.state = {"version": 1, "dp_world_size": job.data_ranks,
                      f"dp_rank_{rank}": {"parent": {"next_index": step * (rank + 7)}, "buffer": [rank] * step}}


def titan_rank(job, folder, resumes, excluded):
    model = parallel_model(job, seed=1 if resumes else 0)
    kinds = [AdamW.Config(pattern=r"norm|bias", weight_decay=0, fused=False), AdamW.Config(pattern=".*", fused=False)]
    optimizers = OptimizersContainer.Config(optimizers=kinds).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=5).build(optimizers=optimizers, training_steps=9)
    ema = EMA.Config(decays=[0.5]).build(model_parts=[model]) if job.ema else None
    progress, loader = Progress(), Loader(job, 0 if resumes else SAVED_STEP)
    config = CheckpointManager.Config(folder=str(folder), interval=SAVED_STEP, keep_latest_k=0,
                                      exclude_from_loading=list(excluded))
    manager = config.build(model_parts=[model], optimizers=optimizers, lr_schedulers=schedulers, ema=ema,
                           extra_states={"train_state": progress, "dataloader": loader}, sd_adapter=None)

    def train():
        take_step(job, model, optimizers)
        schedulers.step()
        progress.state = {"step": progress.state["step"] + 1, "ntokens_seen": progress.state["ntokens_seen"] + 3}
        if ema:
            ema.step(progress.state["step"])

    if resumes:
        assert manager.load()
        assert excluded or loader.state == Loader(job, SAVED_STEP).state
    else:
        for _ in range(SAVED_STEP):
            train()
        assert manager.save(SAVED_STEP)
    live = live_state(model, optimizers, ema or ()) | {"progress": progress.state, "schedule": schedulers.state_dict()}
    keep_or_compare(job, live, resumes)
    train()


def save_with_titan(job):
    """Returns the checkpoint."""
    ds_oracle.launch(job.ranks, titan_rank, job, job.case / "checkpoint", False, ())
    return job.case / f"checkpoint/step-{SAVED_STEP}"


def resume_with_titan(job, folder, excluded=()):
    """`folder` is the one that holds the steps."""
    ds_oracle.launch(job.ranks, titan_rank, job, folder, True, excluded)


def uncoordinated_rank(job, folder, resumes, own_seeds):
    model = parallel_model(job, seed=1 if resumes else 0)
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=1 if resumes else 1e-2)
    take_step(job, model, optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    seed = 5 + dist.get_rank() % own_seeds
    state |= {"seed": 0, "rng": torch.zeros(3)} if resumes else {"seed": seed, "rng": torch.full([3], float(seed))}
    if resumes:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert [state["seed"], *state["rng"].tolist()] == [seed] * 4
    else:
        dcp.save(state, checkpoint_id=folder, use_collectives=False)
    keep_or_compare(job, live_state(model, [optimizer]), resumes)
    take_step(job, model, optimizer)


def run_without_collectives(job, folder, resumes=False, own_seeds=1):
    """Saves or loads. The ranks hold `own_seeds` different values under one key, in turn."""
    ds_oracle.launch(job.ranks, uncoordinated_rank, job, folder, resumes, own_seeds)


def safetensors_rank(job, writers):
    model = parallel_model(job, seed=0)
    for name, options in writers.items():
        dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(job.case / name), **options))
    keep_or_compare(job, live_state(model, []), False)


def save_as_safetensors(job, writers):
    """`writers` maps the name of each folder to the options of its HuggingFaceStorageWriter."""
    ds_oracle.launch(job.ranks, safetensors_rank, job, writers)


def safetensors_reading_rank(job, folder):
    model = parallel_model(job, seed=1)
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    keep_or_compare(job, live_state(model, []), True)


def load_safetensors(job, folder):
    ds_oracle.launch(job.ranks, safetensors_reading_rank, job, folder)
