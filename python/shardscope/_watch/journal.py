"""A rank's side of the run's folder. A thread does all the writing, so a full or hung disk never reaches training."""

import collections
import contextlib
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from .._session import Json
from .agreement import Agreement
from .hooks import logger

# Each write of the heartbeat covers all of the last one, and needs no new room on the disk.
HEARTBEAT_BYTES = 1024
MOST_WAITING = 10_000
FILES = {"layers": "layers.jsonl", "anomaly": "anomalies.jsonl"}


def _plain(value: Any) -> Any:
    """JSON has no NaN, so those go as strings. Nine digits hold any fp32 number."""
    if isinstance(value, float):
        return float(f"{value:.9g}") if math.isfinite(value) else str(value)
    return [_plain(each) for each in value] if isinstance(value, list) else value


def _collectives_entered() -> int:
    with contextlib.suppress(Exception):
        return int(dist.group.WORLD._get_sequence_number_for_group())
    return 0


class Journal:
    """The training thread sets `step`, `phase`, `progress` and `patience` for the heartbeat, and counts `ticks`."""

    def __init__(self, joined: Json, rank: int, ranks: int) -> None:
        self.step, self.phase, self.progress, self.ticks, self.patience = 0, "start", 0, 0, 30.0
        self._attempt = joined["attempt"]
        self._prefix = os.path.join(joined["folder"], f"rank-{rank}.")
        self._process = {"host": joined["host"], "pid": os.getpid(), "started": joined["process_started"]}
        self.agreement = Agreement(joined["folder"], rank, ranks, self.warn)
        self._trainer = threading.get_ident()
        self._waiting: collections.deque[tuple[float, Callable[[], Iterable[Json]]]] = collections.deque()
        self._held: list[Json] = []
        self._torn: set[str] = set()
        self._complained = False
        self._untold_loss = ""
        self._seen, self._moved, self._stack_written = -1, time.monotonic(), 0.0
        self._pulse, self._beat_at, self._beats = "", 0.0, 0
        self._closing = threading.Event()
        # Many ranks read one file to learn of requests, so they do that less often.
        self._thread = threading.Thread(target=self._work, args=(max(0.2, ranks / 1000),), name="shardscope",
                                        daemon=True)
        self._thread.start()

    def record(self, kind: str, step: int, **fields: Any) -> None:
        self.record_later(lambda: [{"type": kind, "step": step, **fields}])

    def record_later(self, make: Callable[[], Iterable[Json]], at: float | None = None) -> None:
        """The journal's thread calls `make` for the events."""
        if len(self._waiting) < MOST_WAITING:
            self._waiting.append((at or time.time(), make))

    def warn(self, message: str) -> None:
        logger.warning("shardscope: %s", message)
        self.record("log", self.step, severity="warning", message=message)

    def close(self, step: int, state: str, message: str) -> None:
        self.record("end", step, state=state, message=message)
        self._closing.set()
        self._thread.join(10)

    def _work(self, interval: float) -> None:
        while not self._closing.wait(interval):
            self._try(self._write_events)
            self._try(lambda: self.agreement.take_part(self._beat))
            self._try(self._beat)
        self._try(self._write_events)
        self.phase = "end"
        self._try(self._beat)

    def _try(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self._complained:
                self._complained = True
                self._untold_loss = f"some records are lost, and training goes on: {error!r}"
                logger.warning("shardscope: %s", self._untold_loss)

    def _write_events(self) -> None:
        events, self._held = self._held, []
        for _ in range(len(self._waiting)):
            at, make = self._waiting.popleft()
            events += (self._stamped(at, event) for event in make())
        # A script often logs its loss just after the step, and the step's event should have it.
        steps = {event["step"]: event for event in events if event["type"] == "step"}
        for event in events:
            if event["type"] == "scalars" and event["step"] in steps and "loss" in event["names"]:
                place = event["names"].index("loss")
                del event["names"][place]
                steps[event["step"]]["loss"] = event["values"].pop(place)
        while events and time.time() - events[-1]["time"] < 0.05 and not self._closing.is_set():
            self._held.insert(0, events.pop())
        # A full disk loses this warning too, so it goes with every write until one succeeds.
        if self._untold_loss:
            events.insert(0, self._stamped(time.time(), {"type": "log", "step": self.step, "severity": "warning",
                                                         "message": self._untold_loss}))
        lines = collections.defaultdict(list)
        for event in events:
            if event.get("names", True):
                record = {key: value if key == "time" else _plain(value) for key, value in event.items()
                          if value is not None}
                lines[FILES.get(event["type"], "jsonl")].append(json.dumps(record, separators=(",", ":")) + "\n")
        for ending, text in lines.items():
            self._append(ending, "".join(text))
            if ending == "jsonl":
                self._untold_loss = ""

    def _stamped(self, at: float, event: Json) -> Json:
        return {"v": 1, "attempt": self._attempt, "time": round(at, 3), **event}

    def _append(self, ending: str, text: str) -> None:
        # A write that failed may have left half a line.
        start = "\n" if ending in self._torn else ""
        self._torn.add(ending)
        with open(self._prefix + ending, "a", encoding="ascii") as file:
            file.write(start + text)
        self._torn.remove(ending)

    def _beat(self) -> None:
        now = time.monotonic()
        if self._seen != self.ticks:
            self._seen, self._moved = self.ticks, now
        idle = now - self._moved
        if idle > self.patience / 2 and now - self._stack_written > 2:
            self._stack_written = now
            self._try(self._write_stack)
        state = {"process": self._process, "step": self.step, "phase": self.phase, "progress": self.progress,
                 "collectives": _collectives_entered() if idle > 1 else 0, "patience": round(self.patience, 1),
                 **self.agreement.position()}
        pulse = json.dumps(state)
        if pulse == self._pulse and now - self._beat_at < 1:
            return
        self._beats += 1
        # NFS shows a file's new content to other hosts once it is closed.
        with open(self._prefix + "pulse", "r+b", buffering=0) as file:
            state |= {"beats": self._beats, "idle": round(idle, 1)}
            file.write(json.dumps(state).ljust(HEARTBEAT_BYTES).encode())
        self._pulse, self._beat_at = pulse, now

    def _write_stack(self) -> None:
        if frame := sys._current_frames().get(self._trainer):
            with open(self._prefix + "stack.partial", "w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(traceback.format_stack(frame, 60))
            os.replace(file.name, self._prefix + "stack")
