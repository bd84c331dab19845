"""The `shardscope` command becomes the program that the package holds."""

import importlib.util
import os
import signal
import sys

from ._session import PROGRAM


def main() -> None:
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # `train` then fine-tunes with this Python's PyTorch and transformers.
    if importlib.util.find_spec("shardscope._torch_release"):
        os.environ.setdefault("SHARDSCOPE_TORCH_PYTHON", sys.executable)
    os.execv(PROGRAM, [PROGRAM, *sys.argv[1:]])


if __name__ == "__main__":
    main()
