"""Validation loss of the 1-bit optimizers beside their baselines: 1,000 steps, a fifth of them warm-up, three seeds."""

from statistics import mean

from measure import Table
from train_runs import gpt2, train

STEPS, WARM_UP, SEEDS = 1000, 200, (0, 1, 2)
ADAM = {"lr": 2e-3, "betas": [0.9, 0.99]}
LAMB = {"lr": 2e-2, "betas": [0.9, 0.99], "max_coeff": 0.3, "min_coeff": 0.01}
ZERO_ONE = {"var_freeze_step": WARM_UP, "var_update_scaler": 64, "local_step_scaler": 300, "local_step_clipper": 4}
# A row has a title, an optimizer, its parameters, a stage, a baseline, and the most that it may end above that.
CASES = [
    ("Adam", "Adam", ADAM, 0, "Adam", None),
    ("1-bit Adam", "OneBitAdam", ADAM | {"freeze_step": WARM_UP}, 0, "Adam", 0.02),
    ("1-bit Adam, ZeRO-1", "OneBitAdam", ADAM | {"freeze_step": WARM_UP}, 1, "Adam", 0.02),
    ("0/1 Adam", "ZeroOneAdam", ADAM | ZERO_ONE, 0, "Adam", None),
    ("LAMB", "Lamb", LAMB, 0, "LAMB", None),
    ("1-bit LAMB", "OneBitLamb", LAMB | {"freeze_step": WARM_UP}, 0, "LAMB", None),
]


def config_of(optimizer, params, stage, seed):
    return {
        "model": gpt2(2, 96, 4, 64),
        "steps": STEPS,
        "seed": seed,
        "train_batch_size": 16,
        "gradient_clipping": 1.0,
        "optimizer": {"type": optimizer, "params": params},
        "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 100, "warmup_type": "linear"}},
        "zero_optimization": {"stage": stage},
    }


def run(options):
    table = Table("Convergence", "Optimizer", "Validation loss", "By seed", "Against the baseline", "MB sent")
    results = {}
    for title, optimizer, params, stage, baseline, limit in CASES:
        runs = [
            train(options, config_of(optimizer, params, stage, seed), validation_interval=0, validation_sequences=512)
            for seed in SEEDS
        ]
        losses = [events.of("validation")[-1]["loss"] for events in runs]
        results[title] = mean(losses)
        excess = results[title] / results[baseline] - 1
        table.row(
            title,
            f"{results[title]:.4f}",
            ", ".join(f"{loss:.3f}" for loss in losses),
            "" if title == baseline else f"{excess:+.1%}",
            f"{runs[0].of('step')[-1]['bytes_sent'] / 1e6:.0f}",
            target=f"within {limit:.0%}" if limit else "",
            met=limit is None or excess <= limit,
        )
