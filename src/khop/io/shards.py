"""Reading of a table in chunks, from one file or from a directory of its shards."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.compression import FilePath
from khop.io.files import TableFile, read_file, translate_read_errors
from khop.io.header import name_columns
from khop.io.table import FILE_ROW_STRIDE, Table, format_values

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_shards(source: FilePath, role: str, encoding: str | None) -> Iterator[Table]:
    """Yield one or more chunks of `source`, each with the columns of the first chunk."""
    files, columns = [Path(source)], None
    if (directory := Path(source).expanduser()).is_dir():
        files = list_shards(directory)
        if not files:
            raise DataError(f"{source}: the directory has no table. Check the job that wrote it.")
    names = tuple(map(str, files))
    for file_index, file in enumerate(files):
        for table in read_file(TableFile(str(file), encoding), role, chunked=True):
            table = _add_partition_columns(table, file, directory)
            columns = columns or table.columns
            if set(table.columns) != set(columns):
                raise table.make_error(
                    f"its columns are {format_values(table.columns)}, but the first rows of "
                    f"{source} have {format_values(columns)}. Give every part the same columns."
                )
            frame, rows = table.frame.select(pl.selectors.by_name(columns)), table.row_numbers
            rows = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
            rows = rows + file_index * FILE_ROW_STRIDE
            yield replace(table, name=str(source), frame=frame, row_numbers=rows, files=names)


def list_shards(directory: Path) -> list[Path]:
    return sorted(file for file in directory.rglob("*") if _is_part_file(file, directory))


def _is_part_file(file: Path, directory: Path) -> bool:
    """Return whether `file` holds data, unlike Spark's metadata files _SUCCESS and .crc."""
    is_metadata = any(name.startswith((".", "_")) for name in file.relative_to(directory).parts)
    return file.is_file() and file.stat().st_size > 0 and not is_metadata


def _add_partition_columns(table: Table, file: Path, directory: Path) -> Table:
    """Add to `table` the Hive partition columns in the path of `file`, such as split=train."""
    names = file.relative_to(directory).parent.parts if directory.is_dir() else ()
    pairs = (map(unquote, name.split("=", 1)) for name in names if "=" in name)
    values = {key: None if v == HIVE_NULL else v for key, v in pairs if key not in table.columns}
    if not values:
        return table
    with translate_read_errors(file):
        columns = (pl.lit(value, pl.String).alias(key) for key, value in values.items())
        frame = table.frame.with_columns(columns)
        return replace(table, frame=name_columns(frame, frame.columns))
