"""Time and memory at ten times the work, the bound of --memory, and plans for 405B parameters."""

import json
import math
import os
import random
import re
import struct
import subprocess
import time

import measure
from measure import Job, Table

BASE = {"elements": 10_240_000, "tensors": 1000, "ranks": 32}
MERGED = ["model", "model.safetensors", "model.pt"]
SHARDED = ["deepspeed", "universal", "dcp", "dcp-safetensors", "ort", "verl", "fsdp-full", "plain"]
ROLES = ("", "optimizer.exp_avg.", "optimizer.exp_avg_sq.")
BLOCK = b"".join(struct.pack("<f", random.Random(index).uniform(0.5, 1)) for index in range(1 << 16))


def note_of(members):
    group = {"hyperparameters": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.1}, "step": 1,
             "members": members}
    return {"shardscope": json.dumps({"version": 1, "step": 1, "precision": "bfloat16", "groups": [group]})}


def write_model(path, elements, tensors):
    """A safetensors file as `merge --optimizer` writes it."""
    rows = elements // tensors // 64
    names = [f"{role}h.{index}.weight" for role in ROLES for index in range(tensors)]
    size = rows * 64 * 4
    header = {
        name: {"dtype": "F32", "shape": [rows, 64], "data_offsets": [at * size, (at + 1) * size]}
        for at, name in enumerate(names)
    }
    header["__metadata__"] = note_of(names[:tensors])
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for at in range(0, len(names) * size, len(BLOCK)):
            file.write(BLOCK[: len(names) * size - at])


def jobs_in(options, folder, elements, tensors, ranks):
    folder.mkdir(parents=True)
    model, source, reshaped, merged = (
        folder / name for name in ("model.safetensors", "source", "reshaped", "merged.safetensors")
    )
    write_model(model, elements, tensors)
    program = options.shardscope
    measure.run(
        Job(
            [program, "reshape", model, source, "--format", "deepspeed", "--zero-stage", 3, "--dp", ranks, "--no-sync"],
            source,
        )
    )
    return {
        "reshape": Job([program, "reshape", source, reshaped, "--dp", ranks * 3 // 4, "--no-sync"], reshaped),
        "merge": Job([program, "merge", source, merged, "--optimizer", "--no-sync"], merged),
        "diff": Job([program, "diff", reshaped, model]),
        "verify --deep": Job([program, "verify", "--deep", source]),
        "doctor": Job([program, "doctor", source]),
    }


def tenfold(options):
    """These each multiply one thing that a description or a search could grow faster than."""
    table = Table("Ten times the work", "Work", "CPU time", "Resident")
    folder, program = options.work / "growth", options.shardscope
    zero3 = ["--format", "deepspeed", "--zero-stage", 3, "--no-sync", "--dp"]

    def model(name, elements, tensors):
        write_model(folder / f"{name}.safetensors", elements, tensors)
        return folder / f"{name}.safetensors"

    def merge_of(name, elements, tensors, ranks):
        measure.run(Job([program, "reshape", model(name, elements, tensors), folder / name, *zero3, ranks]))
        output = folder / "merged.safetensors"
        return Job([program, "merge", folder / name, output, "--optimizer", "--no-sync"], output)

    def dcp(factor):
        return Job([program, "reshape", model("dcp", 128 * 64 * 1000, 1000), folder / "out", "--format", "dcp", "--dp",
                    12 * factor, "--no-sync"], folder / "out")

    def patterns(factor):
        count, name = 1000 * factor, f"patterns-{factor}"
        rules = [{"pattern": rf"h\.{index}\.weight", "split": index % 2} for index in range(count)]
        (folder / f"{name}.json").write_text(json.dumps({"rules": rules}))
        return Job(
            [
                program,
                "reshape",
                model(name, 128 * count, count),
                folder / "out",
                "--format",
                "deepspeed",
                "--tp",
                2,
                "--rules",
                folder / f"{name}.json",
                "--no-sync",
            ],
            folder / "out",
        )

    for title, job_of in {
        "writing DCP, 1,000 tensors on 12 and 120 ranks": dcp,
        "ZeRO-3 `merge`, 500 small tensors on 400 and 4,000 ranks":
            lambda factor: merge_of(f"wide-{factor}", 500 * 4096, 500, 400 * factor),
        "`reshape --tp`, 1,000 and 10,000 patterns": patterns,
        "ZeRO-3 `merge`, 10,000 and 100,000 tensors":
            lambda factor: merge_of(f"long-{factor}", 1_280_000 * factor, 10_000 * factor, 4),
    }.items():
        folder.mkdir()
        before, grown = measure.best([job_of(1), job_of(10)], options.repeats)
        table.row(
            title,
            f"{before.cpu:.2f} to {grown.cpu:.2f} s",
            f"{before.resident_mb:.0f} to {grown.resident_mb:.0f} MB",
            target="12x",
            met=grown.cpu <= 12 * before.cpu and grown.resident_mb <= 12 * before.resident_mb,
        )
        measure.remove(folder)


def write_llama_405b(folder):
    """The file is sparse, and so takes no more of the disk than its header."""
    width, hidden, vocabulary = 16384, 53248, 128256
    layer = {"self_attn.q_proj": [width, width], "self_attn.k_proj": [1024, width], "self_attn.v_proj": [1024, width],
             "self_attn.o_proj": [width, width], "mlp.gate_proj": [hidden, width], "mlp.up_proj": [hidden, width],
             "mlp.down_proj": [width, hidden], "input_layernorm": [width], "post_attention_layernorm": [width]}
    shapes = {"model.embed_tokens": [vocabulary, width]}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(126) for name, shape in layer.items()}
    shapes |= {"model.norm": [width], "lm_head": [vocabulary, width]}
    header, end = {"__metadata__": note_of([f"{name}.weight" for name in shapes])}, 0
    for role in ROLES:
        for name, shape in shapes.items():
            start, end = end, end + 4 * math.prod(shape)
            header[f"{role}{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": hidden,
        "num_hidden_layers": 126, "num_attention_heads": 128, "num_key_value_heads": 8}))


def bounded(options):
    """Each conversion is asked what it needs, and then gets just that."""
    table = Table("`--memory` on real files of 4,096 ranks", "Output", "Refused in", "Says it needs", "Resident")
    folder, program = options.work / "growth", options.shardscope
    folder.mkdir()
    write_model(folder / "model.safetensors", 4096 * 64 * 20, 20)
    measure.run(Job([program, "reshape", folder / "model.safetensors", folder / "source", "--format", "deepspeed",
                     "--zero-stage", 3, "--dp", 4096, "--no-sync"]))
    outputs = {name: ["merge", folder / "source", folder / f"out{name[5:]}"] for name in MERGED}
    for name in SHARDED:
        # Every rank of ONNX Runtime saves all weights, and 4,096 of them would fill the disk.
        options_of = {"ort": ["--dp", 64], "fsdp-full": ["--dp", 2], "plain": []}.get(name, ["--dp", 4096])
        outputs[name] = ["reshape", folder / "source", folder / "out", "--format", name, *options_of, "--allow-loss"]
    for name, words in outputs.items():
        command, start = [program, *words, "--no-sync"], time.perf_counter()
        said = subprocess.run([*map(str, command), "--memory", "1M"], capture_output=True, text=True)
        limit, seconds = int(re.search(r"give --memory (\d+)M", said.stderr)[1]), time.perf_counter() - start
        sample = measure.run(Job([*command, "--memory", f"{limit}M"], words[2]))
        table.row(name, f"{seconds:.1f} s", f"{limit * 1.048576:.0f} MB", f"{sample.resident_mb:.0f} MB",
                  target="within it", met=sample.resident_mb <= limit * 1.048576)
        measure.remove(words[2])
    measure.remove(folder)

    table = Table(
        "Planning 405B parameters on 16,384 ranks, with `--memory 4G`", "Output", "Time", "Resident", "It says"
    )
    for name in MERGED + SHARDED:
        sample = measure.run(Job([options.build / "tests/bin/bench_plan", name, 16384]))
        table.row(name, f"{sample.seconds:.1f} s", f"{sample.resident_mb:.0f} MB", sample.output.strip())
    folder.mkdir()
    write_llama_405b(folder)
    for name in ("megatron", "megatron-torch"):
        # The output would not fit the disk, which a dry run reports with status 1.
        sample = measure.run(Job(["sh", "-c", '"$@" 2>&1 | grep "of memory"', "sh", program, "reshape", folder,
                                  options.work / "unwritten", "--format", name, "--tp", 8, "--pp", 2, "--dp", 1024,
                                  "--memory", "4G", "--dry-run"]))
        table.row(name, f"{sample.seconds:.1f} s", f"{sample.resident_mb:.0f} MB", sample.output.strip())
    measure.remove(folder)


def run(options):
    table = Table("Growth from 10M parameters in 1,000 tensors on 32 ranks, ZeRO-3", "Work", "CPU time", "Resident")
    folder = options.work / "growth"
    for axis, label in (("elements", "bytes"), ("tensors", "tensors"), ("ranks", "ranks")):
        measure.remove(folder)
        base = jobs_in(options, folder / "base", **BASE)
        for name, job in jobs_in(options, folder / "grown", **BASE | {axis: 10 * BASE[axis]}).items():
            before, grown = measure.best([base[name], job], options.repeats)
            flat = axis != "elements" or grown.resident_mb <= 1.1 * before.resident_mb
            table.row(
                f"`{name}`, 10x the {label}",
                f"{before.cpu:.2f} to {grown.cpu:.2f} s",
                f"{before.resident_mb:.0f} to {grown.resident_mb:.0f} MB",
                target="10x the time" + (", the same memory" if axis == "elements" else ""),
                met=grown.cpu <= 10 * before.cpu and flat,
            )
    measure.remove(folder)
    tenfold(options)
    bounded(options)

    table = Table("Planning 405B parameters from 1,024 ranks to 768", "Work", "Time", "Resident", "Plan")
    for stage in (2, 3):
        sample = measure.run(Job([options.build / "tests/bin/bench_plan", stage]))
        table.row(f"ZeRO-{stage}", f"{sample.seconds:.1f} s", f"{sample.resident_mb:.0f} MB", sample.output.strip())
