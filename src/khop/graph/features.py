"""Node features that are not a dense tensor: sparse, or gathered lazily from a larger matrix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph import checks
from khop.graph.adjacency_cache import AdjacencyCache, create_handle
from khop.graph.checks import ArrayLike
from khop.graph.devices import to_device
from khop.graph.lazy import cached_property, disable_compile
from khop.graph.matrix import WeightedAdjacency
from khop.kernels.cpu import csr, spmm


class SparseMatrix:
    """Constant [nodes, features] input, accepted like a tensor by `ops.linear` and most layers."""

    @disable_compile
    def __init__(
        self, row: ArrayLike, column: ArrayLike, values: ArrayLike, shape: tuple[int, int]
    ) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        row = checks.check_indices("row", row, size=self.shape[0])
        column = checks.check_indices("column", column, len(row), size=self.shape[1])
        values = checks.check_floats("values", values, len(row))
        self._adjacency = AdjacencyCache(self.shape, target=row, source=column, weight=values)
        self._handle = create_handle(self._adjacency)
        self._values, self._has_new_values = checks.to_non_inference_tensor(values), False

    @staticmethod
    def from_scipy(matrix: Any) -> "SparseMatrix":
        coo = matrix.tocoo()
        return SparseMatrix(coo.row, coo.col, coo.data, coo.shape)

    @staticmethod
    def from_dense(matrix: Tensor) -> "SparseMatrix":
        row, column = matrix.nonzero().unbind(1)
        return SparseMatrix(row, column, matrix[row, column], (len(matrix), matrix.shape[1]))

    @property
    def values(self) -> Tensor:
        return self._values.clone()

    def with_values(self, values: Tensor) -> "SparseMatrix":
        """Return a matrix with this sparsity pattern and `values`, which may require grad."""
        if values.shape != self._values.shape:
            raise ValueError(f"Expected {len(self._values):,} values, not {list(values.shape)}.")
        return self._replace(_values=values, _has_new_values=True)

    def to(self, device: torch.device | str) -> "SparseMatrix":
        return self._replace(_values=to_device(self._values, torch.device(device)))

    @disable_compile
    def head(self, count: int) -> "SparseMatrix":
        coo, count = self._adjacency, min(count, self.shape[0])
        selected = np.flatnonzero(coo.target < count)
        row, column, values = coo.target[selected], coo.source[selected], self._values[selected]
        assert coo.weight is not None
        matrix = SparseMatrix(row, column, coo.weight[selected], (count, self.shape[1]))
        return matrix.with_values(values) if self._has_new_values else matrix.to(values.device)

    def to_dense(self) -> Tensor:
        coo, device = self._adjacency, self._values.device
        index = to_device(coo.target, device), to_device(coo.source, device)
        return self._values.new_zeros(self.shape).index_put(index, self._values, True)

    def _replace(self, **changes: Any) -> "SparseMatrix":
        matrix = object.__new__(SparseMatrix)
        vars(matrix).update(vars(self), **changes)
        return matrix

    __copy__ = _replace

    def __reduce__(self) -> tuple[Any, ...]:
        coo = self._adjacency
        return SparseMatrix, (coo.target, coo.source, self._values, self.shape)

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, entries={len(self._values)})"


class IndexedRows:
    """A lazy `table[index]`. Convolutions read `table` directly, without copying the rows."""

    @disable_compile
    def __init__(self, table: Tensor, index: ArrayLike) -> None:
        if not _is_kernel_compatible(table):
            raise ValueError("table must be a contiguous float32 matrix on the CPU, with no grad.")
        self._table, self._index = table, checks.check_indices("index", index, size=len(table))
        self._table_shape, self.shape = table.shape, (len(self._index), table.shape[1])

    @staticmethod
    def from_table(table: Tensor, index: ArrayLike) -> "IndexedRows | Tensor":
        """Return `table[index]`: lazily if the kernels can read `table`, otherwise as a copy."""
        if _is_kernel_compatible(table):
            return IndexedRows(table, index)
        return table[torch.from_numpy(checks.check_indices("index", index, size=len(table)))]

    def head(self, count: int) -> "IndexedRows":
        return IndexedRows(self._table, self._index[:count])

    def to_dense(self) -> Tensor:
        return self._dense

    def to(self, device: torch.device) -> "IndexedRows | Tensor":
        return self if device.type == "cpu" else to_device(self._dense, device)

    @disable_compile
    def left_multiply(self, matrix: WeightedAdjacency) -> Tensor:
        """Return `matrix @ table[index]`, without gathering the rows."""
        node_order, indptr, indices = matrix.csr_arrays
        arrays = csr.CSRArrays(node_order, indptr, self._index.take(indices))
        weights = matrix.get_weights(False, np.float32)
        return torch.from_numpy(spmm.spmm_csr(arrays, weights, self._get_array()))

    @cached_property
    @disable_compile
    def _dense(self) -> Tensor:
        return checks.to_non_inference_tensor(spmm.gather_rows(self._get_array(), self._index))

    def _get_array(self) -> np.ndarray:
        """Return a new view of the table, since sending it to another process moves its storage."""
        if self._table.shape != self._table_shape or not _is_kernel_compatible(self._table):
            raise ValueError("The table's shape or dtype has changed: select its rows again.")
        return self._table.numpy()


def _is_kernel_compatible(table: Tensor) -> bool:
    is_matrix = table.ndim == 2 and table.dtype == torch.float32 and table.is_contiguous()
    return is_matrix and table.is_cpu and table.shape[1] > 0 and not table.requires_grad
