"""Files of another run or rank at the same step are caught, and healthy checkpoints of real DeepSpeed are not."""

import json
import os
import shutil

import ds_jobs
import pytest
import torch
from ds_jobs import Net, seeded, shard, start, train
from safetensors.torch import load_file, save_file
from test_reshape import CASES, MOE, PIPE

FORMS = {
    "zero1-fp32": dict(stage=1, dtype="fp32"),
    "bf16-optimizer": dict(stage=1, data_types={"grad_accum_dtype": "fp32"}),
    "zero2-fp16": dict(stage=2, dtype="fp16"),
    "zero3": dict(stage=3, zero={"stage3_gather_16bit_weights_on_model_save": True}),
}
QUANTIZED = {"weight_quantization": {
    "shared_parameters": {"enabled": True, "schedule_offset": 0, "quantize_weight_in_forward": False},
    "different_groups": {"all": {"params": {"start_bits": 4, "target_bits": 4}, "modules": ["up", "down"]}}}}


def save_runs(out):
    for name, form in FORMS.items():
        # These two fine-tunings of one model differ only in their data.
        for run, data in (("a", 0), ("b", 1)):
            engine = start(seeded(0, Net), lr=1e-4, **form)
            train(engine, data=data)
            engine.save_checkpoint(out / name / run)
            if form["stage"] == 3:
                engine.save_16bit_model(out / name / run)
    train(engine)
    engine.save_16bit_model(out / "later")
    engine = start(seeded(0, Net), 3, lr=1e-3)
    train(engine)
    engine.save_checkpoint(out / "other-rate")

    engine = start(seeded(0, Net), 2, "fp16")
    train(engine)
    train(engine, 1, loss_of=lambda engine, tokens: engine(tokens) * 1e9)
    assert engine.skipped_steps == 1
    engine.save_checkpoint(out / "skipped")
    engine.module.up.bias.data[0] = 0.5
    engine.save_checkpoint(out / "clamped")

    from deepspeed.compression.compress import init_compression
    config = {"train_batch_size": 4, "compression_training": QUANTIZED}
    engine = start(init_compression(seeded(0, Net), config), 2, "fp16", compression_training=QUANTIZED)
    train(engine)
    assert len(engine.module.up.weight.unique()) <= 16
    engine.save_checkpoint(out / "quantized")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    ds_jobs.launch(2, save_runs, out)
    return out


def copy_of(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "in", copy_function=shutil.copyfile)


def exchange(first, second, keep_names=True):
    """Saved anew, the files no longer tell which rank wrote them."""
    if keep_names:
        contents = first.read_bytes(), second.read_bytes()
        second.write_bytes(contents[0])
        first.write_bytes(contents[1])
        return
    roots = [torch.load(file, weights_only=False) for file in (first, second)]
    torch.save(roots[0], second)
    torch.save(roots[1], first)


def caught(shardscope, source, tmp_path):
    """The names of the files that are blamed."""
    for command in (["merge"], ["merge", "--allow-loss"], ["reshape", "--dp", 4], ["reshape", "--dry-run"]):
        shardscope(command[0], source, tmp_path / "out", *command[1:], status=1)
    assert not (tmp_path / "out").exists()
    findings = json.loads(shardscope("verify", source, "--deep", "--json", status=1).stdout)["findings"]
    return {finding["file"] for finding in findings if finding["code"] == "foreign_shard"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_of_another_run(shardscope, runs, tmp_path, form, rank):
    source = copy_of(runs / form / "a", tmp_path)
    shardscope("verify", source, "--deep")
    shutil.copy(shard(runs / form / "b", rank), shard(source, rank))
    assert caught(shardscope, source, tmp_path) == {shard(source, rank).name}


def test_a_model_file_of_another_run(shardscope, runs, tmp_path):
    source = copy_of(runs / "zero2-fp16/a", tmp_path)
    shutil.copy(runs / "zero2-fp16/b/global_step2/mp_rank_00_model_states.pt", source / "global_step2")
    assert caught(shardscope, source, tmp_path)
    os.truncate(shard(source, 1), 100)
    assert "do not round" in shardscope("merge", source, tmp_path / "out", "--allow-loss", status=1).stderr
    for rank in (0, 1):
        shard(source, rank).unlink()
    shardscope("merge", source, tmp_path / "out", "--allow-loss")


def test_a_universal_parameter_of_another_run(shardscope, runs, tmp_path):
    for run in "ab":
        shardscope("reshape", runs / "zero1-fp32" / run, tmp_path / run, "--format", "universal")
    name = "zero/mix.weight/fp32.pt"
    shutil.copy(tmp_path / "b/global_step2_universal" / name, tmp_path / "a/global_step2_universal" / name)
    assert caught(shardscope, tmp_path / "a", tmp_path) == {name}


@pytest.mark.parametrize(
    "case, first, second",
    [
        (PIPE, "*rank_0_mp_rank_02_optim*", "*rank_0_mp_rank_03_optim*"),
        (PIPE, "layer_01-model_01*", "layer_02-model_01*"),
        (MOE, "*rank_0_mp_rank_00_optim*", "*rank_1_mp_rank_00_optim*"),
        (MOE, "*rank_1_mp_rank_00_optim*", "*rank_2_mp_rank_00_optim*"),
    ],
)
def test_files_of_other_ranks_show_in_their_values(shardscope, tmp_path, case, first, second):
    source = copy_of(CASES / case / "checkpoint", tmp_path)
    files = [next(file for file in source.rglob(name) if "expp" not in file.name) for name in (first, second)]
    exchange(*files, keep_names=False)
    assert {file.name for file in files} & caught(shardscope, source, tmp_path)
    # Where nothing vouches for either of two files that disagree, the finding names both.
    findings = json.loads(shardscope("verify", source, "--deep", "--json", status=1).stdout)["findings"]
    assert all(any(file.name in each["message"] for each in findings if each["code"] == "foreign_shard")
               for file in files)


@pytest.mark.parametrize("kind", ["optim", "model"])
def test_zero3_files_of_other_ranks_show_in_their_archives(shardscope, tmp_path, kind):
    source = copy_of(CASES / "zero3-bf16-dp3/checkpoint", tmp_path)
    files = sorted(source.rglob(f"*_{kind}_states.pt"))[1:]
    exchange(*files)
    assert caught(shardscope, source, tmp_path) == {file.name for file in files}


def test_zero3_without_a_model_of_its_step(shardscope, runs, tmp_path):
    source = copy_of(runs / "zero3/b", tmp_path)
    shutil.copy(runs / "later/pytorch_model.bin", source)
    assert "ZeRO-3 saves no weights" in shardscope("verify", source, "--deep").stdout
    shutil.copy(shard(runs / "other-rate", 1), shard(source, 1))
    assert caught(shardscope, source, tmp_path) == {shard(source, 1).name}


def test_a_trainers_gathered_model_is_of_the_same_step(shardscope, runs, tmp_path):
    source = copy_of(runs / "zero3/a", tmp_path)
    save_file(torch.load(source / "pytorch_model.bin"), source / "model.safetensors")
    (source / "trainer_state.json").write_text('{"global_step": 2}')
    exchange(shard(source, 0), shard(source, 1), keep_names=False)
    assert len(caught(shardscope, source, tmp_path)) == 2


@pytest.mark.parametrize("name", ["skipped", "clamped", "quantized"])
def test_healthy_checkpoints_pass(shardscope, runs, tmp_path, name):
    shardscope("verify", runs / name, "--deep")
    shardscope("merge", runs / name, tmp_path / "out.safetensors")


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 100)], ids=["missing", "truncated"])
@pytest.mark.parametrize("case, mp", [("zero2-bf16-dp3", 0), ("zero1-bf16opt-dp2", 0), (PIPE, 3), (MOE, 0)])
def test_weights_outlive_an_optimizer_file(shardscope, tmp_path, case, mp, damage):
    source, out = copy_of(CASES / case / "checkpoint", tmp_path), tmp_path / "out.safetensors"
    damage(shard(source, 1, mp))
    assert "merge --allow-loss" in shardscope("merge", source, out, status=1).stderr
    shardscope("reshape", source, tmp_path / "out", "--dp", 2, "--allow-loss", status=1)
    assert "all fp32 masters" in shardscope("merge", source, out, "--allow-loss", "--dry-run").stdout
    shardscope("merge", source, out, "--allow-loss")
    merged = load_file(out)
    for name, value in load_file(CASES / case / "expected.safetensors").items():
        if not name.startswith("optimizer."):
            assert torch.equal(merged[name], value if name in ("shift", "seen") else value.bfloat16().float()), name


@pytest.mark.parametrize("case, lost", [("zero3-bf16-dp3", "*rank_1*optim*"), (MOE, "layer_0_expert_1_*")])
def test_lost_weights_are_never_made_up(shardscope, tmp_path, case, lost):
    source = copy_of(CASES / case / "checkpoint", tmp_path)
    for file in (shard(source, 0), next(source.rglob(lost))):
        os.truncate(file, 100)
    assert "--allow-loss" not in shardscope("merge", source, tmp_path / "out", "--allow-loss", status=1).stderr
