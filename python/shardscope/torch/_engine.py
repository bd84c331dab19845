"""The engine under DeepSpeed's names. All the training happens in C++."""

import atexit
import contextlib
import json
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from .._errors import InputError, ShardscopeWarning
from .._options import Path, absolute
from .._runs import watch
from .._session import Json
from ._gathering import Gathering
from ._launch import local_device
from ._library import native
from ._optimizer import SETTINGS, ConfigScheduler, Optimizer, adopt_groups, read_settings, section_of, write_settings
from ._parts import DTYPES, Parts
from ._saved_state import model_files, pack, random_state, restore_random_state, unpack

# A checkpoint has these keys of its own beside the script's.
RESERVED = {"module", "optimizer", "lr_scheduler", "global_steps", "global_samples", "skipped_steps", "ds_config",
            "param_shapes", "buffer_names", "shared_params", "dp_world_size", "mp_world_size"}

# A parameter can be in only one engine, which is found here by the parameter's id.
_owners: weakref.WeakValueDictionary[int, "Engine"] = weakref.WeakValueDictionary()


class Engine(torch.nn.Module):  # type: ignore[misc]
    """Call it as the model, and then call `backward` and `step` for every micro-batch."""

    def __init__(self, module: Any, config: Json, optimizer: Any = None, model_parameters: Iterable[Any] | None = None,
                 lr_scheduler: Any = None, blocks: Iterable[Any] | None = None) -> None:
        super().__init__()
        for earlier in {_owners.get(id(each)) for each in module.parameters()}:
            if earlier:
                earlier.destroy()
        self.module, self.config, self.training_dataloader = module, config, None
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.dp_world_size, self.local_rank = self.world_size, int(os.environ.get("LOCAL_RANK", 0))
        self.device = local_device()
        self.micro_steps = 0
        self.parts = Parts(module, blocks)
        given = None if model_parameters is None else list(model_parameters)
        if callable(optimizer):
            optimizer = optimizer(list(module.parameters()) if given is None else given)
        self._start(optimizer, given, lr_scheduler is not None)
        if callable(lr_scheduler):
            lr_scheduler = lr_scheduler(self.optimizer)
        self.lr_scheduler: Any = lr_scheduler or (ConfigScheduler(self.optimizer) if self._follows_config else None)
        self._boundary: bool | None = None
        self._passes = 0
        # These are for `watch`, which can ask for a step's diagnostics and is told of each checkpoint.
        self.last_step: Json = {}
        self.diagnoses = self.starts_watching = False
        self.on_saved: Callable[[int, str, float, float], None] = lambda *_: None
        _owners.update({id(each): self for each in module.parameters()})

    def _start(self, optimizer: Any, given: list[Any] | None, has_scheduler: bool) -> None:
        config = json.loads(json.dumps(self.config))
        if optimizer is not None:
            config["optimizer"] = section_of(optimizer)
        if has_scheduler:
            config.pop("scheduler", None)
        self._follows_config = bool(config.get("scheduler"))
        self._casts_inputs = bool((config.get("fp16") or {}).pop("auto_cast", False))
        self._saves_in_background = bool(((config.get("checkpoint") or {}).pop("writer", None) or {}).get("decoupled"))
        buffer_dtype = DTYPES.get((config.get("data_types") or {}).pop("buffer_dtype", ""))
        if not config.get("checkpoint"):
            config.pop("checkpoint", None)
        if (config.get("optimizer") or {}).get("param_groups"):
            if given and isinstance(given[0], dict):
                raise InputError("give the parameter groups either in the config or as model_parameters")
            adopt_groups(Parts(self.module, []), [{"params": given or list(self.module.parameters())}])
        else:
            self.optimizer = optimizer or Optimizer(given or list(self.module.parameters()))
            self._groups = adopt_groups(self.parts, self.optimizer.param_groups)

        width = getattr(getattr(self.module, "config", None), "hidden_size", None)
        self._script = native.ScriptEngine(self.parts, json.dumps(config), width if isinstance(width, int) else None,
                                           dist.group.WORLD.group_name, str(self.device))
        core = self.core = self._script.engine
        self.parts.place_buffers(self.device, core.precision, buffer_dtype)
        self._gathering = Gathering(self.parts, core)
        # At stage 3 the model cannot run without its engine, and so keeps it.
        self._gathering.owner = self if core.stage == 3 else None
        self._warn(finding["message"] for finding in json.loads(self._script.findings()))
        if not self.parts.groups:
            named = dict(self.module.named_parameters())
            self.optimizer = Optimizer(
                [{"params": [named[name] for name, *_ in flat[-1]]} for flat in core.flat_groups()]
            )
            self._groups = self.optimizer.param_groups
        for number, group in enumerate(self._groups):
            read_settings(group, core.settings_of(number))
        if isinstance(self.optimizer, Optimizer):
            self.optimizer.defaults = {key: self._groups[0][key] for key in SETTINGS}
        # A scheduler would otherwise warn that it is stepped before the optimizer.
        self.optimizer._opt_called = True
        self._group_count = len(self.optimizer.param_groups)
        self._send_settings(with_rate=True)
        self._show_rates()

    def _warn(self, messages: Iterable[str]) -> None:
        for message in messages if self.global_rank == 0 else ():
            warnings.warn(message, ShardscopeWarning, stacklevel=2)

    def _send_settings(self, with_rate: bool) -> None:
        if len(self.optimizer.param_groups) != self._group_count:
            raise InputError("the optimizer's groups have changed since initialize; call that again for the new ones")
        for number, group in enumerate(self._groups):
            write_settings(group, self.core.settings_of(number), with_rate)

    def _show_rates(self) -> None:
        if self._follows_config:
            for group, rate in zip(self._groups, self.core.learning_rates(), strict=True):
                group["lr"] = rate

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def _watch_once(self) -> None:
        if self.starts_watching:
            watch(self)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        self._watch_once()
        if self._casts_inputs and self.fp16_enabled():
            arguments, keywords = tree_map_only(
                torch.Tensor, lambda each: each.half() if each.is_floating_point() else each, (arguments, keywords)
            )
        return self.module(*arguments, **keywords)

    def backward(self, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        """Give the micro-batch's mean loss. Returns its share of the step's loss."""
        self._watch_once()
        self.core.backward(loss, self._boundary, scale_wrt_gas, retain_graph)
        self._passes += 1
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Updates the weights after the last micro-batch of a step, and does nothing after the others."""
        if not self._passes:
            raise InputError("step() needs a backward() before it")
        self._passes = 0
        if self.core.is_step_due:
            self._take_model_step(lr_kwargs or {})
        self.micro_steps += 1

    def _take_model_step(self, lr_kwargs: Mapping[str, Any]) -> None:
        self._send_settings(with_rate=not self._follows_config)
        self.last_step = json.loads(self._script.step(self.diagnoses))
        self._show_rates()
        if self.lr_scheduler and not self._follows_config and self.was_step_applied():
            self.lr_scheduler.step(**lr_kwargs)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[Any]:
        """Every rank enters this, and then has the full model. What all of them change in place is kept."""
        self._script.await_copy()
        self.core.hold_all()
        try:
            yield self.module
        finally:
            self.core.settle()

    def save_checkpoint(self, save_dir: Path, tag: Any = None, client_state: Mapping[str, Any] | None = None,
                        save_latest: bool = True, exclude_frozen_parameters: bool = False, *,
                        background: bool | None = None) -> bool:
        """Call it on every rank. In the `background`, it returns at once, and the folder appears when it is whole."""
        if taken := RESERVED.intersection(client_state or {}):
            raise InputError(f"client_state cannot have the key {min(taken)!r}, which the checkpoint itself uses")
        if not all(isinstance(key, str) for key in client_state or {}):
            raise InputError("the keys of client_state must be texts")
        start, step = time.monotonic(), self.global_steps
        name = f"global_step{step}" if tag is None else str(tag)
        has_own = self.lr_scheduler and not self._follows_config and hasattr(self.lr_scheduler, "state_dict")
        state = {"client": dict(client_state or {}), "scheduler": self.lr_scheduler.state_dict() if has_own else None,
                 "groups": [{key: value for key, value in group.items() if key not in ("params", "param_names")}
                            for group in self._groups]}
        self._send_settings(with_rate=not self._follows_config)
        self.core.set_buffers(self.parts.buffers())
        on_saved = self.on_saved
        paused: list[float] = []

        def on_whole() -> None:
            seconds = time.monotonic() - start
            on_saved(step, os.path.join(absolute(save_dir), name), seconds, paused[0] if paused else seconds)

        if background := self._saves_in_background if background is None else background:
            atexit.unregister(self._finish_writing)
            atexit.register(self._finish_writing)
        self._script.save(absolute(save_dir), name, pack(state), random_state(self.device), model_files(self.module),
                          exclude_frozen_parameters, save_latest, on_whole if background else None)
        paused.append(time.monotonic() - start)
        if not background:
            on_whole()
        return True

    def _finish_writing(self) -> None:
        try:
            self._script.await_save()
        except Exception as error:
            # Python would print an error of an exit handler, and then end as if all were well.
            os.write(2, f"shardscope: {error}\n".encode())
            os._exit(1)

    def wait_for_checkpoint(self) -> None:
        """Call it on every rank. Returns once a checkpoint that is written in the background is whole."""
        self._script.finish_save()

    def load_checkpoint(self, load_dir: Path, tag: Any = None, load_module_strict: bool = True,
                        load_optimizer_states: bool = True, load_lr_scheduler_states: bool = True,
                        load_module_only: bool = False) -> tuple[str | None, Json | None]:
        """Returns the checkpoint's path and its `client_state`, or two Nones if the folder is absent or empty."""
        self.wait_for_checkpoint()
        path = absolute(load_dir)
        if tag is not None:
            path = os.path.join(path, str(tag))
        elif not os.path.exists(path) or (os.path.isdir(path) and all(name[0] == "." for name in os.listdir(path))):
            self._warn([f"{path} has no checkpoint, so nothing was loaded"])
            return None, None
        self.core.set_buffers(self.parts.buffers())
        if load_module_only:
            self.core.load_weights(path, load_module_strict)
            return path, {}
        path, pickled, storages, of_rank, notes = self._script.load(path, load_optimizer_states, load_module_strict)
        state = unpack(pickled, storages)
        self._warn(notes)
        self._passes, self.micro_steps = 0, self.global_steps * self.gradient_accumulation_steps()
        if load_optimizer_states:
            self._restore_groups(state["groups"])
            restore_random_state(of_rank, self.device)
        if load_lr_scheduler_states and self.lr_scheduler and not self._follows_config:
            self._restore_scheduler(state["scheduler"])
        self._show_rates()
        return path, {key: value for key, value in state["client"].items() if key not in RESERVED}

    def _restore_groups(self, saved: list[Json | None]) -> None:
        """As in DeepSpeed, the saved settings replace the script's."""
        if None in saved:
            self._warn(["the checkpoint groups the parameters otherwise, so the script's own settings apply to some"])
        for group, settings in zip(self._groups, saved, strict=True):
            group.update({key: value for key, value in (settings or {}).items()
                          if key in group and key not in ("params", "param_names", "decoupled_weight_decay")})

    def _restore_scheduler(self, saved: Any) -> None:
        own = self.lr_scheduler.state_dict()
        if not isinstance(saved, dict) or not set(saved) & set(own):
            raise InputError(f"the checkpoint has no state of a {type(self.lr_scheduler).__name__}. To start that "
                             "schedule afresh, give load_lr_scheduler_states=False")
        self.lr_scheduler.load_state_dict(saved)

    def save_16bit_model(self, save_dir: Path, save_filename: str = "pytorch_model.bin") -> bool:
        """Call it on every rank. It gathers the full model; `shardscope merge` does the same from a checkpoint."""
        with self.gathered() as module:
            if self.global_rank == 0:
                os.makedirs(save_dir, exist_ok=True)
                path = os.path.join(save_dir, save_filename)
                torch.save(
                    {name: each.to("cpu", copy=True) for name, each in module.state_dict().items()}, f"{path}.partial"
                )
                os.replace(f"{path}.partial", path)
        dist.barrier()
        return True

    def destroy(self) -> None:
        """Call it on every rank. It frees the optimizer's state, and leaves the model with its full weights."""
        if "core" in self.__dict__:
            self._script.await_save()
            atexit.unregister(self._finish_writing)
            self.core.hold_all()
            self._gathering.remove()
            self._script.close()
            del self._gathering, self.core, self._script

    @property
    def global_steps(self) -> int:
        return int(self.core.steps)

    @property
    def global_samples(self) -> int:
        return int(self.core.samples)

    @property
    def skipped_steps(self) -> int:
        return int(self.core.skipped_steps)

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return bool(self.core.micro_batches + (0 if self._passes else 1) >= self.gradient_accumulation_steps())

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def was_step_applied(self) -> bool:
        return bool(self.last_step) and not self.last_step["skipped"] and self.core.micro_batches == 0

    def get_global_grad_norm(self) -> float | None:
        return float(self.last_step["grad_norm"]) if self.last_step else None

    def get_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def train_batch_size(self) -> int:
        return int(self.core.batch[0])

    def train_micro_batch_size_per_gpu(self) -> int:
        return int(self.core.batch[1])

    def gradient_accumulation_steps(self) -> int:
        return int(self.core.batch[2])

    def gradient_clipping(self) -> float:
        return float(self.core.clipping)

    def zero_optimization_stage(self) -> int:
        return int(self.core.stage)

    def fp16_enabled(self) -> bool:
        return bool(self.core.precision == "fp16")

    def bfloat16_enabled(self) -> bool:
        return bool(self.core.precision == "bf16")
