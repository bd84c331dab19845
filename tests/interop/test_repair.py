"""A real DeepSpeed run is poisoned, `doctor` finds it, `repair` fixes it, and the resumed run is healthy again."""

import functools
import json
import math
import shutil
from pathlib import Path

import ds_jobs

# isort: split
import hf_oracle
import pytest
import torch
from safetensors.torch import load_file
from test_edits import assert_same

CASES = Path(__file__).resolve().parents[1] / "data/checkpoints"
NAN = math.nan


def learn(engine, first, last):
    """The next token follows from this one, so the loss falls steadily."""
    losses = []
    for index in range(first, last):
        start = torch.randint(37, (16, 1), generator=torch.Generator().manual_seed(index))
        tokens = (start + torch.arange(8)) % 37
        losses.append(engine(tokens))
        engine.backward(losses[-1])
        engine.step()
    return torch.stack(losses).detach()


def final_loss(losses):
    return losses[-10:].mean().item()


def save_run(folder, stage, dtype):
    engine = ds_jobs.start(ds_jobs.seeded(0, ds_jobs.Net), stage, dtype, lr=3e-3)
    for first, name in ((0, "good"), (20, "last")):
        learn(engine, first, first + 20)
        engine.save_checkpoint(folder / name)
        ds_jobs.keep(hf_oracle.deepspeed_state(engine), folder / f"{name}.pt")
    ds_jobs.keep(learn(engine, 40, 120), folder / "losses.pt")


def resume(checkpoints, stage, dtype, out):
    engine = ds_jobs.start(ds_jobs.seeded(1, ds_jobs.Net), stage, dtype, lr=3e-3)
    results = []
    for checkpoint in checkpoints:
        engine.load_checkpoint(checkpoint)
        results.append(learn(engine, 40, 120))
    ds_jobs.keep(results, out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def save(stage, dtype="bf16"):
        folder = tmp_path_factory.mktemp("run")
        ds_jobs.launch(2, save_run, folder, stage, dtype)
        return folder

    return save


def spoiled(run, tmp_path, change):
    """`change` gets the model's weights, and each rank's masters, moments and entire optimizer state."""
    checkpoint = Path(shutil.copytree(run / "last", tmp_path / "bad"))
    files = [next(checkpoint.rglob("*model_states.pt")), ds_jobs.shard(checkpoint, 0), ds_jobs.shard(checkpoint, 1)]
    saved = [torch.load(file, weights_only=False) for file in files]
    ranks = []
    for own in (each["optimizer_state_dict"] for each in saved[1:]):
        moments = own.get("base_optimizer_state", own.get("optimizer_state_dict"))["state"][0]
        masters = own.get("single_partition_of_fp32_groups", own.get("fp32_flat_groups"))[0]
        ranks.append({"master": masters.data, "all": own, **moments})
    change(saved[0]["module"], ranks)
    for value, file in zip(saved, files, strict=True):
        torch.save(value, file)
    return checkpoint


def values_of(shardscope, checkpoint):
    out = checkpoint.with_suffix(".safetensors")
    shardscope("merge", checkpoint, out, "--optimizer")
    return load_file(out)


def changed_elements(found, expected):
    return {name: count for name, value in expected.items() if (count := int((found[name] != value).sum()))}


def codes_with_fixes(shardscope, checkpoint):
    findings = json.loads(shardscope("doctor", checkpoint, "--json", status=1).stdout)["checkpoints"][0]["findings"]
    return {finding["code"] for finding in findings if finding["fix"]}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_poisoned_run_rejoins_a_healthy_one(shardscope, run, tmp_path, stage):
    def poison(weights, ranks):
        ranks[0]["exp_avg"][100:300] = NAN
        ranks[1]["exp_avg_sq"][50:400] = math.inf
        ranks[1]["exp_avg_sq"][500:520] = -1
        ranks[0]["master"][:30] = NAN
        if stage == 2:
            weights["embed.weight"].view(-1)[:20] = NAN

    bad = spoiled(run(stage), tmp_path, poison)
    assert codes_with_fixes(shardscope, bad) >= {"non_finite", "negative_variance"}
    refusal = shardscope("repair", bad, tmp_path / "out", "--allow-loss", status=1)
    assert "never invented" in refusal.stderr and not (tmp_path / "out").exists()
    reply = json.loads(shardscope("repair", bad, tmp_path / "out", "--from", run(stage) / "good", "--json").stdout)
    assert any("embed.weight" in line for line in reply["changes"])
    shardscope("doctor", tmp_path / "out")
    found = values_of(shardscope, tmp_path / "out")
    good, last = torch.load(run(stage) / "good.pt"), torch.load(run(stage) / "last.pt")
    # Where the 16-bit weight has survived, it is nearer than the earlier checkpoint.
    lost = 20 if stage == 2 else 30
    expected = last["embed.weight"].flatten().clone()
    expected[:30] = torch.cat([good["embed.weight"].flatten()[:lost], expected[lost:30].bfloat16()])
    assert torch.equal(found["embed.weight"].flatten(), expected)
    assert sum(changed_elements(found, last).values()) <= 30 + 200 + 2 * (350 + 20)

    ds_jobs.launch(2, resume, [tmp_path / "out", bad], stage, "bf16", tmp_path / "losses.pt")
    (repaired, poisoned), healthy = torch.load(tmp_path / "losses.pt"), torch.load(run(stage) / "losses.pt")
    assert poisoned[-1].isnan() and final_loss(healthy) < healthy[0] / 2
    assert final_loss(repaired) == pytest.approx(final_loss(healthy), rel=0.03)


def test_what_the_files_prove_needs_no_other_checkpoint(shardscope, run, tmp_path):
    def spoil(weights, ranks):
        weights["up.weight"][3, 4] = NAN
        weights["mix.weight"][:2] += 1
        ranks[1]["exp_avg"][7] = math.inf
        ranks[1]["exp_avg_sq"][9:200] = NAN
        ranks[0]["exp_avg_sq"][500] = 0
        ranks[0]["exp_avg"][500] = 1
        for rank in ranks:
            rank["all"]["loss_scaler"].cur_scale = 1

    bad = spoiled(run(2, "fp16"), tmp_path, spoil)
    assert codes_with_fixes(shardscope, bad) == {"non_finite", "master_mismatch", "update_explodes",
                                                 "loss_scale_collapsed"}
    shardscope("repair", bad, tmp_path / "out")
    shardscope("doctor", tmp_path / "out")
    shardscope("verify", tmp_path / "out", "--deep")
    changed = changed_elements(values_of(shardscope, tmp_path / "out"), torch.load(run(2, "fp16") / "last.pt"))
    assert all(name.startswith("optimizer.") for name in changed) and sum(changed.values()) == 1 + 2 * 191 + 2
    ds_jobs.launch(2, resume, [tmp_path / "out"], 2, "fp16", tmp_path / "losses.pt")
    healthy = torch.load(run(2, "fp16") / "losses.pt")
    assert final_loss(torch.load(tmp_path / "losses.pt")[0]) == pytest.approx(final_loss(healthy), rel=0.03)


def test_an_optimizer_without_any_variance_starts_anew(shardscope, run, tmp_path):
    bad = spoiled(run(2), tmp_path, lambda _, ranks: [rank[m].fill_(NAN) for rank in ranks for m in hf_oracle.MOMENTS])
    shardscope("repair", bad, tmp_path / "out")
    assert json.loads(shardscope("inspect", tmp_path / "out", "--json").stdout)["groups"][0]["step"] == 0
    shardscope("repair", bad, tmp_path / "taken", "--from", run(2) / "good")
    good, last = torch.load(run(2) / "good.pt"), torch.load(run(2) / "last.pt")
    assert_same(values_of(shardscope, tmp_path / "taken"),
                {name: (good if name.startswith("optimizer.") else last)[name] for name in last})


def test_another_runs_shard_is_not_laundered(shardscope, run, tmp_path):
    bad = spoiled(run(2), tmp_path, lambda _, ranks: ranks[1]["master"].normal_())
    assert "another run" in shardscope("repair", bad, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_a_lost_shard_is_rebuilt_from_the_16_bit_weights(shardscope, run, tmp_path, rank):
    bad = spoiled(run(2), tmp_path, lambda *_: None)
    shard = ds_jobs.shard(bad, rank)
    shard.write_bytes(shard.read_bytes()[:900]) if rank else shard.unlink()
    assert "--allow-loss" in shardscope("repair", bad, tmp_path / "out", status=2).stderr
    shardscope("repair", bad, tmp_path / "out", "--allow-loss")
    found, last = values_of(shardscope, tmp_path / "out"), torch.load(run(2) / "last.pt")
    kept, lost = ("lm_head.weight", "embed.weight")[::-1 if rank else 1]
    assert torch.equal(found[lost], last[lost].bfloat16().float()) and found[f"optimizer.exp_avg_sq.{lost}"].min() > 0
    assert not any(name.endswith(kept) for name in changed_elements(found, last))
    ds_jobs.launch(2, resume, [tmp_path / "out"], 2, "bf16", tmp_path / "losses.pt")
    losses, healthy = torch.load(tmp_path / "losses.pt")[0], torch.load(run(2) / "losses.pt")
    assert losses[0] == healthy[0] and final_loss(losses) < 1.2 * final_loss(healthy)


def test_a_lost_zero_3_shard_needs_an_earlier_checkpoint(shardscope, run, tmp_path):
    bad = spoiled(run(3), tmp_path, lambda *_: None)
    ds_jobs.shard(bad, 1).unlink()
    assert "never invented" in shardscope("repair", bad, tmp_path / "out", "--allow-loss", status=1).stderr
    shardscope("repair", bad, tmp_path / "out", "--from", run(3) / "good")
    good, last = torch.load(run(3) / "good.pt"), torch.load(run(3) / "last.pt")
    half = {name: math.ceil(value.numel() / 2) for name, value in last.items()}
    assert_same(values_of(shardscope, tmp_path / "out"), {
        name: torch.cat([value.flatten()[:half[name]], good[name].flatten()[half[name]:]]).view_as(value)
        for name, value in last.items()})


def test_copies_that_differ_are_made_to_agree(shardscope, tmp_path):
    source = CASES / "3d-bf16-tp2-pp2-dp2"
    bad = Path(shutil.copytree(source / "checkpoint", tmp_path / "bad"))
    file = next(bad.rglob("layer_01-model_01-model_states.pt"))
    weights = torch.load(file)
    weights["input_layernorm.weight"][2] += 0.5
    torch.save(weights, file)
    assert codes_with_fixes(shardscope, bad) == {"replicas_differ"}
    shardscope("repair", bad, tmp_path / "out")
    shardscope("diff", source / "checkpoint", tmp_path / "out")
    shardscope("verify", tmp_path / "out", "--deep")
