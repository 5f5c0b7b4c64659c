"""The graph type that layers and operators take."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from khop.errors import DataError
from khop.graph import checks
from khop.graph.adjacency_cache import AdjacencyCache, create_handle
from khop.graph.checks import ArrayLike, check_indices
from khop.graph.devices import CPU, to_device
from khop.graph.lazy import cached_property, disable_compile
from khop.graph.matrix import ADJACENCY, MatrixSpec, WeightedAdjacency


class Graph:
    """Directed edges in their input order. Messages flow from `source` to `target`.

    A graph is immutable. It copies its inputs, and builds its CSR, the transpose and each
    normalisation once, on first use. The exception is a `weight` that requires a gradient when the
    graph is built: every operator reads its current values.

    Args:
        source, target: Node indices, from 0. Duplicate edges and self-loops are kept.
        weight: One number per edge; 1 by default.
        num_nodes: By default, the largest index plus 1.
        relation: One edge type per edge, from 0, for `nn.Relational`.
        sizes: For a batch, the number of nodes in each graph.
    """

    num_nodes: int
    num_targets: int
    """The number of rows in a layer's output: `num_nodes`, except in a sampled block."""
    num_edges: int
    num_relations: int
    num_graphs: int
    is_complete = False
    device = CPU
    """The device of the tensors that its properties return. Operators use their inputs' device."""
    _weight: Tensor | None = None
    _has_learned_weight = False
    _sizes: Tensor
    _handle: Tensor
    _adjacency: AdjacencyCache

    @disable_compile
    def __init__(
        self,
        source: ArrayLike,
        target: ArrayLike,
        weight: ArrayLike | None = None,
        num_nodes: int | None = None,
        *,
        relation: ArrayLike | None = None,
        sizes: ArrayLike | None = None,
    ) -> None:
        counts = None if sizes is None else check_indices("sizes", sizes).astype(np.int64)
        if num_nodes is not None:
            num_nodes = checks.check_integer("num_nodes", num_nodes)
        elif counts is not None:
            num_nodes = int(counts.sum())
        source = check_indices("source", source, size=num_nodes)
        target = check_indices("target", target, num_edges := len(source), size=num_nodes)
        if num_nodes is None:
            num_nodes = int(max(source.max(initial=-1), target.max(initial=-1))) + 1
        if counts is not None and counts.sum() != num_nodes:
            raise DataError(f"sizes sum to {counts.sum():,}, but num_nodes is {num_nodes:,}.")
        values = None if weight is None else checks.check_finite("weight", weight, num_edges)
        relation = None if relation is None else check_indices("relation", relation, num_edges)
        num_relations = 1 if relation is None else int(relation.max(initial=0)) + 1
        edges = {"source": source, "target": target, "weight": values, "relation": relation}
        cache = AdjacencyCache((num_nodes, num_nodes), counts, **edges)
        self._set_adjacency(cache, num_edges, num_relations)
        if isinstance(weight, Tensor) and weight.requires_grad:
            vars(self).update(_weight=weight, _has_learned_weight=True)
        elif values is not None:
            vars(self).update(_weight=checks.to_non_inference_tensor(values))

    def _set_adjacency(self, cache: AdjacencyCache, num_edges: int, num_relations: int = 1) -> None:
        vars(self).update(
            num_targets=cache.shape[0],
            num_nodes=cache.shape[1],
            num_edges=num_edges,
            num_relations=num_relations,
            num_graphs=len(cache.sizes),
            _sizes=checks.to_non_inference_tensor(cache.sizes),
            _adjacency=cache,
            _handle=create_handle(cache),
        )

    @staticmethod
    @disable_compile
    def batch(graphs: Sequence["Graph"]) -> "Graph":
        """Return the disjoint union of `graphs`. Concatenate their features in the same order."""
        if not graphs:
            return Graph([], [], sizes=[])
        if any(graph.num_targets != graph.num_nodes for graph in graphs):
            raise DataError("Sampled blocks cannot be batched. Sample their seeds in one batch.")
        if any(graph.device != CPU for graph in graphs):
            return Graph.batch([graph.to(CPU) for graph in graphs]).to(graphs[0].device)
        sizes = torch.cat([graph._sizes for graph in graphs])
        if all(graph.is_complete for graph in graphs):
            return type(graphs[0])(sizes)  # type: ignore[call-arg]
        starts = torch.tensor([0] + [graph.num_nodes for graph in graphs[:-1]]).cumsum(0)
        shift = starts.repeat_interleave(torch.tensor([graph.num_edges for graph in graphs]))

        def concat_attribute(name: str, default: int = 0) -> Any:
            pairs = [(getattr(graph, name), graph.num_edges) for graph in graphs]
            if all(values is None for values, _ in pairs):
                return None
            return torch.cat([torch.full([n], default) if x is None else x for x, n in pairs])

        source, target = concat_attribute("source") + shift, concat_attribute("target") + shift
        return Graph(
            source,
            target,
            concat_attribute("weight", 1),
            relation=concat_attribute("relation"),
            sizes=sizes,
        )

    # These properties return copies, so that writing to them cannot corrupt a kernel's indices.

    @property
    def source(self) -> Tensor:
        return to_device(self._adjacency.source, self.device).long()

    @property
    def target(self) -> Tensor:
        return to_device(self._adjacency.target, self.device).long()

    @property
    def weight(self) -> Tensor | None:
        return None if self._weight is None else self._weight.to(self.device, copy=True)

    @property
    def relation(self) -> Tensor | None:
        relation = self._adjacency.relation
        return None if relation is None else to_device(relation, self.device).long()

    @property
    def sizes(self) -> Tensor:
        """The number of nodes in each graph of a batch."""
        return self._sizes.to(self.device, copy=True)

    @property
    def in_degree(self) -> Tensor:
        """The number of edges into each node, regardless of their weights."""
        return self._count_edges(self._adjacency.target)

    @property
    def out_degree(self) -> Tensor:
        return self._count_edges(self._adjacency.source)

    def _count_edges(self, nodes: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(nodes).bincount(minlength=self.num_nodes), self.device)

    def get_edge_weight(self, like: Tensor) -> Tensor | None:
        """Return the edge weights on the device of `like`. The caller must not modify them."""
        weight, device = self._weight, like.device
        if weight is None or (not self._has_learned_weight and weight.device == device):
            return weight
        if not self._has_learned_weight:
            return self.get_matrix().cache_on_device(weight, device)
        if weight.shape != (self.num_edges,):
            shapes = f"from [{self.num_edges}] to {list(weight.shape)}"
            raise DataError(f"The shape of weight has changed {shapes}. Build a new Graph.")
        return weight.to(device)

    def _get_weight_array(self) -> np.ndarray | None:
        """Return the current edge weights on the host. The caller must not modify them."""
        if self._has_learned_weight and self._weight is not None:
            return checks.check_finite("weight", self._weight, self.num_edges)
        return self._adjacency.weight

    @cached_property
    @disable_compile
    def reversed(self) -> "Graph":
        """The graph with every edge reversed, in the same order."""
        coo = self._adjacency
        graph = Graph(coo.target, coo.source, coo.weight, relation=coo.relation, sizes=self._sizes)
        vars(graph).update(_weight=self._weight, _has_learned_weight=self._has_learned_weight)
        return graph.to(self.device)

    def own(self, h: Any) -> Any:
        """Return the target nodes' rows of the node features `h`, like PyG's `x[:size[1]]`."""
        return h

    def select_edge_features(self, edge_attr: Tensor) -> Tensor:
        """Return the rows of the full graph's `edge_attr` that belong to this graph's edges."""
        return edge_attr

    def get_matrix(self, spec: MatrixSpec = ADJACENCY) -> WeightedAdjacency:
        return self._adjacency.get_matrix(spec)

    def to(self, device: torch.device | str) -> Self:
        """Return the same graph on `device`, sharing its caches."""
        if torch.device(device) == self.device:
            return self
        graph = object.__new__(type(self))
        vars(graph).update(vars(self), device=torch.device(device))
        vars(graph).pop("reversed", None)
        return graph

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Graph is immutable: build a new one instead of setting {name!r}.")

    def __reduce__(self) -> tuple[Any, ...]:
        coo = self._adjacency
        return _rebuild, (coo.source, coo.target, self._weight, coo.relation, coo.sizes)

    def __repr__(self) -> str:
        batch = f", graphs={self.num_graphs}" if self.num_graphs != 1 else ""
        return f"Graph(nodes={self.num_nodes}, edges={self.num_edges}{batch})"


def _rebuild(source: Any, target: Any, weight: Any, relation: Any, sizes: Any) -> Graph:
    return Graph(source, target, weight, relation=relation, sizes=sizes)
