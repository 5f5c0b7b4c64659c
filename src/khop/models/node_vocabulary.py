"""The node ids of the training graph, which index embedding tables. It holds no labels."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array, hstack
from torch import Tensor

from khop.data.graph_data import GraphData, NodeData
from khop.errors import DataError
from khop.graph import Graph
from khop.ops.index_select import gather_rows
from khop.preprocessing.factorize import get_indexer
from khop.utils.hashing import hash_int64
from khop.utils.state import Serializable

FILTER_BITS_PER_EDGE = 4
MIN_EDGES_TO_COMPARE = 10  # With fewer edges, two graphs cannot be distinguished reliably.


@dataclass(frozen=True)
class NodeVocabulary(Serializable):
    """The training graph's node ids. Methods take a homogeneous graph, ordered by node type."""

    ids_json: Annotated[Tensor, "ids"]
    """The UTF-8 bytes of a JSON list."""
    type_sizes: Annotated[list[int], "type_sizes"]
    edge_filter: Annotated[Tensor, "edge_filter"]
    """The bytes of a Bloom filter with one hash function, which recognizes the training graph."""
    num_edges: Annotated[int, "num_edges"]

    @classmethod
    def from_graph(cls, graph: GraphData) -> Self:
        text = json.dumps(graph.nodes.ids.to_series().to_list(), separators=(",", ":"))
        hashes = _hash_edges(graph.edges.graph, np.arange(len(graph.nodes)))
        bits = np.zeros(8 * (1024 + FILTER_BITS_PER_EDGE * len(hashes) // 8), bool)
        bits[hashes % len(bits)] = True
        ids_json = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        type_sizes = np.bincount(_get_node_types(graph.nodes)).tolist()
        return cls(ids_json, type_sizes, torch.from_numpy(np.packbits(bits)), len(hashes))

    @property
    def num_nodes(self) -> int:
        return sum(self.type_sizes)

    @cached_property
    def ids(self) -> pl.Series:
        return pl.Series(json.loads(self.ids_json.numpy().tobytes()), dtype=pl.String)

    def match_ids(self, graph: GraphData) -> np.ndarray:
        """Return each node's index in the vocabulary, or -1, by its type and id alone."""
        ids, node_types = graph.nodes.ids.to_series(), _get_node_types(graph.nodes)
        if ids.equals(self.ids) and np.bincount(node_types).tolist() == self.type_sizes:
            return np.arange(len(ids))
        indices, start = np.full(len(ids), -1), 0
        for node_type, size in enumerate(self.type_sizes):
            found = get_indexer(ids, self.ids.slice(start, size))
            np.copyto(indices, found + start, where=(found >= 0) & (node_types == node_type))
            start += size
        return indices

    def get_indices(self, graph: GraphData) -> np.ndarray:
        """Return `match_ids(graph)`, or all -1 if `graph` shares too few training edges."""
        indices = self.match_ids(graph)
        hashes = _hash_edges(graph.edges.graph, indices)
        bits = np.unpackbits(self.edge_filter.numpy())
        false_positive_rate, hit_count = bits.mean(), int(bits[hashes % len(bits)].sum())
        shared_count = (hit_count - false_positive_rate * len(hashes)) / (1 - false_positive_rate)
        # A graph that has grown or shrunk still shares much of the smaller edge set.
        max_shared = min(self.num_edges, len(hashes))
        is_same_graph = max_shared < MIN_EDGES_TO_COMPARE or shared_count >= max_shared / 3
        return np.where(is_same_graph, indices, -1)

    def encode_neighbour_ids(self, graph: GraphData) -> csr_array:
        """Return multi-hot features of each node's own id and its neighbours' ids.

        A linear layer over them is an embedding table that also embeds new nodes.
        """
        indices, adjacency = check_known_nodes(self.get_indices(graph)), graph.edges.graph
        known = np.flatnonzero(indices >= 0)
        entries = np.ones(len(known), np.float32), (known, indices[known])
        one_hot = csr_array(entries, shape=(len(indices), self.num_nodes))
        incoming = _select_incoming(adjacency, np.ones(len(indices), bool))
        if adjacency.weight is not None:
            incoming.data /= float(adjacency.weight.mean().clamp(min=1e-30))
        directions = [incoming, incoming.T] if graph.edges.schema.is_directed else [incoming]
        return hstack([one_hot.maximum(matrix @ one_hot) for matrix in directions], format="csr")


def check_known_nodes(indices: np.ndarray) -> np.ndarray:
    """Return `indices` if any node is known, as a model without features requires."""
    if indices.max(initial=-1) < 0:
        raise DataError(
            "This model identifies nodes by their ids, not by features, and the edges belong to "
            "another graph: they share no id, or almost no edge, with the training edges. Pass the "
            "training edges together with the new ones, or fit again."
        )
    return indices


def look_up_embeddings(table: Tensor, indices: np.ndarray, directions: list[Graph]) -> Tensor:
    """Return `table[indices]`. Index -1 gives the mean of the node's nearest known neighbours."""
    vectors, is_known = gather_rows(table, torch.tensor(indices).clamp(min=0)).numpy(), indices >= 0
    vectors[~is_known] = 0
    if all(is_known[graph.target.numpy()].all() for graph in directions):
        return torch.from_numpy(vectors)
    incoming: Any = sum(_select_incoming(graph, ~is_known) for graph in directions)
    outgoing, frontier = incoming.T.tocsr(), np.flatnonzero(is_known)
    while len(frontier := np.unique((reached := outgoing[frontier].indices)[~is_known[reached]])):
        weights = incoming[frontier]
        weights.data *= is_known[weights.indices]
        vectors[frontier], is_known[frontier] = weights @ vectors / weights.sum(1)[:, None], True
    return torch.from_numpy(vectors)


def _get_node_types(nodes: NodeData) -> np.ndarray:
    return nodes.attributes.get("node_type", np.zeros(len(nodes), int))


def _select_incoming(graph: Graph, mask: np.ndarray) -> csr_array:
    """Return the [target, source] weights of the edges into the nodes in `mask`."""
    source, target, weight = graph.source.numpy(), graph.target.numpy(), graph.weight
    edges = np.flatnonzero(mask[target])
    values = np.ones(len(edges), np.float32) if weight is None else weight.numpy()[edges]
    matrix = csr_array((values, (target[edges], source[edges])), shape=(len(mask),) * 2)
    matrix.eliminate_zeros()
    return matrix


def _hash_edges(graph: Graph, indices: np.ndarray) -> np.ndarray:
    """Hash the edges of `graph` whose endpoints both have `indices`, without self-loops."""
    source, target = indices[graph.source.numpy()], indices[graph.target.numpy()]
    return hash_int64((source << 32 | target)[(source >= 0) & (target >= 0) & (source != target)])
