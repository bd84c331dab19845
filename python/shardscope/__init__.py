"""Inspect, read, reshape, edit and repair sharded checkpoints, and watch the runs that write them.

Each function is the command of the same name, and takes its flags as keyword arguments. `open` reads tensors, and
`watch` records a training script.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._checkpoint import Checkpoint, StateDict, open
from ._commands import average, diff, doctor, edit, inspect, latest, merge, repair, reshape, statistics, verify
from ._errors import Error, FindingError, InputError, ShardscopeWarning
from ._results import (
    Alert,
    Conversion,
    Diagnosis,
    Difference,
    Finding,
    Inspection,
    Latest,
    Layers,
    Runs,
    RunStatus,
    Statistics,
    TensorInfo,
    Verification,
)
from ._runs import layers, logs, run, runs, save, status, stop, watch

if TYPE_CHECKING:
    from ._watch.lightning_callback import LightningCallback as LightningCallback
    from ._watch.trainer_callback import TrainerCallback as TrainerCallback
    from ._watch.watcher import Watcher as Watcher

__all__ = [
    "Alert", "Checkpoint", "Conversion", "Diagnosis", "Difference", "Error", "Finding", "FindingError", "InputError",
    "Inspection", "Latest", "Layers", "RunStatus", "ShardscopeWarning", "StateDict", "Statistics", "TensorInfo",
    "Runs", "Verification",
    "average", "diff", "doctor", "edit", "inspect", "latest", "layers", "logs", "merge", "open", "repair", "reshape",
    "run", "runs", "save", "statistics", "status", "stop", "verify", "watch",
]


def __getattr__(name: str) -> Any:
    """These classes need PyTorch or a trainer, so they are imported only when they are asked for."""
    modules = {"LightningCallback": "lightning_callback", "TrainerCallback": "trainer_callback", "Watcher": "watcher"}
    if name not in modules:
        raise AttributeError(f"module 'shardscope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"._watch.{modules[name]}", __name__), name)
