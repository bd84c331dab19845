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
from train_runs import STEP_MODEL, native_precision, step_seconds, train_file

RANKS, SEQUENCES, LENGTH, STEPS, WARM_UP, SAVE_INTERVAL = 2, 4, 128, 40, 5, 8


def write_config(options, stage, **keys):
    """Every step sees the same batch and both trainers start from the same weights, so their losses must agree."""
    model, ids, path = (options.work / name for name in ("gpt", "batch.npy", "step.json"))
    if not ids.exists():
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        dropouts = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(**STEP_MODEL, **dropouts, activation_function="gelu_pytorch_tanh")
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
        np.save(ids, torch.randint(config.vocab_size, (RANKS * SEQUENCES * LENGTH + 1,)).numpy())
    config = {
        "model": str(model),
        "data": {"train": str(ids), "validation": str(ids), "sequence_length": LENGTH},
        "steps": STEPS,
        "train_batch_size": RANKS * SEQUENCES,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {"stage": stage},
    }
    path.write_text(json.dumps(config | native_precision() | keys))
    return path


def bare_seconds(options, run):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", RANKS]
    local = ["--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,vader"]
    output = measure.run(Job([*mpirun, *local, options.build / "tests/bin/bench_bare", run, STEPS])).output
    return median(
        seconds for line in output.splitlines() if line.startswith("[") for seconds in json.loads(line)[WARM_UP:]
    )


def run_peer(options, config, events):
    out = options.work / "peer"
    measure.run(Job([sys.executable, ROOT / "tests/bench/training_peer.py", config, RANKS, out], out))
    result = json.loads((out / "result.json").read_text())
    measure.remove(out)
    # Two bf16 runs round differently, and drift apart by some thousandths while the loss falls by five.
    np.testing.assert_allclose([step["loss"] for step in events.of("step")], result["losses"], atol=0.03)
    return median(result["seconds"][WARM_UP:]), min(result["saves"])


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
    table = Table(title, "Stage", "Step", "Bare passes", "Step / bare", "DeepSpeed", "DeepSpeed / bare")
    peer_saves = {}
    for stage, most in ((2, 1.10), (3, 1.25)):
        config = write_config(options, stage)
        rounds = []
        for _ in range(options.repeats):
            events = train_file(options, config, RANKS)
            rounds.append((median(step_seconds(events)[WARM_UP:]), bare_seconds(options, events.folder)))
        ours, bare = map(min, zip(*rounds, strict=True))
        peer, peer_saves[stage] = (None, None) if options.no_peers else run_peer(options, config, events)
        table.row(
            f"ZeRO-{stage}",
            *milliseconds(ours, bare),
            f"{ours / bare:.2f}x",
            *milliseconds(peer),
            f"{peer / bare:.2f}x" if peer else "",
            target=f"{most:.2f}x, ahead of the peer",
            met=ours <= most * bare and (not peer or ours < peer),
        )
    columns = ("Stage", "Pause", "Memory copy", "Pause / copy", "`save_checkpoint`", "Lost with the writing")
    table = Table("Saving that run", *columns)
    for stage, peer in peer_saves.items():
        cells, met = save_row(options, stage, peer)
        table.row(*cells, target="2x", met=met)
