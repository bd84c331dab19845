"""Real DeepSpeed trains a transformers model on CPU ranks, as the judge of our runs."""

import json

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


def train(config_file, checkpoint, out, steps):
    config = json.loads(config_file.read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(config.pop("model"))
    data = config.pop("data")
    length = data["sequence_length"]
    windows = torch.from_numpy(np.load(data["train"])).unfold(0, length + 1, length)
    del config["steps"]
    config["optimizer"] = {"type": "AdamW", "params": config["optimizer"]["params"] | {"torch_adam": True}}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    stage = config["zero_optimization"]["stage"]
    engine.load_checkpoint(str(checkpoint))
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # DeepSpeed leaves stale views behind.
        engine.optimizer._link_all_hp_params()
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    write_state(engine, stage, out / "loaded.safetensors")
    losses = []
    while engine.global_steps < steps:
        mine = windows.chunk(dist.get_world_size())[dist.get_rank()]
        loss = token_loss(engine(mine[:, :-1]).logits, mine[:, 1:])
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    engine.save_checkpoint(str(out / "checkpoint"))
    if dist.get_rank() == 0:
        (out / "losses.json").write_text(json.dumps(losses))


def take_over(config_file, checkpoint, out, steps):
    """Trains from the checkpoint up to that step on two ranks, and returns the losses.

    The config is one of ours, whose `model` is a folder and whose data is one batch of token ids. `out` gets
    loaded.safetensors (the state after loading, named as by `shardscope merge --optimizer`) and DeepSpeed's checkpoint.
    """
    out.mkdir()
    launch(2, train, config_file, checkpoint, out, steps)
    return json.loads((out / "losses.json").read_text())
