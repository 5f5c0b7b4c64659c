"""Layer-wise inference: a network's exact output, one layer and one chunk of nodes at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from khop.graph import Graph, IndexedRows, checks
from khop.graph.checks import ArrayLike, as_numpy
from khop.graph.devices import CPU, to_device
from khop.nn import GNN
from khop.nn.dense import check_edge_features
from khop.nn.graph_network import GraphNetwork
from khop.nn.registry import DirectedConv
from khop.nn.replicas import replicate_modules
from khop.ops.arguments import cast, check_shape
from khop.ops.linear import Features, to_dense
from khop.sampling.adjacency import Adjacency
from khop.sampling.loader import check_seeds
from khop.sampling.neighbor_sampler import NeighborSampler
from khop.sampling.prefetch import prefetch_map
from khop.utils.memmap import concatenate_to_memmap

CHUNK_SIZE = 1 << 25  # The number of feature values per chunk.
MAX_THREADS = 8
MIN_EDGE_WIDTH = 32  # The minimum memory per edge, as a number of feature values.
FeatureReader = Callable[[np.ndarray], Features]  # Maps node ids to their features.


def layerwise(
    network: GNN,
    graph: Graph,
    x: Tensor,
    edges: Tensor | None = None,
    *,
    nodes: ArrayLike | None = None,
    hidden: bool = False,
) -> Tensor:
    """Return `network(graph, x, edges)[nodes]` in bounded memory, without gradients or dropout.

    It reads only the receptive field of `nodes`. With `hidden`, it computes `network.hidden`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not a {type(x).__name__}.")
    check_shape("x", x, (graph.num_nodes, x.shape[-1]))
    if edges is not None:
        check_shape("edges", edges, (graph.num_edges, edges.shape[-1]))
    if any(isinstance(module, GraphNetwork) for module in network.modules()):
        raise ValueError("GraphNetwork requires the full graph, so it cannot run in chunks.")
    directions = (False, True) if isinstance(network.layers[0], DirectedConv) else (False,)
    adjacencies = [Adjacency.from_graph(graph, outgoing) for outgoing in directions]
    rows = None if nodes is None else check_seeds("nodes", nodes, graph.num_nodes).ravel()
    replica = replicate_modules(network)[network].eval()  # Other threads may be using the network.
    return run_layerwise(replica, adjacencies, x, edges, rows, hidden).to(x.device, copy=True)


@torch.no_grad()
def run_layerwise(
    network: GNN,
    adjacencies: Sequence[Adjacency],
    x: Tensor | FeatureReader,
    edges: Tensor | None,
    nodes: np.ndarray | None,
    hidden: bool = False,
) -> Tensor:
    """Run `layerwise` without validation. A large result is memory-mapped and read-only."""
    check_edge_features(network, network.edge_features > 0, edges)
    num_hops, extras = network.count_hops(hidden), [] if edges is None else [edges]
    width = max(max(weight.shape[-2:], default=1) for weight in network.layers.parameters())
    device, dtype = (parameter := next(network.parameters())).device, parameter.dtype
    sampler = NeighborSampler(adjacencies, [-1])
    get_all_nodes = cache(partial(_NodeSet.from_adjacency, adjacencies[0]))
    node_sets = [get_all_nodes() if nodes is None else _NodeSet(nodes)]
    for _ in range(num_hops):
        targets = node_sets[0]
        reached = None if targets.ranks is not None else _add_neighbors(sampler, targets.nodes)
        node_sets.insert(0, get_all_nodes() if reached is None else _NodeSet(reached))

    def map_chunks(compute: Callable[[np.ndarray], Tensor], chunks: list[np.ndarray]) -> Tensor:
        # Much of a chunk's work is serial, so each thread processes separate chunks.
        threads = min(torch.get_num_threads(), MAX_THREADS) * (len(chunks) > 1 and device == CPU)
        outputs = prefetch_map(torch.no_grad()(lambda ids: as_numpy(compute(ids))), chunks, threads)
        return cast(torch.from_numpy(concatenate_to_memmap(outputs, sum(map(len, chunks)))), dtype)

    def split_evenly(ids: np.ndarray) -> list[np.ndarray]:
        return np.array_split(ids, 1 + len(ids) * width // (CHUNK_SIZE // 8))

    def run_layer(index: int, read: FeatureReader, ids: np.ndarray) -> Tensor:
        batch = sampler(ids)
        inputs = to_device(read(batch.nodes.numpy()), device)
        h, _ = network.apply_layer(index, batch.blocks[0], inputs, extras)
        h = network.project_output(h, hidden) if index == num_hops - 1 else h
        return h if len(h) == len(ids) else h[batch.places]

    def read_features(ids: np.ndarray) -> Features:
        return to_device(x(ids) if callable(x) else IndexedRows.from_table(x, ids), device)

    read: FeatureReader = read_features
    # Project dense inputs once per node, instead of once per chunk that reads the node.
    if isinstance(network.project_input(read_features(np.empty(0, np.int64))), Tensor):
        chunks = split_evenly(node_sets[0].nodes)
        h = map_chunks(lambda ids: to_dense(network.project_input(read_features(ids))), chunks)
        read = partial(node_sets[0].read_rows, h)
    for index, node_set in enumerate(node_sets[1:]):
        chunks = split_nodes_by_degree(adjacencies, node_set.nodes, width)
        h = map_chunks(partial(run_layer, index, read), chunks)
        read = partial(node_set.read_rows, h)
    if nodes is None and adjacencies[0].get_node_order:
        return map_chunks(lambda ids: to_dense(read(ids)), split_evenly(np.arange(len(h))))
    return h


@dataclass(frozen=True)
class _NodeSet:
    """The nodes that a layer's output has rows for: a sorted subset, or all with their `ranks`."""

    nodes: np.ndarray
    ranks: np.ndarray | None = None

    @classmethod
    def from_adjacency(cls, adjacency: Adjacency) -> Self:
        ranks = np.arange(adjacency.num_nodes, dtype=np.int32)
        if not adjacency.get_node_order:
            return cls(ranks, ranks)
        order = adjacency.get_node_order()
        nodes = checks.check_indices("the store's nodes", order, len(ranks), size=len(ranks))
        ranks[nodes] = ranks.copy()
        return cls(nodes, ranks)

    def read_rows(self, table: Tensor, nodes: np.ndarray) -> Features:
        rows = self.nodes.searchsorted(nodes) if self.ranks is None else self.ranks.take(nodes)
        return IndexedRows.from_table(table, rows)


def split_nodes_by_degree(
    adjacencies: Sequence[Adjacency], nodes: np.ndarray | None, width: int
) -> list[np.ndarray]:
    """Split `nodes`, or all nodes, into consecutive chunks with about equally many edges."""
    nodes = np.arange(adjacencies[0].num_nodes) if nodes is None else nodes.astype(np.int64)
    costs = 1 + sum(csr.indptr[1:][nodes] - csr.indptr[nodes] for csr in adjacencies)
    chunk_ids = np.cumsum(costs) // max(1, CHUNK_SIZE // max(width, MIN_EDGE_WIDTH))
    return np.split(nodes, np.flatnonzero(np.diff(chunk_ids)) + 1)


def _add_neighbors(sampler: NeighborSampler, nodes: np.ndarray) -> np.ndarray | None:
    """Return `nodes` and their neighbours, sorted, or None if they exceed half the graph."""
    reached, num_nodes = np.empty(0, np.int64), sampler.adjacencies[0].num_nodes
    for chunk in split_nodes_by_degree(sampler.adjacencies, nodes, MIN_EDGE_WIDTH):
        reached = Adjacency.relabel_nodes(reached, sampler(chunk).nodes.numpy(), num_nodes)[0]
        if 2 * len(reached) > num_nodes:
            return None
    return np.sort(reached)
