"""Trains any PyTorch model with Shardscope's ZeRO and 1-bit engine. A DeepSpeed script changes one import:

    import shardscope.torch as deepspeed
"""

import argparse
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._library import native  # isort: skip

import torch
import torch.distributed as comm

from .._errors import InputError
from .._options import Path
from ._engine import Engine
from ._launch import init_distributed

__all__ = ["DeepSpeedEngine", "Engine", "add_config_arguments", "comm", "init_distributed", "initialize"]

DeepSpeedEngine = Engine


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Path | Mapping[str, Any] | None = None,
    *,
    config_params: Mapping[str, Any] | None = None,
    blocks: Iterable[Any] | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Returns the engine, its optimizer, a loader of `training_data`, and the scheduler. Call it on every rank.

    The arguments are DeepSpeed's. At ZeRO stage 3, `blocks` can list the modules that are gathered one at a time.
    """
    if model is None:
        raise InputError("initialize needs a model")
    if mpu is not None:
        raise InputError("mpu: the engine is data-parallel only")
    config = config or config_params or getattr(args, "deepspeed_config", None)
    if config is None:
        raise InputError("initialize needs a DeepSpeed config: a dict, or the path of a file")
    settings = json.loads(json.dumps(dict(config)) if isinstance(config, Mapping) else native.read_config(config))
    init_distributed(distributed_port=distributed_port)
    engine = Engine(model, settings, optimizer, model_parameters, lr_scheduler, blocks)
    if training_data is not None:
        engine.training_dataloader = torch.utils.data.DataLoader(
            training_data, engine.train_micro_batch_size_per_gpu(), collate_fn=collate_fn,
            sampler=torch.utils.data.DistributedSampler(training_data), pin_memory=engine.device.type == "cuda",
            drop_last=bool(settings.get("dataloader_drop_last")))
    # A script may still call `watch` itself, with options, before its first pass.
    engine.starts_watching = bool(os.environ.get("SHARDSCOPE_RUN"))
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the flags that a DeepSpeed script expects."""
    parser.add_argument("--deepspeed", action="store_true", help="has no effect")
    parser.add_argument("--deepspeed_config", help="the DeepSpeed config, as a JSON file")
    return parser
