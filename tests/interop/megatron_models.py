"""Small models of each family that Megatron trains, and what transformers and PyTorch's AdamW make of them."""

import json

import torch
import transformers
from megatron_oracle import tokens_of

VOCABULARY = 37
SIZES = dict(vocab_size=VOCABULARY, hidden_size=24, intermediate_size=40, num_hidden_layers=4, num_attention_heads=4,
             num_key_value_heads=2, max_position_embeddings=16, initializer_range=0.2, bos_token_id=None,
             eos_token_id=None)
LLAMA3 = dict(rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0,
              original_max_position_embeddings=8192, rope_theta=500000.0)
YARN = dict(rope_type="yarn", factor=4.0, mscale=0.9, mscale_all_dim=0.7, original_max_position_embeddings=64,
            rope_theta=10000.0)
CONFIGS = {
    "llama": SIZES | dict(head_dim=10, rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True),
    "mistral": SIZES | dict(sliding_window=3),
    "qwen2": SIZES | dict(tie_word_embeddings=True, num_hidden_layers=3),
    "qwen3": SIZES | dict(head_dim=8, rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=100.0)),
    "qwen3_moe": SIZES | dict(head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=20,
                              mlp_only_layers=[1]),
    "mixtral": SIZES | dict(num_local_experts=4),
    "deepseek_v3": SIZES | dict(num_key_value_heads=4, q_lora_rank=10, kv_lora_rank=14, qk_nope_head_dim=6,
                                qk_rope_head_dim=4, v_head_dim=8, n_routed_experts=8, n_group=4, topk_group=2,
                                num_experts_per_tok=4, moe_intermediate_size=12, n_shared_experts=2,
                                first_k_dense_replace=1, rope_parameters=YARN, max_position_embeddings=256),
    "gpt2": dict(vocab_size=VOCABULARY, n_embd=24, n_layer=4, n_head=4, n_positions=16, initializer_range=0.2,
                 bos_token_id=None, eos_token_id=None),
}

# Adam would turn the rounding noise in a gradient that should be zero into a full step.
ADAM = "--adam-eps 1e-4 --weight-decay 0.1"
LLAMA_ARGS = f"""
--num-layers 4 --hidden-size 24 --num-attention-heads 4 --group-query-attention --num-query-groups 2
--ffn-hidden-size 40 --max-position-embeddings 16 --vocab-size {VOCABULARY} --position-embedding-type rope --swiglu
--normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
"""


def new_model(model_type, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and not name.endswith("inv_freq"):
            tensor += 0.2 * torch.randn_like(tensor)
    return model.eval()


def load(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def logits_of(model):
    with torch.no_grad():
        return model(tokens_of(0, VOCABULARY)[:, :-1]).logits


def loss_of(model, step):
    tokens = tokens_of(step, VOCABULARY)
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def adamw_for(model):
    """The checkpoint has to supply every hyperparameter."""
    parameters = list(model.parameters())
    return torch.optim.AdamW([{"params": [each for each in parameters if each.dim() > 1]},
                              {"params": [each for each in parameters if each.dim() == 1]}], lr=1, eps=1)


def flags_of(conversion):
    """Gives Megatron exactly what `reshape --json` says that the run needs."""
    return " ".join(json.loads(conversion.stdout)["settings"])


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
