"""Frozen parameters that real DeepSpeed left out of a save, or saved as codes without their scales."""

import ds_jobs

# isort: split
import deepspeed
import pytest
import torch
from ds_jobs import Net, seeded, start, train
from safetensors.torch import load_file

FROZEN = {"layer": ["mix.weight"], "weights": ["up.weight", "down.weight"], "tied": ["embed.weight"]}
SAVES = [(stage, "layer") for stage in range(4)] + [(1, "weights"), (1, "tied"), (2, "tied"), (3, "tied")]


def model_of(frozen, width=12):
    model = seeded(0, Net, width)
    if "embed.weight" in frozen:
        model.lm_head.weight = model.embed.weight
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


class Quantizer:
    """In place of DeepSpeed's, which needs a GPU."""

    def quantize(self, tensor):
        scale = tensor.abs().max().float().view(1) / 127
        return (tensor / scale).round().to(torch.int8), scale


def save(out):
    for stage, name in SAVES:
        engine = start(model_of(FROZEN[name]), stage, "fp32")
        train(engine)
        engine.save_checkpoint(out / f"{name}{stage}-whole")
        engine.save_checkpoint(out / f"{name}{stage}", exclude_frozen_parameters=True)
    for stage in range(4):
        engine = start(model_of([]), stage, "fp32")
        train(engine, 1)
        engine.save_checkpoint(out / f"trained{stage}")

    engine = start(model_of(["mix.weight"], 720), 3, "fp16")
    deepspeed.runtime.zero.stage3.CUDAQuantizer = Quantizer
    engine.optimizer.zero_quantized_nontrainable_weights = True
    engine.optimizer.quantize_nontrainable_params()
    engine.save_checkpoint(out / "quantized")


def resume(out):
    for stage, name in SAVES[1:]:
        engine = start(model_of(FROZEN[name]), stage, "fp32")
        engine.load_checkpoint(out / f"{name}{stage}", load_module_strict=False)
        engine.save_checkpoint(out / f"{name}{stage}-resumed")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("frozen")
    ds_jobs.launch(2, save, out)
    return out


@pytest.mark.parametrize("stage, name", SAVES)
def test_excluded_parameters_are_a_loss(shardscope, saves, tmp_path, stage, name):
    source, whole, part = saves / f"{name}{stage}", tmp_path / "whole.safetensors", tmp_path / "part.safetensors"
    assert "exclude_frozen_parameters" in shardscope("merge", source, part, status=2).stderr
    shardscope("reshape", source, tmp_path / "out", "--format", "dcp", status=2)
    shardscope("merge", saves / f"{name}{stage}-whole", whole)
    shardscope("merge", source, part, "--trainable-only")
    trained = [key for key, parameter in model_of(FROZEN[name]).named_parameters() if parameter.requires_grad]
    torch.testing.assert_close(load_file(part), {key: load_file(whole)[key] for key in trained}, rtol=0, atol=0)


def test_a_reshape_loses_nothing_more_and_remembers(shardscope, saves, tmp_path):
    for stage, name in SAVES[1:]:
        shardscope("reshape", saves / f"{name}{stage}", tmp_path / f"{name}{stage}", "--dp", 1)
        shardscope("merge", tmp_path / f"{name}{stage}", tmp_path / "out.safetensors", status=2)
    ds_jobs.launch(1, resume, tmp_path)
    for stage, name in SAVES[1:]:
        shardscope("diff", saves / f"{name}{stage}-whole", tmp_path / f"{name}{stage}-resumed")


@pytest.mark.parametrize("stage", range(4))
def test_a_model_with_nothing_frozen_lacks_nothing(shardscope, saves, tmp_path, stage):
    shardscope("merge", saves / f"trained{stage}", tmp_path / "out.safetensors")
    shardscope("reshape", saves / f"trained{stage}", tmp_path / "out", "--dp", 3)
    shardscope("merge", tmp_path / "out", tmp_path / "again.safetensors")


def test_codes_without_scales_are_no_weights(shardscope, saves, tmp_path):
    source, out = saves / "quantized", tmp_path / "out.safetensors"
    assert "mix.weight, which ZeRO++" in shardscope("merge", source, out, status=2).stderr
    shardscope("reshape", source, tmp_path / "out", "--dp", 3, status=2)
    for option in ("--trainable-only", "--allow-loss"):
        shardscope("merge", source, out, option, "--force")
        assert load_file(out).keys() == Net().state_dict().keys() - {"mix.weight"}
