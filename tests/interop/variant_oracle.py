#!/usr/bin/env python3
"""Models of transformers under DeepSpeed's Ulysses, MiCS, ZeRO++, AutoTP and AutoEP, on CPU ranks.

  variant_oracle.py OUT RANKS '{"model": "mixtral", "ep": 2, "stage": 3}'

That trains two steps and writes OUT/checkpoint, with the model's config.json in it. OUT/live.pt has the engine's
masters and moments under the names of transformers, and the loss of the steps that follow. The JSON sets Run.

For benchmarks, add `"steps": 1, "live": false, "sizes": {"hidden_size": 768, "intermediate_size": 1536,
"num_hidden_layers": 8, "vocab_size": 32000}`.
"""

import dataclasses
import json
import re
import sys
from pathlib import Path

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed import utils as ds_utils
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.runtime.zero.mics import MiCS_Optimizer
from safetensors.torch import load_file
from transformers.utils import output_capturing

SIZES = dict(vocab_size=37, hidden_size=24, intermediate_size=22, num_hidden_layers=1, num_attention_heads=6,
             max_position_embeddings=16, tie_word_embeddings=False, pad_token_id=0, bos_token_id=1, eos_token_id=2)
EXPERTS = dict(num_key_value_heads=2, num_experts_per_tok=2, moe_intermediate_size=10, norm_topk_prob=True,
               num_hidden_layers=2)
MODELS = {
    "llama": dict(num_key_value_heads=3, attention_bias=True),
    "qwen3": dict(num_key_value_heads=3, head_dim=8, tie_word_embeddings=True),
    "phi3": dict(num_key_value_heads=3),
    "gpt_neox": dict(rotary_pct=1.0),
    "bloom": dict(tie_word_embeddings=True),
    "gpt2": dict(tie_word_embeddings=True, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "mixtral": dict(EXPERTS, num_local_experts=4),
    "qwen2_moe": dict(EXPERTS, num_experts=4, shared_expert_intermediate_size=6),
    "qwen3_moe": dict(EXPERTS, num_experts=4),
    "deepseek_v3": dict(EXPERTS, n_routed_experts=4, n_group=2, topk_group=1, first_k_dense_replace=1, q_lora_rank=8,
                        kv_lora_rank=8, qk_nope_head_dim=4, qk_rope_head_dim=4, v_head_dim=4, num_key_value_heads=6),
}


@dataclasses.dataclass(frozen=True)
class Run:
    model: str = "llama"
    stage: int = 2
    dtype: str = "bf16"
    # These are the sizes of AutoTP, AutoEP, Ulysses and MiCS's shard group. Zero turns each off.
    tp: int = 0
    ep: int = 0
    sp: int = 0
    mics: int = 0
    # Ulysses gets its groups from ALST, as under the Trainer, or from an mpu like Megatron-DeepSpeed's.
    mpu: str = "alst"
    # Releases that took the sequence rank for a model-parallel rank put it in the files' names.
    sequence_rank_in_names: bool = False
    # An optimizer that the script makes has experts and dense parameters in one group.
    own_optimizer: bool = False
    frozen: str = ""
    zero: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)
    sizes: dict = dataclasses.field(default_factory=dict)
    steps: int = 2
    live: bool = True

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def model_config(self):
        return transformers.AutoConfig.for_model(self.model, **SIZES | MODELS[self.model] | self.sizes)

    def new_model(self, seed):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(self.model_config(), experts_implementation="eager")
        if self.model == "gpt2":
            replace_conv1d(model)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (self.frozen and self.frozen in name))
        return model


def replace_conv1d(model):
    """AutoTP takes any matrix for a linear layer's, and GPT-2 keeps its own transposed."""
    for name, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            model.set_submodule(name, torch.nn.Linear(module.nx, module.nf))


class MegatronMpu:
    """It has a data-parallel group of its own beside the one that also spans the sequence ranks."""

    def __init__(self, size):
        world = dist.get_world_size()
        ranks = torch.arange(world).view(-1, size)
        groups = {"sequence": ranks, "data": ranks.T, "sequence_data": ranks.view(1, -1), "model": ranks.view(-1, 1)}
        for axis, table in groups.items():
            group = dist.new_subgroups_by_enumeration(table.tolist())[0]
            setattr(self, f"get_{axis}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{axis}_parallel_rank", group.rank)
            setattr(self, f"get_{axis}_parallel_world_size", group.size)


def mend_mics():
    """In DeepSpeed 0.19.6, MiCS has fallen behind ZeRO-3: it looks for a partition among all ranks, and its loader
    lacks an argument. Neither fault touches what the files hold."""
    MiCS_Optimizer._get_param_partition_group = lambda _, parameter: parameter.comm.param_shard_group
    MiCS_Optimizer.load_state_dict = MiCS_Optimizer.__base__.load_state_dict
    deepspeed.comm.comm.cdb.has_coalescing_manager = False  # gloo has none


def start(run, seed):
    zero = {"stage": run.stage, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6,
            "stage3_param_persistence_threshold": 16, **({"mics_shard_size": run.mics} if run.mics else {}), **run.zero}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1, "steps_per_print": 10**6,
              "zero_optimization": zero, "bf16": {"enabled": run.dtype == "bf16"}}
    if not run.own_optimizer:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}
    if run.mics:
        mend_mics()
    if run.tp:
        config["tensor_parallel"] = {"autotp_size": run.tp}
    config |= run.config
    if run.ep:
        # AutoEP takes this registry for a plain dict.
        type(output_capturing._CAN_RECORD_REGISTRY).get = lambda self, model, _=None: dict.get(
            self, str(type(model))) or {}
        preset = "qwen3_moe" if run.model == "qwen2_moe" else run.model
        config["expert_parallel"] = {"enabled": True, "autoep_size": run.ep, "preset_model": preset,
                                     "use_grouped_mm": False} | run.config.get("expert_parallel", {})
    model, mpu = run.new_model(seed), None
    if run.sp:
        mpu = MegatronMpu(run.sp) if run.mpu == "megatron" else UlyssesSPAttentionHF.register_with_transformers(
            model, "sdpa", run.sp, micro_batch_size=2, seq_length=8)
    engine = deepspeed.initialize(
        model=model, mpu=mpu, config=config,
        optimizer=(lambda parameters: torch.optim.AdamW(parameters, lr=1e-2)) if run.own_optimizer else None,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step))[0]
    if run.sequence_rank_in_names:
        engine.checkpoint_mp_rank = mpu.get_model_parallel_rank()
    if run.tp > 1:
        tell_attention_its_heads(engine.module)
    return engine


def tell_attention_its_heads(model):
    """AutoTP leaves these models' attention with the head counts of the entire model."""
    for module in model.modules():
        if type(module).__name__ == "Phi3Attention":
            module.config.num_attention_heads = module.o_proj.weight.shape[1] // module.head_dim
            module.num_key_value_heads = module.config.num_attention_heads // module.num_key_value_groups
        elif type(module).__name__ == "BloomAttention":
            group = ds_utils.groups.get_tensor_model_parallel_group()
            counts = [None] * group.size()
            dist.all_gather_object(counts, module.num_heads, group)

            def keep_own_slopes(_, arguments, options, counts=counts, group=group):
                own = options["alibi"].unflatten(0, (-1, sum(counts))).split(counts, 1)[group.rank()]
                return arguments, options | {"alibi": own.flatten(0, 1)}

            module.register_forward_pre_hook(keep_own_slopes, with_kwargs=True)
        elif type(module).__name__ == "GPT2Attention":
            module.split_size = module.c_proj.weight.shape[1]


def train(engine, run, steps):
    """Every rank gets the same batch, so that the result does not depend on their number. Returns the last loss."""
    for _ in range(steps):
        tokens = torch.randint(3, 37, (2, 8), generator=torch.Generator().manual_seed(engine.global_steps))
        positions, targets = torch.arange(8).expand(2, 8), tokens.roll(1, 1)
        if run.sp and run.mpu == "alst":
            tokens, positions, targets = (whole.chunk(run.sp, 1)[engine.mpu.get_sequence_parallel_rank()].contiguous()
                                          for whole in (tokens, positions, targets))
        inputs = {} if run.model == "bloom" else {"position_ids": positions}
        loss = ds_oracle.token_loss(engine(input_ids=tokens, use_cache=False, **inputs).logits, targets)
        engine.backward(loss)
        engine.step()
    loss = loss.detach()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def joined_by_autotp(module, parameter, value):
    if not getattr(parameter, "ds_is_replaced_module", False):
        return value
    own, parameter.data = parameter.data, value
    module.gather_params([parameter])
    value, parameter.data = parameter.data, own
    return value


def with_names_of_transformers(state, run):
    """Stacks the experts of all ranks, and undoes what AutoEP does to a block."""
    renamed = {}
    for name, value in state.items():
        if re.search(r"experts\.w\d$", name):
            shares = [None] * run.ep
            dist.all_gather_object(shares, value, ds_utils.groups._get_expert_parallel_group(f"ep_size_{run.ep}"))
            value, name = torch.cat(shares), name[:-2] + ("down_proj" if name.endswith("w2") else "gate_up_proj")
        if run.model == "qwen2_moe":
            name = name.replace("shared_experts", "shared_expert")
        name = name.replace(".router.gate.", ".gate.")
        renamed[name] = torch.cat([renamed[name], value], 1) if name in renamed else value
    return renamed


def live_state(engine, run, moments=True):
    ds_oracle.relink(engine)
    state = {}
    for name, parameter in engine.module.named_parameters():
        module = engine.module.get_submodule(name.rpartition(".")[0])
        values = ds_oracle.states_of(engine, {"stage": run.stage}, parameter) if moments else {
            "": ds_utils.safe_get_full_fp32_param(parameter)}
        for prefix, value in values.items():
            state[prefix + name] = joined_by_autotp(module, parameter, value.float().clone())
    return with_names_of_transformers(state, run)


def save(out, runs):
    """`runs` maps the names of folders to their runs."""
    for name, run in runs.items():
        engine = start(run, 0)
        train(engine, run, run.steps)
        engine.save_checkpoint(out / name / "checkpoint")
        live = (live_state(engine, run), train(engine, run, 2)) if run.live else None
        if dist.get_rank() == 0:
            run.model_config().to_json_file(out / name / "checkpoint/config.json")
            torch.save(live, out / name / "live.pt")


def resume(jobs):
    """Each job is the folder that `save` wrote, a checkpoint that was made from it, and the run that loads that."""
    for source, checkpoint, run in jobs:
        engine = start(run, 1)
        assert engine.load_checkpoint(checkpoint)[0]
        state, loss = torch.load(source / "live.pt")
        torch.testing.assert_close(live_state(engine, run), state, rtol=0, atol=0,
                                   msg=lambda text, checkpoint=checkpoint: f"{checkpoint}: {text}")
        adam = engine.optimizer.optimizer
        assert engine.global_steps == 2 and {int(each["step"]) for each in adam.state.values()} == {2}
        assert train(engine, run, 2) == pytest.approx(loss, rel=5e-3 if run.dtype == "bf16" else 1e-4), checkpoint
        assert [group["lr"] for group in adam.param_groups] == [1e-2 / 16] * len(adam.param_groups)


def assert_merges_to_the_live_state(shardscope, source, checkpoint):
    out = checkpoint.with_name(checkpoint.name + ".safetensors")
    shardscope("merge", checkpoint, out, "--optimizer", "--drop-tied", "--force")
    merged = {name: value for name, value in load_file(out).items() if not name.endswith("e_score_correction_bias")}
    torch.testing.assert_close(merged, torch.load(source / "live.pt")[0], rtol=0, atol=0)


def reshape(shardscope, source, out, *options):
    """Returns the settings that the loading run is told to have."""
    return json.loads(shardscope("reshape", source, out, *options, "--json").stdout)["settings"]


def section_in(settings, key):
    """Returns the part of DeepSpeed's config that the settings give as JSON."""
    return {key: json.loads(next(line for line in settings if line.startswith(key + ": {")).split(": ", 1)[1])}


def flavour_of(shardscope, checkpoint):
    return json.loads(shardscope("inspect", checkpoint, "--json").stdout)["flavour"]


if __name__ == "__main__":
    ds_oracle.launch(int(sys.argv[2]), save, Path(sys.argv[1]), {".": Run(**json.loads(sys.argv[3]))})
