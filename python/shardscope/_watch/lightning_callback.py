"""The callback for Lightning."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .recorder import as_number
from .watcher import Settings, Watcher, is_engine

# The two packages have a class each, and a trainer takes only its own.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._runs import WatchOptions


class LightningCallback(Callback):  # type: ignore[misc]
    """Watches a Lightning trainer, and its first optimizer."""

    def __init__(self, **options: Unpack[WatchOptions]) -> None:
        self._settings = Settings(**options)
        self.watcher = Watcher(self._settings)
        self._loss: Tensor | float | None = None
        self._validating: dict[str, bool] = {}
        self._is_first_step = True

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._saves = os.fspath(self._settings.checkpoints or getattr(trainer.checkpoint_callback, "dirpath", None)
                                or os.path.join(trainer.default_root_dir, "checkpoints"))
        self.watcher.settings = dataclasses.replace(
            self._settings, run=self._settings.run or os.path.join(trainer.default_root_dir, "shardscope"),
            checkpoints=self._saves, steps=self._settings.steps or max(0, trainer.max_steps))
        self.watcher.start(trainer.strategy.model, trainer.optimizers[0], count=lambda: int(trainer.global_step),
                           hooks_model=False)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if recorder := self.watcher.recorder:
            recorder.guard.run(recorder.begin_forward, batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if recorder := self.watcher.recorder:
            recorder.guard.run(recorder.end_forward)
            recorder.guard.run(recorder.enter, "backward")

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if (recorder := self.watcher.recorder) and not is_engine(trainer.strategy.model):
            recorder.guard.run(recorder.end_backward)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if not (recorder := self.watcher.recorder):
            return
        recorder.guard.run(self._end_batch, trainer, outputs)
        if (action := self.watcher.request()) and self.watcher.saving(lambda step: self._save(trainer, step)):
            if action == "stop":
                # Lightning would train on until these are reached.
                trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
                trainer.should_stop = True
                self.watcher.stopped()

    def _end_batch(self, trainer: Any, outputs: Any) -> None:
        recorder = self.watcher.recorder
        assert recorder
        recorder.end_forward()
        # Lightning has scaled the losses of a step's batches so that they add up.
        if (loss := outputs.get("loss") if isinstance(outputs, dict) else outputs) is not None:
            self._loss = as_number(loss) + (0.0 if self._loss is None else self._loss)
        if trainer.global_step != recorder.done:
            self.watcher.log({} if self._loss is None else {"loss": self._loss})
            self._loss = None
            # Lightning reads its metrics at these steps anyway.
            if trainer.global_step % max(1, trainer.log_every_n_steps) == 0 or self._is_first_step:
                self._is_first_step = False
                self._log_metrics(trainer, validating=False)
            recorder.end_step()

    def _log_metrics(self, trainer: Any, validating: bool) -> None:
        """Lightning keeps the last value of every metric, so each name is logged in the loop that first gave it."""
        self.watcher.log({name: value for name, value in trainer.callback_metrics.items()
                          if name != "loss" and self._validating.setdefault(name, validating) == validating})

    def _save(self, trainer: Any, step: int) -> str:
        path = os.path.join(self._saves, f"step={step}.ckpt")
        trainer.save_checkpoint(path)
        return path

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if recorder := self.watcher.recorder:
            recorder.guard.run(recorder.enter, "validate")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if recorder := self.watcher.recorder:
            recorder.guard.run(self._log_metrics, trainer, True)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.watcher.__exit__(type(exception), exception, exception.__traceback__)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.watcher.close()
