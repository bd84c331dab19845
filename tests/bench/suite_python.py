"""Reading a checkpoint of 305M parameters from Python."""

import json
import math
import os
import statistics
import sys

import measure
from measure import Job, Table
from suite_checkpoints import MOST_RESIDENT_MB, PEERS, checkpoint


def state_dict(function, source):
    output = measure.run(Job([*PEERS, function, source], reads=(source,))).output
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"seconds"')))


def run(options):
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    os.environ["PYTHONPATH"] = str(options.build / "python")
    sys.path.insert(0, str(options.build / "python"))
    import shardscope

    table = Table("Reading from Python, with a warm cache", "Work", "Time", "Memory beyond the result", "DeepSpeed's")
    for name in ("zero2", "zero3"):
        source = checkpoint(options, name)
        rounds = [[state_dict(f"{whose}_state_dict", source) for whose in ("our", "deepspeeds")]
                  for _ in range(options.repeats)]
        ours, theirs = (min(samples, key=lambda each: each["seconds"]) for samples in zip(*rounds, strict=True))
        assert math.isclose(ours["sum"], theirs["sum"], rel_tol=1e-9)
        ratio, beyond = theirs["seconds"] / ours["seconds"], ours["grown"] - ours["size"]
        table.row(f"{name}: the state dict", f"{ours['seconds']:.2f} s", f"{beyond:.0f} MB",
                  f"{theirs['seconds']:.2f} s, {ratio:.1f}x", target=f"5x, {MOST_RESIDENT_MB} MB",
                  met=ratio >= 5 and beyond <= MOST_RESIDENT_MB)
        read = shardscope.open(source).read
        seconds = statistics.median(measure.seconds_of(lambda read=read, row=row: read("embed.weight", index=row))
                                    for row in range(0, 32000, 320))
        table.row(f"{name}: one row", f"{seconds * 1000:.2f} ms", "", "", target="5 ms", met=seconds <= 0.005)
