"""These functions start, steer and watch runs. All but `watch` are the commands of the same name."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from ._options import Path, absolute
from ._results import Layers, Runs, RunStatus, parsed
from ._session import call, call_once

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._watch.watcher import Watcher


class WatchOptions(TypedDict, total=False):
    run: Path | None
    every: int
    steps: int
    checkpoints: Path | None
    save: Callable[[int], Path | None] | None
    on_alert: str
    config: Mapping[str, Any] | None


class SlurmOptions(TypedDict, total=False):
    partition: str
    nodes: int
    gpus: int
    cpus: int
    time: str
    account: str


def _is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def watch(model: Any, optimizer: Any = None, **options: Unpack[WatchOptions]) -> Watcher:
    """Records the training of a model and its optimizer, a DeepSpeed engine, or a Trainer. Call it on every rank.

    `run` is the run's folder where `shardscope run` has not given one. The layers are sampled `every` so many steps, of
    `steps` in all. `save(step)` is called on every rank when a save is asked for, and may return the path.
    `checkpoints` is where the script saves. A shell runs `on_alert` for each alert. `config` has settings by which
    to tell this run from others.
    """
    from ._watch.watcher import Settings, Watcher, is_engine

    if _is_a(model, "transformers.trainer", "Trainer"):
        from ._watch.trainer_callback import TrainerCallback

        model.add_callback(for_trainer := TrainerCallback(**options))
        return for_trainer.watcher
    if _is_a(model, "lightning.pytorch", "Trainer") or _is_a(model, "pytorch_lightning", "Trainer"):
        from ._watch.lightning_callback import LightningCallback

        model.callbacks.insert(0, for_lightning := LightningCallback(**options))
        return for_lightning.watcher
    if optimizer is None and not is_engine(model):
        raise TypeError("watch takes a model and its optimizer, a DeepSpeed engine, or a trainer")
    watcher = Watcher(Settings(**options))
    watcher.start(model, optimizer)
    return watcher


def run(command: Sequence[Path] = (), *, out: Path, checkpoints: Path | None = None, restarts: int | None = None,
        resume: Path | None = None, ranks: int | None = None, chdir: Path | None = None, on_alert: str = "",
        slurm: SlurmOptions | None = None, copy_to: Path | None = None, detach: bool = False) -> RunStatus:
    """Starts a command as a run, and returns its status when it has ended. Ctrl-C leaves it running."""
    if isinstance(command, str):
        raise TypeError('the command is a list of words, such as ["torchrun", "train.py"]')
    folder = absolute(chdir or ".") if command or chdir else ""
    script = {"command": [os.fspath(word) for word in command], "folder": folder, "restarts": restarts,
              "checkpoints": os.fspath(checkpoints or "")}
    spec = {"out": absolute(out), "ranks": ranks, "slurm": slurm, "on_alert": on_alert, "script": script,
            "resume": absolute(resume) if resume else None, "copy_to": absolute(copy_to) if copy_to else ""}
    result = parsed(RunStatus, call_once("start_run", {"spec": spec}))
    while not detach and result.state == "running":
        time.sleep(0.5)
        result = status(out)
    return result


def status(run: Path) -> RunStatus:
    """Says how a run is doing. The result is true unless the run has failed."""
    return parsed(RunStatus, call("run_status", {"run": absolute(run)}))


def runs(folder: Path) -> Runs:
    """Lists the runs in a folder, with the settings in which they differ."""
    return parsed(Runs, call("runs", {"folder": absolute(folder)}))


def save(run: Path, *, wait: bool = True) -> RunStatus:
    """Makes a run save a checkpoint now."""
    return parsed(RunStatus, call("steer_run", {"run": absolute(run), "action": "save", "wait": wait}))


def stop(run: Path, *, force: bool = False, wait: bool = True) -> RunStatus:
    """Makes a run save and stop. With `force` it is killed without saving."""
    action = "kill" if force else "stop"
    return parsed(RunStatus, call("steer_run", {"run": absolute(run), "action": action, "wait": wait}))


def logs(run: Path, *, rank: int | None = None, attempt: int | None = None) -> str:
    """Returns the end of what a run's command, or one of its ranks, has printed."""
    return str(call("run_log", {"run": absolute(run), "rank": rank, "attempt": attempt})["text"])


def layers(run: Path, *, step: int | None = None) -> Layers:
    """Returns the last sample of a watched script's layers, up to `step`."""
    return parsed(Layers, call("run_layers", {"run": absolute(run), "step": step}))
