"""A config means to us what it means to transformers and DeepSpeed."""

import copy
import json
import shutil
from pathlib import Path

import defaults_oracle
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_training import losses_of, merged, train_in_pytorch, write_config, write_inputs

FAMILIES = Path(__file__).resolve().parents[2] / "resources/families"
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def variant(inputs, name, model, keys):
    folder = shutil.copytree(inputs / model, inputs / name)
    config = json.loads((folder / "config.json").read_text())
    config.pop("rope_parameters", None)
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


@pytest.fixture
def trains_alike(shardscope, inputs, tmp_path):
    """Trains a folder here and in transformers, and loads what we made of it."""

    def check(folder, *flags):
        config = write_config(tmp_path / "config.json", inputs, folder.name, stage=2)
        run = tmp_path / "run"
        shardscope("train", config, "--out", run, "--ranks", 2, "--device", "cpu", *flags)
        losses, state = train_in_pytorch(inputs, folder.name, "AdamW")
        assert losses_of(run) == pytest.approx(losses[:-1], abs=1e-5)
        assert losses_of(run, "validation") == pytest.approx([losses[0], losses[-1]], abs=1e-5)
        ours = merged(shardscope, run / "checkpoints", tmp_path / "ours.safetensors")
        torch.testing.assert_close(ours, state, rtol=0, atol=2e-4)
        shardscope("merge", run / "checkpoints", tmp_path / "tuned")
        tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
        windows = torch.from_numpy(np.load(inputs / "ids.npy")).unfold(0, 9, 8)
        assert tuned(windows, labels=windows).loss.item() == pytest.approx(losses[-1], abs=1e-4)

    return check


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": LLAMA3, "rope_theta": 50.0, "rope_parameters": {"rope_type": "default", "rope_theta": 9.0}},
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}, "original_max_position_embeddings": 8},
        {"rope_parameters": {"rope_theta": 9.0}, "rope_theta": 50.0, "a_vendors_key": 1},
    ],
    ids=["both sections", "outer original positions", "two bases"],
)
def test_llama_folders_are_read_as_transformers_reads_them(trains_alike, inputs, tmp_path, keys):
    padding = int(np.load(inputs / "ids.npy")[0])
    trains_alike(variant(inputs, tmp_path.name, "llama", keys | {"pad_token_id": padding}))


def test_a_head_of_its_own_is_never_discarded(shardscope, trains_alike, inputs, tmp_path):
    folder = variant(inputs, "own-head", "gpt2", {"tie_word_embeddings": True})
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["transformer.wte.weight"].flip(0)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = write_config(tmp_path / "tied.json", inputs, folder.name)
    assert "tie_word_embeddings=false" in shardscope("train", config, "--dry-run", status=2).stderr
    trains_alike(folder, "--set", "model.tie_word_embeddings=false")


@pytest.mark.parametrize(("name", "cause"), [("lm_head.weight", "differ"), ("transformer.wte.weight", "NaN")])
def test_the_ranks_check_what_the_sample_misses(shardscope, inputs, tmp_path, name, cause):
    folder = variant(inputs, tmp_path.name, "gpt2", {"vocab_size": 60_000})
    weights = load_file(folder / "model.safetensors")
    weights |= {key: torch.zeros(60_000, 20) for key in ("lm_head.weight", "transformer.wte.weight")}
    weights[name][-1, -1] = torch.nan if cause == "NaN" else 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = write_config(tmp_path / "config.json", inputs, folder.name, stage=3)
    assert cause in shardscope("train", config, "--out", tmp_path / "run", "--ranks", 2, status=1).stderr


def test_configs_that_transformers_writes_pass_inline(shardscope, inputs, tmp_path):
    for name in ("gpt2", "llama"):
        model = json.loads(transformers.AutoConfig.from_pretrained(inputs / name).to_json_string(use_diff=False))
        config = json.loads(write_config(tmp_path / "config.json", inputs).read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"model": model}))
        shardscope("train", tmp_path / "config.json", "--dry-run")


GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 12, "n_head": 4, "n_positions": 7, "vocab_size": 19}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 4}
LLAMA |= {"intermediate_size": 10, "vocab_size": 19}


def model_of(config):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).eval()


@pytest.mark.parametrize(
    "config", [GPT2, LLAMA, LLAMA | {"num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True}]
)
@torch.no_grad()
def test_the_slices_of_a_familys_rules_compute_the_model(shardscope, tmp_path, config):
    model = model_of(config)
    for weight in model.parameters():
        weight.normal_(0, 0.3)
    model.save_pretrained(tmp_path / "model")
    shardscope("reshape", tmp_path / "model", tmp_path / "cut", "--format", "deepspeed", "--tp", 2,
               "--rules", FAMILIES / f"{config['model_type']}.json")

    ranks = [copy.deepcopy(model), copy.deepcopy(model)]
    for number, rank in enumerate(ranks):
        slices = torch.load(next(tmp_path.glob(f"cut/*/mp_rank_0{number}_model_states.pt")), weights_only=False)
        for name, weight in rank.named_parameters():
            # The bias of a projection whose outputs are summed counts once.
            skipped = number > 0 and name.endswith(("c_proj.bias", "o_proj.bias", "down_proj.bias"))
            weight.data = slices["module"][name] * (not skipped)
        for module in rank.modules():
            if hasattr(module, "nf"):
                module.nf = len(module.bias)
            if hasattr(module, "split_size"):
                module.split_size //= 2

    expected = model(tokens := torch.randint(19, (2, 7))).logits
    for name, module in ranks[0].named_modules():
        if name.endswith(("attn", ".mlp")) and not name.endswith("c_attn"):
            module.register_forward_hook(adding(ranks[1].get_submodule(name)), with_kwargs=True)
    assert ranks[0].num_parameters() < model.num_parameters()
    torch.testing.assert_close(ranks[0](tokens, use_cache=False).logits, expected)


def adding(peer):
    """Returns a hook that stands in for the all-reduce between two tensor-parallel ranks."""

    def hook(module, args, kwargs, output):
        other = peer(*args, **kwargs)
        return (output[0] + other[0], *output[1:]) if isinstance(output, tuple) else output + other

    return hook


def test_unstated_keys_take_deepspeeds_defaults(shardscope, inputs, tmp_path):
    common = {"train_batch_size": 1, "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "torch_adam": True}}}
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 40}}
    cases = [(0, fp16), (2, fp16), (2, {"bf16": {"enabled": True}})]
    configs = [common | precision | {"zero_optimization": {"stage": stage}} for stage, precision in cases]
    for number, theirs in enumerate(defaults_oracle.observe_all(configs, tmp_path / "theirs.json")):
        # That scale overflows in fp16. In bf16 the weights have to, and then the run ends at its validation.
        in_fp16 = "fp16" in configs[number]
        model = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 61}
        model["initializer_range"] = 0.02 if in_fp16 else 1e30
        config, run = tmp_path / "config.json", tmp_path / f"run{number}"
        ours = {"model": model, "steps": 4, "data": {key: str(inputs / "ids.npy") for key in ("train", "validation")}}
        config.write_text(json.dumps(configs[number] | ours))
        shardscope("train", config, "--out", run, "--device", "cpu", status=0 if in_fp16 else 1)
        events = map(json.loads, (run / "attempts/1/rank-0.jsonl").read_text().splitlines())
        steps = [event for event in events if event["type"] == "step"]
        assert sum(step["skipped"] for step in steps) == theirs["skipped"] == 4
        assert [step.get("loss_scale", 1) for step in steps] == theirs["scales"]
        if number == 1:
            saved = torch.load(next(run.glob("checkpoints/*/*optim_states.pt")), weights_only=False)
            groups = saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]
            assert groups[0]["weight_decay"] == theirs["weight_decay"] > 0
