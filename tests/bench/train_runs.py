"""Training runs for the suites, on Debian's `fortunes` text, and their events."""

import json
import sys
from itertools import pairwise
from pathlib import Path

from measure import Job, run

FORTUNES = Path("/usr/share/games/fortunes")


def corpus(options):
    path = options.work / "fortunes.txt"
    if not path.exists():
        files = sorted(file for file in FORTUNES.glob("*") if file.is_file() and not file.suffix)
        if not files:
            sys.exit("The training suites need Debian's package `fortunes`.")
        path.write_bytes(b"".join(file.read_bytes() for file in files))
    return path


def gpt2(layers, width, heads, length):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": length}
    return {"model_type": "gpt2", "vocab_size": 256} | sizes


STEP_MODEL = gpt2(6, 384, 6, 128)


def native_precision():
    """The config keys for bf16 where the CPU computes in it."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return {"bf16": {"enabled": True}} if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) else {}


def whole_lines(file):
    """It may still be growing."""
    return file.read_text().split("\n")[:-1]


class Events:
    def __init__(self, folder):
        self.folder = folder
        files = sorted(folder.glob("attempts/1/rank-*.jsonl"))
        self.by_rank = [[json.loads(line) for line in whole_lines(file)] for file in files]

    def of(self, kind, rank=0):
        return [event for events in self.by_rank[rank : rank + 1] for event in events if event["type"] == kind]


def step_seconds(events):
    """From each step's event to the next one's, so that nothing between two steps is left out."""
    return [later["time"] - earlier["time"] for earlier, later in pairwise(events.of("step"))]


def train_command(options, path, ranks):
    return [options.shardscope, "train", path, "--out", options.work / "run", "--ranks", ranks, "--device", "cpu"]


def train_file(options, path, ranks=2, prefix=(), flags=()):
    run(Job([*prefix, *train_command(options, path, ranks), *flags], options.work / "run"))
    return Events(options.work / "run")


def train(options, config, ranks=2, prefix=(), flags=(), **data):
    data = {"train": str(corpus(options)), "sequence_length": config["model"]["n_positions"]} | data
    path = options.work / "run.json"
    path.write_text(json.dumps(config | {"data": data}))
    return train_file(options, path, ranks, prefix, flags)
