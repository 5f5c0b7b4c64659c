"""Conversion of values to integer codes, as by pandas' `factorize` and `Index.get_indexer`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from khop.io.text import is_short_and_all

MAX_DICT_ROWS = 4_000  # Up to this size, a dict lookup is faster than the fixed cost of a join.
MAX_SORTED_ROWS, MIN_SAMPLED_ROWS = 10_000, 100_000


def get_indexer(values: pl.Series, keys: pl.Series | Sequence[str]) -> np.ndarray:
    """Return the index of each of `values` in the unique `keys`, or -1, comparing in NFC."""
    keys = pl.Series("key", keys, pl.String)
    indices = _look_up_exact(values, keys)
    missing = np.flatnonzero(indices < 0)
    if len(missing) and len(missing := missing[find_non_ascii(values[missing])]):
        rows = find_non_ascii(keys)
        rows = rows[to_nfc(keys.gather(rows)).is_first_distinct().to_numpy()]
        matches = _look_up_exact(to_nfc(values.gather(missing)), to_nfc(keys.gather(rows)))
        indices[missing] = np.append(rows.astype(np.int32), -1)[matches]
    return indices


def find_non_ascii(text: pl.Series) -> np.ndarray:
    if is_short_and_all(text, str.isascii):
        return np.zeros(0, np.uint32)
    return (text.str.len_bytes() != text.str.len_chars()).arg_true().to_numpy()


def to_nfc(text: pl.Series) -> pl.Series:
    """Normalize `text` to NFC, the Unicode form in which ids are compared."""
    return text.str.normalize("NFC") if len(find_non_ascii(text)) else text


def merge_unicode_forms(ids: pl.Series) -> pl.Series:
    """Normalize to NFC those `ids` that occur in several Unicode forms."""
    if not len(rows := find_non_ascii(ids)):
        return ids
    if (normalized := to_nfc(original := ids.gather(rows))).equals(original):
        return ids
    forms = pl.DataFrame({"original": original, "nfc": normalized})
    is_mixed = pl.col("original").n_unique().over("nfc") > 1
    merged = forms.select(pl.when(is_mixed).then("nfc").otherwise("original")).to_series()
    return ids.clone().scatter(rows, merged)


def _look_up_exact(values: pl.Series, keys: pl.Series) -> np.ndarray:
    if len(values) + len(keys) <= MAX_DICT_ROWS and values.dtype == pl.String:
        index = dict(zip(keys.to_list(), range(len(keys)), strict=True)) | {None: -1}
        return np.array([index.get(value, -1) for value in values.to_list()], np.int32)
    indexed = keys.to_frame("key").with_row_index()
    joined = values.to_frame("key").join(indexed, on="key", how="left", maintain_order="left")
    return joined["index"].cast(pl.Int32).fill_null(-1).to_numpy(writable=True)


def factorize(values: pl.Series, seed: int = 0) -> tuple[np.ndarray, pl.Series]:
    """Return codes and unordered unique values, such that `uniques[codes]` equals `values`.

    A vectorized hash table without probing is three times as fast as a cast to Categorical. Each
    slot holds one value, and colliding values are factorized again with a new hash `seed`.
    """
    if len(values) <= MAX_DICT_ROWS and values.dtype == pl.String and not values.has_nulls():
        strings = values.to_list()
        index = {string: code for code, string in enumerate(sorted(set(strings)))}
        uniques = pl.Series(values.name, list(index), pl.String)
        return np.fromiter(map(index.get, strings), np.int32, len(strings)), uniques
    if len(values) <= MAX_SORTED_ROWS and not values.has_nulls():  # Sorting is faster.
        ranks = values.rank("dense").to_numpy().astype(np.int32) - 1
        rows = np.empty(ranks.max(initial=-1) + 1, np.int64)
        rows[ranks] = np.arange(len(ranks))
        return ranks, values.gather(rows)
    value, table_size = pl.col("value"), len(values) // 4 + 64
    slots = _select_streaming(values, (value.hash(seed) % table_size).cast(pl.UInt32))
    table = np.full(table_size, -1, dtype=np.int32)
    step = 4 if len(values) > MIN_SAMPLED_ROWS else 1  # A sample finds the frequent values.
    table[slots.to_numpy()[::step]] = np.arange(0, len(values), step, dtype=np.int32)
    used = np.flatnonzero(table >= 0)
    uniques = values.gather(table[used]).rechunk()
    table.fill(0)
    table[used] = np.arange(len(used))

    codes = _select_streaming(slots, _gather(pl.Series(table), value))
    encoded = pl.DataFrame({"value": values, "code": codes}).lazy().with_row_index()
    is_collision = value.ne_missing(_gather(uniques, pl.col("code")))
    collisions = encoded.filter(is_collision).collect(engine="streaming")
    result = codes.to_numpy(writable=True)
    if not collisions.height:
        return result, uniques
    new_codes, new_uniques = factorize(collisions["value"], seed + 1)
    result[collisions["index"].to_numpy()] = new_codes + len(uniques)
    return result, pl.concat([uniques, new_uniques])


def factorize_sorted(values: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Factorize `values` with the uniques sorted by length, then text, so that 2 precedes 10."""
    rows = values.to_frame("value").lazy().with_row_index()
    frame = rows.sort(pl.col("value").str.len_bytes(), "value").collect(engine="streaming")
    codes = np.empty(len(values), dtype=np.int32)
    codes[frame["index"].to_numpy()] = frame["value"].rle_id().to_numpy()
    return codes, frame["value"].rle().struct.field("value")


def _gather(table: pl.Series, index: pl.Expr) -> pl.Expr:
    return index.map_batches(table.gather, table.dtype, is_elementwise=True)


def _select_streaming(values: pl.Series, expression: pl.Expr) -> pl.Series:
    """Evaluate `expression` with the streaming engine, which is parallel and cache-friendly."""
    return values.to_frame("value").lazy().select(expression).collect(engine="streaming")["value"]
