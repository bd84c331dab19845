"""A module as the engine sees it: its parameters, the buffers that it saves, and its blocks."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LISTS = (nn.ModuleList, nn.Sequential)


def _blocks_in(module: Any) -> Iterator[Any]:
    """Layers are the members of the outermost lists. Ranks call different experts, so those are no blocks."""
    for name, child in module.named_children():
        if isinstance(module, LISTS) and not isinstance(child, LISTS):
            if next(child.parameters(), None) is not None:
                yield child
        elif not name.endswith("experts"):
            yield from _blocks_in(child)


class Parts:
    def __init__(self, module: Any, blocks: Iterable[Any] | None = None) -> None:
        self.module = module
        self.groups: list[list[str]] = []
        chosen = set(_blocks_in(module) if blocks is None else blocks)
        self.blocks: dict[str, Any] = {}
        for name, each in module.named_modules():
            if type(each).get_extra_state is not nn.Module.get_extra_state:
                raise InputError(f"{name or 'the model'} has an extra state, which the engine could not save")
            if name and each in chosen and not name.startswith(tuple(self.blocks)):
                self.blocks[f"{name}."] = each
        for name, each in self.parameters():
            if each.is_meta or type(each.data) is not torch.Tensor or nn.parameter.is_lazy(each):
                raise InputError(f"{name} is no plain tensor with values; give the model as it is before any wrapper")

    def parameters(self) -> list[tuple[str, Any]]:
        return list(self.module.named_parameters(remove_duplicate=False))

    def buffers(self) -> list[tuple[str, Any]]:
        return [(f"{prefix}.{name}".lstrip("."), buffer)
                for prefix, module in self.module.named_modules(remove_duplicate=False)
                for name, buffer in module._buffers.items()
                if buffer is not None and name not in module._non_persistent_buffers_set]

    def place_buffers(self, device: Any, precision: str, dtype: Any = None) -> None:
        """Buffers keep their type, as rotary frequencies must. A norm's statistics need that of its weights."""
        for module in self.module.modules():
            wanted = dtype or (DTYPES[precision] if isinstance(module, nn.modules.batchnorm._NormBase) else None)
            for buffer in module.buffers(recurse=False):
                buffer.data = buffer.to(device, wanted if buffer.is_floating_point() else None)
