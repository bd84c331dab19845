"""LoRA runs under ZeRO and FSDP become adapters that PEFT loads, resume when reshaped, and are completed by --base."""

import dataclasses
import functools
import json
import shutil

import peft_oracle

# isort: split
import hf_oracle
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader

SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"
HEAD = {"modules_to_save": ["lm_head"]}
EMBEDDINGS = {"target_modules": ["q_proj", "v_proj", "embed_tokens"], **HEAD}
TIED = {"tie_word_embeddings": True}
RUNS = {
    "zero2": {"adapter": EMBEDDINGS},
    "zero3": {"stage": 3, "name": "chat", "adapter": {"use_dora": True}},
    "fsdp1": {"fsdp": SHARDED, "fsdp_version": 1, "adapter": HEAD},
    "fsdp2": {"fsdp": SHARDED, "adapter": EMBEDDINGS},
    "fsdp1-full": {"fsdp": FULL, "fsdp_version": 1, "name": "chat"},
    "fsdp2-full": {"fsdp": FULL, "adapter": HEAD},
    "script": {"script": True, "model": TIED},
    "script-whole": {"script": True, "stage": 3, "exclude": False, "model": {"attention_bias": True},
                     "adapter": {"bias": "lora_only"}},
    "frozen": {"script": True, "stage": 3, "adapter": None},
    "frozen-tied": {"script": True, "adapter": None, "model": TIED},
}
ADAPTERS = [name for name, run in RUNS.items() if run.get("adapter", {}) is not None]
TOKENS = torch.arange(3, 30)[None]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        job = peft_oracle.Job(tmp_path_factory.mktemp(name), **RUNS[name])
        return job, peft_oracle.save(job)

    return save


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def assert_same_logits(model, expected):
    assert torch.equal(model.eval()(TOKENS).logits, expected.eval()(TOKENS).logits)


def config_for(job):
    """Neither a script nor FSDP's sharded state saves the adapter's config."""
    return ["--model", job.case / "config"] if job.adapter is not None and (job.script or job.fsdp == SHARDED) else []


def tensors_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_loads_the_adapter(shardscope, saved, tmp_path, name):
    job, source = saved(name)
    live = peft_oracle.trained_model(job)
    assert not torch.equal(live(TOKENS).logits, peft_oracle.base_model(job)(TOKENS).logits)
    expected = peft.get_peft_model_state_dict(live, adapter_name=job.name)
    for out, flags in [("asked", ["--trainable-only"])] + [("unasked", [])] * job.exclude:
        shardscope("merge", source, tmp_path / out, *flags, *config_for(job))
        assert_same(tensors_in(tmp_path / out), expected)
        assert_same_logits(peft.PeftModel.from_pretrained(peft_oracle.base_model(job), tmp_path / out), live)
    shardscope("verify", source, "--deep")
    shardscope("merge", source, tmp_path / "all.safetensors", "--trainable-only", "--optimizer")
    assert_same(load_file(tmp_path / "all.safetensors"), load_file(job.case / "expected.safetensors"))


@pytest.mark.parametrize("name, flags, loader", [
    ("zero2", ["--zero-stage", 3], {"stage": 3}),
    ("zero3", [], {}),
    ("zero3", ["--format", "dcp"], {"fsdp": SHARDED}),
    ("zero2", ["--format", "fsdp-full"], {"fsdp": FULL}),
    # Under FSDP1, PEFT 0.22 loads no adapter from any checkpoint, so FSDP2 judges what FSDP1 saved.
    ("fsdp1", [], {"fsdp_version": 2}),
    ("fsdp1-full", ["--format", "dcp"], {"fsdp": SHARDED, "fsdp_version": 2}),
    ("fsdp2", [], {}),
    ("fsdp2", ["--format", "deepspeed"], {"fsdp": ""}),
    ("zero2", ["--format", "dcp"], {"fsdp": SHARDED})])
def test_the_trainer_resumes_a_reshape(shardscope, saved, tmp_path, name, flags, loader):
    job, source = saved(name)
    shardscope("reshape", source, tmp_path / "checkpoint-3", "--dp", 3, *flags)
    # FSDP's sharded state also needs the frozen embeddings that the adapter adapts.
    gains_embeddings = name == "zero2" and "dcp" in flags
    found = json.loads(shardscope("diff", source, tmp_path / "checkpoint-3", "--weights-only", "--json",
                                  status=int(gains_embeddings)).stdout)
    assert not found["differences"] and not found["only_in_a"] and not found["settings"]
    assert all("embed_tokens" in name or "lm_head" in name for name in found["only_in_b"])
    peft_oracle.resume(dataclasses.replace(job, folder=tmp_path / "checkpoint-3", ranks=3, **loader))


def test_a_reshape_keeps_the_keys_of_sharded_state(shardscope, saved, tmp_path):
    source = saved("fsdp1")[1]
    shardscope("reshape", source, tmp_path / "out", "--dp", 3)
    for part in ("pytorch_model_fsdp_0", "optimizer_0"):
        before, after = (FileSystemReader(folder / part).read_metadata().state_dict_metadata
                         for folder in (source, tmp_path / "out"))
        assert {key for key in after if "shardscope" not in key} == before.keys()


@pytest.mark.parametrize("name", [name for name in RUNS if name != "script-whole"])
def test_the_base_supplies_the_rest(shardscope, saved, tmp_path, name):
    job, source = saved(name)
    live, base = peft_oracle.trained_model(job), ["--base", job.case / "base"]
    shardscope("merge", source, tmp_path / "all.safetensors", *base)
    assert_same(load_file(tmp_path / "all.safetensors"), live.state_dict())
    shardscope("diff", source, tmp_path / "all.safetensors", "--weights-only", *base)
    shardscope("verify", source, "--deep", *base)
    summary = json.loads(shardscope("inspect", source, "--json", *base).stdout)
    assert summary["parameters"] == sum(parameter.numel() for parameter in live.parameters())

    shardscope("merge", source, tmp_path / "out", *base, *config_for(job))
    shutil.move(job.case / "base", tmp_path / "elsewhere")
    try:
        assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), live)
    finally:
        shutil.move(tmp_path / "elsewhere", job.case / "base")


@pytest.mark.parametrize("name, stage", [("script", 3), ("frozen-tied", 2)])
def test_deepspeed_resumes_with_every_weight_from_a_reshape_with_its_base(shardscope, saved, tmp_path, name, stage):
    job, source = saved(name)
    shardscope("reshape", source, tmp_path / "out", "--dp", 1, "--zero-stage", stage, "--base", job.case / "base")
    peft_oracle.resume(dataclasses.replace(job, folder=tmp_path / "out", ranks=1, stage=stage, exclude=False))


@pytest.mark.parametrize("name, seed, sizes, said", [
    ("zero3", 0, {"hidden_size": 32}, "shape"),
    ("zero3", 0, {"num_hidden_layers": 1}, "layers.1"),
    ("zero3", 0, {"num_hidden_layers": 3}, "layers.2"),
    ("fsdp2-full", 0, {"num_hidden_layers": 3}, "layers.2"),
    ("frozen", 0, {"intermediate_size": 8}, "shape"),
    ("frozen", 0, {"family": "gpt2"}, "does not fit"),
    ("script", 1, TIED, "other values")])
def test_a_base_that_does_not_fit_is_refused(shardscope, saved, tmp_path, name, seed, sizes, said):
    hf_oracle.write_config(tmp_path, **sizes)
    hf_oracle.new_model(tmp_path, seed).save_pretrained(tmp_path)
    assert said in shardscope("inspect", saved(name)[1], "--base", tmp_path, status=2).stderr


def test_the_base_is_never_overwritten(shardscope, saved, tmp_path):
    job, source = saved("frozen")
    base = shutil.copytree(job.case / "base", tmp_path / "base")
    shardscope("merge", source, base, "--base", base, "--force", status=2)
    assert_same(tensors_in(base), tensors_in(job.case / "base"))


def test_the_config_must_be_there_and_describe_the_adapter(shardscope, saved, tmp_path):
    job, source = saved("fsdp1")
    assert "--model" in shardscope("merge", source, tmp_path / "out", status=2).stderr
    config = json.loads((job.case / "config/adapter_config.json").read_text())
    for key, value in {"r": 4, "target_modules": ["q_proj"], "modules_to_save": None, "use_dora": True}.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        shardscope("merge", source, tmp_path / "out", "--model", tmp_path / "config.json", status=2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    shardscope("merge", source, tmp_path / "out", "--model", tmp_path / "config.json")


@pytest.fixture
def base(tmp_path):
    """Saves a base model with these settings, and returns a function that loads it."""

    def save(family="llama", **extra):
        hf_oracle.write_config(tmp_path / "base", family, **extra)
        hf_oracle.new_model(tmp_path / "base", seed=0).save_pretrained(tmp_path / "base")
        return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "base")

    return save


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | options)


def test_several_adapters_get_the_folders_that_peft_gives_them(shardscope, base, tmp_path):
    load = base()
    model = peft.get_peft_model(load(), lora(trainable_token_indices=[4, 5]))
    model.add_adapter("other", lora(r=3, target_modules=["v_proj"], **HEAD))
    model.save_pretrained(tmp_path / "theirs")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    shardscope("merge", tmp_path / "model.pt", tmp_path / "out", "--trainable-only", "--model", tmp_path / "theirs")
    for folder in (".", "other"):
        assert_same(tensors_in(tmp_path / "out" / folder), tensors_in(tmp_path / "theirs" / folder))


def test_an_adapter_that_transformers_added_is_an_adapter_too(shardscope, base, tmp_path):
    load = base()
    model = load()
    model.add_adapter(lora())
    model.peft_config["default"].save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in/model.pt")
    shardscope("merge", tmp_path / "in/model.pt", tmp_path / "out", "--trainable-only")
    assert_same_logits(peft.PeftModel.from_pretrained(load(), tmp_path / "out"), model)


@pytest.mark.parametrize("family, options, quantized", [
    ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}, False),
    ("mixtral", {}, False),
    ("llama", {}, True)])
def test_a_saved_adapter_joins_its_base(shardscope, base, tmp_path, family, options, quantized):
    load = base(family, hidden_size=64, head_dim=16, intermediate_size=64)
    if quantized:
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        load(quantization_config=config, device_map="cpu").save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(load(device_map="cpu"), lora(**options))
    model.save_pretrained(tmp_path / "adapter")
    shardscope("merge", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base")
    assert_same(load_file(tmp_path / "out/model-00001-of-00001.safetensors"), tensors_in(tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", device_map="cpu"), model)


def test_other_methods_are_refused_and_not_misnamed(shardscope, base, tmp_path):
    model = peft.get_peft_model(base()(), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    model.peft_config["default"].save_pretrained(tmp_path / "in")
    trained = {name: value for name, value in model.state_dict().items() if "ia3" in name}
    save_file(trained, tmp_path / "in/x.safetensors")
    assert "IA3" in shardscope("merge", tmp_path / "in/x.safetensors", tmp_path / "out", status=2).stderr
