"""These parts read numbers and times from a GPU without making the host wait. Their CUDA paths have not yet run."""

import collections
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PHASES = ("data", "forward", "backward", "step")
# What follows a backward pass belongs to the optimizer's step or to the next batch, whichever comes.
AFTER_BACKWARD = "after backward"


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def norms_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    groups = collections.defaultdict(list)
    for place, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(place)
    norms: list[Tensor] = [None] * len(tensors)
    for (_, dtype), places in groups.items():
        exact = torch.promote_types(dtype, torch.float32)
        for place, norm in zip(places, torch._foreach_norm([tensors[at] for at in places], 2, exact), strict=True):
            norms[place] = norm
    return norms


class Numbers:
    """Numbers and tensors of one element, on their way to the host."""

    def __init__(self, values: Sequence[Tensor | float]) -> None:
        self._values: list[Any] = [None if isinstance(value, Tensor) else value for value in values]
        by_device = collections.defaultdict(list)
        for place, value in enumerate(values):
            if isinstance(value, Tensor):
                by_device[value.device].append(place)
        self._copies, self._events = [], []
        for device, places in by_device.items():
            stacked = torch.stack([values[place] for place in places])
            self._copies.append((places, stacked.to("cpu", non_blocking=device.type == "cuda")))
            if device.type == "cuda":
                self._events.append(torch.cuda.current_stream(device).record_event())

    def have_arrived(self) -> bool:
        self._events = [event for event in self._events if not event.query()]
        return not self._events

    def read(self) -> list[float]:
        """Waits for the device, unless they have arrived."""
        for event in self._events:
            event.synchronize()
        for places, copy in self._copies:
            for place, value in zip(places, copy.tolist(), strict=True):
                self._values[place] = value
        return self._values


class Stopwatch:
    """Divides time among phases. On a GPU it takes the stream's time, as the host runs ahead of the work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.phase = "data"
        self._last = self._now()
        self._laps: list[tuple[str, Any, Any]] = []

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def enter(self, phase: str) -> None:
        now = self._now()
        ended = self.phase if self.phase != AFTER_BACKWARD else "data" if phase == "forward" else phase
        self._laps.append(("backward" if ended == AFTER_BACKWARD else ended, self._last, now))
        self.phase, self._last = phase, now

    def take_laps(self) -> "Laps":
        laps, self._laps = self._laps, []
        return Laps([lap for lap in laps if lap[0] in PHASES])


class Laps:
    def __init__(self, laps: list[tuple[str, Any, Any]]) -> None:
        self._laps = laps

    def seconds(self) -> dict[str, float] | None:
        """Returns nothing while the device has not finished them."""
        if any(not isinstance(end, float) and not end.query() for _, _, end in self._laps[-1:]):
            return None
        seconds = dict.fromkeys(PHASES, 0.0)
        for phase, start, end in self._laps:
            seconds[phase] += end - start if isinstance(end, float) else start.elapsed_time(end) / 1000
        return seconds
