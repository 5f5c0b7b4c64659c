"""The statistics that show whether a column was computed after a cutoff."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy import sparse

from khop.data.graph_data import GraphData
from khop.kernels.cpu.window_aggregates import Queries, aggregate_windows, list_statistics
from khop.models.rows.paths import KeyPath, PathIndex, expand_ranges
from khop.utils.hashing import hash_int64

MAX_EVENT_VALUES, MAX_EVENT_COLUMNS, MAX_HISTORY_MEANS = 4_000_000, 32, 6
STEP_QUANTILES = 0.1, 0.3, 0.5, 0.7, 0.9
MIN_MINORITY_ROWS, DORMANCY_P_VALUE = 10, 0.002


@dataclass(frozen=True)
class EventSample:
    """The rows that a downward path reaches from sampled rows, sorted by owner and then time."""

    owner_count: int
    owners: np.ndarray
    time: np.ndarray
    values: np.ndarray

    @classmethod
    def from_path(
        cls, graph: GraphData, path: KeyPath, rows: np.ndarray, end_time: float, labels: np.ndarray
    ) -> Self:
        """Follow `path` up to `end_time`, from as many of `rows` as MAX_EVENT_VALUES allows.

        `labels` has a row for each row of the last table. Its columns precede that table's values.
        """
        values = graph.node_types[path[-1].table].attributes["values"][:, :MAX_EVENT_COLUMNS]
        count, owners, time = len(rows), np.arange(len(rows)), np.full(len(rows), -np.inf)
        for step in path:
            children = PathIndex(graph).get_events((step,))
            starts, stops = children.indptr[rows], children.indptr[rows + 1]
            exceeds_limit = (stops - starts).cumsum() > MAX_EVENT_VALUES // (8 + values.shape[1])
            count = int(owners[exceeds_limit].min(initial=count))
            origins, positions = expand_ranges(starts[owners < count], stops[owners < count])
            time = np.maximum(time[origins], children.time[positions])
            mask = time <= end_time
            owners, rows, time = owners[origins[mask]], children.rows[positions[mask]], time[mask]
        order = np.lexsort([time, owners])
        values = np.hstack([labels[rows], values[rows]])
        return cls(count, owners[order], time[order], values[order])

    def select(self, mask: np.ndarray) -> Self:
        return replace(
            self, owners=self.owners[mask], time=self.time[mask], values=self.values[mask]
        )

    def split_in_half(self) -> list[Self]:
        """Assign the events of each owner and time to one of two samples, pseudo-randomly."""
        is_odd = hash_int64(hash_int64(self.owners) + self.time.view(np.uint64)) % 2 == 1
        return [self.select(is_odd), self.select(~is_odd)]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=self.owner_count)

    @cached_property
    def time_counts(self) -> np.ndarray:
        """Each owner's number of distinct event times."""
        is_new = np.ones(len(self.time), bool)
        is_new[1:] = (self.owners[1:] != self.owners[:-1]) | (self.time[1:] != self.time[:-1])
        return np.bincount(self.owners[is_new], minlength=self.owner_count)

    @cached_property
    def latest_times(self) -> np.ndarray:
        return np.where(self.counts, np.append(np.nan, self.time)[self.counts.cumsum()], np.nan)

    @cached_property
    def first_times(self) -> np.ndarray:
        starts = self.counts.cumsum() - self.counts
        return np.where(self.counts, np.append(self.time, np.nan)[starts], np.nan)

    def find_dormant(self, end_time: float) -> np.ndarray:
        """Return which owners' events stop too long before `end_time` for a constant rate."""
        with np.errstate(invalid="ignore"):
            fractions = (self.latest_times - self.first_times) / (end_time - self.first_times)
            return fractions ** (self.time_counts - 1) < DORMANCY_P_VALUE

    @cached_property
    def statistics(self) -> np.ndarray:
        """[owners, 2 + 2 * columns]: the two counts, each column's sum, and each column's mean."""
        size, indptr = len(self.owners), np.append(0, self.counts.cumsum())
        matrix = sparse.csr_array((np.ones(size), np.arange(size), indptr), (len(indptr) - 1, size))
        sums, counts = matrix @ np.nan_to_num(self.values), matrix @ ~np.isnan(self.values)
        means = sums / np.where(counts, counts, np.nan)
        return np.column_stack([self.counts, self.time_counts, sums, means]).astype(np.float32)


def compute_history(
    graph: GraphData, path: KeyPath, rows: np.ndarray, cutoffs: np.ndarray, window: float
) -> np.ndarray:
    """Return counts, ages and means of the children of `rows`. Column 0 counts one `window`."""
    values = graph.node_types[path[-1].table].attributes["values"]
    statistics = list_statistics(2, values.shape[1])
    names = [("count", 0, -1), ("count", 1, -1), ("count", -1, -1)]
    names += [("last_age", -1, -1), ("first_age", -1, -1)]
    names += [("mean", -1, column) for column in range(values.shape[1])[:MAX_HISTORY_MEANS]]
    selected, windows = np.array(list(map(statistics.index, names))), np.array([1, 3.0]) * window
    events, queries = PathIndex(graph).get_events(path), Queries.from_unsorted(rows, cutoffs)
    return aggregate_windows(events, np.ascontiguousarray(values), queries, windows, selected)


def to_ranks(x: np.ndarray) -> np.ndarray:
    """Return the standardized ranks within each column of `x`. NaN ranks lowest."""
    if not x.size:
        return np.zeros(x.shape)
    frame = pl.from_numpy(np.where(np.isnan(x), -np.inf, x), orient="row")
    ranks = frame.select(pl.all().rank()).to_numpy()
    return (ranks - ranks.mean(0)) / ranks.std(0).clip(1e-9)


def compute_partial_correlation(
    first: np.ndarray, second: np.ndarray, covariate: np.ndarray
) -> float:
    """Return the rank correlation of `first` and `second` among rows with similar `covariate`.

    Differences between rows that are adjacent in `covariate` remove its effect, whatever its form.
    """
    pairs = np.column_stack([first, second])[covariate.argsort(kind="stable")]
    u, v = np.diff(to_ranks(pairs[~np.isnan(pairs).any(1)]), axis=0).T
    return float(u @ v / max(np.sqrt((u @ u) * (v @ v)), 1e-9))


class ResidualRegression:
    """Measures how much a column explains of the variance of `y` that `history` leaves."""

    def __init__(self, y: np.ndarray, history: np.ndarray) -> None:
        has_variation = (y != np.median(y, 0)).sum(0) >= MIN_MINORITY_ROWS
        y, history = to_ranks(y[:, has_variation]), to_ranks(history[:, : len(y) // 20])
        self._basis = _find_basis(np.column_stack([np.ones(len(y)), history, history**2]))
        self._residuals = self._remove_history(y)
        self._degrees_of_freedom = len(y) - self._basis.shape[1]
        variances = (self._residuals**2).sum(0) / self._degrees_of_freedom
        self.history_r2 = float(1 - variances.min(initial=1))

    def compute_partial_r2(self, x: np.ndarray) -> float:
        """Return the largest partial R² of the columns `x` for any output, above chance level."""
        ranks = to_ranks(x)
        is_continuous = ~np.isin(x, (0, 1)).all(0)
        thresholds = np.quantile(ranks[:, is_continuous], STEP_QUANTILES, axis=0)
        steps = (ranks[:, is_continuous] > threshold for threshold in thresholds)
        basis = _find_basis(self._remove_history(np.column_stack([ranks, *steps])))
        # The second term keeps the ratio small when the history leaves almost no variance.
        totals = (self._residuals**2).sum(0) + 1e-3 * len(x)
        r2 = (((basis.T @ self._residuals) ** 2).sum(0) / totals).max(initial=0)
        size = basis.shape[1]  # Without an effect, R² × degrees of freedom is about χ²(size).
        chance_level = (size + 4 * np.sqrt(2 * size)) / self._degrees_of_freedom
        return float(r2 - (1 - r2) * chance_level)

    def _remove_history(self, x: np.ndarray) -> np.ndarray:
        return x - self._basis @ (self._basis.T @ x)


def _find_basis(x: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the column space of `x`, whose entries are of order 1."""
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x)
    mask = eigenvalues > 1e-6
    return x @ (eigenvectors[:, mask] / np.sqrt(eigenvalues[mask]))
