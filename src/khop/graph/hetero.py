"""Bipartite graphs, and `HeteroGraph`, which has one for each edge type."""

from collections.abc import Container, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from khop.errors import DataError
from khop.graph import checks
from khop.graph.adjacency_cache import AdjacencyCache
from khop.graph.checks import ArrayLike, check_indices
from khop.graph.devices import CPU
from khop.graph.graph import Graph
from khop.graph.lazy import cached_property, disable_compile
from khop.graph.matrix import MatrixSpec, Normalization, WeightedAdjacency

EdgeType = tuple[str, str, str]
"""(source type, name, target type)"""
StackLayout = tuple[tuple[str, tuple[EdgeType | None, ...]], ...]
"""Target types, each with its slots: incoming edge types, or None for the node itself."""


class _BipartiteCache(AdjacencyCache):
    def _build_matrix(self, spec: MatrixSpec) -> WeightedAdjacency:
        if spec.self_loops or spec.normalization == Normalization.SYMMETRIC:
            raise ValueError("A bipartite graph has no self-loops or symmetric normalization.")
        return super()._build_matrix(spec)


class BipartiteGraph(Graph):
    """Edges from `num_nodes` source nodes to a separate set of `num_targets` nodes."""

    @disable_compile
    def __init__(
        self,
        source: ArrayLike,
        target: ArrayLike,
        weight: ArrayLike | None,
        num_nodes: int,
        num_targets: int,
    ) -> None:
        source = check_indices("source", source, size=num_nodes)
        target = check_indices("target", target, len(source), size=num_targets)
        values = None if weight is None else checks.check_finite("weight", weight, len(source))
        edges = {"source": source, "target": target, "weight": values}
        self._set_adjacency(_BipartiteCache((num_targets, num_nodes), **edges), len(source))
        if values is not None:
            vars(self).update(_weight=checks.to_non_inference_tensor(values))

    @cached_property
    @disable_compile
    def reversed(self) -> Graph:
        coo = self._adjacency
        return BipartiteGraph(coo.target, coo.source, coo.weight, *coo.shape).to(self.device)

    @property
    def in_degree(self) -> torch.Tensor:
        return self.target.bincount(minlength=self.num_targets)

    def own(self, h: Any) -> Any:
        raise ValueError(
            "A bipartite graph's targets are not among its sources. Pass khop.ops target "
            f"features with {self.num_targets} rows, or use a layer such as nn.HeteroSAGE."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        coo = self._adjacency
        return BipartiteGraph, (coo.source, coo.target, coo.weight, *coo.shape[::-1])

    def __repr__(self) -> str:
        sizes = f"sources={self.num_nodes}, targets={self.num_targets}"
        return f"BipartiteGraph({sizes}, edges={self.num_edges})"


class _EdgeArrays(NamedTuple):
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray | None = None


_NO_EDGES = _EdgeArrays(np.empty(0, np.int32), np.empty(0, np.int32))


class StackedGraph(NamedTuple):
    """Several edge types as one bipartite graph, so that one operator call processes them all.

    Its sources are the nodes of `source_types`, concatenated. A target node has a consecutive row
    for each slot of its type in the `StackLayout`.
    """

    graph: Graph
    source_types: list[str]
    row_counts: dict[str, int]
    """The number of rows of each target type, in row order."""


class HeteroGraph:
    """An immutable graph with node types and edge types. Each node type is numbered from 0.

    Args:
        num_nodes: The number of nodes of each type.
        edges: For each (source type, name, target type), the pair (source, target) of node
            indices, such as PyG's `edge_index`.
        weights: Constant edge weights for any of the edge types; 1 by default.
        num_targets: For a sampled batch: layers output only the types in this mapping, and only
            that many leading rows of each. By default, `num_nodes`.
    """

    num_nodes: Mapping[str, int]
    num_targets: Mapping[str, int]
    device = CPU
    _edges: dict[EdgeType, _EdgeArrays]
    _graphs: dict[EdgeType, Graph]
    _stacked: dict[StackLayout, StackedGraph]

    @disable_compile
    def __init__(
        self,
        num_nodes: Mapping[str, int],
        edges: Mapping[EdgeType, Any],
        weights: Mapping[EdgeType, ArrayLike] | None = None,
        num_targets: Mapping[str, int] | None = None,
    ) -> None:
        self._set_counts(num_nodes, num_targets)
        weights = weights or {}
        if unknown := [edge_type for edge_type in weights if edge_type not in edges]:
            raise DataError(f"weights has the edge type {unknown[0]}, which is not in edges.")
        for edge_type, endpoints in edges.items():
            check_edge_type(edge_type)
            try:
                arrays = self._check_edges(edge_type, endpoints, weights.get(edge_type))
            except DataError as error:
                raise DataError(f"Edge type {edge_type}: {error}") from None
            self._edges[edge_type] = arrays

    @classmethod
    @disable_compile
    def from_csr(
        cls,
        num_nodes: Mapping[str, int],
        csr: Mapping[EdgeType, tuple[np.ndarray, np.ndarray]],
        num_targets: Mapping[str, int] | None = None,
    ) -> Self:
        """Create a graph from a sampler's arrays, without copying or validating them.

        `csr` has (indptr, indices) for each edge type: target v has the sources
        `indices[indptr[v] : indptr[v + 1]]`. Rows from `num_targets` on are ignored and missing
        rows are empty, so all layers of a batch can share the arrays.
        """
        graph = object.__new__(cls)
        graph._set_counts(num_nodes, num_targets)
        for edge_type, (indptr, indices) in csr.items():
            indptr = indptr[: graph.num_targets.get(edge_type[2], 0) + 1]
            target = np.arange(len(indptr) - 1, dtype=np.int32).repeat(indptr[1:] - indptr[:-1])
            graph._edges[edge_type] = _EdgeArrays(indices[: len(target)], target)
        return graph

    def _set_counts(self, num_nodes: Mapping[str, int], num_targets: Any) -> None:
        nodes, targets = (
            {key: checks.check_integer(f"{name}[{key!r}]", count) for key, count in counts.items()}
            for name, counts in [
                ("num_nodes", num_nodes),
                ("num_targets", num_nodes if num_targets is None else num_targets),
            ]
        )
        for node_type, count in targets.items():
            if count > nodes.setdefault(node_type, 0):
                raise DataError(f"num_targets[{node_type!r}] exceeds num_nodes[{node_type!r}].")
        vars(self).update(num_nodes=MappingProxyType(nodes), num_targets=MappingProxyType(targets))
        vars(self).update(_edges={}, _graphs={}, _stacked={})

    def _check_edges(self, edge_type: EdgeType, endpoints: Any, weight: Any) -> _EdgeArrays:
        if unknown := [name for name in edge_type[::2] if name not in self.num_nodes]:
            raise DataError(f"{unknown[0]!r} is not one of the node types {self.node_types}.")
        if len(endpoints) != 2:
            raise DataError(f"expected (source, target), but got {len(endpoints)} sequences.")
        num_sources, num_targets = self._get_shape(edge_type)
        source = check_indices("source", endpoints[0], size=num_sources)
        target = check_indices("target", endpoints[1], len(source), size=num_targets)
        if getattr(weight, "requires_grad", False):
            raise DataError("weight requires a gradient. Pass it to ops.aggregate instead.")
        values = None if weight is None else checks.check_finite("weight", weight, len(source))
        return _EdgeArrays(source, target, values)

    def _get_shape(self, edge_type: EdgeType) -> tuple[int, int]:
        return self.num_nodes.get(edge_type[0], 0), self.num_targets.get(edge_type[2], 0)

    @property
    def node_types(self) -> list[str]:
        return list(self.num_nodes)

    @property
    def edge_types(self) -> list[EdgeType]:
        return list(self._edges)

    @property
    def num_edges(self) -> dict[EdgeType, int]:
        return {edge_type: len(edges.source) for edge_type, edges in self._edges.items()}

    @disable_compile
    def __getitem__(self, edge_type: EdgeType) -> Graph:
        """Return the graph of one edge type, which `khop.ops` accept."""
        if edge_type not in self._graphs:
            edges, (num_sources, num_targets) = self._edges[edge_type], self._get_shape(edge_type)
            if edge_type[0] == edge_type[2] and num_sources == num_targets:
                self._graphs[edge_type] = Graph(*edges, num_sources)
            else:
                self._graphs[edge_type] = BipartiteGraph(*edges, num_sources, num_targets)
        return self._graphs[edge_type].to(self.device)

    def __iter__(self) -> Iterator[EdgeType]:
        return iter(self._edges)

    def check_incoming_types(self, incoming: Mapping[str, Container[EdgeType]]) -> None:
        """Raise if a node type in `incoming` has edges of a type that is not listed for it."""
        for key, edges in self._edges.items():
            if key[2] in incoming and key not in incoming[key[2]] and len(edges.source):
                raise DataError(f"The graph's edge type {key} is not in the layer's edge_types.")

    @disable_compile
    def stack_edge_types(self, layout: StackLayout) -> StackedGraph:
        """Return the cached `StackedGraph` of the types in both `layout` and `num_targets`."""
        if layout not in self._stacked:
            self._stacked[layout] = self._build_stacked_graph(layout)
        return self._stacked[layout]

    def _build_stacked_graph(self, layout: StackLayout) -> StackedGraph:
        blocks, num_sources, num_rows = [_NO_EDGES], 0, 0
        source_offsets: dict[str, int] = {}
        row_counts: dict[str, int] = {}
        for target_type, slots in layout:
            if (count := self.num_targets.get(target_type)) is None:
                continue
            nodes = np.arange(count, dtype=np.int32)
            for slot, key in enumerate(slots):
                edges = (
                    _EdgeArrays(nodes, nodes) if key is None else self._edges.get(key, _NO_EDGES)
                )
                source_type = target_type if key is None else key[0]
                if source_type not in source_offsets:
                    source_offsets[source_type] = num_sources
                    num_sources += self.num_nodes.get(source_type, 0)
                if len(edges.source):
                    source = np.add(edges.source, source_offsets[source_type], dtype=np.int64)
                    target = edges.target * len(slots) + (num_rows + slot)
                    blocks.append(_EdgeArrays(source, target, edges.weight))
            row_counts[target_type] = count * len(slots)
            num_rows += count * len(slots)
        sources, targets, weights = zip(*blocks, strict=True)
        weight = None
        if any(values is not None for values in weights):
            ones = [np.ones(len(source), np.float32) for source in sources]
            weight = np.concatenate(
                [x if w is None else w for x, w in zip(ones, weights, strict=True)]
            )
        endpoints = np.concatenate(sources), np.concatenate(targets)
        graph = BipartiteGraph(*endpoints, weight, num_sources, num_rows)
        return StackedGraph(graph, list(source_offsets), row_counts)

    def to(self, device: torch.device | str) -> Self:
        """Return the same graph on `device`, sharing its caches."""
        graph = object.__new__(type(self))
        vars(graph).update(vars(self), device=torch.device(device))
        return graph

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A HeteroGraph is immutable, so {name!r} cannot be set.")

    def __reduce__(self) -> tuple[Any, ...]:
        edges = {key: arrays[:2] for key, arrays in self._edges.items()}
        weights = {key: arrays.weight for key, arrays in self._edges.items()}
        return HeteroGraph, (dict(self.num_nodes), edges, weights, dict(self.num_targets))

    def __repr__(self) -> str:
        return f"HeteroGraph(nodes={dict(self.num_nodes)}, edges={self.num_edges})"


def check_edge_type(edge_type: Any) -> EdgeType:
    if not isinstance(edge_type, tuple) or len(edge_type) != 3:
        raise DataError(f"An edge type is (source type, name, target type), not {edge_type!r}.")
    return edge_type
