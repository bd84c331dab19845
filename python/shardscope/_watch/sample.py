"""On a sampled step, a rank sums its own shard of each layer, around the optimizer's update."""

import collections
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._session import Json
from .device import Numbers, local
from .shards import Shards

MOMENTS = ("exp_avg", "exp_avg_sq")


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Small chunks keep the temporaries small, and on a CPU keep them in its cache and an fp32 sum exact."""
    size = 1 << (18 if tensors[0].device.type == "cpu" else 24)
    exact = torch.promote_types(tensors[0].dtype, torch.float32)
    for begin in range(0, tensors[0].numel(), size):
        yield tuple(each[begin:begin + size].to(tensors[0].device, exact) for each in tensors)


def flat(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    return (tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1)


class Sums:
    """Collects numbers from the device under their keys and layers, so that one wait reads them all."""

    def __init__(self) -> None:
        self._places: list[tuple[str, int]] = []
        self._values: list[Tensor] = []

    def add(self, key: str, layer: int, value: Tensor) -> None:
        self._places.append((key, layer))
        self._values.append(value.double() if value.device.type != "mps" else value)

    def add_squares(self, key: str, layer: int, values: Tensor) -> None:
        for (chunk,) in chunks(values):
            self.add(key, layer, torch.dot(chunk, chunk))

    def read_into(self, totals: dict[str, dict[int, float]]) -> None:
        for (key, layer), value in zip(self._places, Numbers(self._values).read(), strict=True):
            join = min if key.endswith("_min") else max if key.endswith("_max") else float.__add__
            known = totals[key].get(layer)
            totals[key][layer] = value if known is None or math.isnan(value) else join(known, value)
        self._places, self._values = [], []


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    with open("/proc/meminfo", encoding="ascii") as file:
        available = next(int(line.split()[1]) for line in file if line.startswith("MemAvailable")) * 1024
    try:
        with open("/sys/fs/cgroup/memory.max") as limit, open("/sys/fs/cgroup/memory.current") as used:
            available = min(available, int(limit.read()) - int(used.read()))
    except (OSError, ValueError):
        pass  # Nothing but the machine limits this process.
    return available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _place_for_copy(tensors: list[Tensor]) -> torch.device | None:
    """The weights are kept during the update only where that leaves the optimizer plenty of room."""
    size = sum(each.numel() * each.element_size() for each in tensors)
    return next((device for device in (tensors[0].device, torch.device("cpu")) if 4 * size < _free_bytes(device)), None)


class Sample:
    """DeepSpeed updates a group at a time, so `before` and `after` may be called several times in one step."""

    def __init__(self, shards: Shards, layer_of: list[int]) -> None:
        self._shards, self._layer_of = shards, layer_of
        self._totals: dict[str, dict[int, float]] = collections.defaultdict(dict)
        self._elements: collections.Counter[int] = collections.Counter()
        self._old: dict[int, Tensor] = {}
        self._has_updates = True
        self.updated = False

    def _updated_by(self, optimizer: Any) -> Iterator[tuple[Any, Json, list[tuple[int, slice]]]]:
        for group in optimizer.param_groups:
            for each in group["params"]:
                if pieces := [piece for piece in self._shards.pieces_of(each) if self._shards.owned[piece.parameter]]:
                    yield each, group, [(self._layer_of[number], slice(begin, end)) for number, begin, end in pieces]

    def _count_non_finite(self, key: str, signs: tuple[str, ...], parts: list[tuple[int, Tensor]]) -> None:
        """Only a layer whose sums are not finite needs this pass."""
        for layer, values in parts:
            if not all(math.isfinite(self._totals[sign].get(layer, 0)) for sign in signs):
                count = sum(chunk.numel() - int(chunk.isfinite().sum()) for (chunk,) in chunks(values))
                self._totals[key][layer] = self._totals[key].get(layer, 0) + count

    def before(self, optimizer: Any) -> None:
        updated = list(self._updated_by(optimizer))
        # A fused optimizer removes a GradScaler's scale by itself.
        scale = getattr(optimizer, "grad_scale", None)
        sums, gradients = Sums(), []
        for each, _, pieces in updated:
            if each.grad is not None:
                gradient = flat(each.grad)
                gradients += [(layer, gradient[part]) for layer, part in pieces]
        for layer, gradient in gradients:
            sums.add_squares("gradient_squares", layer, gradient if scale is None else gradient.float() / scale)
        sums.read_into(self._totals)
        self._count_non_finite("non_finite_gradients", ("gradient_squares",), gradients)
        place = _place_for_copy([local(each) for each, _, _ in updated]) if updated else None
        self._has_updates &= place is not None or not updated
        self._old = {id(each): flat(each).to(place, copy=True) for each, _, _ in updated} if place else {}

    def after(self, optimizer: Any) -> None:
        old, self._old = self._old, {}
        sums, weights, moments = Sums(), [], []
        for each, group, pieces in self._updated_by(optimizer):
            new, state = flat(each), optimizer.state.get(each, {})
            # Factored and quantized moments are not one number for each element.
            own = {name: flat(state[name]) for name in MOMENTS if isinstance(state.get(name), Tensor)
                   and state[name].is_floating_point() and state[name].numel() == each.numel()}
            for layer, part in pieces:
                self._elements[layer] += part.stop - part.start
                weights.append((layer, new[part]))
                moments += [(layer, moment[part]) for moment in own.values()]
                sums.add_squares("weight_squares", layer, new[part])
                for now, then in chunks(new[part], old[id(each)][part]) if old else ():
                    sums.add_squares("update_squares", layer, now - then)
                self._add_moments(sums, layer, {name: moment[part] for name, moment in own.items()}, group)
        sums.read_into(self._totals)
        self._count_non_finite("non_finite_weights", ("weight_squares",), weights)
        self._count_non_finite("non_finite_moments", ("exp_avg_min", "exp_avg_max", "exp_avg_sq_max"), moments)
        self.updated = True

    @staticmethod
    def _add_moments(sums: Sums, layer: int, moments: dict[str, Tensor], group: Json) -> None:
        for parts in chunks(*moments.values()) if moments else ():
            for name, part in zip(moments, parts, strict=True):
                low, high = torch.aminmax(part)
                sums.add(f"{name}_min", layer, low)
                sums.add(f"{name}_max", layer, high)
            if len(parts) == 2:
                mean, variance = parts
                scale = variance.sqrt().add_(group.get("eps", 1e-8))
                sums.add_squares("direction_squares", layer, torch.div(mean, scale, out=scale))
                sums.add("active_elements", layer, torch.sign(variance, out=scale).sum())

    def fields(self, names: list[str], totals: list[int]) -> Json | None:
        """Returns the keys of the `layers` event, or nothing if the rank answers for no element."""
        layers = sorted(layer for layer, count in self._elements.items() if count > 0)
        fields: Json = {"layers": [names[layer] for layer in layers], "totals": [totals[layer] for layer in layers],
                        "elements": [self._elements[layer] for layer in layers]}
        if self._has_updates:
            self._totals.setdefault("update_squares", {})
        for key, values in self._totals.items():
            absent = math.inf if key.endswith("_min") else -math.inf if key.endswith("_max") else 0.0
            column = [values.get(layer, absent) for layer in layers]
            if key.startswith("non_finite") or key == "active_elements":
                fields[key] = [int(count) if math.isfinite(count) else 0 for count in column]
            elif key != "update_squares" or self._has_updates:
                fields[key] = column
        return fields if layers else None
