"""Conversion of a column of any dtype to strings."""

from collections.abc import Callable

import polars as pl

MAX_SHORT_ROWS = 500  # Up to this length, a Python loop is faster than a Polars expression.


def is_short_and_all(text: pl.Series, predicate: Callable[[str], bool]) -> bool:
    """Return whether `text` is short enough for a Python loop and satisfies `predicate`."""
    return len(text) <= MAX_SHORT_ROWS and all(map(predicate, set(text.to_list()) - {None}))


def to_text(values: pl.Series) -> pl.Series:
    """Convert `values` to stripped strings, with null for empty ones and "3" for the float 3.0."""
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Binary):
        strings = [None if items is None else str(items) for items in values.to_list()]
        return pl.Series(values.name, strings, pl.String)
    if values.dtype.is_float():
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    text = (values.dt.to_string() if values.dtype == pl.Duration else values).cast(pl.String)
    if values.dtype.is_integer() or is_short_and_all(text, lambda s: s != "" and s == s.strip()):
        return text
    text = text.str.strip_chars()
    return text.zip_with(text != "", pl.Series([None], dtype=pl.String))  # Faster than `replace`.
