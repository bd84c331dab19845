"""At ZeRO-1 and 2, each rank of a Muon job keeps the whole momentum of every matrix that it touches."""

import ds_jobs

# isort: split
import pytest
import torch
import torch.distributed as dist
from ds_jobs import keep, seeded, start, train
from safetensors.torch import load_file
from torch import nn

FORMS = {"zero1": (1, {}), "zero2-round-robin": (2, {"round_robin_gradients": True}), "zero3": (3, {})}


def model():
    """Five matrices straddle the partitions of two ranks and of three. ZeRO-3's Muon wants them all of one shape."""
    net = ds_jobs.Net(11)
    net.up, net.down = nn.Sequential(*(nn.Linear(11, 11) for _ in range(3))), nn.Linear(11, 11)
    return net


def engine_of(form, seed):
    stage, zero = FORMS[form]
    return start(seeded(seed, model), stage, "fp32", zero={"reduce_scatter": False, **zero},
                 optimizer={"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}})


def momentum_of(engine):
    """By name, from the live optimizers of all ranks."""
    zero, names = engine.optimizer, engine.param_names
    flat = zero.optimizer.state[zero.optimizer.param_groups[0]["params"][0]].get("momentum_buffer", torch.empty(0))
    held = zero.params_in_partition[0]
    views = [None] * dist.get_world_size()
    pieces = flat.split([matrix.numel() for matrix in held])
    dist.all_gather_object(views, {names[p]: piece.view_as(p).clone() for p, piece in zip(held, pieces, strict=True)})
    return views


def save(out):
    for form in FORMS:
        engine = engine_of(form, 0)
        train(engine)
        engine.save_checkpoint(out / form)
        views = momentum_of(engine) if form != "zero3" else []
        keep(({k: v for view in views for k, v in view.items()}, train(engine, 3, data=1)), out / f"{form}.pt")


def resume(saves, out, conversions):
    for source, form in conversions:
        engine = engine_of(form, 1)
        engine.load_checkpoint(out / f"{source}-{form}")
        momentum, loss = torch.load(saves / f"{source}.pt")
        for view in momentum_of(engine) if "zero3" not in (source, form) else []:
            assert view and all(torch.equal(value, momentum[name]) for name, value in view.items())
        assert train(engine, 3, data=1) == pytest.approx(loss, rel=2e-3)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("muon")
    ds_jobs.launch(2, save, out)
    return out


@pytest.mark.parametrize("form", ["zero1", "zero2-round-robin"])
def test_the_momentum_is_read(shardscope, saves, tmp_path, form):
    assert "Muon" in shardscope("inspect", saves / form).stdout
    shardscope("merge", saves / form, tmp_path / "out.safetensors", "--optimizer")
    merged, prefix = load_file(tmp_path / "out.safetensors"), "optimizer.momentum_buffer."
    found = {name.removeprefix(prefix): value for name, value in merged.items() if name.startswith(prefix)}
    torch.testing.assert_close(found, torch.load(saves / f"{form}.pt")[0], rtol=0, atol=0)


def test_deepspeed_resumes(shardscope, saves, tmp_path):
    conversions = [("zero1", "zero1"), ("zero2-round-robin",) * 2, ("zero1", "zero3"), ("zero3", "zero1")]
    for source, form in conversions:
        out = tmp_path / f"{source}-{form}"
        shardscope("reshape", saves / source, out, "--dp", 3, "--zero-stage", FORMS[form][0])
        shardscope("diff", saves / source, out)
    ds_jobs.launch(3, resume, saves, tmp_path, conversions)


def test_a_universal_checkpoint_cannot_hold_it(shardscope, saves, tmp_path):
    assert "Muon" in shardscope("reshape", saves / "zero1", tmp_path / "out", "--format", "universal", status=2).stderr
