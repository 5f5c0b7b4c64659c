"""The table whose rows are predicted, and the cutoff times of its examples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from khop.errors import DataError, OptionError
from khop.io.table import Table, make_unique_name
from khop.io.text import to_text
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column
from khop.preprocessing.dates import YEAR, parse_durations
from khop.tables.database.linking import LinkedDatabase, LinkedTable, parse_times
from khop.tables.ids import NodeIds
from khop.utils.hashing import hash_int64

MAX_HASHED_COLUMNS = 16
MAX_OUTLIER_FRACTION, RATE_SAMPLE_FRACTION = 0.05, 0.25
MIN_RELATIVE_RATE = 0.05


@dataclass(frozen=True)
class EntityTable:
    database: LinkedDatabase
    name: str
    excluded_columns: tuple[str, ...] = ()

    @property
    def linked(self) -> LinkedTable:
        return self.database.tables[self.name]

    def __len__(self) -> int:
        return self.linked.table.frame.height

    @cached_property
    def hashes(self) -> np.ndarray:
        """A hash of each row's key, or else of its values, which is independent of row order."""
        table, schema = self.linked.table, self.linked.schema
        names = [*schema.key_columns, *table.columns]
        names = [name for name in dict.fromkeys(names) if name not in self.excluded_columns]
        hashes = np.zeros(len(self), np.uint64)
        for name in schema.primary_key or names[:MAX_HASHED_COLUMNS]:
            hashes = hash_int64(hashes + NodeIds(to_text(table.frame[name])).hashes.view(np.uint64))
        return hashes.view(np.int64)

    def get_keys(
        self, index: np.ndarray, time: np.ndarray | None = None, time_name: str | None = None
    ) -> pl.DataFrame:
        """Return the columns that identify the rows `index`, followed by the cutoffs `time`."""
        frame, schema = self.linked.table.frame, self.linked.schema
        columns = [frame[name].gather(index) for name in schema.primary_key or schema.key_columns]
        if not schema.primary_key:
            columns.insert(0, pl.Series(make_unique_name("row", frame.columns), index + 1))
        keys = pl.DataFrame(columns)
        return keys if time is None else append_cutoffs(keys, time, time_name)

    def list_existing_rows(self, cutoff: float) -> np.ndarray:
        time = self.linked.time
        index = np.arange(len(self)) if time is None else np.flatnonzero(time <= cutoff)
        if not len(index):
            raise self.linked.table.make_error(
                f"it has no row up to {format_time(cutoff)}. Pass a later time with --at."
            )
        return index


def append_cutoffs(keys: pl.DataFrame, time: np.ndarray, name: str | None = None) -> pl.DataFrame:
    cutoffs = pl.Series((time * 1e6).round().astype(np.int64)).cast(pl.Datetime("us"))
    return keys.with_columns(cutoffs.alias(make_unique_name(name or "cutoff", keys.columns)))


def find_period_end(time: np.ndarray) -> float:
    """Return the latest finite value of `time` that is not an outlier, or NaN if there is none.

    Outliers, such as a placeholder year 9999, are the last rows if their rate per unit of time is
    below `MIN_RELATIVE_RATE` of the rate before them.
    """
    time = time[np.isfinite(time)]
    if not len(time):
        return np.nan
    time.sort()
    stop = len(time) - 1 - int(np.ceil(MAX_OUTLIER_FRACTION * (len(time) - 1)))
    for start in int((1 - RATE_SAMPLE_FRACTION) * stop), 0:
        if duration := time[stop] - time[start]:
            tail, rate = time[stop:], MIN_RELATIVE_RATE * (stop - start) / duration
            return tail[(np.arange(len(tail)) - rate * (tail - tail[0])).argmax()]
    return time[-1]


def resolve_forecast_cutoff(database: LinkedDatabase, at: object, options: ReadOptions) -> float:
    """Return the Unix time `at`. The default is the database's end time, without outliers."""
    if at is not None or not np.isfinite(database.end_time):
        return resolve_cutoff(database, at, options)
    cutoff = find_period_end(np.concatenate(database.list_times()))
    note = (
        f"Predicting as of {format_time(cutoff)}: the few later rows, up to "
        f"{format_time(database.end_time)}, are outliers. Pass --at for another time."
    )
    if cutoff < database.end_time and note not in database.notes:
        database.notes.append(note)
    return cutoff


def resolve_cutoff(database: LinkedDatabase, at: object, options: ReadOptions) -> float:
    """Return the Unix time `at`. The default is the database's end time, or 0 if it has none."""
    if at is None:
        return database.end_time if np.isfinite(database.end_time) else 0.0
    try:
        cutoff = parse_time(database, str(at), options)
    except DataError:
        cutoff = np.nan
    if not np.isfinite(cutoff):
        raise OptionError(f"--at cannot be {str(at)!r}. Pass a time, as in '2024-01-31 18:00'.")
    return cutoff


def parse_time(database: LinkedDatabase, text: str, options: ReadOptions) -> float:
    values = pl.Series("time", [text])
    column = Column(Table("time", values.to_frame(), range(1)), values, options)
    return float(parse_cutoffs(database, column)[0])


def parse_cutoffs(database: LinkedDatabase, column: Column) -> np.ndarray:
    """Return the Unix times of `column`. A number such as 2010 is a counter if the database's
    times are counters, and else a year or a day number."""
    if 0 < database.end_time < YEAR and column.is_numeric:  # Any counter is a time in 1970.
        return column.to_numbers()
    return parse_times(column, is_date=bool(np.isfinite(database.end_time)))


def parse_label_delay(text: object) -> float | None:
    if text is None:
        return None
    seconds = parse_durations(pl.Series([str(text).strip()]), is_expected=True)
    if seconds is None or not seconds[0] > 0:
        raise OptionError(
            f"--label-delay cannot be {str(text)!r}. Pass a positive duration in weeks, days, "
            "hours or minutes, as in '90 days'."
        )
    return seconds[0]


def format_time(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")
