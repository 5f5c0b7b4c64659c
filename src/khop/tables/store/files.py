"""A store's JSON files and raw arrays. Every failed integrity check is a `CorruptStoreError`."""

import hashlib
import json
import os
import re
import stat
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from khop.utils.memmap import map_array_file

MAX_ALWAYS_VERIFIED_BYTES = 1 << 24
FILE_NAME = re.compile(r"(\w[\w-]*/)*\w+\.(arrow|bin|json|parquet)", re.ASCII)
CHECKSUM_SCHEMA = {"bytes": int, "written": int, "crc32": int}  # "written" is the mtime in ns.
METADATA_FILE = "arrays.json"
DTYPES = ("|b1", "<i4", "<i8", "<f4", "<f8")
ARRAY_SCHEMA = {"kind": str, "shape": [int], **CHECKSUM_SCHEMA}  # "kind" is the dtype.
METADATA_SCHEMA = {"name": str, "arrays": {str: ARRAY_SCHEMA}, "facts": dict}


class CorruptStoreError(Exception):
    """A failed integrity check, which `Store.translate_errors` converts to a `DataError`."""


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def write_metadata(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content | {"checksum": compute_digest(content)}))


def read_metadata(root: Path, name: str) -> Any:
    _stat_regular_file(root, name)
    try:
        return json.loads((root / name).read_bytes())
    except (ValueError, RecursionError):
        raise CorruptStoreError(f"{name} is not JSON") from None


def check_metadata(name: str, content: Any, schema: dict[str, Any]) -> None:
    """Check `content`'s checksum, and its types against `schema`. `{str: x}` matches any key."""
    is_valid = _matches_schema(content, schema)
    if not is_valid or content.pop("checksum", None) != compute_digest(content):
        raise CorruptStoreError(f"{name} has changed")


def compute_file_checksum(file: Path) -> dict[str, int]:
    status = file.stat()
    return {"bytes": status.st_size, "written": status.st_mtime_ns, "crc32": _compute_crc32(file)}


def check_size(root: Path, name: str, checksum: dict[str, int]) -> os.stat_result:
    if (status := _stat_regular_file(root, name)).st_size != checksum["bytes"]:
        raise CorruptStoreError(f"{name} has {status.st_size:,} bytes, not {checksum['bytes']:,}")
    return status


def verify_file(root: Path, name: str, checksum: dict[str, int], *, trust_mtime: bool) -> bool:
    """Return whether the file was read. `trust_mtime` skips a large file whose mtime is
    unchanged, since a prediction for ten nodes would otherwise read the whole store."""
    status, mtime = check_size(root, name, checksum), checksum["written"]
    may_skip = trust_mtime and status.st_size > MAX_ALWAYS_VERIFIED_BYTES
    if may_skip and status.st_mtime_ns in (mtime, mtime - mtime % 10**9):  # tar keeps seconds.
        return False
    if _compute_crc32(root / name) != checksum["crc32"]:
        raise CorruptStoreError(f"{name} has changed")
    if may_skip:
        with suppress(OSError, OverflowError):  # Restore the mtime to verify a copy once.
            os.utime(root / name, ns=(status.st_atime_ns, mtime))
    return True


def _stat_regular_file(root: Path, name: str) -> os.stat_result:
    if not FILE_NAME.fullmatch(name):
        raise CorruptStoreError(f"it lists {name!r}, which is not a valid file name")
    try:
        status = (root / name).lstat()
    except (FileNotFoundError, NotADirectoryError):
        raise CorruptStoreError(f"{name} is missing") from None
    parents = (root / name[: slash.start()] for slash in re.finditer("/", name))
    if not stat.S_ISREG(status.st_mode) or any(map(Path.is_symlink, parents)):
        raise CorruptStoreError(f"{name} is not a regular file inside the store")
    return status


def _compute_crc32(file: Path) -> int:
    crc = 0
    with file.open("rb", buffering=0) as stream:
        while block := stream.read(1 << 18):
            crc = zlib.crc32(block, crc)
    return crc


def _matches_schema(value: Any, schema: Any) -> bool:
    if isinstance(schema, type):
        return type(value) is schema
    if type(value) is not type(schema):
        return False
    if isinstance(schema, list):
        return all(_matches_schema(item, schema[0]) for item in value)
    if str in schema:
        return all(_matches_schema(item, schema[str]) for item in value.values())
    return all(_matches_schema(value.get(key), schema[key]) for key in schema)


@dataclass(frozen=True)
class ArraySpec:
    """The expected dtype, shape and values of an array. A length of -1 matches any."""

    dtype: str
    shape: tuple[int, ...]
    values: range | None = None

    def matches(self, array: np.ndarray, check_values: bool) -> bool:
        if array.dtype.str != self.dtype or array.ndim != len(self.shape):
            return False
        if any(size not in (-1, array.shape[axis]) for axis, size in enumerate(self.shape)):
            return False
        if not check_values or self.values is None or not array.size:
            return True
        return self.values.start <= array.min() and array.max() < self.values.stop


class ArrayWriter:
    """Writes a directory of arrays and one JSON file. `name` identifies them and their store."""

    def __init__(self, directory: Path, name: str) -> None:
        directory.mkdir()
        self.directory, self.name = directory, name
        self._headers: dict[str, tuple[str, list[int]]] = {}  # Each array's dtype and shape.

    def append(self, **chunks: np.ndarray | None) -> None:
        for key, chunk in chunks.items():
            if chunk is not None:
                empty_header = chunk.dtype.str, [0, *chunk.shape[1:]]
                dtype, shape = self._headers.setdefault(key, empty_header)
                shape[0] += len(chunk)
                with (self.directory / f"{key}.bin").open("ab") as file:
                    file.write(np.ascontiguousarray(chunk, dtype).data)

    def map_array(self, key: str) -> np.ndarray:
        return _map_file(self.directory / f"{key}.bin", *self._headers[key])

    def finish(self, **attributes: Any) -> None:
        arrays = {}
        for key, (dtype, shape) in self._headers.items():
            checksum = compute_file_checksum(self.directory / f"{key}.bin")
            arrays[key] = {"kind": dtype, "shape": shape, **checksum}
        metadata = {"name": self.name, "arrays": arrays, "facts": attributes}
        write_metadata(self.directory / METADATA_FILE, metadata)


def open_arrays(
    root: Path, directory: str, name: str, specs: Mapping[str, ArraySpec]
) -> dict[str, Any]:
    """Return the attributes and memory-mapped arrays in `directory`, checked against `specs`."""
    metadata = read_metadata(root, file := f"{directory}/{METADATA_FILE}")
    check_metadata(file, metadata, METADATA_SCHEMA)
    if metadata["name"] != name:
        raise CorruptStoreError(f"{directory} belongs to other tables")
    contents = {key: value for key, value in metadata["facts"].items() if key not in specs}
    for key, entry in metadata["arrays"].items():
        file = f"{directory}/{key}.bin"
        was_read = verify_file(root, file, entry, trust_mtime=True)
        contents[key] = _map_file(root / file, entry["kind"], entry["shape"])
        if not specs[key].matches(contents[key], check_values=was_read):
            raise CorruptStoreError(f"{file} does not match the tables")
    return contents


def _map_file(file: Path, dtype: str, shape: list[int]) -> np.ndarray:
    with file.open("rb") as stream:
        return map_array_file(stream, DTYPES[DTYPES.index(dtype)], shape)
