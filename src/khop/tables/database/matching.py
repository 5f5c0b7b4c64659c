"""Comparison of key values, which may be typed differently in two tables: 7, 7.0 and "7"."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from khop.io.numbers import nullify_missing
from khop.io.table import Table, format_count, format_values, quote_value
from khop.io.text import to_text
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column
from khop.preprocessing.factorize import to_nfc
from khop.tables.database.times import parse_times
from khop.tables.keys import normalize_ids

INTEGER = r"^(0|-?[1-9][0-9]*)(\.0+)?$"  # 007 is text, and differs from 7.
MAX_SLOTS_PER_KEY = 8  # Denser integer keys are looked up in an array, not by a join.


def match_rows(
    parent: Table, key: Sequence[str], child: Table, columns: Sequence[str], options: ReadOptions
) -> np.ndarray:
    """Return the int32 row of `parent` whose `key` equals each row's `columns`, or -1.

    Raise if two rows of `parent` have the same `key`.
    """
    pairs = [
        _cast_to_common_dtype(
            Column(parent, parent.frame[name], options), Column(child, child.frame[other], options)
        )
        for name, other in zip(key, columns, strict=True)
    ]
    keys, values = (
        pl.DataFrame({str(index): pair[side] for index, pair in enumerate(pairs)})
        for side in (0, 1)
    )
    indexed = keys.with_row_index().drop_nulls()
    if keys.dtypes == [pl.Int64] and indexed.height:
        ids = indexed["0"].to_numpy()
        low, high = int(ids.min()), int(ids.max())
        if high - low < MAX_SLOTS_PER_KEY * len(ids) and max(-low, high) < 2**62:
            rows = np.full(high - low + 3, -1, np.int32)  # The first and last slots match no key.
            rows[ids - (low - 1)] = indexed["index"].to_numpy()
            if np.count_nonzero(rows >= 0) == len(ids):
                slots = values["0"].clip(low - 1, high + 1).fill_null(low - 1) - (low - 1)
                return rows[slots.to_numpy()]
    if indexed.drop("index").n_unique() < indexed.height:
        row = indexed["index"].filter(~indexed.drop("index").to_struct().is_first_distinct())[0]
        value = format_values([to_text(parent.frame[name].slice(row, 1))[0] for name in key])
        raise parent.make_error(
            f"the key {value} also occurs in an earlier row, so a reference to it is ambiguous. "
            "Remove the duplicate rows, or declare other keys with --schema.",
            "+".join(key),
            row,
        )
    joined = values.lazy().join(indexed.lazy(), on=keys.columns, how="left", maintain_order="left")
    rows_query = joined.select(pl.col("index").cast(pl.Int32).fill_null(-1))
    return rows_query.collect(engine="streaming").to_series().to_numpy(writable=True)


def find_dangling_rows(child: Table, columns: Sequence[str], parents: np.ndarray) -> np.ndarray:
    """Return the rows of `child` that have no parent although none of their `columns` is null."""
    rows = np.flatnonzero(parents < 0)
    for name in columns:
        values = normalize_key(child.frame[name].gather(rows))
        values = nullify_missing(values) if values.dtype == pl.String else values
        rows = rows[values.is_not_null().to_numpy()]
    return rows


def check_id_spelling(child: Table, column: str, rows: np.ndarray, keys: pl.Series) -> None:
    """Raise if most ids in the dangling `rows` differ from `keys` only in case or leading zeros."""
    ids = normalize_ids([child.frame[column].gather(rows)])
    is_variant = ids.is_in(normalize_ids([keys]).implode())
    if 2 * is_variant.sum() > len(ids):
        raise child.make_error(
            f"{format_count(int(is_variant.sum()), 'id')}, such as "
            f"{quote_value(ids.filter(is_variant).min())}, would match the key {keys.name!r} but "
            "for letter case or leading zeros. Write the ids alike in both tables.",
            column,
        )


def normalize_key(values: pl.Series) -> pl.Series:
    """Return `values` as Int64 if all are integers, and otherwise as text."""
    if values.dtype == pl.Binary:
        return values.bin.encode("hex")
    if values.dtype.is_numeric():
        values = values.fill_nan(None) if values.dtype.is_float() else values
        integers = values.cast(pl.Int64, strict=False)
        is_exact = values.dtype.is_integer() or (integers == values).all()
        if is_exact and integers.null_count() == values.null_count():
            return integers
    text = to_text(values)
    if text.head(100).str.contains(INTEGER).all():
        integers = _parse_integers(text)
        if integers.null_count() == text.null_count():
            return integers
    return to_nfc(text)


def align_keys(first: pl.Series, second: pl.Series) -> list[pl.Series]:
    """Give two results of `normalize_key` one dtype. Only an integer can match an integer."""
    pair = [first, second]
    return pair if first.dtype == second.dtype else list(map(_parse_integers, pair))


def _parse_integers(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Int64:
        return values
    digits = values.str.replace(r"\.0+$", "") if values.str.ends_with(".0").any() else values
    return digits.cast(pl.Int64, strict=False).set(~values.str.contains(INTEGER), None)


def _cast_to_common_dtype(first: Column, second: Column) -> list[pl.Series]:
    if any(column.values.dtype in (pl.Date, pl.Datetime) for column in (first, second)):
        return [pl.Series(parse_times(column), nan_to_null=True) for column in (first, second)]
    return align_keys(normalize_key(first.values), normalize_key(second.values))
