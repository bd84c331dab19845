"""The results have the keys that the commands print with `--json`."""

import dataclasses
import functools
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Shape = tuple[int, ...]


def parsed(kind: type[T], value: Any) -> T:
    """Turns a reply's JSON into a result."""
    return typing.cast(T, _converted(kind, value))


@functools.cache
def _fields_of(kind: type) -> list[tuple[str, Any]]:
    return list(typing.get_type_hints(kind).items())


def _converted(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _converted(arguments[0], value)
    if origin in (list, tuple):
        return origin(_converted(arguments[0], each) for each in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        # A key that is a word of Python's, such as "from", has an underscore after it here.
        return kind(*(_converted(inner, value[name.removesuffix("_")]) for name, inner in _fields_of(kind)))
    # JSON has NaN and Inf as strings.
    return float(value) if kind is float else value


@dataclass(frozen=True)
class Finding:
    severity: Literal["note", "warning", "error"]
    code: str
    message: str
    advice: str
    file: str
    rank: int | None
    tensors: list[str]
    role: str
    element_begin: int | None
    element_end: int | None
    key: str
    fix: list[dict[str, Any]]


@dataclass(frozen=True)
class Topology:
    dp: int
    tp: int
    pp: int
    ep: int
    zero_stage: int | None
    data_before_experts: bool


@dataclass(frozen=True)
class RoleInfo:
    role: str
    dtype: str
    bytes: int
    replicas: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: str
    shape: Shape
    aliases: list[str]
    group: int | None
    roles: list[RoleInfo]
    source: str
    edited: bool

    @property
    def dtype(self) -> str:
        """The type of the most exact weights."""
        return next((each for each in self.roles if each.role == self.source), self.roles[0]).dtype


@dataclass(frozen=True)
class RoleBytes:
    role: str
    bytes: int


@dataclass(frozen=True)
class GroupInfo:
    tensors: int
    elements: int
    step: int | None
    hyperparameters: dict[str, Any]


@dataclass(frozen=True)
class Inspection:
    path: str
    format: str
    flavour: str
    producer: str
    step: int | None
    topology: Topology
    whole: bool
    file_count: int
    tensor_count: int
    parameters: int
    stored_bytes: int
    bytes_by_role: list[RoleBytes]
    padding_bytes: int
    unused_bytes: int
    loss_scale: float | None
    groups: list[GroupInfo]
    state: dict[str, Any]
    findings: list[Finding]
    tensors: list[TensorInfo]
    family: str
    edits: list[dict[str, Any]]
    changes: list[str]


@dataclass(frozen=True)
class OutputFile:
    name: str
    bytes: int


@dataclass(frozen=True)
class MappedTensors:
    sources: list[str]
    targets: list[str]
    change: str


@dataclass(frozen=True)
class Conversion:
    source: str
    destination: str
    format: str
    topology: Topology
    written: bool
    files: list[OutputFile]
    disk_bytes: int
    memory_bytes: int
    settings: list[str]
    losses: list[str]
    warnings: list[str]
    obstacles: list[Finding]
    seconds: float
    ranks: int
    changes: list[str]
    mapping: list[MappedTensors]


@dataclass(frozen=True)
class ResumeVerdict:
    verdict: Literal["as_is", "after_reshape", "impossible"]
    reason: str
    command: str
    notes: list[str]


@dataclass(frozen=True)
class Verification:
    path: str
    format: str
    step: int | None
    topology: Topology
    whole: bool
    deep: bool
    file_count: int
    tensor_count: int
    bytes_read: int
    checksums_checked: int
    replicas_compared: int
    findings: list[Finding]
    unexamined: list[str]
    resume: ResumeVerdict | None

    def __bool__(self) -> bool:
        return self.whole and (self.resume is None or self.resume.verdict == "as_is")


@dataclass(frozen=True)
class CheckpointVerdict:
    path: str
    format: str
    step: int | None
    topology: Topology
    stored_bytes: int
    whole: bool
    deep: bool
    has_optimizer: bool
    reason: str
    findings: list[Finding]


@dataclass(frozen=True)
class Latest:
    path: str
    step: int | None
    checkpoints: list[CheckpointVerdict]
    notes: list[str]

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class TensorDifference:
    name: str
    role: str
    mismatch: str
    shape: Shape
    differing: int
    beyond_tolerance: int
    max_absolute: float
    max_absolute_at: Shape
    a: float
    b: float
    max_relative: float
    max_relative_at: Shape


@dataclass(frozen=True)
class SettingDifference:
    name: str
    scope: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Difference:
    a: str
    b: str
    equal: bool
    identical: bool
    tensors_compared: int
    elements_compared: int
    differences: list[TensorDifference]
    only_in_a: list[str]
    only_in_b: list[str]
    settings: list[SettingDifference]
    notes: list[str]
    findings: list[Finding]


@dataclass(frozen=True)
class Summary:
    count: int
    zeros: int
    nans: int
    infinities: int
    min: float
    max: float
    mean: float
    norm: float
    rms: float


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class RankSummary:
    rank: int
    summary: Summary


@dataclass(frozen=True)
class QuantityStatistics:
    tensor: str
    signal: str
    summary: Summary
    min_at: int | None
    max_at: int | None
    first_non_finite_at: int | None
    histogram: Histogram
    log_histogram: Histogram
    ranks: list[RankSummary]
    error: str


@dataclass(frozen=True)
class Statistics:
    tensors: list[QuantityStatistics]
    totals: list[QuantityStatistics]
    path: str
    findings: list[Finding]


@dataclass(frozen=True)
class LayerStatistics:
    layer: str
    tensor: str
    tensors: int
    elements: int
    non_finite: int
    weight_rms: float | None
    weight_max: float | None
    exp_avg_rms: float | None
    exp_avg_sq_mean: float | None
    update_rms: float | None
    update_max: float | None
    untouched: float | None


@dataclass(frozen=True)
class CheckpointHealth:
    path: str
    step: int | None
    healthy: bool
    findings: list[Finding]
    layers: list[LayerStatistics]


@dataclass(frozen=True)
class LayerChange:
    layer: str
    tensor: str
    weights: float | None
    exp_avg: float | None
    exp_avg_sq: float | None
    update_ratio: float | None
    score: float


@dataclass(frozen=True)
class SeriesInterval:
    from_: int
    to: int
    layers: list[LayerChange]


@dataclass(frozen=True)
class Diagnosis:
    healthy: bool
    checkpoints: list[CheckpointHealth]
    intervals: list[SeriesInterval]
    last_healthy_path: str
    last_healthy_step: int | None

    @property
    def findings(self) -> list[Finding]:
        return [finding for checkpoint in self.checkpoints for finding in checkpoint.findings]

    def __bool__(self) -> bool:
        return self.healthy


@dataclass(frozen=True)
class Alert(Finding):
    step: int
    layer: str
    attempt: int


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    pid: int
    step: int
    phase: str
    blamed: bool
    stack: str


@dataclass(frozen=True)
class RunStatus:
    path: str
    state: Literal["running", "finished", "stopped", "failed"]
    activity: str
    message: str
    description: str
    command: str
    step: int
    steps: int
    loss: float | None
    val_loss: float | None
    seconds_per_step: float | None
    checkpoint: str
    copy: str
    attempt: int
    restarts: int
    ranks: int
    slurm_job: str
    exit_status: int | None
    rank_status: list[RankStatus]
    alerts: list[Alert]

    def __bool__(self) -> bool:
        return self.state != "failed"


@dataclass(frozen=True)
class LayerSample:
    layer: str
    elements: int
    weight_norm: float
    gradient_norm: float
    update_norm: float | None
    update_rms: float | None
    exp_avg_min: float | None
    exp_avg_max: float | None
    exp_avg_sq_min: float | None
    exp_avg_sq_max: float | None
    non_finite_weights: int
    non_finite_gradients: int
    non_finite_moments: int


@dataclass(frozen=True)
class Layers:
    step: int | None
    layers: list[LayerSample]
    incomplete: list[str]
    steps: list[int]


@dataclass(frozen=True)
class RunRow:
    name: str
    status: RunStatus
    values: list[Any]
    error: str


@dataclass(frozen=True)
class Runs:
    folder: str
    keys: list[str]
    runs: list[RunRow]
