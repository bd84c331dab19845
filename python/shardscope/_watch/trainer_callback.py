"""The callback for the Hugging Face Trainer."""

from __future__ import annotations

import dataclasses
import os
import time
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor

from .hooks import find_caller, logger
from .recorder import as_number
from .watcher import Settings, Watcher, is_engine

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._runs import WatchOptions

# We record these at every step ourselves, or they are no curves.
PASSED_OVER = ("loss", "learning_rate", "grad_norm", "total_flos", "train_loss", "train_runtime",
               "train_samples_per_second", "train_steps_per_second")


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Watches a Trainer. Without `shardscope run` or `run`, the run's folder is `shardscope` in the output folder."""

    def __init__(self, **options: Unpack[WatchOptions]) -> None:
        self._settings = Settings(**options)
        self.watcher = Watcher(self._settings)
        self._loss: Tensor | float = 0.0
        self._asked_at: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A callback is given neither each step's loss nor DeepSpeed's engine.
        trainer = find_caller(transformers.Trainer, 10)
        if trainer is None:
            return logger.warning("shardscope: nothing is watched, as no Trainer calls the callback")
        # Texts are left out, as one of them is a token.
        numbers = {name: value for name, value in vars(args).items()
                   if isinstance(value, int | float) and not name.startswith("_") and name != "local_rank"}
        self.watcher.settings = dataclasses.replace(
            self._settings, run=self._settings.run or os.path.join(args.output_dir, "shardscope"),
            checkpoints=args.output_dir, steps=state.max_steps, config={**numbers, **(self._settings.config or {})})
        model = trainer.model_wrapped if is_engine(trainer.model_wrapped) else trainer.model
        self.watcher.start(model, trainer.optimizer, count=lambda: int(trainer.state.global_step))
        if recorder := self.watcher.recorder:
            recorder.guard.run(recorder.steps_done)
            recorder.guard.wrap(trainer, "training_step", after=self._add_loss)

    def _add_loss(self, loss: Tensor) -> None:
        """The Trainer has scaled the losses of a step's batches so that they add up."""
        self._loss = self._loss + as_number(loss)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if recorder := self.watcher.recorder:
            recorder.guard.run(recorder.current)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if recorder := self.watcher.recorder:
            self.watcher.log(loss=self._loss)
            self._loss = 0.0
            recorder.guard.run(recorder.end_step)
        if action := self.watcher.request():
            control.should_save, self._asked_at = True, time.monotonic()
            if action == "stop":
                control.should_training_stop = True
                self.watcher.stopped()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._asked_at is not None:
            folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            self.watcher.saved(folder, time.monotonic() - self._asked_at)
            self._asked_at = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        recorder = self.watcher.recorder
        # Only the Trainer has the norm over FSDP's shards.
        wanted = ("grad_norm",) if recorder and recorder.shards.strategy().startswith("FSDP") else ()
        self.watcher.log({"val_loss" if name == "eval_loss" else name: value for name, value in logs.items()
                          if isinstance(value, int | float) and (name not in PASSED_OVER or name in wanted)})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.watcher.close()
