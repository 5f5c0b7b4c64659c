"""Multi-hop neighbour sampling around seed nodes, as in GraphSAGE."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph import Graph, IndexedRows
from khop.graph.block import Block, SampledSubgraph
from khop.graph.checks import to_non_inference_tensor
from khop.graph.devices import CPU, to_device
from khop.graph.lazy import cached_property
from khop.graph.matrix import CSR
from khop.sampling.adjacency import NO_EXCLUDED_EDGES, Adjacency
from khop.sampling.feature_cache import FeatureCache

Array = Any  # A NumPy array, or a tensor if the sampler runs on a GPU.
Hop = tuple[Array, ...]
"""The result of `Adjacency.sample_edges`, with the sources relabelled for the batch."""


@dataclass(frozen=True)
class SampledBatch:
    """A mini-batch of seeds, and the subgraph sampled around them."""

    seeds: Tensor  # Node ids, or links as [2, count].
    index: Tensor
    """The indices of `seeds` among all the loader's seeds, like PyG's `input_id`."""
    nodes: Tensor
    """Each node's id in the full graph, like PyG's `n_id`. The seed nodes come first."""
    places: Tensor
    """Each seed's row in a network's output, with the shape of `seeds`."""
    blocks: list[Graph]
    """One graph for each layer, whose output has only the rows that the next layer needs."""
    _samples: list[SampledSubgraph]

    @cached_property
    def graph(self) -> Block:
        """All the sampled edges as one graph, on which a layer outputs a row for every node."""
        return Block(self._samples, len(self.nodes), len(self.nodes)).to(self.nodes.device)

    def take(self, x: Tensor | FeatureCache) -> IndexedRows | Tensor:
        """Return `x[nodes]`, lazily if possible so that khop's layers need not copy the rows."""
        if isinstance(x, FeatureCache):
            return x[self.nodes]
        if self.nodes.is_cpu:
            return IndexedRows.from_table(x, self.nodes)
        return to_device(x[self.nodes.to(x.device)], self.nodes.device)


def encode_pairs(pairs: np.ndarray) -> np.ndarray:
    """Return the sorted int64 keys of `pairs`, [2, count], in both directions."""
    pairs = pairs.astype(np.int64)
    return np.sort((pairs << 32 | pairs[::-1]).ravel())


@dataclass(frozen=True)
class NeighborSampler:
    """Each node is expanded once, at the hop that first reaches it. Seeds are not validated."""

    adjacencies: Sequence[Any]
    """An `Adjacency` or `DeviceAdjacency` of incoming edges and, if directed, of outgoing ones."""
    fanout: Sequence[int]  # One entry per hop, from the seeds outward; -1 takes every edge.
    weighted: bool = False
    induced: bool = False
    excluded_edges: np.ndarray = field(default_factory=NO_EXCLUDED_EDGES.copy)
    """A result of `encode_pairs`, used if a call passes no `exclude`."""
    device: torch.device = CPU  # The device of the batches' tensors.

    def __call__(
        self,
        seeds: np.ndarray,
        seed: int = 0,
        times: np.ndarray | None = None,
        exclude: np.ndarray | None = None,
        index: np.ndarray | None = None,
    ) -> SampledBatch:
        """Sample around `seeds`, without edges after `times` or between pairs in `exclude`."""
        frontier = _Frontier(seeds, times, self.adjacencies[0])
        excluded = self.excluded_edges if exclude is None else encode_pairs(exclude)
        sizes = [0]
        hops: list[list[Hop]] = [[] for _ in self.adjacencies]
        for fanout in self.fanout:
            sizes.append(len(frontier.keys))
            for direction, adjacency in enumerate(self.adjacencies):
                options = fanout, seed + direction, self.weighted, excluded
                hops[direction].append(frontier.expand(adjacency, slice(*sizes[-2:]), *options))
        sizes.append(len(frontier.keys))
        if self.induced:
            hops = [[frontier.induce_edges(adjacency, excluded)] for adjacency in self.adjacencies]
            sizes = [sizes[-1]] * len(sizes)
        samples = list(map(frontier.merge_hops, self.adjacencies, hops))
        layers = range(len(self.fanout), 0, -1)
        return SampledBatch(
            to_device(seeds, self.device).long(),
            to_device(np.arange(seeds.shape[-1]) if index is None else index, self.device),
            to_device(frontier.get_nodes(slice(None)), self.device).clone(),
            to_device(frontier.seed_rows, self.device).long().view(seeds.shape),
            [Block(samples, sizes[hop], sizes[hop + 1]).to(self.device) for hop in layers],
            samples,
        )


class _Frontier:
    """The nodes reached so far. With times, each (cutoff, node) pair is a separate batch node.

    Its key is `cutoff index × num_nodes + node`.
    """

    def __init__(self, seeds: np.ndarray, times: np.ndarray | None, adjacency: Adjacency) -> None:
        self.num_nodes = self.key_bound = adjacency.num_nodes
        self.times: Array = None
        keys = seeds.astype(np.int64)
        if times is not None:
            unique_times, time_indices = np.unique(times, return_inverse=True)
            self.times = adjacency.as_array(unique_times)
            keys += time_indices * self.num_nodes
            self.key_bound *= len(unique_times)
        existing_keys = np.empty(0, np.int64)
        keys, self.seed_rows = Adjacency.relabel_nodes(existing_keys, keys.ravel(), self.key_bound)
        self.keys: Array = adjacency.as_array(keys)
        self.xp: Any = torch if isinstance(self.keys, Tensor) else np

    def get_nodes(self, rows: slice) -> Array:
        return self.keys[rows] if self.times is None else self.keys[rows] % self.num_nodes

    def _get_cutoffs(self, rows: slice) -> Array | None:
        return None if self.times is None else self.times[self.keys[rows] // self.num_nodes]

    def expand(self, adjacency: Adjacency, rows: slice, *options: Any) -> Hop:
        """Sample edges into the batch nodes `rows`, and add their sources to the batch."""
        ranges = adjacency.get_edge_ranges(nodes := self.get_nodes(rows), self._get_cutoffs(rows))
        indptr, positions, inverse_probability, keys = adjacency.sample_edges(ranges, *options)
        if self.times is not None:
            repeat: Any = np.repeat if self.xp is np else torch.repeat_interleave
            keys = keys + repeat(self.keys[rows] - nodes, self.xp.diff(indptr))
        self.keys, sources = adjacency.relabel_nodes(self.keys, keys, self.key_bound)
        return indptr, positions, inverse_probability, sources

    def induce_edges(self, adjacency: Adjacency, excluded: np.ndarray) -> Hop:
        """Return every edge between the nodes of the batch."""
        size = len(self.keys)
        indptr, *arrays = self.expand(adjacency, slice(size), -1, 0, False, excluded)
        self.keys, selected = self.keys[:size], self.xp.where(arrays[-1] < size)[0]
        return self.xp.searchsorted(selected, indptr), *(array[selected] for array in arrays)

    def merge_hops(self, adjacency: Adjacency, hops: list[Hop]) -> SampledSubgraph:
        def concat(field_index: int, dtype: type) -> Array:
            if not (arrays := [hop[field_index] for hop in hops]):
                return adjacency.as_array(np.empty(0, dtype))
            return arrays[0] if len(arrays) == 1 else self.xp.concat(arrays)

        def get_degrees(count: int, self_loops: bool) -> Array:
            rows = slice(count)
            return adjacency.get_degrees(self.get_nodes(rows), self._get_cutoffs(rows), self_loops)

        get_positions = cache(lambda: concat(1, np.int64))
        edge_data = adjacency.weight, adjacency.relation
        weight, relation = (None if x is None else x.take(get_positions()) for x in edge_data)
        scaled_weight = weight
        if ((inverse_probability := concat(2, np.float32)) > 1).any():
            scaled_weight = inverse_probability if weight is None else weight * inverse_probability
        degrees = [self.xp.diff(indptr) for indptr, *_ in hops]
        indptr = self.xp.concat([adjacency.as_array(np.zeros(1, np.int64)), *degrees]).cumsum(0)
        return SampledSubgraph(
            CSR(_as_tensor(indptr), _as_tensor(concat(3, np.int32))),
            _as_tensor(weight),
            _as_tensor(scaled_weight),
            _as_tensor(relation),
            adjacency.num_relations,
            lambda: adjacency.get_edge_ids(get_positions()),
            get_degrees,
            self.xp is torch,
        )


def _as_tensor(values: Array | None) -> Any:
    return to_non_inference_tensor(values) if isinstance(values, np.ndarray) else values
