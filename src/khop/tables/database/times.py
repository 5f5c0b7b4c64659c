"""Parsing of time columns, which hold dates, text or numbers."""

import re
from dataclasses import replace

import numpy as np
import polars as pl

from khop.io.numbers import nullify_missing
from khop.io.table import SAMPLE_SIZE, Table
from khop.io.text import to_text
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column
from khop.preprocessing.dates import DAY, YEAR
from khop.preprocessing.time_units import DATE_UNITS, SERIAL_DAYS

TEXT_FORMATS = (
    *("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f%#z"),
    *("%Y%m%d %H:%M:%S%.f", "%Y%m%dT%H%M%S%#z"),
    "%d/%b/%Y:%H:%M:%S %z",  # Web servers' logs.
    "%d-%b-%y %I.%M.%S%.f %p",  # Oracle.
    "%d%b%Y:%H:%M:%S",  # SAS.
)
COMPACT_FORMAT, FIRST_OF_JANUARY = "%Y%m%d%H%M%S", 1_01_000000
JULIAN_DAY_OF_EPOCH = 2_440_587.5
SERIAL_RANGE = 30_000, 55_000  # A spreadsheet's day numbers from 1982 to 2050.
MAX_UNIX_SECONDS = 1e11  # The year 5138. A larger number has a smaller unit.
MIN_TIME, MAX_TIME = -1_900 * YEAR, 1_000 * YEAR  # The years 70 and 2970.
# The zero dates of Unix, SQL Server and spreadsheets.
ZERO_DATES = ["1970-01-01", "1900-01-01", "1753-01-01", "1899-12-30", "1899-12-31"]
EPOCHS, MAX_EPOCH_DISTANCE = np.array(ZERO_DATES, "datetime64[s]").astype(np.float64), 5 * YEAR


def read_times(table: Table, column: str, options: ReadOptions) -> np.ndarray:
    """Return the Unix times in `column`, with NaN for missing values and placeholders."""
    return _mask_placeholders(parse_times(Column(table, table.frame[column], options)))


def parse_times(column: Column, is_date: bool = False) -> np.ndarray:
    """Return the float64 Unix times of `column`, with NaN for missing values. With `is_date`,
    small numbers are years or day numbers, whatever the column's name."""
    dtype = column.values.dtype
    if dtype in (pl.Date, pl.Datetime):
        return column.to_timestamps()[0]
    if dtype == pl.String and (is_zero := column.values.str.starts_with("0000-00-00")).any():
        column = replace(column, values=column.values.set(is_zero, None))  # MySQL's null date.
    sample = nullify_missing(to_text(column.values.drop_nulls().head(SAMPLE_SIZE))).drop_nulls()
    if dtype.is_numeric() or (len(sample) and sample.cast(pl.Float64, strict=False).count()):
        return _convert_numbers(column, is_date)
    for time_format in TEXT_FORMATS if len(sample) else ():  # Ten times the general parser's speed.
        if not sample.str.to_datetime(time_format, strict=False).has_nulls():
            times = column.text.str.to_datetime(time_format, time_unit="ms", strict=False)
            if times.null_count() == column.text.null_count():
                return times.dt.epoch("ms").to_numpy() / 1000
    if dtype == pl.Time:
        raise column.make_error("it holds times of day without dates. Use a column of dates.")
    return column.to_timestamps()[0].astype(np.float64).round(3)


def _mask_placeholders(times: np.ndarray) -> np.ndarray:
    """Replace by NaN the dates that stand for an unknown time, such as 9999-12-31."""
    is_placeholder = (times < MIN_TIME) | (times > MAX_TIME)
    for epoch in EPOCHS:  # One is a real time only if there are others near it.
        if (is_epoch := times == epoch).any():
            distances = np.abs(times[~is_epoch & ~is_placeholder & ~np.isnan(times)] - epoch)
            if len(distances) and distances.min() > MAX_EPOCH_DISTANCE:
                is_placeholder |= is_epoch
    return np.where(is_placeholder, np.nan, times) if is_placeholder.any() else times


def _convert_numbers(column: Column, is_date: bool) -> np.ndarray:
    """Convert years, dates such as 20240131, day numbers, or Unix times in any unit."""
    values = column.to_numbers("Write every time as a number, or every time as a date.")
    if not len(present := values[np.isfinite(values) & (values != 0)]):
        return values
    low, high = present.min(), present.max()
    # Small numbers may also count seconds, so the column's name decides.
    is_date = is_date or bool(re.search(r"(?i)date|year|season", column.name))
    # The digits that follow the year: none, or up to the month, day, minute or second.
    for digit_count in [0] * is_date + [2, 4, 8, 10]:
        unit, scale = 10**digit_count, 10 ** (10 - digit_count)
        if 1800 * unit <= low and high < 2200 * unit and (present == present.round()).all():
            digits = pl.Series(values * scale + FIRST_OF_JANUARY % scale, nan_to_null=True)
            text = digits.cast(pl.Int64).cast(pl.String)
            if (dates := text.str.to_datetime(COMPACT_FORMAT, strict=False)).count() == len(
                present
            ):
                return dates.dt.epoch("s").to_numpy().astype(np.float64)
    if low >= 2_400_000 and high < 2_500_000:  # As SQLite's julianday() returns.
        return ((values - JULIAN_DAY_OF_EPOCH) * DAY).round()
    is_date = is_date or column.table.file_format == "workbook"
    start, stop = (10_000, 80_000) if is_date else SERIAL_RANGE
    if start < low and high < stop:
        day_length, epoch = DATE_UNITS[SERIAL_DAYS]
        return (values * day_length + epoch).round()
    magnitude, divisor = np.median(np.abs(present)), 1
    while magnitude / divisor >= MAX_UNIX_SECONDS:
        divisor *= 1000
    return (values / divisor).round(3)
