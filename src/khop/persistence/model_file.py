"""Serialization of a model to a safetensors file with JSON metadata. Loading executes no code."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from khop import __version__
from khop.errors import DataError, KhopError
from khop.persistence.migrations import upgrade_model
from khop.utils.state import State

FILE_NAME = "model.safetensors"
FORMAT_VERSION = 3
SIGNATURE = b'{"__metadata__":{"khop":'
RECOVERY_HINT = "Copy it again or fit again."


def serialize(model: State) -> bytes:
    """Return the safetensors bytes of `model`, which consists of nested JSON values and tensors."""
    tensors: dict[str, torch.Tensor] = {}

    def extract_tensor(tensor: torch.Tensor) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"$tensor": name}

    text = json.dumps(model, default=extract_tensor)
    checksum = _compute_checksum(text, tensors)
    header = {"format": FORMAT_VERSION, "version": __version__, "checksum": checksum}
    # The metadata has one key, because safetensors writes several in a nondeterministic order.
    return save(tensors, {"khop": json.dumps(header | {"model": json.loads(text)})})


def read_state(path: Path) -> State:
    """Read the model file or run directory `path`, and upgrade its state to the current format."""
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise DataError(f"{file}: no such file. Pass a run directory that `khop fit` wrote.")
    file.open("rb").close()  # A permission error must not be reported as corruption.
    with report_corruption(file), safe_open(file, "pt", backend="pread") as reader:
        header = json.loads((reader.metadata() or {})["khop"])
        if header["format"] > FORMAT_VERSION:
            version = header["version"]
            raise DataError(f"{file}: written by khop {version}, in a newer format. Upgrade khop.")
        text, tensors = json.dumps(header["model"]), reader.get_tensors()
        if header["checksum"] != _compute_checksum(text, tensors):
            raise DataError(f"{file}: corrupt: its checksum does not match. {RECOVERY_HINT}")

        def restore_tensor(item: dict[str, Any]) -> Any:
            return tensors.get(str(item.get("$tensor")), item) if len(item) == 1 else item

        state = json.loads(text, object_hook=restore_tensor)
        return upgrade_model(state) if header["format"] < FORMAT_VERSION else state


@contextmanager
def report_corruption(file: Path) -> Iterator[None]:
    """Convert any unexpected error while parsing `file` to a DataError."""
    try:
        yield
    except (KhopError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{file}: corrupt, or not a khop model. {RECOVERY_HINT}") from error


def _compute_checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
