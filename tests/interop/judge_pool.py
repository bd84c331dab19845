#!/usr/bin/env python3
"""Runs pytest on each file in a fork of one process that has imported the judges.

  judge_pool.py FILES... [PYTEST OPTIONS]

Importing PyTorch, DeepSpeed and transformers takes longer than most files' tests. Each file still gets a process of
its own, so it cannot disturb another, and plain `pytest FILE` works too.
"""

import gc
import importlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

import conftest  # noqa: F401 (It sets what the judges read when they are imported.)
import pytest

# The judges import most of these lazily, which each rank of each run would otherwise repeat.
JUDGES = """
deepspeed deepspeed.module_inject.auto_ep_layer deepspeed.moe.layer deepspeed.pipe
deepspeed.runtime.sequence_parallel.ulysses_sp
torch.distributed.checkpoint.state_dict torch.distributed.fsdp torch.utils.serialization
transformers.trainer transformers.models.gpt2.modeling_gpt2 transformers.models.llama.modeling_llama
"""


def run_file(file, options):
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", file, *options]))


def main():
    files = [word for word in sys.argv[1:] if word.endswith(".py")]
    options = [word for word in sys.argv[1:] if word not in files]
    gc.disable()
    for name in JUDGES.split():
        importlib.import_module(name)
    # A collection in a fork would visit, and so copy, every object that the imports made.
    gc.freeze()
    gc.enable()
    # pytest rewrites the assertions of conftest only if it imports that itself.
    del sys.modules["conftest"]
    failed = []
    for file in files:
        start = time.monotonic()
        process = multiprocessing.get_context("fork").Process(target=run_file, args=(file, options))
        process.start()
        process.join()
        print(f"{Path(file).name} took {time.monotonic() - start:.1f} s", flush=True)
        if process.exitcode != 0:
            failed.append(file)
    if failed or not files:
        sys.exit(f"failed: {' '.join(failed)}" if files else __doc__)


if __name__ == "__main__":
    main()
