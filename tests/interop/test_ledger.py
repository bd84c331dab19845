"""Whatever PyTorch stored beside the weights is in the output, or stops the conversion by name."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

CASES = Path(__file__).resolve().parents[1] / "data/checkpoints"


def edited(case, tmp_path, pattern, edit):
    folder = shutil.copytree(CASES / case / "checkpoint", tmp_path / "in", copy_function=shutil.copyfile)
    for number, path in enumerate(sorted(folder.rglob(pattern))):
        root = torch.load(path, weights_only=False)
        edit(root, number)
        torch.save(root, path)
    return folder


@pytest.mark.parametrize("wrap", [dict, lambda state: list(state.values()), lambda state: argparse.Namespace(**state)])
def test_an_average_of_the_weights_is_a_loss(shardscope, tmp_path, wrap):
    model = nn.Linear(3, 4)
    torch.save({"model": model.state_dict(), "ema": wrap(nn.Linear(3, 4).state_dict())}, tmp_path / "in.pt")
    merge = ("merge", tmp_path / "in.pt", tmp_path / "out.safetensors")
    assert "2 tensors outside the model: ema." in shardscope(*merge, status=2).stderr
    shardscope(*merge, "--allow-loss")
    assert load_file(tmp_path / "out.safetensors").keys() == {"weight", "bias"}
    shardscope("reshape", tmp_path / "in.pt", tmp_path / "kept", "--format", "dcp")


def test_progress_and_random_state_do_not_stop_an_export(shardscope, tmp_path):
    own = {"best_loss": torch.tensor(0.5), "rng_state": torch.get_rng_state(), "order": torch.randperm(9)}
    torch.save({"model": nn.Linear(3, 4).state_dict(), **own}, tmp_path / "in.pt")
    assert "order" in shardscope("merge", tmp_path / "in.pt", tmp_path / "out.safetensors").stderr


def test_a_key_that_differs_between_ranks_is_not_taken_from_rank_0(shardscope, tmp_path):
    def add(root, rank):
        root.update(same=torch.full((5,), 7.0), ema_shard=torch.full((5,), rank + 0.5))

    source = edited("zero3-fp16-dp2", tmp_path, "*model_states.pt", add)
    reply = json.loads(shardscope("reshape", source, tmp_path / "out", "--dp", 3, "--dry-run", "--json").stdout)
    assert reply["losses"] == ["1 tensor in zero_pp_rank_1_mp_rank_00_model_states.pt: ema_shard"]


def test_a_key_that_no_reader_knows_is_a_loss(shardscope, tmp_path):
    def add(root, _):
        root["optimizer_state_dict"]["preconditioner"] = torch.randn(9)

    source = edited("zero2-fp16-dp4", tmp_path, "*optim_states.pt", add)
    message = shardscope("reshape", source, tmp_path / "out", "--dp", 3, status=2).stderr
    assert "and 3 files like it: optimizer_state_dict.preconditioner" in message
    shardscope("merge", source, tmp_path / "weights.safetensors")


def test_masters_without_names_are_a_loss(shardscope, tmp_path):
    def unflatten(root, _):
        root["module"] = {name: value.clone() for name, value in root["module"].items()}

    source = edited("onebit-adam-fp16-dp2", tmp_path, "*model_states.pt", unflatten)
    assert "fp32 masters" in shardscope("merge", source, tmp_path / "out.safetensors", status=2).stderr


def test_a_file_of_weights_beside_the_model_is_a_loss(shardscope, tmp_path):
    (tmp_path / "in").mkdir()
    save_file(nn.Linear(3, 4).state_dict(), tmp_path / "in/model.safetensors")
    shardscope("merge", tmp_path / "in", tmp_path / "in/ours.safetensors")
    torch.save({"seed": 3}, tmp_path / "in/progress.pt")
    assert "ours.safetensors, progress.pt" in shardscope("merge", tmp_path / "in", tmp_path / "a.safetensors").stderr
    torch.save(nn.Linear(3, 4).state_dict(), tmp_path / "in/shadow.pt")
    assert "weights in shadow.pt" in shardscope("merge", tmp_path / "in", tmp_path / "b.safetensors", status=2).stderr


@pytest.mark.parametrize(
    "value, dtype",
    [
        (torch.tensor(65520.0), "fp16"),
        (torch.tensor(-1e5).bfloat16(), "fp16"),
        (torch.tensor(torch.finfo(torch.float32).min), "bf16"),
        (torch.tensor(1e39, dtype=torch.float64), "fp32"),
    ],
    ids=str,
)
def test_no_finite_value_becomes_infinite(shardscope, tmp_path, value, dtype):
    values = torch.ones(1000, dtype=value.dtype)
    values[:2] = torch.tensor([torch.inf, 65280])
    save_file({"w": values}, tmp_path / "fits.safetensors")
    shardscope("merge", tmp_path / "fits.safetensors", tmp_path / "a.safetensors", "--dtype", dtype)
    assert load_file(tmp_path / "a.safetensors")["w"][:2].tolist() == [torch.inf, 65280]
    for position in (300, 999):
        save_file({"w": values.index_fill(0, torch.tensor(position), value)}, tmp_path / "large.safetensors")
        merge = ("merge", tmp_path / "large.safetensors", tmp_path / "b.safetensors", "--dtype", dtype)
        assert "would become infinite" in shardscope(*merge, status=1).stderr
        assert not (tmp_path / "b.safetensors").exists()


def test_moments_are_not_rounded_with_the_weights(shardscope, tmp_path):
    case = CASES / "zero2-fp16-dp4"
    shardscope("merge", case / "checkpoint", tmp_path / "out.safetensors", "--optimizer", "--dtype", "fp16")
    merged, name = load_file(tmp_path / "out.safetensors"), "optimizer.exp_avg_sq.embed.weight"
    assert merged["embed.weight"].dtype == torch.float16
    assert torch.equal(merged[name], load_file(case / "expected.safetensors")[name])
