"""Everything of ours that runs inside the user's training goes through a guard, so that no fault of ours reaches it."""

import collections
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")
logger = logging.getLogger("shardscope")
MOST_FAULTS = 3


class Guard:
    """A part that fails a few times is given up, and the other parts go on."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._faults: collections.Counter[str] = collections.Counter()
        self._undo: list[Callable[[], object]] = []
        self.closed = False

    def run(self, action: Callable[..., T], *arguments: Any, **keywords: Any) -> T | None:
        name = action.__qualname__
        if self.closed or self._faults[name] >= MOST_FAULTS:
            return None
        try:
            return action(*arguments, **keywords)
        except Exception as error:
            self._faults[name] += 1
            if self._faults[name] == 1:
                self._report(f"watching failed in {name}, and training goes on without that: {error!r}")
            return None

    def hook(self, register: Callable[..., Any], action: Callable[..., Any], **options: Any) -> None:
        self._undo.append(register(Hook(self, action), **options).remove)

    def wrap(self, owner: Any, method: str, before: Callable[..., None] | None = None,
             after: Callable[[Any], None] | None = None) -> None:
        """`before` gets the method's arguments, and `after` its result."""
        original = getattr(owner, method)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            if before:
                self.run(before, *arguments, **keywords)
            result = original(*arguments, **keywords)
            if after:
                self.run(after, result)
            return result

        def unwrap() -> None:
            # Whoever has wrapped it after us still calls our wrapper, which by now does nothing.
            if getattr(owner, method) is wrapped:
                setattr(owner, method, original)

        setattr(owner, method, wrapped)
        self._undo.append(unwrap)

    def on_close(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def close(self) -> None:
        self.closed = True
        while self._undo:
            self._undo.pop()()


class Hook:
    def __init__(self, guard: Guard, action: Callable[..., Any]) -> None:
        self._guard, self._action = guard, action

    def __call__(self, *arguments: Any) -> Any:
        # Compiled code must stay what it would be without us.
        if torch.compiler.is_compiling():
            return None
        return self._guard.run(self._action, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a hook that does nothing, and needs only the standard library to load."""
        return functools.partial, (logger.log, logging.NOTSET)


def find_caller(kind: type[T], depth: int) -> T | None:
    """Returns the object of that class whose method is calling, for libraries that do not hand themselves over."""
    frame = sys._getframe(1)
    while frame.f_back and depth > 0:
        frame, depth = frame.f_back, depth - 1
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
    return None
