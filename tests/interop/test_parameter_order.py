"""DeepSpeed loads by position, so only an order that is proven or given may reach it."""

import json

import ds_oracle
import hf_oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hf_oracle import Job
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

TO_ZERO = ("--format", "deepspeed", "--dp", 2, "--zero-stage", 2)
ADAM = ("--set", "lr=3e-4", "--set", "betas=0.9,0.95", "--set", "eps=1e-8", "--set", "weight_decay=0.1")


@pytest.fixture
def names(tmp_path):
    hf_oracle.write_config(tmp_path)
    model = hf_oracle.new_model(tmp_path, seed=0)
    (tmp_path / "names.json").write_text(json.dumps({"groups": [[name for name, _ in model.named_parameters()]]}))
    return tmp_path / "names.json"


def train_and_save(case, wrap, flatten):
    model = wrap(hf_oracle.new_model(case, seed=0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model(**{key: value[None] for key, value in hf_oracle.samples(model)[dist.get_rank()].items()}).loss.backward()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    dcp.save((weights if flatten else {"model": weights}) | {"optimizer": state}, checkpoint_id=case / "dcp")
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    moments = {f"optimizer.{key}.{name}": own[key] for name, own in state["state"].items() for key in hf_oracle.MOMENTS}
    if dist.get_rank() == 0:
        save_file({name: value.clone() for name, value in (weights | moments).items()}, case / "expected.safetensors")


def with_flat_parameters(model):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def as_torchtitan(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def test_the_order_of_flat_parameters_is_not_the_models(shardscope, names, tmp_path):
    ds_oracle.launch(2, train_and_save, tmp_path, with_flat_parameters, False)
    # Without a config, the doubt survives every format that can hold the state.
    (tmp_path / "config.json").rename(config := tmp_path / "llama.json")
    shardscope("merge", tmp_path / "dcp", tmp_path / "merged.safetensors", "--optimizer")
    for kind in ("dcp", "universal", "ort"):
        shardscope("reshape", tmp_path / "dcp", tmp_path / f"as-{kind}", "--format", kind)
    for source in ("dcp", "merged.safetensors", "as-dcp", "as-universal", "as-ort"):
        assert "--names" in shardscope("reshape", tmp_path / source, tmp_path / "out", *TO_ZERO, status=2).stderr

    shardscope("reshape", tmp_path / "dcp", tmp_path / "out", *TO_ZERO, "--names", names)
    shardscope("reshape", tmp_path / "dcp", tmp_path / "by-model", *TO_ZERO, "--model", config)
    config.rename(tmp_path / "config.json")
    for output in ("out", "by-model"):
        hf_oracle.resume_in_deepspeed(Job(tmp_path, tmp_path / output, rate=0.01))


def test_a_flattened_group_is_one_group_in_the_models_order(shardscope, names, tmp_path):
    ds_oracle.launch(4, train_and_save, tmp_path, as_torchtitan, True)
    assert len(json.loads(shardscope("inspect", tmp_path / "dcp", "--json").stdout)["groups"]) == 1
    shardscope("reshape", tmp_path / "dcp", tmp_path / "out", *TO_ZERO)
    hf_oracle.resume_in_deepspeed(Job(tmp_path, tmp_path / "out", rate=0.01))


def test_weights_alone_get_no_order_or_hyperparameters_from_us(shardscope, names, tmp_path):
    model = hf_oracle.new_model(tmp_path, seed=0)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").unlink()
    save_file(model.state_dict(), tmp_path / "expected.safetensors")
    reshape = ("reshape", tmp_path / "model", tmp_path / "out", *TO_ZERO)
    assert "--names" in shardscope(*reshape, *ADAM, status=2).stderr
    assert "lr, betas, eps, weight_decay" in shardscope(*reshape, "--names", names, status=2).stderr
    shardscope(*reshape, "--names", names, *ADAM)
    hf_oracle.resume_in_deepspeed(Job(tmp_path, tmp_path / "out", rate=3e-4))

    shardscope("reshape", tmp_path / "model", tmp_path / "universal", "--format", "universal", "--names", names)
    hf_oracle.resume_in_deepspeed(Job(tmp_path, tmp_path / "universal", universal=True, rate=1e-5))
