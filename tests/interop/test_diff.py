"""`diff` on the state that PyTorch saves beside the tensors."""

import argparse
import collections
import copy
import json

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp


def state():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([("w", weight)], lr=torch.tensor(0.5))
    weight.grad = torch.ones(3)
    optimizer.step()
    return {
        "model": collections.OrderedDict({"w": weight.detach(), "block._extra_state": {"scale": 2}}),
        "optimizer": optimizer.state_dict(),
        "scheduler": {"last_epoch": 4},
        "epoch": 1,
        "sampler": {"seeds": list(range(30_000)), "seen": {"a", "b"}},
        "args": argparse.Namespace(dropout=0.1),
        "notes": "x" * 5000,
        "blob": b"abc",
        "big": 2**100,
        "numpy": numpy.arange(4),
        "rng": torch.zeros(200_000, dtype=torch.uint8),
        "ema": {"w": torch.arange(6.0).view(2, 3).t()},
        "best": float("nan"),
    }


CHANGES = {
    "epoch": lambda s: s.update(epoch=2),
    "added": lambda s: s.update(added=0),
    "block._extra_state.scale": lambda s: s["model"]["block._extra_state"].update(scale=3),
    "lr_scheduler.last_epoch": lambda s: s["scheduler"].update(last_epoch=5),
    "lr": lambda s: s["optimizer"]["param_groups"][0].update(lr=torch.tensor(0.25)),
    "sampler.seeds[29999]": lambda s: s["sampler"]["seeds"].__setitem__(-1, 0),
    "len(sampler.seeds)": lambda s: s["sampler"]["seeds"].pop(),
    "sampler.seen[1]": lambda s: s["sampler"].update(seen={"a", "c"}),
    "args.dropout": lambda s: setattr(s["args"], "dropout", 0.2),
    "byte 4999 of notes": lambda s: s.update(notes="x" * 4999 + "y"),
    "blob": lambda s: s.update(blob=b"abd"),
    "big": lambda s: s.update(big=2**100 + 1),
    "numpy": lambda s: s["numpy"].__setitem__(2, 7),
    "rng[199999]": lambda s: s["rng"][-1:].fill_(1),
    "ema.w[2, 0]": lambda s: s["ema"]["w"][2, :1].fill_(9),
}


def compare(shardscope, folder, other, *options, status):
    torch.save(state(), folder / "a.pt")
    torch.save(other, folder / "b.pt")
    return json.loads(shardscope("diff", folder / "a.pt", folder / "b.pt", "--json", *options, status=status).stdout)


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_key_is_a_difference(shardscope, tmp_path, name):
    other = state()
    CHANGES[name](other)
    [setting] = compare(shardscope, tmp_path, other, status=1)["settings"]
    assert name in setting["name"] and setting["a"] != setting["b"]
    compare(shardscope, tmp_path, other, "--weights-only", status=int("extra_state" in name))


def test_the_same_values_in_another_form_are_identical(shardscope, tmp_path):
    other = dict(reversed(state().items()))
    other["ema"]["w"] = other["ema"]["w"].contiguous()
    other["sampler"]["seeds"] = tuple(other["sampler"]["seeds"])
    other["epoch"] = 1.0
    assert compare(shardscope, tmp_path, other, status=0)["identical"]


@pytest.mark.filterwarnings("ignore:.*distributed is")
def test_a_changed_key_of_a_dcp_checkpoint(shardscope, tmp_path):
    saved = {"model": {"w": torch.ones(3)}, "loader": {"position": 5}}
    dcp.save(copy.deepcopy(saved), checkpoint_id=tmp_path / "a")
    saved["loader"]["position"] = 6
    dcp.save(saved, checkpoint_id=tmp_path / "b")
    assert "loader.position is 5 in A and 6 in B" in shardscope("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
