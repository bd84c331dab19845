#!/usr/bin/env python3
"""Measures Shardscope, its peer and the physical limit side by side, and prints Markdown tables.

`./dev bench` runs it. A suite is a file suite_NAME.py here, with a function run(options).
Exits with 1 if a target is missed.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

from measure import ROOT, Table


def main():
    names = sorted(path.stem.removeprefix("suite_") for path in Path(__file__).parent.glob("suite_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--work", type=Path, default=ROOT / "build/bench", help="keeps the inputs; needs about 45 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="measure against the limits alone")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"no such suite: {', '.join(unknown)}")
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    options.shardscope = options.build / "bin/shardscope"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown CPU")
    print(f"{model}, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}; best of {options.repeats}")
    for name in options.suites or names:
        importlib.import_module(f"suite_{name}").run(options)
    if Table.misses:
        sys.exit(f"\nMissed: {'; '.join(Table.misses)}")


if __name__ == "__main__":
    main()
