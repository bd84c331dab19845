"""These functions tell a recorder of a step's phases, from hooks on the model and on the optimizer or engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .device import AFTER_BACKWARD
from .hooks import find_caller
from .recorder import Recorder, as_number

if TYPE_CHECKING:
    from .deepspeed_shards import DeepSpeedShards


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class ModelHooks:
    def __init__(self, recorder: Recorder, probes_gradients: bool, between_steps: Callable[[], None] | None) -> None:
        self._recorder, self._probes_gradients, self._between_steps = recorder, probes_gradients, between_steps
        self._training = self._in_backward = False
        model, guard = recorder.shards.model, recorder.guard
        # FSDP gathers parameters in a hook of its own, and a save must come before that.
        guard.hook(model.register_forward_pre_hook, self._before_forward, prepend=True, with_kwargs=True)
        guard.hook(model.register_forward_hook, self._after_forward, always_call=True)

    def _before_forward(self, model: Any, arguments: Any, keywords: Any) -> None:
        # A model that is recomputed as a whole is called again during its backward pass.
        if model is not self._recorder.shards.model or _is_capturing() or torch._C._current_graph_task_id() != -1:
            return
        if not torch.is_grad_enabled():
            return self._recorder.enter("validate")
        if self._between_steps and self._recorder.record is None:
            self._between_steps()
        self._training, self._in_backward = True, False
        self._recorder.begin_forward(keywords if "input_ids" in keywords else [*arguments, keywords])

    def _after_forward(self, _model: Any, _arguments: Any, output: Any) -> None:
        if not self._training:
            return
        self._training = False
        self._recorder.end_forward()
        loss = output.get("loss") if isinstance(output, dict) else output
        if isinstance(loss, Tensor) and loss.dim() == 0 and self._probes_gradients:
            self._recorder.current().found_losses.append(as_number(loss))
        for each in tree_leaves(output):
            if isinstance(each, Tensor) and each.grad_fn is not None:
                each.grad_fn.register_prehook(lambda _: self._recorder.guard.run(self._before_backward))

    def _before_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._recorder.enter("backward")
            # DDP and FSDP finish their reductions in callbacks too, and one that a callback adds comes last.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(lambda: self._recorder.guard.run(self._after_backward)))

    def _after_backward(self) -> None:
        self._in_backward = False
        self._recorder.end_backward() if self._probes_gradients else self._recorder.enter(AFTER_BACKWARD)


class OptimizerHooks:
    def __init__(self, recorder: Recorder, after_step: Callable[[], None] | None) -> None:
        self._recorder, self._after_step = recorder, after_step
        self._updating = False
        optimizer, guard = recorder.shards.optimizers[0], recorder.guard
        guard.hook(optimizer.register_step_pre_hook, self._before_step)
        guard.hook(optimizer.register_step_post_hook, self._on_step_done)
        if after_step:
            guard.hook(optimizer.register_load_state_dict_post_hook, recorder.start_again)

    def _before_step(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            return self._begin(optimizer)

        def closure_then_begin() -> Any:
            loss = closure()
            self._recorder.guard.run(self._begin, optimizer)
            return loss

        if "closure" in keywords:
            return arguments, keywords | {"closure": closure_then_begin}
        return (arguments[0], closure_then_begin, *arguments[2:]), keywords

    def _begin(self, optimizer: Any) -> None:
        recorder = self._recorder
        # PyTorch's checkpointing makes an optimizer's state by a step with no learning rate, which is no real one.
        only_makes_state = recorder.record is None and not optimizer.state and all(
            float(group["lr"]) == 0 for group in optimizer.param_groups)
        # A subclass's step calls that of its base, and L-BFGS calls its closure many times.
        if only_makes_state or _is_capturing() or (self._updating and recorder.record and "lr" in recorder.record.own):
            return
        self._updating = True
        recorder.begin_step()
        own = recorder.current().own
        if (scaler := find_caller(torch.amp.GradScaler, 10)) and scaler.is_enabled():
            own["loss_scale"] = as_number(scaler._scale)
        if (overflow := getattr(optimizer, "found_inf", None)) is not None:
            own["skipped"] = as_number(overflow)
        recorder.guard.run(recorder.probe_gradients_if_changed)
        recorder.guard.run(recorder.before_update, optimizer)

    def _on_step_done(self, optimizer: Any, *_: Any) -> None:
        if self._updating:
            self._updating = False
            self._recorder.guard.run(self._recorder.after_update, optimizer)
            if self._after_step:
                self._after_step()


class EngineHooks:
    def __init__(self, recorder: Recorder, ends_steps: bool, between_steps: Callable[[], None] | None) -> None:
        self._recorder, self._ends_steps, self._between_steps = recorder, ends_steps, between_steps
        self._shards = cast("DeepSpeedShards", recorder.shards)
        engine, guard = self._shards.engine, recorder.guard
        for optimizer in self._shards.optimizers:
            guard.hook(optimizer.register_step_pre_hook, recorder.before_update)
            guard.hook(optimizer.register_step_post_hook, recorder.after_update)
        guard.wrap(engine, "backward", self._before_backward, self._after_backward)
        guard.wrap(engine, "_take_model_step", self._before_step, self._after_step)
        guard.wrap(engine, "train_batch" if hasattr(engine, "train_batch") else "step", after=self._after_call)

    def _before_backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        self._recorder.current().found_losses.append(as_number(loss))
        self._recorder.enter("backward")

    def _after_backward(self, _: Any) -> None:
        self._recorder.enter(AFTER_BACKWARD)

    def _before_step(self, *_: Any, **__: Any) -> None:
        self._recorder.begin_step()
        if (scale := self._shards.loss_scale()) is not None:
            self._recorder.current().own["loss_scale"] = scale
        self._recorder.probe_gradients()

    def _after_step(self, _: Any) -> None:
        engine, own = self._shards.engine, self._recorder.current().own
        own["skipped"] = not engine.was_step_applied()
        # DeepSpeed gives -1 for a norm that is not finite, and 0 where it takes none.
        if isinstance(norm := engine.get_global_grad_norm(), Tensor):
            own["grad_norm"] = torch.where(norm < 0, torch.nan, as_number(norm)).reshape(())
        elif norm:
            own["grad_norm"] = float(norm) if norm > 0 else torch.nan
        if self._ends_steps:
            self._recorder.end_step()

    def _after_call(self, _: Any) -> None:
        if self._between_steps and self._recorder.record is None:
            self._between_steps()
