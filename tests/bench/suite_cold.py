"""Default settings: synced, from a cold cache, and in less memory than the checkpoint has. Needs root."""

import contextlib
import os
import statistics
import sys
from pathlib import Path

import measure
from measure import Job, Table
from suite_checkpoints import checkpoint

MEMORY = 1 << 30
# DeepSpeed's scripts hold the model in memory, and are killed in less.
PEER_MEMORY = 3500 << 20


@contextlib.contextmanager
def memory_limit(limit):
    """Gives the words that start a command in a new control group below ours, whose page cache counts too."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    old = "memory" in groups
    group = Path("/sys/fs/cgroup" + ("/memory" + groups["memory"] if old else groups[""])) / f"bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(limit))
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def peer_of(command, source, output):
    if command == "merge":
        return [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", source, output]
    return [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--input_folder", source / "global_step3",
            "--output_folder", output / "universal", "--num_extract_workers", 2, "--num_merge_workers", 2,
            "--inject_missing_state"]


def run(options):
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    table = Table("Synced, from a cold cache, in 1 GiB", "Work", "Median time", "`cp` and `sync`", "Ratio of each turn",
                  "Faster than the script")
    source, copy = checkpoint(options, "zero2"), options.work / "copy"
    for name, command, *flags in (("merged.safetensors", "merge"), ("reshaped", "reshape", "--dp", "6")):
        output = options.work / name
        with memory_limit(MEMORY) as limited:
            ours = Job([*limited, options.shardscope, command, source, output, *flags], output, (source,))
            cp = Job(
                [*limited, "sh", "-c", 'cp -r --reflink=never --sparse=never "$0" "$1" && sync -f "$1"', output, copy],
                copy,
                (output,),
            )
            turns = [[measure.run(job, cold=True).seconds for job in (ours, cp)] for _ in range(options.repeats)]
        measure.run(
            Job([options.shardscope, "diff", source, output, *(["--weights-only"] if command == "merge" else [])])
        )
        seconds, limit = map(statistics.median, zip(*turns, strict=True))
        speed_up = None
        if not options.no_peers:
            with memory_limit(PEER_MEMORY) as limited:
                peer = Job(
                    [*limited, "sh", "-c", '"$@" && sync -f "$0"', options.work, *peer_of(command, source, copy)],
                    copy,
                    (source,),
                )
                speed_up = measure.run(peer, cold=True).seconds / seconds
        table.row(f"`{' '.join([command, *flags])}`", f"{seconds:.2f} s", f"{limit:.2f} s",
                  ", ".join(f"{mine / theirs:.2f}x" for mine, theirs in turns), f"{speed_up:.1f}x" if speed_up else "",
                  target="1.1x, 20x the script", met=seconds <= 1.1 * limit and (speed_up or 20) >= 20)
        measure.remove(output)
        measure.remove(copy)
