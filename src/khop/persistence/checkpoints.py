"""The checkpoint file of an unfinished run. Its name is a digest of the options and tables."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from khop import __version__
from khop.errors import DataError, OptionError
from khop.persistence import model_file
from khop.persistence.outputs import write_file
from khop.tables import Data
from khop.tables.store.files import compute_digest
from khop.training.checkpoints import CheckpointManager
from khop.training.context import Context
from khop.training.distributed import ProcessGroup
from khop.utils.atomic_write import remove_stale_directories
from khop.utils.state import State

FILE_PATTERN = "khop-*.safetensors"


def open_checkpoint(
    directory: Path, options: dict[str, Any], data: Data, resume: bool, context: Context
) -> CheckpointManager:
    """Return a manager that resumes from the checkpoint for `options` and `data`, if one exists.

    With `resume`, it is an error if `directory` holds only the checkpoints of other runs.
    """
    group = context.process_group

    @cache
    def get_path() -> Path:
        versions = __version__, model_file.FORMAT_VERSION
        key = [options, _fingerprint_tables(data), group.size, *versions]
        return directory / FILE_PATTERN.replace("*", compute_digest(key))

    def write_checkpoint(states: list[State]) -> None:
        if group.rank == 0:
            write_file(get_path(), model_file.serialize({"trainers": states}), force=True)

    states: list[State] = []
    if group.rank == 0 and any(directory.glob(FILE_PATTERN)):
        if get_path().exists():
            with suppress(DataError):
                states = model_file.read_state(get_path())["trainers"]
            message = f"Resuming from the checkpoint in {directory}."
            context.log(message if states else f"{get_path()} is corrupt. Starting from scratch.")
        elif resume:
            raise OptionError(
                f"{directory} holds the checkpoint of a run with other options, tables or ranks. "
                "Repeat that command, or omit --resume to start from scratch."
            )
    return CheckpointManager(_broadcast_states(states, group), write_checkpoint)


def remove_checkpoints(directory: Path) -> None:
    for path in directory.glob(FILE_PATTERN):
        path.unlink(missing_ok=True)
    remove_stale_directories(directory)
    with suppress(OSError):  # `directory` contains other files, or does not exist.
        directory.rmdir()


def _broadcast_states(states: list[State], group: ProcessGroup) -> list[State]:
    if group.size == 1:
        return states
    group.barrier()
    with TemporaryDirectory() as directory:
        path = Path(directory, model_file.FILE_NAME)
        path.write_bytes(group.broadcast(model_file.serialize({"trainers": states})))
        return model_file.read_state(path)["trainers"]


def _fingerprint_tables(data: Data) -> Any:
    if data.store:
        return data.store.manifest["identity"]
    tables, names = [*data.tables.values(), *data.nodes], [*data.tables]
    if database := data.database:
        tables += [] if database.identity else database.tables.values()
        names += [*database.tables, repr(database.declarations), str(database.identity)]
    frames = [table.frame for table in tables]
    frames = [frame.select(pl.exclude(pl.Object)).with_row_index(" ") for frame in frames]
    hashes = [(frame.columns, int(frame.hash_rows().to_numpy().sum())) for frame in frames]
    return [pl.__version__, names, hashes]
