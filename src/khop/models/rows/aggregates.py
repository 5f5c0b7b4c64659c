"""Point-in-time features of an example: its own columns, and aggregates along paths of keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np

from khop.data.graph_data import GraphData, NodeData
from khop.data.rows.examples import RowExamples
from khop.data.schema import NodeSchema
from khop.kernels.cpu.window_aggregates import (
    GROUP_STATISTICS,
    Events,
    Queries,
    aggregate_windows,
    list_statistics,
    sort_groups,
)
from khop.models.rows.label_inputs import LABEL_TABLE, LabelInputs
from khop.models.rows.paths import KeyPath, KeyStep, PathIndex, extend_path
from khop.preprocessing.dates import DAY, YEAR
from khop.utils.memmap import create_matrix
from khop.utils.state import Serializable

WINDOW_MULTIPLES, RECENT_TIME_COUNTS = (1, 3, 12), (1, 5)
MAX_AGGREGATED_VALUES, MAX_CANDIDATES, MIN_CALENDAR_TIMES = 32, 2_000, 20
CALENDAR = {"time of year": YEAR, "time of week": 7 * DAY, "time of day": DAY, "anniversary": YEAR}
# Pairs of an anchor and a path as in `AggregateBlock`, in order of priority. "u" is up, "d" down.
PATH_PATTERNS = (
    *(("", ""), ("", "d"), ("u", ""), ("uu", ""), ("u", "d"), ("", "du"), ("", "dd")),
    *(("du", ""), ("", "ddu"), ("du", "d"), ("du", "du"), ("uu", "d")),
)


class FeatureName(NamedTuple):
    table: str
    column: str | None
    description: str


@dataclass(frozen=True)
class AggregateBlock(Serializable):
    """Features of the rows that `anchor` reaches from an example, averaged if there are several.

    They are those rows' own values, or statistics of all rows that `path` reaches from them.
    """

    kind: Annotated[Literal["lookup", "windows", "calendar", "past_labels"], "kind"]
    anchor: Annotated[list[KeyStep], "anchor"]
    path: Annotated[list[KeyStep], "path"]
    selected: Annotated[list[int], "selected"]
    """The indices of the features that are in use."""
    date: Annotated[int | None, "date"] = None
    """If set, an event happens at this date column's time, and its value is the delay until it."""
    lag: Annotated[float, "lag"] = 0.0
    """The seconds by which the cutoff is moved back, to see the same season a year earlier."""

    @property
    def is_own(self) -> bool:
        return self.kind == "lookup" and not self.anchor

    @property
    def is_own_label(self) -> bool:
        is_direct = len(self.anchor + self.path) == 1
        return self.kind == "past_labels" or (self.reads_label_table and is_direct)

    @property
    def reads_label_table(self) -> bool:
        return bool(self.path) and self.path[-1].table == LABEL_TABLE

    def get_table(self, root: str) -> str:
        return next((step.table for step in reversed(self.anchor + self.path)), root)


@dataclass(frozen=True)
class Aggregator(Serializable):
    table: Annotated[str, "table"]
    windows: Annotated[list[float], "windows"]
    """As in `aggregate_windows`: seconds, or a negated number of the latest distinct times."""
    blocks: Annotated[list[AggregateBlock], "blocks"]

    @classmethod
    def from_graph(cls, labels: LabelInputs, examples: RowExamples, horizon: float | None) -> Self:
        """List the candidate features. `examples` are for training, and `horizon` in seconds."""
        windows = [horizon * multiple for multiple in WINDOW_MULTIPLES] if horizon else []
        windows += [-float(count) for count in RECENT_TIME_COUNTS]
        blocks = [
            AggregateBlock("past_labels", [], [], list(range(len(examples.past_labels)))),
            AggregateBlock("calendar", [], [], _select_calendar_features(labels, examples)),
        ]
        for block in _list_blocks(labels.get_graph(0), labels.table, windows):
            if sum(len(other.selected) for other in blocks) < MAX_CANDIDATES:
                blocks.append(block)
        return cls(labels.table, windows, [block for block in blocks if block.selected])

    @property
    def width(self) -> int:
        return sum(len(block.selected) for block in self.blocks)

    @property
    def feature_blocks(self) -> list[AggregateBlock]:
        """The block of each feature."""
        return [block for block in self.blocks for _ in block.selected]

    def select(self, mask: np.ndarray) -> Self:
        """Keep the features where `mask` is True."""
        flags = iter(mask)
        blocks = (replace(b, selected=[i for i in b.selected if next(flags)]) for b in self.blocks)
        return replace(self, blocks=[block for block in blocks if block.selected])

    def compute(self, labels: LabelInputs, examples: RowExamples) -> np.ndarray:
        """Return float32 [examples, width] with NaN for missing values, memory-mapped if large."""
        out, starts = create_matrix(len(examples.index), self.width), [0]
        starts += np.cumsum([len(block.selected) for block in self.blocks]).tolist()
        blocks = list(zip(self.blocks, map(slice, starts, starts[1:]), strict=True))
        passes = [(labels.graph, np.arange(len(out)), False)]
        if any(block.reads_label_table for block in self.blocks):
            passes += [(*item, True) for item in labels.iterate_folds(examples.index)]
        for graph, rows, reads_labels in passes:
            index, cutoffs = PathIndex(graph), examples.time[rows]
            selected = (item for item in blocks if item[0].reads_label_table == reads_labels)
            for anchor, group in groupby(selected, lambda item: item[0].anchor):
                owners, anchors = index.follow(
                    self.table, tuple(anchor), examples.index[rows], cutoffs
                )
                queries = Queries.from_unsorted(anchors, cutoffs[owners])
                for block, columns in group:
                    if block.kind == "windows":
                        values = self._aggregate(index, block, queries)
                    else:
                        values = self._look_up(graph, block, anchors, owners, examples)
                    target = rows if reads_labels else slice(None)
                    out[target, columns] = _average_by_owner(values, owners, len(rows))
        return out

    def _aggregate(self, index: PathIndex, block: AggregateBlock, queries: Queries) -> np.ndarray:
        events = index.get_events(tuple(block.path))
        nodes = index.graph.node_types[block.get_table(self.table)]
        values = np.ascontiguousarray(nodes.attributes["values"][:, :MAX_AGGREGATED_VALUES])
        if block.date is not None:
            dates = nodes.attributes["dates"][:, block.date]
            values = (dates - (np.nan if nodes.time is None else nodes.time))[:, None]
            values = np.where(np.isfinite(values), values, np.nan).astype(np.float32)
            time = np.maximum(events.time, np.nan_to_num(dates[events.rows], nan=np.inf))
            sort_groups(events := Events(events.indptr, events.rows.copy(), time))
        windows, selected = np.array(self.windows), np.array(block.selected)
        queries = queries._replace(cutoffs=queries.cutoffs - block.lag)
        anchors = index.graph.node_types[block.anchor[-1].table if block.anchor else self.table]
        return aggregate_windows(events, values, queries, windows, selected, anchors.time)

    def _look_up(
        self,
        graph: GraphData,
        block: AggregateBlock,
        rows: np.ndarray,
        owners: np.ndarray,
        examples: RowExamples,
    ) -> np.ndarray:
        if block.kind == "past_labels":
            columns = [values[owners] for values in examples.past_labels.values()]
        elif block.kind == "calendar":
            times = _get_calendar_times(graph.node_types[self.table], examples)
            columns = [
                t[owners] % period for t, period in zip(times, CALENDAR.values(), strict=True)
            ]
        else:
            nodes = graph.node_types[block.get_table(self.table)]
            time = np.full(len(rows), np.nan) if nodes.time is None else nodes.time[rows]
            ages = examples.time[owners] - np.vstack([time, nodes.attributes["dates"][rows].T])
            ages[(ages < 0) | np.isinf(ages)] = np.nan  # A later date was not yet known.
            columns = [*ages, *nodes.attributes["values"][rows].T]
        return np.stack([columns[index] for index in block.selected], 1, dtype=np.float32)

    def list_names(
        self, schemas: Mapping[str, NodeSchema], labels: LabelInputs, examples: RowExamples
    ) -> list[FeatureName]:
        names = []
        for block in self.blocks:
            table = block.get_table(self.table)
            schema = labels.schema if block.reads_label_table else schemas[table]
            entries = list(self._describe_block(block, schema, examples))
            table = LABEL_TABLE if block.kind == "past_labels" else table
            route = "".join(f" {_describe_step(step)}" for step in block.anchor + block.path)
            for column, text in (entries[index] for index in block.selected):
                names.append(FeatureName(table, column, f"{text} of {self.table}{route}"))
        return names

    def _describe_block(
        self, block: AggregateBlock, schema: NodeSchema, examples: RowExamples
    ) -> Iterator[tuple[str | None, str]]:
        """Yield the source column and the description of each possible feature of `block`."""
        values = [(value.column, value.name) for value in schema.values]
        if block.kind in ("past_labels", "calendar"):
            yield from (
                (None, n) for n in (CALENDAR if block.kind == "calendar" else examples.past_labels)
            )
        elif block.kind == "lookup":
            yield None, "age"
            yield from ((date.column, f"time since {date.column}") for date in schema.dates)
            yield from values
        else:
            date = None if block.date is None else schema.dates[block.date].column
            values = [(date, f"time until {date}")] if date else values[:MAX_AGGREGATED_VALUES]
            for name, window, index in list_statistics(len(self.windows), len(values)):
                column, subject = values[index] if index >= 0 else (date, date or "*")
                period = _describe_window(self.windows, window) + ", a year ago," * bool(block.lag)
                yield column, f"{name}({subject}){period}"


def _describe_step(step: KeyStep) -> str:
    return f"{'→' if step.is_up else '←'} {step.table}"


def _describe_window(windows: list[float], index: int) -> str:
    if index < 0:
        return ""
    window = windows[index]
    return (
        f" in {float(f'{window / DAY:.3g}'):g} days"
        if window > 0
        else f" at the last {-window:g} times"
    )


def _list_blocks(graph: GraphData, root: str, windows: list[float]) -> Iterator[AggregateBlock]:
    label_step = next((KeyStep(*e, False) for e in graph.edge_types if e[0] == LABEL_TABLE), None)
    tables = {name: nodes for name, nodes in graph.node_types.items() if name != LABEL_TABLE}
    edges = {key: edges for key, edges in graph.edge_types.items() if key[0] != LABEL_TABLE}
    for anchor_pattern, path_pattern in PATH_PATTERNS:
        for route in extend_path(GraphData(tables, edges), root, (), anchor_pattern + path_pattern):
            anchor, path = route[: len(anchor_pattern)], route[len(anchor_pattern) :]
            if label_step and (route[-1].table if route else root) == root:
                yield from _create_blocks(graph, root, anchor, (*path, label_step), windows)
            yield from _create_blocks(graph, root, anchor, path, windows)


def _create_blocks(
    graph: GraphData, root: str, anchor: KeyPath, path: KeyPath, windows: list[float]
) -> Iterator[AggregateBlock]:
    block = AggregateBlock("windows" if path else "lookup", list(anchor), list(path), [])
    attributes = graph.node_types[block.get_table(root)].attributes
    width, date_count = attributes["values"].shape[1], attributes["dates"].shape[1]
    width = width if block.is_own else min(width, MAX_AGGREGATED_VALUES)
    if not path:
        yield replace(block, selected=list(range(1 + date_count + width)))
        return
    is_timed = any(graph.node_types[step.table].time is not None for step in path)
    is_distant = len(anchor) > 1 or (path[-1].is_up and not block.reads_label_table)
    for date in None, *range(date_count * (not is_distant and not anchor)):
        selected = [
            index
            for index, (name, window, column) in enumerate(
                list_statistics(len(windows), width if date is None else 1)
            )
            if is_timed or date is not None or (window < 0 and name not in GROUP_STATISTICS)
            if not is_distant or name in ("mean", "count")
            if column >= 0 or not path[-1].is_up  # The shorter path has the same counts.
        ]
        yield replace(block, selected=selected, date=date)
    if is_timed and not anchor and len(path) == 1 and 0 < windows[0] < YEAR / 2:
        statistics = enumerate(list_statistics(len(windows), width))
        selected = [i for i, (name, window, _) in statistics if window == 0 and name != "mean"]
        yield replace(block, selected=selected, lag=YEAR - windows[0])


def _get_calendar_times(entities: NodeData, examples: RowExamples) -> list[np.ndarray]:
    """Return the time whose phase each entry of CALENDAR is: the cutoff, or the entity's age."""
    created = np.inf if entities.time is None else entities.time[examples.index]
    return [*[examples.time] * 3, np.nan_to_num(examples.time - created, posinf=0, neginf=0)]


def _select_calendar_features(labels: LabelInputs, examples: RowExamples) -> list[int]:
    """Return the periods that training covers twice, since otherwise a phase stands for a date."""
    times = map(np.unique, _get_calendar_times(labels.graph.node_types[labels.table], examples))
    return [
        index
        for index, (time, period) in enumerate(zip(times, CALENDAR.values(), strict=True))
        if len(time) >= MIN_CALENDAR_TIMES and np.ptp(np.quantile(time, [0.02, 0.98])) >= 2 * period
    ]


def _average_by_owner(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Return each owner's mean of the finite `values`, or NaN. `owners` is sorted."""
    values[np.isinf(values)] = np.nan
    is_first = np.diff(owners, prepend=-1) > 0
    if not is_first.all():
        starts, is_present = np.flatnonzero(is_first), ~np.isnan(values)
        totals = np.add.reduceat(np.where(is_present, values, 0), starts, dtype=np.float64)
        counts = np.add.reduceat(is_present, starts, dtype=np.float32)
        values = totals / np.where(counts, counts, np.nan)
    if len(values) == count:
        return values
    out = np.full((count, values.shape[1]), np.nan, np.float32)
    out[owners[is_first]] = values
    return out
