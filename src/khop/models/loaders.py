"""Loaders, which turn a `GraphData` into batches for a `NodeNetwork`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from khop import ops
from khop.data.graph_data import GraphData
from khop.data.splits import rank_ids
from khop.errors import OptionError
from khop.graph import Graph, IndexedRows, SparseMatrix
from khop.graph.devices import CPU, to_device
from khop.models.config import ModelConfig
from khop.models.node_network import InputShape, NodeBatch, NodeFeatures, NodeNetwork, diffuse
from khop.models.node_vocabulary import NodeVocabulary
from khop.ops.linear import to_dense
from khop.sampling.adjacency import Adjacency
from khop.sampling.layerwise import run_layerwise, split_nodes_by_degree
from khop.sampling.neighbor_sampler import NeighborSampler

HIGH_DIMENSION = 256
MAX_WEIGHT_SAMPLE_SIZE, MAX_WEIGHT_VARIANCE_RATIO = 1 << 16, 2.0
NodePredicate = Callable[[np.ndarray], np.ndarray]
"""Maps node indices to a boolean mask."""
LabelFeatureFunction = Callable[[np.ndarray], Tensor]
"""Maps node indices to their known labels as input features."""


class Subgraph(NamedTuple):
    graph: Graph | Sequence[Graph]
    nodes: np.ndarray
    """The input nodes."""
    output_index: Tensor | None


class NodeLoader(ABC):
    directions: Sequence[Any]
    """The incoming edges and, if the graph is directed, the outgoing edges."""
    num_structural_features: int
    """The number of structural features for each direction."""

    def __init__(self, graph: GraphData, device: torch.device) -> None:
        self.graph, self.device, self.num_nodes = graph, device, len(graph.nodes)
        features = graph.nodes.features
        self.dense, self.sparse = torch.as_tensor(features.dense), features.sparse
        self.is_featureless = not features.width

    @property
    def is_high_dimensional(self) -> bool:
        """Whether there are enough features for a network to memorize the training rows."""
        return self.dense.shape[1] >= HIGH_DIMENSION or self.sparse.shape[1] > 0

    @cached_property
    def edge_attr(self) -> Tensor | None:
        return to_device(self.graph.edges.features, CPU)

    def check_has_features(self, remedy: str) -> None:
        if self.is_featureless:
            raise OptionError(f"Sampled training needs node features. Add them, or {remedy}.")

    def get_input_shape(self, config: ModelConfig) -> InputShape:
        schema = self.graph.edges.schema
        structure = config.structure * self.num_structural_features * len(self.directions)
        node_features = self.dense.shape[1] + structure, self.sparse.shape[1]
        if config.is_mlp:
            return InputShape(*node_features, 0, 0, False)
        edge_features = 0 if self.edge_attr is None else self.edge_attr.shape[1]
        return InputShape(*node_features, edge_features, len(schema.relations), schema.is_directed)

    def fit_scaler(self, network: NodeNetwork) -> None:  # noqa: B027
        """Set the `mean` and `scale` of a new network."""

    @abstractmethod
    def sample(
        self, config: ModelConfig, seeds: Any = None, seed: int = 0, excluded_edges: Any = None
    ) -> Subgraph:
        """Return the subgraph that is required to compute the outputs of the nodes `seeds`."""

    @abstractmethod
    def collate(
        self, network: NodeNetwork, subgraph: Subgraph, labels: LabelFeatureFunction | None = None
    ) -> NodeBatch:
        """Gather the features of `subgraph` into a batch on the device."""

    @abstractmethod
    def predict(
        self,
        network: NodeNetwork,
        nodes: np.ndarray | None = None,
        labels: LabelFeatureFunction | None = None,
        hidden: bool = False,
    ) -> Tensor:
        """Return the outputs of `network` for `nodes` (default: all), using every neighbour."""

    @abstractmethod
    def get_degrees(self, nodes: np.ndarray) -> np.ndarray:
        """Return the degrees of `nodes`, with shape [nodes, directions]."""

    @abstractmethod
    def compute_reachable_mask(self, is_source: NodePredicate, nodes: np.ndarray) -> np.ndarray:
        """Return a mask of the `nodes` within a few hops of a node that satisfies `is_source`."""

    @abstractmethod
    def assign_folds(self, is_labelled: NodePredicate) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps nodes to cross-fitting folds, or to -1 if unlabelled."""


class FullBatchLoader(NodeLoader):
    """Every batch is the whole graph. Without features, the inputs are the neighbours' ids."""

    directions: list[Graph]
    num_structural_features = 3
    NUM_FOLDS, MAX_REACHABLE_HOPS = 5, 3

    def __init__(
        self, graph: GraphData, device: torch.device, vocabulary: NodeVocabulary | None = None
    ) -> None:
        super().__init__(graph, device)
        if vocabulary and self.is_featureless:
            self.sparse = vocabulary.encode_neighbour_ids(graph)
        self.sparse = normalize_rows(self.sparse)
        self.directions = list_directions(graph)
        self._all_nodes = np.arange(self.num_nodes)
        self._standardized: WeakKeyDictionary[NodeNetwork, Tensor] = WeakKeyDictionary()

    @cached_property
    def structure(self) -> Tensor:
        """Log degree, its mean over neighbours, and log PageRank relative to its mean."""
        columns = []
        for graph in self.directions:
            degree = graph.in_degree.float().log1p()
            pagerank = (ops.pagerank(graph) * graph.num_nodes).float().log()
            columns += [degree, ops.aggregate(graph, degree[:, None], "mean")[:, 0], pagerank]
        return torch.stack(columns, 1)

    def fit_scaler(self, network: NodeNetwork) -> None:
        network.mean = self._get_dense_features(network.config).mean(0)
        if network.config.structure:
            variance = (self.structure - self.structure.mean(0)).square().mean(0)
            network.scale[self.dense.shape[1] :] = variance.sqrt().clamp(min=0.1)

    def sample(
        self, config: ModelConfig, seeds: Any = None, seed: int = 0, excluded_edges: Any = None
    ) -> Subgraph:
        graph = self._edgeless_graph if config.is_mlp else self.directions[0]
        return Subgraph(graph, self._all_nodes, to_device(seeds, self.device))

    def collate(
        self, network: NodeNetwork, subgraph: Subgraph, labels: LabelFeatureFunction | None = None
    ) -> NodeBatch:
        if (features := self._standardized.get(network)) is None:
            features = to_device(self._get_dense_features(network.config), self.device)
            features = (features - network.mean) / network.scale
        if network.training:  # Cached, because operators cache derived data by tensor identity.
            self._standardized[network] = features
        sparse, edge_attr = self._device_inputs
        label_features = to_device(labels and labels(subgraph.nodes), self.device)
        x = NodeFeatures(features, sparse, label_features)
        edge_attr = None if network.config.is_mlp else edge_attr
        return NodeBatch(subgraph.graph, x, edge_attr, subgraph.output_index, self.directions)

    def predict(
        self,
        network: NodeNetwork,
        nodes: np.ndarray | None = None,
        labels: LabelFeatureFunction | None = None,
        hidden: bool = False,
    ) -> Tensor:
        batch = self.collate(network, self.sample(network.config, nodes), labels)
        return network.forward_batch(batch, hidden)

    def get_degrees(self, nodes: np.ndarray) -> np.ndarray:
        return np.column_stack([graph.in_degree.numpy()[nodes] for graph in self.directions])

    def compute_reachable_mask(self, is_source: NodePredicate, nodes: np.ndarray) -> np.ndarray:
        is_reached = torch.from_numpy(is_source(self._all_nodes))[:, None]
        for _ in range(self.MAX_REACHABLE_HOPS * bool(is_reached.any())):
            is_reached = diffuse(self.directions, is_reached.float()) > 0
        return is_reached.numpy()[nodes, 0]

    def assign_folds(self, is_labelled: NodePredicate) -> Callable[[np.ndarray], np.ndarray]:
        folds, labelled = np.full(self.num_nodes, -1), np.flatnonzero(is_labelled(self._all_nodes))
        by_id = labelled[torch.from_numpy(self._id_ranks[labelled]).argsort().numpy()]
        folds[by_id] = np.arange(len(by_id)) % self.NUM_FOLDS
        return folds.take

    @cached_property
    def _id_ranks(self) -> np.ndarray:
        return rank_ids(self.graph.nodes.ids.to_series())

    @cached_property
    def _edgeless_graph(self) -> Graph:
        return Graph([], [], num_nodes=self.num_nodes)

    @cached_property
    def _device_inputs(self) -> tuple[SparseMatrix | None, Tensor | None]:
        sparse = SparseMatrix.from_scipy(self.sparse) if self.sparse.shape[1] else None
        return to_device(sparse, self.device), to_device(self.edge_attr, self.device)

    def _get_dense_features(self, config: ModelConfig) -> Tensor:
        return torch.cat([self.dense, self.structure], 1) if config.structure else self.dense


class SampledLoader(NodeLoader):
    """Reads only the neighbourhoods that a batch needs, so the graph may be memory-mapped."""

    directions: list[Adjacency]
    num_structural_features = 1
    NUM_FOLDS = 3  # Each fold requires one pass over the graph.

    def __init__(self, graph: GraphData, device: torch.device) -> None:
        super().__init__(graph, device)
        self.directions = graph.edges.directions

    @staticmethod
    def supports(config: ModelConfig, is_featureless: bool) -> bool:
        """Return whether this loader reproduces the results of a trained network."""
        uses_whole_graph = config.smoothing or config.structure or config.label_inputs
        is_local = config.layer_spec.is_local and not (is_featureless or uses_whole_graph)
        return bool(config.fanout) or is_local

    def sample(
        self, config: ModelConfig, seeds: Any = None, seed: int = 0, excluded_edges: Any = None
    ) -> Subgraph:
        directions = self._get_directions(config)
        sampler = NeighborSampler(directions, config.fanout, self._samples_by_weight)
        batch = sampler(seeds, seed, exclude=excluded_edges)
        has_duplicates = batch.blocks[-1].num_targets != len(seeds)
        return Subgraph(batch.blocks, batch.nodes.numpy(), batch.places if has_duplicates else None)

    def collate(
        self, network: NodeNetwork, subgraph: Subgraph, labels: LabelFeatureFunction | None = None
    ) -> NodeBatch:
        x = self._gather_features(network, subgraph.nodes, labels)
        edge_attr = None if network.config.is_mlp else self.edge_attr
        output_index = to_device(subgraph.output_index, self.device)
        return NodeBatch(subgraph.graph, x, edge_attr, output_index, ())

    def predict(
        self,
        network: NodeNetwork,
        nodes: np.ndarray | None = None,
        labels: LabelFeatureFunction | None = None,
        hidden: bool = False,
    ) -> Tensor:
        def read_features(input_nodes: np.ndarray) -> Any:
            return network.concatenate(self._gather_features(network, input_nodes, labels))

        directions = self._get_directions(network.config)
        edge_attr = None if network.config.is_mlp else self.edge_attr
        return run_layerwise(network.gnn, directions, read_features, edge_attr, nodes, hidden)

    def get_degrees(self, nodes: np.ndarray) -> np.ndarray:
        return np.column_stack([x.indptr[1:][nodes] - x.indptr[nodes] for x in self.directions])

    def compute_reachable_mask(self, is_source: NodePredicate, nodes: np.ndarray) -> np.ndarray:
        chunks = self.iterate_edges(is_source, nodes, 1)
        return np.concatenate([np.bincount(row, minlength=size) > 0 for size, row, *_ in chunks])

    def assign_folds(self, is_labelled: NodePredicate) -> Callable[[np.ndarray], np.ndarray]:
        keys = self.graph.nodes.ids.hashes
        return lambda nodes: np.where(is_labelled(nodes), keys[nodes] % self.NUM_FOLDS, -1)

    def iterate_edges(
        self, is_source: NodePredicate, nodes: np.ndarray, width: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield (size, target rows, sources, weights) for each chunk of `nodes`.

        The edges are the incoming ones whose source satisfies `is_source`, without self-loops.
        """
        for chunk in split_nodes_by_degree(self.directions, nodes, width):
            edges = []
            for csr in self.directions:
                rows, sources, positions = csr.get_all_edges(chunk)
                kept = np.flatnonzero(is_source(sources) & (sources != chunk[rows]))
                weights = np.ones(len(kept)) if csr.weight is None else csr.weight[positions[kept]]
                edges.append((rows[kept], sources[kept], weights))
            rows, sources, weights = map(np.concatenate, zip(*edges, strict=True))
            yield len(chunk), rows, sources, weights

    @cached_property
    def _samples_by_weight(self) -> bool:
        """False if the weights are near-uniform multiplicities, as uniform sampling is faster."""
        weight = self.directions[0].weight
        if weight is None or self.graph.edges.schema.weight or not len(weight):
            return True
        counts = weight[:: 1 + len(weight) // MAX_WEIGHT_SAMPLE_SIZE].astype(float)
        return bool((counts**2).mean() > MAX_WEIGHT_VARIANCE_RATIO * counts.mean() ** 2)

    @cached_property
    def _edgeless_adjacency(self) -> Adjacency:
        indptr, indices = np.zeros(self.num_nodes + 1, np.int64), np.empty(0, np.int32)
        return Adjacency(indptr, indices, np.zeros(self.num_nodes, bool))

    def _get_directions(self, config: ModelConfig) -> list[Adjacency]:
        return [self._edgeless_adjacency] if config.is_mlp else self.directions

    def _gather_features(
        self, network: NodeNetwork, nodes: np.ndarray, labels: LabelFeatureFunction | None
    ) -> NodeFeatures:
        x, sparse = to_device(IndexedRows.from_table(self.dense, nodes), self.device), None
        if network.config.structure:  # About 0 for a typical node.
            log_degrees = torch.from_numpy(self.get_degrees(nodes)).float().log1p() - 2
            x = torch.cat([to_dense(x), to_device(log_degrees, self.device)], 1)
        elif not network.config.fanout:  # Only full-batch training centres the features.
            x = to_dense(x) - network.mean
        if self.sparse.shape[1]:
            sparse = SparseMatrix.from_scipy(normalize_rows(self.sparse[nodes])).to(self.device)
        return NodeFeatures(x, sparse, to_device(labels and labels(nodes), self.device))


def list_directions(graph: GraphData) -> list[Graph]:
    """Return the graph and, if it is directed, its reverse."""
    adjacency = graph.edges.graph
    return [adjacency, adjacency.reversed] if graph.edges.schema.is_directed else [adjacency]


def normalize_rows(matrix: csr_array) -> csr_array:
    """Scale each row to a Euclidean norm of 1."""
    if not matrix.nnz:
        return matrix
    return csr_array(matrix * (1 / np.sqrt(matrix.power(2).sum(1)).clip(1e-12)[:, None]))
