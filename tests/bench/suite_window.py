"""The window on 1,024 ranks of 1,000 tensors, on 100,000 tensors, and on one tensor of 131 million values."""

import json
import math
import os
import random
import struct

import measure
from measure import Job, Table
from suite_growth import write_model

ROWS, COLUMNS = 32_000, 4_096
OUTLIER, NAN = (21_111, 3_003), (7_777, 123)


def sharded(options, name, elements, tensors, ranks, stage):
    folder = options.work / name
    if not folder.exists():
        model = options.work / "model.safetensors"
        write_model(model, elements, tensors)
        measure.run(Job([options.shardscope, "reshape", model, folder, "--format", "deepspeed", "--zero-stage", stage,
                         "--dp", ranks, "--no-sync"]))
        model.unlink()
    return folder


def merged(options, tensors):
    path = options.work / "many-tensors.safetensors"
    if not path.exists():
        write_model(path, tensors * 64, tensors)
    return path


def matrix(options):
    path = options.work / "matrix.safetensors"
    if not path.exists():
        header = json.dumps({"w": {"dtype": "F32", "shape": [ROWS, COLUMNS], "data_offsets": [0, 4 * ROWS * COLUMNS]}})
        header = header.ljust(120).encode()
        generator = random.Random(0)
        noise = b"".join(struct.pack("<f", generator.gauss(0, 0.02)) for _ in range(1 << 18))
        with open(path, "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            for _ in range(ROWS):
                start = 4 * generator.randrange((1 << 18) - COLUMNS)
                file.write(noise[start:start + 4 * COLUMNS])
            for (row, column), value in ((OUTLIER, 0.5), (NAN, math.nan)):
                file.seek(8 + len(header) + 4 * (row * COLUMNS + column))
                file.write(struct.pack("<f", value))
    return path


def figures_of(options, path, view):
    """For each time, the least of the repeats; the first run also warms the cache."""
    job = Job([options.build / "tests/bin/bench_window", path, view])
    runs = [json.loads(measure.run(job).output.splitlines()[-1]) for _ in range(options.repeats)]
    times = {key: {kind: min(run[key][kind] for run in runs) for kind in value}
             for key, value in runs[0].items() if isinstance(value, dict)}
    return runs[-1] | times


def measure_runs(options):
    job = Job([options.build / "tests/bin/bench_runs", options.work / "many-runs"])
    rounds = [json.loads(measure.run(job).output.splitlines()[-1]) for _ in range(options.repeats)]
    table = Table("Many runs, and a long health map", "Work", "Clock")
    for key, label, limit in (("list", "200 runs of 100,000 steps listed", 2),
                              ("first_map", "1,000 layers x 10,000 samples: the first map", 1),
                              ("indexing", "the same, where no supervisor has made the index", 1),
                              ("next_map", "the same: a map of other steps", 1),
                              ("slowest_frame", "the same: slowest frame", 0.05)):
        seconds = min(each[key] for each in rounds)
        table.row(label, f"{1000 * seconds:.0f} ms", target=f"{1000 * limit:.0f} ms", met=seconds <= limit)


def run(options):
    os.environ["XDG_STATE_HOME"] = str(options.work / "state")
    measure_runs(options)
    cases = {
        "1,024 ranks x 1,000 tensors": (sharded(options, "many-ranks", 1000 * 4096, 1000, 1024, 3), "shards"),
        "100,000 tensors, safetensors": (merged(options, 100_000), "shards"),
        "100,000 tensors, ZeRO-2": (sharded(options, "many-tensors", 100_000 * 64, 100_000, 4, 2), "shards"),
        "32,000 x 4,096 heatmap": (matrix(options), "tensor"),
    }
    table = Table("The window at 1600 x 1000", "Work", "Clock", "CPU time")
    for name, (path, view) in cases.items():
        figures = figures_of(options, path, view)
        for key, label, limit in (("first_view", "first view", 1 if "100,000" in name else 2),
                                  ("slowest_repaint", "slowest repaint", 0.016),
                                  ("longest_stall", "longest stall", 0.05)):
            clock, cpu = figures[key]["clock"], figures[key]["cpu"]
            table.row(f"{name}: {label}", f"{1000 * clock:.0f} ms", f"{1000 * cpu:.0f} ms",
                      target=f"{1000 * limit:.0f} ms", met=clock <= limit)
        table.row(f"{name}: {figures['resident_mb']:.0f} MB resident", "", "", target="500 MB",
                  met=figures["resident_mb"] < 500)
        if view == "tensor":
            # A cell spans some 200 rows.
            found = len(figures["nans"]) == 2 and math.dist(figures["nans"], NAN) < 200
            found = found and math.dist(figures["peak"], OUTLIER) < 200
            table.row(f"{name}: exact picture", *(f"{1000 * time:.0f} ms" for time in figures["exact_view"].values()),
                      target="a labelled preview first, then the outlier and the NaN",
                      met=found and figures["preview_labelled"])
