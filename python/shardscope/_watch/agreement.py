"""The ranks agree on the step at which to save or stop, through their heartbeats and with no collective.

Rank 0 takes a request and opens a ballot. Each rank promises not to pass its next step until that is decided, and
rank 0 decides on the latest of the promised steps. A thread makes the promise, so a rank that waits in a collective
for one that has already paused can still make its own. Either all ranks act at one step, or none does.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .._session import Json

# Rank 0 gives up long before the others do, so none has gone on when it decides.
LEADER_SECONDS, FOLLOWER_SECONDS = 20, 90
DECLINED = -1


@dataclass
class Ballot:
    number: str
    action: str
    promise: int
    opened: float
    step: int | None = None


class Agreement:
    def __init__(self, folder: str, rank: int, ranks: int, warn: Callable[[str], None]) -> None:
        self._folder, self._rank, self._ranks, self._warn = folder, rank, ranks, warn
        self._changed = threading.Condition()
        self._passed = -1
        self._ballot: Ballot | None = None
        self._last_number = ""
        self._promises: dict[int, int] = {}
        # A rank may read a decision only after the next ballot has opened.
        self._decisions: dict[str, int] = {}

    def reach(self, step: int) -> str | None:
        """The training thread calls this between steps. Returns "save" or "stop" at the agreed one."""
        with self._changed:
            if step == self._passed:
                return None
            ballot = self._ballot
            if ballot and step >= ballot.promise:
                self._changed.wait_for(lambda: ballot.step is not None, FOLLOWER_SECONDS)
                ballot.step = DECLINED if ballot.step is None else ballot.step
            self._passed = step
            if not ballot or ballot.step is None or step < ballot.step:
                return None
            self._ballot = None
            return None if ballot.step == DECLINED else ballot.action

    def position(self) -> Json:
        """Returns what the heartbeat tells the other ranks."""
        ballot = self._ballot
        asked = {"ballot": ballot.number, "action": ballot.action, "promise": ballot.promise} if ballot else {}
        return asked | ({"decisions": dict(self._decisions)} if self._decisions else {})

    def decline(self, reason: str) -> None:
        self._warn(reason)
        with contextlib.suppress(OSError):
            os.remove(os.path.join(self._folder, "stopping"))
        with contextlib.suppress(OSError):
            with open(os.path.join(self._folder, f"declined.{self._rank}"), "w", encoding="utf-8") as file:
                file.write(reason)
            os.replace(file.name, os.path.join(self._folder, "declined"))

    def take_part(self, publish: Callable[[], None]) -> None:
        """The journal's thread calls this several times a second. `publish` writes the heartbeat."""
        if self._rank == 0:
            self._lead(publish)
        else:
            self._follow()

    def _heartbeat_of(self, rank: int) -> Json:
        try:
            with open(os.path.join(self._folder, f"rank-{rank}.pulse"), "rb") as file:
                return dict(json.load(file))
        except (OSError, ValueError):
            return {}

    def _open(self, number: str, action: str) -> Ballot:
        with self._changed:
            self._last_number = number
            self._ballot = Ballot(number, action, self._passed + 1, time.monotonic())
            return self._ballot

    def _settle(self, ballot: Ballot, step: int) -> None:
        with self._changed:
            ballot.step = step if ballot.step is None else ballot.step
            if ballot.step == DECLINED and self._ballot is ballot:
                self._ballot = None
            self._changed.notify_all()

    def _take_request(self) -> Ballot | None:
        for action in ("save", "stop"):
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(self._folder, f"{action}.request"))
                ballot = self._open(str(time.time_ns()), action)
                self._promises = {0: ballot.promise}
                return ballot
        return None

    def _lead(self, publish: Callable[[], None]) -> None:
        ballot = self._ballot or self._take_request()
        if not ballot or ballot.step is not None:
            return
        late = time.monotonic() - ballot.opened > LEADER_SECONDS
        for rank in set(range(self._ranks)) - set(self._promises):
            if (heartbeat := self._heartbeat_of(rank)).get("ballot") == ballot.number:
                self._promises[rank] = heartbeat["promise"]
        missing = sorted(set(range(self._ranks)) - set(self._promises))
        if missing and not late:
            return
        step = DECLINED if late else max(self._promises.values())
        self._decisions = dict([*self._decisions.items()][-3:]) | {ballot.number: step}
        try:
            publish()
        except OSError:
            step = self._decisions[ballot.number] = DECLINED
        self._settle(ballot, step)
        if step == DECLINED:
            cause = f"rank {missing[0]} did not answer" if missing else "the run's folder is too slow or full"
            self.decline(f"the ranks could not agree to {ballot.action}: {cause}. Each must call shardscope.watch, "
                         "and see the run's folder.")

    def _follow(self) -> None:
        leader = self._heartbeat_of(0)
        decisions, ballot = leader.get("decisions", {}), self._ballot
        if ballot and ballot.step is None and (ballot.number in decisions or leader.get("phase") == "end"):
            self._settle(ballot, decisions.get(ballot.number, DECLINED))
        number = leader.get("ballot")
        if not self._ballot and number and number != self._last_number and number not in decisions:
            self._open(number, leader["action"])
