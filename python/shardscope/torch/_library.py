"""Loads the C++ engine, once it is known to fit this PyTorch."""

import importlib
from typing import Any

from .._torch_check import problem

if reason := problem():
    raise ImportError(f"shardscope.torch cannot be used: {reason}")
# The engine finds PyTorch's libraries because they are already loaded.
importlib.import_module("torch")
native: Any = importlib.import_module("shardscope.torch._native")
