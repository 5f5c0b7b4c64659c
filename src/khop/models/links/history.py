"""The inputs of a link model. Held-out links are removed here, so no model can see them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import torch
from scipy.sparse import csr_array

from khop.data.graph_data import EdgeData, GraphData
from khop.graph import Graph
from khop.models.config import ModelConfig
from khop.models.links.space import LinkSpace
from khop.models.loaders import FullBatchLoader, NodeLoader, SampledLoader
from khop.models.node_vocabulary import NodeVocabulary


class LinkHistory:
    """All nodes of a homogeneous `graph`, with the edge rows in `mask`, by default all."""

    def __init__(
        self,
        graph: GraphData,
        space: LinkSpace,
        vocabulary: NodeVocabulary,
        device: torch.device,
        mask: np.ndarray | bool = True,
    ) -> None:
        self.space, self.vocabulary, self.device = space, vocabulary, device
        edges, is_dislike = graph.edges, graph.edges.is_dislike
        self.dislikes = space.deduplicate(space.to_links(edges.rows[mask & is_dislike]))
        if not (mask := mask & edges.rows.is_valid & ~is_dislike).all():
            edges = replace(edges, rows=edges.rows[mask])
        self.graph, self.schema = graph.with_edges(edges), edges.schema
        self.all_rows = graph.edges.rows  # Including dislikes, and rows outside `mask`.
        self.events, self.times = space.to_links(edges.rows), edges.rows.time
        if self.times is not None:  # A link counts once for each distinct time.
            columns = {"link": space.get_link_keys(self.events), "time": self.times}
            is_first = pl.DataFrame(columns).to_struct().is_first_distinct().to_numpy()
            self.events, self.times = self.events[:, is_first], self.times[is_first]
        self.links = space.deduplicate(self.events)

    @classmethod
    def from_graph(cls, graph: GraphData, vocabulary: NodeVocabulary, device: torch.device) -> Self:
        """Create the history of all edges of a homogeneous or bipartite `graph`."""
        return cls(graph.to_homogeneous(padding=1), LinkSpace.from_graph(graph), vocabulary, device)

    def get_loader(self, config: ModelConfig) -> NodeLoader:
        return self.sampled_loader if config.fanout else self.full_batch_loader

    @cached_property
    def full_batch_loader(self) -> FullBatchLoader:
        return FullBatchLoader(self._message_graph, self.device, self.vocabulary)

    @cached_property
    def sampled_loader(self) -> SampledLoader:
        return SampledLoader(self._message_graph, self.device)

    @cached_property
    def _message_graph(self) -> GraphData:
        """The graph without the edge multiplicity feature, which lowers a GCN's accuracy."""
        edges = self.graph.edges
        if self.schema.max_count == 1 or edges.features is None:
            return self.graph
        features = edges.features[:, :-1].copy() if edges.features.shape[1] > 1 else None
        schema = replace(self.schema, max_count=1)
        return self.graph.with_edges(EdgeData.from_graph(schema, edges.graph, features))

    @cached_property
    def supervision_edges(self) -> np.ndarray:
        """The training links, ordered by first occurrence if they have times."""
        space, links = self.space, self.links
        if self.times is not None:
            events = self.events[:, np.lexsort([space.get_link_keys(self.events), self.times])]
            links = events[:, np.sort(np.unique(space.get_link_keys(events), return_index=True)[1])]
            links = links[:, links[0] != links[2]]
        if not space.is_bipartite:
            links = np.dstack([links, space.invert(links)]).reshape(3, -1)
        return links

    @cached_property
    def vocabulary_indices(self) -> np.ndarray:
        return self.vocabulary.get_indices(self.graph)

    @cached_property
    def undirected(self) -> Graph:
        """The weighted graph without directions and relations."""
        edges = self.graph.edges
        if self.schema.is_directed or self.schema.relations:
            rows = replace(edges.rows, relation=None, features=None)
            schema = replace(self.schema, is_directed=False, relations=[])
            edges = replace(edges, schema=schema, rows=rows)
        return edges.graph

    @property
    def is_weighted(self) -> bool:
        """Whether the links have a weight column or a multiplicity above 1."""
        return bool(self.schema.weight) or self.schema.max_count > 1

    @cached_property
    def weighted_adjacency(self) -> csr_array:
        """The adjacency with values log₂(1 + weight ÷ median weight), and -1 for a dislike."""
        graph, size = self.undirected, self.space.num_nodes
        assert graph.weight is not None
        source, target = graph.source.numpy(), graph.target.numpy()
        values = np.log2(1 + graph.weight.numpy()) * (source != target)
        adjacency = to_adjacency([source, target], size, values)
        adjacency.eliminate_zeros()
        if self.dislikes.size:
            adjacency -= to_adjacency(self.space.add_inverses(self.dislikes)[::2], size).sign()
        return adjacency

    @cached_property
    def adjacency(self) -> csr_array:
        """The symmetric, binary adjacency matrix."""
        return to_adjacency(self.space.add_inverses(self.links)[::2], self.space.num_nodes).sign()

    def compute_time_decay(self, half_life: float) -> np.ndarray:
        """Return the exponential decay weight of each of `events`, which is 1 for the latest."""
        assert self.times is not None
        return 0.5 ** ((self.times.max(initial=-np.inf) - self.times) / half_life)

    @cached_property
    def has_link(self) -> np.ndarray:
        return np.bincount(self.links[::2].ravel(), minlength=self.space.num_nodes) > 0

    @cached_property
    def degree(self) -> np.ndarray:
        return np.diff(self.adjacency.indptr)


def to_adjacency(
    edge_index: Iterable[np.ndarray], size: int, weight: np.ndarray | float = 1.0
) -> csr_array:
    """Convert `edge_index` to a CSR matrix, summing the `weight` of duplicate edges."""
    row, column = (nodes.astype(np.int32) for nodes in edge_index)
    return csr_array((np.broadcast_to(np.float32(weight), row.shape), (row, column)), (size, size))
