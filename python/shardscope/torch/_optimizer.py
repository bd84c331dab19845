"""The engine updates the weights. A PyTorch optimizer only holds its settings, for a scheduler to change."""

from collections.abc import Iterable
from typing import Any

import torch

from .._errors import InputError
from .._session import Json
from ._parts import Parts

# A script may give one of these classes, but not a subclass, which could update otherwise.
KNOWN = {
    "torch.optim.adamw.AdamW": "AdamW",
    "torch.optim.adam.Adam": "Adam",
    "deepspeed.ops.adam.fused_adam.FusedAdam": "Adam",
    "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam": "Adam",
}
SETTINGS = ("lr", "betas", "eps", "weight_decay")
UNSUPPORTED = ("amsgrad", "maximize", "exp_avg_mask", "non_freeze", "moe", "max_grad_norm")


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """This stands for the optimizer of the config."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> None:
        raise InputError("call the engine's step(), which updates the weights")


class ConfigScheduler:
    """This stands for the scheduler of the config, which the engine steps by itself."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr


def section_of(optimizer: Any) -> Json:
    """Returns the `optimizer` of a config that trains as the script's own would."""
    name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    if name not in KNOWN:
        raise InputError(
            f"the engine has no {type(optimizer).__name__}. Give torch's Adam or AdamW, or name Adam, AdamW, "
            "Lamb, OneBitAdam, OneBitLamb or ZeroOneAdam in the config"
        )
    if optimizer.state:
        raise InputError("the optimizer already has moments, which the engine would not take over. Load them with the "
                         "engine's load_checkpoint, which also reads PyTorch's checkpoints")
    own = getattr(optimizer, "adam_w_mode", getattr(optimizer, "adamw_mode", KNOWN[name] == "AdamW"))
    kinds = {(bool(group.get("decoupled_weight_decay", own)), group.get("bias_correction", True))
             for group in optimizer.param_groups}
    if len(kinds) > 1:
        raise InputError("the optimizer's groups must agree on decoupled_weight_decay and bias_correction")
    ((decoupled, corrects),), defaults = kinds, optimizer.defaults
    return {
        "type": "AdamW" if decoupled else "Adam",
        "params": {
            "lr": float(defaults["lr"]),
            "betas": list(map(float, defaults["betas"])),
            "eps": defaults["eps"],
            "weight_decay": defaults["weight_decay"],
            "bias_correction": corrects,
        }
        | ({} if decoupled else {"adam_w_mode": False}),
    }


def adopt_groups(parts: Parts, groups: Iterable[Json]) -> list[Json]:
    """Names the groups' members for the engine, freezes all else, and returns the groups that have any."""
    names = {id(each): name for name, each in parts.module.named_parameters()}
    kept = []
    for group in groups:
        if key := next((key for key in UNSUPPORTED if group.get(key) is not None and group[key] is not False), None):
            raise InputError(f"a parameter group has {key}, which the engine does not take from a script's groups")
        if any(id(each) not in names for each in group["params"]):
            raise InputError("the optimizer has a parameter that is not the model's; register it in the model")
        if members := [names[id(each)] for each in group["params"] if each.requires_grad]:
            parts.groups.append(members)
            kept.append(group)
    trained = {name for members in parts.groups for name in members}
    for name, each in parts.module.named_parameters():
        each.requires_grad_(name in trained)
    return kept


def read_settings(group: Json, settings: Any) -> None:
    for key, value in zip(
        SETTINGS, (settings.lr, (settings.beta1, settings.beta2), settings.eps, settings.weight_decay), strict=True
    ):
        group.setdefault(key, value)


def write_settings(group: Json, settings: Any, with_rate: bool) -> None:
    settings.beta1, settings.beta2 = map(float, group["betas"])
    settings.eps, settings.weight_decay = float(group["eps"]), float(group["weight_decay"])
    if with_rate:
        settings.lr = float(group["lr"])
