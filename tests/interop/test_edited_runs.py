"""Real DeepSpeed, the Trainer and transformers resume and load what the edits make."""

import dataclasses
import functools
import json
import shutil

import ds_jobs

# isort: split
import hf_oracle
import pytest
import torch
import transformers
from hf_oracle import Job
from safetensors.torch import load_file, save_file
from test_edits import PREFIXES, assert_same, edits_file
from torch import nn

RATE = 1e-2
LATE_STEP = 20_000


def save_two_steps(folder, stage, dtype):
    engine = ds_jobs.start(ds_jobs.seeded(0, ds_jobs.Net), stage, dtype)
    for part, name in enumerate(("early", "late")):
        ds_jobs.train(engine, 3, data=part)
        engine.save_checkpoint(folder / name)
        ds_jobs.keep(hf_oracle.deepspeed_state(engine), folder / f"{name}.pt")


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Gives a folder with two checkpoints of one run, and the live values of each."""

    @functools.cache
    def save(stage, dtype="bf16"):
        folder = tmp_path_factory.mktemp("run")
        ds_jobs.launch(2, save_two_steps, folder, stage, dtype)
        return folder, torch.load(folder / "early.pt"), torch.load(folder / "late.pt")

    return save


class Refactored(nn.Module):
    """This is Net with more tokens, a renamed layer, a layer cut in two, a transposed one, and none that mixes."""

    def __init__(self, width=12):
        super().__init__()
        self.embed = nn.Embedding(41, width)
        self.up_a, self.up_b = nn.Linear(width, 10), nn.Linear(width, 15)
        self.shrink = nn.ParameterDict([("weight", torch.zeros(25, width)), ("bias", torch.zeros(width))])
        self.lm_head = nn.Linear(width, 41)

    def forward(self, tokens):
        x = self.embed(tokens)
        hidden = nn.functional.gelu(torch.cat([self.up_a(x), self.up_b(x)], -1))
        return ds_jobs.ds_oracle.token_loss(self.lm_head(x + hidden @ self.shrink.weight + self.shrink.bias), tokens)


def resume(folder, make, stage, dtype, out):
    """Hands the test what the engine holds after loading, and after one more step."""
    engine = ds_jobs.start(ds_jobs.seeded(1, make), stage, dtype)
    engine.load_checkpoint(folder)
    before = hf_oracle.deepspeed_state(engine)
    with ds_jobs.deepspeed.zero.GatheredParameters(list(engine.module.parameters()), enabled=stage == 3):
        assert all(torch.equal(p, before[name].to(p.dtype)) for name, p in engine.module.named_parameters())
    settings = {"step": engine.global_steps, "adam": hf_oracle.adam_steps(engine.optimizer),
                "scale": engine.optimizer.loss_scale, "group": engine.optimizer.param_groups[0] | {"params": None}}
    ds_jobs.train(engine, 1, data=2)
    ds_jobs.keep((before, hf_oracle.deepspeed_state(engine), settings), out)


def resumed(folder, stage, make=ds_jobs.Net, dtype="bf16", ranks=2):
    ds_jobs.launch(ranks, resume, folder, make, stage, dtype, folder.parent / "resumed.pt")
    return torch.load(folder.parent / "resumed.pt")


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_resumes_an_average_with_a_layer_rolled_back(shardscope, steps, tmp_path, stage):
    run, early, late = steps(stage)
    edits = edits_file(tmp_path, {"edit": "average", "from": "early", "weights": [1, 3]})
    shardscope("edit", run / "late", tmp_path / "out", "--edits", edits, "--input", f"early={run / 'early'}",
               "--take", "down.*", "--from", run / "early")
    expected = {name: early[name] if "down." in name else value if name.startswith("optimizer.")
                else ((early[name].double() + 3 * value.double()) / 4).float() for name, value in late.items()}
    assert_same(resumed(tmp_path / "out", stage)[0], expected)


def test_deepspeed_resumes_a_refactored_model(shardscope, steps, tmp_path):
    run, _, late = steps(2)
    split = [{"edit": "split", "tensors": "up.*", "into": ["up_a.*", "up_b.*"], "sizes": [2, 3]},
             {"edit": "transpose", "tensors": "shrink.weight"}]
    command = ["reshape", run / "late", tmp_path / "out", "--zero-stage", 3, "--dp", 3, "--rename", r"^down\.=shrink.",
               "--drop", "mix.*", "--resize-vocabulary", 41, "--edits"]
    assert "by position" in shardscope(*command, edits_file(tmp_path, *split), status=2).stderr
    shardscope(*command, edits_file(tmp_path, *split, {"edit": "order", "tensors": "*"}))
    found, after, _ = resumed(tmp_path / "out", 3, Refactored, ranks=3)
    for prefix in PREFIXES:
        for kind in ("weight", "bias"):
            parts = [found[f"{prefix}up_{part}.{kind}"] for part in "ab"]
            assert torch.equal(torch.cat(parts), late[f"{prefix}up.{kind}"])
        assert torch.equal(found[f"{prefix}shrink.weight"], late[f"{prefix}down.weight"].T)
    for name in ("embed.weight", "lm_head.weight", "lm_head.bias"):
        assert all(torch.equal(found[prefix + name][:37], late[prefix + name]) for prefix in PREFIXES)
        torch.testing.assert_close(found[name][37:], late[name].mean(0).expand_as(found[name][37:]))
        assert not found[f"optimizer.exp_avg.{name}"][37:].any()
        assert (found[f"optimizer.exp_avg_sq.{name}"][37:] >= late[f"optimizer.exp_avg_sq.{name}"].max() / 4).all()
        assert (after[name] - found[name])[37:].abs().max() <= RATE


def test_deepspeed_takes_the_settings(shardscope, steps, tmp_path):
    run, _, late = steps(2, "fp16")
    settings = ["lr=3e-4", "betas=0.8,0.9", "eps=1e-6", "group.0.weight_decay=0.3", "step=700", "loss_scale=128"]
    shardscope("edit", run / "late", tmp_path / "out", *(f"--set={each}" for each in settings))
    found, _, held = resumed(tmp_path / "out", 2, dtype="fp16")
    assert_same(found, late)
    assert (held["step"], held["adam"], held["scale"]) == (700, {700}, 128)
    assert [held["group"][key] for key in ("lr", "betas", "eps", "weight_decay")] == [3e-4, (0.8, 0.9), 1e-6, 0.3]


def largest_update(before, after, names):
    """Gives it in learning rates, without AdamW's decay of 0.01."""
    return max((after[name] - before[name] * (1 - 0.01 * RATE)).abs().max() / RATE for name in names)


def age(checkpoint, out, change=lambda state: None):
    """Gives a run of a few steps the step and the variances of a long one."""
    shutil.copytree(checkpoint, out)
    for file in out.rglob("*_optim_states.pt"):
        saved = torch.load(file, weights_only=False)
        for state in saved["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            state["exp_avg_sq"] /= 1 - 0.999 ** int(state["step"])
            state["step"].fill_(LATE_STEP)
            change(state)
        torch.save(saved, file)


@pytest.mark.parametrize("pattern", ["up.*", "*"])
def test_a_reset_updates_no_more_than_a_fresh_adam(shardscope, steps, tmp_path, pattern):
    age(steps(2)[0] / "late", tmp_path / "aged")
    shardscope("edit", tmp_path / "aged", tmp_path / "out", "--reset-optimizer", pattern)
    shardscope("doctor", tmp_path / "out")
    before, after, _ = resumed(tmp_path / "out", 2)
    assert not before["optimizer.exp_avg.up.weight"].any()
    assert 0.01 < largest_update(before, after, ["up.weight", "up.bias"]) <= 1.001


def test_a_reset_allows_for_a_step_that_a_later_edit_sets(shardscope, steps, tmp_path):
    shardscope("edit", steps(2)[0] / "late", tmp_path / "out", "--reset-optimizer", "up.*", f"--set=step={LATE_STEP}")
    assert largest_update(*resumed(tmp_path / "out", 2)[:2], ["up.weight", "up.bias"]) <= 1.001


def test_zero_moments_at_a_late_step_would_update_too_much(steps, tmp_path):
    age(steps(2)[0] / "late", tmp_path / "zeroed", lambda state: [state[each].zero_() for each in hf_oracle.MOMENTS])
    assert largest_update(*resumed(tmp_path / "zeroed", 2)[:2], ["up.weight"]) > 3


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def save(**settings):
        job = Job(tmp_path_factory.mktemp("trainer"), model={"tie_word_embeddings": True}, **settings)
        return job, hf_oracle.save(job)

    return save


@pytest.mark.parametrize("settings", [{"stage": 2}, {"fsdp": "SHARDED_STATE_DICT"}, {"plain": True}], ids=str)
def test_the_trainer_resumes_with_more_tokens_at_another_rate(shardscope, trained, tmp_path, settings):
    job, source = trained(**settings)
    out = tmp_path / "checkpoint-3"
    shardscope("edit", source, out, "--resize-vocabulary", 53, "--set", "lr=1e-3", "--model", job.case)
    shardscope("verify", out, "--deep")
    shardscope("merge", out, tmp_path / "expected.safetensors", "--optimizer", "--drop-tied")
    edited, live = load_file(tmp_path / "expected.safetensors"), load_file(job.case / "expected.safetensors")
    assert_same({name: edited[name][:len(value)] for name, value in live.items()}, live)
    shutil.copy(out / "config.json", tmp_path)
    hf_oracle.resume_in_trainer(dataclasses.replace(job, case=tmp_path, folder=out, rate=1e-3, peak=2e-3))
    if "fsdp" not in settings:
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
        assert model.lm_head.weight is model.model.embed_tokens.weight and model.config.vocab_size == 53
        assert torch.equal(model.lm_head.weight, edited["model.embed_tokens.weight"])


def test_a_parameter_with_its_own_step_restarts_as_in_a_fresh_adam(shardscope, trained, tmp_path):
    source, name = trained(plain=True)[1], "model.norm.weight"
    shardscope("edit", source, tmp_path / "out", "--reset-optimizer", name, "--set", "group.0.eps=1e-7")
    saved = torch.load(tmp_path / "out/optimizer.pt")
    names = [each for group in saved["param_groups"] for each in group["param_names"]]
    assert [each for at, each in enumerate(names) if saved["state"][at]["step"] != 3] == [name]
    assert not any(value.any() for value in saved["state"][names.index(name)].values())
    # ZeRO has one step for a group, at which these zeros would be unsafe.
    to_zero = ["reshape", tmp_path / "out", tmp_path / "zero", "--format", "deepspeed"]
    assert "--reset-optimizer" in shardscope(*to_zero, status=2).stderr
    shardscope(*to_zero, "--reset-optimizer", name)
    shardscope("merge", tmp_path / "zero", tmp_path / "zero.safetensors", "--optimizer")
    assert load_file(tmp_path / "zero.safetensors")[f"optimizer.exp_avg_sq.{name}"].min() > 0


def test_the_trainers_collapsed_loss_scale_is_repaired(shardscope, trained, tmp_path):
    bad = shutil.copytree(trained(plain=True)[1], tmp_path / "bad")
    torch.save(torch.amp.GradScaler("cpu", init_scale=0.25).state_dict(), bad / "scaler.pt")
    assert "loss_scale_collapsed" in shardscope("doctor", bad, status=1).stdout
    shardscope("repair", bad, tmp_path / "out")
    scaler = torch.amp.GradScaler("cpu", init_scale=2)
    scaler.load_state_dict(torch.load(tmp_path / "out/scaler.pt"))
    assert scaler.get_scale() == 65536


def test_the_trainers_counters_follow_the_step(shardscope, trained, tmp_path):
    shardscope("edit", trained(stage=2)[1], tmp_path / "out", "--set", "step=5")
    assert json.loads((tmp_path / "out/trainer_state.json").read_text())["global_step"] == 5
    assert torch.load(tmp_path / "out/scheduler.pt")["last_epoch"] == 5
    assert (tmp_path / "out/latest").read_text() == "global_step5"
    assert not json.loads(shardscope("verify", tmp_path / "out", "--json").stdout)["findings"]


@pytest.mark.parametrize("family, size", [("llama", 64), ("gpt2", 51), ("mixtral", 40)])
def test_a_models_folder_is_resized_as_by_transformers(shardscope, tmp_path, family, size):
    hf_oracle.write_config(tmp_path / "in", family, **({"max_position_embeddings": 48} if family == "gpt2" else {}))
    model = hf_oracle.new_model(tmp_path / "in", 0).bfloat16()
    model.save_pretrained(tmp_path / "in", max_shard_size="6KB" if family == "llama" else "1GB")
    (tmp_path / "in/README.md").write_text("mine")
    shardscope("edit", tmp_path / "in", tmp_path / "out", "--resize-vocabulary", size)
    assert (tmp_path / "out/README.md").read_text() == "mine"
    assert (tmp_path / "out/model.safetensors").exists() == (tmp_path / "in/model.safetensors").exists()
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[48:] = layer.weight[:48].double().mean(0)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_a_run_averages_with_a_models_folder(shardscope, tmp_path):
    job = Job(tmp_path, model={"family": "mixtral", "num_local_experts": 4})
    source, other = hf_oracle.save(job), hf_oracle.new_model(tmp_path, 5)
    other.save_pretrained(tmp_path / "other")
    live = load_file(tmp_path / "expected.safetensors")
    expected = {name: ((value.double() + live[name]) / 2).float() for name, value in other.state_dict().items()}
    for index, order in enumerate([(source, tmp_path / "other"), (tmp_path / "other", source)]):
        shardscope("average", *order, "--out", tmp_path / f"soup{index}")
        assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"soup{index}").state_dict(), expected)
    save_file({"model.norm.weight": torch.ones(16)}, tmp_path / "part.safetensors")
    assert "has no" in shardscope("average", tmp_path / "part.safetensors", source, "--out", tmp_path / "x",
                                  status=2).stderr
