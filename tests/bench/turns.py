"""Trainers that take turns on the cores. A shared machine's speed drifts by a third within a minute, which would swamp
a difference of a tenth between runs made one after the other."""

import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise

import psutil

WARM_UP, TURN_SECONDS = 5, 2


class Trainer:
    """`ends` gives, for each independent loop, the times at which its steps have ended so far."""

    def __init__(self, command, ends):
        self.command, self.ends, self.turns = [str(word) for word in command], ends, []

    def start(self, stack):
        self.output = stack.enter_context(tempfile.TemporaryFile("w+"))
        self.process = stack.enter_context(psutil.Popen(self.command, stdout=self.output, stderr=subprocess.STDOUT))
        stack.callback(self.send, signal.SIGCONT)
        while self.steps_done() < WARM_UP:
            if self.process.poll() is not None:
                self.finish()
            time.sleep(0.2)
        self.send(signal.SIGSTOP)

    def steps_done(self):
        return max(map(len, self.ends()), default=0)

    def send(self, number):
        for process in [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def take_turn(self):
        self.send(signal.SIGCONT)
        start = time.time()
        time.sleep(TURN_SECONDS)
        self.turns.append((start, time.time()))
        self.send(signal.SIGSTOP)

    def finish(self):
        self.send(signal.SIGCONT)
        if self.process.wait() != 0:
            self.output.seek(0)
            sys.exit(f"{' '.join(self.command)} failed:\n{self.output.read()[-3000:]}")

    def step_seconds(self):
        """Of the steps that lie within one turn."""
        steps = [step for ends in self.ends() for step in pairwise(ends)]
        return [end - begin for begin, end in steps if any(a <= begin and end <= b for a, b in self.turns)]


def take_turns(trainers, steps):
    """Until one of them is near the end of its `steps`. Each then finishes alone."""
    with ExitStack() as stack:
        for trainer in trainers:
            trainer.start(stack)
        while max(trainer.steps_done() for trainer in trainers) < 0.85 * steps:
            # In a fixed order, what one leaves the system to clean up would always hit the same other one.
            for trainer in random.sample(trainers, len(trainers)):
                trainer.take_turn()
        for trainer in trainers:
            trainer.finish()
    return [trainer.step_seconds() for trainer in trainers]
