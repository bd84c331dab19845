"""Keyword arguments become the keys of requests. They are checked here, as `serve` ignores unknown keys."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._errors import InputError
from ._session import Json, call

Path = str | os.PathLike[str]
Patterns = str | Sequence[str]


class OpenOptions(TypedDict, total=False):
    """Edits apply in the order of their keywords."""

    with_: Sequence[Path]
    rules: Path | Mapping[str, Any]
    names: Path | Mapping[str, Any]
    model: Path
    base: Path
    edits: Path | Sequence[Mapping[str, Any]]
    inputs: Mapping[str, Path]
    take: Patterns
    from_: Path
    reset_optimizer: Patterns
    set: Mapping[str, float | Sequence[float]]
    rename: Mapping[str, str]
    drop: Patterns
    resize_vocabulary: int
    fold_lora: bool


class SlurmOptions(TypedDict, total=False):
    nodes: int
    partition: str
    transformer_impl: Literal["transformer_engine", "local"]
    keep_names: bool
    time: str
    account: str


class WriteOptions(OpenOptions, total=False):
    dry_run: bool
    force: bool
    allow_loss: bool
    no_sync: bool
    replicas: Literal["stop", "first", "mean"]
    memory: int
    ranks: int
    hostfile: Path
    slurm: SlurmOptions


class MergeOptions(WriteOptions, total=False):
    optimizer: bool
    dtype: str
    max_shard_size: int
    trainable_only: bool
    drop_tied: bool


class RunOptions(OpenOptions, total=False):
    """These describe the run that is to load a checkpoint."""

    format: str
    dp: int
    tp: int
    pp: int
    ep: int
    zero_stage: int


class ReshapeOptions(WriteOptions, RunOptions, total=False):
    like: Path
    precision: Literal["fp32", "bf16", "fp16"]
    sub_group_size: int
    max_group_size: int
    mics_shard_size: int
    plain: bool
    partition: str


def absolute(path: Path) -> str:
    """`serve` outlives a change of the working folder. Links and `..` are left to it."""
    if not os.fspath(path):
        raise InputError("a path is empty")
    return os.fspath(path) if "://" in os.fspath(path) else os.path.join(os.getcwd(), path)


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def checked(options: Mapping[str, Any], allowed: Any) -> Json:
    """None stands for an option that is not given."""
    for name in options.keys() - allowed.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    return {name: value for name, value in options.items() if value is not None}


def _attachment(value: Path | Mapping[str, Any]) -> str:
    return json.dumps(dict(value)) if isinstance(value, Mapping) else absolute(value)


def _entries_of(name: str, value: Any) -> Iterable[Mapping[str, Any]]:
    match name:
        case "edits":
            return list(value)
        case "take":
            return [{"edit": name, "tensors": as_list(value), "from": "from"}]
        case "drop" | "reset_optimizer":
            return [{"edit": name, "tensors": as_list(value)}]
        case "set":
            return [{"edit": name, "setting": f"{key}={json.dumps(each)}"} for key, each in value.items()]
        case "rename":
            return [{"edit": name, "pattern": old, "replacement": new} for old, new in value.items()]
        case "resize_vocabulary":
            return [{"edit": name, "size": value}]
        case "fold_lora" if value:
            return [{"edit": name}]
    return []


def reference_to(path: Path, options: Json) -> Json:
    """Says which checkpoint to open, and how."""
    if ("take" in options) != ("from_" in options):
        raise InputError("take= and from_= go together")
    edits = []
    for name, value in options.items():
        if name == "edits" and isinstance(value, str | os.PathLike):
            edits += call("parse_edits", {"list": absolute(value)})["edits"]
        elif entries := _entries_of(name, value):
            edits += call("parse_edits", {"list": json.dumps({"version": 1, "edits": entries})})["edits"]
    inputs = dict(options.get("inputs", {})) | ({"from": options["from_"]} if "take" in options else {})
    return {"path": absolute(path), "edits": edits,
            "other_folders": [absolute(folder) for folder in options.get("with_", ())],
            "inputs": [{"name": name, "path": absolute(each)} for name, each in inputs.items()],
            **{name: _attachment(options[name]) for name in ("rules", "names", "model", "base") if name in options}}


def conversion_of(source: Json, destination: Path, options: Json) -> Json:
    keys: Json = {name: absolute(value) if name in ("like", "hostfile") else value for name, value in options.items()
                  if name not in OpenOptions.__optional_keys__}
    write = {name: keys.pop(name) for name in WriteOptions.__optional_keys__ & keys.keys()}
    write["sync"] = not write.pop("no_sync", False)
    checked(write.get("slurm", {}), SlurmOptions)
    return {"source": source, "destination": absolute(destination), "write": write, **keys}
