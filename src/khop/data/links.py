"""Tables for link prediction: one or two node types, edge times, and a split of the edge rows."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from khop.data.dataset import Dataset, Examples
from khop.data.encoding import encode_tables, fit_tables
from khop.data.graph_data import BIPARTITE_EDGE, NODE, SOURCE, TARGET, EdgeData, GraphData
from khop.data.schema import EdgeSchema, Schema
from khop.errors import OptionError
from khop.io.table import Table, concatenate_files, format_values, locate_column, normalize_name
from khop.options.tables import LinkColumnOptions, ReadOptions
from khop.options.values import format_flag, to_string_list
from khop.preprocessing.column import Column, iter_columns
from khop.preprocessing.labels import Split
from khop.tables.columns import build_role_conflict_error, find_first_column, find_required_column
from khop.tables.endpoints import infer_endpoints
from khop.tables.node_types import NODE_TABLE_ARGUMENTS, group_node_tables, infer_bipartite
from khop.tables.roles import list_stype_overrides
from khop.tables.sources import Data

HELD_OUT_TABLES = "val_edges", "test_edges"
RATING_NAME = re.compile(r"\b(ratings?|rated|stars?|grades?|overall)\b")
QUANTITY_NAME = re.compile(
    r"\b(n|num|number|counts?|total|qty|quantity|amount|price|units|times|freq|frequency"
    r"|plays|views|clicks|visits|purchases|orders|hours|minutes|seconds|duration|strength)\b"
)
RATING_SCALE_MAXIMA = 5, 10
MAXIMUM_QUANTILE = 0.99  # A sentinel value such as 99 must not widen the scale.


def fit_link_dataset(
    data: Data, options: LinkColumnOptions, train_mask: np.ndarray | None = None
) -> Dataset:
    """Encode `data`, fitting the edge encoder on the rows in `train_mask`, by default all."""
    edges = data.edges
    time = locate_column([edges], options.time, "for --time")[1] if options.time else None
    split = locate_column([edges], options.split, "for --split")[1] if options.split else None
    ignored = map(edges.find_column, to_string_list(options.ignore))
    if not split and (default_split := edges.find_column("split")) not in ignored:
        split = default_split
    _check_time_and_split_roles(edges, options, time, split)
    endpoints = infer_endpoints(edges.drop_columns(time, split), options)
    inputs = time, options.weight, options.relation, *to_string_list(options.edge_features)
    required = [edges.find_column(str(name)) or "" for name in (*inputs, *endpoints) if name]
    edges = _concatenate_edges(data, required)

    is_bipartite = options.bipartite
    if is_bipartite is None:
        is_bipartite = infer_bipartite(data, edges, endpoints, bool(options.directed))
    is_directed = not is_bipartite and bool(options.directed or options.relation)
    options = replace(options, split=None, directed=is_directed)
    groups = _group_by_node_type(data, edges.drop_columns(time, split), endpoints, is_bipartite)
    if is_bipartite:
        datasets = [_fit_node_type(groups, i, endpoints[i], options, train_mask) for i in (0, 1)]
    else:
        datasets = [fit_tables(groups[0], options, train_mask=train_mask)]
    schema, rows = datasets[0].schema, datasets[0].graph.edges.rows
    if not is_bipartite and options.bipartite is None and not np.isin(*rows.edge_index).any():
        datasets[0].notes.append(
            f"The endpoint columns {format_values(endpoints)} share no id. "
            "If they are different node types, add --bipartite."
        )
    times, order = _read_times(edges, replace(schema.edges, time=time), schema.read_options)
    threshold = None
    if schema.edges.weight and rows.weight is not None:
        threshold = _infer_dislike_threshold(schema.edges.weight, rows.weight, is_bipartite)
    pairs = zip([SOURCE, TARGET] if is_bipartite else [NODE], datasets, strict=True)
    node_types = {name: dataset.schema.node_types[NODE] for name, dataset in pairs}
    edge_schema = replace(schema.edges, time=time, date_order=order, dislike_threshold=threshold)
    schema = Schema("pair", node_types, edge_schema, schema.read_options)
    return _combine_node_types(schema, datasets, times, _read_split(data, split, options))


def encode_link_tables(schema: Schema, data: Data, options: ReadOptions | None = None) -> Dataset:
    """Encode new tables. Every edge is a model input, so a split column is ignored."""
    endpoints, edge_schema = (schema.roles.source, schema.roles.target), schema.edges
    edges = _concatenate_edges(data, list(filter(None, map(data.edges.find_column, endpoints))))
    time = edge_schema.time and find_required_column([edges], edge_schema.time)
    inputs = edges.drop_columns(time, "split")
    groups = _group_by_node_type(data, inputs, endpoints, schema.is_bipartite)
    datasets = [
        encode_tables(replace(schema, node_types={NODE: nodes}), group, options)
        for nodes, group in zip(schema.node_types.values(), groups, strict=True)
    ]
    times, _ = _read_times(edges, edge_schema, schema.resolve_read_options(options))
    return _combine_node_types(schema, datasets, times, None)


def _combine_node_types(
    schema: Schema, datasets: list[Dataset], times: np.ndarray | None, split: Split | None
) -> Dataset:
    """Merge `datasets`, one per node type with the source type first, into one dataset."""
    first, last = datasets[0].graph, datasets[-1].graph
    edge_index = np.stack([first.edges.rows.edge_index[0], last.edges.rows.edge_index[1]])
    rows = replace(first.edges.rows, edge_index=edge_index, time=times)
    graph = GraphData.from_rows(first.nodes, schema.edges, rows)
    if schema.is_bipartite:
        edges = EdgeData(schema.edges, rows, (len(first.nodes), len(last.nodes)), is_bipartite=True)
        graph = GraphData({SOURCE: first.nodes, TARGET: last.nodes}, {BIPARTITE_EDGE: edges})
    notes = list(dict.fromkeys(datasets[0].notes + datasets[-1].notes))
    return Dataset(schema, graph, partial(Examples, "pair", [], split), notes)


def _check_time_and_split_roles(
    edges: Table, options: LinkColumnOptions, time: str | None, split: str | None
) -> None:
    """Raise `OptionError` if another option names the time column or the split column."""
    roles = {split: "the split column", time: "the time column"}
    option_names = ["source", "target", "weight", "relation", "edge_features"]
    for option in [*option_names, "split"] if time == split else option_names:
        for name in filter(None, map(edges.find_column, to_string_list(getattr(options, option)))):
            if name in roles:
                second_role = f"given to {format_flag(option)}"
                raise build_role_conflict_error(name, roles[name], second_role)


def _concatenate_edges(data: Data, required_columns: list[str]) -> Table:
    held_out = [data.tables[name] for name in HELD_OUT_TABLES if name in data.tables]
    return concatenate_files(data.edges, held_out, required_columns)


def _group_by_node_type(
    data: Data, edges: Table, endpoints: tuple[str, str], is_bipartite: bool
) -> list[Data]:
    if not is_bipartite and not data.tables.keys().isdisjoint(NODE_TABLE_ARGUMENTS):
        raise OptionError("Without --bipartite there is one node table. Give it as --nodes.")
    groups = group_node_tables(data, endpoints) if is_bipartite else [data.nodes]
    return [Data({"edges": edges}, nodes, ()) for nodes in groups]


def _fit_node_type(
    groups: list[Data],
    endpoint: int,
    id_column: str,
    options: LinkColumnOptions,
    train_mask: np.ndarray | None,
) -> Dataset:
    """Fit the source (`endpoint` 0) or target (1) nodes with the `options` for their columns."""
    node_tables = groups[endpoint].nodes
    tables = [*groups[0].nodes, *groups[1].nodes, groups[0].edges]

    def is_relevant(name: str, option: str) -> bool:
        is_edge_column = tables[locate_column(tables, name, f"for --{option}")[0]] is tables[-1]
        return is_edge_column or any(table.find_column(name) for table in node_tables)

    overrides: dict[str, Any] = {}
    for option in "features", "ignore", "label":
        names = to_string_list(getattr(options, option))
        overrides[option] = [name for name in names if is_relevant(name, option)]
    items = list_stype_overrides(options.kind)
    overrides["kind"] = [x for x in items if is_relevant(x.rpartition("=")[0] or x, "kind")]
    if options.id:
        locate_column(tables[:-1], options.id, "for --id")
    keys = (find_first_column(table, options.id, id_column) for table in node_tables)
    overrides["id"] = next(filter(None, keys), None)
    use_features = bool(overrides["features"] or not options.features)
    options = replace(options, **overrides)
    return fit_tables(groups[endpoint], options, use_features, endpoint, train_mask)


def _read_times(
    edges: Table, schema: EdgeSchema, options: ReadOptions
) -> tuple[np.ndarray | None, str | None]:
    """Return the time of each row of `edges`, and the day and month order used to parse it."""
    if not schema.time:
        return None, None
    column = next(iter_columns(edges, [find_required_column([edges], schema.time)], options))
    if not column.values.dtype.is_temporal() and column.is_numeric:
        times, date_order = column.to_bounded_numbers(), None
    else:
        times, date_order = column.to_timestamps(schema.date_order, schema.converts_time_zones)
    column.reject_rows(np.flatnonzero(np.isnan(times)), "is not a time. Every edge needs one.")
    return times, date_order


def _read_split(data: Data, name: str | None, options: ReadOptions) -> Split | None:
    """Return the split defined by the column `name` and the held-out edge tables, if any."""
    tables = map(data.tables.get, ("edges", *HELD_OUT_TABLES))
    row_counts = [table.frame.height if table else 0 for table in tables]
    if not name and not any(row_counts[1:]):
        return None
    masks = np.eye(3, dtype=bool).repeat(row_counts, 1)
    if name:
        split = Split.from_column(Column(data.edges, data.edges.frame[name], options))
        masks[:, : row_counts[0]] = split.train, split.val, split.test
    return Split(*masks)


def _infer_dislike_threshold(column: str, weights: np.ndarray, is_bipartite: bool) -> float | None:
    """Return half of the scale's maximum if `weights` are ratings, and otherwise None.

    Weights are ratings if the name `column` indicates it, or if `is_bipartite` and they are on a
    five- or ten-point scale. A low mean indicates counts instead.
    """
    name = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))
    if QUANTITY_NAME.search(name) or not len(weights):
        return None
    maximum = float(np.quantile(weights, MAXIMUM_QUANTILE, method="higher"))
    is_scale = maximum in RATING_SCALE_MAXIMA and not (2 * weights % 1).any()
    is_scale = is_bipartite and is_scale and weights.mean() >= 0.45 * maximum
    return maximum / 2 if RATING_NAME.search(name) or is_scale else None
