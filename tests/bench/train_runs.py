"""Training runs for the suites, on Debian's `fortunes` text, and their events."""

import json
import sys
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


class Events:
    def __init__(self, folder):
        files = sorted(folder.glob("attempts/1/rank-*.jsonl"))
        self.by_rank = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]

    def of(self, kind, rank=0):
        return [event for event in self.by_rank[rank] if event["type"] == kind]


def train(options, config, ranks=2, **data):
    data = {"train": str(corpus(options)), "sequence_length": config["model"]["n_positions"]} | data
    path, folder = options.work / "run.json", options.work / "run"
    path.write_text(json.dumps(config | {"data": data}))
    run(Job([options.shardscope, "train", path, "--out", folder, "--ranks", ranks, "--device", "cpu"], folder))
    return Events(folder)
