"""Copies of the rows around one example, each with one row or one column removed."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.data.dataset import Examples
from khop.data.edges import NO_EDGES
from khop.data.graph_data import GraphData, NodeData
from khop.data.rows.examples import RowExamples
from khop.data.rows.graph import ForeignKeyEdges
from khop.data.schema import EdgeSchema, NodeSchema
from khop.explain.occlusion import occlude_columns
from khop.models.rows.aggregates import FeatureName
from khop.models.rows.features import RowFeatures
from khop.models.rows.inputs import RowInputs
from khop.models.rows.label_inputs import LabelInputs
from khop.models.rows.paths import KeyStep, expand_ranges, extend_path
from khop.tables.ids import NodeIds

MAX_HOPS, MAX_SCANNED_ROWS, HOP_DECAY = 4, 50_000, 0.5
MAX_COLUMNS, MAX_BATCH_VALUES, OVERHEAD_VALUES_PER_ROW = 48, 20_000_000, 40


class TableRow(NamedTuple):
    table: str
    row: int


class TableColumn(NamedTuple):
    table: str
    column: str | None
    """None stands for the counts and times of the table's rows."""


Occlusions = Sequence[TableRow | TableColumn | None]
"""The row or column that each copy lacks, or None for an intact copy."""


@dataclass(frozen=True)
class RowNeighbourhood:
    """The visible rows near one row. A hub keeps its latest and its most unusual children."""

    origins: dict[TableRow, TableRow]
    """Each row's predecessor on its path from the seed. The seed maps to itself."""
    weights: dict[TableRow, float]
    """Each row's priority, which decreases along its path."""

    @classmethod
    def from_seed(cls, graph: GraphData, seed: TableRow, cutoff: float, rows_per_hop: int) -> Self:
        origins, weights, frontier = {seed: seed}, {seed: 1.0}, [seed]
        for _ in range(MAX_HOPS):
            candidates = []
            for table in dict.fromkeys(item.table for item in frontier):
                sources = [item for item in frontier if item.table == table]
                rows, priors = np.array([s.row for s in sources]), [weights[s] for s in sources]
                for (step,) in (p for d in "ud" for p in extend_path(graph, table, (), d)):
                    owners, targets, factors = _follow_step(graph, step, rows, cutoff)
                    scores = np.array(priors)[owners] * factors
                    candidates += [
                        (scores[i], TableRow(step.table, int(targets[i])), sources[owners[i]])
                        for i in np.argsort(-scores, kind="stable")[: rows_per_hop + len(weights)]
                    ]
            frontier = []
            for score, row, origin in sorted(candidates, key=lambda item: -item[0]):
                if row not in origins and len(frontier) < rows_per_hop:
                    origins[row], weights[row] = origin, score
                    frontier.append(row)
        return cls(origins, weights)

    def group_by_table(self, graph: GraphData) -> dict[str, np.ndarray]:
        """Return the sorted rows of each table of `graph`."""
        rows: dict[str, list[int]] = {name: [] for name in graph.node_types}
        for table, row in self.origins:
            rows[table].append(row)
        return {name: np.sort(np.array(indices, np.int64)) for name, indices in rows.items()}

    def merge(self, other: "RowNeighbourhood") -> Self:
        return type(self)(self.origins | other.origins, self.weights | other.weights)


def _follow_step(
    graph: GraphData, step: KeyStep, rows: np.ndarray, cutoff: float
) -> tuple[np.ndarray, ...]:
    """Return the position in `rows`, the row, and a priority factor of each visible neighbour."""
    edges, nodes = graph.edge_types[step.edge_type], graph.node_types[step.table]
    assert isinstance(edges, ForeignKeyEdges)
    if step.is_up:
        owners = np.flatnonzero(edges.parents[rows] >= 0)
        if nodes.time is not None:
            owners = owners[nodes.time[edges.parents[rows[owners]]] <= cutoff]
        return owners, edges.parents[rows[owners]], np.full(len(owners), HOP_DECAY)
    children = edges.directions[0]
    _, starts, stops = children.get_edge_ranges(rows, np.full(len(rows), cutoff))
    starts = np.maximum(starts, stops - 1 - MAX_SCANNED_ROWS // len(rows))
    owners, positions = expand_ranges(starts, stops)
    targets = children.indices[positions]
    values = np.nan_to_num(nodes.attributes["values"][targets]).astype(float)
    squares = (values - values.sum(0) / max(len(values), 1)) ** 2
    rarity = (squares / squares.sum(0).clip(1e-30)).max(1, initial=0)
    return owners, targets, HOP_DECAY * np.maximum(1 / (stops[owners] - positions), rarity)


@dataclass(frozen=True)
class RowOccluder:
    """Scores the one example of `example` without each of its most relevant rows and columns."""

    labels: LabelInputs
    schemas: dict[str, NodeSchema]
    features: RowFeatures
    example: RowExamples
    inputs: RowInputs
    """The inputs of `example` in the whole database."""
    compute_scores: Callable[[RowInputs], Tensor]

    def find_neighbourhood(self, rows_per_hop: int) -> RowNeighbourhood:
        seed = TableRow(self.labels.table, int(self.example.index[0]))
        return RowNeighbourhood.from_seed(
            self.labels.graph, seed, self.inputs.time[0], rows_per_hop
        )

    def list_columns(self, neighbourhood: RowNeighbourhood) -> list[TableColumn]:
        """Return the columns whose aggregates and nearby features are furthest from typical."""
        totals, graph = defaultdict[TableColumn, float](float), self.labels.graph
        for name, value in zip(self._list_names(), self.inputs.aggregates[0], strict=True):
            totals[TableColumn(*name[:2])] += 1 if np.isnan(value) else abs(value)
        for table, rows in neighbourhood.group_by_table(graph).items():
            features = graph.node_types[table].features
            weights = np.array([neighbourhood.weights[TableRow(table, row)] for row in rows])
            sums = [weights @ abs(x[rows]) for x in (features.dense, features.sparse)]
            names = features.dense_columns + features.sparse_columns
            for column, value in zip(names, np.concatenate(sums), strict=True):
                totals[TableColumn(table, column)] += value
        return sorted(filter(totals.get, totals), key=lambda key: -totals[key])[:MAX_COLUMNS]

    def occlude(self, neighbourhood: RowNeighbourhood, items: Occlusions) -> Tensor:
        """Return the change in the scores when each of `items` is removed."""
        rows, nodes = neighbourhood.group_by_table(self.labels.graph), self.labels.graph.node_types
        widths = {
            name: data.features.dense.shape[1] + data.attributes["values"].shape[1]
            for name, data in nodes.items()
        }
        size = sum(len(rows[name]) * (OVERHEAD_VALUES_PER_ROW + widths[name]) for name in nodes)
        batch_size, changes = max(MAX_BATCH_VALUES // size, 1), []
        for start in range(0, max(len(items), 1), batch_size):
            scores = self._score_copies(rows, [None, *items[start : start + batch_size]])
            changes.append(scores[1:] - scores[0])
        return torch.cat(changes)

    def _list_names(self) -> list[FeatureName]:
        return self.features.aggregator.list_names(self.schemas, self.labels, self.example)

    def _score_copies(self, rows: dict[str, np.ndarray], items: Occlusions) -> Tensor:
        """Score one copy of `rows` for each of `items`. The first copy is intact."""
        table, count = self.labels.table, len(items)
        graph = GraphData(dict(self._copy_nodes(rows, items)), dict(self._copy_edges(rows, items)))
        example = self.features.limit_staleness(self.labels.graph, self.example)
        index = _index_copies(rows[table], self.example.index, count)
        examples = replace(example.select(np.zeros(count, int)), index=index)
        known = self.labels.known
        if known is not None and known.index is not None:
            positions = np.flatnonzero(np.isin(known.index, rows[table]))
            index = _index_copies(rows[table], known.index[positions], count)
            tiled = np.tile(positions, count)
            time = None if known.time is None else known.time[tiled]
            known = Examples("node", [target[tiled] for target in known.targets], None, index, time)
        labels = replace(self.labels, graph=graph, known=known)
        features = replace(self.features, max_staleness=sys.float_info.max)  # Already applied.
        inputs = features.transform(labels, examples, self.inputs.device)
        # The copies lack some rows of hubs, so their changes are applied to the true aggregates.
        x, exact = inputs.aggregates, self.inputs.aggregates
        x = np.where(np.isnan(x[0]), exact, exact + (x - x[0]))
        names = [TableColumn(*name[:2]) for name in self._list_names()]
        for copy, item in enumerate(items):
            if isinstance(item, TableColumn):
                x[copy, [name == item for name in names]] = 0  # The mean in training.
        return self.compute_scores(replace(inputs, aggregates=x))

    def _copy_nodes(
        self, rows: dict[str, np.ndarray], items: Occlusions
    ) -> Iterator[tuple[str, NodeData]]:
        for table, nodes in self.labels.graph.node_types.items():
            index = np.tile(rows[table], len(items))
            if table != self.labels.table:  # Only the entities' ids are read, and text is costly.
                nodes = replace(nodes, ids=NodeIds(pl.repeat(None, len(nodes), eager=True)))
            nodes = nodes[index]
            columns = [
                item.column if isinstance(item, TableColumn) and item.table == table else None
                for item in items
            ]
            copies = np.arange(len(items)).repeat(len(rows[table]))
            for position, encoder in enumerate(self.schemas[table].dates):
                is_removed = np.array([column == encoder.column for column in columns])
                nodes.attributes["dates"][is_removed[copies], position] = np.nan
            yield table, occlude_columns(nodes, columns, copies)

    def _copy_edges(self, rows: dict[str, np.ndarray], items: Occlusions) -> Iterator[tuple]:
        """Yield the foreign keys among the copies, except those from and to a removed row."""
        count = len(items)
        for (child, key, parent), edges in self.labels.graph.edge_types.items():
            assert isinstance(edges, ForeignKeyEdges)
            targets, index = edges.parents[rows[child]], np.tile(rows[child], count)
            parents = _index_copies(rows[parent], targets, count).reshape(count, -1)
            parents[:, ~np.isin(targets, rows[parent])] = -1
            for copy, item in enumerate(items):
                if isinstance(item, TableRow):
                    parents[copy, (rows[child] == item.row) & (item.table == child)] = -1
                    parents[copy, (targets == item.row) & (item.table == parent)] = -1
            yield (
                (child, key, parent),
                ForeignKeyEdges(
                    EdgeSchema(),
                    NO_EDGES,
                    (len(index), count * len(rows[parent])),
                    parents=parents.ravel().astype(np.int32),
                    child_time=None if edges.child_time is None else edges.child_time[index],
                    child_hashes=None if edges.child_hashes is None else edges.child_hashes[index],
                ),
            )


def _index_copies(rows: np.ndarray, selected: np.ndarray, count: int) -> np.ndarray:
    """Return the index of each of `selected` in each of `count` copies of the sorted `rows`."""
    return (rows.searchsorted(selected) + len(rows) * np.arange(count)[:, None]).ravel()
