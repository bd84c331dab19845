"""Whether this Python can load the engine. libtorch promises no ABI between releases, so a wrong one could crash."""

import importlib
import importlib.util
import os
import runpy
import sys

INSTALL = 'In a checkout of Shardscope, run: SHARDSCOPE_TRAINING=ON pip install --force-reinstall --no-deps ".[torch]"'


def problem() -> str | None:
    """This does not import torch, which takes seconds."""
    if not (torch := importlib.util.find_spec("torch")) or not torch.origin:
        return "PyTorch is not installed"
    if not importlib.util.find_spec("shardscope._torch_release"):
        return f"this Shardscope was installed without its training engine. {INSTALL}"
    built = importlib.import_module("shardscope._torch_release")
    found = runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py"))

    def described(release: str, cuda: str | None, python: str) -> str:
        return (
            f"PyTorch {release.split('+')[0]} for {'CUDA ' + cuda.split('.')[0] if cuda else 'CPUs'} on Python {python}"
        )

    wanted = described(built.TORCH, built.CUDA, built.PYTHON)
    # An engine for CPUs uses only what every build of a release has.
    present = described(found["__version__"], built.CUDA and found["cuda"], "{}.{}".format(*sys.version_info))
    return None if wanted == present else f"the engine was built for {wanted}, and this is {present}. {INSTALL}"


def main() -> None:
    """`train` asks this of each Python that it could use."""
    sys.exit(problem() or (None if importlib.util.find_spec("transformers") else "transformers is not installed"))
