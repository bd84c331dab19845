"""Real DeepSpeed resumes what `reshape` writes, and must hold exactly the values of the run that saved it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ds_oracle
import pytest
import torch
from safetensors.torch import load_file

CASES = Path(__file__).resolve().parents[1] / "data/checkpoints"
DENSE, PIPE, MOE = "zero2-bf16-dp3", "3d-bf16-tp2-pp2-dp2", "moe-zero2-bf16-dp4-ep2"


def resume(folder, checkpoint, **job):
    case = json.loads((folder / "case.json").read_text()) | job
    ds_oracle.launch(case["dp"] * case["tp"] * case["pp"], ds_oracle.load, case, folder, checkpoint)


def flags(job):
    return [
        word
        for key, value in job.items()
        for word in ("--" + key.replace("_", "-").replace("stage", "zero-stage"), value)
    ]


def assert_merges_to_expected(shardscope, folder, checkpoint, tmp_path):
    shardscope("merge", checkpoint, tmp_path / "merged.safetensors", "--optimizer", "--force")
    merged = load_file(tmp_path / "merged.safetensors")
    for name, value in load_file(folder / "expected.safetensors").items():
        assert torch.equal(merged[name], value), name


@pytest.mark.parametrize(
    "name, job",
    [
        ("zero1-fp32-dp12", dict(dp=2)),
        ("zero1-bf16opt-dp2", dict(dp=3)),
        ("zero2-fp16-dp4", dict(dp=5)),
        ("zero3-bf16-dp3", dict(dp=2)),
        ("zero2-fp16-dp4", dict(dp=3, stage=3, sub_group_size=100)),
        ("zero3-fp16-dp2", dict(dp=3, stage=1)),
        ("zero1-fp32-dp12", dict(dp=1, stage=0)),
        ("v0.14-zero3-bf16-dp2", dict(dp=1, stage=2)),
        (MOE, dict(ep=4)),
        (MOE, dict(ep=1, dp=2)),
        (PIPE, dict(tp=4, pp=1, dp=1)),
        (PIPE, dict(tp=1, pp=4, dp=1)),
        ("universal-from-3d", dict(tp=1, pp=3, dp=1)),
        ("universal-from-zero3", dict(dp=2, stage=2)),
    ],
    ids=str,
)
def test_deepspeed_resumes(shardscope, tmp_path, name, job):
    shardscope("reshape", CASES / name / "checkpoint", tmp_path / "out", "--format", "deepspeed", *flags(job))
    resume(CASES / name, tmp_path / "out", **job)


def test_growing_from_one_rank(shardscope, tmp_path):
    shardscope("reshape", CASES / PIPE / "checkpoint", tmp_path / "one", *flags(dict(dp=1, tp=1, pp=1)))
    shardscope("reshape", tmp_path / "one", tmp_path / "out", *flags(dict(tp=2, pp=2)))
    resume(CASES / PIPE, tmp_path / "out", dp=1)


def test_one_universal_folder_loads_under_every_stage(shardscope, tmp_path):
    source = CASES / "zero2-fp16-dp4"
    shardscope("reshape", source / "checkpoint", tmp_path / "out", "--format", "universal")
    for stage in (1, 2, 3):
        resume(source, tmp_path / "out", dp=2, stage=stage, universal=True)


def test_a_universal_pipeline_loads_at_other_degrees(shardscope, tmp_path):
    shardscope("reshape", CASES / PIPE / "checkpoint", tmp_path / "out", "--format", "universal")
    resume(CASES / PIPE, tmp_path / "out", dp=1, tp=4, pp=1, universal=True)


def test_a_universal_checkpoint_holds_experts_for_one_rank_only(shardscope, tmp_path):
    arguments = ("reshape", CASES / MOE / "checkpoint", tmp_path / "out", "--format", "universal")
    assert "expert parallelism" in shardscope(*arguments, status=2).stderr
    shardscope(*arguments, "--ep", 1)
    resume(CASES / MOE, tmp_path / "out", dp=2, ep=1, universal=True)


def test_the_oracle_notices_experts_in_the_wrong_place(shardscope, tmp_path):
    shardscope("reshape", CASES / MOE / "checkpoint", tmp_path / "out", "--dp", 2)
    first, second = sorted((tmp_path / "out/global_step3").glob("*optim_states.pt"))
    shutil.copy(first, second)
    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        resume(CASES / MOE, tmp_path / "out", dp=2)


def with_config(monkeypatch, change):
    """Makes the oracle's ranks, which are forked, start DeepSpeed with a changed config."""
    initialize = ds_oracle.deepspeed.initialize

    def changed(*, config, **arguments):
        change(config)
        return initialize(config=config, **arguments)

    monkeypatch.setattr(ds_oracle.deepspeed, "initialize", changed)


def partitions_of(checkpoint):
    """What the ranks' files hold, without the names that DeepSpeed never looks at."""
    found = []
    for file in sorted(checkpoint.glob("*/*optim_states.pt")):
        state = torch.load(file, weights_only=False)["optimizer_state_dict"]
        found.append([state["single_partition_of_fp32_groups"], state["group_paddings"], state["partition_count"]])
    return found


def initial_checkpoint(case, out):
    ds_oracle.start_engine(case, 0).save_checkpoint(str(out))


def test_round_robin_is_redone_as_deepspeed_would(shardscope, tmp_path, monkeypatch):
    with_config(monkeypatch, lambda config: config["zero_optimization"].update(round_robin_gradients=True))
    case = json.loads((CASES / DENSE / "case.json").read_text())
    for ranks in (3, 2):
        ds_oracle.launch(ranks, initial_checkpoint, case | dict(dp=ranks), tmp_path / f"theirs{ranks}")
    shardscope("reshape", tmp_path / "theirs3", tmp_path / "ours", "--dp", 2)
    torch.testing.assert_close(partitions_of(tmp_path / "ours"), partitions_of(tmp_path / "theirs2"), rtol=0, atol=0)


def test_experts_may_be_placed_after_the_data_ranks(shardscope, tmp_path, monkeypatch):
    with_config(monkeypatch, lambda config: config.update(use_data_before_expert_parallelism=True))
    case = json.loads((CASES / MOE / "case.json").read_text())
    for ranks in (4, 2):
        ds_oracle.launch(ranks, initial_checkpoint, case | dict(dp=ranks), tmp_path / f"theirs{ranks}")
    shardscope("reshape", tmp_path / "theirs2", tmp_path / "ours", "--dp", 4)
    torch.testing.assert_close(partitions_of(tmp_path / "ours"), partitions_of(tmp_path / "theirs4"), rtol=0, atol=0)


def edited_copy(name, tmp_path, edit):
    """A copy of the case in which `edit(root, is_model_file)` has changed the model and optimizer files."""
    checkpoint = shutil.copytree(CASES / name / "checkpoint", tmp_path / "edited", copy_function=shutil.copyfile)
    for file in checkpoint.glob("*/*.pt"):
        if not file.name.startswith("layer"):
            root = torch.load(file, weights_only=False)
            edit(root, "model_states" in file.name)
            torch.save(root, file, _use_new_zipfile_serialization=False)
    return checkpoint


def test_experts_saved_without_parameter_shapes(shardscope, tmp_path):
    def as_before_0_19_3(root, _):
        for key in ("param_shapes", "buffer_names", "frozen_param_shapes", "frozen_param_fragments", "shared_params"):
            root.pop(key, None)

    checkpoint = edited_copy(MOE, tmp_path, as_before_0_19_3)
    assert_merges_to_expected(shardscope, CASES / MOE, checkpoint, tmp_path)
    shardscope("reshape", checkpoint, tmp_path / "out", "--dp", 2, "--ep", 1)
    resume(CASES / MOE, tmp_path / "out", dp=2, ep=1)


def test_one_list_of_shapes_in_the_optimizer_files(shardscope, tmp_path):
    name = "v0.6-zero1-fp16-dp4-elastic"
    groups = torch.load(next((CASES / name).glob("*/*/mp_rank*")), weights_only=False)["param_shapes"]

    def as_in(version):
        def edit(root, is_model_file):
            root["ds_version"] = version
            root.pop("param_shapes") if is_model_file else root.update(param_shapes=groups[0] | groups[1])

        return edit

    assert_merges_to_expected(shardscope, CASES / name, edited_copy(name, tmp_path, as_in("0.5.3")), tmp_path)
    older = edited_copy(name, tmp_path / "older", as_in("0.4.3"))
    assert "DeepSpeed 0.4.3" in shardscope("inspect", older, status=2).stderr


def test_a_config_saved_as_its_path(shardscope, tmp_path):
    def as_path(root, _):
        root["ds_config"] = "ds_config.json"

    checkpoint = edited_copy("zero2-fp16-dp3-round-robin", tmp_path, as_path)
    assert "round_robin_gradients: true" in shardscope("reshape", checkpoint, tmp_path / "out", "--dp", 2).stdout


@pytest.mark.parametrize("method, weights", [("", [0, 1, 1, 1, 1, 0, 0]), ("parameters", [384, *[1688] * 4, 32, 384])])
def test_stage_boundaries_are_deepspeeds(shardscope, tmp_path, method, weights):
    from deepspeed.runtime.utils import partition_balanced

    for stages in (3, 4):
        options = ["--pp", stages, "--dry-run", *(["--partition", method] if method else [])]
        starts = ", ".join(map(str, partition_balanced(weights, stages)[:-1]))
        assert (
            f"start at the layers {starts}\n"
            in shardscope("reshape", CASES / PIPE / "checkpoint", tmp_path / "out", *options).stdout
        )


@pytest.mark.parametrize("format", ["deepspeed", "dcp"])
def test_a_memory_limit_is_refused_with_one_that_holds(shardscope, build, tmp_path, format):
    command = [
        "reshape",
        CASES / DENSE / "checkpoint",
        tmp_path / "out",
        "--format",
        format,
        "--dp",
        "500",
        "--no-sync",
    ]
    limit = re.search(r"give --memory (\d+)M", shardscope(*command, "--memory", "1M", status=2).stderr)[1]
    assert not (tmp_path / "out").exists()
    # A fresh process starts it, because a child would inherit this one's peak.
    script = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); " \
             "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peak = subprocess.check_output(
        [sys.executable, "-c", script, build / "bin/shardscope", *command, "--memory", f"{limit}M"]
    )
    assert int(peak) <= int(limit) * 1024
