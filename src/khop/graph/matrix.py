"""The CSR type, and the sparse matrices of a graph, each converted to CSR on first use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self
from weakref import proxy

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from khop.graph.devices import to_device
from khop.graph.lazy import cached_property
from khop.kernels.cpu import csr as kernels

_MAX_EDGES_FOR_STORED_IDS = 1 << 14  # Storing this few edge ids is cheaper than re-sorting.


class Normalization(IntEnum):
    """The normalisation of the adjacency matrix A[target, source], whose row sums are D."""

    SUM = 0  # A
    MEAN = 1  # D⁻¹ A
    SYMMETRIC = 2  # D^-½ A D^-½
    MAX = 3  # A, but in a sampled block without the inverse sampling probabilities.


class MatrixType(IntEnum):
    ADJACENCY = 0  # [targets, sources]
    RELATION = 1  # One of the matrices of `AdjacencyCache.get_relations`.
    SOURCE_INCIDENCE = 2  # [edges, nodes], with a 1 at each edge's source.
    TARGET_INCIDENCE = 3
    GRAPH_MEMBERSHIP = 4  # [nodes, graphs], with a 1 at each node's graph.


class MatrixSpec(NamedTuple):
    """Identifies one of a graph's matrices. Operators receive it as a sequence of integers."""

    type: MatrixType = MatrixType.ADJACENCY
    normalization: Normalization = Normalization.SUM
    self_loops: bool = False
    """Use A + I. An incidence matrix gains a row per node, empty if that node has a self-loop."""
    relation_index: int = 0


ADJACENCY = MatrixSpec()


@dataclass(eq=False)
class CSR:
    """Row `node_order[i]` has the columns `indices[indptr[i] : indptr[i + 1]]`.

    The tensors may be on any device, or memory-mapped. `indices` determines the device. `indptr`
    and `node_order` stay where they were computed, so reading them forces no synchronization.
    """

    indptr: Tensor  # int64
    indices: Tensor  # int32
    node_order: Tensor | None = None  # int32. None means 0, 1, 2, ...
    compute_edge_ids: Callable[[], Tensor | np.ndarray] | None = None
    """Called lazily, since edge ids take twice the memory of `indices`. None means 0, 1, 2, ..."""
    partition: Any = field(default=None, init=False)  # Set by the Triton backend on first use.

    @classmethod
    def from_arrays(
        cls, arrays: kernels.CSRArrays, compute_edge_ids: Callable[[], np.ndarray] | None = None
    ) -> Self:
        """Create a CSR whose tensors share memory with `arrays`."""
        node_order, indptr, indices = map(torch.from_numpy, arrays)
        csr = cls(indptr, indices, node_order, compute_edge_ids)
        vars(csr).update(arrays=arrays)
        return csr

    @classmethod
    def from_coo(cls, row: Tensor, column: Tensor, edge_ids: Tensor, num_rows: int) -> Self:
        """Create a CSR by a stable sort of `row`, on the device of `row`."""
        row, order = row.sort(stable=True)
        boundaries = torch.arange(num_rows + 1, dtype=row.dtype, device=row.device)
        indptr = torch.searchsorted(row, boundaries)
        return cls(indptr, column[order], boundaries[:-1], lambda: edge_ids[order])

    def to(self, device: torch.device) -> Self:
        return replace(self, indices=to_device(self.indices, device))

    def to_device(self, values: Tensor | np.ndarray) -> Tensor:
        """Copy `values` to the device of `indices`."""
        return to_device(values, self.indices.device)

    @cached_property
    def arrays(self) -> kernels.CSRArrays:
        """NumPy views of the tensors, for the Numba kernels."""
        return kernels.CSRArrays(self.row_ids.numpy(), self.indptr.numpy(), self.indices.numpy())

    @cached_property
    def row_ids(self) -> Tensor:
        if self.node_order is not None:
            return self.node_order
        return torch.arange(len(self.indptr) - 1, dtype=torch.int32, device=self.indptr.device)

    @cached_property
    def edge_ids(self) -> Tensor:
        """Each stored edge's index in the input order."""
        if self.compute_edge_ids is None:
            return torch.arange(len(self.indices), device=self.indices.device)
        return self.to_device(self.compute_edge_ids())

    @cached_property
    def row_indices(self) -> Tensor:
        """Each stored edge's row, as in COO format."""
        degrees, size = self.indptr.diff(), len(self.indices)
        return self.to_device(self.row_ids.long().repeat_interleave(degrees, output_size=size))

    @cached_property
    def bag_layout(self) -> tuple[Tensor, Tensor]:
        """The `offsets` for `embedding_bag`, and the index of each row's bag."""
        return self.to_device(self.indptr[:-1]), self.to_device(self.row_ids.argsort())


@dataclass(eq=False)
class SparsityPattern:
    """The nonzero positions of a matrix. Matrices that differ only in values share one."""

    row: np.ndarray
    column: np.ndarray
    shape: tuple[int, int]
    get_node_order: Callable[[], np.ndarray] | None = None
    """The order in which to store the rows, and the columns, of a square matrix."""
    self_loops: bool = False
    """Add the edge (r, r), with the id `len(row) + r`, to each row r that lacks it."""

    def __post_init__(self) -> None:
        self.num_edge_ids = len(self.row) + self.self_loops * self.shape[0]
        self._csrs: dict[bool, CSR] = {}
        self._edge_ids: dict[bool, np.ndarray] = {}

    def set_csr(self, csr: CSR) -> None:
        """Use `csr` without sorting. The edges must already be in its order."""
        self._csrs[False] = csr

    def get_csr(self, transposed: bool) -> CSR:
        if transposed not in self._csrs:
            self._build_csr(transposed, with_edge_ids=False)
        return self._csrs[transposed]

    def get_edge_ids(self, transposed: bool, *, cache: bool = True) -> np.ndarray:
        """Return `get_csr(transposed).edge_ids` as an array, building the CSR in the same sort."""
        if transposed in self._edge_ids:
            return self._edge_ids[transposed]
        if transposed in self._csrs and self._csrs[transposed].compute_edge_ids is None:
            return np.arange(self.num_edge_ids)
        return self._build_csr(transposed, with_edge_ids=True, cache=cache)

    def _build_csr(self, transposed: bool, with_edge_ids: bool, cache: bool = False) -> np.ndarray:
        cache |= self.num_edge_ids <= _MAX_EDGES_FOR_STORED_IDS
        get_order = self.get_node_order
        order = get_order() if get_order else np.arange(self.shape[transposed], dtype=np.int32)
        row, column = (self.column, self.row) if transposed else (self.row, self.column)
        pattern, num_loops = proxy(self), self.self_loops * self.shape[0]  # Avoids a cycle.
        arrays, edge_ids = kernels.coo_to_csr(
            row, column, order, num_self_loops=num_loops, return_edge_ids=with_edge_ids or cache
        )
        if cache:
            self._edge_ids[transposed] = edge_ids
        csr = CSR.from_arrays(arrays, lambda: pattern.get_edge_ids(transposed, cache=False))
        self._csrs.setdefault(transposed, csr)
        return edge_ids


@dataclass(eq=False)
class WeightedAdjacency:
    """The matrix diag(row_scale) · A · diag(column_scale). A has `values`, or 1, at `pattern`."""

    pattern: SparsityPattern
    values: np.ndarray | None = None
    row_scale: np.ndarray | None = None
    column_scale: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._weights: dict[tuple[bool, np.dtype], np.ndarray | None] = {}
        self._device_copies: dict[torch.device, Tensor] = {}

    @property
    def csr_arrays(self) -> kernels.CSRArrays:
        return self.pattern.get_csr(False).arrays

    def get_weights(self, transposed: bool, dtype: DTypeLike) -> np.ndarray | None:
        """Return the scaled values as [1, edges] in CSR order, or None if all are 1."""
        key = transposed, np.dtype(dtype)
        if key not in self._weights:
            self._weights[key] = self._compute_weights(*key)
        return self._weights[key]

    def cache_on_device(self, values: Tensor | np.ndarray, device: torch.device) -> Tensor:
        """Copy `values` to `device` once. For each matrix, always pass the same `values`."""
        if device not in self._device_copies:
            with torch.inference_mode(False):  # The copy may be used in training later.
                self._device_copies[device] = to_device(values, device)
        return self._device_copies[device]

    def _compute_weights(self, transposed: bool, dtype: np.dtype) -> np.ndarray | None:
        factors, scales = [], (self.row_scale, self.column_scale)
        if self.values is not None:
            edge_ids = self.pattern.get_edge_ids(transposed, cache=False)
            factors.append(self.values.astype(dtype)[edge_ids])
        node_order, indptr, indices = self.pattern.get_csr(transposed).arrays
        if (scale := scales[transposed]) is not None:
            factors.append(np.repeat(scale.astype(dtype)[node_order], np.diff(indptr)))
        if (scale := scales[not transposed]) is not None:
            factors.append(scale.astype(dtype)[indices])
        for factor in factors[1:]:
            factors[0] *= factor
        return factors[0][None] if factors else None

    @cached_property
    def row_sums(self) -> np.ndarray:
        """The float64 row sums of `values`, before `row_scale` and `column_scale` apply."""
        if self.values is None:
            node_order, indptr, _ = self.csr_arrays
            sums = np.empty(len(node_order))
            sums[node_order] = np.diff(indptr)
            return sums
        row, column = self.pattern.row, self.pattern.column
        sums = np.bincount(row, self.values[: len(row)], self.pattern.shape[0]).astype(np.float64)
        if self.pattern.self_loops:
            loop_weights = self.values[len(row) :].copy()
            loop_weights[row[row == column]] = 0
            sums += loop_weights
        return sums
