"""Connects the ranks that torchrun or mpirun has started, or makes a group of this process alone."""

import datetime
import os
import socket
from typing import Any

import torch
import torch.distributed as dist

from .._errors import InputError
from ._library import native


def local_device() -> Any:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A scheduler may show each rank only its own GPU.
    local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _store_under_mpirun(port: int) -> Any:
    """MPI only tells the ranks where to meet, so that the script and the engine share one process group."""
    for ours, theirs in (("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK"),
                         ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")):
        os.environ[ours] = os.environ[f"OMPI_COMM_WORLD_{theirs}"]
    served = []

    def serve(on_one_host: bool) -> str:
        host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if on_one_host else socket.gethostname())
        served.append(dist.TCPStore(host, port, is_master=True, wait_for_workers=False))
        return f"{host}:{served[0].port}"

    host, _, found = native.share_address(serve).rpartition(":")
    return served[0] if served else dist.TCPStore(host, int(found))


def init_distributed(dist_backend: str | None = None, distributed_port: int | None = None,
                     timeout: datetime.timedelta | None = None, **_: Any) -> None:
    """Starts torch.distributed unless the script has. `initialize` calls this too."""
    if dist.is_initialized():
        return
    place: dict[str, Any] = {}
    if "RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ:
        store = _store_under_mpirun(distributed_port or 0)
        place = {"store": store, "rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    elif "RANK" not in os.environ:
        # Each of them would train alone, and overwrite the checkpoints of the others.
        if max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "PMI_SIZE")) > 1:
            raise InputError("several copies of this script were started, but not by torchrun or Open MPI's mpirun. "
                             "Use one of those, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT")
        place = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist_backend or ("nccl" if device.type == "cuda" else "gloo"), timeout=timeout, **place)
