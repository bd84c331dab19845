"""Where DeepSpeed's optimizers keep each parameter, at every ZeRO stage and precision."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils import bwc, groups
from torch import Tensor

from .._session import Json
from .shards import RECORDED_SECTIONS, Piece, Shards, bytes_of

# Each of these optimizers has its groups of parameters as views of flat 16-bit tensors, and a flat master of each.
FLAT_GROUPS = (("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
               ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
               ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"))


def _is_expert(parameter: Any) -> bool:
    return not getattr(parameter, "allreduce", True)


class DeepSpeedShards(Shards):
    def __init__(self, engine: Any) -> None:
        self.engine, self._wrapper = engine, engine.optimizer
        self._stage = int(engine.zero_optimization_stage())
        self._partitioned = self._stage > 0 or hasattr(self._wrapper, "bf16_groups")
        self._data_rank = dist.get_rank(getattr(engine, "seq_data_parallel_group", engine.data_parallel_group))
        super().__init__(engine.module, engine.basic_optimizer)
        self.optimizers = [engine.basic_optimizer, *filter(None, [getattr(self._wrapper, "backup_optimizer", None)])]
        self.device = engine.device if not isinstance(engine.device, str) else self.parameters[0].device
        self._masters = list(self._find_masters())
        self._pieces = {id(master): pieces for master, pieces in self._masters}

    def trained_parameters(self) -> list[Any]:
        for name, _, _ in FLAT_GROUPS:
            if hasattr(self._wrapper, name):
                return [each for group in getattr(self._wrapper, name) for each in group]
        return super().trained_parameters()

    def total_of(self, parameter: Any) -> int:
        total = int(getattr(parameter, "ds_numel", parameter.numel()))
        if _is_expert(parameter):
            total *= groups._get_expert_parallel_world_size(parameter.group_name)
        if is_model_parallel_parameter(parameter):
            total *= bwc.bwc_tensor_model_parallel_world_size(self.engine.mpu)
        return total

    def owns(self, parameter: Any) -> bool:
        if not is_model_parallel_parameter(parameter) and bwc.bwc_tensor_model_parallel_rank(self.engine.mpu) > 0:
            return False
        if self._stage == 3:
            return bool(self._data_rank < self._wrapper.partition_count)
        if self._partitioned:
            return True
        name = _is_expert(parameter) and parameter.group_name
        return bool((groups._get_expert_data_parallel_rank(name) if name else self._data_rank) == 0)

    def _pieces_in(self, ranges: Iterator[tuple[Any, int, int]]) -> list[Piece]:
        return [Piece(self.numbers[id(each)], begin, end) for each, begin, end in ranges if begin < end]

    def _find_masters(self) -> Iterator[tuple[Any, list[Piece]]]:
        wrapper = self._wrapper
        if self._stage == 3:
            for group, master in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
                yield master, self._pieces_in(self._stage3_ranges(group))
        elif hasattr(wrapper, "fp32_groups"):
            for group, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
                for each, master in zip(group, masters, strict=True):
                    yield master, self._pieces_in(iter([(each, 0, each.numel())]))
        for names in FLAT_GROUPS if self._stage < 3 else ():
            if all(hasattr(wrapper, name) for name in names):
                for number, (group, flat, master) in enumerate(zip(*(getattr(wrapper, n) for n in names), strict=True)):
                    rank = dist.get_rank(wrapper.real_dp_process_group[number]) if self._partitioned else 0
                    start, size = flat.storage_offset() + rank * master.numel(), master.numel()
                    yield master, self._pieces_in((each, max(0, each.storage_offset() - start),
                                                   min(size, each.storage_offset() + each.numel() - start))
                                                  for each in group)

    def _stage3_ranges(self, group: list[Any]) -> Iterator[tuple[Any, int, int]]:
        """Each parameter is cut into equal parts, and the last ones end in padding."""
        offset = 0
        for each in group:
            size = each.partition_numel()
            rank = dist.get_rank(each.ds_process_group) % self._wrapper.partition_count
            yield each, offset, offset + min(size, each.ds_numel - rank * size)
            offset += size

    def pieces_of(self, updated: Any) -> list[Piece]:
        return self._pieces.get(id(updated), []) if self._masters else super().pieces_of(updated)

    def gradients(self) -> list[tuple[int, Tensor]]:
        wrapper = self._wrapper
        if not self._partitioned:
            return super().gradients()
        if hasattr(wrapper, "bf16_groups"):
            flats = wrapper.fp32_groups_gradient_flat_partition
        elif getattr(wrapper, "cpu_offload", False) or getattr(wrapper, "offload_optimizer", False):
            flats = [master.grad for master, _ in self._masters]
        else:
            members = wrapper.fp16_groups if self._stage == 3 else wrapper.params_in_partition
            return [(self.numbers[id(each)], gradient.detach()) for number, group in enumerate(members)
                    for each, gradient in zip(group, wrapper.averaged_gradients.get(number) or (), strict=False)]
        return [(piece.parameter, flat[piece.begin:piece.end]) for flat,
                (_, pieces) in zip(flats, self._masters, strict=True)
                if flat is not None for piece in pieces]

    def is_sharded(self) -> bool:
        return self.ranks > 1 and (self._partitioned or self.batch_copies() < self.ranks or self.engine.has_moe_layers)

    def batch_copies(self) -> int:
        return int(self.engine.dp_world_size)

    def steps_taken(self) -> int:
        return int(self.engine.global_steps)

    def loss_scale(self) -> float | None:
        if not self.engine.fp16_enabled():
            return None
        return float(getattr(self._wrapper, "loss_scale_config", self._wrapper).cur_scale)

    def memory(self) -> Json:
        memory = super().memory()
        memory["optimizer"] += bytes_of(master for master, _ in self._masters)
        return memory

    def strategy(self) -> str:
        return f"ZeRO-{self._stage}"

    def config(self) -> Json:
        given = self.engine._config._param_dict
        return super().config() | {key: given[key] for key in RECORDED_SECTIONS if key in given}
