"""Copies of a neighbourhood, each with one node, edge or feature column removed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array

from khop import ops
from khop.data.dataset import Examples
from khop.data.graph_data import GraphData, NodeData
from khop.graph import Graph
from khop.preprocessing.labels import Split

MAX_OCCLUDED_NODES, MAX_OCCLUDED_EDGES, MAX_OCCLUDED_COLUMNS = 24, 96, 32
MAX_BATCH_NODES, MAX_BATCH_EDGES, MAX_BATCH_VALUES = 24_000, 300_000, 20_000_000
PAGERANK_DAMPING = 0.7
LABELS_COLUMN = "(other nodes' labels)"


def assign_occlusions(*counts: int) -> list[np.ndarray]:
    """For each of `counts`, return the index removed from each copy, or -1. Copy 0 is intact."""
    copies, starts = np.arange(1 + sum(counts)), np.cumsum([1, *counts])
    indices = zip(copies - starts[:-1, None], counts, strict=True)
    return [np.where(index < count, index, -1).clip(-1) for index, count in indices]


def occlude_columns(
    nodes: NodeData, columns: Sequence[str | None], occluded: np.ndarray
) -> NodeData:
    """In row i, set the features of `columns[occluded[i]]` to the baseline value 0."""
    features, indices = nodes.features, {name: index for index, name in enumerate(columns)}
    dense_index, sparse_index = (
        np.array([indices.get(name, -2) for name in names], int)
        for names in (features.dense_columns, features.sparse_columns)
    )
    dense, sparse = features.dense, csr_array(features.sparse, copy=True)
    if len(dense_index):
        dense = dense * (dense_index != occluded[:, None])
    if len(sparse_index):
        sparse.data *= sparse_index[sparse.indices] != occluded.repeat(np.diff(sparse.indptr))
        sparse.eliminate_zeros()
    return replace(nodes, features=replace(features, dense=dense, sparse=sparse))


class OcclusionBatch:
    """Occludes the nodes and edges with the highest personalized PageRank from `seeds`."""

    def __init__(self, graph: GraphData, seeds: np.ndarray, with_labels: bool = False) -> None:
        self._graph, edge_index, num_nodes = graph, graph.edges.rows.edge_index, len(graph.nodes)
        rows, adjacency = np.flatnonzero(edge_index.min(0, initial=0) >= 0), graph.edges.graph
        if graph.edges.schema.is_directed:
            both_directions = edge_index[:, rows].ravel(), edge_index[::-1, rows].ravel()
            adjacency = Graph(*both_directions, num_nodes=num_nodes)
        restart = torch.zeros(num_nodes).index_fill(0, torch.from_numpy(seeds), 1)
        pagerank = ops.pagerank(adjacency, PAGERANK_DAMPING, restart, tolerance=1e-3).numpy()
        pagerank = pagerank + restart.numpy()
        order = np.argsort(-pagerank, kind="stable")[: np.count_nonzero(pagerank)]
        ranks = np.full(num_nodes, len(order))
        ranks[order] = np.arange(len(order))

        max_copies = 2 + MAX_OCCLUDED_NODES + MAX_OCCLUDED_EDGES + MAX_OCCLUDED_COLUMNS
        num_features = max(1, graph.nodes.features.dense.shape[1])
        node_limit = min(MAX_BATCH_NODES, MAX_BATCH_VALUES // num_features) // max_copies
        row_ranks = ranks[edge_index[:, rows]].max(0, initial=0)
        size = min(len(order), node_limit, *np.sort(row_ranks)[MAX_BATCH_EDGES // max_copies :][:1])
        self._subset = order[: max(size, len(set(seeds)))]
        self._rows = rows[row_ranks < len(self._subset)]
        self._edge_index, self._seeds = ranks[edge_index[:, self._rows]], ranks[seeds]

        keys = np.sort(self._edge_index, 0).T @ [len(self._subset), 1]
        _, first_rows, self._row_pairs = np.unique(keys, return_index=True, return_inverse=True)
        pairs = edge_index[:, self._rows[first_rows]]
        edge_scores = (pagerank / adjacency.in_degree.numpy().clip(1))[pairs].sum(0)
        self._pairs = np.argsort(-edge_scores, kind="stable")[:MAX_OCCLUDED_EDGES]
        self._pair_nodes = pairs[:, self._pairs]
        self._nodes = np.setdiff1d(np.arange(len(self._subset)), self._seeds)[:MAX_OCCLUDED_NODES]
        self._columns = self._select_columns(pagerank) + [LABELS_COLUMN] * with_labels
        self._occlusions = assign_occlusions(len(self._nodes), len(self._pairs), len(self._columns))
        self.num_copies = len(self._occlusions[0])

    def get_seed_indices(self, seed_index: int) -> np.ndarray:
        """Return the node index of `seeds[seed_index]` in each copy."""
        return self._seeds[seed_index] + len(self._subset) * np.arange(self.num_copies)

    def create_graph(self) -> GraphData:
        (node, pair, column), size, edges = self._occlusions, len(self._subset), self._graph.edges
        is_removed = self._row_pairs == np.append(self._pairs, -1)[pair, None]
        is_removed |= (self._edge_index[:, None] == np.append(self._nodes, -1)[node, None]).any(0)
        copy, row = np.nonzero(~is_removed)
        edge_index = (self._edge_index[:, row] + size * copy).astype(np.int32)
        rows = replace(edges.rows[self._rows[row]], edge_index=edge_index)
        nodes = self._graph.nodes[np.tile(self._subset, self.num_copies)]
        nodes = occlude_columns(nodes, self._columns, column.repeat(size))
        return GraphData.from_rows(nodes, edges.schema, rows)

    def create_examples(self, examples: Examples) -> Examples:
        """Return `examples` for the nodes of `create_graph`, with the seeds' labels masked."""
        nodes, split = np.tile(self._subset, self.num_copies), examples.split
        has_labels = np.array([*self._columns, ""])[self._occlusions[2]] != LABELS_COLUMN
        is_known = has_labels.repeat(len(self._subset)) & ~np.isin(nodes, self._subset[self._seeds])
        targets = [
            replace(y[nodes], is_labelled=y.is_labelled[nodes] & is_known) for y in examples.targets
        ]
        split = split and Split(split.train[nodes], split.val[nodes], split.test[nodes])
        return replace(examples, targets=targets, split=split)

    def describe_occlusions(self, ids: pl.Series) -> list[dict[str, Any]]:
        source, target = map(ids.gather, self._pair_nodes)
        nodes = ids.gather(self._subset[self._nodes])
        return [{"node": nodes}, {"source": source, "target": target}, {"column": self._columns}]

    def _select_columns(self, pagerank: np.ndarray) -> list[str]:
        """Return the columns whose absolute feature values, weighted by `pagerank`, are largest."""
        features, weights = self._graph.nodes.features, pagerank[self._subset]
        magnitudes = [weights @ abs(x[self._subset]) for x in (features.dense, features.sparse)]
        columns = np.array(features.dense_columns + features.sparse_columns, dtype=object)
        names, column_index = np.unique(columns, return_inverse=True)
        totals = np.bincount(column_index, np.concatenate(magnitudes), len(names))
        count = min(MAX_OCCLUDED_COLUMNS, np.count_nonzero(totals))
        return list(names[np.argsort(-totals, kind="stable")[:count]])
