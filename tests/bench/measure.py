"""Timing whole processes side by side, and the tables that the suites print."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Sample:
    seconds: float
    cpu: float
    resident_mb: float
    output: str


@dataclass
class Job:
    """A command, what it writes (removed before each run), and what it reads (evicted for a cold run)."""

    command: list
    writes: Path | None = None
    reads: tuple = ()


def files_in(*paths):
    return [
        file for path in paths for file in ([path] if path.is_file() else sorted(path.rglob("*"))) if file.is_file()
    ]


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def prepare(job, cold):
    if job.writes:
        remove(job.writes)
    os.sync()
    for file in files_in(*job.reads):
        with open(file, "rb", buffering=0) as opened:
            if cold:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while opened.read(1 << 20):
                    pass


def run(job, cold=False):
    prepare(job, cold)
    command = [str(word) for word in job.command]
    with tempfile.TemporaryFile("w+") as output, tempfile.NamedTemporaryFile("r") as peak:
        start = time.perf_counter()
        # GNU time starts it, because a child of this process would inherit our peak of resident memory.
        process = subprocess.Popen(["time", "-f", "%M", "-o", peak.name, *command], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
        if status != 0:
            sys.exit(f"{' '.join(command)} failed:\n{text[-3000:]}")
        return Sample(seconds, usage.ru_utime + usage.ru_stime, int(peak.read()) * 1024 / 1e6, text)


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best(jobs, repeats, cold=False):
    """The fastest run of each job. They take turns, so that a busy moment of the machine hits them alike."""
    rounds = [[run(job, cold) for job in jobs] for _ in range(repeats)]
    return [min(samples, key=lambda sample: sample.seconds) for samples in zip(*rounds, strict=True)]


class Table:
    """Printed as Markdown, row by row. `misses` collects the rows that miss their target."""

    misses = []

    def __init__(self, title, *columns):
        print(f"\n### {title}\n\n| {' | '.join(columns)} | Target |\n|{'---|' * (len(columns) + 1)}", flush=True)

    def row(self, *cells, target="", met=True):
        if not met:
            Table.misses.append(cells[0])
        verdict = f"{target}: {'met' if met else '**missed**'}" if target else ""
        print(f"| {' | '.join(cells)} | {verdict} |", flush=True)
