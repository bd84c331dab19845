"""fairscale's model-parallel layers save plain slices, and load what Shardscope cuts anew."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from llama_oracle import SECOND, THIRD, TOKENS, Job, launch

RULES = {"rules": [{"pattern": r".*\.(wo|w2)\.weight", "split": 1},
                   {"pattern": r".*norm\.weight", "split": "replicated"},
                   {"pattern": r".*\.weight", "split": 0}]}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = [Job(tmp_path_factory.mktemp("llama"), params) for params in (SECOND, THIRD)]
    launch(2, *jobs)
    return jobs


def test_fairscale_gives_the_same_logits_at_other_sizes(shardscope, jobs, tmp_path):
    for index, job in enumerate(jobs):
        shardscope("reshape", job.case / "model", tmp_path / f"one{index}", "--tp", 1)
        # One file does not show how the embedding is cut, so this takes it from the release.
        shardscope("reshape", tmp_path / f"one{index}", tmp_path / f"four{index}", "--tp", 4)
    for ranks, name in ((1, "one"), (4, "four")):
        launch(ranks, *(replace(job, folder=tmp_path / f"{name}{index}") for index, job in enumerate(jobs)))


@pytest.mark.parametrize("release", [0, 1], ids=["Llama 2", "Llama 3.1"])
def test_transformers_gives_the_same_logits_from_a_merged_folder(shardscope, jobs, tmp_path, release):
    job = jobs[release]
    # Such small buffers end in the middle of heads.
    shardscope("merge", job.case / "model", tmp_path / "model")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(model(TOKENS).logits, torch.load(job.case / "logits.pt"))


def test_a_config_that_does_not_fit_is_refused(shardscope, jobs, tmp_path):
    transformers.LlamaConfig(hidden_size=32, num_attention_heads=4, num_hidden_layers=3, intermediate_size=96,
                             vocab_size=40).save_pretrained(tmp_path)
    refusal = shardscope("merge", jobs[0].case / "model", tmp_path / "model", "--model", tmp_path, status=2).stderr
    assert "model.layers.2" in refusal


def test_a_merged_file_is_split_again(shardscope, jobs, tmp_path):
    job = jobs[1]
    shardscope("merge", job.case / "model", tmp_path / "all.safetensors")
    shutil.copy(job.case / "model/params.json", tmp_path)
    shardscope("reshape", tmp_path / "all.safetensors", tmp_path / "out", "--format", "llama", "--tp", 2)
    for name in ("consolidated.00.pth", "consolidated.01.pth"):
        torch.testing.assert_close(torch.load(tmp_path / "out" / name), torch.load(job.case / "model" / name),
                                   rtol=0, atol=0)
    refusal = shardscope("reshape", job.case / "model", tmp_path / "eight", "--tp", 8, status=2).stderr
    assert "num_key_value_heads" in refusal


def test_the_shapes_show_that_the_last_file_is_missing(shardscope, jobs, tmp_path):
    source = shutil.copytree(jobs[0].case / "model", tmp_path / "model")
    (source / "consolidated.01.pth").unlink()
    assert "consolidated.01.pth is missing" in shardscope("merge", source, tmp_path / "x.pt", status=1).stderr


def test_other_series_are_cut_by_rules(shardscope, jobs, tmp_path):
    job, source, rules = jobs[1], tmp_path / "source", tmp_path / "rules.json"
    source.mkdir()
    for rank in range(2):
        model = torch.load(job.case / f"model/consolidated.0{rank}.pth")
        torch.save({"model": model, "step": 7}, source / f"net-tp{rank}.pt")
    assert '"split":"?"' in shardscope("merge", source, tmp_path / "x.pt", status=2).stderr.replace(" ", "")
    rules.write_text(json.dumps({"rules": RULES["rules"][::2]}))
    assert "the same values" in shardscope("merge", source, tmp_path / "x.pt", "--rules", rules, status=2).stderr
    rules.write_text(json.dumps(RULES))
    shardscope("reshape", source, tmp_path / "four", "--tp", 4, "--rules", rules)
    # The output keeps the rules.
    shardscope("diff", tmp_path / "four", job.case / "model", "--weights-only")
    (tmp_path / "out").mkdir()
    for rank in range(4):
        saved = torch.load(tmp_path / f"four/net-tp{rank}.pt")
        assert saved["step"] == 7
        torch.save(saved["model"], tmp_path / f"out/consolidated.0{rank}.pth")
    launch(4, replace(job, folder=tmp_path / "out"))


def test_a_config_says_how_slices_with_the_names_of_transformers_are_cut(shardscope, tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
        hidden_size=32, num_attention_heads=4, num_hidden_layers=1, intermediate_size=48, vocab_size=40))
    model.save_pretrained(tmp_path / "model")
    source = tmp_path / "source"
    model.config.save_pretrained(source)

    def save_slices(by_columns):
        for rank in range(2):
            torch.save({name: value if value.ndim == 1 else value.chunk(2, int(name.split(".")[-2] in by_columns))[rank]
                        for name, value in model.state_dict().items()}, source / f"model-tp{rank}.pt")

    save_slices({"o_proj", "down_proj"})
    shardscope("diff", source, tmp_path / "model")
    # This square matrix is cut otherwise than the family says, which only its shape in the config shows.
    save_slices({"down_proj"})
    assert "o_proj" in shardscope("merge", source, tmp_path / "x.pt", status=2).stderr
