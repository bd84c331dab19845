"""Quantized weights count as the values that bitsandbytes and transformers compute from them, bit for bit."""

import json
import shutil
from types import SimpleNamespace

import bitsandbytes as bnb
import hf_oracle
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WEIGHT = "model.layers.0.mlp.down_proj.weight"


def tensors_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(found[name].flatten().view(torch.uint8), value.flatten().view(torch.uint8)), name


def save(folder, tensors, **quantization):
    folder.mkdir(exist_ok=True)
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    if quantization:
        config = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(config | {"quantization_config": quantization}, indent=2))
    return folder


def weights(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.rand(*shape[:-1], 1, generator=generator)


def fp8(name, weight, block, scale_fmt="float"):
    """Returns the codes with their scales, and what they stand for. Ragged blocks are cut from padded ones."""
    rows, columns = weight.shape[-2:]
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    stored = Fp8Quantize(quantizer).convert({name: padded})
    values = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    return stored | {name: stored[name][..., :rows, :columns]}, values[..., :rows, :columns]


def four_bits(name, weight, **options):
    codes, state = bnb.functional.quantize_4bit(weight, **options)
    stored = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return {name: codes, **stored}, bnb.functional.dequantize_4bit(codes, state)


def assert_stands_for(shardscope, source, name, values):
    for dtype, type_ in TYPES.items():
        shardscope("merge", source, source.parent / "out.safetensors", "--dtype", dtype, "--force")
        assert_same_bits(load_file(source.parent / "out.safetensors"), {name: values.to(type_).contiguous()})
    corner = "1:, " * (values.ndim - 2) + "3:9, 5:12"
    shown = json.loads(shardscope("inspect", source, "--tensor", name, "--slice", corner, "--json").stdout)
    assert shown["values"] == (values[1:] if values.ndim > 2 else values)[..., 3:9, 5:12].flatten().tolist()
    assert json.loads(shardscope("verify", source, "--deep", "--json").stdout)["whole"]
    shardscope("merge", source, source.parent / "kept")
    assert_same_bits(tensors_in(source.parent / "kept"), tensors_in(source))


@pytest.mark.parametrize("name, shape, block, scale_fmt", [
    ("fc.weight", (256, 384), (128, 128), "float"),
    ("fc.weight", (576, 300), (128, 128), "float"),
    ("fc.weight", (70, 90), (16, 32), "ue8m0"),
    ("fc.weight", (20, 64), (1, 32), "ue8m0"),
    ("experts.down_proj", (3, 40, 50), (16, 16), "float"),
    ("experts.gate_up_proj", (3, 64, 50), (16, 16), "float")])
def test_fp8_with_block_scales(shardscope, tmp_path, name, shape, block, scale_fmt):
    stored, values = fp8(name, weights(*shape), block, scale_fmt)
    if block[0] == 1:  # MXFP8 stores the exponents as plain bytes
        stored[name + "_scale_inv"] = stored[name + "_scale_inv"].view(torch.uint8)
    source = save(tmp_path / "in", stored, quant_method="fp8", weight_block_size=block)
    assert_stands_for(shardscope, source, name, values)


@pytest.mark.parametrize("block, shape", [((20, 30), ()), ((20, 30), (1,)), ((1, 30), (20, 1)), ((1, 30), (20,))])
def test_a_scale_for_the_tensor_or_each_row_needs_no_config(shardscope, tmp_path, block, shape):
    stored, values = fp8("fc.weight", weights(20, 30), block)
    stored["fc.weight_scale"] = stored.pop("fc.weight_scale_inv").reshape(shape)
    assert_stands_for(shardscope, save(tmp_path / "in", stored), "fc.weight", values)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape, dtype, nested, storage, block", [
    ((64, 128), torch.float32, False, torch.uint8, 64),
    ((330, 500), torch.float32, True, torch.uint8, 64),
    ((96, 256), torch.bfloat16, True, torch.bfloat16, 64),
    ((32, 128), torch.float16, False, torch.float32, 128),
    ((33, 45), torch.bfloat16, True, torch.float16, 32)])
def test_four_bits(shardscope, tmp_path, kind, shape, dtype, nested, storage, block):
    stored, values = four_bits("fc.weight", weights(*shape).to(dtype), quant_type=kind, compress_statistics=nested,
                               quant_storage=storage, blocksize=block)
    if kind == "fp4" and shape[-1] % 2:
        # For an odd width, bitsandbytes falls back on Python, which lacks the negative zero of its kernels.
        codes = stored["fc.weight"].view(torch.uint8).view(-1, 1)
        signs = torch.cat([codes & 128, codes & 8], dim=1).flatten()[:values.numel()].view(shape)
        values = values.copysign(1 - 2 * signs.bool().to(dtype))
    assert_stands_for(shardscope, save(tmp_path / "in", stored), "fc.weight", values)


def test_eight_bits(shardscope, tmp_path):
    codes, scales, _ = bnb.functional.int8_vectorwise_quant(weights(40, 70).half())
    stored = {"fc.weight": codes, "fc.SCB": scales, "fc.weight_format": torch.tensor(0, dtype=torch.uint8)}
    values = bnb.functional.int8_vectorwise_dequant(codes, scales)
    assert_stands_for(shardscope, save(tmp_path / "in", stored), "fc.weight", values)
    save(tmp_path / "in", stored | {"fc.weight_format": torch.tensor(2, dtype=torch.uint8)})
    assert "row by row" in shardscope("merge", tmp_path / "in", tmp_path / "tiles", "--dtype", "bf16", status=2).stderr


def save_fp8_model(plain, folder, block=(16, 16)):
    """Quantizes every projection of the model that is saved in `plain`."""
    stored = {}
    for name, value in tensors_in(plain).items():
        stored |= fp8(name, value, block)[0] if name.endswith("_proj.weight") else {name: value}
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    return save(folder, stored, quant_method="fp8", weight_block_size=block, activation_scheme="dynamic")


MODELS = {
    "fp8": None,
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True,
            "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    out = tmp_path_factory.mktemp("quantized")
    hf_oracle.write_config(out / "plain", hidden_size=64, intermediate_size=96, head_dim=16)
    hf_oracle.new_model(out / "plain", seed=0).save_pretrained(out / "plain")
    save_fp8_model(out / "plain", out / "fp8")
    for kind in ("nf4", "int8"):
        config = transformers.BitsAndBytesConfig(**MODELS[kind])
        load(out / "plain", quantization_config=config).save_pretrained(out / kind)
    return out


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True,
                                                                      device_map="cpu", **options)
    assert not any(report.values()), report
    return model


def dequantized_by_transformers(folder):
    if "fp8" in folder.name:
        return load(folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)).state_dict()
    return load(folder).dequantize(torch.float32).state_dict()


@pytest.mark.parametrize("kind", MODELS)
def test_a_dequantized_folder_is_a_plain_model(shardscope, models, tmp_path, kind):
    shardscope("merge", models / kind, tmp_path / "out", "--dtype", "fp32")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_same_bits(load(tmp_path / "out").state_dict(), dequantized_by_transformers(models / kind))
    shardscope("diff", models / kind, tmp_path / "out", "--weights-only")


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_shown_and_compared_by_its_values(shardscope, models, kind):
    def run(*arguments, status=0):
        return json.loads(shardscope(*arguments, "--json", status=status).stdout)

    plain, values = tensors_in(models / "plain"), dequantized_by_transformers(models / kind)
    summary = run("inspect", models / kind)
    assert {tensor["name"]: tensor["shape"] for tensor in summary["tensors"]} == {
        name: list(value.shape) for name, value in plain.items()}
    assert summary["parameters"] == sum(value.numel() for value in plain.values())
    assert kind in summary["flavour"].lower() and summary["unused_bytes"] == 0
    measured = run("inspect", models / kind, "--stats", "--per-rank")["tensors"]
    assert {entry["tensor"]: entry["summary"]["max"] for entry in measured} == {
        name: value.max().item() for name, value in values.items()}
    assert all(entry["ranks"][0]["summary"] == entry["summary"] for entry in measured)

    gaps = {name: (values[name] - value).abs().max().item() for name, value in plain.items()}
    compared = run("diff", models / kind, models / "plain", "--weights-only", status=1)
    assert {entry["name"]: entry["max_absolute"] for entry in compared["differences"]} == pytest.approx(
        {name: gap for name, gap in gaps.items() if gap})
    shardscope("diff", models / "plain", models / kind, "--weights-only", "--atol", max(gaps.values()) * 1.01)
    assert run("doctor", models / kind)["healthy"] and run("verify", models / kind, "--deep")["whole"]


@pytest.mark.parametrize("kind", MODELS)
def test_a_reshape_keeps_codes_and_scales(shardscope, models, tmp_path, kind):
    shardscope("reshape", models / kind, tmp_path / "dcp", "--format", "dcp", "--dp", 3)
    shardscope("diff", models / kind, tmp_path / "dcp", "--weights-only")
    shardscope("merge", tmp_path / "dcp", tmp_path / "back")
    assert_same_bits(tensors_in(tmp_path / "back"), tensors_in(models / kind))
    shardscope("merge", models / kind, tmp_path / "lone.pt")
    shardscope("diff", models / kind, tmp_path / "lone.pt", "--weights-only")


def test_experts_are_compared_and_kept_in_either_form(shardscope, tmp_path):
    hf_oracle.write_config(tmp_path / "plain", "qwen3_moe", num_experts=3, num_experts_per_tok=2,
                           moe_intermediate_size=8)
    model = hf_oracle.new_model(tmp_path / "plain", seed=0)
    model.save_pretrained(tmp_path / "plain")
    apart = save_fp8_model(tmp_path / "plain", tmp_path / "fp8", (4, 4))
    torch.save(dequantized_by_transformers(apart), tmp_path / "plain/values.pt")
    shardscope("diff", tmp_path / "plain/values.pt", apart, "--weights-only")

    stored = {}
    for name, value in model.state_dict().items():
        stored |= fp8(name, value, (4, 4))[0] if name.endswith(("_proj.weight", "_proj")) else {name: value}
    stacked = save(shutil.copytree(apart, tmp_path / "stacked"), stored)
    shardscope("merge", stacked, tmp_path / "kept")
    assert_same_bits(tensors_in(tmp_path / "kept"), stored)
    shardscope("merge", stacked, tmp_path / "out", "--dtype", "fp32")
    assert_same_bits(load(tmp_path / "out").state_dict(), dequantized_by_transformers(apart))


@pytest.mark.parametrize("kind, key", [("fp8", "_scale_inv"), ("fp8", ""), ("nf4", ".nested_absmax")])
def test_a_nan_is_found_in_the_weight_that_it_spoils(shardscope, models, tmp_path, kind, key):
    stored = tensors_in(models / kind)
    stored[WEIGHT + key].view(-1)[0] = torch.nan
    source = save(shutil.copytree(models / kind, tmp_path / "in"), stored)
    for command in (["verify", "--deep"], ["doctor"]):
        assert f"{WEIGHT} (weight) has" in shardscope(*command, source, status=1).stdout


@pytest.mark.parametrize("kind, key", [("fp8", "_scale_inv"), ("nf4", ".absmax"), ("nf4", "")])
def test_scales_that_do_not_fit_are_damage(shardscope, models, tmp_path, kind, key):
    stored = tensors_in(models / kind)
    stored[WEIGHT + key] = stored[WEIGHT + key][1:]
    source = save(shutil.copytree(models / kind, tmp_path / "in"), stored)
    assert "damaged_quantization" in shardscope("verify", source, "--json", status=1).stdout
    assert WEIGHT in shardscope("merge", source, tmp_path / "out", "--dtype", "bf16", status=2).stderr


def test_a_block_size_is_not_guessed(shardscope, tmp_path):
    stored, values = fp8("fc.weight", weights(200, 200), (128, 128))  # blocks of 100 would fit as well
    source, out = save(tmp_path / "in", stored), tmp_path / "out.safetensors"
    assert "weight_block_size" in shardscope("merge", source, out, "--dtype", "fp32", status=2).stderr
    assert "weight_block_size" in shardscope("inspect", source, "--tensor", "fc.weight").stdout
    config = save(tmp_path / "config", {}, quant_method="fp8", weight_block_size=[128, 128])
    shardscope("merge", source, out, "--dtype", "fp32", "--model", config)
    assert_same_bits(load_file(out), {"fc.weight": values.contiguous()})


def test_scales_of_activations_are_compared_and_named_when_left_out(shardscope, tmp_path):
    stored, _ = fp8("fc.weight", weights(20, 30), (20, 30))
    a, b = (save(tmp_path / str(scale), stored | {"fc.input_scale": torch.tensor(scale)}) for scale in (1.0, 2.0))
    assert "fc.input_scale" in shardscope("diff", a, b, status=1).stdout
    assert "fc.input_scale" in shardscope("merge", a, tmp_path / "out.safetensors", "--dtype", "fp32").stderr
    assert load_file(tmp_path / "out.safetensors").keys() == {"fc.weight"}
    shardscope("diff", a, tmp_path / "out.safetensors")
    assert json.loads(shardscope("inspect", a, "--tensor", "fc.weight_scale_inv", "--json").stdout)["values"] == [
        stored["fc.weight_scale_inv"].item()]


BYTES = torch.arange(64, dtype=torch.uint8).view(4, 16)
SCALED = {"fc.weight": BYTES.view(torch.float8_e4m3fn), "fc.weight_scale": torch.ones(1)}


@pytest.mark.parametrize("said, stored, config", [
    ("GPTQ", {"fc.qweight": BYTES.view(torch.int32), "fc.scales": torch.ones(1, 4)}, {}),
    ("awq", {"fc.qweight": BYTES.view(torch.int32), "fc.scales": torch.ones(1, 4)}, {"quant_method": "awq"}),
    ("aqlm", {"fc.codes": BYTES.view(torch.int16), "fc.codebooks": torch.ones(4, 4)}, {"quant_method": "aqlm"}),
    ("MXFP4", {"experts.down_proj_blocks": BYTES, "experts.down_proj_scales": BYTES[:, :1].clone()}, {}),
    ("fc.weight_zero_point", SCALED | {"fc.weight_zero_point": torch.ones(1)}, {}),
    ("compressed-tensors", SCALED, {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}),
    ("other.weight", SCALED | {"other.weight": SCALED["fc.weight"].clone()}, {})])
def test_other_kinds_are_named_and_kept(shardscope, tmp_path, said, stored, config):
    source = save(tmp_path / "in", stored, **config)
    assert said in shardscope("inspect", source).stdout
    assert said in shardscope("merge", source, tmp_path / "out", "--dtype", "bf16", status=2).stderr
    shardscope("merge", source, tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), stored)
