"""Converting and checking checkpoints of 305M parameters that DeepSpeed wrote."""

import json
import os
import re
import shutil
import subprocess
import sys
from statistics import mean

import measure
from measure import ROOT, Job, Table

DENSE = "--dp 4 --width 1280 --layers 40 --vocab 32000"
CASES = {
    "zero2": f"--stage 2 {DENSE}",
    "zero3": f"--stage 3 {DENSE}",
    "3d": "--model pipe --stage 1 --bf16-optimizer 1 --dp 1 --tp 2 --pp 2 --width 1024 --layers 12 --vocab 32000",
}
MOST_RESIDENT_MB = 256
PEERS = [sys.executable, ROOT / "tests/bench/peers.py"]


def checkpoint(options, name):
    folder = options.work / name
    if not (folder / "case.json").exists():
        oracle = [sys.executable, ROOT / "tests/interop/ds_oracle.py", "save", folder, "--expected", "0"]
        measure.run(Job(oracle + CASES[name].split()))
    return folder / "checkpoint"


def report(table, work, ours, limit, peer, most, peer_target=False):
    ratio = ours.seconds / limit.seconds
    target, met = (f"{most}x the limit", ratio <= most and ours.resident_mb <= MOST_RESIDENT_MB) if most else ("", True)
    if most and peer_target and peer and peer.seconds >= 12.5 * limit.seconds:
        target, met = target + ", 10x the peer", met and peer.seconds >= 10 * ours.seconds
    table.row(
        work,
        f"{ours.seconds:.2f} s",
        f"{ours.cpu:.2f} s",
        f"{ours.resident_mb:.0f} MB",
        f"{limit.seconds:.2f} s",
        f"{ratio:.2f}x",
        f"{peer.seconds / ours.seconds:.1f}x" if peer else "",
        target=target,
        met=met,
    )


def new_table(title, limit):
    return Table(title, "Work", "Time", "CPU", "Resident", limit, "Time / limit", "Faster than the peer")


def time_conversion(options, source, command, output, synced=False, cold=False, compared=()):
    """Our sample, and that of copying what we wrote. `compared` are the arguments of the `diff` that checks it."""
    copy = options.work / "copy"
    ours = Job(
        [options.shardscope, command[0], source, output, *command[1:], *([] if synced else ["--no-sync"])],
        output,
        (source,),
    )
    script = 'cp -r --reflink=never --sparse=never "$0" "$1"' + (' && sync -f "$1"' if synced else "")
    samples = measure.best([ours, Job(["sh", "-c", script, output, copy], copy, (output,))], options.repeats, cold)
    measure.remove(copy)
    scope = ["--weights-only"] if command[0] == "merge" else []
    measure.run(Job([options.shardscope, "diff", *(compared or [source, output]), *scope]))
    return samples


def peer_merge(options, source, ours):
    theirs = options.work / "peer"
    sample = measure.run(Job([sys.executable, "-m", "deepspeed.utils.zero_to_fp32", source, theirs], theirs, (source,)))
    measure.run(Job([*PEERS, "same_weights", ours, theirs]))
    measure.remove(theirs)
    return sample


def peer_universal(options, source, ours):
    theirs = options.work / "peer"
    convert = [
        sys.executable,
        "-m",
        "deepspeed.checkpoint.ds_to_universal",
        "--input_folder",
        source / "global_step3",
        "--output_folder",
        theirs / "universal",
        "--num_extract_workers",
        "2",
        "--num_merge_workers",
        "2",
        "--inject_missing_state",
    ]
    sample = measure.run(Job(convert, theirs, (source,)))
    diff = subprocess.run([options.shardscope, "diff", ours, theirs / "universal", "--json"], capture_output=True)
    reply = json.loads(diff.stdout)
    assert reply["tensors_compared"] > 400 and not reply["differences"], reply["differences"][:3]
    measure.remove(theirs)
    return sample


def conversions(options):
    table = new_table("Converting, with --no-sync and a warm cache", "`cp` of the output")
    merged, reshaped = options.work / "merged.safetensors", options.work / "reshaped"
    peers = {}
    for name, other_stage in (("zero2", "3"), ("zero3", "2")):
        source = checkpoint(options, name)
        samples = time_conversion(options, source, ["merge"], merged)
        peer = None if options.no_peers else peer_merge(options, source, merged)
        report(table, f"{name}: `merge`", *samples, peer, 1.25, True)
        peers[name, "merge"], peer = peer, None
        for flags in (["--format", "universal", "--allow-loss"], ["--dp", "6"], ["--zero-stage", other_stage]):
            samples = time_conversion(options, source, ["reshape", *flags], reshaped)
            peer = peer or (None if options.no_peers else peer_universal(options, source, reshaped))
            report(table, f"{name}: `reshape {' '.join(flags[:2])}`", *samples, peer, 1.25, True)
        peers[name, "reshape"] = peer
    source, joined = checkpoint(options, "3d"), options.work / "joined"
    peer = None
    for title, before, flags, after in (
        ("TP 2 x PP 2 to 4 x 1", source, ["--tp", "4", "--pp", "1"], reshaped),
        ("TP 2 x PP 2 to 1 x 4", source, ["--tp", "1", "--pp", "4"], joined),
        ("TP 1 x PP 4 to 4 x 2", joined, ["--tp", "4", "--pp", "2"], reshaped),
    ):
        samples = time_conversion(options, before, ["reshape", *flags], after)
        peer = peer or (None if options.no_peers else peer_universal(options, source, after))
        report(table, f"`reshape`, {title}", *samples, peer, 1.5)
    measure.remove(joined)

    table = new_table("Converting, synced or from a cold cache", "`cp`, the same way")
    source = checkpoint(options, "zero2")
    for command, output in ((["merge"], merged), (["reshape", "--dp", "6"], reshaped)):
        for synced, label in ((True, "synced"), (False, "cold, `--no-sync`")):
            samples = time_conversion(options, source, command, output, synced, cold=not synced)
            peer = peers["zero2", command[0]] if synced else None
            report(table, f"zero2: `{' '.join(command)}`, {label}", *samples, peer, None)
        measure.remove(output)


def system_calls(options):
    table = Table("System calls", "Work", "Files", "Opens", "Reads", "Mean read", "Writes", "Mean write")
    log, output, joined = (options.work / name for name in ("calls", "reshaped", "joined"))
    measure.run(Job([options.shardscope, "reshape", checkpoint(options, "3d"), joined, "--tp", 1, "--no-sync"], joined))
    for title, source, words in (
        ("zero3: `inspect`", checkpoint(options, "zero3"), ["inspect"]),
        ("zero3: `verify --deep`", checkpoint(options, "zero3"), ["verify", "--deep"]),
        ("zero3: `merge`", checkpoint(options, "zero3"), ["merge", output]),
        ("zero3: `reshape --dp 6`", checkpoint(options, "zero3"), ["reshape", output, "--dp", 6]),
        ("`reshape`, TP 1 to 4", joined, ["reshape", output, "--tp", 4]),
    ):
        # Each thread gets its own log, so that no call is cut in two.
        trace = ["strace", "-ff", "-s0", "-o", log, "-e", "trace=openat,pread64,pwrite64"]
        measure.run(Job([*trace, options.shardscope, words[0], source, *words[1:]], output))
        calls = []
        for file in options.work.glob("calls.*"):
            calls += re.findall(r"^(\w+)\((.*)\) += (\d+)$", file.read_text(), re.MULTILINE)
            file.unlink()
        opens = sum(name == "openat" and str(options.work) in arguments for name, arguments, _ in calls)
        cells = [f"{len(measure.files_in(source, output))}", f"{opens}"]
        for wanted in ("pread64", "pwrite64"):
            sizes = [int(result) for name, _, result in calls if name == wanted]
            cells += [f"{len(sizes):,}", f"{mean(sizes) / 1024:.0f} KiB" if sizes else ""]
        table.row(title, *cells)
    for path in (output, joined):
        measure.remove(path)


def checks(options):
    table = new_table("Reading every byte", "One plain read")
    source, twin = checkpoint(options, "zero2"), options.work / "twin"
    shutil.copytree(source, twin, dirs_exist_ok=True)
    for command, inputs in ((["verify", "--deep"], (source,)), (["diff"], (source, twin)), (["doctor"], (source,))):
        ours = Job([options.shardscope, *command, *inputs], reads=inputs)
        read = Job(["sh", "-c", 'cat "$@" >/dev/null', "read", *measure.files_in(*inputs)], reads=inputs)
        peer = None if options.no_peers else measure.run(Job([*PEERS, command[0], *inputs], reads=inputs))
        report(table, f"`{' '.join(command)}`", *measure.best([ours, read], options.repeats), peer, 2)
        report(table, f"`{' '.join(command)}`, cold", *measure.best([ours, read], 1, cold=True), None, None)
    measure.remove(twin)


def headers(options):
    table = Table("Reading headers", "Work", "Time", "Resident")
    source, wide = checkpoint(options, "zero3"), options.work / "wide"
    measure.run(Job([options.shardscope, "reshape", source, wide, "--dp", "1024", "--no-sync"], wide))
    for path, ranks, most in ((source, "4", 0.05), (wide, "1,024", 2)):
        for command in ("inspect", "verify", "latest"):
            (ours,) = measure.best([Job([options.shardscope, command, path])], options.repeats)
            table.row(
                f"`{command}`, ZeRO-3 on {ranks} ranks",
                f"{ours.seconds * 1000:.0f} ms",
                f"{ours.resident_mb:.0f} MB",
                target=f"{most * 1000:.0f} ms",
                met=ours.seconds <= most,
            )
    measure.remove(wide)


def run(options):
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    conversions(options)
    checks(options)
    headers(options)
    system_calls(options)
