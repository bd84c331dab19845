"""The client of a `shardscope serve` child. Each thread of each process has its own, so no call waits for another."""

import contextlib
import itertools
import json
import os
import subprocess
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any, cast

from ._errors import Error, FindingError, InputError

PROGRAM = os.path.join(os.path.dirname(__file__), "bin", "shardscope")
Json = dict[str, Any]


def _stop(process: "subprocess.Popen[bytes]", unanswered: set[int], buffer: int) -> None:
    """Waits until `serve` has removed what it was writing."""
    cancels = "".join(f'\n{{"version": 1, "type": "cancel", "id": {number}}}\n' for number in unanswered)
    process.communicate(cancels.encode())
    os.close(buffer)


class _Bar:
    """Shows a phase once it has taken a moment, in a terminal or a notebook."""

    def __init__(self) -> None:
        self._phase = ""
        self._bar: Any = None

    def show(self, progress: Json) -> None:
        if progress["phase"] != self._phase:
            from tqdm.auto import tqdm

            self.close()
            self._phase = progress["phase"]
            self._bar = tqdm(desc=self._phase, total=progress["total"] or None, unit="", unit_scale=True, leave=False,
                             delay=0.5, disable=None)
        self._bar.update(progress["done"] - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Session:
    def __init__(self) -> None:
        self.buffer = os.memfd_create("shardscope")
        # In a session of its own, it does not get the terminal's Ctrl-C, and can clean up when it is told to.
        self._process = subprocess.Popen([PROGRAM, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                         pass_fds=[self.buffer], start_new_session=True)
        self._requests, self._frames = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._numbers = itertools.count(1)
        self._unanswered: set[int] = set()
        self._answers: dict[int, Json] = {}
        self.close = weakref.finalize(self, _stop, self._process, self._unanswered, self.buffer)
        _sessions.add(self)

    def is_open(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def is_idle(self) -> bool:
        return not self._unanswered

    def send(self, operation: str, body: Json) -> int:
        number = next(self._numbers)
        frame = {"version": 1, "type": "request", "id": number, "operation": operation, "body": body}
        line = json.dumps(frame, allow_nan=False).encode() + b"\n"
        self._unanswered.add(number)
        self._requests.write(line)
        self._requests.flush()
        return number

    def wait(self, number: int) -> Json:
        with contextlib.closing(_Bar()) as bar:
            while number not in self._answers:
                line = self._frames.readline()
                if not line:
                    raise Error(f"shardscope serve has stopped, with the status {self._process.wait()}")
                frame = json.loads(line)
                if frame["type"] == "progress":
                    bar.show(frame["body"])
                elif frame["type"] != "hello":
                    # A request that is no valid frame is answered with the number 0.
                    self._answers[frame["id"] or number] = frame
        self._unanswered.discard(number)
        frame = self._answers.pop(number)
        if frame["type"] == "error":
            raise (InputError if frame["body"]["status"] == 2 else FindingError)(frame["body"]["message"])
        return cast(Json, frame["body"])

    def disown(self) -> None:
        """A forked child must not keep the pipes open, or its parent's `serve` would never end."""
        if self.close.detach():
            self._requests.close()
            self._frames.close()
            os.close(self.buffer)


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_local = threading.local()


def _disown_all() -> None:
    for each in list(_sessions):
        each.disown()


os.register_at_fork(after_in_child=_disown_all)


@contextlib.contextmanager
def session() -> Iterator[Session]:
    """Whatever is unanswered when the block ends, as after Ctrl-C, is cancelled."""
    current: Session | None = getattr(_local, "session", None)
    if current is None or not current.is_open():
        current = _local.session = Session()
    try:
        yield current
    finally:
        if not current.is_idle():
            current.close()


def call(operation: str, body: Json) -> Json:
    with session() as current:
        return current.wait(current.send(operation, body))


def call_once(operation: str, body: Json) -> Json:
    """Starts a `serve` for this call alone, which has the present environment and leaves no process behind."""
    own = Session()
    try:
        return own.wait(own.send(operation, body))
    finally:
        own.close()
