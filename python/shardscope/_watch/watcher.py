"""What `watch` returns: it joins the run, carries out `save` and `stop`, and tells how the script ended."""

from __future__ import annotations

import atexit
import json
import multiprocessing.util
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from .._options import Path, absolute
from .._session import Json, call_once
from .attach import EngineHooks, ModelHooks, OptimizerHooks
from .hooks import Guard, logger
from .journal import Journal
from .own_engine import OwnEngineHooks, OwnShards
from .recorder import Recorder, as_number
from .shards import Shards, unwrapped


@dataclass
class Settings:
    run: Path | None = None
    every: int = 50
    steps: int = 0
    checkpoints: Path | None = None
    save: Callable[[int], Path | None] | None = None
    on_alert: str = ""
    config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.every < 1:
            raise ValueError(f"every must be at least 1, not {self.every}")


def is_engine(model: Any, packages: tuple[str, ...] = ("deepspeed", "shardscope.torch")) -> bool:
    return any(name in sys.modules and isinstance(model, sys.modules[name].DeepSpeedEngine) for name in packages)


def _shards_of(model: Any, optimizer: Any) -> Shards:
    if not is_engine(model):
        return Shards(model, optimizer)
    if is_engine(model, ("shardscope.torch",)):
        return OwnShards(model)
    from .deepspeed_shards import DeepSpeedShards

    return DeepSpeedShards(model)


def _join(run: str, shards: Shards, settings: Settings) -> Json:
    config = json.loads(json.dumps({**(settings.config or {}), **shards.config()}, default=str), parse_constant=str)
    model = type(unwrapped(shards.model)).__name__.removeprefix("FSDP")
    script = {"ranks": shards.ranks, "steps": settings.steps, "on_gpus": shards.device.type == "cuda", "config": config,
              "description": ", ".join(filter(None, [model, config["optimizer"]["type"], shards.strategy()])),
              "checkpoints": absolute(settings.checkpoints) if settings.checkpoints else ""}
    attempt = os.environ.get("SHARDSCOPE_ATTEMPT")
    return call_once("join_run", {"run": run, "attempt": int(attempt) if attempt else None, "rank": shards.rank,
                                  "pid": os.getpid(), "script": script, "tensors": shards.names,
                                  "on_alert": settings.on_alert})


class Watcher:
    """Records a training run. If it cannot, it says why once and does nothing."""

    _active: Watcher | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.recorder: Recorder | None = None
        self._ending = "finished", ""
        self._exit_step: int | None = None
        self._refused: set[str] = set()

    def start(self, model: Any, optimizer: Any, count: Callable[[], int] | None = None,
              hooks_model: bool = True) -> None:
        """A trainer's callback gives `count`, and then ends the steps and carries out the requests itself."""
        if Watcher._active:
            Watcher._active.close()
        if is_engine(model, ("shardscope.torch",)):
            model.starts_watching = False
        run = os.environ.get("SHARDSCOPE_RUN") or self.settings.run
        if not run:
            return logger.warning("shardscope: nothing is watched without `shardscope run`, or run=DIR")
        try:
            self._attach(absolute(run), _shards_of(model, optimizer), count, hooks_model)
        except Exception as error:
            logger.warning("shardscope: nothing is watched, and training goes on: %s", error)
            self._ending = "stopped", f"watching failed: {error}"
            self.close()

    def _attach(self, run: str, shards: Shards, count: Callable[[], int] | None, hooks_model: bool) -> None:
        joined = _join(run, shards, self.settings)
        self._snapshots, self._checkpoints = os.path.join(run, "snapshots"), joined["checkpoints"]
        journal = Journal(joined, shards.rank, shards.ranks)
        self._engine: Any = getattr(shards, "engine", None)
        steps = count or (None if self._engine is None else lambda: self._engine.global_steps)
        recorder = self.recorder = Recorder(shards, journal, Guard(journal.warn), joined["layers"], self.settings.every,
                                            self.settings.steps, steps, joined["resume_step"])
        self._process, Watcher._active = os.getpid(), self
        poll = None if count else self.poll
        if self._engine:
            hooks = OwnEngineHooks if isinstance(shards, OwnShards) else EngineHooks
            hooks(recorder, ends_steps=not count, between_steps=poll)
        else:
            OptimizerHooks(recorder, None if count else self._after_step)
        if hooks_model:
            ModelHooks(recorder, probes_gradients=not self._engine, between_steps=None if self._engine else poll)
        recorder.guard.wrap(sys, "excepthook", self._on_exception)
        recorder.guard.wrap(sys, "exit", self._on_exit)
        # A process that multiprocessing has forked ends without atexit.
        atexit.register(self.close)
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def log(self, values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any) -> None:
        """Records numbers, or tensors without waiting for their device. Several values in one step are averaged."""
        if not self.recorder:
            return
        numbers = {}
        for name, value in {**(values or {}), **named}.items():
            try:
                numbers[str(name)] = as_number(value)
            except Exception:
                if name not in self._refused:
                    self._refused.add(name)
                    self.recorder.journal.warn(f"{name} is not logged, as it is no number")
        self.recorder.guard.run(self.recorder.log, numbers, step)

    def poll(self) -> None:
        """Saves or stops here, if that was asked for. Without this call, it happens as the next step begins."""
        if (action := self.request()) and self.saving(self._save) and action == "stop":
            self.stopped()
            self.close()
            raise SystemExit(0)

    def request(self) -> str | None:
        """Returns "save" or "stop" on all ranks at the same step, if either was asked for."""
        recorder = self.recorder
        if not recorder or recorder.record or (step := recorder.guard.run(recorder.steps_done)) is None:
            return None
        return recorder.journal.agreement.reach(step)

    def saving(self, save: Callable[[int], Path | None]) -> bool:
        """A save that fails leaves the script training, as stopping would lose its work."""
        assert self.recorder
        self.recorder.enter("save")
        start = time.monotonic()
        try:
            path = save(self.recorder.done)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # PyTorch's CheckpointException is no Exception.
            self.recorder.journal.agreement.decline(f"the script could not save, and trains on: {error}")
            return False
        self.saved(path, time.monotonic() - start)
        return True

    def saved(self, path: Path | None, seconds: float) -> None:
        if self.recorder:
            tag = absolute(path) if isinstance(path, str | os.PathLike) else ""
            self.recorder.journal.record("checkpoint", self.recorder.done, tag=tag, seconds=seconds,
                                         pause_seconds=seconds)
            self.recorder.enter("data")

    def stopped(self) -> None:
        self._ending = "stopped", "stopped on request"

    def _save(self, step: int) -> Path | None:
        assert self.recorder
        if self.settings.save:
            return self.settings.save(step)
        if self._engine:
            waits = {"background": False} if isinstance(self.recorder.shards, OwnShards) else {}
            self._engine.save_checkpoint(self._checkpoints, **waits)
            return os.path.join(self._checkpoints, f"global_step{step}")
        # We do not know the script's scheduler or data, so this is kept apart from what a restart resumes.
        from torch.distributed.checkpoint import save
        from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

        model, optimizer = self.recorder.shards.model, self.recorder.shards.optimizers[0]
        state = {"model": get_model_state_dict(model), "step": step}
        # For an optimizer without state, PyTorch would take a step to make some.
        if optimizer.state:
            state["optimizer"] = get_optimizer_state_dict(model, optimizer)
        folder = os.path.join(self._snapshots, f"step-{step}")
        save(state, checkpoint_id=folder)
        return folder

    def _after_step(self) -> None:
        assert self.recorder
        passes = self.recorder.current().passes
        self.recorder.end_step()
        # A script that never calls the model itself shows no start of its next step.
        if passes == 0:
            self.poll()

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._note_exception(error, trace)
        self.close()

    def _note_exception(self, error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._ending = "stopped", "interrupted"
        elif not isinstance(error, SystemExit):
            place = "".join(f" ({each.filename}, line {each.lineno})" for each in traceback.extract_tb(trace)[-1:])
            self._ending = "failed", f"{type(error).__name__}: {str(error)[:2000]}{place}"

    def _on_exit(self, status: object = None) -> None:
        if status and self.recorder:
            self._exit_step = self.recorder.done
            # PyTorch's `spawn` catches a rank's exception, and then exits.
            _, error, trace = sys.exc_info()
            self._ending = "failed", f"the script called exit({status!r})"
            if error:
                self._note_exception(error, trace)

    def close(self) -> None:
        """Ends the recording and removes the hooks. The end of the script does that too."""
        recorder, self.recorder = self.recorder, None
        if not recorder or os.getpid() != self._process:
            return
        state, message = self._ending
        if self._exit_step not in (None, recorder.done):
            state, message = "finished", ""
        if state == "finished" and recorder.done < self.settings.steps:
            state, message = "stopped", f"the script ended at step {recorder.done} of {self.settings.steps}"
        recorder.guard.run(recorder.end_forward)
        recorder.guard.run(recorder.seal)
        # A device that hangs must not keep the process from ending.
        deadline = time.monotonic() + 5
        while recorder.guard.run(recorder.has_passed_on_all) is False and time.monotonic() < deadline:
            time.sleep(0.01)
        recorder.guard.close()
        recorder.journal.close(recorder.done, state, message)
        atexit.unregister(self.close)
        Watcher._active = None

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None,
                 trace: TracebackType | None) -> None:
        if error:
            self._note_exception(error, trace)
        self.close()
