"""A Llama of fairscale's real model-parallel layers on CPU ranks, as the judge of consolidated.NN.pth.

  llama_oracle.py CASE [--ranks 2 --width 1024 --layers 16 --vocabulary 32000]

The model has Meta's names and Meta's rotary embedding, which turns neighbouring rows of a head. A saving job writes
each rank's state dict to CASE/model, and the logits to CASE/logits.pt. A loading job fails unless it gets those again.
Ranks talk over loopback.
"""

import argparse
import json
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from fairscale.nn.model_parallel import initialize_model_parallel, layers
from torch import nn

TOKENS = torch.randint(40, (2, 24), generator=torch.Generator().manual_seed(0))
SECOND = {"dim": 32, "n_layers": 2, "n_heads": 4, "norm_eps": 1e-6, "vocab_size": -1, "multiple_of": 8}
THIRD = SECOND | {"dim": 64, "n_heads": 8, "n_kv_heads": 4, "vocab_size": 40, "rope_theta": 500000.0,
                  "use_scaled_rope": True}


@dataclass
class Job:
    case: Path
    params: dict
    # A job with a folder loads from it, and one without saves.
    folder: Path | None = None


def frequencies(params):
    width = params["dim"] // params["n_heads"]
    plain = params.get("rope_theta", 1e4) ** -(torch.arange(0, width, 2) / width)
    if not params.get("use_scaled_rope"):
        return plain
    # Llama 3.1 slows the waves that are longer than its first context eightfold, and blends down to a quarter of that.
    kept = ((8192 * plain / (2 * math.pi) - 1) / 3).clamp(0, 1)
    return plain * (kept + (1 - kept) / 8)


def columns(inputs, outputs, gather=False):
    return layers.ColumnParallelLinear(inputs, outputs, bias=False, gather_output=gather)


def rows(inputs, outputs):
    return layers.RowParallelLinear(inputs, outputs, bias=False, input_is_parallel=True)


def norm(params):
    layer = nn.RMSNorm(params["dim"], params["norm_eps"])
    nn.init.normal_(layer.weight, mean=1, std=0.2)
    return layer


class Block(nn.Module):
    def __init__(self, params):
        super().__init__()
        width, hidden = params["dim"], 3 * params["dim"]
        self.head = width // params["n_heads"]
        keys = self.head * params.get("n_kv_heads", params["n_heads"])
        self.attention = nn.ModuleDict({"wq": columns(width, width), "wk": columns(width, keys),
                                        "wv": columns(width, keys), "wo": rows(width, width)})
        self.feed_forward = nn.ModuleDict({"w1": columns(width, hidden), "w2": rows(hidden, width),
                                           "w3": columns(width, hidden)})
        self.attention_norm, self.ffn_norm = norm(params), norm(params)

    def forward(self, x, turns):
        def turned(heads):
            return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * turns).flatten(-2)

        normed = self.attention_norm(x)
        q, k, v = (self.attention[name](normed).unflatten(-1, (-1, self.head)).transpose(1, 2)
                   for name in ("wq", "wk", "wv"))
        mixed = nn.functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = x + self.attention.wo(mixed.transpose(1, 2).flatten(2))
        normed, mlp = self.ffn_norm(x), self.feed_forward
        return x + mlp.w2(nn.functional.silu(mlp.w1(normed)) * mlp.w3(normed))


class Llama(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.params = params
        is_third = "rope_theta" in params
        vocabulary = max(params["vocab_size"], 40)
        embedding = layers.VocabParallelEmbedding if is_third else layers.ParallelEmbedding
        self.tok_embeddings = embedding(vocabulary, params["dim"])
        self.layers = nn.ModuleList(Block(params) for _ in range(params["n_layers"]))
        self.norm = norm(params)
        self.output = columns(params["dim"], vocabulary, gather=True)
        if not is_third:
            self.rope = nn.Module()
            self.rope.register_buffer("freqs", frequencies(params))

    def forward(self, tokens):
        angles = torch.outer(torch.arange(tokens.shape[1]), frequencies(self.params))
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x, torch.polar(torch.ones_like(angles), angles))
        return self.output(self.norm(x))


@torch.no_grad()
def run(job, rank):
    torch.manual_seed(1 if job.folder else 0)
    model = Llama(job.params)
    name = f"consolidated.{rank:02}.pth"
    if job.folder:
        assert len(list(job.folder.glob("*.pth"))) == dist.get_world_size()
        model.load_state_dict(torch.load(job.folder / name))
        torch.testing.assert_close(model(TOKENS), torch.load(job.case / "logits.pt"))
        return
    (job.case / "model").mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), job.case / "model" / name)
    logits = model(TOKENS)
    if rank == 0:
        (job.case / "model/params.json").write_text(json.dumps(job.params))
        torch.save(logits, job.case / "logits.pt")


def rank_main(rank, world, store, jobs):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    initialize_model_parallel(world)
    for job in jobs:
        run(job, rank)
    dist.barrier()


def launch(ranks, *jobs):
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(rank_main, (ranks, f"{folder}/store", jobs), ranks, start_method="fork")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", type=Path)
    for name, default in {"ranks": 2, "width": 64, "layers": 2, "vocabulary": 40}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    sizes = {"dim": options.width, "n_layers": options.layers, "vocab_size": options.vocabulary}
    launch(options.ranks, Job(options.case, THIRD | sizes))


if __name__ == "__main__":
    main()
