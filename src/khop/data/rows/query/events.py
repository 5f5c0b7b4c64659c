"""Timed rows grouped by entity, and their aggregates over time windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.sparse import csr_array, vstack

EVENT_CHUNK_SIZE = 1 << 22
REDUCTIONS = {"SUM": np.add, "AVG": np.add, "MIN": np.minimum, "MAX": np.maximum}


@dataclass(frozen=True)
class EventWindows:
    """For each example, an entity and the times in (`start`, `end`]."""

    entities: np.ndarray
    start: np.ndarray
    end: np.ndarray
    cutoffs: np.ndarray | None = None
    """If set, an event counts only if the rows that it is joined to exist by then."""


@dataclass(frozen=True)
class EventIndex:
    """Events in order of entity, time and value, so that a window is a range of positions."""

    sorted_times: np.ndarray
    keys: np.ndarray
    """Each event's entity × the number of events + the index of its time in `sorted_times`."""
    values: np.ndarray | None
    visible_time: np.ndarray | None
    """When each event's joined rows all exist. None if that is never after the event itself."""

    @classmethod
    def from_events(
        cls,
        entities: np.ndarray,
        time: np.ndarray,
        values: np.ndarray | None,
        visible_time: np.ndarray | None,
    ) -> Self:
        # Ordering ties by value makes sums, FIRST and LAST independent of row order.
        order = time.argsort() if values is None else np.lexsort([values, time])
        keys = entities[order] * np.int64(len(order))
        keys += np.arange(len(order))
        keys.sort()
        sorted_times = time[order]
        if values is not None or visible_time is not None:
            order = order[keys % max(len(order), 1)]
        columns = [None if array is None else array[order] for array in (values, visible_time)]
        return cls(sorted_times, keys, *columns)

    def unpack_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each event's entity and time."""
        entities, ranks = np.divmod(self.keys, max(len(self.keys), 1))
        return entities.astype(np.int32), self.sorted_times[ranks]

    def aggregate(self, function: str, windows: EventWindows) -> np.ndarray:
        """Return a float64 for each window. An empty one has a count and sum of 0, else NaN."""
        if function == "COUNT" and (self.visible_time is None or windows.cutoffs is None):
            return self._find_ranges(windows)[1].astype(np.float64)
        if function == "COUNT_DISTINCT":
            assert self.values is not None
            width = int(self.values.max(initial=0)) + 1
            return np.diff(self.count_values(windows, width).indptr).astype(np.float64)
        chunks = [self._reduce(function, *chunk) for chunk in self.iter_windows(windows)]
        return np.concatenate(chunks)

    def count_values(self, windows: EventWindows, width: int) -> csr_array:
        """Return how often each window has each value, for integer values below `width`."""
        assert self.values is not None
        chunks = []
        for indptr, positions in self.iter_windows(windows):
            entries = np.ones(len(positions), np.float32), self.values[positions], indptr
            chunks.append(csr_array(entries, (len(indptr) - 1, width)))
            chunks[-1].sum_duplicates()
        return vstack(chunks, format="csr")

    def iter_windows(self, windows: EventWindows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the `indptr` and event positions of consecutive chunks of `windows`."""
        starts, counts = self._find_ranges(windows)
        chunk_starts = np.flatnonzero(np.diff(counts.cumsum() // EVENT_CHUNK_SIZE)) + 1
        for first, stop in pairwise([0, *chunk_starts, len(counts)]):
            rows = slice(first, stop)
            indptr = np.append(0, counts[rows].cumsum())
            positions = np.arange(indptr[-1]) + (starts[rows] - indptr[:-1]).repeat(counts[rows])
            if self.visible_time is not None and windows.cutoffs is not None:
                cutoffs = windows.cutoffs[rows].repeat(counts[rows])
                kept = np.flatnonzero(self.visible_time[positions] <= cutoffs)
                indptr, positions = kept.searchsorted(indptr), positions[kept]
            yield indptr, positions

    def _find_ranges(self, windows: EventWindows) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's first position and its number of events."""
        offsets = windows.entities * np.int64(len(self.keys))
        ranks = (self.sorted_times.searchsorted(t, "right") for t in (windows.start, windows.end))
        starts, stops = (self.keys.searchsorted(offsets + rank) for rank in ranks)
        return starts, np.maximum(stops - starts, 0)

    def _reduce(self, function: str, indptr: np.ndarray, positions: np.ndarray) -> np.ndarray:
        counts = np.diff(indptr)
        if function == "COUNT":
            return counts.astype(np.float64)
        assert self.values is not None
        result = np.full(len(counts), 0.0 if function == "SUM" else np.nan)
        rows = np.flatnonzero(counts)
        if function in REDUCTIONS:
            result[rows] = REDUCTIONS[function].reduceat(self.values[positions], indptr[rows])
        else:
            selected = indptr[rows] if function == "FIRST" else indptr[rows + 1] - 1
            result[rows] = self.values[positions[selected]]
        return result / np.maximum(counts, 1) if function == "AVG" else result
