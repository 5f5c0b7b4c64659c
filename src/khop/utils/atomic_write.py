"""Atomic replacement of files and directories through a staging directory."""

import ctypes
import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from filelock import FileLock

from khop.errors import KhopError, OptionError

STAGING_PREFIX = ".khop-"
BACKUP, COMMITTED = "old", "committed"  # Subdirectories of a staging directory.
RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")  # Polars and safetensors raise no OSError.
PARQUET_FOOTER_ERROR = "Invalid thrift: transport error"  # This Polars error has no errno.
AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def create_staging_directory(path: Path, *, inside: bool = False) -> Iterator[Path]:
    """Yield a temporary directory beside `path`, or `inside` it, on the same file system."""
    parent = path.resolve() if inside else path.resolve().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        remove_stale_directories(parent)
        staging_path = parent / f"{STAGING_PREFIX}{token_hex(8)}"
        with _lock_staging(staging_path, timeout=-1):
            staging_path.mkdir()
            yield staging_path
    except KhopError:
        raise
    except Exception as error:
        if match := RUST_OS_ERROR.search(str(error)):
            cause = os.strerror(int(match[1]))
        elif isinstance(error, OSError):
            cause = error.strerror or str(error)
        elif PARQUET_FOOTER_ERROR in str(error):
            cause = "no disk space or quota left for the Parquet footer"
        else:
            raise
        message = f"{path}: cannot be written: {cause}. Fix the cause, or change --out."
        raise OptionError(message) from error


def fsync_tree(path: Path) -> None:
    """Flush the file `path`, or all files in the directory `path`, to disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())


def replace_directory(new: Path, destination: Path) -> None:
    """Replace the directory `destination` by `new`, which is in a staging directory."""
    if _exchange(new, destination):
        return
    # Windows and NFS need two renames. If the second fails, `_finish_staging` undoes the first.
    (new.parent / BACKUP).mkdir()
    destination.rename(new.parent / BACKUP / destination.name)
    new.rename(destination)


def rename_directory(new: Path, destination: Path) -> None:
    """Rename `new` to `destination`, which must be absent or an empty directory."""
    try:
        new.rename(destination)
    except (FileExistsError, PermissionError):  # Windows cannot rename onto a directory.
        if not destination.is_dir():
            raise
        destination.rmdir()
        new.rename(destination)


def replace_file(new: Path, destination: Path) -> None:
    try:
        new.replace(destination)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(new, destination)  # A bind-mounted file can only be overwritten.
        fsync_tree(destination)


def replace_entries(new: Path, directory: Path, list_old: Callable[[], Iterable[Path]]) -> None:
    """Move the entries of `new` into `directory`, such as a mount point, without renaming it.

    `list_old` runs under a lock, and returns the entries to remove. If the process is killed,
    `remove_stale_directories` restores the old entries or moves the remaining new ones.
    """
    staging_path = directory / f"{STAGING_PREFIX}{0:016}"  # A fixed name serializes the writers.
    with _lock_staging(staging_path, timeout=-1):
        (staging_path / BACKUP).mkdir(parents=True)
        fsync_tree(moved := Path(shutil.move(new, staging_path / "new")))
        for old in list(list_old()):
            old.rename(staging_path / BACKUP / old.name)
        moved.rename(staging_path / COMMITTED)


def remove_stale_directories(parent: Path) -> None:
    """Recover and remove the staging directories that killed processes left in `parent`."""
    for lock in parent.glob(f"{STAGING_PREFIX}{'[0-9a-f]' * 16}.lock"):
        with suppress(OSError), _lock_staging(lock.with_suffix(""), timeout=0):  # Skip if in use.
            pass


@contextmanager
def _lock_staging(staging_path: Path, timeout: float) -> Iterator[None]:
    """Lock `staging_path` and remove it on exit. The lock file is removed last."""
    with FileLock(lock := staging_path.with_suffix(".lock"), timeout):
        try:
            _finish_staging(staging_path)  # A previous lock holder may have been killed.
            yield
        finally:
            _finish_staging(staging_path)
            with suppress(OSError):  # Windows removes it on release.
                lock.unlink()


def _finish_staging(staging_path: Path) -> None:
    """Complete a committed replacement or undo an uncommitted one, then remove `staging_path`."""
    if (staging_path / COMMITTED).is_dir():
        # Move files last, so that a store's manifest appears after the directories that it lists.
        for new in sorted((staging_path / COMMITTED).iterdir(), key=Path.is_file):
            new.rename(staging_path.with_name(new.name))
    else:
        for old in list(staging_path.glob(f"{BACKUP}/*")):
            if not (destination := staging_path.with_name(old.name)).exists():
                old.rename(destination)
    if (staging_path / BACKUP).exists():  # A partially deleted backup must never be restored.
        (staging_path / BACKUP).rename(staging_path / "replaced")
    shutil.rmtree(staging_path, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap `first` and `second` atomically. Return False if the system does not support it."""
    with suppress(AttributeError):  # The C library is too old.
        if sys.platform == "linux":
            swap = ctypes.CDLL(None).renameat2
            return swap(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0
        if sys.platform == "darwin":
            return ctypes.CDLL(None).renamex_np(bytes(first), bytes(second), RENAME_EXCHANGE) == 0
    return False
