"""The real Lightning saves in each of its forms, and resumes what `reshape` makes of them."""

import functools
import json
import shutil
from dataclasses import replace

import ds_oracle
import lightning_oracle
import pytest
import torch
from lightning_oracle import Job
from safetensors.torch import load_file

NAMES = json.dumps({"groups": [[name for name, _ in group]
                               for group in lightning_oracle.groups_of(lightning_oracle.Module(6, 2))]})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(strategy, **options):
        job = Job(tmp_path_factory.mktemp(strategy), strategy, **options)
        return job, lightning_oracle.save(job)

    return save


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp-full", "fsdp-sharded", "parallel-full", "parallel-sharded"])
def test_each_form_is_explained_and_merged(shardscope, saved, tmp_path, strategy):
    job, checkpoint = saved(strategy)
    reply = json.loads(shardscope("inspect", checkpoint.parent, "--json").stdout)
    assert (reply["step"], reply["producer"][:10]) == (lightning_oracle.SAVED_STEP, "Lightning ")
    assert shardscope("latest", checkpoint.parent, "--deep").stdout.strip() == str(checkpoint)
    # Only DDP's file neither names the parameters nor numbers them as the model does.
    names = ["--names", NAMES] if strategy == "ddp" else []
    shardscope("merge", checkpoint, tmp_path / "out.safetensors", "--optimizer", *names)
    expected = torch.load(job.case / "expected.pt")["tensors"] | {"net.calls": torch.tensor([16777219])}
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("source", "options", "target", "ranks"), [
    ("ddp", [], "ddp", 1),
    ("zero3", ["--dp", 3, "--zero-stage", 2], "zero2", 3),
    ("fsdp-sharded", ["--dp", 3], "fsdp-sharded", 3),
    ("fsdp-sharded", ["--format", "deepspeed", "--zero-stage", 3], "zero3", 2),
    ("fsdp-sharded", ["--format", "lightning"], "ddp", 1),
    ("zero3", ["--format", "dcp"], "parallel-sharded", 2),
    ("zero3", ["--format", "lightning"], "fsdp-full", 2),
    ("fsdp-full", [], "parallel-full", 2),
    ("parallel-full", ["--format", "dcp", "--dp", 3], "fsdp-sharded", 2),
    ("ddp", ["--format", "deepspeed", "--zero-stage", 1, "--names", NAMES, "--precision", "bf16"], "zero1", 1),
])
def test_lightning_resumes_a_reshape(shardscope, saved, tmp_path, source, options, target, ranks):
    job, checkpoint = saved(source)
    job = replace(job, precision="bf16-mixed") if "bf16" in options else job
    shardscope("reshape", checkpoint, tmp_path / "out.ckpt", *options)
    assert options or (tmp_path / "out.ckpt").is_file()
    shardscope("verify", tmp_path / "out.ckpt", "--deep")
    lightning_oracle.resume(replace(job, strategy=target, ranks=ranks), tmp_path / "out.ckpt")


def test_two_optimizers_stay_apart(shardscope, saved, tmp_path):
    job, checkpoint = saved("ddp", ranks=1, two_optimizers=True)
    shardscope("reshape", checkpoint, tmp_path / "shards.ckpt", "--format", "dcp", "--dp", 2, "--names", NAMES)
    shardscope("reshape", tmp_path / "shards.ckpt", tmp_path / "again.ckpt", "--dp", 3)
    lightning_oracle.resume(replace(job, strategy="parallel-sharded", ranks=2), tmp_path / "again.ckpt")
    shardscope("reshape", tmp_path / "again.ckpt", tmp_path / "file.ckpt", "--format", "lightning")
    lightning_oracle.resume(job, tmp_path / "file.ckpt")
    refused = shardscope("reshape", tmp_path / "again.ckpt", tmp_path / "zero", "--format", "deepspeed", status=2)
    assert "2 optimizers, and DeepSpeed takes one" in refused.stderr


def test_two_optimizers_may_train_one_parameter(shardscope, tmp_path):
    model = torch.nn.Linear(2, 3)
    optimizers = [torch.optim.Adam(model.parameters(), betas=(beta, 0.9)) for beta in (0.5, 0.7)]
    model(torch.ones(2)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    states = [optimizer.state_dict() for optimizer in optimizers]
    torch.save({"pytorch-lightning_version": "2.6.6", "state_dict": model.state_dict(), "optimizer_states": states},
               tmp_path / "in.ckpt")
    shardscope("merge", tmp_path / "in.ckpt", tmp_path / "weights.pt")
    shardscope("reshape", tmp_path / "in.ckpt", tmp_path / "out.ckpt")
    for saved, written in zip(states, torch.load(tmp_path / "out.ckpt")["optimizer_states"], strict=True):
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(written)
        torch.testing.assert_close(optimizer.state_dict(), saved, rtol=0, atol=0)


def test_the_loss_scale_goes_to_pytorch_and_back(shardscope, saved, tmp_path):
    job, checkpoint = saved("zero2", precision="16-mixed")
    shardscope("reshape", checkpoint, tmp_path / "file.ckpt", "--format", "lightning")
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(tmp_path / "file.ckpt", weights_only=True)["MixedPrecision"])
    assert scaler.get_scale() == 2**ds_oracle.SCALE_POWER
    reply = shardscope("reshape", tmp_path / "file.ckpt", tmp_path / "zero.ckpt", "--format", "deepspeed")
    assert "precision: fp16" in reply.stdout
    found = json.loads(shardscope("inspect", tmp_path / "zero.ckpt", "--json").stdout)
    assert found["loss_scale"] == scaler.get_scale()
    lightning_oracle.resume(replace(job, ranks=1), tmp_path / "zero.ckpt")


def test_a_checkpoint_of_the_loading_run_names_a_file_of_ddp(shardscope, saved, tmp_path):
    job, checkpoint = saved("ddp")
    shardscope("reshape", checkpoint, tmp_path / "out.ckpt", "--like", saved("zero3")[1])
    lightning_oracle.resume(replace(job, strategy="zero3"), tmp_path / "out.ckpt")


def test_what_the_files_do_not_prove_is_asked_for(shardscope, saved, tmp_path):
    out = tmp_path / "out.ckpt"
    assert "--names" in shardscope("reshape", saved("ddp")[1], out, "--format", "dcp", status=2).stderr
    assert "--names" in shardscope("reshape", saved("ddp")[1], out, "--format", "deepspeed", status=2).stderr
    # FSDP sorts each group of a full state dict, so the optimizer's own order is lost.
    assert "--names" in shardscope("reshape", saved("fsdp-full")[1], out, "--format", "deepspeed", status=2).stderr
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "plain.pt")
    refused = shardscope("reshape", tmp_path / "plain.pt", out, "--format", "lightning", status=2)
    assert "lacks the loops" in refused.stderr


def test_names_in_another_order_find_their_own_state_in_a_full_state_dict(shardscope, saved, tmp_path):
    job, checkpoint = saved("fsdp-full")
    backwards = json.dumps({"groups": [group[::-1] for group in json.loads(NAMES)["groups"]]})
    shardscope("merge", checkpoint, tmp_path / "out.safetensors", "--optimizer", "--names", backwards)
    merged = load_file(tmp_path / "out.safetensors")
    assert all(torch.equal(merged[k], v) for k, v in torch.load(job.case / "expected.pt")["tensors"].items())


@pytest.mark.parametrize(("strategy", "last"), [("zero3", "latest"), ("fsdp-sharded", "meta.pt")])
def test_a_save_without_its_last_file_is_not_whole(shardscope, saved, tmp_path, strategy, last):
    whole = shutil.copytree(saved(strategy)[1], tmp_path / "epoch=0-step=3.ckpt")
    cut = shutil.copytree(whole, tmp_path / "epoch=1-step=6.ckpt")
    (cut / last).unlink()
    assert f"{last} is missing" in shardscope("verify", cut, status=1).stdout
    assert "did not finish" in shardscope("reshape", cut, tmp_path / "out", status=1).stderr
    assert f"the newer {cut.name}" in shardscope("inspect", whole).stdout
    assert shardscope("latest", tmp_path).stdout.strip() == str(whole)


def test_a_file_beside_the_shards_is_carried_or_named(shardscope, saved, tmp_path):
    source = shutil.copytree(saved("zero3")[1], tmp_path / "named-by-hand")
    (source / "notes.txt").write_text("mine")
    shardscope("reshape", source, tmp_path / "out", "--dp", 1)
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == sorted(each.name for each in source.iterdir())
    reply = json.loads(shardscope("reshape", source, tmp_path / "one.ckpt", "--format", "lightning", "--json").stdout)
    assert "notes.txt" in str(reply["warnings"])


def test_fabric_loads_its_own_keys_on_more_ranks(shardscope, tmp_path):
    job = Job(tmp_path, "fsdp-sharded")
    lightning_oracle.run_fabric(job)
    shardscope("reshape", tmp_path / "step-1", tmp_path / "out", "--dp", 3)
    lightning_oracle.run_fabric(replace(job, ranks=3), tmp_path / "out")
