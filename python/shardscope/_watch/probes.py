"""At every step a rank takes the norm of each layer's output and gradient, to tell where trouble begins.

By the next sampled step a NaN has reached every layer. Only jumps are written, as all these norms would fill the disk.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._session import Json
from .device import local
from .hooks import Guard, Hook
from .shards import plain_name, unwrapped

NOTABLE_RATIO = 2
WARMUP_STEPS = 4
PEAK_DECAY = 0.98


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, dict):
        value = value.get("input_ids", list(value.values()))
    if isinstance(value, list | tuple):
        return next((found for each in value[:8] if (found := first_tensor(each)) is not None), None)
    return value if isinstance(value, Tensor) else None


class OutputProbes:
    """The hooks exist only during a training pass, so evaluation keeps its fast paths and recomputation is not seen."""

    def __init__(self, model: Any, layers: list[str], guard: Guard,
                 on_output: Callable[[int, Tensor, int], None]) -> None:
        # A hook inside compiled code would change how it is compiled.
        compiled = any("_orig_mod" in each._modules or each._compiled_call_impl for each in model.modules())
        modules: dict[str, Any] = {}
        for name, module in unwrapped(model).named_modules() if not compiled else ():
            modules.setdefault(plain_name(name), module)
        self._hooks = [(modules[name], Hook(guard, functools.update_wrapper(functools.partial(self._measure, layer),
                                                                            self._measure)))
                       for layer, name in enumerate(layers)
                       if name in modules and not isinstance(modules[name], torch.jit.ScriptModule)]
        self._on_output = on_output
        self._handles: list[Any] = []

    def attach(self) -> None:
        self._handles = self._handles or [module.register_forward_hook(hook) for module, hook in self._hooks]

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _measure(self, layer: int, _module: Any, _inputs: Any, output: Any) -> None:
        tensor = first_tensor(output)
        if tensor is not None and tensor.is_floating_point() and not (tensor.is_sparse or tensor.is_nested):
            values = local(tensor)
            # Only fp16 lacks the range for a norm.
            norm = torch.linalg.vector_norm(values, dtype=torch.float32 if values.dtype == torch.float16 else None)
            self._on_output(layer, norm, values.numel())


class Jumps:
    """Compares one kind of norm with its recent peak in each layer."""

    def __init__(self, probe: str, layers: list[str]) -> None:
        self._probe, self._layers = probe, layers
        self._peaks: dict[int, float] = {}
        self._not_finite: set[int] = set()
        self._steps = 0

    def events(self, step: int, norms: dict[int, float]) -> list[Json]:
        """Outputs come in the order in which they were computed."""
        not_finite = [layer for layer, norm in norms.items() if not math.isfinite(norm)]
        fresh = [layer for layer in not_finite if layer not in self._not_finite]
        ratios = {layer: norm / self._peaks[layer] for layer, norm in norms.items()
                  if math.isfinite(norm) and norm > NOTABLE_RATIO * self._peaks.get(layer, 0) > 0}
        self._not_finite = set(not_finite)
        for layer, norm in norms.items():
            if math.isfinite(norm) and norm > 0:
                self._peaks[layer] = max(norm, PEAK_DECAY * self._peaks.get(layer, 0))
        self._steps += 1
        # Trouble flows forward through the outputs, and backward through the gradients.
        if fresh:
            layer, ratio = fresh[0] if self._probe == "output" else max(fresh), math.inf
        elif ratios and self._steps > WARMUP_STEPS:
            layer = next(iter(ratios)) if self._probe == "output" else max(ratios, key=ratios.__getitem__)
            ratio = ratios[layer]
        else:
            return []
        return [{"type": "anomaly", "step": step, "probe": self._probe, "layer": self._layers[layer], "place": layer,
                 "ratio": ratio}]
