"""A frame with its origin, so that error messages can name the file, row and column."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import Enum, auto
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.numbers import infer_decimal_mark
from khop.io.text import to_text

SAMPLE_SIZE = 2_000
FILE_ROW_STRIDE = 1 << 40
POLARS_ERRORS = pl.exceptions.PolarsError, pl.exceptions.PanicException  # Panics bypass Exception.
EMPTY_MESSAGE = "it is empty. Check the step that wrote it"
NO_ROWS_MESSAGE = "it has a header but no rows. Check the step that wrote it."


class DecimalMarkConfidence(Enum):
    """The source of a table's decimal mark, which decides how a value such as 1,234 is read."""

    INFERRED = auto()  # Some values can be parsed only with this mark.
    SPECIFIED = auto()  # The separator, an option or the training tables determine it.
    DEFAULT = auto()  # Nothing determines it, so the file format's usual mark applies.
    CONFLICTING = auto()  # The training tables had the other mark.


@dataclass(frozen=True)
class Table:
    name: str
    frame: pl.DataFrame
    row_numbers: range | np.ndarray  # Each row's number in the source, for error messages.
    has_header: bool = True
    decimal: str = "."  # The default decimal mark.
    decimal_confidence: DecimalMarkConfidence = DecimalMarkConfidence.DEFAULT
    notes: tuple[str, ...] = ()
    # The concatenated files. The `row_numbers` of file i are offset by i * FILE_ROW_STRIDE.
    files: tuple[str, ...] = ()
    # Columns that hold a data frame's unnamed index. They may be ids, but are never features.
    index_columns: tuple[str, ...] = ()
    # Set only for formats that affect parsing, such as "json", which stores durations as numbers.
    file_format: str = ""
    is_header_ambiguous: bool = False  # The header could equally be the first edge.
    key_columns: tuple[str, ...] = ()  # The endpoint or key columns that a store has recorded.
    node_table: "Table | None" = None  # The node table of a graph file.

    @cached_property
    def columns(self) -> list[str]:
        return self.frame.columns

    @cached_property
    def _column_lookup(self) -> dict[str, str]:
        normalized = {normalize_name(name): name for name in reversed(self.columns)}
        if self.file_format in ("smiles", "ntriples"):  # Also by number, as in any headerless file.
            normalized = {str(n): name for n, name in enumerate(self.columns, 1)} | normalized
        return normalized | {name: name for name in self.columns}

    def find_column(self, name: str) -> str | None:
        """Return the column that equals `name`, exactly or after `normalize_name`, or None."""
        return self._column_lookup.get(name) or self._column_lookup.get(normalize_name(name))

    def check_header(self) -> None:
        """Raise if the header may be an edge. Callers skip this if an option names a column."""
        if self.is_header_ambiguous:
            source, target = map(quote_value, self.columns[:2])
            raise self.make_error(
                f"its first row, {format_values(self.columns)}, could be a header or an edge. "
                f"If it is a header, pass --source {source} --target {target}. "
                "Otherwise add a header that starts with source,target."
            )

    def take(self, index: np.ndarray) -> Self:
        """Select rows by `index`; -1 gives a row of nulls."""
        frame = self.frame[pl.Series(index, dtype=pl.Int64).cast(pl.UInt32, strict=False)]
        if isinstance(row_numbers := self.row_numbers, range):
            row_numbers = np.arange(row_numbers.start, row_numbers.stop)
        return replace(self, frame=frame, row_numbers=np.append(row_numbers, 0)[index])

    def drop_columns(self, *names: str | None) -> Self:
        """Drop the columns `names`, ignoring those that do not exist."""
        dropped = {self.find_column(name) for name in names if name}
        kept = [values for values in self.frame if values.name not in dropped]
        return replace(self, frame=pl.DataFrame(kept))

    def resolve_decimal_mark(
        self, names: Sequence[str], decimal_option: str | None, training_marks: list[str]
    ) -> Self:
        """Infer the mark from columns `names`, else use `decimal_option` or `training_marks`."""
        selected = set(map(self.find_column, names))
        strings = [s for s in self.frame if s.dtype == pl.String and s.name in selected]
        sample = pl.DataFrame(strings).head(max(8, SAMPLE_SIZE // max(len(strings), 1))).rows()
        mark, confidence = self.decimal, self.decimal_confidence
        if inferred := infer_decimal_mark({value for row in sample for value in row if value}):
            mark, confidence = inferred, DecimalMarkConfidence.INFERRED
        elif decimal_option:
            mark, confidence = (
                "." if decimal_option == "point" else ",",
                DecimalMarkConfidence.SPECIFIED,
            )
        elif training_marks:
            is_consistent = training_marks == [mark]
            confidence = (
                DecimalMarkConfidence.SPECIFIED
                if is_consistent
                else DecimalMarkConfidence.CONFLICTING
            )
        return replace(self, decimal=mark, decimal_confidence=confidence)

    @property
    def has_decimal_point(self) -> bool:
        return self.decimal == "." and self.decimal_confidence != DecimalMarkConfidence.CONFLICTING

    def make_error(self, text: str, column: str | None = None, row: int | None = None) -> DataError:
        """Create an error whose message is `text`, prefixed with the file, `row` and `column`."""
        location = [self.name]
        if row is not None:
            file, number = divmod(int(self.row_numbers[row]), FILE_ROW_STRIDE)
            location = [self.files[file] if self.files else self.name, f"row {number}"]
        if column is not None:
            location.append(f"column {column!r}")
        return DataError(f"{', '.join(location)}: {text}")


def locate_column(tables: Sequence[Table], name: str, purpose: str) -> tuple[int, str]:
    """Return the index of the first of `tables` with column `name`, and its exact name there."""
    for index, table in enumerate(tables):
        if column_name := table.find_column(name):
            return index, column_name
    if not tables:
        cause = f"There is no node table to hold {name!r} {purpose}."
        raise DataError(f"{cause} Give one with --nodes.")
    columns = {normalize_name(column): column for table in tables for column in table.columns}
    matches = get_close_matches(normalize_name(name), columns, n=1)
    suggestion = f"Did you mean {columns[matches[0]]!r}? " if matches else ""
    raise DataError(
        f"{' and '.join(table.name for table in tables)}: there is no column {name!r} {purpose}. "
        f"{suggestion}Add it, or name one of {format_values(list(columns.values()), 12)}."
    )


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold().replace("_", " ")


def make_unique_name(name: str, existing: Collection[str]) -> str:
    """Append underscores to `name` until it differs from all `existing` names."""
    return make_unique_name(name + "_", existing) if name in existing else name


def format_values(values: Sequence[str], limit: int = 5) -> str:
    """Join the first `limit` of `values`, quoted so that control characters are escaped."""
    text = ", ".join(map(quote_value, values[:limit]))
    return text if len(values) <= limit else f"{text} and {len(values) - limit:,} more"


def quote_value(value: object, limit: int = 60) -> str:
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def format_count(number: int | np.integer, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def concatenate_chunks(tables: Sequence[Table]) -> Table:
    frame = pl.concat([table.frame for table in tables], how="vertical_relaxed")
    rows = np.concatenate([np.asarray(table.row_numbers, int) for table in tables])
    return replace(tables[0], frame=frame, row_numbers=rows)


def concatenate_files(first: Table, others: Sequence[Table], required: Sequence[str]) -> Table:
    """Concatenate files. Columns of `first` that are not `required` may be absent from `others`."""
    if not others:
        return first
    columns = []
    for values in first.frame:
        chunks = [values]
        for table in others:
            if values.name in required or table.find_column(values.name):
                _, name = locate_column([table], values.name, f"as in {first.name}")
                chunks.append(table.frame[name])
            else:
                chunks.append(values.clear(table.frame.height))
        is_mixed = len({chunk.dtype for chunk in chunks}) > 1
        columns.append(pl.concat(list(map(to_text, chunks)) if is_mixed else chunks))
    tables = [first, *others]
    numbers = [np.asarray(t.row_numbers, int) + i * FILE_ROW_STRIDE for i, t in enumerate(tables)]
    rows = np.concatenate(numbers)
    notes, files = tuple(note for t in tables for note in t.notes), tuple(t.name for t in tables)
    return replace(first, frame=pl.DataFrame(columns), row_numbers=rows, notes=notes, files=files)
