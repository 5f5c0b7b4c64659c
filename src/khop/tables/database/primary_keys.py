"""Inference of primary keys, and of the other columns that a foreign key may refer to."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from khop.io.table import SAMPLE_SIZE, Table
from khop.io.text import to_text
from khop.tables.columns import list_data_columns
from khop.tables.database.matching import normalize_key
from khop.tables.database.names import (
    CODE_WORDS,
    are_same_nouns,
    get_table_nouns,
    parse_column_name,
)
from khop.tables.database.time_columns import holds_times
from khop.tables.keys import NON_INTEGER_PATTERN

MAX_COMPOSITE_COLUMNS = 3
MAX_FRACTIONAL_RATIO = 0.1
SEQUENCE_NAME = re.compile(r"(.* )?(line|seq|sequence|version|revision)")


def list_named_keys(name: str, table: Table, table_names: Collection[str]) -> list[str]:
    """Return the columns that are named as the key of table `name`, such as `id`, best first."""
    nouns, ranks = get_table_nouns(name), {}
    other_nouns = {get_table_nouns(other) for other in table_names if other != name}
    for position, column in enumerate(list_data_columns(table)):
        parsed = parse_column_name(column)
        is_code = parsed.key_word in CODE_WORDS
        if not parsed.key_word or (is_code and not parsed.words and position):
            continue
        if not parsed.words or are_same_nouns(parsed.nouns, nouns):
            ranks[column] = 2 * is_code
        # `link_id` in post_links, but `product_id` in order_products only without products.
        elif nouns[-len(parsed.nouns) :] == parsed.nouns and parsed.nouns not in other_nouns:
            ranks[column] = 2 * is_code + 1
    columns = sorted(ranks, key=ranks.__getitem__)
    return [column for column in columns if can_hold_keys(table.frame[column])]


def infer_single_key(table: Table, named_keys: Sequence[str], shared: Collection[str]) -> list[str]:
    """Return a unique named key, else a unique first column with a key's or a `shared` name."""
    first = list_data_columns(table)[:1]
    shared = [c for c in first if c in shared and not holds_times(table.frame[c])]
    candidates = [c for c in first if parse_column_name(c).is_key or c in shared]
    candidates = [c for c in candidates if can_hold_keys(table.frame[c])]
    candidates = [c for c in candidates if not table.frame[c].has_nulls()]
    return next(([c] for c in [*named_keys, *candidates] if is_unique(table, [c])), [])


def infer_composite_key(
    table: Table, foreign_columns: Collection[str], others: Collection[Table]
) -> list[str]:
    """Return the leading columns if they are unique, and are keys or also occur in `others`."""
    names = list_data_columns(table)
    for size in range(2, min(MAX_COMPOSITE_COLUMNS, len(names)) + 1):
        columns = names[:size]
        parsed = [parse_column_name(column) for column in columns if column not in foreign_columns]
        are_keys = all(p.is_key or SEQUENCE_NAME.fullmatch(" ".join(p.words)) for p in parsed)
        is_shared = size < len(names) and any(all(map(t.find_column, columns)) for t in others)
        values = [table.frame[column] for column in columns]
        is_valid = all(can_hold_keys(column) and not column.has_nulls() for column in values)
        is_named = are_keys or (is_shared and not any(map(holds_times, values)))
        if is_named and is_valid and is_unique(table, columns):
            return columns
    return []


def can_hold_keys(values: pl.Series) -> bool:
    """Return whether `values` are integers or text, and not measurements or lists."""
    if values.dtype.is_integer() or values.dtype in (pl.Binary, pl.Null):
        return True
    if not (values.dtype.is_numeric() or values.dtype in (pl.String, pl.Categorical, pl.Enum)):
        return False
    sample = to_text(values.drop_nulls().head(SAMPLE_SIZE)).drop_nulls()
    return sample.str.contains(NON_INTEGER_PATTERN).sum() <= MAX_FRACTIONAL_RATIO * len(sample)


def is_unique(table: Table, columns: Sequence[str]) -> bool:
    """Return whether no two rows have the same non-null `columns`."""
    for row_count in SAMPLE_SIZE, table.frame.height:  # The first rows rule out most columns.
        keys = pl.DataFrame([normalize_key(table.frame[name].head(row_count)) for name in columns])
        hashes = np.sort(keys.drop_nulls().hash_rows().to_numpy())  # A hash set takes more memory.
        if (hashes[1:] == hashes[:-1]).any():
            return False
    return len(hashes) > 0 or not table.frame.height
