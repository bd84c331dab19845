"""BLOOM's and GPT-NeoX's trainers need GPUs, so their files are cut here by the rules in their sources."""

import argparse
import enum
import re

import pytest
import torch
from megatron_models import VOCABULARY, assert_near, load, logits_of, new_model

LAYERS, RANKS = 10, 2
SIZES = dict(vocab_size=VOCABULARY, hidden_size=32, num_attention_heads=4, num_hidden_layers=LAYERS,
             initializer_range=0.2)


class PositionEmbeddingType(enum.Enum):
    alibi = 3


def slice_of(name, tensor, rank, sums_biases):
    if re.search(r"(word_embeddings|final_linear)\.weight", name):
        return torch.cat([tensor, torch.ones(-len(tensor) % 8, tensor.shape[1])]).chunk(RANKS)[rank]
    if re.search("query_key_value|h_to_4h|linear1", name):
        return tensor.chunk(RANKS)[rank]
    if re.search(r"(dense|4h_to_h|linear2)\.weight", name):
        return tensor.chunk(RANKS, 1)[rank]
    return tensor / RANKS if sums_biases and re.search(r"(dense|linear2)\.bias", name) else tensor


def save_pipeline(folder, model, renames, client, sums_biases=False):
    layers = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if number := re.match(r"(\d+)\.(.*)", name):
            layers.setdefault(int(number[1]), {})[number[2]] = tensor
    folder.mkdir(parents=True)
    for rank in range(RANKS):
        for number, tensors in layers.items():
            torch.save({key: slice_of(key, tensor, rank, sums_biases).clone() for key, tensor in tensors.items()},
                       folder / f"layer_{number:02}-model_{rank:02}-model_states.pt")
        torch.save({"module": None, "dp_world_size": 1, "mp_world_size": RANKS, "global_steps": 1} | client,
                   folder / f"mp_rank_{rank:02}_model_states.pt")
    return folder


def test_bloom(shardscope, tmp_path):
    model = new_model("bloom", **SIZES)
    args = argparse.Namespace(num_layers=LAYERS, hidden_size=32, num_attention_heads=4, layernorm_epsilon=1e-5,
                              position_embedding_type=PositionEmbeddingType.alibi, bias_gelu_fusion=True,
                              tensor_model_parallel_size=RANKS, glu_activation=None)
    source = save_pipeline(tmp_path / "global_step1", model, [
        (r"transformer\.word_embeddings_layernorm", "1.word_embeddings.norm"), (r"transformer\.word_", "1.word_"),
        (r"transformer\.h\.(\d+)", lambda match: str(int(match[1]) + 3)), (r"transformer\.ln_f", str(LAYERS + 4))],
        {"args": args, "checkpoint_version": 3.0, "checkpoint_info": {"original_vocab_size": VOCABULARY}})
    shardscope("merge", source, tmp_path / "model")
    assert_near(logits_of(load(tmp_path / "model")), logits_of(model))
    shardscope("diff", source, tmp_path / "model", "--weights-only")


CONFIG = """{
  # The keys have hyphens or underscores.
  "num-layers": 10, "hidden_size": 32, "num-attention-heads": 4, "max-position-embeddings": 16,
  "pos-emb": "rotary", "rotary-pct": 0.5, "no-weight-tying": true, "gpt-j-residual": %s, "layernorm_epsilon": 1.0e-4,
}
"""


@pytest.mark.parametrize("is_parallel", [True, False])
def test_gpt_neox(shardscope, tmp_path, is_parallel):
    model = new_model("gpt_neox", **SIZES, intermediate_size=40, rotary_pct=0.5,
                      use_parallel_residual=is_parallel, layer_norm_eps=1e-4)
    source = save_pipeline(
        tmp_path / "global_step1",
        model,
        [
            (r"gpt_neox\.embed_in", "0.word_embeddings"),
            (r"gpt_neox\.layers\.(\d+)", lambda match: str(int(match[1]) + 2)),
            (r"gpt_neox\.final_layer_norm", f"{LAYERS + 3}.norm"),
            ("lm_head|embed_out", f"{LAYERS + 4}.final_linear"),
            ("dense_h_to_4h", "linear1"),
            ("dense_4h_to_h", "linear2"),
        ],
        {"args": {"num_layers": LAYERS, "hidden_size": 32, "model_parallel_size": RANKS, "padded_vocab_size": 40}},
        is_parallel,
    )
    model.config.save_pretrained(tmp_path / "published")
    shardscope("merge", source, tmp_path / "given", "--model", tmp_path / "published")
    assert_near(logits_of(load(tmp_path / "given")), logits_of(model))

    (source / "configs").mkdir()
    config = CONFIG % str(is_parallel).lower()
    (source / "configs/run.yml").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    shardscope("merge", source, tmp_path / "derived")
    assert_near(logits_of(load(tmp_path / "derived"))[..., :VOCABULARY], logits_of(model))

    (source / "configs/run.yml").write_text(config.replace('"rotary",', '"alibi",'))
    assert "pos_emb" in shardscope("merge", source, tmp_path / "out", status=2).stderr
