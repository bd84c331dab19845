"""The 1-bit compression and AdamW kernels beside PyTorch and a memory copy, on one thread, as a rank has here."""

import ctypes

import kernel_peers
import torch
from measure import Table, seconds_of
from memory_copy import copy_seconds

COUNT = 32 << 20


def call(function, *arguments):
    function(*(ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.c_int64(a) for a in arguments))


def compression(library):
    peer = kernel_peers.Compression(COUNT, "cpu")
    error, message = peer.error.clone(), torch.empty(4 + COUNT // 8, dtype=torch.uint8)

    def ours():
        call(library.compress, COUNT, peer.momentum, error, message)

    exact = (error + peer.momentum).double().norm().item() / COUNT**0.5
    scale, signs = peer()
    ours()
    # PyTorch sums the squares in floats, so its scale is further from the exact one than ours.
    drift = abs(scale.item() - exact)
    assert torch.equal(message[4:], signs) and abs(message[:4].view(torch.float32).item() / exact - 1) < 1e-6
    assert drift < 0.01 * exact and (error - peer.error).abs().max() < drift + 1e-5
    return ours, peer


def adamw(library):
    peer = kernel_peers.AdamW(COUNT, "cpu")
    master, weights = peer.master.clone(), peer.weights.clone()
    moments = {"exp_avg": torch.zeros(COUNT), "exp_avg_sq": torch.zeros(COUNT)}
    steps = iter(range(1, 1 << 30))

    def ours():
        call(library.adamw, COUNT, next(steps), peer.gradient, master, *moments.values(), weights)

    for _ in range(2):
        peer()
        ours()
    torch.testing.assert_close(master, peer.master, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(moments, {name: peer.optimizer.state[peer.master][name] for name in moments})
    assert torch.equal(weights, master.bfloat16())
    return ours, peer


def run(options):
    torch.set_num_threads(1)
    library = ctypes.CDLL(options.build / "tests/bin/libbench_kernels.so")
    table = Table("Kernels on 32M elements", "Work", "Time", "Bandwidth", "Memory copy", "Share", "Peer", "Faster by")
    for title, prepare, width, factor in (("1-bit compression", compression, 20, 10), ("AdamW, bf16", adamw, 28, 1.3)):
        works = prepare(library)
        rounds = [[seconds_of(work) for work in works] for _ in range(3 * options.repeats)]
        ours, peer = map(min, zip(*rounds, strict=True))
        bandwidth, most = width * COUNT / ours, 8 * COUNT / copy_seconds(4 * COUNT)
        table.row(
            f"{title}, {width} bytes an element",
            f"{ours * 1000:.1f} ms",
            f"{bandwidth / 1e9:.1f} GB/s",
            f"{most / 1e9:.1f} GB/s",
            f"{bandwidth / most:.0%}",
            f"{peer * 1000:.0f} ms",
            f"{peer / ours:.1f}x",
            target=f"80%, {factor}x the peer",
            met=bandwidth >= 0.8 * most and peer >= factor * ours,
        )
