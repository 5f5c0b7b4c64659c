"""The rows of an edge table as arrays, and merging them so that each edge appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from khop.errors import DataError
from khop.graph import Graph

# Below both limits, edge multiplicity is too rare to be a useful feature, and slows training.
MIN_REPEATED_FRACTION = 0.001
MIN_LARGEST_COUNT = 5


@dataclass(frozen=True)
class EdgeRows:
    """Arrays with one entry for each row of the edge table."""

    edge_index: np.ndarray  # [2, rows]; -1 for a node that was dropped.
    weight: np.ndarray | None = None
    relation: np.ndarray | None = None
    features: np.ndarray | None = None
    time: np.ndarray | None = None

    def __len__(self) -> int:
        return self.edge_index.shape[1]

    def __getitem__(self, rows: np.ndarray) -> Self:
        columns = {name: values[rows] for name, values in self.columns.items()}
        return type(self)(self.edge_index[:, rows], **columns)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        names = "weight", "relation", "features", "time"
        return {name: values for name in names if (values := getattr(self, name)) is not None}

    @property
    def is_valid(self) -> np.ndarray:
        """A mask of the rows in which neither endpoint was dropped."""
        return self.edge_index.min(0) >= 0

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        columns = {n: np.concatenate([c.columns[n] for c in chunks]) for n in chunks[0].columns}
        return cls(np.hstack([chunk.edge_index for chunk in chunks]), **columns)


NO_EDGES = EdgeRows(np.empty((2, 0), np.int32))


@dataclass(frozen=True)
class RepeatCounts:
    """The multiplicity of each edge that occurs in several rows with the same direction."""

    edge_ids: np.ndarray  # Sorted, as int64.
    counts: np.ndarray  # int64

    def choose_max_count(self, num_edges: int) -> int:
        """Return the largest count, or 1 if counts are too uniform or rare to be a feature."""
        largest, num_repeated = int(self.counts.max(initial=1)), len(self.counts)
        is_constant = num_repeated == num_edges and bool((self.counts == largest).all())
        is_rare = num_repeated < MIN_REPEATED_FRACTION * num_edges and largest < MIN_LARGEST_COUNT
        return 1 if is_constant or is_rare else largest

    def encode(
        self, edges: range, max_count: int, features: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the counts of `edges` clipped to `max_count`, and `features` with log counts."""
        selected = slice(*self.edge_ids.searchsorted([edges.start, edges.stop]))
        counts = np.ones(len(edges), np.float32)
        counts[self.edge_ids[selected] - edges.start] = self.counts[selected].clip(1, max_count)
        column = np.log(counts)[:, None]
        return counts, column if features is None else np.hstack([features, column])


@dataclass(frozen=True)
class MergedEdges:
    """Distinct edges, sorted by target, source and relation."""

    num_nodes: int
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray | None
    relation: np.ndarray | None
    features: np.ndarray | None
    repeat_counts: RepeatCounts

    @property
    def median_weight(self) -> float:
        """The lower median of the positive weights, or 1 if there are none."""
        if self.weight is None or not self.weight.any():
            return 1.0
        return float(np.quantile(self.weight[self.weight > 0], 0.5, method="lower"))

    def encode(
        self, max_count: int, sizes: np.ndarray | None = None
    ) -> tuple[Graph, np.ndarray | None]:
        """Return the graph, batched if `sizes` is given, and its edge features.

        If `max_count` > 1, repeat counts are the last feature, and also the default weights.
        """
        weight, features, edges = self.weight, self.features, range(len(self.source))
        if max_count > 1:
            counts, features = self.repeat_counts.encode(edges, max_count, features)
            weight = counts if weight is None else weight
        arguments = self.source, self.target, weight, self.num_nodes
        return Graph(*arguments, relation=self.relation, sizes=sizes), features


def merge_edges(rows: EdgeRows, num_nodes: int, is_directed: bool) -> MergedEdges:
    """Coalesce `rows`, adding reverse edges unless `is_directed`. Drop rows with index -1.

    Duplicates' weights and counts are summed, and two reverse edges keep the larger sum. Features
    are averaged. The order of the result does not depend on the order of the rows.
    """
    if rows.edge_index.min(initial=0) < 0:
        rows = rows[rows.is_valid]
    weight, relation, features = rows.weight, rows.relation, rows.features
    node_bits = num_nodes.bit_length()
    relation_bits = 0 if relation is None else int(relation.max(initial=0)).bit_length()
    if 2 * node_bits + relation_bits > 63:
        raise DataError(f"There are too many relations for {num_nodes:,} nodes. Merge rare ones.")

    # One integer per edge and direction, because sorting integers is several times faster.
    keys = rows.edge_index[::-1][: 1 if is_directed else 2].astype(np.int64)
    keys <<= node_bits
    keys |= rows.edge_index[: len(keys)]
    if relation is not None:
        keys <<= relation_bits
        keys |= relation

    if weight is None and features is None:
        keys, repeated, counts = _deduplicate_keys(keys)
    else:
        keys, edge_ids = np.unique(keys, return_inverse=True)  # [directions, rows]
        counts = np.max([np.bincount(ids, minlength=len(keys)) for ids in edge_ids], axis=0)
        counts = counts[repeated := np.flatnonzero(counts > 1)]
        if weight is not None:
            sums = [np.bincount(ids, weight, len(keys)) for ids in edge_ids]
            weight = np.max(sums, axis=0).astype(np.float32)
        if features is not None:
            row = np.tile(np.arange(len(rows)), len(edge_ids))
            entries = np.ones(len(row)), (edge_ids.ravel(), row)
            incidence = sparse.csr_array(entries, (len(keys), len(rows)))
            features = (incidence @ features / incidence.sum(axis=1)[:, None]).astype(np.float32)

    if relation is not None:
        relation = (keys & ((1 << relation_bits) - 1)).astype(np.int32)
        keys >>= relation_bits
    source, target = np.empty((2, len(keys)), dtype=np.int32)
    np.bitwise_and(keys, (1 << node_bits) - 1, out=source, casting="unsafe")
    np.right_shift(keys, node_bits, out=target, casting="unsafe")
    if not is_directed:  # A table that lists both directions may list each self-loop twice.
        counts = np.where(source[repeated] == target[repeated], (counts + 1) // 2, counts)
    repeat_counts = RepeatCounts(repeated[counts > 1], counts[counts > 1])
    return MergedEdges(num_nodes, source, target, weight, relation, features, repeat_counts)


def _deduplicate_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort `keys` of shape [directions, rows] in place.

    Returns the distinct keys, the indices of those that repeat within a direction, and their
    counts in the more frequent direction.
    """
    tagged_keys = keys.view(np.uint64)
    tagged_keys <<= 1
    tagged_keys[1:] |= 1  # The low bit distinguishes a reverse edge from a duplicate.
    tagged_keys = tagged_keys.ravel()
    tagged_keys.sort()
    duplicate_keys = tagged_keys[1:][tagged_keys[1:] == tagged_keys[:-1]]
    repeat_keys, counts = np.unique(duplicate_keys, return_counts=True)
    tagged_keys >>= 1
    is_first = np.ones(len(tagged_keys), dtype=bool)
    np.not_equal(tagged_keys[1:], tagged_keys[:-1], out=is_first[1:])
    distinct = tagged_keys[is_first]
    repeated, starts = np.unique(distinct.searchsorted(repeat_keys >> 1), return_index=True)
    return distinct.view(np.int64), repeated, np.maximum.reduceat(counts, starts) + 1
