"""Conversion of adjacency matrices, dense or in Matrix Market format, to edge tables."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl
from scipy.sparse import coo_array

from khop.io.frames import create_edge_table, create_table
from khop.io.header import count_standard_names, is_column_name
from khop.io.limits import check_table_size
from khop.io.table import Table, concatenate_chunks
from khop.io.text import to_text

MIN_NODES = 3
MIN_WEIGHTED_NODES = 8  # A smaller square table of arbitrary numbers is probably an edge list.
MIN_EDGE_INDEX_WIDTH = 10
BYTES_PER_ID = 32
SAMPLE_ROWS = 100


def read_matrix_market(name: str, data: bytes) -> Table:
    from scipy.io import mminfo, mmread

    data = re.sub(rb"(?i)\A%+MatrixMarket", b"%%MatrixMarket", data)  # Some sites write one %.
    try:
        row_count, column_count, entry_count, *_ = mminfo(io.BytesIO(data))
        size = BYTES_PER_ID * (row_count + column_count + entry_count)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"its Matrix Market header is invalid ({error}). Correct it") from None
    check_table_size(size, "Check the dimensions in its header")
    try:
        matrix = coo_array(mmread(io.BytesIO(data.rstrip() + b"\n"), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"it is not valid Matrix Market ({error}). Export it again") from None
    if np.iscomplexobj(matrix):
        raise ValueError("its values are complex numbers. Save their real parts or magnitudes")
    is_edge = matrix.data != 0
    rows, columns, weights = matrix.row[is_edge], matrix.col[is_edge], matrix.data[is_edge]
    if row_count == column_count:
        table = _convert_entries(name, _create_ids(row_count, 1), rows, columns, weights)
        return replace(table, file_format="matrix_market")
    # The rows and columns of a rectangular matrix are different nodes.
    ids = pl.concat(["row " + _create_ids(row_count, 1), "column " + _create_ids(column_count, 1)])
    table = _convert_entries(name, ids, rows, columns + row_count, weights)
    return replace(table, node_table=None)  # --bipartite takes no joint node table.


def convert_adjacency_matrix(
    chunks: Iterator[Table], node_tables: Sequence[Table]
) -> Iterator[Table]:
    """Return `chunks` or, if they hold an adjacency matrix, one table of its edges."""
    first = next(chunks)
    if first.file_format == "matrix_market" and first.node_table:
        offset = 1 - _infer_first_id(first.node_table.frame.height, node_tables, default=1)
        endpoints = (pl.col("source", "target").cast(pl.Int64) - offset).cast(pl.String)
        first = replace(first, frame=first.frame.with_columns(endpoints)) if offset else first
    elif not first.node_table and not _has_edge_header(first):
        head = [first]
        while sum(table.frame.height for table in head) <= first.frame.width + 1:
            if (table := next(chunks, None)) is None:
                break
            head.append(table)
        table = concatenate_chunks(head) if len(head) > 1 else first
        if (edges := _convert_dense(table, node_tables) or _convert_edge_index(table)) is None:
            _check_not_rectangular(table)
            return chain([table], chunks)
        first = edges
    else:
        return chain([first], chunks)
    # Explicit node tables already list the isolated nodes, under their key column.
    return iter([replace(first, node_table=None) if node_tables else first])


def _has_edge_header(table: Table) -> bool:
    """Return True for a header like `node1,node2,length`, and False for `node1,node2,node3`."""
    is_named = [is_column_name(name) for name in table.columns[:3]]
    has_standard_names = count_standard_names(table.columns) > 1
    return table.has_header and (has_standard_names or is_named == [True, True, False])


def _convert_dense(table: Table, node_tables: Sequence[Table]) -> Table | None:
    frame, header = table.frame, table.columns if table.has_header else None
    if abs(frame.width - frame.height) > 2 or frame.height < 2:
        return None
    index = [name for name in table.index_columns if name in frame]
    if len(index) == 1:  # Parquet stores it last.
        frame = frame.select(pl.selectors.by_name(index), ~pl.selectors.by_name(index))
        header = frame.columns
    if header is None:
        first_row = pl.concat(to_text(values[:1]).alias("id") for values in frame).to_list()
        has_column_names = frame.height == frame.width + 1 and len(set(first_row)) == len(first_row)
        # Three weighted edges, such as `1,2,3` / `2,3,5` / `3,1,2`, can match this by chance.
        has_both_axis_names = frame.height == frame.width and (
            first_row[0] is None
            or (len(set(first_row)) > 3 and first_row[1:] == to_text(frame[1:, 0]).to_list())
        )
        if has_column_names or has_both_axis_names:
            header, frame = [name or "" for name in first_row], frame[1:]
    num_nodes, row_ids, column_ids = frame.height, None, header
    if frame.width == num_nodes + 1:
        row_ids, column_ids = to_text(frame[:, 0]).to_list(), header and header[1:]
        if len(set(row_ids) - {None}) < num_nodes:
            return None
        frame = frame[:, 1:]
    if frame.width != num_nodes or (values := _parse_matrix(frame)) is None:
        return None
    is_float = values % 1 > 0
    if not row_ids and num_nodes > 2 and is_float[:, 2:].mean() > 0.9 and not is_float[:, :2].any():
        return None  # Two integer endpoint columns, followed by edge features.
    if row_ids and column_ids and set(row_ids) == set(column_ids):
        values = values[:, pl.Series(column_ids).arg_sort()[np.argsort(np.argsort(row_ids))]]
    elif not _is_adjacency(values) or (row_ids and not _are_generated_ids(column_ids, row_ids)):
        return None
    ids = row_ids or column_ids or _create_ids(num_nodes, _infer_first_id(num_nodes, node_tables))
    rows, columns = np.nonzero(values)
    return _convert_entries(table.name, pl.Series("id", ids), rows, columns, values[rows, columns])


def _convert_edge_index(table: Table) -> Table | None:
    """Convert a `table` shaped like PyG's `edge_index` to an edge table, or return None."""
    frame = table.drop_columns(*table.index_columns).frame
    if frame.height not in (1, 2) or frame.width < MIN_EDGE_INDEX_WIDTH:
        return None
    is_numbered = all(re.fullmatch(r"(V|column_)?\d+", name) for name in frame.columns)
    values = _parse_matrix(frame) if is_numbered else None
    if values is None or (values % 1 != 0).any() or any(frame.null_count().row(0)):
        return None
    if frame.height == 1:  # The sources 0, 1, 2, ... were mistaken for a header.
        if not table.has_header or frame.columns != list(map(str, range(frame.width))):
            return None
        values = np.vstack([np.arange(frame.width), values])
    source, target = (pl.Series(row.astype(np.int64)).cast(pl.String) for row in values)
    return create_table(table.name, pl.DataFrame({"source": source, "target": target}))


def _parse_matrix(frame: pl.DataFrame) -> np.ndarray | None:
    """Return `frame` as float64 with 0 for empty cells, or None if a value is not a number."""
    if any(dtype.is_nested() or dtype.is_temporal() for dtype in frame.dtypes):
        return None
    text = pl.concat(to_text(values).alias("value") for values in frame).str.to_lowercase()
    text = text.replace({"true": "1", "false": "0", "na": "0", "nan": "0", "-": "0"}).fill_null("0")
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return None if numbers.has_nulls() else numbers.to_numpy().reshape(frame.width, -1).T


def _is_adjacency(values: np.ndarray) -> bool:
    size, is_binary = len(values), np.isin(values, (0, 1)).all()
    is_undirected = np.array_equal(values, values.T) and len(set(values.diagonal())) == 1
    return size >= MIN_NODES and bool(is_binary or is_undirected or size >= MIN_WEIGHTED_NODES)


def _are_generated_ids(column_ids: list[str] | None, row_ids: list[str]) -> bool:
    """Return whether `column_ids` are generated, like R's `V1`, `V2` or its `X7` for row `7`."""
    numbers = [name.lstrip("VX") for name in column_ids or []]
    sequences = ([str(start + index) for index in range(len(numbers))] for start in (0, 1))
    return numbers == row_ids or numbers in sequences


def _check_not_rectangular(table: Table) -> None:
    """Raise if `table` is a binary or sparse matrix, which would be misread as an edge list."""
    if min(table.frame.shape) <= MIN_NODES:
        return
    sample = table.frame[:, 1:20].gather_every(1 + table.frame.height // SAMPLE_ROWS)
    if (values := _parse_matrix(sample)) is None or not values[:, 1:].any():
        return
    is_binary, is_zero = np.isin(values, (0, 1)).all(), values == 0
    is_sparse = is_zero.mean() > 0.5 and is_zero[:, :2].mean(axis=0).min() > 0.25
    if is_binary or (is_sparse and table.frame.width >= MIN_WEIGHTED_NODES):
        matrix = "a matrix of 0 and 1" if is_binary else "a matrix"
        cause = f"it is {matrix} whose rows and columns are not the same nodes."
        raise table.make_error(f"{cause} Give one row per edge, with its source and target.")


def _infer_first_id(num_nodes: int, node_tables: Sequence[Table], default: int = 0) -> int:
    """Return 0 or 1 if the ids in `node_tables` start at that number, and else `default`."""
    for table in node_tables:
        for name in (table.find_column("id") or table.columns[0], *table.columns[:2]):
            ids = to_text(table.frame[name]).cast(pl.Int64, strict=False)
            if ids.null_count() == 0 and ids.is_unique().all():
                if ids.min() == 0 and ids.lt(num_nodes).all():
                    return 0
                if ids.max() == num_nodes and ids.gt(0).all():
                    return 1
    return default


def _create_ids(num_nodes: int, first_id: int) -> pl.Series:
    return pl.int_range(first_id, first_id + num_nodes, eager=True).cast(pl.String).alias("id")


def _convert_entries(
    name: str, ids: pl.Series, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> Table:
    edges = pl.DataFrame({"source": ids[rows], "target": ids[columns], "weight": weights})
    return create_edge_table(name, edges, ids.to_frame("id"))
