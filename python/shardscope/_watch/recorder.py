"""Follows one rank through the phases of its steps. Its methods may fail, so they are called through the guard."""

import collections
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .compression import Compression
from .device import AFTER_BACKWARD, Laps, Stopwatch, local, norms_of
from .hooks import Guard
from .journal import Journal
from .probes import Jumps, OutputProbes, first_tensor
from .sample import Sample
from .shards import Shards
from .step_record import SealedRecord, StepRecord

# A GradScaler skips the optimizer while the gradients overflow, and then no step ends.
MOST_PASSES = 1024
# The first and the tenth step are sampled too, so that a new run soon has something to show.
EARLY_SAMPLES = (1, 10)


def as_number(value: Any) -> Tensor | float:
    """A tensor is copied, as the script may change it in place before we read it."""
    return local(value).to(torch.float32).mean() if isinstance(value, Tensor) else float(value)


class Recorder:
    def __init__(self, shards: Shards, journal: Journal, guard: Guard, layers: list[str], every: int, steps: int,
                 count: Callable[[], int] | None, resume_step: int) -> None:
        """`layers` names the layer of each parameter. Without `count`, steps are counted from the optimizer."""
        self.shards, self.journal, self.guard = shards, journal, guard
        self._every, self._steps, self._count, self._resume_step = every, steps, count, resume_step
        numbers = {name: number for number, name in enumerate(dict.fromkeys(layers))}
        self._layers, self.layer_of = list(numbers), [numbers[name] for name in layers]
        self._totals = [0] * len(numbers)
        for layer, total in zip(self.layer_of, shards.totals, strict=True):
            self._totals[layer] += total
        self._sharded, self._batch_copies = shards.is_sharded(), shards.batch_copies()
        self._probes = OutputProbes(shards.model, self._layers, guard, self._on_output)
        self._jumps = Jumps("output", self._layers), Jumps("gradient", self._layers)
        compresses = getattr(shards.optimizers[0], "comm_backend_handle", None) is not None
        self._compression = Compression(shards, self.layer_of, guard) if compresses else None
        self._stopwatch = Stopwatch(shards.device)
        self._sealed: collections.deque[SealedRecord] = collections.deque()
        self._sample: Sample | None = None
        self._sample_due = self._frozen = False
        self._start: int | None = None
        self.done = 0
        self.record: StepRecord | None = None

    def steps_done(self) -> int:
        """A script may load its checkpoint after it has called `watch`, so the count starts when it is first needed."""
        if self._start is None:
            taken = self._count() if self._count else self.shards.steps_taken()
            self.done = self._start = self._resume_step if taken is None else taken
            self.journal.record("start", self.done, device=str(self.shards.device), tensors=self._layers,
                                elements=self._totals)
            self.journal.step = self.done + 1
            self._stopwatch = Stopwatch(self.shards.device)
        return self.done

    def start_again(self, *_: Any) -> None:
        self._start = self.record = None

    def current(self) -> StepRecord:
        if self.record is None:
            if self._count and self._start is not None and self._count() != self.done:
                self.start_again()
            step = self.steps_done() + 1
            self.record = StepRecord(step)
            is_early = step - (self._start or 0) in EARLY_SAMPLES
            self._sample_due |= is_early or step % self._every == 0 or step == self._steps
            if self._compression:
                self._compression.begin_step(self._sample_due)
        return self.record

    def enter(self, phase: str) -> None:
        self.journal.ticks += 1
        if phase != self._stopwatch.phase or phase == AFTER_BACKWARD:
            self._stopwatch.enter(phase)
            self.journal.progress += phase != "validate"
        self.journal.phase = phase

    def begin_forward(self, batch: Any) -> None:
        if self.current().passes == MOST_PASSES:
            self.seal()
        record = self.current()
        record.passes += 1
        if (inputs := first_tensor(batch)) is not None and inputs.dim() > 0 and not inputs.is_nested:
            record.samples += len(inputs) * self._batch_copies
            if inputs.dim() == 2 and inputs.dtype in (torch.int32, torch.int64):
                record.tokens += inputs.numel() * self._batch_copies
        self.enter("forward")
        self._probes.attach()
        self._pass_on()

    def _on_output(self, layer: int, norm: Tensor, count: int) -> None:
        self.journal.progress += 1
        self.journal.ticks += 1
        self.current().outputs.append((layer, norm, count))

    def end_forward(self) -> None:
        self._probes.detach()

    def end_backward(self) -> None:
        self.probe_gradients()
        self.enter(AFTER_BACKWARD)

    def probe_gradients(self) -> None:
        """This comes before clipping, which hides a spike and spreads a NaN to all layers."""
        record = self.current()
        gradients = [(number, each) for number, each in self.shards.gradients() if each.numel() > 0]
        norms = norms_of([each for _, each in gradients])
        record.gradients = [(self.layer_of[number], norm) for (number, _), norm in zip(gradients, norms, strict=True)]
        record.gradient_versions = [each._version for _, each in gradients]
        record.gradient_bytes = sum(each.nbytes for _, each in gradients) if self._sample_due else 0

    def probe_gradients_if_changed(self) -> None:
        """Clipping and unscaling change all gradients alike. Anything else is the script's own doing."""
        before = self.current().gradient_versions
        now = [each._version for _, each in self.shards.gradients() if each.numel() > 0]
        if len(now) != len(before) or len({new - old for new, old in zip(now, before, strict=True)}) > 1:
            self.probe_gradients()

    def is_sampling(self) -> bool:
        return self._sample_due

    def before_update(self, optimizer: Any, *_: Any) -> None:
        if self._sample_due:
            sample, self._sample = self._sample or Sample(self.shards, self.layer_of), None
            sample.before(optimizer)
            self._sample = sample

    def after_update(self, optimizer: Any, *_: Any) -> None:
        if sample := self._sample:
            self._sample = None
            sample.after(optimizer)
            self._sample = sample

    def begin_step(self) -> None:
        self.current().own["lr"] = as_number(self.shards.optimizers[0].param_groups[0]["lr"])
        self.enter("step")

    def end_step(self, skipped: bool = False) -> None:
        record = self.current()
        self.done = self._count() if self._count else self.done + 1
        # With several optimizers, Lightning counts a step for each.
        self._sample_due |= self.done // self._every > record.step // self._every
        record.step = self.done
        record.own.setdefault("lr", as_number(self.shards.optimizers[0].param_groups[0]["lr"]))
        if skipped:
            record.own["skipped"] = 1
        if self._compression:
            record.own["compressed"] = self._compression.compressed
        self.guard.run(self._write_sample, record)
        self.enter("data")
        self.journal.step, self.journal.progress = self.done + 1, 0
        self.seal()

    def _write_sample(self, record: StepRecord) -> None:
        sample, self._sample = self._sample, None
        # A step that overflowed updates nothing, and the next is sampled in its place.
        if sample and sample.updated:
            self._sample_due = False
            self._write_layers_and_memory(sample, record)
        if self._compression:
            if fields := self._compression.fields(len(self._layers)):
                self.journal.record("compression", record.step, **fields)
            if not self._frozen and self._compression.is_frozen():
                self._frozen = self._sample_due = True
                self.journal.record("freeze", record.step)

    def _write_layers_and_memory(self, sample: Sample, record: StepRecord) -> None:
        if fields := sample.fields(self._layers, self._totals):
            self.journal.record("layers", record.step, **fields)
        with open("/proc/self/statm", encoding="ascii") as file:
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        device = self.shards.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        self.journal.record("memory", record.step, **self.shards.memory(), gradients=record.gradient_bytes,
                            resident=resident, device=peak)

    def log(self, values: dict[str, Tensor | float], step: int | None) -> None:
        """Values belong to the step whose forward pass has begun, or else to the last one that has ended."""
        self.journal.ticks += 1
        if self.record and step in (None, self.record.step):
            self.record.logged += values.items()
        else:
            record = StepRecord(self.steps_done() if step is None else step, logged=list(values.items()))
            self._sealed.append(SealedRecord(record, Laps([]), self._sharded, self._jumps))
            self._pass_on()

    def seal(self) -> None:
        record, self.record = self.record, None
        if record:
            self._sealed.append(SealedRecord(record, self._stopwatch.take_laps(), self._sharded, self._jumps))
        self._pass_on()

    def _pass_on(self) -> None:
        while self._sealed and self._sealed[0].has_arrived():
            sealed = self._sealed.popleft()
            if seconds := sum(sealed.seconds.values()):
                self.journal.patience = max(5.0, 5 * seconds)
            self.journal.record_later(sealed.events, sealed.time)

    def has_passed_on_all(self) -> bool:
        self._pass_on()
        return not self._sealed
