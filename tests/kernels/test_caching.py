import errno
from pathlib import Path

import numba
import pytest

from khop.kernels.cpu.compiler.caching import _compute_fingerprint, compile_cached


def double(x):
    return 2 * x


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def count_cache_hits():
    """Return how many of two signatures load from the disk cache, as in a new process."""
    compiled = compile_cached(numba.njit, double, "double")
    assert (compiled(2), compiled(0.25)) == (4, 0.5)
    return compiled.stats.cache_hits.total()


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[:98:-1]])
def test_a_corrupt_entry_is_recompiled_and_saved(cache_directory, corrupt):
    assert (count_cache_hits(), count_cache_hits()) == (0, 2)
    entry, _ = cache_directory.rglob("*.nb?")
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert (count_cache_hits(), count_cache_hits()) == (1, 2)


def test_a_full_disk_causes_recompilation(cache_directory, monkeypatch):
    def raise_os_error(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_os_error)
    assert (count_cache_hits(), count_cache_hits()) == (0, 0)


def test_a_read_only_cache_directory_causes_recompilation(monkeypatch):
    def raise_os_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_os_error)
    assert (count_cache_hits(), count_cache_hits()) == (0, 0)


def test_changing_boundscheck_invalidates_the_cache(cache_directory, monkeypatch):
    assert count_cache_hits() == 0
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK)
    monkeypatch.setattr(
        "khop.kernels.cpu.compiler.caching._compute_fingerprint", _compute_fingerprint.__wrapped__
    )
    assert count_cache_hits() == 0
