"""Inferring the schema of one node type's tables and an edge table, and encoding them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from khop.data.dataset import Dataset, Examples
from khop.data.edges import EdgeRows
from khop.data.graph_data import NODE, GraphData, NodeData
from khop.data.schema import EdgeSchema, NodeSchema, Schema, get_read_options
from khop.io.limits import MAX_EDGE_VALUES, MAX_RELATIONS
from khop.io.table import NO_ROWS_MESSAGE, Table, format_values
from khop.options.tables import ColumnOptions, ReadOptions
from khop.preprocessing.column import Column
from khop.preprocessing.factorize import get_indexer
from khop.preprocessing.features import Features, TableEncoder
from khop.preprocessing.labels import LabelEncoder, LabelSample
from khop.tables.columns import describe_named_indices, list_data_columns
from khop.tables.ids import NodeIds
from khop.tables.input_tables import MULTILABEL_BY_TASK, AlignedTables, InputTables, JoinedTables
from khop.tables.roles import Roles, parse_stype_overrides
from khop.tables.sources import Data


def fit_tables(
    data: Data,
    options: ColumnOptions,
    use_features: bool = True,
    endpoint: int | None = None,
    train_mask: np.ndarray | None = None,
) -> Dataset:
    """Infer the schema and encode `data`. The caller must then call `EdgeData.fit_scales`.

    Args:
        endpoint: 0 if the node tables describe only source nodes, 1 if only target nodes.
        train_mask: The edge rows to fit the edge encoder on. The default is all rows.
    """
    if not data.edges.frame.height:
        raise data.edges.make_error(NO_ROWS_MESSAGE)
    roles = Roles.infer_roles(data, options, endpoint)
    roles = replace(roles, features=roles.features if use_features else [])
    is_multilabel = MULTILABEL_BY_TASK.get(getattr(options, "task", None))
    tables = sample = JoinedTables(data, roles, get_read_options(options), [], is_multilabel)
    if train_mask is not None:
        sample = copy(tables)
        sample.edges = tables.edges.take(np.flatnonzero(train_mask))
    schema, features, edge_features = infer_schema(data, sample, tables, options)
    graph = _build_graph(schema, tables, features, edge_features if train_mask is None else None)
    examples = encode_examples(schema, tables)  # Eagerly, so that invalid labels stop the fit.
    return Dataset(schema, graph, partial(copy, examples), tables.notes)


def encode_tables(schema: Schema, data: Data, options: ReadOptions | None = None) -> Dataset:
    """Encode new tables with a fitted schema. `options` override the saved read options."""
    roles, marks = schema.roles.resolve_columns(data), schema.node_types[NODE].decimal_marks
    read_options = schema.resolve_read_options(options)
    is_multilabel = any(label.task == "multilabel" for label in schema.labels)
    tables = JoinedTables(data, roles, read_options, marks, is_multilabel)
    if not data.edges.frame.height:
        tables.notes.append(f"{data.edges.name} has no rows, so no node has a neighbour.")
    graph = _build_graph(schema, tables, encode_node_features(schema, tables))
    return Dataset(schema, graph, partial(encode_examples, schema, tables), tables.notes)


def infer_schema(
    data: Data, sample: AlignedTables, full: AlignedTables, options: ColumnOptions
) -> tuple[Schema, Features, Features]:
    """Fit the encoders on `sample`, and return its node and edge features too.

    Classes and relations come from `full`, which needs no other column.
    """
    roles, notes, stypes = sample.roles, sample.notes, parse_stype_overrides(data, options.kind)
    columns, labels = sample.get_node_columns(roles.features), []
    node_encoder, features = TableEncoder.fit_transform(columns, stypes, sample.num_nodes, notes)
    edge_encoder, edge_features = sample.fit_transform(sample.edges, roles.edge_features, stypes)
    for name in roles.labels:
        column = full.get_label_column(name)
        column = full.split.drop_test_rows(column) if full.split else column
        label_sample = LabelSample(sample.get_label_column(name), features.dense, sample.split)
        labels.append(LabelEncoder.fit(column, getattr(options, "task", None), label_sample))
        notes += column.notes
    endpoints, attributes = (roles.source, roles.target), (roles.weight, roles.relation)
    notes += describe_unused_columns(data.edges, *endpoints, *attributes, *roles.edge_features)
    for table in data.nodes if not options.features else ():
        notes += describe_named_indices(table, [*roles.keys, *roles.labels])
    edges = fit_edge_schema(full, endpoints, edge_encoder, bool(options.directed))
    names = [[item.column for item in encoder.encoders] for encoder in (node_encoder, edge_encoder)]
    roles = replace(roles, features=names[0], edge_features=names[1])
    node_types = {NODE: NodeSchema(node_encoder, roles, sample.decimal_marks)}
    return Schema("node", node_types, edges, sample.options, labels), features, edge_features


def fit_edge_schema(
    tables: InputTables, endpoints: Sequence[str], encoder: TableEncoder, is_directed: bool
) -> EdgeSchema:
    """Return the edge schema of `tables`. `endpoints` is empty if there is no edge table."""
    (source, target), roles = endpoints or (None, None), tables.roles
    column = tables.get_column(tables.edges, roles.relation)
    relations = column.text.drop_nulls().unique().sort().to_list() if column else []
    if column and len(relations) > MAX_RELATIONS:
        raise column.make_error(
            f"it has {len(relations):,} relations, and the limit is {MAX_RELATIONS:,}. "
            "Merge rare ones, or name the column with --edge-features instead."
        )
    columns = source, target, roles.weight, roles.relation
    return EdgeSchema(*columns, encoder=encoder, is_directed=is_directed, relations=relations)


def encode_node_features(schema: Schema, tables: AlignedTables) -> Features:
    columns = tables.get_node_columns(tables.roles.features)
    return schema.node_encoder.transform(columns, tables.num_nodes, tables.notes)


def encode_examples(schema: Schema, tables: AlignedTables) -> Examples:
    targets = [label.transform(tables.get_label_column(label.name)) for label in schema.labels]
    return Examples("node", targets, tables.split)


def encode_edge_rows(
    schema: EdgeSchema, tables: InputTables, index: np.ndarray, features: Features | None = None
) -> EdgeRows:
    """Encode the edge table with the edge `index`, reusing its encoded `features` if given."""
    roles, table, weight, relation, matrix = tables.roles, tables.edges, None, None, None
    if features is None and schema.encoder.encoders:
        features = tables.transform(table, schema.encoder)
    if column := tables.get_column(table, roles.weight):
        weight = read_weights(column)
    if column := tables.get_column(table, roles.relation):
        relation = read_relations(column, schema.relations)
    if table and features:
        matrix = stack_edge_features(table, features.dense, features.sparse)
    return EdgeRows(index, weight, relation, matrix)


def _build_graph(
    schema: Schema, tables: JoinedTables, features: Features, edge_attr: Features | None = None
) -> GraphData:
    rows = encode_edge_rows(schema.edges, tables, tables.edge_index, edge_attr)
    is_in_node_table = np.arange(tables.num_nodes) < tables.listed_count
    nodes = NodeData(NodeIds(tables.ids), features, is_in_node_table)
    return GraphData.from_rows(nodes, schema.edges, rows)


def read_weights(column: Column) -> np.ndarray:
    weights = column.to_numbers()
    column.reject_rows(np.flatnonzero(np.isnan(weights)), "is not a weight. Every edge needs one.")
    problem = "is negative, and weights must not be. For a signed column, fit with --edge-features."
    column.reject_rows(np.flatnonzero(weights < 0), problem)
    column.reject_rows(np.flatnonzero(weights > 1e30), "is too large a weight. Rescale the column.")
    return weights


def read_relations(column: Column, relations: list[str]) -> np.ndarray:
    column.reject_rows(column.text.is_null().arg_true(), "is not a relation. Every edge needs one.")
    codes = get_indexer(column.text, relations)
    problem = "is a relation that was not in the training data. Remove such edges, or fit again."
    column.reject_rows(np.flatnonzero(codes < 0), problem)
    return codes


def describe_unused_columns(edges: Table, *used: str | None) -> list[str]:
    unused = list_data_columns(edges, *used)
    advice = "To use an edge column, name it with --weight, --relation or --edge-features."
    return [f"{edges.name}: ignored {format_values(unused)}. {advice}"] if unused else []


def stack_edge_features(
    table: Table, dense: np.ndarray, *sparse_blocks: sparse.csr_array
) -> np.ndarray | None:
    """Concatenate `dense` and `sparse_blocks` into a dense matrix, or None if its width is 0."""
    width = dense.shape[1] + sum(block.shape[1] for block in sparse_blocks)
    if width * len(dense) > MAX_EDGE_VALUES:
        raise table.make_error(
            f"its features would be {width:,} numbers for each edge, and the limit is "
            f"{MAX_EDGE_VALUES:,} in all. Fit with fewer or smaller --edge-features."
        )
    return np.hstack([dense, *(block.toarray() for block in sparse_blocks)]) if width else None
