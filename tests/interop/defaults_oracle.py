#!/usr/bin/env python3
"""What real DeepSpeed makes of the keys that a config leaves out.

  defaults_oracle.py CONFIGS OUT

CONFIGS is a JSON list of DeepSpeed configs. Each trains four steps whose gradients are not finite. OUT gets a list with
each one's weight decay, its loss scale before every step, and the number of steps that it skipped.
"""

import json
import sys
from pathlib import Path

from ds_oracle import deepspeed, launch, torch


def observe(config: dict) -> dict:
    model = torch.nn.Linear(4, 4)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    scales = []
    for _ in range(4):
        unpartitioned = getattr(engine.optimizer, "loss_scale_config", None)
        scales.append(unpartitioned.cur_scale if unpartitioned else engine.optimizer.loss_scale)
        engine.backward(engine(torch.full((1, 4), torch.inf, dtype=model.weight.dtype)).sum())
        engine.step()
    decay = engine.basic_optimizer.param_groups[0]["weight_decay"]
    return {"weight_decay": decay, "scales": scales, "skipped": engine.skipped_steps}


def observe_all(configs: Path, out: Path) -> None:
    out.write_text(json.dumps([observe(config) for config in json.loads(configs.read_text())]))


if __name__ == "__main__":
    launch(1, observe_all, *map(Path, sys.argv[1:]))
