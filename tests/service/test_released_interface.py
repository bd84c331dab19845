#!/usr/bin/env python3
"""Checks that the programs still have the commands, flags, exit statuses and JSON keys of every release.

  test_released_interface.py BIN                 compares the programs in BIN with each record in tests/data/released
  test_released_interface.py BIN --record FILE   records the programs in BIN, which must be those of a release

Additions pass. To cover more, add a case below and record each release again from its own programs.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
LINKS = {
    "zero2": "checkpoints/zero2-bf16-dp3/checkpoint",
    "zero3": "checkpoints/zero3-bf16-dp3/checkpoint",
    "pipe": "checkpoints/3d-bf16-tp2-pp2-dp2/checkpoint",
    "moe": "checkpoints/moe-zero2-bf16-dp4-ep2/checkpoint",
    "onebit": "checkpoints/onebit-adam-fp16-dp2/checkpoint",
    "dcp": "checkpoints/dcp-fsdp2-dp3/checkpoint",
    "trainer": "trainers/zero3",
    "old-run": "runs/v1",
    "config.json": "../../resources/examples/zero2.json",
}

# The cases run in order, in a folder that holds the links above and `damaged`, which lacks a shard.
COMMANDS = """
--version
--no-such-flag
no-such-command
completion bash
completion no-such-shell
inspect zero2 --json
inspect pipe --json
inspect moe --json
inspect dcp --json
inspect trainer --json
inspect damaged --json
inspect zero2 --stats --per-rank --histogram --json
inspect zero2 --tensor embed.weight --slice 0,0:2 --json
inspect zero2 --tensor absent
inspect absent
inspect
verify zero2 --deep --json
verify zero2 --dp 3 --json
verify zero2 --dp 2 --json
verify damaged --json
verify absent
latest zero2 --json
latest zero2 --all --json
latest damaged --json
latest absent
merge zero2 merged.safetensors --dry-run --json
merge zero2 merged.safetensors --optimizer --json
merge zero2 merged.safetensors
merge zero2 merged.safetensors --force
merge damaged refused.safetensors
merge zero2 refused.safetensors --dtype int3
reshape zero2 reshaped --dp 2 --dry-run --json
reshape zero2 reshaped --dp 2 --json
reshape pipe universal --format universal --dry-run --json
reshape damaged refused --dp 2
reshape zero2 refused --dp 0
diff zero2 reshaped --json
diff zero2 zero3 --json
diff zero2 moe --json
diff zero2 absent
doctor zero2 --json
doctor zero2 zero3 --layers --json
doctor onebit --json
doctor damaged
doctor absent
status old-run --json
status absent
save absent
stop absent
train absent.json --dry-run
"""
TINY = "--device cpu --set model.n_embd=8 --set model.n_layer=1"
TRAINING_COMMANDS = f"""
train config.json {TINY} --dry-run --json
train config.json {TINY} --set steps=-1 --dry-run --json
train config.json {TINY} --out finished --set steps=2 --json
status finished --json
save finished
train config.json {TINY} --out live --set steps=20000 --set save_interval=20000 --detach --json
save live --json
stop live --json
"""

ZERO2, PIPE = {"checkpoint": {"path": "zero2"}}, {"checkpoint": {"path": "pipe"}}
VALUES = {"values": ZERO2 | {"tensor": "embed.weight"}}
CONVERSION = {"conversion": {"reshape": {"source": {"path": "zero2"}, "destination": "by-job", "dp": 2}}}
REQUESTS = {
    "inspect": ("inspect", PIPE),
    "inspect of nothing": ("inspect", {"checkpoint": {"path": "absent"}}),
    "no such operation": ("no_such_operation", {}),
    "rule_template": ("rule_template", PIPE),
    "verify": ("verify", {"checkpoint": {"path": "damaged"}, "deep": True}),
    "latest": ("latest", {"folder": "zero2", "all": True}),
    "diff": ("diff", {"a": {"path": "zero2"}, "b": {"path": "zero3"}}),
    "doctor": ("doctor", {"checkpoints": [{"path": "zero2"}, {"path": "zero3"}]}),
    "statistics": ("statistics", ZERO2 | {"bins": 4, "per_rank": True}),
    "values": ("values", ZERO2 | {"tensor": "embed.weight", "slice": "0"}),
    "tile": ("tile", VALUES),
    "pick": ("pick", {"index": [1, 2]} | VALUES),
    "search": ("search", {"goal": "largest"} | VALUES),
    "dry_run": ("dry_run", CONVERSION),
    "plan_flow": ("plan_flow", CONVERSION),
    "start_job": ("start_job", CONVERSION),
    "jobs": ("jobs", {}),
    "identify": ("identify", {"path": "zero2"}),
    "list_folder": ("list_folder", {"path": "."}),
    "catalog": ("catalog", PIPE),
    "shard_rows": ("shard_rows", PIPE),
    "shard_map": ("shard_map", PIPE),
    "piece_at": ("piece_at", ZERO2),
    "tensor_pieces": ("tensor_pieces", ZERO2 | {"tensor": "embed.weight"}),
    "ranks": ("ranks", PIPE),
    "rank_contents": ("rank_contents", PIPE),
    "measures": ("measures", ZERO2),
    "run_status": ("run_status", {"run": "old-run"}),
    "run_report": ("run_report", {"run": "old-run"}),
    "compression of a run": ("compression", {"run": "old-run"}),
    "compression of a checkpoint": ("compression", {"checkpoint": {"path": "onebit"}}),
    "run_presets": ("run_presets", {}),
    "config_file": ("config_file", {"path": "config.json"}),
}
SPEC = {"spec": {"configs": ["config.json"], "out": "served", "device": "cpu", "set": ["steps=20000"]}}
TRAINING_REQUESTS = {
    "plan_run": ("plan_run", SPEC),
    "start_run": ("start_run", SPEC),
    "steer_run": ("steer_run", {"run": "served", "action": "kill", "wait": True}),
}


def key_paths(value, path=""):
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            yield from key_paths(member, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, path + "[]")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=120)


def flags_in(help_text):
    """A flag with a fixed set of values gives one fact for each, as in `--device=cpu`."""
    for names, values in re.findall(r"^  (-[\w-]+(?:, ?-[\w-]+)*)(?: ([\w-]+(?:\|[\w-]+)+))?", help_text, re.M):
        yield from re.split(", ?", names)
        yield from (f"{names}={value}" for value in values.split("|") if value)


def observe_help(program):
    text = run(program, "--help").stdout
    commands = re.findall(r"^  ([a-z][\w-]*) ", text, re.M)
    yield "shardscope --help", [*commands, *flags_in(text)]
    for command in commands:
        yield f"shardscope {command} --help", flags_in(run(program, command, "--help").stdout)


def observe_commands(program, lines):
    for line in lines.strip().splitlines():
        done = run(program, *shlex.split(line))
        keys = key_paths(json.loads(done.stdout)) if "--json" in line and done.stdout else ()
        yield f"shardscope {line}", [f"exit={done.returncode}", *keys]


def observe_serve(program, requests):
    with subprocess.Popen([program, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        frames = map(json.loads, server.stdout)
        hello = next(frames)
        yield "serve: hello", [*key_paths(hello), *hello["body"]["operations"]]

        def ask(operation, body):
            request = {"version": 1, "type": "request", "id": next(numbers), "operation": operation, "body": body}
            print(json.dumps(request), file=server.stdin, flush=True)
            return next(frame for frame in frames if frame["type"] != "progress")

        numbers = iter(range(1, 1000))
        for name, request in requests.items():
            frame = ask(*request)
            outcome = f"error={frame['body']['status']}" if frame["type"] == "error" else frame["type"]
            yield f"serve: {name}", [outcome, *key_paths(frame)]
        while any(job["state"] == "running" for job in ask("jobs", {})["body"]["jobs"]):
            time.sleep(0.05)


def observe(programs):
    """Returns the facts of each case, and whether a case may be missing because its program was not built."""
    program, window = programs / "shardscope", programs / "shardscope-gui"
    trains = (programs / "shardscope-worker").exists()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(XDG_STATE_HOME=folder, XDG_RUNTIME_DIR=folder, QT_QPA_PLATFORM="offscreen")
        for name, target in LINKS.items():
            Path(name).symlink_to(DATA / target)
        Path("corpus.txt").symlink_to(ROOT / "resources/examples/corpus.txt")
        shutil.copytree("zero2", "damaged", ignore=shutil.ignore_patterns("*pp_rank_1_*"))
        cases = [*observe_help(program), *observe_commands(program, COMMANDS + TRAINING_COMMANDS.lstrip() * trains)]
        cases += observe_serve(program, REQUESTS | (TRAINING_REQUESTS if trains else {}))
        if window.exists():
            cases.append(("shardscope-gui --help", flags_in(run(window, "--help").stdout)))
    return {name: sorted(set(facts)) for name, facts in cases}, not (trains and window.exists())


def needs_other_programs(case):
    lines = TRAINING_COMMANDS.strip().splitlines()
    return case.split(" ", 1)[1] in [*lines, *TRAINING_REQUESTS] or case.startswith("shardscope-gui")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bin", type=Path)
    parser.add_argument("--record", type=Path)
    options = parser.parse_args()
    found, partial = observe(options.bin.resolve())
    if options.record:
        options.record.write_text(json.dumps({name: " ".join(facts) for name, facts in found.items()}, indent=0) + "\n")
        return 0
    checked, lost = 0, []
    for record in sorted((DATA / "released").glob("*.json")):
        for case, facts in json.loads(record.read_text()).items():
            if case in found or not (partial and needs_other_programs(case)):
                checked += len(facts.split())
                present = " ".join(found.get(case, [])).split()
                if missing := [fact for fact in facts.split() if fact not in present]:
                    lost.append(f"{case} lacks what {record.stem} had: {' '.join(missing)}")
    print(*lost, f"{checked} facts were checked.", sep="\n")
    return 1 if lost or not checked else 0


if __name__ == "__main__":
    sys.exit(main())
