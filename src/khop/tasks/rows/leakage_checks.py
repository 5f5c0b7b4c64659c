"""Checks of whether the columns of sampled rows were computed from those rows' later events."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from khop.data.dataset import Dataset
from khop.data.rows.encoding import ColumnName
from khop.models.rows.paths import KeyPath
from khop.preprocessing.dates import DAY
from khop.tasks.rows.leakage_statistics import (
    EventSample,
    ResidualRegression,
    compute_history,
    compute_partial_correlation,
    to_ranks,
)

MIN_SAMPLE_ROWS, MIN_CHANGED_ROWS = 50, 20
MIN_RANK_CORRELATION, MAX_HALF_CORRELATION = 0.8, -0.2
WINDOWS_PER_HISTORY, MAX_HORIZONS_PER_WINDOW = 6, 4
MAX_DORMANCY_RATIO, MAX_STATUS_VALUES = 0.04, 4
# The partial R², given the history, that is suspicious for any column, and with a MUTABLE_NAME.
MIN_SUSPICIOUS_R2, MIN_R2_WITH_MUTABLE_NAME = 0.4, 0.003
ALL_ROWS = "*"  # The column name for whether a parent has a row in a table.
MUTABLE_NAME = re.compile(
    r"\b((in)?active|churn(ed)?|cancell?(ed|ations?)|closed|deleted|dormant|lapsed|retained"
    r"|current|latest|recent|recency|updated|modified|lifetime|ltv|clv|last(?! name)"
    r"|total(?= \w))\b"
    r"|^((account|customer|member(ship)?|subscription|user) )?status$"
)


class LeakingColumn(NamedTuple):
    name: ColumnName
    reason: str
    is_excluded: bool = True


def has_mutable_name(name: ColumnName) -> bool:
    text = name[0] if name[1] == ALL_ROWS else name[1]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", text).strip().lower()
    return bool(MUTABLE_NAME.search(words))


@dataclass(frozen=True)
class ColumnSample:
    """The columns of some rows, and of their one-to-one children that have no time column."""

    values: dict[ColumnName, np.ndarray]
    """[rows, outputs]. For a numeric column, the first output is its value."""
    dates: dict[ColumnName, np.ndarray]

    @classmethod
    def from_rows(cls, dataset: Dataset, table: str, rows: np.ndarray) -> Self:
        assert dataset.schema.database
        sources, distinct = {table: rows}, np.unique(rows)
        for (child, _, parent), edges in dataset.graph.edge_types.items():
            if parent == table and not dataset.schema.database.tables[child].time_column:
                indptr, indices = edges.directions[0].indptr, edges.directions[0].indices
                if (indptr[distinct + 1] - indptr[distinct]).max(initial=0) == 1:
                    has_child = indptr[rows + 1] > indptr[rows]
                    children = indices.take(indptr[rows], mode="clip")
                    sources.setdefault(child, np.where(has_child, children, -1))
        outputs, dates = defaultdict(list), dict[ColumnName, np.ndarray]()
        for source, index in sources.items():
            schema, nodes = dataset.schema.node_types[source], dataset.graph.node_types[source]
            x, times = (
                np.where(index >= 0, nodes.attributes[key][index].T, np.nan)
                for key in ("values", "dates")
            )
            for value, output in zip(schema.values, x, strict=True):
                outputs[source, value.column].append(output)
            if source != table:
                outputs[source, ALL_ROWS].append((index >= 0).astype(np.float32))
            dates |= {(source, d.column): t for d, t in zip(schema.dates, times, strict=True)}
        return cls({name: np.column_stack(x) for name, x in outputs.items()}, dates)


@dataclass(frozen=True)
class EventChecks:
    """Compares `columns`, of `rows`, with the `events` that `path` reaches up to `end_time`."""

    dataset: Dataset
    path: KeyPath
    rows: np.ndarray
    columns: ColumnSample
    events: EventSample
    end_time: float

    @property
    def _child(self) -> str:
        return self.path[-1].table

    def find_aggregates(self, is_later: np.ndarray, labels: list[str]) -> Iterator[LeakingColumn]:
        """Find the columns that match an aggregate better with the events `is_later` than without
        them. `labels` names the label columns that precede the values of the events."""
        events, names = self.events, list(self.columns.values)
        if not names:
            return
        count_ranks = to_ranks(events.counts[:, None])[:, 0]
        x = np.column_stack([_to_ordinal(x, count_ranks) for x in self.columns.values.values()])
        ranks, late = to_ranks(x), events.statistics
        late_r, early_r = (
            abs(ranks.T @ to_ranks(statistics)) / len(x)
            for statistics in (late, events.select(~is_later).statistics)
        )
        is_match = (late_r > MIN_RANK_CORRELATION) & (2 * (1 - late_r) < 1 - early_r)
        # With one child each, such as an order's payment, the child may copy its parent's value.
        is_match[:, 2:] &= events.counts[events.counts > 0].mean() >= 1.5
        values = [value.name for value in self.dataset.schema.node_types[self._child].values]
        subjects = [f"{self._child}.{name}" for name in labels + values][: events.values.shape[1]]
        statistic_names = [f"the count of {self._child!r}"] * 2
        statistic_names += [f"the {s} of {text!r}" for s in ("sum", "mean") for text in subjects]
        halves = events.split_in_half() if is_match.any() else []
        for index, statistic in np.argwhere(is_match)[np.argsort(-late_r[is_match], kind="stable")]:
            # A cause of the events, such as a price plan, also matches better as they accumulate.
            # But it is no tight upper bound of their total, and given it, the totals of two random
            # halves of the events are not negatively correlated, as they are given their sum.
            column, totals = x[:, index], late[:, statistic]
            ratios = column[totals > 0] / totals[totals > 0]
            is_total = statistic < 2 + len(subjects) and len(ratios) >= MIN_CHANGED_ROWS
            is_bound = is_total and np.mean(ratios > 0.999) > 0.97 and np.mean(ratios < 2) > 0.5
            first, second = (half.statistics[:, statistic] for half in halves)
            limit = min(MAX_HALF_CORRELATION, -4 / len(x) ** 0.5)
            if is_bound or compute_partial_correlation(first, second, column) < limit:
                reason = f"matches {statistic_names[statistic]} including rows after the cutoffs"
                yield LeakingColumn(names[index], reason)

    def find_dates(self, first_cutoff: float, is_mutable: bool) -> Iterator[LeakingColumn]:
        """Find the dates that are overwritten, so that an early one proves later inactivity.

        A date that is set once, such as a cancellation's, is safe: a model sees it only after it.
        """
        events = self.events
        is_active = events.latest_times > np.quantile(events.time, 0.95, method="lower")
        for name, dates in self.columns.dates.items():
            if not (dates > first_cutoff).any():
                continue
            mask = (dates <= self.end_time) & (events.time_counts > 1)
            delays = (dates - events.latest_times)[mask]
            is_testable = len(delays) >= MIN_CHANGED_ROWS
            is_always_set = is_active.any() and np.isnan(dates[is_active]).mean() < 0.1
            is_final = is_testable and np.mean(delays > -DAY) > 0.8
            if is_testable and np.mean(abs(delays) < DAY) > 0.8:
                yield LeakingColumn(name, f"matches the latest time of {self._child!r}")
            elif is_mutable and is_always_set and (is_final or has_mutable_name(name)):
                reason = "appears to be overwritten, so an early date reveals later inactivity"
                yield LeakingColumn(name, reason)

    def find_survival_flags(self) -> Iterator[LeakingColumn]:
        """Find the values whose rows have never become dormant, as if selected at the export."""
        events = self.events
        is_old = events.first_times < np.quantile(events.time, 0.5, method="lower")
        if (mask := is_old & (events.time_counts > 2)).sum() < MIN_SAMPLE_ROWS:
            return
        counts, is_dormant = events.counts[mask], events.find_dormant(self.end_time)[mask]
        for name, x in self.columns.values.items():
            splits = [is_high for is_high in (to_ranks(x[mask]) > 0).T if is_high.any()]
            for group in (*splits, *(~is_high for is_high in splits)):
                rate, other_rate = is_dormant[group].mean(), is_dormant[~group].mean()
                is_selected = other_rate > 0.05 and rate < MAX_DORMANCY_RATIO * other_rate
                is_significant = (other_rate - rate) * min(group.sum(), (~group).sum()) > 12
                # With fewer events, a group has too little evidence to be classified as dormant.
                has_power = np.median(counts[group]) >= np.median(counts[~group])
                if is_selected and is_significant and has_power:
                    yield LeakingColumn(name, f"reveals which rows have later {self._child!r}")

    def find_statuses(self, horizon: float, is_entity: bool) -> Iterator[LeakingColumn]:
        """Find the columns that predict activity best near the export, as a status does."""
        graph, time, gains = self.dataset.graph, self.events.time, []
        stride = (self.end_time - np.quantile(time[np.isfinite(time)], 0.05)) / WINDOWS_PER_HISTORY
        window = min(stride, MAX_HORIZONS_PER_WINDOW * horizon)
        for stop_time in self.end_time, self.end_time - 2 * stride:
            cutoffs = np.full(len(self.rows), stop_time - window)
            history = compute_history(graph, self.path, self.rows, cutoffs, window)
            counts = compute_history(graph, self.path, self.rows, cutoffs + window, window)[:, :1]
            if (mask := history[:, 2] > 0).sum() < MIN_SAMPLE_ROWS:
                return
            regression = ResidualRegression(np.hstack([counts, counts > 0])[mask], history[mask])
            columns = self.columns.values.values()
            gains.append([regression.compute_partial_r2(x[mask]) for x in columns])
        for (name, x), late_gain, early_gain in zip(
            self.columns.values.items(), *gains, strict=True
        ):
            reason = f"predicts later {self._child!r}"
            limit = min(max(2 * early_gain, 0.1) + 2 / mask.sum() ** 0.5, MIN_SUSPICIOUS_R2)
            # Other categories, such as those of products, may instead be seasonal.
            if is_entity and x.shape[1] <= MAX_STATUS_VALUES and late_gain > limit:
                yield LeakingColumn(name, f"{reason} beyond what earlier rows explain")
            elif late_gain > MIN_R2_WITH_MUTABLE_NAME and has_mutable_name(name):
                yield LeakingColumn(name, f"{reason}, and its name suggests that it is updated")


def _to_ordinal(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a numeric column's values, or else the mean of `y` in each row's category."""
    if not np.isin(indicators := np.nan_to_num(x), (0, 1)).all():
        return x[:, 0]
    return indicators @ (y @ indicators / indicators.sum(0).clip(1))
