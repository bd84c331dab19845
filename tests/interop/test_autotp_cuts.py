"""A checkpoint without tensor parallelism is cut as AutoTP would cut its model."""

import shutil

from ds_oracle import launch

# isort: split
import pytest
import torch
import transformers
from variant_oracle import Run, assert_merges_to_the_live_state, flavour_of, reshape, resume, save, section_in, start

# Each has three key-value heads, which go unevenly to two ranks.
RUNS = {"llama": Run("llama"), "qwen3": Run("qwen3", stage=3), "phi3": Run("phi3", stage=1),
        **{name: Run(name, sizes={"num_attention_heads": 3}) for name in ("gpt_neox", "bloom", "gpt2")}}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("uncut")
    launch(1, save, out, RUNS)
    return out


@pytest.fixture(scope="module")
def cuts(shardscope, saves):
    """Maps each model to the run that the settings describe."""
    return {name: run.but(tp=2, config=section_in(
        reshape(shardscope, saves / name / "checkpoint", saves / name / "cut", "--tp", 2), "tensor_parallel"))
        for name, run in RUNS.items()}


def test_autotp_resumes_the_cut(shardscope, saves, cuts):
    for name in RUNS:
        assert flavour_of(shardscope, saves / name / "cut").endswith("AutoTP")
        assert_merges_to_the_live_state(shardscope, saves / name, saves / name / "cut")
    launch(2, resume, [(saves / name, saves / name / "cut", run) for name, run in cuts.items()])


def test_what_autotp_saves_goes_back_to_plain_zero(shardscope, saves, cuts, tmp_path):
    runs = {name: cuts[name] for name in ("qwen3", "gpt_neox", "bloom", "gpt2")}
    launch(2, save, tmp_path, runs)
    for name in runs:
        assert_merges_to_the_live_state(shardscope, tmp_path / name, tmp_path / name / "checkpoint")
        reshape(shardscope, tmp_path / name / "checkpoint", tmp_path / name / "plain", "--tp", 1)
    launch(1, resume, [(tmp_path / name, tmp_path / name / "plain", RUNS[name]) for name in runs])

    # An example gives the cut of a model that nothing else describes.
    bare = [shutil.copytree(folder / "gpt2/checkpoint", tmp_path / name, ignore=lambda *_: ["config.json"])
            for folder, name in ((saves, "source"), (tmp_path, "example"))]
    reshape(shardscope, bare[0], tmp_path / "like", "--like", bare[1])
    assert_merges_to_the_live_state(shardscope, saves / "gpt2", tmp_path / "like")
    launch(2, resume, [(saves / "gpt2", tmp_path / "like", cuts["gpt2"])])

    # Earlier releases do not record the cut.
    for name in ("gpt_neox", "bloom"):
        for path in (tmp_path / name).glob("checkpoint/*/*model_states.pt"):
            state = torch.load(path, weights_only=False)
            del state["universal_checkpoint_info"]
            torch.save(state, path)
        assert_merges_to_the_live_state(shardscope, tmp_path / name, tmp_path / name / "checkpoint")


def load_weights(checkpoint, run):
    engine = start(run, 1)
    engine.load_checkpoint(checkpoint, load_module_only=True)
    tokens = torch.arange(3, 11)[None]
    torch.testing.assert_close(engine(input_ids=tokens).logits, run.new_model(0)(input_ids=tokens).logits)


def test_a_hugging_face_folder_is_cut(shardscope, tmp_path):
    run = Run("llama", stage=0, dtype="fp32", tp=2)
    run.new_model(0).save_pretrained(tmp_path / "model")
    reshape(shardscope, tmp_path / "model", tmp_path / "cut", "--format", "deepspeed", "--tp", 2)
    launch(2, load_weights, tmp_path / "cut", run)


def test_a_cut_that_is_not_known_is_refused(shardscope, saves, tmp_path):
    def refusal(source):
        return shardscope("reshape", source, tmp_path / "out", "--format", "deepspeed", "--tp", 2, status=2).stderr

    source = shutil.copytree(saves / "llama/checkpoint", tmp_path / "source", ignore=lambda *_: ["config.json"])
    assert "--model" in refusal(source)
    transformers.GPT2LMHeadModel(RUNS["gpt2"].model_config()).save_pretrained(tmp_path / "gpt2")
    assert "Conv1D" in refusal(tmp_path / "gpt2")
