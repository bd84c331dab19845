"""script_trainers.py TRAINER STEPS OUT: one Llama in Python, trained in one of several ways on 2 CPU ranks.

Lists in OUT/0.ends when each step ended, and in OUT/result.json the losses and the memory that training added. With
RANK set, it is that rank alone, and otherwise it starts both.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "interop"))

import transformers
from ds_oracle import deepspeed, dist, launch, torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard

MODEL = dict(hidden_size=384, intermediate_size=1024, num_hidden_layers=6, num_attention_heads=6, vocab_size=4096)
ADAM = dict(lr=1e-4, weight_decay=0.01)
SEQUENCES, LENGTH = 2, 128


def with_engine(library, model, stage, optimizer):
    config = {
        "train_micro_batch_size_per_gpu": SEQUENCES,
        "optimizer": optimizer,
        "zero_optimization": {"stage": stage},
    }
    engine = library.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    return engine, lambda loss: (engine.backward(loss), engine.step())


def with_pytorch(model):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM, fused=True)

    def finish(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, finish


def prepare(trainer, model):
    """Returns what to call, and what ends a step."""
    name, _, stage = trainer.partition("-")
    if name == "bare":
        return model, lambda loss: (loss.backward(), model.zero_grad(), dist.barrier())
    if name == "deepspeed":
        return with_engine(
            deepspeed, model, int(stage), {"type": "AdamW", "params": ADAM | {"torch_adam": True, "fused": True}}
        )
    if name in ("ours", "onebit"):
        import shardscope.torch

        optimizer = (
            {"type": "AdamW", "params": ADAM}
            if name == "ours"
            else {"type": "OneBitAdam", "params": ADAM | {"freeze_step": 2}}
        )
        return with_engine(shardscope.torch, model, int(stage), optimizer)
    if name == "fsdp2":
        for each in (*model.model.layers, model):
            fully_shard(each)
        return with_pytorch(model)
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1000 if name == "powersgd" else None)
    if name == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return with_pytorch(model)


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def train(trainer, steps, out):
    config, kind = transformers.LlamaConfig(**MODEL, use_cache=False), transformers.LlamaForCausalLM
    before = peak_mb()
    torch.manual_seed(0)
    model, finish = prepare(trainer, kind(config).train())
    torch.manual_seed(dist.get_rank())
    tokens, losses = torch.randint(config.vocab_size, (SEQUENCES, LENGTH)), []
    for _ in range(steps):
        finish(loss := model(input_ids=tokens, labels=tokens).loss)
        losses.append(loss.item())
        if dist.get_rank() == 0:
            with open(out / "0.ends", "a") as ends:
                print(time.time(), file=ends)
    if dist.get_rank() == 0:
        (out / "result.json").write_text(json.dumps({"losses": losses, "mb": peak_mb() - before}))


if __name__ == "__main__":
    job = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    if "RANK" in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"
        dist.init_process_group("gloo")
        train(*job)
        dist.barrier()
    else:
        launch(2, train, *job)
