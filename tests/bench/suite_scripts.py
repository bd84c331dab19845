"""One Python model under our engine, DeepSpeed, FSDP2 and DDP, beside its bare passes."""

import json
import sys
from statistics import median

import numpy as np
from measure import ROOT, Table
from suite_training import ends_in, milliseconds
from turns import Trainer, take_turns

STEPS = 25
TITLES = {"bare": "Bare passes, in lockstep", "ours-2": "Shardscope, ZeRO-2", "ours-3": "Shardscope, ZeRO-3",
          "deepspeed-2": "DeepSpeed, ZeRO-2", "deepspeed-3": "DeepSpeed, ZeRO-3", "fsdp2": "FSDP2", "ddp": "DDP"}


def command_of(options, trainer, steps):
    return [
        "env",
        f"PYTHONPATH={options.build / 'python'}",
        sys.executable,
        "-B",
        ROOT / "tests/bench/script_trainers.py",
        trainer,
        str(steps),
        options.work / trainer,
    ]


def run(options):
    steps = STEPS * options.repeats
    trainers = [Trainer(command_of(options, name, steps), ends_in(options.work / name)) for name in TITLES]
    seconds = dict(zip(TITLES, map(median, take_turns(trainers, steps)), strict=True))
    results = {name: json.loads((options.work / name / "result.json").read_text()) for name in TITLES}
    table = Table("A Llama of 14M parameters in fp32, 2 x 128 tokens on each of 2 ranks", "Trainer", "Step", "Overhead",
                  "Overhead / DeepSpeed's", "Memory")
    for name, title in TITLES.items():
        if name != "bare":
            np.testing.assert_allclose(results[name]["losses"][:10], results["ddp"]["losses"][:10], atol=1e-3)
        overhead, memory = seconds[name] - seconds["bare"], results[name]["mb"]
        cells = [title, *milliseconds(seconds[name], overhead)]
        if not name.startswith("ours"):
            table.row(*cells, "", f"{memory:.0f} MB")
            continue
        peer = name.replace("ours", "deepspeed")
        ratio = overhead / (seconds[peer] - seconds["bare"])
        table.row(*cells, f"{ratio:.2f}x", f"{memory:.0f} MB", target="0.5x, in no more memory",
                  met=ratio <= 0.5 and memory <= results[peer]["mb"])
