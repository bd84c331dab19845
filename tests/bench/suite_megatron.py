"""Converting a Llama of 1.1B parameters between transformers and Megatron, and planning DeepSeek-V3."""

import json
import math
import os
import shlex
import struct
import subprocess
import sys

import measure
from measure import ROOT, Job, Table
from suite_checkpoints import new_table, report, time_conversion

MAKE_LLAMA = """
import sys, torch, transformers
config = transformers.LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, vocab_size=32003,
                                  num_attention_heads=32, num_key_value_heads=4)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
"""
MEGATRON = [sys.executable, ROOT / "tests/interop/megatron_oracle.py"]
PLAN_SECONDS = 5


def in_megatron(options, model, source, output, ranks):
    """Gives the job in which Megatron builds the model without initialising it, loads it, and saves it."""
    asked = [
        options.shardscope,
        "reshape",
        model,
        output,
        "--format",
        "megatron",
        "--tp",
        str(ranks),
        "--dry-run",
        "--json",
    ]
    flags = shlex.split(" ".join(json.loads(subprocess.run(asked, capture_output=True).stdout)["settings"]))
    return Job([*MEGATRON, ranks, 0, *flags, "--skip-train", "--no-initialization", "--no-save-optim", "--load", source,
                "--save", output], output, (source,))


def convert_both_ways(options, work):
    model, saved, output = work / "llama", work / "saved", work / "converted"
    if not (saved / "latest_checkpointed_iteration.txt").exists():
        measure.run(Job([sys.executable, "-c", MAKE_LLAMA, model], model))
        measure.run(Job([options.shardscope, "reshape", model, output, "--format", "megatron"], output))
        measure.run(in_megatron(options, model, output, saved, 2))
    peer = None if options.no_peers else measure.run(in_megatron(options, model, saved, output, 1))
    rows = [("Megatron at TP 2", saved, ["merge", "--dtype", "bf16"]),
            ("Megatron at TP 2", saved, ["reshape", "--tp", "4", "--pp", "2"]),
            ("transformers", model, ["reshape", "--format", "megatron", "--tp", "2", "--pp", "2"]),
            ("transformers", model, ["reshape", "--format", "megatron-torch", "--tp", "2", "--pp", "2"])]
    for synced, title, limit in ((True, "at default settings", "`cp` and `sync`"), (False, "with --no-sync", "`cp`")):
        table = new_table(f"A Llama of 1.1B parameters in bf16 with a warm cache, {title}", f"{limit} of the output")
        for origin, source, command in rows:
            samples = time_conversion(
                options,
                source,
                command,
                output,
                synced,
                compared=[model, output, "--weights-only"] if command[0] == "reshape" else [model, output],
            )
            report(table, f"{origin}: `{' '.join(command)}`", *samples, peer, 1.5, peer_target=True)
    measure.remove(output)
    if peer:
        print(
            f"\nmegatron-core loaded and saved it in {peer.seconds:.1f} s and {peer.resident_mb:.0f} MB."
        )


def deepseek_layer(layer):
    """Gives the shapes of the published model, whose linear layers are in FP8."""
    def mlp(prefix, width):
        return {f"{prefix}.gate_proj": (width, 7168), f"{prefix}.up_proj": (width, 7168),
                f"{prefix}.down_proj": (7168, width)}

    linear = {
        "self_attn.q_a_proj": (1536, 7168),
        "self_attn.q_b_proj": (24576, 1536),
        "self_attn.o_proj": (7168, 16384),
        "self_attn.kv_a_proj_with_mqa": (576, 7168),
        "self_attn.kv_b_proj": (32768, 512),
    }
    tensors = {f"{name}.weight": ("BF16", (size,)) for name, size in (
        ("input_layernorm", 7168), ("post_attention_layernorm", 7168), ("self_attn.q_a_layernorm", 1536),
        ("self_attn.kv_a_layernorm", 512))}
    if layer < 3:
        linear |= mlp("mlp", 18432)
    else:
        for expert in ("shared_experts", *(f"experts.{number}" for number in range(256))):
            linear |= mlp(f"mlp.{expert}", 2048)
        tensors |= {"mlp.gate.weight": ("BF16", (256, 7168)), "mlp.gate.e_score_correction_bias": ("F32", (256,))}
    for name, shape in linear.items():
        tensors[f"{name}.weight"] = ("F8_E4M3", shape)
        tensors[f"{name}.weight_scale_inv"] = ("F32", [-(-size // 128) for size in shape])
    return {f"model.layers.{layer}.{name}": value for name, value in tensors.items()}


def write_deepseek_headers(folder):
    """The files are sparse, and so take no more of the disk than their headers."""
    folder.mkdir(parents=True)
    ends = {"model.embed_tokens.weight": ("BF16", (129280, 7168)), "model.norm.weight": ("BF16", (7168,)),
            "lm_head.weight": ("BF16", (129280, 7168))}
    files = {}
    for number, tensors in enumerate([*map(deepseek_layer, range(61)), ends], 1):
        header, end = {}, 0
        for name, (dtype, shape) in tensors.items():
            start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            files[name] = f"model-{number:05}-of-00062.safetensors"
        text = json.dumps(header).encode()
        (folder / files[name]).write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(folder / files[name], 8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({
        "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "moe_intermediate_size": 2048, "num_hidden_layers": 61, "num_attention_heads": 128,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}))


def plan_deepseek(options, folder):
    measure.remove(folder)
    write_deepseek_headers(folder)
    table = Table("Planning DeepSeek-V3's 671B parameters from generated headers, at PP 16 and EP 64", "Work", "Time",
                  "Resident")
    for target in ("megatron", "megatron-torch"):
        # The output would not fit the disk, which a dry run reports with status 1.
        command = [
            "sh",
            "-c",
            '"$@"; test $? -lt 2',
            "sh",
            options.shardscope,
            "reshape",
            folder,
            folder.parent / "unwritten",
            "--format",
            target,
            "--pp",
            16,
            "--ep",
            64,
            "--dry-run",
        ]
        (sample,) = measure.best([Job(command)], options.repeats)
        table.row(
            f"FP8 to `{target}`, from opening the files",
            f"{sample.seconds:.2f} s",
            f"{sample.resident_mb:.0f} MB",
            target=f"{PLAN_SECONDS} s",
            met=sample.seconds <= PLAN_SECONDS,
        )
    seconds = float(measure.run(Job([options.build / "tests/bin/bench_plan", folder])).output)
    table.row("Back to transformers, from a layout in memory", f"{seconds:.2f} s", "", target=f"{PLAN_SECONDS} s",
              met=seconds <= PLAN_SECONDS)
    measure.remove(folder)


def run(options):
    convert_both_ways(options, options.work / "megatron")
    plan_deepseek(options, options.work / "megatron/deepseek")
