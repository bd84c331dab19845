"""Inspect, read, reshape, edit and repair sharded checkpoints.

Each function is the command of the same name, and takes its flags as keyword arguments. `open` reads tensors.
"""

from ._checkpoint import Checkpoint, StateDict, open
from ._commands import average, diff, doctor, edit, inspect, latest, merge, repair, reshape, statistics, verify
from ._errors import Error, FindingError, InputError, ShardscopeWarning
from ._results import (
    Conversion,
    Diagnosis,
    Difference,
    Finding,
    Inspection,
    Latest,
    Statistics,
    TensorInfo,
    Verification,
)

__all__ = [
    "Checkpoint", "Conversion", "Diagnosis", "Difference", "Error", "Finding", "FindingError", "InputError",
    "Inspection", "Latest", "ShardscopeWarning", "StateDict", "Statistics", "TensorInfo", "Verification",
    "average", "diff", "doctor", "edit", "inspect", "latest", "merge", "open", "repair", "reshape", "statistics",
    "verify",
]
