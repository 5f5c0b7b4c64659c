"""Encoding of a table's feature columns as one dense and one sparse matrix."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from khop.preprocessing.column import Column
from khop.preprocessing.encoders import ENCODER_TYPES, ColumnEncoder, FeatureBlock, OneHotEncoder
from khop.preprocessing.labels import is_split_column
from khop.sampling.prefetch import prefetch_map
from khop.utils.state import State

# The outputs of all columns of one kind are stored sparse if they are this wide and this sparse.
MIN_SPARSE_WIDTH, MAX_SPARSE_DENSITY = 64, 0.15
MIN_PARALLEL_ROWS, MAX_THREADS = 50_000, 4


@dataclass(frozen=True)
class Features:
    """Dense and sparse float32 feature matrices, with the source column of each feature."""

    dense: np.ndarray
    sparse: sparse.csr_array
    dense_columns: list[str]
    sparse_columns: list[str]

    @property
    def width(self) -> int:
        return len(self.dense_columns) + len(self.sparse_columns)


@dataclass(frozen=True)
class TableEncoder:
    """The fitted encoders of a table's feature columns, like scikit-learn's ColumnTransformer."""

    encoders: list[ColumnEncoder]
    sparse_kinds: list[str]
    dropped_columns: dict[str, str]  # The reason for each: "identifier", "split" or "constant".

    @classmethod
    def fit_transform(
        cls, columns: Iterable[Column], kinds: Mapping[str, str], num_rows: int, notes: list[str]
    ) -> tuple[Self, Features]:
        """Fit and encode `columns`, inferring kinds not in `kinds` and appending to `notes`."""

        def fit_column(column: Column) -> tuple[Column, ColumnEncoder, FeatureBlock]:
            matching = (kind for kind, encoder in ENCODER_TYPES.items() if encoder.matches(column))
            encoder = ENCODER_TYPES[kinds.get(column.name) or next(matching)].fit(column)
            return column, encoder, encoder.transform(column)

        encoders, blocks, dropped = [], [], {}
        width_by_kind, nnz_by_kind = Counter[str](), Counter[str]()
        for column, encoder, block in prefetch_map(fit_column, columns, _count_threads(num_rows)):
            categories = encoder.categories if isinstance(encoder, OneHotEncoder) else []
            if column.name not in kinds and is_split_column(categories):
                dropped[column.name] = "split"
            elif _is_constant(block):
                dropped[column.name] = "identifier" if encoder.name == "identifier" else "constant"
            else:
                encoders.append(encoder)
                blocks.append(block)
                notes += column.notes
                width_by_kind[encoder.name] += block.shape[1]
                nnz_by_kind[encoder.name] += _count_nonzero(block)
        wide_kinds = [kind for kind, width in width_by_kind.items() if width >= MIN_SPARSE_WIDTH]
        max_nnz = MAX_SPARSE_DENSITY * num_rows  # Per output column.
        sparse_kinds = [k for k in wide_kinds if nnz_by_kind[k] <= max_nnz * width_by_kind[k]]
        fitted = cls(encoders, sparse_kinds, dropped)
        return fitted, fitted._concatenate(blocks, num_rows)

    def transform(self, columns: Iterable[Column], num_rows: int, notes: list[str]) -> Features:
        """Encode `columns`, which must be in the order of `encoders`."""

        def transform_column(pair: tuple[ColumnEncoder, Column]) -> tuple[Column, FeatureBlock]:
            encoder, column = pair
            return column, encoder.transform(column)

        blocks, pairs = [], zip(self.encoders, columns, strict=True)
        for column, block in prefetch_map(transform_column, pairs, _count_threads(num_rows)):
            blocks.append(block)
            if not column.values.count():
                column.add_note("every cell is empty, so the model treats the feature as missing.")
            notes += column.notes
        return self._concatenate(blocks, num_rows)

    def _concatenate(self, blocks: list[FeatureBlock], num_rows: int) -> Features:
        # Transposed, so that stacking thousands of single columns copies contiguous rows.
        dense_blocks, sparse_blocks = [np.zeros((0, num_rows), np.float32)], []
        dense_columns, sparse_columns = [], []
        for encoder, block in zip(self.encoders, blocks, strict=True):
            if encoder.name in self.sparse_kinds:
                sparse_blocks.append(block.T)
                sparse_columns += [encoder.column] * block.shape[1]
            else:
                dense_blocks.append((block if isinstance(block, np.ndarray) else block.toarray()).T)
                dense_columns += [encoder.column] * block.shape[1]
        dense = torch.from_numpy(np.vstack(dense_blocks)).T.contiguous().numpy()
        if not sparse_blocks:
            empty = sparse.csr_array((num_rows, 0), dtype=np.float32)
            return Features(dense, empty, dense_columns, [])
        merged: list[FeatureBlock] = []
        for is_sparse, group in groupby(sparse_blocks, sparse.issparse):
            adjacent = list(group)
            merged += adjacent if is_sparse else [sparse.csr_array(np.vstack(adjacent))]
        csr = sparse.vstack(merged, dtype=np.float32).T.tocsr()
        return Features(dense, csr, dense_columns, sparse_columns)

    def to_state(self) -> State:
        kinds = [{"kind": encoder.name} | encoder.to_state() for encoder in self.encoders]
        return {"kinds": kinds, "sparse_kinds": self.sparse_kinds, "left_out": self.dropped_columns}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        encoders = [ENCODER_TYPES[entry["kind"]].from_state(entry) for entry in state["kinds"]]
        return cls(encoders, state["sparse_kinds"], state["left_out"])


def _count_threads(num_rows: int) -> int:
    """Return the number of encoding threads. Polars and NumPy use only one core per column."""
    return min(torch.get_num_threads(), MAX_THREADS) if num_rows >= MIN_PARALLEL_ROWS else 0


def _count_nonzero(block: FeatureBlock) -> int:
    return int(np.count_nonzero(block)) if isinstance(block, np.ndarray) else block.nnz


def _is_constant(block: FeatureBlock) -> bool:
    if isinstance(block, np.ndarray):
        return not (block != block[:1]).any()
    return not (block.nnz and (block.max(axis=0) != block.min(axis=0)).nnz)
