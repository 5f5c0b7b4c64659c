"""Copies of one graph of a collection, each with one node, edge or feature column removed."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from khop.data.collection import get_node_matrix
from khop.data.graph_data import GRAPH, NODE, EdgeData, GraphData
from khop.explain.occlusion import assign_occlusions, occlude_columns
from khop.graph import Graph, Packed, complete

MAX_NODES_PLUS_EDGES, MIN_OCCLUSIONS = 400_000, 10  # Over all copies of one occlusion type.


def occlude_graph(
    data: GraphData, row: int, atom_names: list[str] | None
) -> tuple[GraphData, list[dict[str, Any]]]:
    """Return copies of graph `row`, and the element removed from each copy after the first.

    In a large graph, only the nodes with the highest degree and their edges are occluded.
    """
    graph, node_index, edge_ids = Packed(data.edges.graph)[[row]]
    nodes, num_nodes = node_index.numpy(), graph.num_nodes
    limit = max(MIN_OCCLUSIONS, MAX_NODES_PLUS_EDGES // (1 + num_nodes + graph.num_edges))
    edge_index = np.empty((2, 0), int)
    if not graph.is_complete:
        edge_index = np.stack([graph.source, graph.target])
    degree = np.bincount(edge_index.ravel(), minlength=num_nodes)
    pairs, edge_pairs = np.unique(np.sort(edge_index, 0), axis=1, return_inverse=True)
    top_nodes = np.argsort(-degree, kind="stable")[:limit]
    top_pairs = np.argsort(-degree[pairs].sum(0), kind="stable")[:limit]
    graphs, features = data.node_types[GRAPH], data.nodes.features
    magnitudes = abs(get_node_matrix(data)[nodes]).sum(0)
    node_columns = zip(features.dense_columns + features.sparse_columns, magnitudes, strict=False)
    columns = graphs.features.dense_columns + graphs.features.sparse_columns
    columns = list(dict.fromkeys(columns + [name for name, total in node_columns if total]))[:limit]

    node, pair, column = assign_occlusions(len(top_nodes), len(top_pairs), len(columns))
    has_node = np.arange(num_nodes) != np.append(top_nodes, -1)[node, None]
    has_pair = edge_pairs.ravel() != np.append(top_pairs, -1)[pair, None]
    node_copies, kept_nodes = np.nonzero(has_node)
    edge_copies, kept_edges = np.nonzero(has_pair & has_node[:, edge_index].all(1))
    copies = complete(sizes := has_node.sum(1))
    if not graph.is_complete:
        new_index = has_node.cumsum().reshape(has_node.shape) - 1
        source, target = new_index[edge_copies, edge_index[:, kept_edges]]
        weight = None if graph.weight is None else graph.weight[kept_edges]
        relation = None if graph.relation is None else graph.relation[kept_edges]
        copies = Graph(source, target, weight, relation=relation, sizes=sizes)
    edge_attr = data.edges.features
    edge_attr = None if edge_attr is None else edge_attr[edge_ids.numpy()[kept_edges]]
    node_types = {
        NODE: occlude_columns(data.nodes[nodes[kept_nodes]], columns, column[node_copies]),
        GRAPH: occlude_columns(graphs[np.full(len(sizes), row)], columns, column),
    }
    edges = EdgeData.from_graph(data.edges.schema, copies, edge_attr)
    names = data.nodes.ids.to_series()[nodes] if atom_names is None else pl.Series(atom_names)
    ids, sources, targets = map(names.gather, (top_nodes, *pairs[:, top_pairs]))
    batch = replace(data, node_types=node_types).with_edges(edges)
    return batch, [{"node": ids}, {"source": sources, "target": targets}, {"column": columns}]
