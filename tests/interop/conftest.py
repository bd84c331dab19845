"""Fixtures for the tests in which real DeepSpeed, PyTorch and transformers judge our programs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The judges' ranks are forked, and a fork hangs or fails once PyTorch has started threads for cores or GPUs.
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("SHARDSCOPE_BUILD", ROOT / "build"))


@pytest.fixture(scope="session")
def shardscope(build):
    """Runs the command line, checks its exit status, and returns the finished process. None allows a finding."""

    def run(*arguments, status=0):
        command = [build / "bin/shardscope", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert done.returncode in ((0, 1) if status is None else (status,)), done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def package(build):
    sys.path.insert(0, str(build / "python"))
    import shardscope

    return shardscope
