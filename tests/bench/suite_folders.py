"""Converting the folders of other trainers, with models of about 100M parameters."""

import json
import sys

import measure
from measure import ROOT, Job
from suite_checkpoints import PEERS, new_table, report, time_conversion

MERGE = ["merge"]
# Each row has the input that folders.py makes, the command with its options, and the peer.
ROWS = [
    ("trainer-zero3", ["reshape", "--format", "fsdp-full"], None),
    ("trainer-zero3", ["reshape", "--format", "dcp", "--dp", "3"], None),
    ("trainer-fsdp-sharded", MERGE, "accelerate"),
    ("trainer-fsdp-sharded", ["reshape", "--dp", "3"], None),
    ("trainer-fsdp-full", ["reshape", "--format", "deepspeed", "--dp", "3"], None),
    ("trainer-plain", ["reshape", "--format", "deepspeed", "--dp", "3"], None),
    ("lightning-zero2", ["reshape", "--format", "lightning"], None),
    ("lightning-fsdp-sharded", ["reshape", "--dp", "3"], None),
    ("verl-fsdp2", MERGE, None),
    ("verl-fsdp2", ["reshape", "--dp", "3"], None),
    ("verl-fsdp", ["reshape", "--dp", "3"], None),
    ("torchtitan", ["merge", "--optimizer"], "dcp_to_torch_save"),
    ("torchtitan", ["reshape", "--dp", "3"], None),
    ("dcp-safetensors", MERGE, None),
    ("llama", MERGE, None),
    ("llama", ["reshape", "--tp", "4"], None),
    ("lora", ["merge", "--base", "{case}/base"], None),
    ("ulysses", ["reshape", "--dp", "3"], None),
    ("autotp", ["reshape", "--tp", "4"], None),
    ("autoep", MERGE, None),
    ("autoep", ["reshape", "--dp", "4", "--ep", "4"], None),
    ("fp8", MERGE, None),
    ("fp8", ["merge", "--dtype", "bf16"], None),
    ("nf4", ["merge", "--dtype", "bf16"], None),
]


def make(options, name):
    """Returns the case's folder, and the checkpoint in it."""
    case = options.work / "folders" / name
    if not (case / "case.json").exists():
        measure.run(Job([sys.executable, ROOT / "tests/bench/folders.py", name, case], case))
    return case, case / json.loads((case / "case.json").read_text())["checkpoint"]


def convert_all(options, table, synced):
    theirs = options.work / "peer"
    for name, command, peer in ROWS:
        case, source = make(options, name)
        words = [word.format(case=case) for word in command]
        # Meta's names become those of transformers only in a folder, where `diff` could not pair them.
        is_file = command[0] == "merge" and name in ("llama", "torchtitan")
        output = options.work / ("merged.safetensors" if is_file else "converted")
        if name.startswith("verl"):
            # verl takes the step from the folder's name.
            output = options.work / source.parent.name
        # A folder with an adapter opens as its base model.
        expected = case / "base" if "--base" in words else source
        compared = [expected, output, *(["--rtol", "0.004"] if "--dtype" in words else [])]
        samples = time_conversion(options, source, words, output, synced, compared=compared)
        sample = None
        if peer and not options.no_peers:
            sample = measure.run(Job([*PEERS, peer, source, theirs], theirs, (source,)))
        report(table, f"{name}: `{' '.join(command).replace('{case}/', '')}`", *samples, sample, 1.25)
        measure.remove(output)
    measure.remove(theirs)


def run(options):
    title = "Other trainers' folders with a warm cache, {}"
    convert_all(options, new_table(title.format("at default settings"), "`cp` and `sync` of the output"), True)
    convert_all(options, new_table(title.format("with --no-sync"), "`cp` of the output"), False)
