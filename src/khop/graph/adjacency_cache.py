"""The cache of a graph's derived matrices, and the handle through which operators access it.

PyTorch operators take only tensors and scalars. A handle is a tensor that identifies an
`AdjacencyCache` and keeps it alive, so `torch.compile` never traces the cache.
"""

import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.errors import DataError
from khop.graph.checks import check_non_negative, to_non_inference_tensor
from khop.graph.devices import to_device
from khop.graph.lazy import cached_property
from khop.graph.matrix import (
    CSR,
    MatrixSpec,
    MatrixType,
    Normalization,
    SparsityPattern,
    WeightedAdjacency,
)
from khop.kernels.cpu import csr as kernels
from khop.kernels.cpu.locality import compute_cluster_order

_MIN_NODES_FOR_REORDERING = 4096  # Fewer nodes fit in the CPU cache in any order.
Spec = Sequence[int]
"""A `MatrixSpec`, which PyTorch's dispatcher converts to a list of integers."""
Relations = list[tuple[int, np.ndarray, WeightedAdjacency]]


class AdjacencyCache:
    """Validated edges in COO format, and the matrices derived from them.

    A subclass may compute the edges' arrays on first use.
    """

    target: np.ndarray
    source: np.ndarray
    weight: np.ndarray | None = None
    relation: np.ndarray | None = None
    _are_weights_checked = False

    def __init__(self, shape: tuple[int, int], sizes: Any = None, **edges: Any) -> None:
        """`sizes` has each graph's node count. `edges` sets `target`, `source` and so on."""
        self.shape, self.sizes = shape, np.array(shape[1:]) if sizes is None else sizes
        self._matrices: dict[tuple[Any, ...], WeightedAdjacency] = {}
        self._relations: dict[tuple[bool, bool], Relations] = {}
        self._on_device: dict[tuple[Any, ...], Any] = {}
        vars(self).update(edges)

    def get_matrix(self, spec: Spec) -> WeightedAdjacency:
        key: tuple[Any, ...] = tuple(spec)
        if key not in self._matrices:  # If threads race, `setdefault` keeps the first result.
            self._matrices.setdefault(key, self._build_matrix(MatrixSpec(*key)))
        return self._matrices[key]

    def get_device_csr(self, spec: Spec, transposed: bool, device: torch.device) -> CSR:
        matrix_type, _, self_loops, _ = spec
        if matrix_type == MatrixType.ADJACENCY:  # All normalisations share one sparsity pattern.
            spec = MatrixSpec(self_loops=bool(self_loops))
        if (key := (*spec, transposed, device)) not in self._on_device:
            self._on_device[key] = self._build_csr(spec, transposed, device)
        return self._on_device[key]

    def get_device_weights(self, spec: Spec, transposed: bool, like: Tensor) -> Tensor | None:
        """Return [1, edges] values in CSR order on the device of `like`, or None if all are 1."""
        dtype, device = torch.promote_types(like.dtype, torch.float32), like.device
        if (key := (*spec, transposed, dtype, device)) not in self._on_device:
            self._on_device[key] = self._build_weights(spec, transposed, dtype, device)
        return self._on_device[key]

    def _build_csr(self, spec: Spec, transposed: bool, device: torch.device) -> CSR:
        return self.get_matrix(spec).pattern.get_csr(transposed).to(device)

    def _build_weights(self, spec: Spec, transposed: bool, dtype: Any, device: torch.device) -> Any:
        numpy_dtype = np.float64 if dtype == torch.float64 else np.float32
        return to_device(self.get_matrix(spec).get_weights(transposed, numpy_dtype), device)

    def check_weights(self) -> None:
        if not self._are_weights_checked:
            check_non_negative(self.weight)
            self._are_weights_checked = True

    def _build_matrix(self, spec: MatrixSpec) -> WeightedAdjacency:
        is_mean, self_loops = spec.normalization == Normalization.MEAN, bool(spec.self_loops)
        if spec.type == MatrixType.GRAPH_MEMBERSHIP:
            graph_ids = np.arange(len(self.sizes), dtype=np.int32)
            return _build_one_hot(graph_ids.repeat(self.sizes), len(graph_ids))
        if spec.type == MatrixType.RELATION:
            return self.get_relations(is_mean, False)[spec.relation_index][2]
        if spec.type != MatrixType.ADJACENCY:
            return self._build_incidence(spec.type == MatrixType.SOURCE_INCIDENCE, self_loops)
        if spec.normalization == Normalization.SUM:
            get_order = self._get_node_order
            pattern = SparsityPattern(self.target, self.source, self.shape, get_order, self_loops)
            return attach_weights(pattern, self.weight)
        base = self.get_matrix(MatrixSpec(self_loops=self_loops))
        if spec.normalization == Normalization.MAX:
            return base
        self.check_weights()
        if is_mean:
            return WeightedAdjacency(base.pattern, base.values, _invert_degrees(base.row_sums))
        scale = _invert_degrees(self._get_degrees(base) ** 0.5)
        return WeightedAdjacency(base.pattern, base.values, scale[: self.shape[0]], scale)

    def _build_incidence(self, is_source: bool, self_loops: bool) -> WeightedAdjacency:
        endpoints, width = (self.target, self.source)[is_source], self.shape[is_source]
        if not self_loops:
            return _build_one_hot(endpoints, width)
        num_edges, nodes = len(endpoints), np.arange(self.shape[0], dtype=np.int32)
        added = np.setdiff1d(nodes, self.target[self.target == self.source])
        row = np.append(np.arange(num_edges, dtype=np.int32), num_edges + added)
        shape = num_edges + len(nodes), width
        return WeightedAdjacency(SparsityPattern(row, np.append(endpoints, added), shape))

    def _get_degrees(self, matrix: WeightedAdjacency) -> np.ndarray:
        return matrix.row_sums

    @cached_property
    def _get_node_order(self) -> Callable[[], np.ndarray] | None:
        """A function that returns a cache-friendly node order, or None if none is needed."""
        num_nodes, num_edges = self.shape[0], self.source.size
        _compile_clustering()
        if self.shape[1] != num_nodes or num_nodes <= _MIN_NODES_FOR_REORDERING or not num_edges:
            return None
        step = 1 + num_edges // 1000
        distances = abs(self.source[::step] - self.target[::step])
        if np.quantile(distances, 0.75) < _MIN_NODES_FOR_REORDERING / 16:
            return None  # Neighbours already have close indices, as in a batch of small graphs.
        return cache(partial(_cluster_nodes, self.target, self.source, num_nodes))

    def get_implicit_csr(self) -> tuple[kernels.CSRArrays, np.ndarray] | None:
        """Return a CSR whose rows share column indices, and each row's offset, if there is one."""
        return None

    def get_relations(self, mean: bool, transposed: bool) -> Relations:
        """Return (relation id, non-empty rows, matrix of those rows) for each relation."""
        if (mean, transposed) not in self._relations:
            self._relations[mean, transposed] = self._split_by_relation(mean, transposed)
        return self._relations[mean, transposed]

    def _split_by_relation(self, mean: bool, transposed: bool) -> Relations:
        if mean:
            self.check_weights()
        relation = np.zeros_like(self.source) if self.relation is None else self.relation
        relation_ids, counts = np.unique(relation, return_counts=True)
        groups = np.split(np.argsort(relation, kind="stable"), np.cumsum(counts))
        get_order, num_columns = self._get_node_order, self.shape[not transposed]
        order = get_order() if get_order else np.arange(self.shape[transposed], dtype=np.int32)
        node_rank, relations = np.argsort(order), []
        for relation_id, edge_ids in zip(relation_ids, groups, strict=False):
            target, source = self.target[edge_ids], self.source[edge_ids]
            weight = np.ones(len(edge_ids)) if self.weight is None else self.weight[edge_ids]
            if mean:
                weight = weight * _invert_degrees(np.bincount(target, weight)[target])
            row, column = (source, target) if transposed else (target, source)
            ranks, row = np.unique(node_rank[row], return_inverse=True)
            pattern = SparsityPattern(row.astype(np.int32), column, (len(ranks), num_columns))
            relations.append((int(relation_id), order[ranks], WeightedAdjacency(pattern, weight)))
        return relations


def attach_weights(pattern: SparsityPattern, weight: np.ndarray | None) -> WeightedAdjacency:
    """Return `pattern` with the values `weight`, and 1 for each added self-loop."""
    if weight is not None and pattern.self_loops:
        weight = np.concatenate([weight, np.ones(pattern.shape[0], weight.dtype)])
    return WeightedAdjacency(pattern, weight)


def _build_one_hot(column: np.ndarray, width: int) -> WeightedAdjacency:
    row = np.arange(len(column), dtype=np.int32)
    return WeightedAdjacency(SparsityPattern(row, column, (len(column), width)))


def _invert_degrees(degree: np.ndarray) -> np.ndarray:
    return np.divide(1, degree, out=np.zeros(len(degree)), where=degree > 0)


def _cluster_nodes(target: np.ndarray, source: np.ndarray, size: int) -> np.ndarray:
    pattern = SparsityPattern(target, source, (size, size))
    return compute_cluster_order(pattern.get_csr(False).arrays)


@cache
def _compile_clustering() -> None:
    """Compile the clustering kernel now, so that a later, large graph has no JIT latency."""
    _cluster_nodes(np.empty(0, np.int32), np.empty(0, np.int32), 0)


class _HandleStorage(np.ndarray):
    adjacency: AdjacencyCache  # The strong reference that keeps the cache alive.


_handle_ids = itertools.count(secrets.randbits(62))  # No handle from another process may match.
_caches: weakref.WeakValueDictionary[int, AdjacencyCache] = weakref.WeakValueDictionary()


def create_handle(adjacency: AdjacencyCache) -> Tensor:
    storage = np.array(next(_handle_ids), np.int64).view(_HandleStorage)
    _caches[int(storage)] = storage.adjacency = adjacency
    return to_non_inference_tensor(storage)


def resolve_handle(handle: Tensor) -> AdjacencyCache:
    try:
        return _caches[int(handle)]
    except KeyError:
        raise DataError(
            "This graph was deleted, or belongs to another process. An exported program cannot "
            "contain a graph: save the weights, and build the Graph again."
        ) from None
