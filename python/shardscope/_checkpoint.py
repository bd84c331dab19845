"""Reading a checkpoint's tensors. NumPy and PyTorch are imported only then, so that the command starts quickly."""

from __future__ import annotations

import collections
import html
import math
import operator
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, overload

from ._commands import inspection_of
from ._errors import Error, FindingError, InputError, ShardscopeWarning
from ._options import OpenOptions, Path, checked, reference_to
from ._results import Finding, Shape, TensorInfo, parsed
from ._session import Json, call, session

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray
    from typing_extensions import Unpack

Axis = SupportsIndex | slice | EllipsisType
Index = Axis | tuple[Axis, ...]
Framework = Literal["numpy", "torch"]

# `serve` fills these parts of a shared buffer while the one before them is copied out.
CHUNK_BYTES = 2 << 20
CHUNKS_IN_FLIGHT = 4
SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
NUMPY_TYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128",
               *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def _box_of(index: Index, shape: Shape) -> tuple[list[int], list[int], tuple[int | slice, ...]]:
    """Gives the offset and size of the box around the index, and the index within that box."""
    axes = list(index) if isinstance(index, tuple) else [index]
    if ... not in axes:
        axes.append(...)
    at = axes.index(...)
    axes[at:at + 1] = [slice(None)] * (len(shape) - len(axes) + 1)
    if len(axes) != len(shape):
        raise IndexError(f"too many indices for the shape {shape}")
    offset, size = [], []
    within: list[int | slice] = []
    for axis, length in zip(axes, shape, strict=True):
        if isinstance(axis, bool | EllipsisType):
            raise IndexError("an index has integers, slices and at most one ellipsis")
        picked = range(length)[axis] if isinstance(axis, slice) else [range(length)[operator.index(axis)]]
        offset.append(min(picked[0], picked[-1]) if picked else 0)
        size.append(abs(picked[-1] - picked[0]) + 1 if picked else 0)
        within.append(slice(None, None, axis.step) if isinstance(axis, slice) else 0)
    return offset, size, tuple(within)


class Checkpoint:
    """A checkpoint's logical tensors, however they are cut and stored. `shardscope.open` makes one."""

    def __init__(self, reference: Json) -> None:
        self.info = inspection_of(reference)
        # A save folder's newest step may change while it is being read.
        self._reference = reference if reference["other_folders"] else reference | {"path": self.info.path}
        self._stamp: str | None = None
        self.tensors: Mapping[str, TensorInfo] = {
            name: tensor for tensor in self.info.tensors for name in (tensor.name, *tensor.aliases)}
        self.path, self.format, self.step = self.info.path, self.info.format, self.info.step
        self.findings = self.info.findings

    @overload
    def read(self, name: str, role: str | None = None, index: Index = ..., *, framework: Literal["numpy"] = "numpy",
             dtype: object = None) -> NDArray[Any]: ...

    @overload
    def read(self, name: str, role: str | None = None, index: Index = ..., *, framework: Literal["torch"],
             dtype: object = None) -> torch.Tensor: ...

    def read(self, name: str, role: str | None = None, index: Index = ..., *, framework: Framework = "numpy",
             dtype: object = None) -> Any:
        """Reads a role of a tensor, or else its most exact weights. Only the bytes around `index` are read.

        Values keep their type unless `dtype` names another. Those that the framework has no type for become float32.
        """
        import numpy

        if framework not in ("numpy", "torch"):
            raise ValueError(f"framework is 'numpy' or 'torch', not {framework!r}")
        tensor = self.tensors[name]
        stored = next((each.dtype for each in tensor.roles if each.role == (role or tensor.source)), "float32")
        known = NUMPY_TYPES | ({"bfloat16"} if framework == "torch" else set())
        wanted = stored if stored in known else "float32"
        if dtype is not None:
            wanted = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
            wanted = SHORT_NAMES.get(wanted, wanted)
        if wanted not in known:
            raise InputError(f"{framework} has no type {wanted} to read {name} as")
        offset, size, within = _box_of(index, tensor.shape)
        box = numpy.empty(size, "int16" if wanted == "bfloat16" else wanted)
        self._fill(box, {"tensor": name, "signal": role or "", "offset": offset, "size": size, "dtype": wanted})
        values = box[(*within, ...)]
        if any(stride < 0 for stride in values.strides) or values.size < box.size:
            values = values.copy()
        if framework == "numpy":
            return values
        import torch

        return torch.from_numpy(values).view(getattr(torch, wanted))

    def _fill(self, box: NDArray[Any], request: Json) -> None:
        flat, step = box.reshape(-1), CHUNK_BYTES // box.itemsize
        pending: collections.deque[tuple[int, int, int]] = collections.deque()
        with session() as current:

            def collect() -> None:
                number, begin, position = pending.popleft()
                stamp = current.wait(number)["stamp"]
                self._stamp = self._stamp or stamp
                if stamp != self._stamp:
                    raise FindingError(f"{self.path} has changed since it was first read; open it again")
                os.preadv(current.buffer, [flat[begin:begin + step].view("uint8").data], position)

            for chunk, begin in enumerate(range(0, flat.size, step)):
                if len(pending) == CHUNKS_IN_FLIGHT:
                    collect()
                position = chunk % CHUNKS_IN_FLIGHT * CHUNK_BYTES
                number = current.send("read", {"checkpoint": self._reference, **request, "begin": begin,
                                               "end": min(begin + step, flat.size), "descriptor": current.buffer,
                                               "position": position})
                pending.append((number, begin, position))
            while pending:
                collect()

    def state_dict(self, *, dtype: object = "float32", framework: Framework = "torch", allow_loss: bool = False,
                   check: bool = True) -> StateDict:
        """Gives the model's weights for `load_state_dict`, and reads each when it is asked for.

        Floating tensors get `dtype`, or with None keep their type. It first makes the checks of `merge`, which read the
        weights once. `check=False` leaves those out.
        """
        if check:
            try:
                report = call("check_weights", {"checkpoint": self._reference})
            except Error as error:
                error.findings = [each for each in self.findings if each.severity == "error"]
                raise
            if findings := parsed(list[Finding], report["findings"]):
                raise FindingError(f"{findings[0].message}. {findings[0].advice}", findings)
            if report["losses"] and not allow_loss:
                raise InputError(f"the state dict would lack {report['losses'][0]}. Give allow_loss=True to read the "
                                 "rest", self.findings)
        return StateDict(self, dtype, framework)

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step {self.step}"
        return f"<Checkpoint {self.path!r}: {self.format}{step}, {self.info.parameters:,} parameters>"

    def _repr_html_(self) -> str:
        most = 200

        def row(cell: str, *texts: object) -> str:
            cells = (f'<{cell} style="text-align: left">{html.escape(str(each))}</{cell}>' for each in texts)
            return f"<tr>{''.join(cells)}</tr>"

        rows = [row("th", "Tensor", "Shape", "Elements", "Kind", "Roles")]
        for tensor in self.info.tensors[:most]:
            roles = ", ".join(f"{each.role} ({each.dtype})" for each in tensor.roles)
            rows.append(row("td", " = ".join([tensor.name, *tensor.aliases]), list(tensor.shape),
                            f"{math.prod(tensor.shape):,}", tensor.kind, roles))
        if (rest := len(self.info.tensors) - most) > 0:
            rows.append(row("td", f"and {rest:,} more"))
        lines = [repr(self)[1:-1], *(f"{each.severity}: {each.message}" for each in self.findings)]
        return "".join(f"<p>{html.escape(line)}</p>" for line in lines) + f"<table>{''.join(rows)}</table>"


class StateDict(Mapping[str, Any]):
    """It keeps no tensor alive, so going through it takes the memory of one. Tied names give the same tensor."""

    def __init__(self, checkpoint: Checkpoint, dtype: object, framework: Framework) -> None:
        self._checkpoint, self._dtype, self._framework = checkpoint, dtype, framework
        self._tensors = {name: tensor for name, tensor in checkpoint.tensors.items()
                         if tensor.source and tensor.kind != "nameless"}
        self._tied: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __getitem__(self, name: str) -> Any:
        tensor = self._tensors[name]
        values = self._tied.get(tensor.name)
        if values is None:
            is_floating = not tensor.dtype.startswith(("bool", "int", "uint", "complex"))
            values = self._checkpoint.read(name, framework=self._framework, dtype=self._dtype if is_floating else None)
        if tensor.aliases:
            self._tied[tensor.name] = values
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def open(path: Path, **options: Unpack[OpenOptions]) -> Checkpoint:
    """Reads a checkpoint's headers, in any format. A damaged one opens too, with a warning and its `findings`."""
    checkpoint = Checkpoint(reference_to(path, checked(options, OpenOptions)))
    for finding in checkpoint.findings:
        if finding.severity != "note":
            warnings.warn(finding.message, ShardscopeWarning, stacklevel=2)
    return checkpoint
