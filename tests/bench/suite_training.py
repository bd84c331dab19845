"""A training step beside DeepSpeed and the bare passes, and the pause for a save beside a memory copy."""

import json
import sys
from statistics import median

import measure
import numpy as np
import torch
import transformers
from measure import ROOT, Job, Table
from memory_copy import copy_seconds
from train_runs import STEP_MODEL, Events, native_precision, step_seconds, train_command, train_file, whole_lines
from turns import Trainer, take_turns

RANKS, SEQUENCES, LENGTH, STEPS, SAVE_INTERVAL = 2, 4, 128, 40, 8
PEER = ROOT / "tests/bench/training_peer.py"
MPIRUN = f"""mpirun --allow-run-as-root --oversubscribe --bind-to none -np {RANKS}
    --mca plm isolated --mca oob_tcp_if_include lo --mca btl self,vader""".split()


def write_config(options, stage, **keys):
    """Every step sees the same batch and both trainers start from the same weights, so their losses must agree."""
    model, ids, path = (options.work / name for name in ("gpt", "batch.npy", "step.json"))
    if not ids.exists():
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        dropouts = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(**STEP_MODEL, **dropouts, activation_function="gelu_pytorch_tanh")
        # DeepSpeed makes its masters from the rounded weights, and we from the file's.
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().float().save_pretrained(model)
        np.save(ids, torch.randint(config.vocab_size, (RANKS * SEQUENCES * LENGTH + 1,)).numpy())
    config = {
        "model": str(model),
        "data": {"train": str(ids), "validation": str(ids), "sequence_length": LENGTH},
        "steps": STEPS,
        "train_batch_size": RANKS * SEQUENCES,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": {"stage": stage},
    }
    path.write_text(json.dumps(config | native_precision() | keys))
    return path


def ends_in(folder):
    measure.remove(folder)
    folder.mkdir()
    return lambda: [list(map(float, whole_lines(file))) for file in folder.glob("*.ends")]


def time_steps(options, stage):
    """The median seconds of our step, the bare passes free and in lockstep, DeepSpeed's step, and its save."""
    steps = STEPS * options.repeats
    config = write_config(options, stage, steps=steps)
    run, peer = options.work / "run", options.work / "peer"
    measure.remove(run)
    trainers = [
        Trainer(train_command(options, config, RANKS), lambda: [[step["time"] for step in Events(run).of("step")]]),
    ]
    for mode in ("free", "lockstep"):
        out = options.work / mode
        trainers.append(Trainer([*MPIRUN, options.build / "tests/bin/bench_bare", run, out, mode], ends_in(out)))
    if options.no_peers:
        return *map(median, take_turns(trainers, steps)), None, None
    trainers.append(Trainer([sys.executable, PEER, config, RANKS, peer], ends_in(peer)))
    seconds = take_turns(trainers, steps)
    result = json.loads((peer / "result.json").read_text())
    measure.remove(peer)
    # Two bf16 runs round differently, and drift apart by some thousandths.
    np.testing.assert_allclose([step["loss"] for step in Events(run).of("step")], result["losses"], atol=0.03)
    return *map(median, seconds), median(result["saves"])


def milliseconds(*times):
    return [f"{seconds * 1000:.1f} ms" if seconds else "" for seconds in times]


def save_row(options, stage, peer):
    events = train_file(options, write_config(options, stage, save_interval=SAVE_INTERVAL), RANKS)
    measure.run(Job([options.shardscope, "verify", "--deep", events.folder / "checkpoints"]))
    # The last save has no later step to hide behind, and none to hold up.
    saves = events.of("checkpoint")[:-1]
    pause = median(save["pause_seconds"] for save in saves)
    first_rank = ("*zero_pp_rank_0_*.pt", "mp_rank_00_model_states.pt")
    tag = events.folder / "checkpoints" / saves[0]["tag"]
    limit = copy_seconds(sum(file.stat().st_size for pattern in first_rank for file in tag.glob(pattern)))
    seconds = step_seconds(events)
    after = range(SAVE_INTERVAL - 1, STEPS - 1, SAVE_INTERVAL)
    lost = median(sum(seconds[at : at + 4]) for at in after) - 4 * median(seconds)
    cells = [f"ZeRO-{stage}", *milliseconds(pause, limit), f"{pause / limit:.2f}x", *milliseconds(peer, lost)]
    return cells, pause <= 2 * limit


def run(options):
    precision = "bf16" if native_precision() else "fp32"
    title = f"A step of GPT 6 x 384 in {precision}, {SEQUENCES} x {LENGTH} tokens on each of {RANKS} ranks"
    columns = ("Stage", "Step", "Bare passes", "Step / bare", "Step / lockstep", "DeepSpeed", "DeepSpeed / bare")
    table = Table(title, *columns)
    peer_saves = {}
    for stage, most, most_in_lockstep in ((2, 1.10, 1.05), (3, 1.25, 1.15)):
        ours, bare, lockstep, peer, peer_saves[stage] = time_steps(options, stage)
        table.row(
            f"ZeRO-{stage}",
            *milliseconds(ours, bare),
            f"{ours / bare:.2f}x",
            f"{ours / lockstep:.2f}x",
            *milliseconds(peer),
            f"{peer / bare:.2f}x" if peer else "",
            target=f"{most:.2f}x and {most_in_lockstep:.2f}x, ahead of the peer",
            met=ours <= min(most * bare, most_in_lockstep * lockstep) and (not peer or ours < peer),
        )
    columns = ("Stage", "Pause", "Memory copy", "Pause / copy", "`save_checkpoint`", "Lost with the writing")
    table = Table("Saving that run", *columns)
    for stage, peer in peer_saves.items():
        cells, met = save_row(options, stage, peer)
        table.row(*cells, target="2x", met=met)
