"""Tensor bytes per rank, as libtorch's allocator counts them, against ZeRO's formula."""

from measure import Table
from train_runs import gpt2, train

RANKS, BUCKET, LAYERS, WIDTH, LENGTH = 2, 200_000, 12, 192, 8
BLOCK = 12 * WIDTH * WIDTH
# A row has a title, a config, and the bytes of a weight, a gradient and the optimizer's state. fp32 needs no masters.
PRECISIONS = [
    ("bf16", {"bf16": {"enabled": True}}, 2, 2, 12),
    ("fp16, fp32 gradients", {"fp16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}, 2, 4, 12),
    ("fp32", {}, 4, 4, 8),
]


def config_of(stage, **keys):
    zero = {"stage": stage, "reduce_bucket_size": BUCKET, "stage3_param_persistence_threshold": 0}
    return {
        "model": gpt2(LAYERS, WIDTH, 4, LENGTH),
        "steps": 3,
        "train_batch_size": 2,
        "zero_optimization": zero,
    } | keys


def peak(events, *phases):
    """Of the fullest rank. A save's copy in host memory is not training's."""
    return max(
        phase["bytes"]
        for rank in range(RANKS)
        for event in events.of("memory", rank)
        for phase in event["phases"]
        if phase["phase"] in (phases or ("forward", "backward", "step"))
    )


def megabytes(*sizes):
    return [f"{size / 1e6:.1f}" for size in sizes]


def stages(options):
    table = Table("ZeRO stages", "Run", "Formula, MB", "Buckets, MB", "Measured peak, MB", "Against their sum")
    for title, keys, weight, gradient, state in PRECISIONS:
        for stage in range(4):
            events = train(options, config_of(stage, **keys), RANKS)
            count = sum(events.of("start")[0]["elements"])
            widths = [(state, 1), (gradient, 2), (weight, 3)]
            formula = sum(count * width / (RANKS if stage >= first else 1) for width, first in widths)
            buckets = (2 * BUCKET * gradient if stage >= 2 else 0) + (2 * BLOCK * weight if stage == 3 else 0)
            excess = peak(events) / (formula + buckets) - 1
            cells = megabytes(formula, buckets, peak(events))
            table.row(f"{title}, stage {stage}", *cells, f"{excess:+.1%}", target="within 10%", met=abs(excess) <= 0.1)


def compressed(options):
    table = Table("1-bit Adam in bf16", "Run", "Peak bytes a parameter", "Bytes sent a parameter and step")
    for optimizer in ("Adam", "OneBitAdam"):
        for stage in (0, 1):
            keys = {"optimizer": {"type": optimizer, "params": {"freeze_step": 2}}, "bf16": {"enabled": True}}
            events = train(options, config_of(stage, **keys), RANKS)
            count = sum(events.of("start")[0]["elements"])
            before, after = (step["bytes_sent"] for step in events.of("step")[-2:])
            table.row(f"{optimizer}, stage {stage}", f"{peak(events) / count:.1f}", f"{(after - before) / count:.3f}")


def experts(options):
    group = 1_000_000
    moe = {"num_experts": 16, "ep_size": RANKS, "max_group_size": group}
    keys = {"model": gpt2(4, WIDTH, 4, LENGTH), "bf16": {"enabled": True}}
    by_group, at_once = (train(options, config_of(2, moe=moe | {"step_by_group": on}, **keys)) for on in (True, False))
    table = Table("Mixture of 16 experts, bf16, ZeRO-2, EP 2", "Measure", "By group", "All at once")
    held = by_group.of("memory")[0]
    extra = [
        peak(events, "step") - held["weights"] - held["gradients"] - held["optimizer"] for events in (by_group, at_once)
    ]
    table.row("Extra in the step, MB", *megabytes(*extra), target="at most a group's 4 MB", met=extra[0] <= 4 * group)
    saving = 1 - peak(by_group) / peak(at_once)
    peaks = megabytes(peak(by_group), peak(at_once))
    table.row("Peak, MB", f"{peaks[0]} ({-saving:.1%})", peaks[1], target="15% less", met=saving >= 0.15)
    losses = [[step["loss"] for step in events.of("step")] for events in (by_group, at_once)]
    table.row("Last loss", *(f"{each[-1]:.6f}" for each in losses), target="all equal", met=losses[0] == losses[1])


def run(options):
    stages(options)
    compressed(options)
    experts(options)
