"""Mixtures of experts of transformers, as DeepSpeed's AutoEP saves and resumes them."""

import json
import shutil
from argparse import Namespace

from ds_oracle import launch

# isort: split
import pytest
import torch
import transformers
from deepspeed.checkpoint import ds_to_universal
from variant_oracle import (
    Run,
    assert_merges_to_the_live_state,
    flavour_of,
    live_state,
    reshape,
    resume,
    save,
    section_in,
    start,
)

RUNS = {
    "mixtral": Run("mixtral", ep=2),
    "qwen3": Run("qwen3_moe", ep=2, stage=1),
    "deepseek": Run("deepseek_v3", ep=2, stage=3, zero={"sub_group_size": 300}),
    "qwen2": Run("qwen2_moe", ep=2, stage=3, own_optimizer=True),
    "frozen": Run("mixtral", ep=2, frozen="1.mlp.experts"),
}
WITH_AUTOTP = Run("qwen3_moe", ep=2, tp=2, stage=1)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("autoep")
    launch(2, save, out, RUNS)
    launch(4, save, out, {"autotp": WITH_AUTOTP})
    return out


@pytest.mark.parametrize("name", [*RUNS, "autotp"])
def test_transformers_loads_the_merged_model(shardscope, saves, tmp_path, name):
    checkpoint = saves / name / "checkpoint"
    assert flavour_of(shardscope, checkpoint).endswith("AutoEP")
    shardscope("verify", checkpoint, "--deep", "--ep", 2)
    assert_merges_to_the_live_state(shardscope, saves / name, checkpoint)
    shardscope("merge", checkpoint, tmp_path / "model")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    live = torch.load(saves / name / "live.pt")[0]
    assert all(parameter.equal(live[key]) for key, parameter in model.named_parameters())


def test_other_sizes_and_stages_resume(shardscope, saves, tmp_path):
    def job(name, ranks, ep, stage):
        out = tmp_path / f"{name}-{ranks}"
        settings = reshape(shardscope, saves / name / "checkpoint", out, "--dp", ranks, "--ep", ep, "--tp", 1,
                           "--zero-stage", stage)
        assert_merges_to_the_live_state(shardscope, saves / name, out)
        run = RUNS.get(name, WITH_AUTOTP)
        return saves / name, out, run.but(ep=ep, tp=0, stage=stage, config=section_in(settings, "expert_parallel"))

    launch(4, resume, [job("mixtral", 4, 2, 3), job("qwen3", 4, 2, 2), job("qwen2", 4, 2, 3)])
    launch(1, resume, [job("deepseek", 1, 1, 2), job("frozen", 1, 1, 2), job("autotp", 1, 1, 3)])


def test_plain_zero_resumes_it_and_the_way_back(shardscope, saves, tmp_path):
    plain, back = [], []
    for name, stage in (("mixtral", 3), ("qwen3", 1), ("deepseek", 2), ("qwen2", 2)):
        source, run = saves / name, RUNS[name].but(own_optimizer=False)
        reshape(shardscope, source / "checkpoint", tmp_path / name, "--plain", "--dp", 1, "--zero-stage", stage)
        assert "AutoEP" not in flavour_of(shardscope, tmp_path / name)
        shardscope("diff", source / "checkpoint", tmp_path / name)
        plain.append((source, tmp_path / name, run.but(ep=0, stage=stage)))
        settings = reshape(shardscope, tmp_path / name, tmp_path / f"{name}-back", "--dp", 2, "--ep", 2, "--model",
                           source / "checkpoint")
        back.append((source, tmp_path / f"{name}-back",
                     run.but(stage=stage, config=section_in(settings, "expert_parallel"))))
    launch(1, resume, plain)
    launch(2, resume, back)


def test_universal_checkpoints(shardscope, saves, tmp_path):
    jobs = []
    for name, stage in (("mixtral", 3), ("deepseek", 2)):
        reshape(shardscope, saves / name / "checkpoint", tmp_path / name, "--format", "universal")
        assert_merges_to_the_live_state(shardscope, saves / name, tmp_path / name)
        jobs.append((saves / name, tmp_path / name,
                     RUNS[name].but(stage=stage, config={"checkpoint": {"load_universal": True}})))
        theirs = tmp_path / f"{name}-theirs"
        ds_to_universal.main(Namespace(
            input_folder=str(saves / name / "checkpoint/global_step2"), output_folder=str(theirs / "universal"),
            num_extract_workers=1, num_merge_workers=1, keep_temp_folder=False, strict=True,
            inject_missing_state=False))
        assert_merges_to_the_live_state(shardscope, saves / name, theirs / "universal")
    launch(2, resume, jobs)


def test_what_cannot_be_right_is_refused(shardscope, saves, tmp_path):
    def refusal(name, *options):
        return shardscope("reshape", saves / name / "checkpoint", tmp_path / "out", *options, status=2).stderr

    assert "does not divide the 4 experts" in refusal("mixtral", "--dp", 3, "--ep", 3)
    assert "does not divide 3 ranks" in refusal("mixtral", "--dp", 3)
    assert "frozen experts" in refusal("frozen", "--zero-stage", 3)
    assert "--tp 1" in refusal("autotp", "--dp", 4)


def test_a_score_bias_is_not_dropped_unasked(shardscope, saves, tmp_path):
    reshape(shardscope, saves / "deepseek/checkpoint", tmp_path / "plain", "--plain", "--dp", 1, "--zero-stage", 1)
    path = next((tmp_path / "plain").glob("*/mp_rank_00_model_states.pt"))
    state = torch.load(path, weights_only=False)
    state["module"]["model.layers.1.mlp.gate.e_score_correction_bias"] += 1
    torch.save(state, path)
    options = ["--dp", 2, "--ep", 2, "--model", saves / "deepseek/checkpoint"]
    refusal = shardscope("reshape", tmp_path / "plain", tmp_path / "out", *options, status=2).stderr
    assert "e_score_correction_bias" in refusal and "--allow-loss" in refusal


def test_a_missing_or_foreign_expert_file_is_named(shardscope, saves, tmp_path):
    name = "layer_1_expert_2_mp_rank_00_model_states.pt"
    checkpoint = shutil.copytree(saves / "mixtral/checkpoint", tmp_path / "checkpoint")
    shutil.copy(saves / "frozen/checkpoint/global_step2" / name, checkpoint / "global_step2")
    assert name in shardscope("merge", checkpoint, tmp_path / "out.safetensors", status=1).stderr
    (checkpoint / "global_step2" / name).unlink()
    (finding,) = json.loads(shardscope("verify", checkpoint, "--json", status=1).stdout)["findings"]
    assert (finding["file"], finding["rank"]) == (name, 1)
    assert "model.layers.1.mlp.experts.down_proj" in finding["tensors"]


def load_masters(saves, out):
    for name in ("mixtral", "deepseek"):
        engine = start(RUNS[name], 1)
        engine.load_checkpoint(out / name, load_lr_scheduler_states=False)
        live = torch.load(saves / name / "live.pt")[0]
        masters = {key: value for key, value in live.items() if not key.startswith("optimizer.")}
        torch.testing.assert_close(live_state(engine, RUNS[name], moments=False), masters, rtol=0, atol=0)


def test_a_hugging_face_folder_follows_an_autoep_checkpoint(shardscope, saves, tmp_path):
    for name in ("mixtral", "deepseek"):
        example = saves / name / "checkpoint"
        shardscope("merge", example, tmp_path / f"{name}-model")
        reshape(shardscope, tmp_path / f"{name}-model", tmp_path / name, "--like", example)
    launch(2, load_masters, saves, tmp_path)
