"""What `shardscope.watch` adds to a training step, at its default settings."""

import os
import statistics
import sys
import tempfile
import time
import warnings

from measure import Table

# Any 50 steps hold one sampled step. The first ten hold two more, once in a run.
WARMUP, STEPS = 10, 50
MOST_COST = 0.02


def trainer_of(kind, layers, width):
    """Returns what `watch` takes, and a function that takes a step."""
    import deepspeed
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
        vocab_size=2048, hidden_size=width, intermediate_size=width * 8 // 3, num_hidden_layers=layers,
        num_attention_heads=width // 64, use_cache=False))
    if kind == "FSDP2":
        for module in (*model.model.layers, model):
            fully_shard(module)
    elif kind == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if kind.startswith("ZeRO"):
        zero = {"stage": int(kind[-1]), "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
        model = optimizer = deepspeed.initialize(
            model=model, optimizer=optimizer, config={"train_micro_batch_size_per_gpu": 4,
                                                      "zero_optimization": zero})[0]

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        model.backward(loss) if optimizer is model else loss.backward()
        optimizer.step()
        if optimizer is not model:
            optimizer.zero_grad()

    return (model, optimizer), step


def rank(kind, folder, repeats):
    import shardscope
    import torch
    import torch.distributed as dist
    from shardscope._watch.hooks import Guard

    warnings.simplefilter("ignore")
    (_, plain), (watched, step) = (trainer_of(kind, 6, 384) for _ in range(2))
    shardscope.watch(*watched, run=folder)
    inside, depth, run = [0.0], [0], Guard.run

    # All that watching does in the training thread goes through the guard.
    def timed(*arguments, **keywords):
        start, depth[0] = time.thread_time(), depth[0] + 1
        try:
            return run(*arguments, **keywords)
        finally:
            depth[0] -= 1
            inside[0] += (time.thread_time() - start) * (depth[0] == 0)

    Guard.run = timed
    seconds = {plain: [], step: []}
    for number in range(WARMUP + repeats * STEPS):
        inside[0] *= number != WARMUP
        tokens = torch.randint(2048, (4, 128))
        for each in (plain, step) if number % 2 else (step, plain):
            dist.barrier()
            start = time.perf_counter()
            each(tokens)
            seconds[each].append(time.perf_counter() - start)
    base, with_watch = seconds[plain][WARMUP:], seconds[step][WARMUP:]
    extra = [ours - theirs for ours, theirs in zip(with_watch, base, strict=True)]
    sampled = statistics.mean(extra[STEPS - WARMUP - 1::STEPS])
    if dist.get_rank() == 0:
        torch.save((statistics.median(base), statistics.median(extra), sampled, inside[0] / len(base)),
                   f"{folder}/result.pt")


def run(options):
    sys.path[:0] = [str(options.build / "python"), os.path.join(os.path.dirname(__file__), "../interop")]
    import ds_oracle
    import torch

    table = Table("Watching a Llama of 12M parameters on 2 ranks, 4 x 128 tokens each", "Engine", "Step",
                  "Added to a step", "Added to a sampled step", "Cost", "Time in our hooks")
    for kind in ("DDP", "FSDP2", "ZeRO-2", "ZeRO-3"):
        with tempfile.TemporaryDirectory() as folder:
            ds_oracle.launch(2, rank, kind, folder, options.repeats)
            step, added, sampled, inside = torch.load(f"{folder}/result.pt", weights_only=True)
        cost = (added + (sampled - added) / STEPS) / step
        table.row(kind, *(f"{1000 * each:.1f} ms" for each in (step, added, sampled)), f"{cost:.1%}",
                  f"{inside / step:.1%}",
                  target=f"{MOST_COST:.0%}", met=max(cost, inside / step) <= MOST_COST)
