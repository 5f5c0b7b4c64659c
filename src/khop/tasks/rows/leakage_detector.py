"""Choosing the rows and key paths on which columns are checked for leakage.

The checks read no test label, and no row of the test period.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from khop.data.dataset import Dataset
from khop.data.graph_data import GraphData
from khop.data.inspection import find_label_determining_columns
from khop.data.rows.examples import RowExamples, RowProblem
from khop.models.heads import to_label_matrix
from khop.models.rows.features import choose_horizon, order_examples
from khop.models.rows.paths import KeyPath, PathIndex, extend_path
from khop.preprocessing.labels import Split
from khop.tasks.rows.leakage_checks import (
    ALL_ROWS,
    MIN_CHANGED_ROWS,
    MIN_R2_WITH_MUTABLE_NAME,
    MIN_SAMPLE_ROWS,
    MIN_SUSPICIOUS_R2,
    ColumnSample,
    EventChecks,
    LeakingColumn,
    has_mutable_name,
)
from khop.tasks.rows.leakage_statistics import EventSample, ResidualRegression, compute_history

MAX_SAMPLE_ROWS, MAX_PATHS, MAX_LABELS, MAX_OUTPUTS = 4_000, 8, 4, 32
# A suspicious column is excluded if the history has this R², or else if it has this partial R².
MIN_HISTORY_R2, MIN_R2_WITHOUT_HISTORY = 0.05, 0.75


@dataclass(frozen=True)
class LeakageDetector:
    dataset: Dataset
    problem: RowProblem
    export_time: float

    def find_leaks(self) -> Iterator[LeakingColumn]:
        table = self.problem.table
        if self._cutoffs[0] < self._end_time < np.inf:
            for name in self._graph.node_types:
                yield from self._check_events(name)
        parents = [
            path
            for path in extend_path(self._graph, table, (), "u")
            if self._is_mutable(path[-1].table)
        ]
        yield from self._check_undated_children()
        if self._is_entity_mutable:
            yield from self._check_labels([(), *parents])
        else:
            yield from self._check_own_row()
            yield from self._check_labels(parents if self.problem.is_forecast else [])

    @property
    def _graph(self) -> GraphData:
        return self.dataset.graph

    @property
    def _examples(self) -> RowExamples:
        assert isinstance(self.dataset.examples, RowExamples)
        return self.dataset.examples

    @property
    def _split(self) -> Split:
        assert self._examples.split
        return self._examples.split

    @cached_property
    def _cutoffs(self) -> np.ndarray:
        """The distinct training cutoffs, sorted."""
        return np.unique(self._examples.time[self._split.train])

    @cached_property
    def _horizon(self) -> float:
        cutoffs = self._examples.time[self._split.train]
        return self.problem.label_delay or choose_horizon(self._graph, cutoffs)

    @cached_property
    def _end_time(self) -> float:
        """The end of the validation period. Without a later test period, it is `export_time`."""
        time, split = self._examples.time, self._split
        test_start = time[split.test].min(initial=np.inf)
        if test_start <= self._cutoffs[-1]:
            return self.export_time
        val_end = time[split.val].max(initial=-np.inf) + (self.problem.label_delay or 0)
        return float(min(max(test_start, val_end), self.export_time))

    @cached_property
    def _known_rows(self) -> np.ndarray:
        """A sample of the latest training and validation examples, whatever the row order."""
        examples, entities = self._examples, self._graph.node_types[self.problem.table]
        order = order_examples(entities, examples)
        rows = order[(self._split.train | self._split.val)[order]]
        return rows[:: 1 + len(rows) // (4 * MAX_SAMPLE_ROWS)][-MAX_SAMPLE_ROWS:]

    @cached_property
    def _is_entity_mutable(self) -> bool:
        """Whether the cutoffs lie between an entity's creation and the export."""
        examples, time = self._examples, self._graph.node_types[self.problem.table].time
        if not self.problem.is_forecast:
            return bool(self._cutoffs[0] < self.export_time < np.inf)
        if time is None:
            return bool(self.problem.key_columns or self.problem.query)
        return bool(np.mean(time[examples.index] == examples.time) < 0.9)

    def _is_mutable(self, table: str) -> bool:
        """Return False for a table of events, such as orders, whose rows are written once."""
        if table == self.problem.table:
            return self._is_entity_mutable
        has_parent = any(child == table != parent for child, _, parent in self._graph.edge_types)
        return self._graph.node_types[table].time is None or not has_parent

    def _list_paths(self, table: str, *patterns: str) -> list[KeyPath]:
        """Return the paths to children whose rows can be later than their row of `table`."""
        assert self.dataset.schema.database
        tables, nodes = self.dataset.schema.database.tables, self._graph.node_types
        paths = (p for pattern in patterns for p in extend_path(self._graph, table, (), pattern))
        is_timed = nodes[table].time is not None
        return [
            path
            for path in paths
            if nodes[path[-1].table].time is not None
            if not is_timed or any(tables[step.table].time_column for step in path)
        ][:MAX_PATHS]

    def _sample_rows(self, table: str) -> tuple[np.ndarray, np.ndarray]:
        """Return rows that training sees, and for each the first cutoff that can see it."""
        nodes, cutoffs = self._graph.node_types[table], self._cutoffs
        time = np.full(len(nodes), np.median(cutoffs)) if nodes.time is None else nodes.time
        rows = np.flatnonzero(time <= cutoffs[-1])
        keys = (edges for key, edges in self._graph.edge_types.items() if key[0] == table)
        hashes = getattr(next(keys, None), "child_hashes", None)  # They are already computed.
        hashes = nodes.ids.hashes if hashes is None else hashes
        if len(rows) > MAX_SAMPLE_ROWS:
            rows = rows[hashes[rows].argpartition(MAX_SAMPLE_ROWS)[:MAX_SAMPLE_ROWS]]
        rows = rows[hashes[rows].argsort()]
        return rows, cutoffs[cutoffs.searchsorted(time[rows])]

    def _build_event_labels(self, table: str) -> tuple[list[str], np.ndarray]:
        """Return the names and values of the labels of events, which a parent may aggregate."""
        is_event = table == self.problem.table and not self._is_entity_mutable
        targets = self._examples.targets[:MAX_LABELS] if is_event else []
        labels = np.full((len(self._graph.node_types[table]), len(targets)), np.nan, np.float32)
        for column, target in zip(labels.T, targets, strict=True):
            mask = (self._split.train | self._split.val) & target.is_labelled
            column[self._examples.index[mask]] = target.values.reshape(len(mask), -1)[mask, 0]
        return [target.label.name for target in targets], labels

    def _check_events(self, table: str) -> Iterator[LeakingColumn]:
        """Compare the columns of `table` with its rows' children and grandchildren."""
        if not (paths := self._list_paths(table, "d", "dd")):
            return
        (rows, cutoffs), is_mutable = self._sample_rows(table), self._is_mutable(table)
        for path in paths:
            label_names, labels = self._build_event_labels(path[-1].table)
            events = EventSample.from_path(self._graph, path, rows, self._end_time, labels)
            is_later = events.time > cutoffs[events.owners]
            changed_count = len(np.unique(events.owners[is_later]))
            if events.owner_count < MIN_SAMPLE_ROWS or changed_count < MIN_CHANGED_ROWS:
                continue
            sample = rows[: events.owner_count]
            columns = ColumnSample.from_rows(self.dataset, table, sample)
            checks = EventChecks(self.dataset, path, sample, columns, events, self._end_time)
            yield from checks.find_aggregates(is_later, label_names)
            yield from checks.find_dates(self._cutoffs[0], is_mutable)
            if is_mutable and len(path) == 1 and columns.values:
                yield from checks.find_survival_flags()
                yield from checks.find_statuses(self._horizon, table == self.problem.table)

    def _check_labels(self, paths: list[KeyPath]) -> Iterator[LeakingColumn]:
        """Find the columns at the ends of the upward `paths` that have a high partial R²."""
        examples, root, graph = self._examples, self.problem.table, self._graph
        for target, path in product(examples.targets[:MAX_LABELS], paths):
            rows = self._known_rows[target.is_labelled[self._known_rows]]
            owners, anchors = PathIndex(graph).follow(
                root, path, examples.index[rows], examples.time[rows]
            )
            if len(rows := rows[owners]) < MIN_SAMPLE_ROWS:
                continue
            y = to_label_matrix(target[rows])[:, :MAX_OUTPUTS]
            regression = ResidualRegression(y, self._compute_history(rows))
            columns = ColumnSample.from_rows(
                self.dataset, path[-1].table if path else root, anchors
            )
            is_later = {
                name: (dates > examples.time[rows])[:, None].astype(np.float32)
                for name, dates in columns.dates.items()
                if np.isnan(dates).mean() < 0.1
            }
            for name, x in (columns.values | is_later).items():
                if (gain := regression.compute_partial_r2(x)) > MIN_SUSPICIOUS_R2:
                    is_leak = (
                        gain > MIN_R2_WITHOUT_HISTORY or regression.history_r2 > MIN_HISTORY_R2
                    )
                    reason = "predicts the label beyond what earlier rows explain"
                    yield LeakingColumn(name, reason, is_leak or has_mutable_name(name))
                elif gain > MIN_R2_WITH_MUTABLE_NAME and has_mutable_name(name):
                    reason = "predicts the label, and its name suggests that it is updated"
                    yield LeakingColumn(name, reason)

    def _compute_history(self, rows: np.ndarray) -> np.ndarray:
        """Return the past labels, and aggregates of the children, of the examples `rows`."""
        examples = self._examples
        index, cutoffs = examples.index[rows], examples.time[rows]
        blocks = [values[rows, None] for values in examples.past_labels.values()][:MAX_OUTPUTS]
        blocks += [
            compute_history(self._graph, path, index, cutoffs, self._horizon)
            for path in self._list_paths(self.problem.table, "d")
        ]
        return np.hstack([np.empty((len(rows), 0)), *blocks])

    def _check_undated_children(self) -> Iterator[LeakingColumn]:
        """Find the tables without a time column in which having a row determines a label."""
        database = self.dataset.schema.database
        assert database
        for target in self._examples.targets[:MAX_LABELS]:
            rows = self._known_rows[target.is_labelled[self._known_rows]]
            if len(rows) < MIN_SAMPLE_ROWS:
                continue
            y, index = to_label_matrix(target[rows])[:, :MAX_OUTPUTS], self._examples.index[rows]
            regression = ResidualRegression(y, np.empty((len(rows), 0)))
            for (child, _, parent), edges in self._graph.edge_types.items():
                if parent == self.problem.table and not database.tables[child].time_column:
                    indptr = edges.directions[0].indptr
                    has_child = (indptr[index + 1] > indptr[index]).astype(np.float32)
                    if regression.compute_partial_r2(has_child[:, None]) > MIN_R2_WITHOUT_HISTORY:
                        reason = "determines the label, and has no time column"
                        yield LeakingColumn((child, ALL_ROWS), reason)

    def _check_own_row(self) -> Iterator[LeakingColumn]:
        """Find the columns that determine a label. One for a number may be valid, as a list
        price is for the sale price, so it is reported but not excluded."""
        table, rows = self.problem.table, self._known_rows
        nodes, index = self._graph.node_types[table], self._examples.index[rows]
        features = nodes.features
        features = replace(features, dense=features.dense[index], sparse=features.sparse[index])
        for target in (target[rows] for target in self._examples.targets[:MAX_LABELS]):
            is_excluded = target.label.task != "regress"
            for column in find_label_determining_columns(features, target, target.is_labelled):
                reason = "alone determines the label"
                yield LeakingColumn((table, column), reason, is_excluded)
