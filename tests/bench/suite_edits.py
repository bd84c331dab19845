"""Averaging and editing checkpoints of 305M parameters. mergekit is timed too if `mergekit-yaml` is on the PATH."""

import json
import os
import shutil

import measure
from measure import Job
from suite_checkpoints import PEERS, checkpoint, new_table, report

SYNCED_COPY = 'cp -r --reflink=never --sparse=never "$0" "$1" && sync -f "$1"'


def listed(*edits):
    return ["--edits", json.dumps({"version": 1, "edits": [*edits, {"edit": "order", "tensors": "*"}]})]


def edits_of_a_run(other):
    return {
        "`--set lr`": ["--set", "lr=1e-5"],
        "`--rename` and `--drop`": ["--rename", "^blocks=layers", "--drop", "gain"],
        "`--take` of 11 layers": ["--take", "blocks.1*", "--from", other],
        "`--reset-optimizer` of 11 layers": ["--reset-optimizer", "blocks.1*"],
        "`--resize-vocabulary`": ["--resize-vocabulary", 32064],
        "Split every matrix by columns": listed(
            {"edit": "split", "tensors": "*.1.weight", "into": ["*.1a.weight", "*.1b.weight"], "axis": 1},
            {"edit": "split", "tensors": "*.3.weight", "into": ["*.3a.weight", "*.3b.weight"], "axis": 1,
             "sizes": [1280, 1281]}),
        "Stack the layers": listed({"edit": "stack", "tensors": "blocks.#.*", "into": "stacked.*"}),
        "Transpose every matrix": listed({"edit": "transpose", "tensors": ["*.[13].weight", "embed.weight"]}),
        "Repair every tensor": listed({"edit": "repair_weights", "tensors": "blocks.*"},
                                      {"edit": "repair_moments", "tensors": "*"}),
    }


def models(options):
    folder = options.work / "llamas"
    if not (folder / "adapter").exists():
        measure.run(Job([*PEERS, "make_models", folder], folder))
    return folder


def copies_of(source, count, copy):
    folders = [source.with_name(f"{copy.__name__}-{index}") for index in range(1, count)]
    for folder in folders:
        if not folder.exists():
            shutil.copytree(source, folder, copy_function=copy)
    return folders


def mergekit(options, sources):
    config, output = options.work / "mergekit.json", options.work / "peer"
    config.write_text(json.dumps({"merge_method": "linear", "dtype": "float32",
                                  "models": [{"model": str(each), "parameters": {"weight": 1}} for each in sources]}))
    return measure.run(Job(["mergekit-yaml", config, output, "--no-copy-tokenizer"], output, sources))


def averages(options):
    table = new_table("Averaging, with a warm cache", "One plain read")
    source, output, theirs = checkpoint(options, "zero2"), options.work / "merged.safetensors", options.work / "peer"
    steps, llamas = (*copies_of(source, 4, shutil.copy), source), tuple(models(options) / str(n) for n in range(4))
    # No machine that runs this has the memory for 40 copies, so they are links to one.
    links = (*copies_of(source, 40, os.link), source)
    for title, sources, peer in (("4 ZeRO-2 checkpoints", steps, "average_shards"),
                                 ("4 models in fp32", llamas, "average_models"),
                                 ("40 ZeRO-2 checkpoints", links, None)):
        reads = sources if peer else (source,)
        read = Job(["sh", "-c", 'cat "$@" >/dev/null', "read", *measure.files_in(*sources)], reads=reads)
        command = [options.shardscope, "average", *sources, "--out", output]
        jobs = [Job(command, output, reads), Job([*command, "--no-sync"], output, reads), read]
        synced, unsynced, limit = measure.best(jobs, options.repeats if peer else 1)
        sample = None
        if peer and not options.no_peers:
            sample = measure.run(Job([*PEERS, peer, theirs, *sources], theirs, sources))
        for label, ours in (("", synced), (", `--no-sync`", unsynced)):
            report(table, title + label, ours, limit, sample, 1.5)
        if sources == llamas:
            (copy,) = measure.best([Job(["sh", "-c", SYNCED_COPY, output, theirs], theirs, (output,))], options.repeats)
            report(table, "`cp` and `sync` of that average", copy, limit, None, None)
        if sources == llamas and not options.no_peers and shutil.which("mergekit-yaml"):
            report(table, title + ", against mergekit", synced, limit, mergekit(options, sources), None)
    for path in (*steps[:-1], *links[:-1], output, theirs):
        measure.remove(path)


def edits(options):
    table = new_table("Editing, at default settings with a warm cache", "`cp` and `sync` of the output")
    source, output, copy = checkpoint(options, "zero2"), options.work / "edited", options.work / "copy"
    (other,), llamas = copies_of(source, 2, os.link), models(options)
    rows = [(title, ["edit", source, output, *words], (source,)) for title, words in edits_of_a_run(other).items()]
    fold = ["edit", llamas / "adapter", output, "--base", llamas / "3", "--fold-lora"]
    rows.append(("`--fold-lora` at rank 16", fold, (llamas / "3",)))
    for title, words, reads in rows:
        jobs = [Job([options.shardscope, *words], output, reads),
                Job(["sh", "-c", SYNCED_COPY, output, copy], copy, (output,))]
        report(table, title, *measure.best(jobs, options.repeats), None, 1.5)
        measure.run(Job([options.shardscope, "verify", output, "--deep"]))
    for path in (other, output, copy):
        measure.remove(path)


def run(options):
    os.environ.update(DS_ACCELERATOR="cpu", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    averages(options)
    edits(options)
