"""Watches Shardscope's own engine, which shows its flat shards and reports on each step."""

import collections
import math
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from .._session import Json
from .attach import EngineHooks
from .shards import RECORDED_SECTIONS, Piece, Shards

if TYPE_CHECKING:
    from .recorder import Recorder


class OwnShards(Shards):
    def __init__(self, engine: Any) -> None:
        self.engine, self._stage = engine, engine.zero_optimization_stage()
        super().__init__(engine.module, engine.optimizer)
        numbers = {name: self.numbers.get(id(each), -1) for name, each in engine.module.named_parameters()}
        # A sample reads this in place of an optimizer.
        self.flat = types.SimpleNamespace(param_groups=[], state={}, grad_scale=1.0)
        self._pieces: dict[int, list[Piece]] = {}
        for source, shard, exp_avg, exp_avg_sq, gradients, members in engine.core.flat_groups():
            master = shard.detach()
            master.grad_dtype, master.grad = None, gradients
            self.flat.param_groups.append({"params": [master], "eps": engine.core.settings_of(source).eps})
            self.flat.state[master] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            self._pieces[id(master)] = [Piece(numbers[name], begin, end) for name, begin, end in members if begin < end]

    def owns(self, parameter: Any) -> bool:
        return self._stage > 0 or self.rank == 0

    def pieces_of(self, updated: Any) -> list[Piece]:
        return self._pieces[id(updated)]

    def gradients(self) -> list[tuple[int, Tensor]]:
        return [(piece.parameter, master.grad[piece.begin:piece.end]) for master in self.flat.state
                for piece in self.pieces_of(master) if self.owned[piece.parameter]]

    def is_sharded(self) -> bool:
        return self.ranks > 1 and self._stage > 0

    def steps_taken(self) -> int:
        return int(self.engine.global_steps)

    def loss_scale(self) -> float | None:
        return float(self.engine.core.loss_scale) if self.engine.fp16_enabled() else None

    def memory(self) -> Json:
        weights, optimizer = self.engine.core.memory
        return {"weights": weights, "optimizer": optimizer}

    def strategy(self) -> str:
        return f"ZeRO-{self._stage}"

    def config(self) -> Json:
        return super().config() | {key: value for key, value in self.engine.config.items() if key in RECORDED_SECTIONS}


class OwnEngineHooks(EngineHooks):
    def __init__(self, recorder: "Recorder", ends_steps: bool, between_steps: Callable[[], None] | None) -> None:
        super().__init__(recorder, ends_steps, between_steps)
        self._own = cast(OwnShards, recorder.shards)
        engine, journal = self._own.engine, recorder.journal
        engine.core.before_update(lambda scale: recorder.guard.run(self._before_update, scale))
        recorder.guard.on_close(lambda: hasattr(engine, "core") and engine.core.before_update(None))
        engine.on_saved = lambda step, path, seconds, pause: journal.record(
            "checkpoint", step, tag=path, seconds=seconds, pause_seconds=pause)

    def _before_step(self, *_: Any, **__: Any) -> None:
        super()._before_step()
        self._own.engine.diagnoses = self._recorder.is_sampling()

    def _before_update(self, scale: float) -> None:
        self._own.flat.grad_scale = 1 / scale
        self._recorder.before_update(self._own.flat)

    def _by_layer(self, values: list[float], power: int) -> list[float]:
        sums: dict[int, float] = collections.defaultdict(float)
        for layer, value in zip(self._recorder.layer_of, values, strict=True):
            sums[layer] += float(value) ** power
        return [math.sqrt(total) if power == 2 else int(total) for _, total in sorted(sums.items())]

    def _after_step(self, result: Any) -> None:
        recorder, report = self._recorder, self._own.engine.last_step
        if not report["skipped"]:
            recorder.after_update(self._own.flat)
        record = recorder.current()
        record.own |= {"compressed": report["compressed"], "bytes_sent": report["bytes_sent"]}
        record.found_losses = [float(report["loss"])]
        if compression := report["compression"]:
            norms = {key: self._by_layer(compression[key], 2) for key in ("worker_error", "server_error", "norm")}
            recorder.journal.record("compression", record.step, cosine=compression.get("cosine"), **norms)
        if variance := report["variance"]:
            recorder.journal.record("variance", record.step, norm=variance["norm"])
        if freeze := report["freeze"]:
            recorder.journal.record("freeze", record.step, masked=self._by_layer(freeze["masked"], 1))
        super()._after_step(result)
