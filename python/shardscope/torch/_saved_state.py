"""What a script keeps in a checkpoint goes to the engine as torch.save writes it, and comes back as plain data."""

import argparse
import base64
import io
import json
import pickle
import zipfile
from typing import Any

import numpy
import torch

from .._errors import InputError
from .._session import Json

# Scripts often save their arguments and NumPy's random state. Making these runs no code of the file's choice.
HARMLESS = [
    argparse.Namespace,
    numpy.ndarray,
    numpy.dtype,
    numpy.empty(0).__reduce__()[0],
    numpy.float64().__reduce__()[0],
    *(type(numpy.dtype(code)) for code in "?bBhHiIlLefd"),
]


def _load(file: io.BytesIO) -> Json:
    file.seek(0)
    try:
        with torch.serialization.safe_globals(
            [each for each in HARMLESS if each not in torch.serialization.get_safe_globals()]
        ):
            return dict(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        file.seek(0)
        classes = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        raise InputError("the script's own state cannot be loaded, because nothing in a checkpoint is executed and it "
                         f"needs {classes or error}. If you trust those, allow them with "
                         "torch.serialization.add_safe_globals") from error


def pack(state: Json) -> bytes:
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def unpack(pickled: bytes, storages: dict[str, bytes]) -> Json:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        records = {"data.pkl": pickled, "version": b"3\n", "byteorder": b"little"}
        for name, content in (records | {f"data/{key}": each for key, each in storages.items()}).items():
            archive.writestr(f"archive/{name}", content)
    return _load(file)


def random_state(device: Any) -> str:
    states = {"cpu": torch.get_rng_state()} | (
        {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    )
    return json.dumps({name: base64.b64encode(state.numpy().tobytes()).decode() for name, state in states.items()})


def restore_random_state(text: str, device: Any) -> None:
    for name, encoded in (json.loads(text) or {}).items():
        state = torch.frombuffer(bytearray(base64.b64decode(encoded)), dtype=torch.uint8)
        if name == "cpu":
            torch.set_rng_state(state)
        elif device.type == "cuda":
            torch.cuda.set_rng_state(state, device)


def model_files(module: Any) -> dict[str, str]:
    """With these beside the shards, `merge` writes a folder that transformers or PEFT loads."""
    files = {}
    if hasattr(config := getattr(module, "config", None), "to_json_string"):
        base = module.get_base_model() if hasattr(module, "get_base_model") else module
        keys = json.loads(config.to_json_string())  # type: ignore[union-attr]
        if type(base).__module__.startswith("transformers"):
            keys["architectures"] = [type(base).__name__]
        files["config.json"] = json.dumps(keys, indent=2)
    if len(adapters := getattr(module, "peft_config", {})) == 1:
        (adapter,) = adapters.values()
        files["adapter_config.json"] = json.dumps(adapter.to_dict(), indent=2, default=sorted)
    return files
