"""`shardscope run` puts this on PYTHONPATH. It copies what each rank prints to that rank's log."""

import contextlib
import importlib
import json
import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))


def keep_log(program: str, rank: int) -> None:
    """The copying is done by a process for each stream, so it also gets what libraries print, and outlives a crash."""
    if os.environ.get("SHARDSCOPE_LOGGED_RANK") == str(rank):
        return
    os.environ["SHARDSCOPE_LOGGED_RANK"] = str(rank)
    log = os.path.join(os.path.dirname(FOLDER), f"rank-{rank}.log")
    for stream in (1, 2):
        source, sink = os.pipe()
        try:
            ends = [(os.POSIX_SPAWN_DUP2, source, 0), (os.POSIX_SPAWN_DUP2, stream, 1)]
            copier = os.posix_spawn(program, [program, "copy-output", log, "--pass-on"], os.environ, file_actions=ends)
            if os.waitpid(copier, 0)[1] == 0:
                os.dup2(sink, stream)
        finally:
            os.close(source)
            os.close(sink)


def start() -> None:
    with open(os.path.join(FOLDER, "variables.json"), encoding="utf-8") as file:
        variables = json.load(file)
    program = variables.pop("program")
    if "SHARDSCOPE_RUN" not in os.environ:
        os.environ.update(variables)
    # A cluster may set RANK for the launcher too, but only a launcher sets LOCAL_RANK.
    rank = os.environ.get("RANK" if "LOCAL_RANK" in os.environ else "OMPI_COMM_WORLD_RANK")
    # Each task of `srun python` is a rank, unless it is itself a launcher.
    words = " ".join(getattr(sys, "orig_argv", sys.argv)[:3])
    launcher = any(name in words for name in ("torchrun", "torch.distributed", "accelerate"))
    if rank is None and "SLURM_STEP_ID" in os.environ and not launcher:
        rank = os.environ.get("SLURM_PROCID")
    if rank is not None:
        keep_log(program, int(rank))


def run_the_one_that_this_hides() -> None:
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


with contextlib.suppress(Exception):
    start()
run_the_one_that_this_hides()
