"""Atomic writing of output files and directories, without overwriting inputs or unrelated data."""

import errno
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from khop.errors import OptionError
from khop.io.paged_table import PagedTable
from khop.io.writers import WRITERS, write_content
from khop.persistence import model_file
from khop.tables.store import directory as store
from khop.utils.atomic_write import (
    STAGING_PREFIX,
    create_staging_directory,
    fsync_tree,
    remove_stale_directories,
    rename_directory,
    replace_directory,
    replace_entries,
    replace_file,
)

# Metadata that file managers create. It is deleted when the directory is replaced.
METADATA_FILE = re.compile(r"(?i)\.DS_Store|\._.+|(eh)?thumbs\.db|desktop\.ini|\.directory")
# Entries that a file system, Jupyter or an atomic write creates. They are never moved.
PRESERVED_ENTRY = re.compile(
    r"(?i)lost\+found|\.Trash(es|-\d+)|\.fseventsd|\.Spotlight-V100|\.TemporaryItems|\.snapshot"
    r"|System Volume Information|\$RECYCLE\.BIN|\.ipynb_checkpoints"
    rf"|{re.escape(STAGING_PREFIX)}.+"
)
UNMOVABLE_DIRECTORY_ERRORS = errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM
FORCE_HINT = "Add --force to replace it, or change --out."
FileContent = bytes | pl.DataFrame | PagedTable


@dataclass(frozen=True)
class DirectoryFormat:
    """A type of output directory, recognized by a signature at the start of its marker file."""

    name: str
    entry_names: Collection[str]
    marker_name: str
    signature: bytes

    def check_destination(self, path: Path, input_paths: Iterable[Path], force: bool) -> None:
        """Raise OptionError if a directory of this format cannot be written at `path`."""
        in_place = _is_unmovable_directory(path)
        _check_destination(path, input_paths, inside=in_place)
        remove_stale_directories(path.resolve().parent)
        if in_place:
            remove_stale_directories(path.resolve())
        if _is_within(Path.cwd(), path.resolve()):
            raise OptionError(f"{path} is or contains the working directory. Change --out.")
        if not path.exists() or (path.is_dir() and not _list_contents(path)):
            return
        if not self.matches(path):
            raise OptionError(
                f"{path} exists and is not a khop {self.name}, so --force does not replace it. "
                "Change --out."
            )
        for entry in _list_contents(path):
            if entry.name not in self.entry_names or entry.is_file() != bool(entry.suffix):
                raise OptionError(
                    f"{path} contains {entry.name}, which is not part of a {self.name}, so --force "
                    "does not replace it. Move that entry, or change --out."
                )
        if not force:
            raise OptionError(f"{path} contains a {self.name}. {FORCE_HINT}")

    @contextmanager
    def write_atomically(
        self, path: Path, input_paths: Iterable[Path], force: bool
    ) -> Iterator[Path]:
        """Yield an empty staging directory, which replaces `path` when the context exits."""
        destination, in_place = path.resolve(), _is_unmovable_directory(path)

        def list_old_entries() -> list[Path]:
            self.check_destination(path, input_paths, force)  # Another run may have written it.
            return _list_contents(destination)

        with create_staging_directory(path, inside=in_place) as staging_path:
            (new := staging_path / "new").mkdir()
            yield new
            fsync_tree(new)
            if not in_place:
                self.check_destination(path, input_paths, force)
            if in_place or not _try_rename(new, destination, force):
                replace_entries(new, destination, list_old_entries)

    def matches(self, path: Path) -> bool:
        """Return whether `path` has the signature. A corrupt directory also matches."""
        try:
            with (path / self.marker_name).open("rb") as stream:
                return self.signature in stream.read(64)
        except OSError:
            return False


_RESULT_FILES = "metrics.json", "report.html", "predictions.csv", "embeddings.parquet"
RUN_FORMAT = DirectoryFormat(
    "run", {model_file.FILE_NAME, *_RESULT_FILES}, model_file.FILE_NAME, model_file.SIGNATURE
)
STORE_FORMAT = DirectoryFormat("store", store.CONTENTS, store.MANIFEST, store.SIGNATURE)


def _is_unmovable_directory(path: Path) -> bool:
    """Return whether `path` is a directory that cannot be renamed, and is written in place."""
    with suppress(OSError, RuntimeError):  # It is absent, or `_check_destination` reports it.
        directory = path.resolve()
        names = [entry.name for entry in directory.iterdir()]
        return (
            os.path.ismount(directory)
            or not os.access(directory.parent, os.W_OK)
            or any(map(PRESERVED_ENTRY.fullmatch, names))
        )
    return False


def get_checkpoint_directory(output_directory: Path) -> Path:
    """Return a sibling of `output_directory`, or a subdirectory of it if it is a mount point."""
    directory = output_directory.resolve()
    sibling = Path(f"{directory}.checkpoint")
    is_inside = _is_unmovable_directory(directory) and not sibling.is_dir()
    return shorten_path(directory / f"{STAGING_PREFIX}checkpoint" if is_inside else sibling)


def shorten_path(path: Path) -> Path:
    """Return `path` relative to the working directory, unless it is on another Windows drive."""
    try:
        return Path(os.path.relpath(path))
    except ValueError:
        return path


def _is_metadata_file(path: Path) -> bool:
    return bool(METADATA_FILE.fullmatch(path.name)) and path.is_file()


def _list_contents(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except metadata files and preserved entries."""
    entries = (path for path in directory.iterdir() if not _is_metadata_file(path))
    return [path for path in entries if not PRESERVED_ENTRY.fullmatch(path.name)]


def _try_rename(new: Path, destination: Path, force: bool) -> bool:
    """Rename `new` to `destination`. Return False if that is a bind mount or is in use."""
    try:
        if force and destination.exists():
            replace_directory(new, destination)
        else:
            for file in filter(_is_metadata_file, list(destination.glob("*"))):
                file.unlink(missing_ok=True)
            rename_directory(new, destination)
    except OSError as error:
        if error.errno not in UNMOVABLE_DIRECTORY_ERRORS or not destination.is_dir():
            raise
        return False
    return True


def write_run(
    path: Path, files: Mapping[str, FileContent], input_paths: Iterable[Path], force: bool
) -> None:
    with RUN_FORMAT.write_atomically(path, input_paths, force) as new:
        for name, content in files.items():
            write_content(content, new / name)


def check_table_output(file: Path, input_paths: Iterable[Path], force: bool) -> None:
    if file.suffix.lower() not in WRITERS:
        raise OptionError(f"{file}: --out must end in .csv, .parquet, .xlsx or .vec (word2vec).")
    check_file_output(file, input_paths, force)


def check_file_output(file: Path, input_paths: Iterable[Path], force: bool) -> None:
    _check_destination(file, input_paths)
    if file.is_dir():
        raise OptionError(f"{file} is a directory, and --out must name a file.")
    if file.exists() and not file.is_file():
        raise OptionError(f"{file} is a device or a pipe, and --out must name a regular file.")
    if file.exists() and not force:
        raise OptionError(f"{file} exists. {FORCE_HINT}")


def write_file(file: Path, content: FileContent, force: bool) -> None:
    with create_staging_directory(file) as staging_path:
        write_content(content, new := staging_path / f"new{file.suffix}")
        fsync_tree(new)
        check_file_output(file, [], force)  # A concurrent run may have finished first.
        replace_file(new, file.resolve())


def _check_destination(path: Path, input_paths: Iterable[Path], inside: bool = False) -> None:
    try:
        resolved = path.resolve()
        resolved.exists()
    except (OSError, RuntimeError) as error:  # The name is too long, or symlinks form a loop.
        raise OptionError(f"{path}: cannot be written: {error}. Change --out.") from error
    for file in input_paths:
        if _is_within(file, resolved):
            raise OptionError(f"Writing {path} would replace the input {file}. Change --out.")
        if _is_within(resolved, file) and not RUN_FORMAT.matches(file):
            raise OptionError(f"{path} would be inside the input {file}. Change --out.")
    parent = resolved if inside else next(filter(Path.exists, resolved.parents), resolved)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise OptionError(f"{path}: {parent} is not a writable directory. Change --out.")


def _is_within(path: Path, ancestor: Path) -> bool:
    """Return whether `path` is `ancestor` or its descendant, following symlinks and hard links."""
    try:
        path, ancestor = path.expanduser().resolve(), ancestor.expanduser().resolve()
    except RuntimeError:  # A symlink loop or an unknown user, which reading the input reports.
        return False
    for candidate in path, *path.parents:
        with suppress(OSError):  # `candidate` or `ancestor` does not exist.
            if candidate.samefile(ancestor):
                return True
    return path.is_relative_to(ancestor)
