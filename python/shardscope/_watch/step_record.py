"""What a rank collects during one step, and the events that it becomes once its numbers have reached the host."""

import collections
import math
import time
from dataclasses import dataclass, field

from torch import Tensor

from .._session import Json
from .device import Laps, Numbers
from .probes import Jumps


@dataclass
class StepRecord:
    step: int
    # These are the step event's own numbers, such as "lr". A record without any is of a step that has not ended.
    own: dict[str, Tensor | float] = field(default_factory=dict)
    # Several values of one name are averaged.
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)
    found_losses: list[Tensor | float] = field(default_factory=list)
    # Each has a layer, a norm, and for an output the number of elements.
    outputs: list[tuple[int, Tensor, int]] = field(default_factory=list)
    gradients: list[tuple[int, Tensor]] = field(default_factory=list)
    gradient_versions: list[int] = field(default_factory=list)
    gradient_bytes: int = 0
    passes: int = 0
    samples: int = 0
    tokens: int = 0


class SealedRecord:
    def __init__(self, record: StepRecord, laps: Laps, sharded: bool, jumps: tuple[Jumps, Jumps]) -> None:
        if record.found_losses and all(name != "loss" for name, _ in record.logged):
            record.logged += [("loss", loss) for loss in record.found_losses]
        self._record, self._laps, self._sharded, self._jumps = record, laps, sharded, jumps
        self._numbers = Numbers([*record.own.values(), *(each[1] for each in record.logged),
                                 *(each[1] for each in record.outputs), *(each[1] for each in record.gradients)])
        self.time = time.time()
        self.seconds: dict[str, float] = {}

    def has_arrived(self) -> bool:
        """Only the training thread may ask the device, as another could break the capture of a CUDA graph."""
        self.seconds = self._laps.seconds() or {}
        return bool(self.seconds) and self._numbers.have_arrived()

    def events(self) -> list[Json]:
        record, values = self._record, iter(self._numbers.read())
        own = {name: next(values) for name in record.own}
        logged = collections.defaultdict(list)
        for name, _ in record.logged:
            logged[name].append(next(values))
        outputs: dict[int, float] = {}
        for layer, _, count in record.outputs:
            rms = next(values) / math.sqrt(max(1, count))
            outputs[layer] = rms if math.isnan(rms) else max(outputs.get(layer, 0.0), rms)
        squares: dict[int, float] = collections.defaultdict(float)
        for layer, _ in record.gradients:
            norm = next(values) / own.get("loss_scale", 1)
            squares[layer] += norm * norm
        events = [self._step_event(own, squares)] if own else []
        if logged:
            events.append({"type": "scalars", "step": record.step, "names": list(logged),
                           "values": [sum(each) / len(each) for each in logged.values()]})
        if outputs:
            events += self._jumps[0].events(record.step, outputs)
        # Scaled gradients overflow now and then by design, and without the step their scale is not known.
        if squares and own and not (own.get("skipped") and "loss_scale" in own):
            events += self._jumps[1].events(record.step, {layer: math.sqrt(sum) for layer, sum in squares.items()})
        return events

    def _step_event(self, own: dict[str, float], squares: dict[int, float]) -> Json:
        record = self._record
        event: Json = {"type": "step", "step": record.step, **own, "seconds": sum(self.seconds.values()),
                       "samples": record.samples or None, "tokens": record.tokens or None}
        event |= {flag: True if own.get(flag) else None for flag in ("skipped", "compressed")}
        if squares and not self._sharded:
            event.setdefault("grad_norm", math.sqrt(sum(squares.values())))
        if own.get("skipped"):
            event["grad_norm"] = None
        # Without a pass through the model, the other phases cannot be told apart.
        if record.passes > 0:
            event |= {"optimizer" if phase == "step" else phase: seconds for phase, seconds in self.seconds.items()}
        return event
