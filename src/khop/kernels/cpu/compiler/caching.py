"""The on-disk cache of compiled kernels.

Numba's own cache has one index file per function. After concurrent writes by two processes, that
index can map a signature to the wrong machine code. Numba also raises an error if a file is corrupt
or the disk is full. This cache stores each entry in one file with a checksum, and a failed read or
write only causes a recompilation.
"""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from khop.kernels.cpu.compiler.processor import LANES, NUM_REGISTERS


def compile_cached(compiler: Callable[[Any], Any], function: Any, name: str) -> Any:
    """Return `compiler(function)`, cached on disk under `name`."""
    function.__qualname__ = f"{name}_{_compute_fingerprint():08x}"
    compiled = compiler(function)
    # Numba raises RuntimeError if no cache directory is writable. Caching is then disabled.
    with suppress(RuntimeError):
        compiled._cache = _KernelCache(function)
    return compiled


@cache
def _compute_fingerprint() -> int:
    """Hash the sources and settings that affect the machine code but not Numba's cache key."""
    sources = b"".join(
        path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))
    )
    settings = (
        numba.__version__,
        llvmlite.__version__,
        numba.config.BOUNDSCHECK,
        LANES,
        NUM_REGISTERS,
    )
    return zlib.crc32(sources + repr(settings).encode())


class _KernelCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(Path(self.cache_path, self._impl.filename_base))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load `signature` without the base method's compiler imports, which take 0.2 s."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


class _CacheFiles:
    def __init__(self, stem: Path) -> None:
        self.stem = stem

    def _get_path(self, key: Any) -> Path:
        return Path(f"{self.stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            contents = self._get_path(key).read_bytes()
            if contents == _prepend_checksum(contents[32:]):
                return pickle.loads(contents[32:])
        return None

    def save(self, key: Any, code: Any) -> None:
        self._get_path(key).write_bytes(_prepend_checksum(dumps(code)))


def _prepend_checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest() + data


def install_compile_listener(callback: Callable[[], None]) -> AbstractContextManager:
    """Return a context manager that calls `callback` once, at Numba's first compilation."""

    class CompileListener(event.Listener):
        is_pending = True

        def on_start(self, _: Any) -> None:
            if self.is_pending:
                self.is_pending = False
                callback()

        def on_end(self, _: Any) -> None:
            pass

    return event.install_listener("numba:run_pass", CompileListener())
