"""At ZeRO stage 3, these hooks tell the engine which block is running."""

import functools
from typing import Any

import torch

from ._parts import Parts


class _Parameters(dict[str, Any]):
    """Notices when a forward pass takes a block's parameter without calling that block."""

    def __init__(self, parameters: dict[str, Any], gathering: "Gathering", block: int) -> None:
        super().__init__(parameters)
        self._gathering, self._block = gathering, block

    def __getitem__(self, name: str) -> Any:
        if (calls := self._gathering.calls) and calls[-1] != self._block:
            self._gathering.hold(self._block)
        return super().__getitem__(name)


class Gathering:
    def __init__(self, parts: Parts, engine: Any) -> None:
        self._engine = engine
        self.owner: object = None
        # Each module that is running has its block here, or else that of its caller.
        self.calls: list[int | None] = []
        self._hooks: list[Any] = []
        self._watched: list[Any] = []
        if engine.stage < 3:
            return
        blocks = {module: number for number, module in enumerate(parts.blocks.values())}
        inside = {each: number for module, number in blocks.items() for each in module.modules()}
        for module in parts.module.modules():
            if module in blocks or module not in inside:
                block = blocks.get(module)
                self._hooks += [
                    module.register_forward_pre_hook(functools.partial(self._enter, block), prepend=True),
                    module.register_forward_hook(functools.partial(self._leave, block), always_call=True)]
            if module in inside and module._parameters:
                module._parameters = _Parameters(module._parameters, self, inside[module])
                self._watched.append(module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hold(self, block: int) -> None:
        self._engine.hold(block)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, block: int | None, *_: Any) -> None:
        self.calls.append(self.calls[-1] if block is None and self.calls else block)
        if len(self.calls) == 1:
            self._engine.begin_forward()
        if block is not None:
            self._engine.enter(block)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, block: int | None, *_: Any) -> None:
        self.calls.pop()
        if block is not None:
            self._engine.leave()

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for module in self._watched:
            module._parameters = dict(module._parameters.items())
        self._hooks, self._watched = [], []
