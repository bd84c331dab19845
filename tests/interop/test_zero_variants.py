"""Ulysses, MiCS, ZeRO++ and ZeRO-3 with one model file, as DeepSpeed saves and resumes them."""

import json
import shutil

from ds_oracle import launch

# isort: split
import pytest
import torch
from safetensors.torch import load_file
from variant_oracle import Run, assert_merges_to_the_live_state, flavour_of, reshape, resume, save

PLAIN = Run(stage=3, sizes={"num_key_value_heads": 2})
# With this shard size DeepSpeed runs plain ZeRO-3, and only the first rank saves a model file.
ONE_FILE = PLAIN.but(zero={"mics_shard_size": 0})
ZERO_PLUS_PLUS = PLAIN.but(zero={"zero_hpz_partition_size": 2, "zero_quantized_gradients": True})
# An mpu stays with its process, so each has a launch to itself, or comes last.
LAUNCHES = [
    (2, {"one": ONE_FILE, "one-frozen": ONE_FILE.but(frozen="o_proj"), "alst": PLAIN.but(stage=2, sp=2)}),
    (2, {"megatron": PLAIN.but(stage=1, sp=2, mpu="megatron", config={"sequence_parallel_size": 2})}),
    (4, {"mics": PLAIN.but(mics=2, frozen="o_proj"), "zero++": ZERO_PLUS_PLUS,
         "alst-named": PLAIN.but(sp=2, sequence_rank_in_names=True)}),
]
FLAVOURS = {"one": "one model file", "alst": "Ulysses over 2", "megatron": "Ulysses over 2",
            "mics": "MiCS with shard size 2", "zero++": "ZeRO++ with hpZ over 2 and quantized gradients",
            "alst-named": "Ulysses over 2"}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("variants")
    for ranks, runs in LAUNCHES:
        launch(ranks, save, out, runs)
    return out


@pytest.mark.parametrize("name", FLAVOURS)
def test_each_is_named_and_merged(shardscope, saves, name):
    checkpoint = saves / name / "checkpoint"
    assert flavour_of(shardscope, checkpoint).endswith(FLAVOURS[name])
    shardscope("verify", checkpoint, "--deep", "--dp", next(ranks for ranks, runs in LAUNCHES if name in runs))
    assert "global_step2" in shardscope("latest", checkpoint).stdout
    assert_merges_to_the_live_state(shardscope, saves / name, checkpoint)


def test_plain_zero_resumes_each(shardscope, saves, tmp_path):
    jobs = []
    for name, stage in zip(FLAVOURS, (3, 3, 2, 3, 1, 3), strict=True):
        reshape(shardscope, saves / name / "checkpoint", tmp_path / name, "--dp", 3, "--zero-stage", stage)
        assert flavour_of(shardscope, tmp_path / name) == f"ZeRO-{stage}, bfloat16"
        jobs.append((saves / name, tmp_path / name, PLAIN.but(stage=stage, frozen="o_proj" * (name == "mics"))))
    launch(3, resume, jobs)


def test_each_resumes_as_its_own_kind(shardscope, saves, tmp_path):
    def job(name, run, *options, setting):
        out = tmp_path / f"{name}-{len(list(tmp_path.iterdir()))}"
        assert setting in "\n".join(reshape(shardscope, saves / name / "checkpoint", out, *options))
        return saves / name, out, run

    launch(2, resume, [
        job("one", PLAIN, setting="data-parallel size: 2"),
        job("zero++", ZERO_PLUS_PLUS, "--dp", 2, setting="zero_hpz_partition_size: any size that divides 2"),
        job("mics", PLAIN.but(mics=1, frozen="o_proj"), "--dp", 2, "--mics-shard-size", 1, setting="shard_size: 1"),
        job("alst-named", PLAIN.but(sp=2, stage=1), "--dp", 2, "--zero-stage", 1, setting="Ulysses")])
    launch(4, resume, [
        job("alst", PLAIN.but(mics=2), "--dp", 4, "--mics-shard-size", 2, setting="mics_shard_size: 2"),
        job("megatron", PLAIN.but(sp=2, stage=2, mpu="megatron"), "--dp", 4, "--zero-stage", 2, setting="Ulysses")])


def test_mics_keeps_its_shard_size_where_it_can(shardscope, saves, tmp_path):
    source = saves / "mics/checkpoint"
    for options, flavour, files in [(["--dp", 6], "MiCS with shard size 2", 2), (["--dp", 3], "bfloat16", 3),
                                    (["--plain"], "bfloat16", 4)]:
        out = tmp_path / str(files)
        reshape(shardscope, source, out, *options)
        assert flavour_of(shardscope, out).endswith(flavour)
        assert len(list(out.glob("*/*optim_states.pt"))) == files
        shardscope("diff", source, out)
    for options in (["--mics-shard-size", 3], ["--mics-shard-size", 2, "--zero-stage", 2]):
        assert "--mics-shard-size" in shardscope("reshape", source, tmp_path / "out", *options, status=2).stderr


@pytest.mark.parametrize(("name", "lost"), [
    ("mics", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ("alst-named", "bf16_zero_pp_rank_3_mp_rank_01_optim_states.pt"),
    ("one", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt")])
def test_a_missing_file_is_named(shardscope, saves, tmp_path, name, lost):
    checkpoint = shutil.copytree(saves / name / "checkpoint", tmp_path / "checkpoint")
    (checkpoint / "global_step2" / lost).unlink()
    findings = json.loads(shardscope("verify", checkpoint, "--json", status=1).stdout)["findings"]
    assert lost in [finding["file"] for finding in findings if finding["code"] == "missing_shard"]


def test_one_model_file_lacks_the_rest_of_the_frozen_parameters(shardscope, saves, tmp_path):
    checkpoint, out = saves / "one-frozen/checkpoint", tmp_path / "out.safetensors"
    assert "o_proj" in shardscope("merge", checkpoint, out, status=1).stderr
    shardscope("merge", checkpoint, out, "--trainable-only")
    live = torch.load(saves / "one-frozen/live.pt")[0]
    assert load_file(out).keys() == {name for name in live if "o_proj" not in name and "optimizer" not in name}
    assert all(value.equal(live[name]) for name, value in load_file(out).items())
