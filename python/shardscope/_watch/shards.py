"""Which elements of which parameters this rank answers for. Each element has exactly one such rank."""

import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._session import Json
from .device import local

WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?:\.|$)")
# Other sections of a DeepSpeed config may hold the keys of services.
RECORDED_SECTIONS = ("optimizer", "scheduler", "zero_optimization", "fp16", "bf16", "gradient_clipping",
                     "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


class Piece(NamedTuple):
    """A range of a flattened tensor that the optimizer updates, which holds a part of one parameter."""

    parameter: int
    begin: int
    end: int


def plain_name(name: str) -> str:
    """Returns the name that a module or parameter has without the wrappers around it."""
    return WRAPPERS.sub("", name).rstrip(".")


def unwrapped(model: Any) -> Any:
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        elif inner := next(filter(WRAPPERS.fullmatch, model._modules), None):
            model = model._modules[inner]
        else:
            return model


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def bytes_of(tensors: Iterator[Any]) -> int:
    return sum(local(each).numel() * each.element_size() for each in tensors if isinstance(each, Tensor))


class Shards:
    """Plain PyTorch, DDP and FSDP, where the optimizer updates the model's own parameters."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        self.model, self.optimizers = model, [optimizer]
        self.rank, self.ranks = rank_and_ranks()
        trained = {id(each) for each in self.trained_parameters()}
        named = [(name, each) for name, each in unwrapped(model).named_parameters() if id(each) in trained]
        if not named:
            raise ValueError("the optimizer has none of the model's parameters")
        self.names = [plain_name(name) for name, _ in named]
        self.parameters = [each for _, each in named]
        self.numbers = {id(each): number for number, each in enumerate(self.parameters)}
        self._flat_shards = dict(self._fsdp1_shards())
        if any(getattr(each, "_fsdp_flattened", False) and id(each) not in self._flat_shards for _, each in named):
            raise ValueError("the model is inside an FSDP wrapper, which must be given in its place")
        self.totals = [self.total_of(each) for each in self.parameters]
        self.owned = [self.owns(each) for each in self.parameters]
        self.device = self.parameters[0].device

    def trained_parameters(self) -> list[Any]:
        return [each for group in self.optimizers[0].param_groups for each in group["params"] if each.requires_grad]

    def _fsdp1_shards(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """Gives each parameter's size, and the number of ranks that divide it."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in fsdp.FullyShardedDataParallel.fsdp_modules(self.model) if fsdp else ():
            if (flat := module._flat_param) is not None:
                ranks = module.world_size if module._handle.uses_sharded_strategy else 1
                yield id(flat), (flat.numel() * ranks, ranks)
                for each, shape in zip(flat._params or (), flat._shapes, strict=False):
                    yield id(each), (shape.numel(), ranks)

    def total_of(self, parameter: Any) -> int:
        return int(self._flat_shards.get(id(parameter), [parameter.numel()])[0])

    def owns(self, parameter: Any) -> bool:
        if not hasattr(parameter, "placements"):
            return self.rank < self._flat_shards.get(id(parameter), (0, 1))[1]
        place = parameter.device_mesh.get_coordinate()
        return place is not None and all(
            at == 0 for at, placement in zip(place, parameter.placements, strict=True) if placement.is_replicate())

    def pieces_of(self, updated: Any) -> list[Piece]:
        """Also lists the pieces that this rank holds but another answers for."""
        number = self.numbers.get(id(updated))
        return [] if number is None else [Piece(number, 0, local(updated).numel())]

    def gradients(self) -> list[tuple[int, Tensor]]:
        """Lists this rank's gradients as the backward pass has left them, each after its parameter's number."""
        return [(number, each.grad._values() if each.grad.is_sparse else local(each.grad))
                for number, each in enumerate(self.parameters) if self.owned[number] and each.grad is not None]

    def is_sharded(self) -> bool:
        return self.ranks > 1 and bool(self._flat_shards or any(hasattr(p, "placements") for p in self.parameters))

    def batch_copies(self) -> int:
        """Counts the ranks that train on different batches."""
        meshes = {each.device_mesh for each in self.parameters if hasattr(each, "device_mesh")}
        return self.ranks // max([1, *(mesh["tp"].size() for mesh in meshes if "tp" in (mesh.mesh_dim_names or ()))])

    def steps_taken(self) -> int | None:
        """Returns nothing for an optimizer that has not counted any."""
        optimizer = self.optimizers[0]
        counts = [state["step"] for state in [*optimizer.state.values(), *optimizer.param_groups] if "step" in state]
        return max((int(count) for count in counts), default=None)

    def memory(self) -> Json:
        states = (each for optimizer in self.optimizers for state in optimizer.state.values()
                  for each in state.values())
        return {"weights": bytes_of(getattr(each, "ds_tensor", each) for each in self.model.parameters()),
                "optimizer": bytes_of(states)}

    def strategy(self) -> str:
        return "" if self.ranks == 1 else "FSDP" if self._flat_shards else "FSDP2" if self.is_sharded() else "DDP"

    def config(self) -> Json:
        optimizer = self.optimizers[0]
        settings = {key: value for key, value in optimizer.defaults.items() if isinstance(value, int | float | tuple)}
        return {"optimizer": {"type": type(optimizer).__name__, "params": settings}}
