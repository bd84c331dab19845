#!/usr/bin/env python3
"""Real DeepSpeed training a transformers model on CPU ranks, as the judge of our runs.

  gpt2_oracle.py CONFIG --dp 2 --steps 3 --out DIR [--load CHECKPOINT]

CONFIG is one of our run configs, whose `model` is a folder and whose data is one batch of token ids.
It writes DIR/loaded.safetensors (the state after loading), DIR/trained.safetensors, DIR/losses.json and
DIR/checkpoint, with the names of `shardscope merge --optimizer`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import transformers
from ds_oracle import deepspeed, dist, launch, save_file, states_of, token_loss, torch


def write_state(engine, stage, path):
    state = {
        prefix + name: value.float().clone()
        for name, parameter in engine.module.named_parameters()
        for prefix, value in states_of(engine, {"stage": stage}, parameter).items()
    }
    if dist.get_rank() == 0:
        save_file(state, path)


def train(options):
    config = json.loads(options.config.read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(config.pop("model"))
    data = config.pop("data")
    length = data["sequence_length"]
    windows = torch.from_numpy(np.load(data["train"])).unfold(0, length + 1, length)
    del config["steps"]
    config["optimizer"] = {"type": "AdamW", "params": config["optimizer"]["params"] | {"torch_adam": True}}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    stage = config["zero_optimization"]["stage"]
    if options.load:
        engine.load_checkpoint(str(options.load))
        if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # DeepSpeed leaves stale views behind
            engine.optimizer._link_all_hp_params()
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        write_state(engine, stage, options.out / "loaded.safetensors")
    losses = []
    while engine.global_steps < options.steps:
        mine = windows.chunk(dist.get_world_size())[dist.get_rank()]
        loss = token_loss(engine(mine[:, :-1]).logits, mine[:, 1:])
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    write_state(engine, stage, options.out / "trained.safetensors")
    engine.save_checkpoint(str(options.out / "checkpoint"))
    if dist.get_rank() == 0:
        (options.out / "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--load", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    launch(arguments.dp, train, arguments)
