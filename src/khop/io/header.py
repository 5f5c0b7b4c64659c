"""Detection of the header row of a sheet or text file, and naming of columns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile

import numpy as np
import polars as pl

from khop.io.numbers import MISSING_MARKERS
from khop.io.table import Table, normalize_name

ENDPOINT_NAMES = (
    *(("source", "target"), ("src", "dst"), ("from", "to"), ("head", "tail")),
    *(("source", "destination"), ("sender", "receiver"), ("sender", "recipient")),
)
STANDARD_NAMES = {"id", "label", "split", "node", "weight", *sum(ENDPOINT_NAMES, ())}
# Words that name columns far more often than nodes.
COLUMN_WORDS = STANDARD_NAMES | {
    *("user", "item", "customer", "product", "client", "member", "account", "person", "author"),
    *("name", "vertex", "entity", "subject", "predicate", "object", "relation", "type", "class"),
    *("parent", "child", "start", "end", "origin", "dest", "left", "right", "first", "second"),
    *("friend", "follower", "followed", "following", "citing", "cited", "buyer", "seller"),
    *("employee", "manager", "teacher", "student", "actor", "movie", "paper", "page", "word"),
    *("gene", "protein", "drug", "disease", "compound", "molecule", "mol", "smiles", "cxsmiles"),
    *("key", "code", "text", "title", "value", "group", "category", "tag", "url", "neighbor"),
    *("neighbour", "city", "country", "company", "email", "address", "date", "time", "rating"),
}
# The column names that pandas, pyarrow, Dask and readr assign to an unnamed index.
INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__|\.\.\.1")
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
SMILES = re.compile(r"(?=.*[Cc])(\[[^][]+\]|Cl|Br|[BCNOPSFIbcnops\d()=#%.:*/\\-])+")
SAMPLE_ROWS = 200
MIN_EDGES_FOR_HEADER_INFERENCE = 50
MAX_ISOLATED_FRACTION = 0.05


def find_header(rows: list[list[str]], assume_header: bool = True) -> int | None:
    """Return the index of the header in `rows`, after any title rows, or None if there is none.

    `assume_header` decides if the values are inconclusive.
    """
    rows = [[cell.strip() for cell in row] for row in rows]
    nonempty_counts = [sum(map(bool, row)) for row in rows]
    if not any(nonempty_counts):
        return None
    widths = Counter(len(row) for row in rows if any(row))
    width = max(widths, key=lambda width: (widths[width], width))
    used_width = len({i for row in rows if len(row) == width for i, cell in enumerate(row) if cell})
    first = next(i for i, count in enumerate(nonempty_counts) if count)
    # A header has at most one empty cell, for an index column. A title row has more.
    min_nonempty_count = max(used_width - 1, min(used_width, 2))
    start = next((i for i, n in enumerate(nonempty_counts) if n >= min_nonempty_count), first)
    candidate_rows = (i for i, count in enumerate(nonempty_counts) if count >= min(used_width, 2))
    if (i := next((i for i in candidate_rows if count_standard_names(rows[i])), None)) is not None:
        has_most_cells = nonempty_counts[i] > max(nonempty_counts[:i], default=0)
        follows_group_titles = has_most_cells and count_standard_names(rows[i]) > 1
        if i <= start or not nonempty_counts[i - 1] or follows_group_titles:
            return i
    below = [row for row in rows[start + 1 :] if any(row)]
    has_index_header = start and _is_index_header(rows[start - 1], width)
    if has_index_header and not _is_header(rows[start], below, assume_header=False):
        return start - 1
    return start if _is_header(rows[start], below, assume_header) else None


def _is_index_header(row: list[str], width: int) -> bool:
    """Return whether `row` is a header with empty cells for a multi-level index, like `,,x,y`."""
    names = list(dropwhile(lambda cell: not cell, row))
    return len(row) == width and 0 < len(names) < width and all(names)


def count_standard_names(row: list[str]) -> int:
    return len(STANDARD_NAMES.intersection(map(normalize_name, row)))


def is_column_name(text: str) -> bool:
    """Return whether `text` contains one of `COLUMN_WORDS`, like `user` or `movieId`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return any({word, word.removesuffix("id")} & COLUMN_WORDS for word in words)


def are_paired_names(first: str, second: str) -> bool:
    """Return whether `first` and `second` pair up like `node1`, `node2` or `caller`, `callee`."""
    return len(first) > 2 and any(
        first.lower().endswith(left) and second.lower() == first.lower().removesuffix(left) + other
        for left, other in (("1", "2"), ("er", "ee"), ("or", "ee"))
    )


def has_row_names(header: list[str], rows: list[list[str]], is_quoted: bool, role: str) -> bool:
    """Return whether the first column of `rows` has R row names, which have no `header` cell."""
    if not rows or not all(header) or {len(row) for row in rows} != {len(header) + 1}:
        return False
    names, first, *others = (list(map(str.strip, column)) for column in zip(*rows, strict=True))
    if len(set(names)) < len(rows) or not any(row[-1] for row in rows):
        return False
    is_title = count_standard_names(rows[0]) > 1 or normalize_name(names[0]) in COLUMN_WORDS
    if is_title or (len(rows) > 1 and _is_header(rows[0], rows[1:], assume_header=False)):
        return False
    if is_quoted or (len(header) > 1 and names[: len(header)] == header[: len(names)]):
        return True
    if not others or any(map(NUMBER.fullmatch, header)):
        return False
    is_range_index = names in ([str(start + i) for i in range(len(rows))] for start in (0, 1))
    if role.endswith("edges"):  # Sources and targets share ids.
        return is_range_index and len({*first} & {*others[0]}) >= len({*names} & {*first}) - 1
    return is_range_index or not (is_column_name(header[0]) or any(map(NUMBER.fullmatch, names)))


def _is_header(row: list[str], data_rows: list[list[str]], assume_header: bool) -> bool:
    numbers = [cell for cell in row if NUMBER.fullmatch(cell)]
    if len(numbers) > 2 and numbers[0].isdecimal() and len(numbers[0]) < 5:
        start = int(numbers[0])
        is_sequence = numbers == [str(start + i) for i in range(len(numbers))]
        is_index = len(numbers) < len(row) or (start == 0 and len(row) > 4)
        if is_sequence and (start > 1900 or is_index):
            return True  # Years, or the numbered columns of a pandas frame.
    endpoints = {cell for other in data_rows for cell in other[:2]}
    is_edge = endpoints.issuperset(row[:2])
    if len(row) > 1 and not is_edge and COLUMN_WORDS.issuperset(map(normalize_name, row)):
        return True
    numeric_column_count, resembles_data = 0, bool(numbers)
    for i, cell in enumerate(row):
        if not cell or _is_number_or_missing(cell):
            continue
        column = {other[i] for other in data_rows if i < len(other)} - {""}
        if cell in column or (i < 2 and cell in endpoints):
            resembles_data = True
        elif column and all(map(_is_number_or_missing, column)):
            numeric_column_count += 1
        elif _matches_column_format(cell, column):
            resembles_data = True
    if numeric_column_count >= max(len(numbers), 1) and (len(row) > 2 or not numbers):
        return True
    is_named = all(map(is_column_name, row)) and not all(map(is_column_name, endpoints))
    is_named = len(row) > 1 and (is_named or are_paired_names(*row[:2]))
    return not resembles_data and (assume_header or is_named or not row[0])


def _matches_column_format(cell: str, column: set[str]) -> bool:
    """Return whether `cell` resembles `column`: both are SMILES, or they differ only in digits."""
    if SMILES.fullmatch(cell) and 2 * len([*filter(SMILES.fullmatch, column)]) > len(column):
        return True
    masked = re.sub(r"\d+", "0", cell)
    return "0" in masked and any(re.sub(r"\d+", "0", other) == masked for other in column)


def _is_number_or_missing(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or normalize_name(cell) in MISSING_MARKERS


def find_index_columns(header: list[str], columns: list[str]) -> tuple[str, ...]:
    """Return those of `columns` that hold an unnamed index, according to the raw `header`."""
    header = [name.strip() for name in header]
    level_count = next((index for index, name in enumerate(header) if name), 0)
    unnamed = [name for name in columns[:level_count] if name.strip() not in header]
    return (*unnamed, *filter(INDEX_NAME.fullmatch, columns))


def name_columns(frame: pl.DataFrame, header: list[str]) -> pl.DataFrame:
    """Apply `header` to `frame`. Unnamed columns are numbered from 1, or dropped if all null."""
    header = [name.strip() for name in header] + [""] * (frame.width - len(header))
    # Polars reads ^...$ as a regex. A trailing space prevents that, and `normalize_name` strips it.
    header = [f"{name} " if name[:1] + name[-1:] == "^$" else name for name in header]
    columns = [
        values.alias(name or str(number))
        for number, (name, values) in enumerate(zip(header, frame.get_columns(), strict=True), 1)
        if name or values.null_count() < len(values)
    ]
    if "1" in header and not header[0] and frame.to_series().count():
        columns[0] = columns[0].alias("index")  # Its default name, "1", is already in use.
    if len({values.name for values in columns}) < len(columns):
        ((name, count),) = Counter(values.name for values in columns).most_common(1)
        raise ValueError(f"{count} columns are named {name!r}. Make the names unique")
    return pl.DataFrame(columns)


def restore_first_edge(
    edges: Table, node_tables: Sequence[Table], edge_tables: Sequence[Table] = ()
) -> Table:
    """Make the header of `edges` a row if it is an edge, or set `is_header_ambiguous`."""
    if not _is_header_inferred(edges) or edges.frame.width < 2:
        return edges
    names, endpoints = edges.columns[:2], edges.frame[:, :2].get_columns()
    node_ids = [column for column in map(_get_id_column, node_tables) if column.dtype == pl.String]
    other_endpoints = [s for t in edge_tables for s in t.frame[:, :2] if s.dtype == pl.String]
    known_ids = [*endpoints, *node_ids, *other_endpoints]
    if all(is_known := [_contains_value(known_ids, name) for name in names]):
        return _restore_first_row(edges)
    sample = edges.frame.head(SAMPLE_ROWS)
    ids = pl.concat(sample[:, :2].get_columns()).drop_nulls().str.strip_chars()
    if (
        (any(map(is_column_name, edges.columns)) and not all(map(is_column_name, ids)))
        or any(names == table.columns[:2] for table in edge_tables)
        or are_paired_names(*names)
        or not {*map(_get_word_shape, names)} <= {*map(_get_word_shape, ids)}
        or any(map(_is_numeric, sample))
        or (node_ids and ids.is_in(pl.concat(node_ids).implode()).all())
    ):
        return edges
    if any(is_known):
        return _restore_first_row(edges)
    # Neither name is a known id. The row may still be an edge if isolated edges are common.
    is_isolated = pl.concat(endpoints).is_unique().to_numpy().reshape(2, -1).all(0)
    has_few_edges = edges.frame.height < MIN_EDGES_FOR_HEADER_INFERENCE
    if has_few_edges or is_isolated.mean() > MAX_ISOLATED_FRACTION:
        return replace(edges, is_header_ambiguous=True)
    return edges


def restore_first_node(nodes: Table, edges: Table) -> Table:
    """Make the header of `nodes` a row if its first cell is an id that only `edges` has."""
    name = nodes.columns[0]
    if not _is_header_inferred(nodes) or is_column_name(name):
        return nodes
    endpoints = [values for values in edges.frame[:, :2] if values.dtype == pl.String]
    is_node = _contains_value(endpoints, name) and not _contains_value([nodes.frame[:, 0]], name)
    return _restore_first_row(nodes) if is_node else nodes


def rename_chunks(chunks: Iterator[Table], first: Table) -> Iterator[Table]:
    """Yield `chunks` with the column names of the table's `first` chunk."""
    for table in chunks:
        if table.has_header != first.has_header:
            frame = table.frame.rename(dict(zip(table.columns, first.columns, strict=True)))
            table = replace(table, frame=frame, has_header=first.has_header)
        yield table


def _is_header_inferred(table: Table) -> bool:
    """Return whether the header of `table` was inferred heuristically, and so may be data."""
    if not table.has_header or not table.frame.height or table.row_numbers[0] <= 1:
        return False
    is_text = set(table.frame.dtypes) == {pl.String}
    return is_text and not (table.index_columns or count_standard_names(table.columns))


def _restore_first_row(table: Table) -> Table:
    names = [str(number) for number in range(1, table.frame.width + 1)]
    # A column whose first cell was empty is already named by its number.
    row = [None if n == name else name for n, name in zip(names, table.columns, strict=True)]
    frame = pl.concat([pl.DataFrame([row], table.frame.schema, orient="row"), table.frame])
    frame.columns = names
    rows = np.append(table.row_numbers[0] - 1, table.row_numbers)
    return replace(table, frame=frame, row_numbers=rows, has_header=False)


def _get_id_column(table: Table) -> pl.Series:
    names = (name for name in table.columns if name not in table.index_columns)
    return table.frame[table.find_column("id") or next(names, table.columns[0])]


def _contains_value(columns: Sequence[pl.Series], value: str) -> bool:
    return any((values == value).any() for values in columns)


def _is_numeric(values: pl.Series) -> bool:
    text = values.drop_nulls().str.strip_chars()
    return len(text) > 0 and all(map(NUMBER.fullmatch, text))


def _get_word_shape(text: str) -> str:
    """Return the character classes of `text` with repeats collapsed: `Aa Aa` for `Ann Lee`."""
    classes = (
        "0" if c.isdigit() else "A" if c.isupper() else "a" if c.islower() else c for c in text
    )
    pattern = re.sub(r"[^\W0Aa_]", "x", "".join(classes))
    return re.sub(r"(.)\1+", r"\1", pattern) if len(text) > 1 else pattern + "$"
