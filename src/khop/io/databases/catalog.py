"""What the readers of databases have in common."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from khop.errors import OptionError
from khop.io.frames import clean_table, create_table
from khop.io.limits import check_table_size
from khop.io.table import Table, format_values, normalize_name

MAX_BINARY_ID_BYTES = 32
SIZE_REMEDY = "Copy fewer rows or columns to another database"
PREDICTION_COLUMN = re.compile(r".+_(predicted|probability_.+)")
MAX_OUTPUT_KEY_COLUMNS = 5  # A key, a cutoff, a rank, a label and a split.
EXAMPLES_NAME = re.compile(
    r"(?i)(?<![a-z])(train|val|valid|validation|test|holdout|labels?)(?![a-z])"
)
LABEL_NAMES = {"label", "target", "split", "y"}


class DeclaredReference(NamedTuple):
    columns: list[str]
    table: str
    referenced_columns: list[str]  # Empty for the primary key.


@dataclass(frozen=True)
class CatalogEntry:
    """A table that has not been read yet."""

    read: Callable[[], Table]
    primary_key: list[str] = field(default_factory=list)
    references: list[DeclaredReference] = field(default_factory=list)
    skip_reason: str | None = None
    """Why it is read only if a schema names it, such as "views"."""
    paths: Sequence[Path] = ()


Catalog = dict[str, CatalogEntry]


def import_extra(module: str, purpose: str) -> Any:
    """Import `module` and pyarrow, through which all drivers return their tables."""
    try:
        import_module("pyarrow")
        return import_module(module)
    except ImportError:
        packages = dict.fromkeys([module.partition(".")[0].replace("_", "-"), "pyarrow"])
        raise OptionError(
            f"{purpose} needs khop's `db` extra. Run: pip install {' '.join(packages)}"
        ) from None


def is_prediction(table: Table) -> bool:
    """Return whether `table` has the columns that `khop predict` writes."""
    if {"cutoff", "rank", "score"} <= set(table.columns):  # Recommendations.
        return True
    key_count = sum(not PREDICTION_COLUMN.fullmatch(column) for column in table.columns)
    return key_count < len(table.columns) and key_count <= MAX_OUTPUT_KEY_COLUMNS


def find_skip_reason(name: str, table: Table, labels: Table | None) -> str | None:
    """Return why the table `name` would leak the labels, if it holds predictions or examples."""
    if is_prediction(table):
        return "predictions"
    names = set(map(normalize_name, table.columns))
    if not labels or names != set(map(normalize_name, labels.columns)):
        return None
    # Otherwise `labels` may be a selection from the table.
    is_named = names & LABEL_NAMES or EXAMPLES_NAME.search(name)
    is_copy = table.frame.height == labels.frame.height
    return "tables with the columns of --labels" if is_named or is_copy else None


def name_tables(pairs: Collection[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Name each (SQL schema, table) by its table, or by both if that is not unique."""
    counts = Counter(table for _, table in pairs)
    return {pair: "_".join(pair) if counts[pair[1]] > 1 else pair[1] for pair in pairs}


def collect_chunks(chunks: Iterable[pl.DataFrame]) -> list[pl.DataFrame]:
    """Return `chunks` as a list, or raise as soon as they exceed the size limit of a table."""
    frames, byte_count = [], 0.0
    for frame in chunks:
        frames.append(frame)
        check_table_size(byte_count := byte_count + frame.estimated_size(), SIZE_REMEDY)
    return frames


def read_record_batches(reader: Any) -> pl.DataFrame:
    """Read a `pyarrow.RecordBatchReader`, within the size limit of a table."""
    chunks = collect_chunks(map(pl.DataFrame, reader))
    return pl.concat(chunks, rechunk=True) if chunks else pl.DataFrame(reader.schema.empty_table())


def create_sql_table(database_name: str, name: str, frame: pl.DataFrame) -> Table:
    """Return `frame` as a table, with binary ids as text and without other binary columns."""
    columns, dropped = [], []
    for values in frame:
        if values.dtype != pl.Binary:
            columns.append(values)
        elif (values.bin.size() <= MAX_BINARY_ID_BYTES).all():
            columns.append(values.bin.encode("hex"))
        else:
            dropped.append(values.name)
    table = create_table(f"{database_name}, table {name!r}", pl.DataFrame(columns))
    note = f"{table.name}: skipped the binary data in {format_values(dropped)}."
    table = replace(table, notes=(note,) if dropped else ())
    return clean_table(table) if columns else table
