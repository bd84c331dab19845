"""On a sampled step, this measures the errors that DeepSpeed's 1-bit optimizers keep, around their exchange."""

import collections
import math
from typing import Any

from torch import Tensor

from .._session import Json
from .hooks import Guard
from .sample import Sums, chunks
from .shards import Shards


class Compression:
    def __init__(self, shards: Shards, layer_of: list[int], guard: Guard) -> None:
        self._shards, self._layer_of = shards, layer_of
        self._optimizer = shards.optimizers[0]
        self._backend = self._optimizer.comm_backend_handle
        self._sums: Sums | None = None
        self._exchanged: tuple[list[tuple[int, int, int]], Tensor, Tensor]
        self.compressed = False
        guard.wrap(self._backend, "compressed_allreduce", self._before, self._after)

    def begin_step(self, sampled: bool) -> None:
        self.compressed = False
        self._sums = Sums() if sampled else None

    def is_frozen(self) -> bool:
        return any(getattr(self._optimizer, key, False) for key in ("adam_freeze_key", "lamb_freeze_key", "freeze_key"))

    def _ranges_of(self, worker_error: Tensor) -> list[tuple[int, int, int]]:
        """Adam has an error for each tensor that it updates. LAMB has one for them all, one after the other."""
        updated = [each for group in self._optimizer.param_groups for each in group["params"]]
        own = [each for each in updated if self._optimizer.state[each].get("worker_error") is worker_error]
        ranges, offset = [], 0
        for each in own or updated:
            ranges += [(self._layer_of[number], offset + begin, offset + end)
                       for number, begin, end in self._shards.pieces_of(each)]
            offset += each.numel()
        return ranges

    def _before(self, values: Tensor, worker_error: Tensor, server_error: Tensor, *_: Any) -> None:
        self.compressed = True
        if self._sums is None:
            return
        self._exchanged = self._ranges_of(worker_error), worker_error, server_error
        for layer, begin, end in self._exchanged[0]:
            for new, old in chunks(values.detach().reshape(-1)[begin:end], worker_error[begin:end]):
                self._sums.add_squares("norm", layer, new + old)

    def _after(self, _: Tensor) -> None:
        if self._sums is None:
            return
        ranges, worker_error, server_error = self._exchanged
        served = self._backend.rank * server_error.numel()
        for layer, begin, end in ranges:
            self._sums.add_squares("worker_error", layer, worker_error[begin:end])
            self._sums.add_squares("server_error", layer, server_error[max(0, begin - served):max(0, end - served)])

    def fields(self, layers: int) -> Json | None:
        """Returns the keys of the `compression` event, if this step was sampled and compressed."""
        if self._sums is None or not self.compressed:
            return None
        totals: dict[str, dict[int, float]] = collections.defaultdict(dict)
        self._sums.read_into(totals)
        return {key: [math.sqrt(totals[key].get(layer, 0)) for layer in range(layers)]
                for key in ("worker_error", "server_error", "norm")}
