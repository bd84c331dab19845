"""Real DeepSpeed shows what it makes of the keys that a config leaves out."""

import json
from pathlib import Path

from ds_oracle import deepspeed, launch, torch


def observe(config: dict) -> dict:
    """Trains four steps whose gradients are not finite. `scales` has the loss scale before each."""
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


def observe_all(configs: list[dict], out: Path) -> list[dict]:
    launch(1, lambda: out.write_text(json.dumps([observe(config) for config in configs])))
    return json.loads(out.read_text())
