"""Memory-mapped arrays, for results that may not fit in memory."""

import mmap
import tempfile
from collections.abc import Iterable
from types import SimpleNamespace
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from khop.errors import KhopError

MAX_IN_MEMORY_BYTES = 1 << 28
MAX_MATRIX_BYTES = 1 << 25  # Lower, since a database has several matrices for each table.


def concatenate_to_memmap(
    chunks: Iterable[np.ndarray], num_rows: int, max_bytes: int | None = None
) -> np.ndarray:
    """Concatenate `chunks` into an array of `num_rows` rows.

    A result above `max_bytes`, by default MAX_IN_MEMORY_BYTES, is a memory-mapped temporary file.
    """
    first = next(chunks := iter(chunks))
    shape = (num_rows, *first.shape[1:])
    if first.itemsize * np.prod(shape) <= (max_bytes or MAX_IN_MEMORY_BYTES):
        return first if len(first) == num_rows else np.concatenate([first, *chunks])
    try:
        with tempfile.TemporaryFile() as file:
            file.write(np.ascontiguousarray(first).data)
            file.writelines(np.ascontiguousarray(chunk).data for chunk in chunks)
            file.flush()
            return np.asarray(np.memmap(file, first.dtype, "r+", shape=shape))
    except OSError as error:
        raise KhopError(
            f"{tempfile.gettempdir()}: {error.strerror}. Large results are written to a "
            "temporary file. Free disk space, or set TMPDIR to another directory."
        ) from error


def create_matrix(num_rows: int, width: int) -> np.ndarray:
    """Return float32 zeros, which are a memory-mapped temporary file if they are large."""
    starts = range(0, max(num_rows, 1), step := 1 + MAX_MATRIX_BYTES // (4 * width + 1))
    chunks = (np.zeros((min(step, num_rows - start), width), np.float32) for start in starts)
    return concatenate_to_memmap(chunks, num_rows, MAX_MATRIX_BYTES)


def map_array_file(file: IO[bytes], dtype: DTypeLike, shape: Iterable[int]) -> np.ndarray:
    """Memory-map `file`, which may then be closed. Raise ValueError if `shape` does not fit."""
    if not file.seek(0, 2):
        return np.empty(0, dtype).reshape(*shape)
    array = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
    # Flag the array as writable, or PyTorch would warn and Numba would recompile. A copy-on-write
    # mapping would be writable, but counts against the memory limit.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).reshape(*shape)
