"""Models of transformers that DeepSpeed's AutoTP cuts, saves and resumes."""

import copy
import shutil

import ds_jobs

# isort: split
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.module_inject.layers import GatherReplacedLayerParams
from ds_jobs import keep, seeded, start, train
from safetensors.torch import load_file

SIZES = dict(vocab_size=37, hidden_size=24, intermediate_size=22, num_hidden_layers=1, num_attention_heads=6,
             num_key_value_heads=3, tie_word_embeddings=False, pad_token_id=0, bos_token_id=1, eos_token_id=2)
FUSED = {"partition_config": {"use_default_specs": False, "layer_specs": [
    {"patterns": [r".*\.qkv_proj\.weight$"], "partition_type": "column", "shape": [[24, 12, 12], -1]},
    {"patterns": [r".*\.gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1]},
    {"patterns": [r".*\.(o|down)_proj\.weight$"], "partition_type": "row"}]}}
MODELS = {
    "llama": (transformers.LlamaForCausalLM, transformers.LlamaConfig(**SIZES, attention_bias=True), {}),
    "phi3": (transformers.Phi3ForCausalLM, transformers.Phi3Config(**SIZES), FUSED),
}
BIGCODE = (transformers.GPTBigCodeForCausalLM,
           transformers.GPTBigCodeConfig(vocab_size=37, n_positions=16, n_embd=16, n_layer=1, n_head=4), {})


def engine_of(model, seed, **config):
    kind, settings, parallel = model
    engine = start(seeded(seed, kind, copy.deepcopy(settings)), 1, "fp32",
                   tensor_parallel={"autotp_size": dist.get_world_size(), **parallel}, **config)
    if parallel is FUSED:  # Phi-3 unpacks the fused projection by these counts
        attention = engine.module.model.layers[0].self_attn
        attention.config.num_attention_heads = attention.o_proj.weight.shape[1] // attention.head_dim
        attention.num_key_value_heads = attention.config.num_attention_heads // 2
    return engine


def loss_of(engine, tokens):
    return engine(input_ids=tokens, labels=tokens, use_cache=False).loss


def whole_weights(engine):
    weights = {}
    for prefix, module in engine.module.named_modules():
        parameters = dict(module.named_parameters(prefix, recurse=False))
        with GatherReplacedLayerParams(list(parameters.values()), module, enabled=bool(parameters)):
            weights |= {name: parameter.detach().clone() for name, parameter in parameters.items()}
    return weights


def save(out):
    for name, model in MODELS.items():
        engine = engine_of(model, 0)
        train(engine, loss_of=loss_of)
        engine.save_checkpoint(out / name)
        keep((whole_weights(engine), train(engine, data=1, loss_of=loss_of)), out / f"{name}.pt")
    engine_of(BIGCODE, 0).save_checkpoint(out / "bigcode")


def resume(saves, out, universal):
    for name, model in MODELS.items():
        engine = engine_of(model, 1, checkpoint={"load_universal": universal})
        engine.load_checkpoint(out / name)
        weights, loss = torch.load(saves / f"{name}.pt")
        torch.testing.assert_close(whole_weights(engine), weights, rtol=0, atol=0)
        assert train(engine, data=1, loss_of=loss_of) == pytest.approx(loss, rel=1e-4)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("autotp")
    ds_jobs.launch(2, save, out)
    return out


def with_config(saves, name, tmp_path):
    source = shutil.copytree(saves / name, tmp_path / f"{name}-source")
    MODELS[name][1].to_json_file(source / "config.json")
    return source


def assert_merges_to_the_model(shardscope, saves, name, checkpoint, tmp_path):
    shardscope("merge", checkpoint, tmp_path / "merged.safetensors", "--force")
    expected = torch.load(saves / f"{name}.pt")[0]
    torch.testing.assert_close(load_file(tmp_path / "merged.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 3])
def test_heads_and_vocabulary_are_cut_as_autotp_cuts_them(shardscope, saves, tmp_path, ranks):
    for name, (_, config, _) in MODELS.items():
        assert_merges_to_the_model(shardscope, saves, name, saves / name, tmp_path)
        source = saves / name
        if ranks > 1:
            assert "config.json" in shardscope("reshape", source, tmp_path / name, "--tp", ranks, status=2).stderr
            source = with_config(saves, name, tmp_path)
        shardscope("reshape", source, tmp_path / name, "--tp", ranks)
        shardscope("diff", source, tmp_path / name)
        assert_merges_to_the_model(shardscope, saves, name, tmp_path / name, tmp_path)
        # Three heads go unevenly to two ranks, which DeepSpeed's own save shows.
        config.to_json_file(tmp_path / name / "config.json")
        shardscope("reshape", tmp_path / name, tmp_path / f"{name}-back", "--tp", 2)
        for rank in (0, 1):
            ours, theirs = (torch.load(next(folder.glob(f"*/mp_rank_0{rank}*")), weights_only=False)["module"]
                            for folder in (tmp_path / f"{name}-back", saves / name))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ds_jobs.launch(ranks, resume, saves, tmp_path, False)


def test_a_universal_checkpoint_loads_at_another_size(shardscope, saves, tmp_path):
    for name in MODELS:
        source = with_config(saves, name, tmp_path)
        shardscope("reshape", source, tmp_path / name, "--format", "universal", "--tp", 3)
        assert_merges_to_the_model(shardscope, saves, name, tmp_path / name, tmp_path)
    ds_jobs.launch(3, resume, saves, tmp_path, True)


def test_a_cut_that_autotp_cannot_describe_is_refused(shardscope, saves, tmp_path):
    for command in (["merge"], ["reshape", "--tp", 1], ["reshape", "--format", "universal"]):
        message = shardscope(command[0], saves / "bigcode", tmp_path / "out", *command[1:], status=2).stderr
        assert "c_attn" in message and "replicates blocks" in message
    shardscope("reshape", saves / "bigcode", tmp_path / "out", "--dp", 2)
    shardscope("diff", saves / "bigcode", tmp_path / "out")
