"""Tables of many graphs, molecules or records, encoded as one batched graph.

Node i of type GRAPH is row i of the table of graphs. Nodes of type NODE are numbered by graph.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from scipy import sparse

from khop.data import encoding
from khop.data.dataset import Dataset, Examples
from khop.data.edges import MergedEdges, merge_edges
from khop.data.graph_data import GRAPH, HOMOGENEOUS_EDGE, NODE, EdgeData, GraphData, NodeData
from khop.data.schema import CollectionSchema, EdgeSchema, NodeSchema, Schema, get_read_options
from khop.graph import complete
from khop.io.limits import MAX_RECORD_NODES
from khop.io.table import format_count, format_values, quote_value
from khop.options.graphs import GraphOptions
from khop.options.tables import ReadOptions
from khop.options.values import to_string_list
from khop.preprocessing.column import Column
from khop.preprocessing.encoders import FeatureBlock, OneHotEncoder
from khop.preprocessing.features import Features
from khop.preprocessing.labels import LabelEncoder, LabelSample, Split, nullify_missing_labels
from khop.preprocessing.molecules import BOND_TYPES, FEATURE_VERSION, Molecules, read_molecules
from khop.tables.columns import list_data_columns
from khop.tables.graphs.records import RecordVocabulary
from khop.tables.graphs.roles import GraphRoles
from khop.tables.graphs.scaffolds import split_by_scaffold
from khop.tables.ids import NodeIds
from khop.tables.input_tables import CollectionTables
from khop.tables.roles import parse_stype_overrides
from khop.tables.sources import Data

MAX_SUMMARY_WIDTH = 256


def fit_collection_dataset(data: Data, options: GraphOptions) -> Dataset:
    roles = GraphRoles.infer_roles(data, options)
    tables = CollectionTables(data, roles, get_read_options(options))
    table, notes = tables.graphs, tables.notes
    # `Data` requires an edge table, so `table` is the fallback. Used only to resolve --kind.
    lookup_data = Data({"edges": tables.edges or table}, (*data.nodes, table), ())
    stypes = parse_stype_overrides(lookup_data, options.kind)
    encoder, features = tables.fit_transform(table, roles.features, stypes)
    label_columns = list(tables.get_columns(table, roles.labels))
    split_column = None if options.scaffold_split else tables.get_column(table, roles.split)
    split = Split.from_column(split_column) if split_column else None

    node_types = {NODE: NodeSchema(), GRAPH: NodeSchema(encoder)}
    bonds = EdgeSchema(relations=[*BOND_TYPES])
    collection = CollectionSchema(roles, tables.decimal_marks)
    schema = Schema("graph", node_types, bonds, tables.options, collection=collection)
    graphs, is_valid = NodeData(NodeIds(tables.ids), features), np.ones(table.frame.height, bool)
    if smiles := tables.get_column(table, roles.smiles):
        molecules = _read_smiles(smiles, notes, FEATURE_VERSION, options.scaffold_split)
        is_valid = _check_molecules(molecules, smiles)
        if molecules.scaffolds is not None:
            masks = [nullify_missing_labels(column.text).is_not_null() for column in label_columns]
            is_usable = is_valid & np.any(masks, axis=0)
            split = split_by_scaffold(molecules.scaffolds, is_usable, options.seed)
        graph = _build_molecules(bonds, graphs, molecules)
    else:
        schema, node_features, merged = _fit_nodes_and_edges(schema, tables, options, stypes)
        nodes, edges = _build_graphs(schema, tables, node_features, merged)
        graph = GraphData({NODE: nodes, GRAPH: graphs}, {HOMOGENEOUS_EDGE: edges})

    labels, targets, summary = [], [], _summarize_graphs(graph)
    for column in label_columns:
        non_test_column = split.drop_test_rows(column) if split else column
        label = LabelEncoder.fit(non_test_column, options.task, LabelSample(column, summary, split))
        labels.append(label)
        label.check_multiple_classes(table)
        target = label.transform(column)
        targets.append(replace(target, is_labelled=target.is_labelled & is_valid))
        notes += non_test_column.notes
    used = roles.key, roles.smiles, None if options.scaffold_split else roles.split
    if unused := list_data_columns(table, *used, *roles.labels, *roles.features):
        hint = "Select feature columns with --features."
        notes.append(f"{table.name}: ignored {format_values(unused, 3)}. {hint}")
    load_examples = partial(Examples, "graph", targets, split)
    return Dataset(replace(schema, labels=labels), graph, load_examples, notes)


def encode_collection(schema: Schema, data: Data, options: ReadOptions | None = None) -> Dataset:
    """Encode new tables with a fitted schema. Their labels and split are not read."""
    assert schema.collection
    roles, marks = schema.collection.roles.resolve_columns(data), schema.collection.decimal_marks
    tables = CollectionTables(data, roles, schema.resolve_read_options(options), marks)
    features = tables.transform(tables.graphs, schema.node_types[GRAPH].encoder)
    graphs = NodeData(NodeIds(tables.ids), features)
    if smiles := tables.get_column(tables.graphs, roles.smiles):
        molecules = _read_smiles(smiles, tables.notes, schema.collection.molecule_version, False)
        graph = _build_molecules(schema.edges, graphs, molecules)
    else:
        node_features = tables.transform(tables.nodes, schema.node_encoder)
        edge_features = tables.transform(tables.edges, schema.edges.encoder)
        merged = _merge_edge_table(schema.edges, tables, edge_features)
        nodes, edges = _build_graphs(schema, tables, node_features, merged)
        graph = GraphData({NODE: nodes, GRAPH: graphs}, {HOMOGENEOUS_EDGE: edges})
    return Dataset(schema, graph, partial(Examples, "graph", [], None), tables.notes)


def get_node_matrix(graph: GraphData) -> FeatureBlock:
    """Return the node features of the collection `graph`, which are all dense or all sparse."""
    features = graph.nodes.features
    return features.sparse if features.sparse_columns else features.dense


def sum_node_features(graph: GraphData) -> FeatureBlock:
    """Sum the node features of each graph, in float64 so that node order has no effect."""
    sizes, nodes = graph.edges.graph.sizes.numpy(), np.arange(len(graph.nodes))
    pooling = np.ones(len(nodes)), nodes, np.append(0, sizes.cumsum())
    return sparse.csr_array(pooling, (len(sizes), len(nodes))) @ get_node_matrix(graph)


def count_edges(graph: GraphData) -> np.ndarray:
    """Return the number of stored edges of each graph. `graph` must not be complete."""
    sizes = graph.edges.graph.sizes.numpy()
    graph_index = np.arange(len(sizes)).repeat(sizes)[graph.edges.graph.target.numpy()]
    return np.bincount(graph_index, minlength=len(sizes))


def _fit_nodes_and_edges(
    schema: Schema, tables: CollectionTables, options: GraphOptions, stypes: dict[str, str]
) -> tuple[Schema, Features, MergedEdges | None]:
    """Complete `schema` from the node and edge tables, and return their encoded contents too."""
    roles, nodes, edges = tables.roles, tables.nodes, tables.edges
    stypes = dict.fromkeys(filter(None, [roles.node_type, roles.code]), OneHotEncoder.name) | stypes
    node_encoder, node_features = tables.fit_transform(nodes, roles.node_features, stypes)
    edge_encoder, edge_features = tables.fit_transform(edges, roles.edge_features, stypes)
    if edges:
        used = *roles.endpoints, roles.weight, roles.relation, edges.find_column(roles.foreign_key)
        tables.notes += encoding.describe_unused_columns(edges, *used, *roles.edge_features)
    is_directed = bool(options.directed and roles.endpoints)
    edge_schema = encoding.fit_edge_schema(tables, roles.endpoints, edge_encoder, is_directed)
    weight_column = tables.get_column(edges, roles.weight)
    if weight_column and (weights := encoding.read_weights(weight_column)).any():
        edge_schema = replace(edge_schema, median_weight=float(np.median(weights[weights > 0])))
    if merged := _merge_edge_table(edge_schema, tables, edge_features):
        max_count = merged.repeat_counts.choose_max_count(len(merged.source))
        edge_schema = replace(edge_schema, max_count=max_count)

    code, vocabulary = roles.code, None
    if roles.are_records:
        one_hot = [item.column for item in node_encoder.encoders if isinstance(item, OneHotEncoder)]
        categories = [name for name in one_hot if name != roles.node_type]
        code = code or (categories[0] if len(categories) == 1 else None)
        types, codes = (tables.get_column(nodes, name) for name in (roles.node_type, code))
        rules = to_string_list(options.attend)
        vocabulary = RecordVocabulary.fit(types, codes, rules, bool(options.directed))
    node_types = schema.node_types | {NODE: NodeSchema(node_encoder)}
    collection = CollectionSchema(roles, tables.decimal_marks, code, vocabulary)
    schema = replace(schema, node_types=node_types, edges=edge_schema, collection=collection)
    return schema, node_features, merged


def _merge_edge_table(
    schema: EdgeSchema, tables: CollectionTables, features: Features
) -> MergedEdges | None:
    if not tables.edges:
        return None
    rows = encoding.encode_edge_rows(schema, tables, tables.edge_index, features)
    if rows.weight is not None:
        rows = replace(rows, weight=(rows.weight / schema.median_weight).clip(max=1e6))
    if rows.relation is not None:  # Add one-hot features for layers without relation support.
        one_hot = sparse.eye_array(len(schema.relations), format="csr")[rows.relation]
        blocks = features.dense, features.sparse, one_hot
        rows = replace(rows, features=encoding.stack_edge_features(tables.edges, *blocks))
    return merge_edges(rows, int(tables.sizes.sum()), schema.is_directed)


def _build_graphs(
    schema: Schema, tables: CollectionTables, features: Features, merged: MergedEdges | None
) -> tuple[NodeData, EdgeData]:
    """Return the nodes and edges. If `merged` is None, each record becomes a complete graph."""
    sizes, table, roles = tables.sizes, tables.nodes, tables.roles
    matrix = features.dense if features.width else np.zeros((sizes.sum(), 0), np.float32)
    if features.sparse_columns:
        matrix = sparse.hstack([sparse.csr_array(features.dense), features.sparse], format="csr")
    column_names = features.dense_columns + features.sparse_columns
    if merged:
        edges = EdgeData.from_graph(schema.edges, *merged.encode(schema.edges.max_count, sizes))
        return _build_nodes(matrix, column_names, tables.node_ids), edges

    assert table and schema.collection and schema.collection.vocabulary
    for row in np.flatnonzero(sizes > MAX_RECORD_NODES)[:1].tolist():
        raise table.make_error(
            f"record {quote_value(tables.ids[row])} has {sizes[row]:,} rows, and the limit is "
            f"{MAX_RECORD_NODES:,}, because attention covers all pairs of rows. Shorten it, or "
            "fit a model with --edges."
        )
    types, codes = (tables.get_column(table, n) for n in (roles.node_type, schema.collection.code))
    type_index, code_index = schema.collection.vocabulary.transform(types, codes, int(sizes.sum()))
    attributes = {"type": type_index} | ({} if code_index is None else {"code": code_index})
    id_column = tables.get_column(table, roles.id and table.find_column(roles.id)) or codes
    ids = id_column.text if id_column else pl.Series(table.row_numbers).cast(pl.String)
    nodes = replace(_build_nodes(matrix, column_names, ids), attributes=attributes)
    return nodes, EdgeData.from_graph(schema.edges, complete(sizes), None)


def _build_molecules(schema: EdgeSchema, graphs: NodeData, molecules: Molecules) -> GraphData:
    attributes = {
        "descriptors": molecules.descriptors,
        "fingerprints": molecules.fingerprints,
        "problem": molecules.errors,
        "smiles": molecules.smiles,
        "canonical_smiles": molecules.canonical_smiles,
    }
    atoms = _build_nodes(molecules.nodes, [], None)  # Atom features come from no table column.
    bonds = EdgeData.from_graph(schema, molecules.graph, molecules.edges)
    node_types = {NODE: atoms, GRAPH: replace(graphs, attributes=attributes)}
    return GraphData(node_types, {HOMOGENEOUS_EDGE: bonds})


def _build_nodes(matrix: FeatureBlock, column_names: list[str], ids: pl.Series | None) -> NodeData:
    empty = np.zeros((matrix.shape[0], 0), np.float32)
    if ids is None:
        ids = pl.Series(dtype=pl.String).extend_constant(None, len(empty))
    if isinstance(matrix, np.ndarray):
        no_columns = sparse.csr_array(empty.shape, dtype=np.float32)
        return NodeData(NodeIds(ids), Features(matrix, no_columns, column_names, []))
    return NodeData(NodeIds(ids), Features(empty, matrix, [], column_names))


def _summarize_graphs(graph: GraphData) -> np.ndarray:
    """Return summary features of each graph, used to infer whether an integer label is ordinal."""
    graphs = graph.node_types[GRAPH]
    columns = [graphs.features.dense, graph.edges.graph.sizes.numpy()]
    if not graph.edges.graph.is_complete:
        columns.append(count_edges(graph))
    if "descriptors" in graphs.attributes:
        columns.append(graphs.attributes["descriptors"])
    elif graph.nodes.features.width <= MAX_SUMMARY_WIDTH:
        sums = sum_node_features(graph)
        columns.append(sums if isinstance(sums, np.ndarray) else sums.toarray())
    return np.column_stack([column.astype(np.float32) for column in columns])


def _read_smiles(column: Column, notes: list[str], version: int, scaffolds: bool) -> Molecules:
    molecules = read_molecules(column.text.to_list(), scaffolds, version)
    if failed_count := molecules.errors.count():
        row = molecules.errors.is_not_null().arg_true()[0]
        cause = f"first in row {column.table.row_numbers[row]}: {molecules.errors[row]}"
        column.add_note(f"no molecule in {format_count(failed_count, 'row')}, {cause}.")
    notes += column.notes
    return molecules


def _check_molecules(molecules: Molecules, column: Column) -> np.ndarray:
    """Return a mask of the parsed `molecules`. Raise if most values of `column` are not SMILES."""
    is_valid = molecules.errors.is_null().to_numpy()
    failed = np.flatnonzero(~is_valid & column.text.is_not_null().to_numpy())
    if len(failed) > is_valid.sum() or not is_valid.any():
        row = int(failed[0]) if len(failed) else 0
        raise column.make_error(
            f"{quote_value(column.text[row] or '')} is not a molecule: {molecules.errors[row]}. "
            f"Only {is_valid.sum():,} of {len(is_valid):,} rows contain valid SMILES. Specify "
            "the SMILES column with --smiles.",
            row,
        )
    return is_valid
