"""training_peer.py CONFIG RANKS OUT: DeepSpeed on one of our configs, whose data is exactly one batch.

Lists in OUT/0.ends when each step ended, and in OUT/result.json the losses and the seconds of each save_checkpoint.
"""

import json
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "interop"))

import numpy as np
import transformers
from ds_oracle import deepspeed, dist, launch, token_loss, torch

SAVES = 3


def train(config, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(config.pop("model")).train()
    data, steps = config.pop("data"), config.pop("steps")
    windows = torch.from_numpy(np.load(data["train"])).unfold(0, data["sequence_length"] + 1, data["sequence_length"])
    mine = windows.chunk(dist.get_world_size())[dist.get_rank()]
    config["optimizer"]["params"] |= {"torch_adam": True, "fused": True}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    losses, saves = [], []
    for _ in range(steps):
        loss = token_loss(engine(mine[:, :-1], use_cache=False).logits, mine[:, 1:])
        engine.backward(loss)
        engine.step()
        if dist.get_rank() == 0:
            with open(out / "0.ends", "a") as ends:
                print(time.time(), file=ends)
        losses.append(loss.item() / dist.get_world_size())
    for save in range(SAVES):
        start = time.perf_counter()
        engine.save_checkpoint(str(out / "checkpoints"), tag=f"save{save}")
        saves.append(time.perf_counter() - start)
    losses = torch.tensor(losses)
    dist.all_reduce(losses)
    if dist.get_rank() == 0:
        (out / "result.json").write_text(json.dumps({"losses": losses.tolist(), "saves": saves}))


if __name__ == "__main__":
    launch(int(sys.argv[2]), train, json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[3]))
