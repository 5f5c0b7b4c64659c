"""Mappings between node ids and node indices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.graph.checks import MAX_NODES
from khop.kernels.cpu.id_hash import hash_strings, probe_table
from khop.preprocessing import factorize
from khop.preprocessing.factorize import find_non_ascii, get_indexer, merge_unicode_forms

MAX_LOAD_FACTOR = 0.7


def compute_id_hashes(ids: pl.Series) -> np.ndarray:
    """Return int64 hashes of shape [len(ids), 2] that are stable across tables and releases."""
    text = bytearray(ids.str.join("").cast(pl.Binary).item() if len(ids) else b"")
    indptr = np.append(0, ids.str.len_bytes().to_numpy().cumsum(dtype=np.int64))
    return hash_strings(np.frombuffer(text, np.uint8), indptr)


@dataclass
class SeriesIdIndex:
    """An index of ids in memory. New ids are appended sorted, so row order has no effect."""

    ids: pl.Series
    encode: Callable[[pl.Series], tuple[np.ndarray, pl.Series]] = factorize.factorize_sorted

    def __len__(self) -> int:
        return len(self.ids)

    def get_indexer(self, ids: pl.Series) -> np.ndarray:
        """Return the node index of each of `ids`, or -1 for an unknown id."""
        return get_indexer(ids, self.ids)

    def add(self, ids: pl.Series) -> np.ndarray:
        """Append the unknown `ids` to the index, and return the node index of each of `ids`."""
        indices = self.get_indexer(ids)
        is_new = indices < 0
        codes, new_ids = self.encode(merge_unicode_forms(ids.filter(is_new)))
        indices[is_new] = len(self) + codes
        self.ids = pl.concat([self.ids, new_ids])
        return indices


@dataclass
class HashIdIndex:
    """An index that holds only hashes, in insertion order. `on_add` receives the new ids."""

    slots: np.ndarray = field(default_factory=lambda: np.zeros((16, 2), np.int64))
    size: int = 0
    on_add: Callable[[pl.Series], None] | None = None

    def __len__(self) -> int:
        return self.size

    def get_indexer(self, ids: pl.Series) -> np.ndarray:
        indices = self._probe_unicode_forms(ids, compute_id_hashes(ids))
        if indices.min(initial=0) < -1 or indices.max(initial=-1) >= self.size:
            raise DataError("The store's ids are corrupt. Run `khop prepare` again.")
        return indices

    def add(self, ids: pl.Series) -> np.ndarray:
        hashes = compute_id_hashes(ids := merge_unicode_forms(ids))
        indices = self._probe_unicode_forms(ids, hashes)
        missing = np.flatnonzero(indices < 0)
        if (max_size := self.size + len(missing)) > MAX_NODES:
            raise DataError(f"The limit is {MAX_NODES:,} nodes. Split the graph.")
        if max_size > MAX_LOAD_FACTOR * len(self.slots):
            self._rehash(int(max_size / MAX_LOAD_FACTOR))
        indices[missing] = added = probe_table(self.slots, hashes[missing], self.size)
        first_rows = missing[np.diff(np.maximum.accumulate(added), prepend=self.size - 1) > 0]
        self.size += len(first_rows)
        if self.on_add and len(first_rows):
            self.on_add(ids.gather(first_rows))
        return indices

    def _probe_unicode_forms(self, ids: pl.Series, hashes: np.ndarray) -> np.ndarray:
        """Look up `hashes`, then retry the missing non-ASCII `ids` in the NFC and NFD forms."""
        indices = probe_table(self.slots, hashes)
        missing = np.flatnonzero(indices == -1)
        missing = missing[find_non_ascii(ids.gather(missing))]
        for form in "NFC", "NFD":
            if len(missing := missing[indices[missing] == -1]):
                normalized = ids.gather(missing).str.normalize(form)
                indices[missing] = probe_table(self.slots, compute_id_hashes(normalized))
        return indices

    def _rehash(self, min_capacity: int) -> None:
        occupied = self.slots[self.slots[:, 1] != 0]
        one_based_indices = occupied[:, 1].astype(np.uint32)
        occupied[:, 1] -= one_based_indices
        hashes = np.empty_like(occupied)
        hashes[one_based_indices - 1] = occupied
        self.slots = np.zeros((1 << min_capacity.bit_length(), 2), np.int64)
        probe_table(self.slots, hashes, 0)


class NodeIds:
    """The ids of one node type, in node order."""

    def __init__(self, series: pl.Series) -> None:
        self.name, self._series = series.name, series

    def __len__(self) -> int:
        return len(self._series)

    def __getitem__(self, rows: slice) -> pl.Series:
        return self._series[rows]

    def to_series(self) -> pl.Series:
        return self[:]

    @cached_property
    def hashes(self) -> np.ndarray:
        """An int64 hash of each id that is stable across tables and releases."""
        return compute_id_hashes(self._series.fill_null(""))[:, 0]

    def get_indexer(self, ids: pl.Series) -> np.ndarray:
        return get_indexer(ids, self._series)


class StoredIds(NodeIds):
    """Node ids on disk. `read(start, stop)` loads the ids in that range of node indices."""

    def __init__(
        self, name: str, read: Callable[..., pl.Series], hashes: np.ndarray, index: HashIdIndex
    ) -> None:
        self.name, self._read, self.hashes, self._index = name, read, hashes, index

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, rows: slice) -> pl.Series:
        return self._read(*rows.indices(len(self))[:2])

    def get_indexer(self, ids: pl.Series) -> np.ndarray:
        return self._index.get_indexer(ids)
