"""PyTorch judges what we read from other people's files, which lie in $SHARDSCOPE_PUBLIC_DATA."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

PUBLIC = Path(os.environ.get("SHARDSCOPE_PUBLIC_DATA", ""))
pytestmark = pytest.mark.skipif(PUBLIC == Path(), reason="SHARDSCOPE_PUBLIC_DATA is not set")


def assert_same_tensors(shardscope, path, theirs):
    """The tensors are compared by their norms, as optimizer state has no names. Step counters are left out."""
    entries = json.loads(shardscope("inspect", path, "--stats", "--json").stdout)["tensors"]
    ours = [entry["summary"]["norm"] for entry in entries if entry["signal"] != "update"]
    norms = [leaf.double().norm().item() for leaf in tree_leaves(theirs) if torch.is_tensor(leaf) and leaf.dim() > 0]
    assert norms and sorted(ours) == pytest.approx(sorted(norms), rel=1e-5), path


@pytest.mark.parametrize("dtype", "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64".split())
def test_every_pickle_protocol_gives_the_same_values(shardscope, dtype):
    folder = PUBLIC / "torch-single-tensors"
    theirs = torch.load(folder / f"tensor_{dtype}_proto2_zip.pt", weights_only=True).tolist()
    for name in (f"tensor_{dtype}_proto{number}{form}.pt" for number in range(1, 6) for form in ("", "_zip")):
        reply = json.loads(shardscope("inspect", folder / name, "--tensor", "tensor", "--json").stdout)
        assert reply["values"] == theirs, name


def test_models_and_optimizers(shardscope):
    optimizers = sorted((PUBLIC / "torch-optimizers").iterdir())
    assert optimizers
    for path in optimizers:
        assert_same_tensors(shardscope, path, torch.load(path, weights_only=True))
    model = PUBLIC / "ckpt_mnist.pt"
    assert_same_tensors(shardscope, model, torch.load(model, weights_only=True)["model"])


def test_sharded_safetensors(shardscope):
    folder = PUBLIC / "safetensors-sharded"
    assert_same_tensors(shardscope, folder, [load_file(path) for path in folder.glob("*.safetensors")])
