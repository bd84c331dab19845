"""The real Lightning Trainer on CPU ranks, as the judge of checkpoint code.

`save` trains for three steps, and writes ModelCheckpoint's file or folder and expected.pt, whose values come from the
live run. `resume` fails unless `Trainer.fit(ckpt_path=...)` ends up holding exactly those values, and trains on.

Only device selection is patched. Ranks talk over loopback.
"""

import logging
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import deepspeed
import hf_oracle
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

SAVED_STEP, LAST_STEP, VOCABULARY = 3, 5, 37


@dataclass
class Job:
    case: Path
    # This is ddp, zero1, zero2, zero3, fsdp-full, fsdp-sharded, parallel-full or parallel-sharded.
    strategy: str
    ranks: int = 2
    width: int = 6
    layers: int = 2
    precision: str = "32-true"
    # The groups of weights and of biases each get an optimizer of their own.
    two_optimizers: bool = False


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Many of its parameters have one shape, so that a wrong order raises no error."""

    def __init__(self, width, layers):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.register_buffer("calls", torch.tensor([16777217]))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return ds_oracle.token_loss(self.head(self.blocks(self.embed(tokens))), tokens.roll(1, 1))


def groups_of(model):
    return [[(name, p) for name, p in model.named_parameters() if name.endswith(end)] for end in ("weight", "bias")]


class Module(lightning.LightningModule):
    def __init__(self, width, layers, two_optimizers=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(width, layers)
        self.automatic_optimization = not two_optimizers

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (*self.net.blocks, self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        loss = self.net(tokens)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        return loss

    def configure_optimizers(self):
        groups = [{"params": [p for _, p in group], "weight_decay": decay}
                  for group, decay in zip(groups_of(self), (0.1, 0), strict=True)]
        optimizers = [torch.optim.AdamW(own, lr=1e-2)
                      for own in ([groups] if self.automatic_optimization else [groups[:1], groups[1:]])]
        return optimizers, [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(each, 0.5), "interval": "step"}
                            for each in optimizers]


class Counter(lightning.Callback):
    tokens = 0

    def on_train_batch_start(self, trainer, module, batch, index):
        self.tokens += batch.numel()

    def state_dict(self):
        return {"tokens": self.tokens}

    def load_state_dict(self, state):
        self.tokens = state["tokens"]


def live_tensors(trainer, job):
    if job.strategy.startswith("zero"):
        return hf_oracle.deepspeed_state(trainer.strategy.model)
    module, states = trainer.lightning_module, {}
    if job.strategy.startswith("fsdp"):
        wrapper = trainer.strategy.model
        with FullyShardedDataParallel.summon_full_params(wrapper):
            values = {name: p.detach().clone() for name, p in wrapper.named_parameters()}
        for optimizer in trainer.optimizers:
            states |= FullyShardedDataParallel.optim_state_dict(wrapper, optimizer)["state"]
    else:
        values = {name: p.detach() for name, p in module.named_parameters()}
        for optimizer in trainer.optimizers:
            states |= {name: optimizer.state[p] for name, p in module.named_parameters() if p in optimizer.state}
    values |= {f"optimizer.{key}.{name}": state[key] for name, state in states.items() for key in ds_oracle.MOMENTS}
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in values.items()}


def live_progress(trainer):
    optimizers = [getattr(each, "optimizer", each) for each in trainer.optimizers]
    return {"step": trainer.global_step, "epoch": trainer.current_epoch,
            "batches": trainer.fit_loop.epoch_loop.batch_progress.total.ready,
            "callback": next(each.tokens for each in trainer.callbacks if isinstance(each, Counter)),
            "buffer": trainer.lightning_module.net.calls.item(),
            "schedulers": [each.scheduler.last_epoch for each in trainer.lr_scheduler_configs],
            "groups": [(g["lr"], g["weight_decay"]) for each in optimizers for g in each.param_groups],
            "adam_steps": {int(state["step"]) for each in optimizers for state in each.state.values() if state}}


class Judge(lightning.Callback):
    def __init__(self, job, resumes):
        self.job, self.resumes = job, resumes

    def on_train_start(self, trainer, module):
        if self.resumes:
            expected = torch.load(self.job.case / "expected.pt")
            assert live_progress(trainer) == expected["progress"], (live_progress(trainer), expected["progress"])
            torch.testing.assert_close(live_tensors(trainer, self.job), expected["tensors"], rtol=0, atol=0)
        else:
            module.net.calls += 2

    def on_train_batch_end(self, trainer, *_):
        if not self.resumes and trainer.global_step == trainer.max_steps:
            expected = {"tensors": live_tensors(trainer, self.job), "progress": live_progress(trainer)}
            if trainer.is_global_zero:
                torch.save(expected, self.job.case / "expected.pt")


class StartedRanks(LightningEnvironment):
    creates_processes_externally = True


class FSDPOnCPU(strategies.FSDPStrategy):
    """Lightning allows a subclass to run without a GPU."""


def override(kind, **arguments):
    make = kind.__init__
    kind.__init__ = lambda *args, **own: make(*args, **own | arguments)


def choose_the_cpu():
    """Lightning's DeepSpeed strategy and FSDP ask for a GPU, although both run without one."""
    strategies.deepspeed.CUDAAccelerator = CPUAccelerator
    strategies.deepspeed._validate_device_index_selection = lambda _: None
    select = deepspeed.DeepSpeedEngine._set_distributed_vars
    deepspeed.DeepSpeedEngine._set_distributed_vars = lambda engine, _: select(engine, None)
    override(FullyShardedDataParallel, device_id=torch.device("cpu"))
    # FSDP frees or reuses a buffer once it has offloaded it, which on the CPU makes no copy.
    override(fsdp.FullStateDictConfig, offload_to_cpu=False)
    override(fsdp.FullOptimStateDictConfig, offload_to_cpu=False)
    # This oracle's files must load under PyTorch's default, which is weights_only.
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def strategy_of(job):
    name, _, form = job.strategy.partition("-")
    if name == "fsdp":
        return FSDPOnCPU(state_dict_type=form, auto_wrap_policy={Block})
    if name == "parallel":
        return strategies.ModelParallelStrategy(job.ranks, 1, save_distributed_checkpoint=form == "sharded")
    if name == "ddp":
        return strategies.DDPStrategy()
    return strategies.DeepSpeedStrategy(stage=int(name[-1]), initial_scale_power=ds_oracle.SCALE_POWER,
                                        **hf_oracle.BUCKETS)


def fit(job, work, checkpoint, *callbacks):
    choose_the_cpu()
    torch.manual_seed(1 if checkpoint else 0)
    updates = 2 if job.two_optimizers else 1
    saver = ModelCheckpoint(work, every_n_train_steps=SAVED_STEP * updates)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=job.ranks, strategy=strategy_of(job), plugins=[StartedRanks()],
        precision=job.precision, max_steps=(LAST_STEP if checkpoint else SAVED_STEP) * updates, logger=False,
        callbacks=[Counter(), Judge(job, bool(checkpoint)), saver, *callbacks], enable_progress_bar=False,
        enable_model_summary=False, default_root_dir=work)
    tokens = torch.randint(VOCABULARY, (240, 8), generator=torch.Generator().manual_seed(0))
    trainer.fit(Module(job.width, job.layers, job.two_optimizers), torch.utils.data.DataLoader(tokens, batch_size=2),
                ckpt_path=checkpoint)
    assert trainer.global_step == trainer.max_steps


def save(job):
    """Returns the checkpoint."""
    job.case.mkdir(parents=True, exist_ok=True)
    ds_oracle.launch(job.ranks, fit, job, job.case / "checkpoints", None)
    return next((job.case / "checkpoints").iterdir())


def resume(job, checkpoint):
    with tempfile.TemporaryDirectory() as work:
        ds_oracle.launch(job.ranks, fit, job, work, checkpoint)


def fabric_rank(job, checkpoint):
    choose_the_cpu()

    class Strategy(lightning.fabric.strategies.FSDPStrategy):
        pass

    fabric = lightning.Fabric(accelerator="cpu", devices=job.ranks, strategy=Strategy(auto_wrap_policy={Block}),
                              plugins=[StartedRanks()])
    fabric.launch()
    torch.manual_seed(1 if checkpoint else 0)
    model = fabric.setup_module(Net(job.width, job.layers))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    state = {"policy": model, "adam": optimizer, "iter_num": 0, "scheduler": {}}
    if checkpoint:
        fabric.load(checkpoint, state)
    else:
        fabric.backward(model(torch.randint(VOCABULARY, (2, 8))))
        optimizer.step()
        state |= {"iter_num": 1, "scheduler": {"last_epoch": 1}}
        fabric.save(job.case / "step-1", state)
    wrapper = model._forward_module
    live = [wrapper.state_dict(), FullyShardedDataParallel.optim_state_dict(wrapper, optimizer.optimizer)["state"],
            state["iter_num"], state["scheduler"]]
    if checkpoint:
        torch.testing.assert_close(live, torch.load(job.case / "expected.pt"), rtol=0, atol=0)
    elif dist.get_rank() == 0:
        torch.save(live, job.case / "expected.pt")


def run_fabric(job, checkpoint=None):
    """Fabric saves FSDP's sharded state as step-1 under keys of the user's, or loads such a checkpoint."""
    ds_oracle.launch(job.ranks, fabric_rank, job, checkpoint)
