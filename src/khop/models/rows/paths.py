"""Paths of foreign keys, and the rows that they reach."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from khop.data.graph_data import EdgeType, GraphData
from khop.data.rows.graph import ForeignKeyEdges
from khop.kernels.cpu.window_aggregates import Events, sort_groups
from khop.utils.state import Serializable

MAX_LATEST_ROWS = 8  # The rows that are followed among those that share the latest time.
MAX_CACHED_EVENTS = 10_000_000


@dataclass(frozen=True)
class KeyStep(Serializable):
    """One foreign key, followed from a row to its parent or to its children."""

    child: Annotated[str, "child"]
    key: Annotated[str, "key"]
    parent: Annotated[str, "parent"]
    is_up: Annotated[bool, "is_up"]

    @property
    def edge_type(self) -> EdgeType:
        return self.child, self.key, self.parent

    @property
    def table(self) -> str:
        """The table that this step arrives at."""
        return self.parent if self.is_up else self.child


KeyPath = tuple[KeyStep, ...]


def extend_path(graph: GraphData, root: str, path: KeyPath, directions: str) -> Iterator[KeyPath]:
    """Yield each extension of `path` by `directions`, in which "u" is up and "d" is down.

    No path goes down a key and up the same key, which would only return to the same row.
    """
    if not directions:
        yield path
        return
    table, is_up = path[-1].table if path else root, directions[0] == "u"
    for edge_type in sorted(graph.edge_types):
        is_return = is_up and path and not path[-1].is_up and path[-1].edge_type == edge_type
        if edge_type[0 if is_up else 2] == table and not is_return:
            yield from extend_path(graph, root, (*path, KeyStep(*edge_type, is_up)), directions[1:])


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the range, and the position, of every element of the ranges."""
    counts = stops - starts
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners)) + (stops - counts.cumsum()).repeat(counts)


class PathIndex:
    """Follows paths in one graph. Small event lists are cached."""

    def __init__(self, graph: GraphData) -> None:
        self.graph = graph
        self._events: dict[KeyPath, Events] = {}

    def get_events(self, path: KeyPath) -> Events:
        """Return the rows that `path`, which starts downward, reaches from each row.

        An event's time is the latest on its path, since all of those rows must be visible.
        """
        if path in self._events:
            return self._events[path]
        step, edges = path[-1], self._get_edges(path[-1])
        if len(path) == 1:
            children = edges.directions[0]
            time = np.full(children.num_edges, -np.inf) if children.time is None else children.time
            return Events(children.indptr, children.indices, time)
        previous = self.get_events(path[:-1])
        if step.is_up:
            rows = edges.parents[previous.rows]
            counts, rows = rows >= 0, rows[rows >= 0]
        else:
            indptr, indices, _ = self.get_events((step,))
            starts, stops = indptr[previous.rows], indptr[previous.rows + 1]
            counts, rows = stops - starts, indices[expand_ranges(starts, stops)[1]]
        indptr = np.append(0, counts.cumsum())[previous.indptr]
        events = Events(indptr, rows, previous.time.repeat(counts))
        if (row_time := self.graph.node_types[step.table].time) is not None:
            np.maximum(events.time, row_time[rows], out=events.time)
            sort_groups(events)
        if len(rows) + sum(len(item.rows) for item in self._events.values()) < MAX_CACHED_EVENTS:
            self._events[path] = events
        return events

    def follow(
        self, table: str, path: KeyPath, rows: np.ndarray, cutoffs: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return pairs of an example and a visible row that `path` reaches from the example's row.

        A downward step takes only the children with the latest visible time.
        """

        def keep_visible(table: str, examples: np.ndarray, rows: np.ndarray) -> Any:
            is_visible, time = rows >= 0, self.graph.node_types[table].time
            if time is not None:
                is_visible[is_visible] = time[rows[is_visible]] <= cutoffs[examples[is_visible]]
            return examples[is_visible], rows[is_visible]

        examples, rows = keep_visible(table, np.arange(len(rows)), rows)
        for step in path:
            if step.is_up:
                parents = self._get_edges(step).parents[rows]
                examples, rows = keep_visible(step.table, examples, parents)
                continue
            children = self._get_edges(step).directions[0]
            _, starts, stops = children.get_edge_ranges(rows, cutoffs[examples])
            owners, positions = expand_ranges(np.maximum(starts, stops - MAX_LATEST_ROWS), stops)
            if children.time is not None:
                is_latest = children.time[positions] == children.time[stops[owners] - 1]
                owners, positions = owners[is_latest], positions[is_latest]
            examples, rows = examples[owners], children.indices[positions]
        return examples, rows

    def _get_edges(self, step: KeyStep) -> ForeignKeyEdges:
        edges = self.graph.edge_types[step.edge_type]
        assert isinstance(edges, ForeignKeyEdges)
        return edges
