"""Encoding the tables of a database as node types. Encoders see only the training period."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl
from scipy import sparse

from khop.data.edges import NO_EDGES
from khop.data.graph_data import GraphData, NodeData
from khop.data.rows.graph import ForeignKeyEdges, RowIds
from khop.data.schema import AggregatedValue, EdgeSchema, NodeSchema
from khop.errors import OptionError
from khop.io.table import DecimalMarkConfidence, Table
from khop.io.text import to_text
from khop.options.rows import RowTaskOptions
from khop.options.tables import ReadOptions
from khop.options.values import format_flag, to_string_list
from khop.preprocessing.column import Column, iter_columns
from khop.preprocessing.encoders import (
    ENCODER_TYPES,
    ColumnEncoder,
    MultiHotEncoder,
    OneHotEncoder,
    QuantileEncoder,
    TimestampEncoder,
)
from khop.preprocessing.features import Features, TableEncoder
from khop.tables.columns import find_required_column, list_data_columns
from khop.tables.database.linking import LinkedDatabase, LinkedTable
from khop.tables.database.schema import ForeignKey
from khop.tables.ids import NodeIds
from khop.tables.roles import list_stype_overrides
from khop.utils.hashing import hash_int64
from khop.utils.memmap import create_matrix

MAX_SAMPLE_ROWS, CHUNK_VALUES = 100_000, 1 << 23
MAX_VALUES, MAX_ENTITY_VALUES = 32, 256  # For each table; a quarter may come from one column.
MIN_INDICATOR_FREQUENCY, MAX_LOOKUP_ROWS = 0.005, 100
MIN_TREND_CORRELATION, MIN_TREND_VALUES = 0.98, 5
ColumnName = tuple[str, str]
"""A table's name and that of one of its columns."""


def resolve_column_name(database: LinkedDatabase, text: str, option: str) -> ColumnName:
    """Resolve TABLE.COLUMN, where both names may contain periods."""
    names = (name for name in database.tables if text.casefold().startswith(f"{name.casefold()}."))
    table = max(names, key=len, default=text.partition(".")[0])
    if not (column := text[len(table) + 1 :]):
        raise OptionError(f"{format_flag(option)} takes TABLE.COLUMN, not {text!r}.")
    return (table := database.resolve_table(table)), database.resolve_column(table, column)


def fit_node_schemas(
    database: LinkedDatabase,
    entity_table: str,
    excluded: Collection[ColumnName],
    end_time: float,
    options: RowTaskOptions,
) -> dict[str, NodeSchema]:
    """Fit each table's encoders on its rows up to `end_time`, without the `excluded` columns."""
    excluded, tables = set(excluded), dict(database.tables)
    for text in to_string_list(options.ignore):
        if "." in text and text not in database.tables:
            excluded.add(resolve_column_name(database, text, "ignore"))
        elif (name := database.resolve_table(text)) != entity_table:
            tables.pop(name, None)
        else:
            excluded |= {(name, column) for column in tables[name].table.columns}
    kinds = {}
    for text, _, kind in (text.rpartition("=") for text in list_stype_overrides(options.kind)):
        if kind not in ENCODER_TYPES:
            choices = ", ".join(ENCODER_TYPES)
            raise OptionError(f"--kind takes TABLE.COLUMN=KIND, where KIND is one of {choices}.")
        kinds[resolve_column_name(database, text, "kind")] = kind
    schemas = {}
    for name, linked in tables.items():
        roles = *linked.schema.key_columns, linked.schema.time_column
        columns = [c for c in list_data_columns(linked.table, *roles) if (name, c) not in excluded]
        overrides = {column: kinds[name, column] for column in columns if (name, column) in kinds}
        for key in linked.schema.foreign_keys:
            is_excluded = (name, key.name) in excluded or key.table == entity_table
            if not is_excluded and _is_lookup_key(key, tables):
                columns.append(key.name)
                overrides[key.name] = "category"
        limit = MAX_ENTITY_VALUES if name == entity_table else MAX_VALUES
        schemas[name] = _fit_table(linked, columns, overrides, end_time, limit, options)
    return schemas


def _is_lookup_key(key: ForeignKey, tables: Mapping[str, LinkedTable]) -> bool:
    """Return whether `key` is a category: it refers to a short list, such as of statuses."""
    if len(key.columns) > 1 or not (parent := tables.get(key.table)):
        return False
    return parent.time is None and parent.table.frame.height <= MAX_LOOKUP_ROWS


def _fit_table(
    linked: LinkedTable,
    names: list[str],
    kinds: Mapping[str, str],
    end_time: float,
    max_values: int,
    options: ReadOptions,
) -> NodeSchema:
    table, time = linked.table, linked.time
    rows = np.arange(table.frame.height) if time is None else np.flatnonzero(time <= end_time)
    names = [name for name in names if _is_encodable(table.frame.schema[name])]
    if not (names and len(rows)):
        return NodeSchema()
    if len(rows) > MAX_SAMPLE_ROWS:
        rows = rows[np.linspace(0, len(rows) - 1, MAX_SAMPLE_ROWS, dtype=int)]
    sample = _select_columns(table, names).take(rows)
    sample = sample.resolve_decimal_mark(names, options.decimal, [])
    columns = {column.name: column for column in iter_columns(sample, names, options)}
    encoder, features = TableEncoder.fit_transform(columns.values(), kinds, len(rows), [])
    dates = [item for item in encoder.encoders if isinstance(item, TimestampEncoder)]
    trends = [
        item.column
        for item in encoder.encoders
        if isinstance(item, QuantileEncoder) and time is not None and item.column not in kinds
        if _follows_time(item.parse(columns[item.column]), time[rows])
    ]
    kept = [item for item in encoder.encoders if item not in dates and item.column not in trends]
    dropped = encoder.dropped_columns | dict.fromkeys(trends, "increases with time")
    marks = [sample.decimal] * (sample.decimal_confidence == DecimalMarkConfidence.INFERRED)
    values = _select_values(kept, features, max_values)
    encoder = TableEncoder(kept, encoder.sparse_kinds, dropped)
    return NodeSchema(encoder, None, marks, dates, values)


def _is_encodable(dtype: pl.DataType) -> bool:
    """Return False for images, documents and the like, which a database often has."""
    inner = dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype
    return not (inner.is_nested() or inner in (pl.Binary, pl.Object))


def _select_columns(table: Table, names: Sequence[str]) -> Table:
    return replace(table, frame=pl.DataFrame([table.frame[name] for name in names]))


def _follows_time(values: np.ndarray, time: np.ndarray) -> bool:
    """Return whether `values` are a year or a serial number, whose later values are all unseen."""
    is_valid = np.isfinite(values) & np.isfinite(time)
    frame = pl.DataFrame({"values": values[is_valid], "time": time[is_valid]})
    if frame["values"].n_unique() < MIN_TREND_VALUES or (values[is_valid] % 1).any():
        return False
    correlation = frame.select(pl.corr("values", "time", method="spearman")).item()
    return bool(correlation > MIN_TREND_CORRELATION)


def _select_values(
    encoders: list[ColumnEncoder], features: Features, limit: int
) -> list[AggregatedValue]:
    """Return the numbers and the encoder outputs that are most often non-zero."""
    counts = np.append((features.dense != 0).sum(0), (features.sparse != 0).sum(0))
    by_column, outputs, candidates = {item.column: item for item in encoders}, Counter[str](), []
    for column, count in zip(features.dense_columns + features.sparse_columns, counts, strict=True):
        output, frequency = outputs[column], count / len(features.dense)
        outputs[column] += 1
        if not (encoder := by_column.get(column)):
            continue
        if isinstance(encoder, QuantileEncoder) and not output:
            candidates.append((1 + frequency, AggregatedValue(column, column)))
        elif frequency >= MIN_INDICATOR_FREQUENCY:
            name = _name_output(encoder, output)
            candidates.append((frequency, AggregatedValue(name, column, output)))
    values, outputs = [], Counter[str]()
    for _, value in sorted(candidates, key=lambda candidate: -candidate[0]):
        outputs[value.column] += 1
        values += [value] * (outputs[value.column] <= limit // 4)
    return values[:limit]


def _name_output(encoder: ColumnEncoder, output: int) -> str:
    if isinstance(encoder, OneHotEncoder):
        return f"{encoder.column} = {encoder.categories[output] or 'null'}"
    if isinstance(encoder, MultiHotEncoder):
        return f"{encoder.column} has {encoder.vocabulary[output]}"
    if isinstance(encoder, QuantileEncoder):
        return f"{encoder.column} = null"
    return f"{encoder.column}[{output}]" if output else encoder.column


def encode_database(
    database: LinkedDatabase, schemas: Mapping[str, NodeSchema], options: ReadOptions
) -> GraphData:
    """Return the graph of the tables in `schemas`. Nodes have the attributes `values` and
    `dates`, which are matrices with a column for each entry of that field of their schema."""
    tables = {name: database.tables[name] for name in schemas}
    nodes = {name: encode_table(tables[name], schemas[name], options) for name in schemas}
    hashes = {name: _hash_rows(tables[name], nodes[name]) for name in schemas}
    edges = {
        (name, key.name, key.table): ForeignKeyEdges(
            EdgeSchema(),
            NO_EDGES,
            (len(nodes[name]), len(nodes[key.table])),
            parents=linked.parents[key.name],
            child_time=linked.time,
            child_hashes=hashes[name],
        )
        for name, linked in tables.items()
        for key in linked.schema.foreign_keys
        if key.table in tables
    }
    return GraphData(nodes, dict(edges))


def _hash_rows(linked: LinkedTable, nodes: NodeData) -> np.ndarray:
    """Hash each row's primary key, or else its foreign keys and values."""
    schema, hashes = linked.schema, np.zeros(len(nodes), np.uint64)
    for name in schema.primary_key or schema.key_columns:
        keys = linked.table.frame[name]
        keys = keys if keys.dtype.is_integer() else to_text(keys)
        numbers = keys.cast(pl.Int64, strict=False)  # 7 and "7" get the same hash.
        if numbers.null_count() > keys.null_count():
            numbers = numbers.fill_null(pl.Series(NodeIds(keys.cast(pl.String)).hashes))
        hashes = hash_int64(hashes + numbers.fill_null(-1).to_numpy().view(np.uint64))
    for values in () if schema.primary_key else nodes.attributes["values"].T[:MAX_VALUES]:
        hashes = hash_int64(hashes + np.nan_to_num(values).view(np.uint32))
    return hashes.astype(np.uint32)


def encode_table(linked: LinkedTable, schema: NodeSchema, options: ReadOptions) -> NodeData:
    """Encode `linked` in chunks of rows. Large matrices are memory-mapped temporary files."""
    num_rows, blocks = linked.table.frame.height, []
    chunks = _encode_chunks(linked.table, schema, options)
    _, empty, _, _ = first = next(chunks)
    dense = create_matrix(num_rows, empty.dense.shape[1])
    values = create_matrix(num_rows, len(schema.values))
    dates = np.empty((num_rows, len(schema.dates)))
    for rows, features, chunk_values, chunk_dates in chain([first], chunks):
        dense[rows], values[rows], dates[rows] = features.dense, chunk_values, chunk_dates
        blocks.append(features.sparse)
    features = replace(empty, dense=dense, sparse=sparse.vstack(blocks, "csr"))
    ids = RowIds(linked.table.frame, linked.schema.primary_key)
    return NodeData(ids, features, None, linked.time, {"values": values, "dates": dates})


def _encode_chunks(
    table: Table, schema: NodeSchema, options: ReadOptions
) -> Iterator[tuple[slice, Features, np.ndarray, np.ndarray]]:
    """Yield the rows, features, values and dates of each chunk. The first chunk has one row."""
    encoders, num_rows = schema.encoder.encoders, table.frame.height
    names = [find_required_column([table], item.column) for item in (*encoders, *schema.dates)]
    table = _select_columns(table, names)
    table = table.resolve_decimal_mark(names, options.decimal, schema.decimal_marks)
    start, step = 0, max(num_rows, 1) if num_rows <= MAX_SAMPLE_ROWS else 1
    while start < max(num_rows, 1):
        rows = slice(start, stop := min(start + step, num_rows))
        chunk = replace(table, frame=table.frame[rows], row_numbers=table.row_numbers[rows])
        columns = list(iter_columns(chunk, names, options))
        features = schema.encoder.transform(columns[: len(encoders)], stop - start, [])
        dates = np.empty((stop - start, len(schema.dates)))
        for index, encoder in enumerate(schema.dates):
            dates[:, index] = encoder.parse(columns[len(encoders) + index])
        yield rows, features, _get_values(schema, columns, features), dates
        start, step = start + step, CHUNK_VALUES // (8 + features.dense.shape[1])


def _get_values(schema: NodeSchema, columns: list[Column], features: Features) -> np.ndarray:
    values = np.empty((len(features.dense), len(schema.values)), np.float32)
    by_name = {e.column: (e, c) for e, c in zip(schema.encoder.encoders, columns, strict=False)}
    for index, value in enumerate(schema.values):
        encoder, column = by_name[value.column]
        if value.output is None:
            assert isinstance(encoder, QuantileEncoder)
            values[:, index] = encoder.parse(column).clip(-1e30, 1e30)
        elif value.column in features.dense_columns:
            offset = features.dense_columns.index(value.column)
            values[:, index] = features.dense[:, offset + value.output]
        else:
            offset = features.sparse_columns.index(value.column)
            values[:, index] = features.sparse[:, [offset + value.output]].toarray()[:, 0]
    return values
