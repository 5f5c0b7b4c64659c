"""The network that maps node features to one vector for each node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from khop import nn, ops
from khop.graph import Graph, SparseMatrix
from khop.models.config import ModelConfig
from khop.ops.index_select import select_rows
from khop.ops.linear import Features, to_dense

TELEPORT_PROBABILITY = 0.1


class InputShape(NamedTuple):
    dense_features: int
    """The number of dense features, including the structural ones."""
    sparse_features: int
    edge_features: int
    num_relations: int
    is_directed: bool


class NodeFeatures(NamedTuple):
    dense: Features
    sparse: SparseMatrix | None
    labels: Tensor | None


class NodeBatch(NamedTuple):
    graph: Graph | Sequence[Graph]
    """The whole graph, or a sampled block for each layer."""
    x: NodeFeatures
    edge_attr: Tensor | None
    output_index: Tensor | None
    """The rows of the network's result that were requested, or None for all."""
    directions: Sequence[Graph]
    """The graphs for APPNP, which needs the whole graph."""

    def with_features(self, **blocks: Any) -> "NodeBatch":
        return self._replace(x=self.x._replace(**blocks))

    def get_named_features(self, features: Any) -> dict[str, tuple[Any, list[str]]]:
        """Return each block of `x`, with the names of its table columns in `features`."""
        dense, sparse = features.dense_columns, features.sparse_columns
        return {"dense": (self.x.dense, dense), "sparse": (self.x.sparse, sparse)}


def diffuse(directions: Sequence[Graph], h: Tensor) -> Tensor:
    """Return Â h, where Â = D^-½ (A + I) D^-½, averaged over the edge `directions`."""
    results = [ops.aggregate(graph, h, "symmetric", self_loops=True) for graph in directions]
    return results[0] if len(results) == 1 else (results[0] + results[1]) / 2


class NodeNetwork(torch.nn.Module):
    """A GNN over dense features, sparse features and, optionally, known labels."""

    mean: Tensor
    scale: Tensor
    """The loader standardizes the dense features by `mean` and `scale`."""

    def __init__(
        self, config: ModelConfig, shape: InputShape, out_features: int, label_features: int = 0
    ) -> None:
        super().__init__()
        self.config, hidden, residual = config, config.hidden, config.residual
        self.register_buffer("mean", torch.zeros(shape.dense_features))
        self.register_buffer("scale", torch.ones(shape.dense_features))
        in_features = shape.dense_features + label_features
        self.embed = None
        accepts_sparse = residual or config.layer_spec.accepts_sparse_input
        if shape.sparse_features and (in_features or not accepts_sparse):
            self.embed = nn.Linear(shape.sparse_features, hidden)
            in_features += hidden
        self.gnn = nn.GNN(
            "gcn" if config.is_mlp else config.model,
            [in_features or shape.sparse_features, *[hidden] * (config.depth - 1), out_features],
            config.dropout,
            heads=config.heads,
            norm=residual,
            residual=residual,
            feed_forward=config.feed_forward,
            activation="elu" if config.heads > 1 and not residual else "relu",
            attention_dropout=0.0 if residual else config.dropout,
            directed=shape.is_directed,
            edge_features=shape.edge_features,
            relations=shape.num_relations,
        )

    def forward(
        self,
        graph: Graph | Sequence[Graph],
        x: NodeFeatures,
        edge_attr: Tensor | None = None,
        hidden: bool = False,
    ) -> Tensor:
        """Return the outputs or, with `hidden`, the last hidden representations."""
        return (self.gnn.hidden if hidden else self.gnn)(graph, self.concatenate(x), edge_attr)

    def forward_batch(self, batch: NodeBatch, hidden: bool = False) -> Tensor:
        h = initial = self(batch.graph, batch.x, batch.edge_attr, hidden)
        for _ in range(self.config.smoothing):  # APPNP (Gasteiger et al., 2019).
            h = diffuse(batch.directions, h).lerp(initial, TELEPORT_PROBABILITY)
        return h if batch.output_index is None else select_rows(h, batch.output_index)

    def concatenate(self, x: NodeFeatures) -> Features:
        blocks: list[Any] = [x.dense] if len(self.mean) else []
        if x.labels is not None:
            blocks.append(x.labels)
        if x.sparse is not None:
            sparse = ops.activate(x.sparse, None, dropout=self.config.dropout * self.training)
            blocks.append(sparse if self.embed is None else self.embed(sparse))
        return torch.cat(list(map(to_dense, blocks)), 1) if len(blocks) > 1 else blocks[0]
