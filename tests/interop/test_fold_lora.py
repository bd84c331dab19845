"""`--fold-lora` gives the model of PEFT's `merge_and_unload`, and refuses the kinds that it does not implement."""

import peft_oracle

# isort: split
import hf_oracle
import peft
import pytest
import torch
import transformers

TOKENS = torch.arange(3, 30)[None]
WIDE = {"hidden_size": 160, "intermediate_size": 331}
ADAPTERS = {
    "plain": ("llama", WIDE, {"target_modules": "all-linear", "r": 5}),
    "rslora": ("llama", {}, {"target_modules": ["q_proj", "up_proj"], "use_rslora": True}),
    "patterns": ("llama", {}, {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"layers.1.self_attn.q_proj": 3},
                               "alpha_pattern": {"v_proj": 40, r"^model\.layers\.0\..*q_proj": 1}}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc"], "bias": "all"}),
    "square-conv1d": ("gpt2", {"tie_word_embeddings": False}, {"target_modules": ["attn.c_proj", "lm_head"]}),
    "square-linear": ("gpt_bigcode", {}, {"target_modules": ["attn.c_proj"]}),
}


def adapted(folder, family, sizes, adapter, dtype=torch.float32, tokens=None):
    """Saves a base model and a trained adapter, and returns the live model."""
    hf_oracle.write_config(folder / "base", family, **sizes)
    base = hf_oracle.new_model(folder / "base", 0).to(dtype)
    base.save_pretrained(folder / "base")
    if tokens:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    config = adapter if isinstance(adapter, peft.PeftConfig) else peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | adapter)
    model = peft.get_peft_model(base, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder / "adapter", save_embedding_layers=bool(tokens))
    return model.eval()


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and not (folder / "adapter_config.json").exists()
    return model.eval()


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_folds_as_in_peft(shardscope, tmp_path, name):
    model = adapted(tmp_path, *ADAPTERS[name])
    shardscope("merge", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base", "--fold-lora")
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), model.merge_and_unload().state_dict(),
                               rtol=0, atol=2e-7)


def test_edit_keeps_the_bases_type_and_follows_added_tokens(shardscope, tmp_path):
    model = adapted(tmp_path, "llama", {}, {"target_modules": ["q_proj"]}, torch.bfloat16, tokens=50)
    shardscope("edit", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base", "--fold-lora")
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(),
                               model.float().merge_and_unload().bfloat16().state_dict(), rtol=0, atol=0)


def test_an_adapter_on_one_use_of_a_tied_weight_unties_it(shardscope, tmp_path):
    model = adapted(tmp_path, "llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]})
    shardscope("merge", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base", "--fold-lora")
    torch.testing.assert_close(loaded(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("settings", [{"stage": 3, "adapter": {"modules_to_save": ["lm_head"]}},
                                      {"script": True, "exclude": False}], ids=["trainer", "script"])
def test_a_run_folds_and_names_its_optimizer_as_lost(shardscope, tmp_path, settings):
    job = peft_oracle.Job(tmp_path, **settings)
    options = [peft_oracle.save(job), tmp_path / "out", "--fold-lora", "--base", tmp_path / "base"]
    options += ["--model", tmp_path / "config"] if job.script else []
    assert "optimizer's state" in shardscope("edit", *options, status=2).stderr
    shardscope("merge", *options)
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(),
                               peft_oracle.trained_model(job).merge_and_unload().state_dict(), rtol=0, atol=2e-7)


@pytest.mark.parametrize("adapter, reason", [
    ({"target_modules": ["q_proj"], "use_dora": True}, "use_dora"),
    ({"target_modules": ["q_proj"], "init_lora_weights": "pissa"}, "pissa"),
    ({"target_modules": ["q_proj"], "trainable_token_indices": [4]}, "trainable_token_indices"),
    (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "")], ids=["dora", "pissa", "tokens", "ia3"])
def test_other_kinds_are_refused(shardscope, tmp_path, adapter, reason):
    adapted(tmp_path, "llama", {}, adapter)
    command = ["merge", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base", "--fold-lora"]
    assert reason in shardscope(*command, status=2).stderr and not (tmp_path / "out").exists()


def test_another_base_or_none_is_refused(shardscope, tmp_path):
    adapted(tmp_path, *ADAPTERS["rslora"])
    adapted(tmp_path / "other", *ADAPTERS["plain"])
    command = ["merge", tmp_path / "adapter", tmp_path / "out", "--fold-lora"]
    assert "--base" in shardscope(*command, status=2).stderr
    assert "does not fit" in shardscope(*command, "--base", tmp_path / "other/base", status=2).stderr
