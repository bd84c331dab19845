"""A folder from `merge` loads in transformers and PEFT as the model that was saved, or is refused."""

import json

import hf_oracle
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn


def new_model(folder, family="llama", **extra):
    hf_oracle.write_config(folder, family, **extra)
    return hf_oracle.new_model(folder, seed=0)


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def tensors_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def assert_loads_as(folder, model, **options):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module.", "module._orig_mod.", "model.", "policy."])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_wrappers_are_taken_off(shardscope, tmp_path, family, prefix):
    model = new_model(tmp_path / "in", family, tie_word_embeddings=True)
    state = {prefix + name.replace(".0.", ".0._orig_mod."): value for name, value in model.state_dict().items()}
    torch.save(state, tmp_path / "in/pytorch_model.bin")
    shardscope("merge", tmp_path / "in", tmp_path / "out")
    assert tensors_in(tmp_path / "out").keys() == model.state_dict().keys() - {"lm_head.weight"}
    assert_loads_as(tmp_path / "out", model)
    shardscope("diff", tmp_path / "in", tmp_path / "out", "--weights-only")
    shardscope("merge", tmp_path / "in", tmp_path / "own.safetensors")
    assert load_file(tmp_path / "own.safetensors").keys() == state.keys()


def test_a_tied_model_keeps_its_own_prefix(shardscope, tmp_path):
    new_model(tmp_path / "in", tie_word_embeddings=True).save_pretrained(tmp_path / "in")
    shardscope("merge", tmp_path / "in", tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"))


def test_what_a_lightning_module_holds_beside_its_model_is_a_loss(shardscope, tmp_path):
    model = new_model(tmp_path)
    module = nn.ModuleDict({"lm": model, "loss": nn.CrossEntropyLoss(torch.ones(48))})
    torch.save({"state_dict": module.state_dict(), "pytorch-lightning_version": "2.5.0"}, tmp_path / "last.ckpt")
    assert "loss.weight" in shardscope("merge", tmp_path / "last.ckpt", tmp_path / "out", status=2).stderr
    shardscope("merge", tmp_path / "last.ckpt", tmp_path / "out", "--allow-loss")
    assert_loads_as(tmp_path / "out", model)


QWEN = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
DEEPSEEK = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1,
            "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
EXPERTS = {"mixtral": {"num_local_experts": 3}, "minimax": {"num_local_experts": 3}, "qwen2_moe": QWEN,
           "qwen3_moe": QWEN, "qwen3_next": QWEN, "olmoe": QWEN, "deepseek_v2": DEEPSEEK | LATENT,
           "deepseek_v3": DEEPSEEK | LATENT, "glm4_moe": DEEPSEEK}


@pytest.mark.parametrize("family", EXPERTS)
def test_fused_experts_are_saved_as_transformers_saves_them(shardscope, tmp_path, family):
    model = new_model(tmp_path / "in", family, **EXPERTS[family])
    assert any(name.endswith("experts.gate_up_proj") for name in model.state_dict())
    torch.save(model.state_dict(), tmp_path / "in/pytorch_model.bin")
    model.save_pretrained(tmp_path / "theirs")
    shardscope("merge", tmp_path / "in", tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "theirs"))
    assert_loads_as(tmp_path / "out", model)
    shardscope("diff", tmp_path / "theirs", tmp_path / "in", "--weights-only")
    hf_oracle.new_model(tmp_path / "in", seed=1).save_pretrained(tmp_path / "other")
    assert "experts.gate_up_proj" in shardscope("diff", tmp_path / "in", tmp_path / "other", "--json", status=1).stdout


def test_the_config_names_the_type_that_was_written(shardscope, tmp_path):
    model = new_model(tmp_path / "in")
    model.save_pretrained(tmp_path / "in")
    shardscope("merge", tmp_path / "in", tmp_path / "half", "--dtype", "bf16")
    assert_loads_as(tmp_path / "half", model.bfloat16())
    shardscope("merge", tmp_path / "half", tmp_path / "full")
    assert_loads_as(tmp_path / "full", model.float())


def test_code_and_tokenizer_go_along_and_nothing_else(shardscope, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models

    source = tmp_path / "in"
    model = new_model(source)
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_own.OwnModel"}
    model.save_pretrained(source)
    (source / "modeling_own.py").write_text("from .layers import Base\n\nclass OwnModel(Base):\n    pass\n")
    (source / "layers.py").write_text("from transformers import LlamaForCausalLM as Base\n")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(source)
    private = ["train.py", "tokenizer_training.log", "tokenizer_corpus.txt", "chat_template.bak"]
    for name in [*private, "qwen.tiktoken", "added_tokens.json"]:
        (source / name).write_text("{}")

    assert "tokenizer_training.log" in shardscope("merge", source, tmp_path / "out").stderr
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written.isdisjoint(private) and written >= {"qwen.tiktoken", "added_tokens.json"}
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert_loads_as(tmp_path / "out", model, trust_remote_code=True)
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert loaded.chat_template == tokenizer.chat_template


def test_a_stale_index_is_passed_over_as_transformers_does(shardscope, tmp_path):
    new_model(tmp_path / "in").save_pretrained(tmp_path / "in", max_shard_size="5KB")
    model = hf_oracle.new_model(tmp_path / "in", seed=1)
    save_file(model.state_dict(), tmp_path / "in/model.safetensors")
    assert_loads_as(tmp_path / "in", model)
    shardscope("merge", tmp_path / "in", tmp_path / "out")
    assert_loads_as(tmp_path / "out", model)


@pytest.mark.parametrize("dora", [False, True])
def test_a_peft_model_becomes_an_adapter_or_is_refused(shardscope, tmp_path, dora):
    import peft

    config = peft.LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False, use_dora=dora)
    model = peft.get_peft_model(new_model(tmp_path / "base"), config)
    config.save_pretrained(tmp_path / "in")
    optimizer = torch.optim.AdamW((name, p) for name, p in model.named_parameters() if p.requires_grad)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in/saved.pt")
    assert "--trainable-only" in shardscope("merge", tmp_path / "in/saved.pt", tmp_path / "out", status=2).stderr
    shardscope("merge", tmp_path / "in/saved.pt", tmp_path / "out", "--trainable-only")
    loaded = peft.PeftModel.from_pretrained(hf_oracle.new_model(tmp_path / "base", seed=0), tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())


CODES = torch.arange(8, dtype=torch.uint8)
QUANTIZED = {
    "fp8": {"fc.weight": CODES.view(torch.float8_e4m3fn).view(2, 4), "fc.weight_scale_inv": torch.full((1, 1), 4.0)},
    "nf4 stored as bf16": {"fc.weight": CODES.view(torch.bfloat16).view(4, 1), "fc.weight.absmax": torch.ones(1),
                           "fc.weight.quant_state.bitsandbytes__nf4": CODES.clone()},
    "int8": {"fc.weight": CODES.view(torch.int8).view(2, 4), "fc.SCB": torch.ones(2)},
    "gptq": {"fc.qweight": CODES.view(torch.int32).view(1, 2), "fc.scales": torch.ones(1, 2).half()},
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_codes_and_scales_keep_their_types(shardscope, tmp_path, kind):
    save_file(QUANTIZED[kind] | {"norm.weight": torch.ones(2).bfloat16()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"dtype": "bfloat16"}')
    shardscope("merge", tmp_path, tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), load_file(tmp_path / "model.safetensors"))
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "bfloat16"}
    if kind in ("fp8", "int8"):
        shardscope("merge", tmp_path, tmp_path / "half", "--dtype", "fp16")
        assert {name: value.dtype for name, value in tensors_in(tmp_path / "half").items()} == {
            "fc.weight": torch.float16, "norm.weight": torch.float16}
    else:
        assert "quantized" in shardscope("merge", tmp_path, tmp_path / "half", "--dtype", "fp16", status=2).stderr
    assert "quantized" in shardscope("reshape", tmp_path, tmp_path / "ort", "--format", "ort", status=2).stderr
