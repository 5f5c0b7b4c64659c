"""The sampled bipartite subgraph that one layer runs on, like DGL's blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from khop.errors import DataError
from khop.graph.adjacency_cache import AdjacencyCache, Spec, attach_weights
from khop.graph.checks import as_numpy, check_non_negative
from khop.graph.devices import to_device
from khop.graph.graph import Graph
from khop.graph.lazy import cached_property, disable_compile
from khop.graph.matrix import (
    ADJACENCY,
    CSR,
    MatrixSpec,
    MatrixType,
    Normalization,
    WeightedAdjacency,
)


@dataclass(frozen=True)
class SampledSubgraph:
    """The sampled edges of all hops, sorted by target, with node indices local to the batch."""

    csr: CSR
    weight: Tensor | None
    scaled_weight: Tensor | None
    """Each edge's weight divided by its sampling probability, or None if all are 1."""
    relation: Tensor | None
    num_relations: int
    get_edge_ids: Callable[[], Any]  # Returns the edges' ids in the full graph.
    get_degrees: Callable[[int, bool], Any]
    """Maps (count, self_loops) to the degrees of the first `count` nodes in the full graph."""
    uses_triton: bool
    """If True, `get_edge_ids` and `get_degrees` return tensors instead of NumPy arrays."""

    def select_targets(self, count: int) -> Self:
        """Return the subgraph of the edges into the first `count` nodes."""
        indptr = self.csr.indptr[: count + 1]
        if missing := count + 1 - len(indptr):
            indptr = torch.cat([indptr, indptr[-1].expand(missing)])
        edges, changes = slice(int(indptr[-1])), {}
        for name in "weight", "scaled_weight", "relation":
            if (values := getattr(self, name)) is not None:
                changes[name] = values[edges]
        return replace(self, csr=CSR(indptr, self.csr.indices[edges]), **changes)


class Block(Graph):
    """The edges into the first `num_targets` nodes. A layer outputs rows for those nodes only.

    Weights are divided by the sampling probabilities, and degrees are those of the full graph.
    """

    _samples: list[SampledSubgraph]
    _target_rows: WeakIdKeyDictionary  # Maps a `split_target_rows` result to its target rows.

    def __init__(self, samples: list[SampledSubgraph], num_targets: int, num_nodes: int) -> None:
        """`samples` holds the incoming edges and, if `directed=True`, the outgoing edges."""
        edges = samples[0].select_targets(num_targets)
        cache = (_TritonBlockCache if edges.uses_triton else _BlockCache)(edges, num_nodes)
        self._set_adjacency(cache, len(edges.csr.indices), edges.num_relations)
        device = edges.csr.indices.device
        vars(self).update(_samples=samples, _weight=edges.scaled_weight, device=device)
        vars(self).update(_target_rows=WeakIdKeyDictionary())

    @property
    @disable_compile
    def edges(self) -> Tensor:
        """Each edge's id in the full graph."""
        edge_ids = self._samples[0].get_edge_ids()[: self.num_edges]
        return torch.as_tensor(edge_ids).to(self.device, copy=True)

    @cached_property
    @disable_compile
    def reversed(self) -> Graph:
        if len(self._samples) == 1:
            raise DataError("This block has no outgoing edges. Sample it with directed=True.")
        block = Block(self._samples[::-1], *self._adjacency.shape).to(self.device)
        vars(block).update(_target_rows=self._target_rows)
        return block

    def own(self, h: Any) -> Any:
        if h.shape[0] != self.num_nodes or self.num_targets == self.num_nodes:
            return h
        if not isinstance(h, Tensor):
            return h.head(self.num_targets)
        rows = None if torch.compiler.is_compiling() else self._target_rows.get(h)
        return h[: self.num_targets] if rows is None else rows

    def split_target_rows(self, h: Any) -> Any:
        """Return a view of `h` whose gradient accumulates that of `own(view)` in place.

        No other tensor may share the view's gradient, as `other` would in `view + other`.
        """
        if isinstance(h, Tensor) and h.requires_grad and self.num_targets < len(h):
            h, rows = _SplitTargetRows.apply(h, self.num_targets)
            self._target_rows[h] = rows
        return h

    def select_edge_features(self, edge_attr: Tensor) -> Tensor:
        return edge_attr.index_select(0, to_device(self.edges, edge_attr.device))

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A sampled block refers to its full graph, so it cannot be pickled.")

    def __repr__(self) -> str:
        return f"Block(nodes={self.num_nodes}, targets={self.num_targets}, edges={self.num_edges})"


class _SplitTargetRows(torch.autograd.Function):
    """Returns `h` and `h[:count]`, without zero-padding the slice's gradient to the size of `h`."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return h.view_as(h), h[:count]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_targets: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous()
        grad[: len(grad_targets)] += grad_targets
        return grad, None


class _BlockCache(AdjacencyCache):
    """The edges are converted to COO arrays on the host only if an operator needs them."""

    _get_node_order = None

    def __init__(self, edges: SampledSubgraph, num_nodes: int) -> None:
        super().__init__((len(edges.csr.indptr) - 1, num_nodes))
        self._edges, self._csr = edges, edges.csr

    @cached_property
    def _host_csr(self) -> CSR:
        return CSR(self._csr.indptr.cpu(), self._csr.indices.cpu())

    @cached_property
    def target(self) -> np.ndarray:  # type: ignore[override]
        rows, indptr, _ = self._host_csr.arrays
        return rows.repeat(np.diff(indptr))

    source = cached_property(lambda self: self._host_csr.arrays.indices)
    weight = cached_property(lambda self: _to_host(self._edges.scaled_weight))
    relation = cached_property(lambda self: _to_host(self._edges.relation))

    def _build_matrix(self, spec: MatrixSpec) -> WeightedAdjacency:
        weight = self._edges.weight
        if spec.normalization == Normalization.MAX:
            base = self.get_matrix(MatrixSpec(self_loops=spec.self_loops))
            return attach_weights(base.pattern, _to_host(weight))
        if spec == MatrixSpec(MatrixType.ADJACENCY, Normalization.MEAN) and weight is None:
            scale = 1 / np.diff(self._host_csr.arrays.indptr).clip(1)  # 1 / sampled in-degree
            return WeightedAdjacency(self.get_matrix(ADJACENCY).pattern, None, scale)
        matrix = super()._build_matrix(spec)
        if spec == ADJACENCY:
            matrix.pattern.set_csr(self._host_csr)
        return matrix

    def _get_degrees(self, matrix: WeightedAdjacency) -> np.ndarray:
        return as_numpy(self._edges.get_degrees(self.shape[1], matrix.pattern.self_loops))


def _to_host(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else as_numpy(values)


class _TritonBlockCache(_BlockCache):
    """Builds the matrices of a GPU-sampled block on that GPU, without a copy to the host."""

    def check_weights(self) -> None:
        check_non_negative(self._edges.weight)

    def _is_on_device(self, spec: MatrixSpec, device: torch.device) -> bool:
        return spec.type == MatrixType.ADJACENCY and device == self._csr.indices.device

    def _build_weights(self, spec: Spec, transposed: bool, dtype: Any, device: torch.device) -> Any:
        if not self._is_on_device(spec := MatrixSpec._make(spec), device):
            return super()._build_weights(spec, transposed, dtype, device)
        if (weights := self._compute_normalized_weights(spec, dtype)) is None:
            return None
        return weights[None, self.get_device_csr(spec, transposed, device).edge_ids]

    @cached_property
    def _targets(self) -> Tensor:
        degrees = self._csr.indptr.diff().int()
        return torch.repeat_interleave(degrees, output_size=len(self._csr.indices))

    def _get_endpoints(self, self_loops: bool) -> tuple[Tensor, Tensor]:
        """Return (targets, sources). `self_loops` appends one self-loop per target node."""
        if not self_loops:
            return self._targets, self._csr.indices
        nodes = torch.arange(self.shape[0], dtype=torch.int32, device=self._targets.device)
        return torch.cat([self._targets, nodes]), torch.cat([self._csr.indices, nodes])

    def _build_csr(self, spec: Spec, transposed: bool, device: torch.device) -> CSR:
        if not self._is_on_device(spec := MatrixSpec._make(spec), device):
            return super()._build_csr(spec, transposed, device)
        indices, self_loops = self._csr.indices, bool(spec.self_loops)
        if not (self_loops or transposed):
            return self._csr
        edge_ids = torch.arange(len(indices) + self_loops * self.shape[0], device=device)
        endpoints = self._get_endpoints(self_loops)
        if self_loops:
            is_stored = torch.ones_like(edge_ids, dtype=torch.bool)
            is_stored[len(indices) + indices[indices == self._targets].long()] = False
            edge_ids = edge_ids[is_stored]
            endpoints = endpoints[0][edge_ids], endpoints[1][edge_ids]
        row, column = endpoints[transposed], endpoints[not transposed]
        return CSR.from_coo(row, column, edge_ids, self.shape[transposed])

    def _compute_normalized_weights(self, spec: MatrixSpec, dtype: torch.dtype) -> Tensor | None:
        """Return the values of the matrix `spec` in edge id order, or None if all are 1."""
        edges, normalization, self_loops = self._edges, spec.normalization, bool(spec.self_loops)
        if normalization == Normalization.MEAN and not self_loops and edges.weight is None:
            # All edges of a row have the same sampling probability, so the mean omits it.
            return self._csr.indptr.diff().to(dtype).reciprocal()[self._targets]
        weights = edges.weight if normalization == Normalization.MAX else edges.scaled_weight
        if weights is not None:
            weights = torch.cat([weights.to(dtype), weights.new_ones(self_loops * self.shape[0])])
        if normalization in (Normalization.SUM, Normalization.MAX):
            return weights
        self.check_weights()
        targets, sources = self._get_endpoints(self_loops)
        weights = torch.ones_like(targets, dtype=dtype) if weights is None else weights
        if normalization == Normalization.SYMMETRIC:
            scale = _invert_degrees(edges.get_degrees(self.shape[1], self_loops).sqrt()).to(dtype)
            return weights * scale[targets] * scale[sources]
        csr = self.get_device_csr(spec, False, weights.device)
        degrees = torch.segment_reduce(weights[csr.edge_ids], "sum", offsets=csr.indptr)
        return weights * _invert_degrees(degrees)[targets]


def _invert_degrees(degrees: Tensor) -> Tensor:
    return torch.where(degrees > 0, degrees.reciprocal(), 0)
