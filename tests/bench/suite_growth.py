"""Time and memory at ten times the bytes, the tensors and the ranks, and a plan for 405B parameters."""

import json
import random
import struct

import measure
from measure import Job, Table

BASE = {"elements": 10_240_000, "tensors": 1000, "ranks": 32}
BLOCK = b"".join(struct.pack("<f", random.Random(index).uniform(0.5, 1)) for index in range(1 << 16))


def write_model(path, elements, tensors):
    """A safetensors file as `merge --optimizer` writes it."""
    rows = elements // tensors // 64
    names = [
        f"{role}h.{index}.weight"
        for role in ("", "optimizer.exp_avg.", "optimizer.exp_avg_sq.")
        for index in range(tensors)
    ]
    size = rows * 64 * 4
    header = {
        name: {"dtype": "F32", "shape": [rows, 64], "data_offsets": [at * size, (at + 1) * size]}
        for at, name in enumerate(names)
    }
    group = {"hyperparameters": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8}, "step": 1, "members": names[:tensors]}
    header["__metadata__"] = {
        "shardscope": json.dumps({"version": 1, "step": 1, "precision": "bfloat16", "groups": [group]})
    }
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

    table = Table("Planning 405B parameters from 1,024 ranks to 768", "Work", "Time", "Resident", "Plan")
    for stage in (2, 3):
        sample = measure.run(Job([options.build / "tests/bin/bench_plan", stage]))
        table.row(f"ZeRO-{stage}", f"{sample.seconds:.1f} s", f"{sample.resident_mb:.0f} MB", sample.output.strip())
