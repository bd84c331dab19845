#!/usr/bin/env python3
"""The real verl on CPU ranks, as the judge of per-rank FSDP files.

  verl_oracle.py CASE [--ranks 4] [--strategy fsdp] [--width 1024 --layers 16 --vocabulary 32000 --no-expected]

verl wraps the model, and its FSDPCheckpointManager saves CASE/global_step_3/actor. CASE/expected.safetensors gets the
values of the live run: NAME is the weight, and optimizer.exp_avg.NAME and optimizer.exp_avg_sq.NAME are Adam's moments.
A resuming job fails unless the manager loads exactly those values, and its next step gives what the saving run's gave.

Only device selection is patched. The `__init__.py` of two packages is not run, because it would import Ray and the data
loaders, which no checkpoint code uses. Ranks talk over loopback.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1",
                  VERL_PLATFORM="nvidia", VERL_USE_EXTERNAL_PLUGINS="none", VERL_LOGGING_LEVEL="ERROR")

for package in ("verl", "verl.utils.checkpoint"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))

import peft
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger
from verl.plugin.platform import get_platform
from verl.utils import fsdp_utils
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
from verl.utils.torch_functional import get_cosine_schedule_with_warmup

type(get_platform()).device_name = "cpu"

MOMENTS = ("exp_avg", "exp_avg_sq")
STEP = 3


@dataclass
class Job:
    case: Path
    # A job with a folder resumes from it, and one without saves.
    folder: Path | None = None
    strategy: str = "fsdp2"
    fsdp_size: int = -1
    tp: int = 1
    # Without a mesh, FSDP1 saves ShardedTensors, as it did in verl's first releases.
    mesh: bool = True
    use_orig_params: bool = False
    wrap_policy: dict | None = None
    lora: bool = False
    expected: bool = True
    # The folder has the random states of only this many of the saving run's ranks.
    random_states: int | None = None

    @property
    def saved(self):
        return self.case / f"global_step_{STEP}/actor"


def write_config(case, family="llama", **extra):
    """Few of these sizes divide by the number of ranks, and the keys have fewer rows than some runs have ranks."""
    sizes = {"vocab_size": 37, "hidden_size": 10, "intermediate_size": 14, "head_dim": 2, "num_hidden_layers": 2,
             "num_attention_heads": 5, "num_key_value_heads": 1, "max_position_embeddings": 32}
    config = transformers.AutoConfig.for_model(family, **sizes | extra)
    config.architectures = [transformers.AutoModelForCausalLM._model_mapping[type(config)].__name__]
    config.save_pretrained(case)


def new_model(job, seed):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(job.case),
                                                          dtype=torch.float32)
    if not job.lora:
        return model
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=6,
                                                      target_modules=["q_proj", "o_proj", "down_proj"]))


def mesh_of(job):
    world = dist.get_world_size()
    if job.tp > 1:
        return init_device_mesh("cpu", (world // job.tp, job.tp), mesh_dim_names=["fsdp", "tp"])
    if 0 < job.fsdp_size < world:
        return init_device_mesh("cpu", (world // job.fsdp_size, job.fsdp_size), mesh_dim_names=["ddp", "fsdp"])
    return init_device_mesh("cpu", (world,), mesh_dim_names=["fsdp"])


def wrap(job, model):
    mesh = mesh_of(job)
    if job.strategy == "fsdp":
        return FSDP(model, auto_wrap_policy=fsdp_utils.get_fsdp_wrap_policy(model, job.wrap_policy, job.lora),
                    device_id=torch.device("cpu"), device_mesh=mesh if job.mesh else None,
                    sharding_strategy=ShardingStrategy.FULL_SHARD if mesh.ndim == 1 else ShardingStrategy.HYBRID_SHARD,
                    use_orig_params=job.use_orig_params)
    if job.tp > 1:
        for layer in model.model.layers:
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            parallelize_module(layer.mlp, mesh["tp"], plan)
        mesh = mesh["fsdp"]
    for module in [*fsdp_utils._select_fsdp2_wrap_targets(model, model._no_split_modules), model]:
        fully_shard(module, mesh=mesh)
    return model


def joined_pieces(model, optimizer, weights):
    """On CPUs, FSDP1 would gather both moments into one buffer, and so give the second for the first."""
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, [optimizer.state.get(parameter) for parameter in model.parameters()])
    return {name: {moment: torch.cat([rank[index][moment] for rank in ranks if rank[index]]).view_as(weight)
                   for moment in MOMENTS} for index, (name, weight) in enumerate(weights.items())}


def live_values(model, optimizer):
    """PyTorch gathers these from the run's own memory."""
    if isinstance(model, FSDP):
        with FSDP.summon_full_params(model, writeback=False):
            values = {name.replace("_fsdp_wrapped_module.", ""): parameter.detach().clone()
                      for name, parameter in model.named_parameters()}
        if model._use_orig_params:
            states = joined_pieces(model, optimizer, values)
        else:
            states = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
        return values | {f"optimizer.{moment}.{name}": state[moment].clone()
                         for name, state in states.items() for moment in MOMENTS}
    values = {}
    for name, parameter in model.named_parameters():
        values[name] = parameter.full_tensor().detach()
        for moment in MOMENTS if optimizer.state.get(parameter) else ():
            # A loaded moment has the mesh of its file, and the parameter has the run's.
            values[f"optimizer.{moment}.{name}"] = DTensor.from_local(
                optimizer.state[parameter][moment].to_local(), parameter.device_mesh, parameter.placements,
                shape=parameter.shape, stride=parameter.stride()).full_tensor()
    return values


def require_equal(got, path, tolerance=0.0):
    want = load_file(path)
    wrong = [name for name in want.keys() | got.keys() if name not in got or name not in want
             or not torch.allclose(got[name], want[name], rtol=0, atol=tolerance)]
    assert not wrong, f"{len(wrong)} of {len(want)} tensors are wrong or missing, such as {wrong[0]}"


def run(job):
    model = wrap(job, new_model(job, seed=1 if job.folder else 0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, eps=1e-4, foreach=False)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=0, num_training_steps=10)
    manager = FSDPCheckpointManager(model, optimizer, scheduler)
    rank = dist.get_rank()

    def train(step):
        """Every rank gets the same batch, so that the result does not depend on their number."""
        tokens = torch.randint(37, (2, 8), generator=torch.Generator().manual_seed(step))
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def keep(name):
        values = live_values(model, optimizer)
        if rank == 0:
            save_file(values, job.case / name)

    if job.folder:
        manager.load_checkpoint(str(job.folder))
        facts = json.loads((job.case / "facts.json").read_text())
        assert torch.initial_seed() == 100 + rank % (job.random_states or facts["ranks"])
        assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (STEP, facts["lr"])
        require_equal(live_values(model, optimizer), job.case / "expected.safetensors")
        train(STEP)
        require_equal(live_values(model, optimizer), job.case / "next.safetensors", tolerance=1e-5)
        return
    for step in range(STEP if job.expected else 1):
        train(step)
    torch.manual_seed(100 + rank)
    manager.save_checkpoint(str(job.saved), global_step=STEP)
    if job.expected:
        if rank == 0:
            facts = {"ranks": dist.get_world_size(), "lr": optimizer.param_groups[0]["lr"]}
            (job.case / "facts.json").write_text(json.dumps(facts))
        keep("expected.safetensors")
        train(STEP)
        keep("next.safetensors")


def merged_by_verl(folder):
    """These are the steps of verl's model merger up to its state dict. The rest would want a tokenizer."""
    merger = FSDPModelMerger(ModelMergerConfig("merge", "fsdp", local_dir=str(folder),
                                               hf_model_config_path=str(folder / "huggingface")))
    world = merger._get_world_size()
    mesh, names = merger._extract_device_mesh_info(merger._load_rank_zero_state_dict(world), world)
    return merger._load_and_merge_state_dicts(world, *merger._calculate_shard_configuration(mesh, names), names)


def rank_main(rank, world, store, work, jobs):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    for job in jobs:
        work(job)
        dist.barrier()


def launch(ranks, *jobs, work=run):
    """The same processes do the jobs in turn, as verl's do for its actor and critic."""
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(rank_main, (ranks, f"{folder}/store", work, jobs), ranks, start_method="fork")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", type=Path)
    parser.add_argument("--strategy", choices=["fsdp", "fsdp2"], default="fsdp2")
    parser.add_argument("--expected", action=argparse.BooleanOptionalAction, default=True)
    for name, default in {"ranks": 2, "width": 10, "layers": 2, "vocabulary": 37}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    write_config(options.case, hidden_size=options.width, intermediate_size=3 * options.width,
                 num_attention_heads=1, head_dim=options.width, num_hidden_layers=options.layers,
                 vocab_size=options.vocabulary)
    launch(options.ranks, Job(options.case, strategy=options.strategy, expected=options.expected))


if __name__ == "__main__":
    main()
