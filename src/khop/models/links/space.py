"""The encoding of links as triples, and of ranking queries.

Links are int64 arrays of shape [3, count]: head, relation, tail. A query is a head and a relation,
and its candidates are the possible tails. Relation r + num_relations is the inverse of relation r.
Undirected links have one relation, which is its own inverse.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from khop.data.edges import EdgeRows
from khop.data.graph_data import GraphData
from khop.errors import DataError


def unique_sorted(values: np.ndarray) -> np.ndarray:
    """Return the sorted unique `values`, many times faster than the hash-based `np.unique`."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


@dataclass(frozen=True)
class LinkSpace:
    """Nodes are numbered as in `GraphData.to_homogeneous(padding=1)`. The last node, which has no
    edges and no features, represents every unknown id."""

    num_nodes: int
    sources: range
    targets: range
    num_relations: int
    is_ordered: bool
    ranks_heads: bool
    """Whether the metrics also rank each link's head, given its tail."""

    @classmethod
    def from_graph(cls, graph: GraphData) -> Self:
        edges, num_nodes = graph.edges, sum(map(len, graph.node_types.values()))
        num_relations = max(1, len(edges.schema.relations))
        if 2 * num_relations * (num_nodes + 1) ** 2 >= 2**63:
            raise DataError(f"Too many relations for {num_nodes:,} nodes. Merge rare relations.")
        is_ordered = edges.is_bipartite or edges.schema.is_directed
        ranks_heads = not is_ordered or (bool(edges.schema.relations) and not edges.is_bipartite)
        sources, targets = range(edges.shape[0]), range(num_nodes - edges.shape[1], num_nodes)
        return cls(num_nodes + 1, sources, targets, num_relations, is_ordered, ranks_heads)

    @property
    def is_bipartite(self) -> bool:
        return self.sources != self.targets

    @property
    def num_query_types(self) -> int:
        """The number of relations, including the inverse ones."""
        return 2 * self.num_relations if self.is_ordered else 1

    def get_candidates(self, relation: int) -> range:
        return self.targets if relation < self.num_relations else self.sources

    def to_links(self, rows: EdgeRows) -> np.ndarray:
        """Convert `rows` to links. An undirected link has the smaller node index as its head."""
        index = rows.edge_index
        head, tail = index if self.is_ordered else (index.min(0), index.max(0))
        relation = np.zeros_like(head) if rows.relation is None else rows.relation
        return np.stack([head, relation, tail], dtype=np.int64)

    def invert(self, links: np.ndarray) -> np.ndarray:
        inverse_relations = (links[1] + self.num_relations) % self.num_query_types
        return np.stack([links[2], inverse_relations, links[0]])

    def add_inverses(self, links: np.ndarray) -> np.ndarray:
        return np.hstack([links, self.invert(links)])

    def get_query_keys(self, links: np.ndarray) -> np.ndarray:
        return links[0] * self.num_query_types + links[1]

    def get_link_keys(self, links: np.ndarray) -> np.ndarray:
        """Return an integer key for each of `links` that sorts by query and then by tail."""
        return self.get_query_keys(links) * self.num_nodes + links[2]

    def deduplicate(self, links: np.ndarray) -> np.ndarray:
        """Return `links` sorted, without duplicates and self-loops."""
        keys = unique_sorted(self.get_link_keys(links)[links[0] != links[2]])
        query_keys, tails = np.divmod(keys, self.num_nodes)
        return np.stack([*np.divmod(query_keys, self.num_query_types), tails])


class KnownLinks:
    """The links that filtered ranking excludes from the candidates."""

    def __init__(self, space: LinkSpace, links: np.ndarray) -> None:
        self._space, self._keys = space, np.sort(space.get_link_keys(space.add_inverses(links)))

    def mask_scores(self, scores: np.ndarray, queries: np.ndarray, candidates: range) -> None:
        """Set the scores of each query's known tails, and of its own head, to -∞."""
        num_nodes = self._space.num_nodes
        first_keys = self._space.get_query_keys(queries) * num_nodes
        start, stop = self._keys.searchsorted([first_keys, first_keys + num_nodes])
        rows = np.arange(len(start)).repeat(stop - start)
        positions = np.arange(len(rows)) + (stop - (stop - start).cumsum())[rows]
        scores[rows, self._keys[positions] % num_nodes - candidates.start] = -np.inf
        rows = np.flatnonzero((queries[0] >= candidates.start) & (queries[0] < candidates.stop))
        scores[rows, queries[0, rows] - candidates.start] = -np.inf
