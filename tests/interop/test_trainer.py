"""The real Trainer and Accelerate save, and resume what `reshape` makes of it."""

import json

import hf_oracle
import pytest
import torch
from hf_oracle import Job
from safetensors.torch import load_file
from torch import nn

SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"


@pytest.fixture(scope="module")
def zero3(tmp_path_factory):
    case = tmp_path_factory.mktemp("zero3")
    return case, hf_oracle.save(Job(case, stage=3))


def test_zero3_resumes_at_zero2_on_more_ranks(shardscope, zero3, tmp_path):
    case, checkpoint = zero3
    shardscope("reshape", checkpoint, tmp_path / "out", "--dp", 3, "--zero-stage", 2)
    assert len(list((tmp_path / "out").glob("rng_state_*.pth"))) == 3
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", ranks=3, stage=2))


def test_zero3_resumes_under_fsdp(shardscope, zero3, tmp_path):
    case, checkpoint = zero3
    shardscope("reshape", checkpoint, tmp_path / "out", "--format", "dcp")
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", fsdp=SHARDED))


@pytest.mark.parametrize("state", [SHARDED, FULL])
def test_fsdp_resumes_under_deepspeed(shardscope, tmp_path, state):
    checkpoint = hf_oracle.save(Job(tmp_path, fsdp=state))
    assert shardscope("latest", checkpoint.parent).stdout.strip() == str(checkpoint)
    shardscope("reshape", checkpoint, tmp_path / "out", "--format", "deepspeed", "--dp", 2)
    hf_oracle.resume_in_trainer(Job(tmp_path, tmp_path / "out"))


def test_a_second_model_of_accelerate_is_never_dropped_unasked(shardscope, tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    first, second = nn.Linear(3, 4), nn.Linear(5, 6)
    optimizer = torch.optim.AdamW(first.parameters())
    first(torch.ones(3)).sum().backward()
    optimizer.step()
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(first, second, optimizer)
    accelerator.save_state(tmp_path / "saved")
    AcceleratorState._reset_state(reset_partial_state=True)

    merge = ("merge", tmp_path / "saved", tmp_path / "out.safetensors", "--optimizer")
    assert "the weights in model_1.safetensors" in shardscope(*merge, status=2).stderr
    shardscope(*merge, "--allow-loss")
    moment = load_file(tmp_path / "out.safetensors")["optimizer.exp_avg.weight"]
    assert torch.equal(moment, optimizer.state[first.weight]["exp_avg"])

    reply = json.loads(shardscope("reshape", tmp_path / "saved", tmp_path / "out", "--format", "dcp", "--json").stdout)
    assert reply["losses"] == []
    shardscope("merge", tmp_path / "out/pytorch_model_fsdp_1", tmp_path / "second.safetensors")
    assert torch.equal(load_file(tmp_path / "second.safetensors")["weight"], second.weight)
