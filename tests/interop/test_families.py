"""transformers judges every file of resources/families/, so a new family needs no test of its own."""

import json
import re
from pathlib import Path

import hf_oracle
import pytest
import torch
import transformers
from hf_oracle import Job
from safetensors.torch import load_file, save_file

FILES = [json.loads(re.sub(r"^\s*//.*", "", path.read_text(), flags=re.MULTILINE))
         for path in sorted((Path(__file__).parents[2] / "resources/families").glob("*.json"))]
FAMILIES = {file["family"]["name"]: file for file in FILES}
HYPERPARAMETERS = ("--set", "lr=0.002", "--set", "betas=0.9,0.999", "--set", "eps=1e-8", "--set", "weight_decay=0")

# No two sizes are equal, so that a shape cannot be right by chance. A model passes over the keys that it does not have.
SIZES = {"vocab_size": 47, "hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 3, "num_attention_heads": 4,
         "num_key_value_heads": 2, "max_position_embeddings": 32, "pad_token_id": 0, "bos_token_id": 1,
         "eos_token_id": 2, "num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
OWN_SIZES = {
    "deepseek_v3": {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
                    "q_lora_rank": 7, "kv_lora_rank": 5, "qk_rope_head_dim": 2, "qk_nope_head_dim": 9, "v_head_dim": 3},
    "gemma3": {"text_config": SIZES, "mm_tokens_per_image": 4,
               "vision_config": {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2,
                                 "num_attention_heads": 2, "image_size": 30, "patch_size": 14}},
}
SWITCHED = {"attention_bias": True, "mlp_bias": True, "head_dim": 6}
VARIANTS = [("gpt2", {"n_inner": 5, "add_cross_attention": True}), ("gpt_neox", {"attention_bias": False}),
            ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
            ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2})]
TYPES = [kind for file in FILES if {"modules", "extends"} & set(file["family"])
         for kind in file["family"]["model_types"]]


def saved_model(folder, kind, **changes):
    own = OWN_SIZES.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, **(own if "text_config" in own else SIZES | own) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.normal_(0, 0.3)
    model.save_pretrained(folder)
    return model


def tensors_in(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def findings_of(shardscope, *arguments, status=0):
    reply = json.loads(shardscope("verify", *arguments, "--json", status=status).stdout)
    assert not any("config.json:" in line for line in reply["unexamined"]), reply["unexamined"]
    return {finding["code"]: finding for finding in reply["findings"]}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def switched(kind):
    ties = transformers.AutoConfig.for_model(kind).tie_word_embeddings
    # These work out the size of a head by themselves.
    keys = {"attention_bias": True} if kind in ("gpt2", "gpt_neox", "deepseek_v3", "gemma3") else SWITCHED
    return keys | {"tie_word_embeddings": not ties}


@pytest.mark.parametrize(("kind", "changes"), [(k, {}) for k in TYPES] + [(k, switched(k)) for k in TYPES] + VARIANTS)
def test_a_family_agrees_with_transformers(shardscope, tmp_path, kind, changes):
    model = saved_model(tmp_path / "model", kind, **changes)
    assert findings_of(shardscope, tmp_path / "model") == {}

    shardscope("reshape", tmp_path / "model", tmp_path / "zero", "--format", "deepspeed", "--dp", 3, "--zero-stage", 2,
               *HYPERPARAMETERS)
    saved = torch.load(next(tmp_path.glob("zero/*/mp_rank_00_model_states.pt")), weights_only=False)
    (shapes,) = saved["param_shapes"]
    assert list(shapes.items()) == [(name, parameter.shape) for name, parameter in model.named_parameters()]
    torch.testing.assert_close(saved["module"], model.state_dict(), rtol=0, atol=0)

    shardscope("merge", tmp_path / "zero", tmp_path / "merged")
    torch.testing.assert_close(tensors_in(tmp_path / "merged"), tensors_in(tmp_path / "model"), rtol=0, atol=0)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    tokens = torch.randint(3, 40, (2, 7))
    assert torch.equal(again(tokens).logits, model(tokens).logits)


def rules_of(file):
    parent = file["family"].get("extends")
    return file.get("rules", []) + (rules_of(FAMILIES[parent]) if parent else [])


@pytest.mark.parametrize("kind", TYPES)
def test_split_axes_are_those_of_the_plan_in_transformers(tmp_path, kind):
    model = saved_model(tmp_path, kind, **switched(kind))
    rules = rules_of(next(file for file in FILES if kind in file["family"].get("model_types", [])))
    if not rules:
        assert not model.config.get_text_config().base_model_tp_plan
        return
    splits = {name: next(rule["split"] for rule in rules if re.fullmatch(rule["pattern"], name))
              for name, _ in model.named_parameters()}
    for pattern, style in (model.config.get_text_config().base_model_tp_plan or {}).items():
        planned = [name for name in splits if re.search(pattern.replace("*", r"\d+") + r"\.weight", name)]
        if axis := {"colwise": [0], "rowwise": [1], "replicated": ["replicated"]}.get(style.split("_")[0]):
            assert all([splits[name]] == axis for name in planned if "vision" not in name), pattern


@pytest.mark.parametrize(("kind", "stage"), [("gemma3_text", 3), ("mixtral", 2), ("deepseek_v3", 3)])
def test_deepspeed_starts_from_a_model_folder(shardscope, tmp_path, kind, stage):
    model = saved_model(tmp_path, kind)
    output = tmp_path.with_suffix(".zero")
    shardscope("reshape", tmp_path, output, "--format", "deepspeed", "--dp", 2, "--zero-stage", stage, *HYPERPARAMETERS)
    save_file({name: p.detach().clone() for name, p in model.named_parameters()}, tmp_path / "expected.safetensors")
    hf_oracle.resume_in_deepspeed(Job(tmp_path, output, stage=stage, rate=0.002))


def test_published_gpt2_gets_the_names_of_the_model_with_a_head(shardscope, tmp_path):
    model = saved_model(tmp_path / "model", "gpt2")
    published = {name.removeprefix("transformer."): value for name, value in tensors_in(tmp_path / "model").items()}
    published |= {f"h.{layer}.attn.bias": torch.ones(1, 1, 32, 32).tril() for layer in range(3)}
    save_file(published, tmp_path / "model/model.safetensors")
    assert findings_of(shardscope, tmp_path / "model") == {}
    shardscope("reshape", tmp_path / "model", tmp_path / "dcp", "--format", "dcp", "--dp", 2)
    loaded = {"model": {name: torch.zeros_like(value) for name, value in model.state_dict().items()}}
    torch.distributed.checkpoint.load(loaded, checkpoint_id=tmp_path / "dcp", no_dist=True)
    torch.testing.assert_close(loaded["model"], dict(model.state_dict()), rtol=0, atol=0)


def test_tensors_that_do_not_fit_the_config_are_named(shardscope, tmp_path):
    folder = tmp_path / "model"
    saved_model(folder, "mixtral")
    for changes, code, words in [({"num_hidden_layers": 4}, "missing_tensor", "model.layers.3."),
                                 ({"num_hidden_layers": 2}, "surplus_tensor", "model.layers.2."),
                                 ({"num_hidden_layers": 3, "vocab_size": 50}, "wrong_shape", "gives [50, 16]")]:
        edit_config(folder, **changes)
        assert words in findings_of(shardscope, folder, status=1)[code]["message"]
        assert words in shardscope("merge", folder, tmp_path / "merged", status=2).stderr
        assert "--like" in shardscope("reshape", folder, tmp_path / "zero", "--format", "deepspeed", "--zero-stage", 2,
                                      *HYPERPARAMETERS, status=2).stderr
    shardscope("merge", folder, tmp_path / "as it is.safetensors")

    edit_config(folder, vocab_size=47)
    (folder / "config.json").rename(config := tmp_path / "the config.json")
    tensors = tensors_in(folder)
    del tensors[expert := "model.layers.1.block_sparse_moe.experts.4.w3.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert findings_of(shardscope, folder) == {}
    assert findings_of(shardscope, folder, "--model", config, status=1)["missing_tensor"]["tensors"] == [expert]


def test_a_head_that_was_trained_apart_stays_untied(shardscope, tmp_path):
    model = saved_model(tmp_path / "model", "llama")
    edit_config(tmp_path / "model", tie_word_embeddings=True)
    assert list(findings_of(shardscope, tmp_path / "model")) == ["untied_weights"]
    shardscope("merge", tmp_path / "model", tmp_path / "merged")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert not again.config.tie_word_embeddings and torch.equal(again.lm_head.weight, model.lm_head.weight)


def save_optimizer(folder, model, groups):
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    tokens = torch.randint(3, 40, (4, 9))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return optimizer


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "gpt_neox", "gemma3"])
def test_moments_saved_by_position_get_their_names(shardscope, tmp_path, kind):
    model = saved_model(tmp_path / "saved", kind)
    parameters = list(model.parameters())
    optimizer = save_optimizer(tmp_path / "saved", model, [[p for p in parameters if (p.dim() > 1) == decays]
                                                           for decays in (True, False)])
    shardscope("merge", tmp_path / "saved", tmp_path / "out.safetensors", "--optimizer")
    got = {name: value for name, value in load_file(tmp_path / "out.safetensors").items() if ".exp_avg." in name}
    want = {f"optimizer.exp_avg.{name}": optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()
            if p in optimizer.state}
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("groups", [lambda p: [p[:10], p[10:]], lambda p: [p[::-1]], lambda p: [p[10:]]],
                         ids=["by layer", "reversed", "partly frozen"])
def test_moments_stay_nameless_where_the_order_leaves_a_doubt(shardscope, tmp_path, groups):
    model = saved_model(tmp_path / "saved", "llama")
    save_optimizer(tmp_path / "saved", model, groups(list(model.parameters())))
    assert list(findings_of(shardscope, tmp_path / "saved")) == ["nameless_state"]
