"""The limit of work in memory."""

import ctypes

import torch
from measure import seconds_of


def copy_seconds(size):
    """The fastest of several copies by libc and by PyTorch, on one thread, into memory that is already mapped."""
    torch.set_num_threads(1)
    source, copy = torch.ones(size // 4), torch.zeros(size // 4)
    ways = (lambda: ctypes.memmove(copy.data_ptr(), source.data_ptr(), source.nbytes), lambda: copy.copy_(source))
    return min(seconds_of(way) for way in ways * 5)
