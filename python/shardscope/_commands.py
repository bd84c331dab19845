"""Each function is the command of the same name."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ._errors import Error, FindingError, ShardscopeWarning
from ._options import (
    MergeOptions,
    OpenOptions,
    Path,
    Patterns,
    ReshapeOptions,
    RunOptions,
    WriteOptions,
    absolute,
    as_list,
    checked,
    conversion_of,
    reference_to,
)
from ._results import Conversion, Diagnosis, Difference, Finding, Inspection, Latest, Statistics, Verification, parsed
from ._session import Json, call

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _paths(paths: Path | Sequence[Path]) -> list[Path]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def inspection_of(checkpoint: Json) -> Inspection:
    """Asks for a page of tensors at a time, as a frame has a limit."""
    page = 20_000
    request = {"checkpoint": checkpoint, "tensor_limit": page}
    reply = call("inspect", request)
    for first in range(page, reply["tensor_count"], page):
        reply["tensors"] += call("inspect", request | {"first_tensor": first})["tensors"]
    return parsed(Inspection, reply)


def inspect(path: Path, **options: Unpack[OpenOptions]) -> Inspection:
    """Reads a checkpoint's headers. A damaged checkpoint gives findings, and no exception."""
    return inspection_of(reference_to(path, checked(options, OpenOptions)))


def statistics(path: Path, *, tensor: Patterns = (), role: Patterns = (), bins: int = 0, per_rank: bool = False,
               **options: Unpack[OpenOptions]) -> Statistics:
    """Measures these roles of the tensors that match, or of all, as `inspect --stats` does."""
    request = {"checkpoint": reference_to(path, checked(options, OpenOptions)), "tensors": as_list(tensor),
               "signal_names": as_list(role), "bins": bins, "per_rank": per_rank}
    return parsed(Statistics, call("statistics", request))


def verify(path: Path, *, deep: bool = False, **options: Unpack[RunOptions]) -> Verification:
    """The result is true if the checkpoint is whole, and the run that the options describe resumes from it."""
    given = checked(options, RunOptions)
    run = {name: value for name, value in given.items() if name not in OpenOptions.__optional_keys__}
    return parsed(Verification, call("verify", {"checkpoint": reference_to(path, given), "deep": deep, **run}))


def latest(folder: Path, *, deep: bool = False, all: bool = False, with_: Sequence[Path] = ()) -> Latest:
    """Finds the newest whole checkpoint. The result can be used as a path. Raises FindingError if there is none."""
    request = {"folder": absolute(folder), "deep": deep, "all": all, "other_folders": [*map(absolute, with_)]}
    result = parsed(Latest, call("latest", request))
    if not result.path:
        raise FindingError(f"no checkpoint in {os.fspath(folder)} is whole",
                           (finding for each in result.checkpoints for finding in each.findings))
    return result


def diff(a: Path, b: Path, *, atol: float = 0, rtol: float = 0, weights_only: bool = False,
         b_options: OpenOptions | None = None, **options: Unpack[OpenOptions]) -> Difference:
    """Compares two checkpoints. The options say how to open `a`, and its rules and names hold for `b` too."""
    given = checked(options, OpenOptions)
    shared = {name: given[name] for name in ("rules", "names") if name in given}
    request = {"a": reference_to(a, given), "b": reference_to(b, shared | checked(b_options or {}, OpenOptions)),
               "absolute_tolerance": atol, "relative_tolerance": rtol, "weights_only": weights_only}
    return parsed(Difference, call("diff", request))


def doctor(paths: Path | Sequence[Path], **options: Unpack[OpenOptions]) -> Diagnosis:
    """Examines a checkpoint, or a series of them. The result is true if all are healthy."""
    given = checked(options, OpenOptions)
    return parsed(Diagnosis, call("doctor", {"checkpoints": [reference_to(path, given) for path in _paths(paths)]}))


def _why_refused(operation: str, request: Json) -> list[Finding]:
    """An error has only a message, whereas a dry run and the headers give findings."""
    findings = []
    with contextlib.suppress(Error):
        headers = call("inspect", {"checkpoint": request["source"], "tensor_limit": 0})
        findings = [each for each in headers["findings"] if each["severity"] == "error"]
        findings += call("dry_run", {"conversion": {operation: request}})["obstacles"]
    return parsed(list[Finding], findings)


def _convert(operation: str, source: Json, destination: Path, options: Json) -> Conversion:
    request = conversion_of(source, destination, options)
    try:
        result = parsed(Conversion, call(operation, request))
    except Error as error:
        error.findings = _why_refused(operation, request)
        raise
    for message in [*(f"dropped: {each}" for each in result.losses), *result.warnings] if result.written else []:
        warnings.warn(message, ShardscopeWarning, stacklevel=3)
    return result


def merge(source: Path, out: Path, **options: Unpack[MergeOptions]) -> Conversion:
    """Joins the shards into x.safetensors, x.pt or a folder for `from_pretrained`."""
    given = checked(options, MergeOptions)
    return _convert("merge", reference_to(source, given), out, given)


def reshape(source: Path, destination: Path, **options: Unpack[ReshapeOptions]) -> Conversion:
    """Writes a checkpoint for other ranks, another ZeRO stage or another format."""
    given = checked(options, ReshapeOptions)
    return _convert("reshape", reference_to(source, given), destination, given)


def edit(source: Path, destination: Path, **options: Unpack[WriteOptions]) -> Conversion:
    """Writes an edited checkpoint in the same format and layout."""
    given = checked(options, WriteOptions)
    return _convert("reshape", reference_to(source, given), destination, given | {"format": "same"})


def average(sources: Path | Sequence[Path], out: Path, *, weights: Sequence[float] = (), ema: float | None = None,
            last: int | None = None, **options: Unpack[MergeOptions]) -> Conversion:
    """Averages several checkpoints, oldest first, or those in one folder."""
    given = checked(options, MergeOptions)
    source = call("average", {"paths": [*map(absolute, _paths(sources))], "checkpoint": reference_to(out, given),
                              "weights": list(weights), "ema": ema, "last": last,
                              "keeps_optimizer": given.get("optimizer", False)})
    return _convert("merge", source, out, given)


def repair(source: Path, destination: Path, **options: Unpack[WriteOptions]) -> Conversion:
    """Applies the doctor's fixes. `from_` supplies what cannot be repaired. Raises FindingError if errors remain."""
    given = checked(options, WriteOptions)
    earlier = given.get("from_") if "take" in given else given.pop("from_", None)
    plan = call("repair", {"checkpoint": reference_to(source, given), "from": absolute(earlier) if earlier else ""})
    if remaining := parsed(list[Finding], plan["remaining"]):
        raise FindingError(f"{remaining[0].message}. {remaining[0].advice}", remaining)
    return _convert("reshape", plan["repaired"], destination, given | {"format": "same"})
