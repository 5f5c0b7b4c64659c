"""Deterministic sampling along foreign keys, limited to the rows visible at each seed's cutoff.

A sample is a layered graph. Each hop has a few sets of nodes, and a node is a distinct pair of a
row and a cutoff, so seeds with the same cutoff share their common neighbours.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from khop.kernels.cpu.neighbor_sampling import relabel_keys
from khop.sampling.adjacency import Adjacency, Times, clamp_fanout

KeyName = tuple[str, str, str]
"""A foreign key, as (child table, name, parent table)."""


class NodeSet(NamedTuple):
    """The rows of `table` at distance `hop` from the seeds."""

    hop: int
    table: str
    child_key: KeyName | None = None
    """The key by which they were reached as children. Following it would return to the origin."""


class SamplingStep(NamedTuple):
    """An edge type: from `origin` to its children by `child_key`, then to their parents by
    `parent_key`. A step through a junction table has both keys, and any other step has one."""

    origin: NodeSet
    child_key: KeyName | None
    parent_key: KeyName | None

    @property
    def destination(self) -> NodeSet:
        if self.parent_key:
            return NodeSet(self.origin.hop + 1, self.parent_key[2])
        assert self.child_key
        return NodeSet(self.origin.hop + 1, self.child_key[0], self.child_key)


def list_key_steps(
    origin: NodeSet, keys: Sequence[KeyName], junctions: Collection[str]
) -> Iterator[SamplingStep]:
    """Yield the steps from `origin`: to its parents, then to its children."""
    for key in keys:
        if key[0] == origin.table and key != origin.child_key:
            yield SamplingStep(origin, None, key)
    for key in keys:
        if key[2] == origin.table and key[0] in junctions:
            other_keys = (other for other in keys if other[0] == key[0] and other != key)
            yield from (SamplingStep(origin, key, other) for other in other_keys)
        elif key[2] == origin.table:
            yield SamplingStep(origin, key, None)


class TimedRows(NamedTuple):
    rows: np.ndarray
    cutoffs: np.ndarray


class StepEdges(NamedTuple):
    """A CSR matrix with a row for each node of a step's origin."""

    indptr: np.ndarray
    indices: np.ndarray
    """Positions in the step's destination."""
    degrees: np.ndarray
    """Each origin node's number of visible neighbours, before the fanout applies."""


class TemporalSample(NamedTuple):
    nodes: dict[NodeSet, TimedRows]
    edges: dict[SamplingStep, StepEdges]


@dataclass(frozen=True)
class TemporalSampler:
    times: Mapping[str, Times]
    """By table, the time from which each row is visible, or None if all always are."""
    parents: Mapping[KeyName, np.ndarray]
    """By key, each child's parent, or -1."""
    children: Mapping[KeyName, Adjacency]
    """By key, each parent's children in order of time."""

    def sample(
        self, table: str, seeds: TimedRows, steps: Sequence[SamplingStep], fanout: Sequence[int]
    ) -> TemporalSample:
        """Follow `steps` from `seeds`, taking the latest `fanout[hop]` children of each node."""
        cutoffs, seed_cutoff_ids = np.unique(seeds.cutoffs, return_inverse=True)
        nodes, edges = {NodeSet(0, table): seeds}, {}
        cutoff_ids = {NodeSet(0, table): seed_cutoff_ids}
        for destination in sorted(dict.fromkeys(s.destination for s in steps), key=lambda s: s.hop):
            node_keys, size = np.empty(0, np.int64), 0
            for step in (step for step in steps if step.destination == destination):
                origin = nodes[step.origin]
                indptr, rows, degrees = self._follow_step(step, origin, fanout[step.origin.hop])
                new_keys = rows * np.int64(len(cutoffs))
                new_keys += cutoff_ids[step.origin].repeat(np.diff(indptr))
                size = max(size, int(new_keys.max(initial=0)) + 1)
                node_keys, indices = relabel_keys(node_keys, new_keys, size)
                edges[step] = StepEdges(indptr, indices, degrees)
            rows, cutoff_ids[destination] = np.divmod(node_keys, max(len(cutoffs), 1))
            nodes[destination] = TimedRows(rows, cutoffs[cutoff_ids[destination]])
        return TemporalSample(nodes, edges)

    def is_visible(self, table: str, rows: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows` that are not -1 and not later than their `cutoffs`."""
        mask, time = rows >= 0, self.times[table]
        return mask & (time[rows] <= cutoffs) if time is not None and len(time) else mask

    def _follow_step(self, step: SamplingStep, origin: TimedRows, fanout: int) -> StepEdges:
        """Return the edges of `step`, with rows of the destination's table as `indices`."""
        rows, cutoffs = origin
        if step.child_key:
            children = self.children[step.child_key]
            _, starts, stops = children.get_edge_ranges(rows, cutoffs)
            degrees = stops - starts
            counts = np.minimum(degrees, clamp_fanout(fanout))
            indptr = np.append(0, counts.cumsum())
            rows = children.indices[np.arange(indptr[-1]) + (stops - indptr[1:]).repeat(counts)]
            if not step.parent_key:
                return StepEdges(indptr, rows, degrees)
            cutoffs = cutoffs.repeat(counts)
        assert step.parent_key
        child_table, _, parent_table = step.parent_key
        parents = self.parents[step.parent_key][rows]
        is_kept = self.is_visible(parent_table, parents, cutoffs)
        if not step.origin.hop:  # A seed may be later than its cutoff, which hides its keys.
            is_kept &= self.is_visible(child_table, rows, cutoffs)
        kept_counts = np.append(0, is_kept.cumsum())
        if step.child_key:
            return StepEdges(kept_counts[indptr], parents[is_kept], degrees)
        return StepEdges(kept_counts, parents[is_kept], is_kept)
