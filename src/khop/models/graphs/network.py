"""The network that maps each graph to an embedding and to scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop import nn, ops
from khop.graph.devices import to_device
from khop.models.config import ModelConfig
from khop.models.graphs.loader import GraphBatch, GraphInputShape, GraphLoader
from khop.models.heads import Heads
from khop.models.trained_network import TrainedNetwork


class _MessagePassingEncoder(torch.nn.Module):
    """Each encoder returns the node embeddings, and an auxiliary loss or None."""

    def __init__(self, config: ModelConfig, shape: GraphInputShape) -> None:
        super().__init__()
        self.gnn = nn.GNN(
            "gcn" if config.is_mlp else config.model,
            [shape.node_features, *[config.hidden] * config.depth],
            config.dropout,
            heads=config.heads,
            norm=True,
            residual=config.residual,
            feed_forward=config.feed_forward,
            directed=shape.is_directed,
            edge_features=shape.edge_features,
            relations=shape.num_relations,
        )

    def forward(self, batch: GraphBatch) -> tuple[Tensor, None]:
        return ops.activate(self.gnn(batch.graph, batch.x, batch.edge_attr)), None


class _TransformerEncoder(torch.nn.Module):
    def __init__(self, config: ModelConfig, shape: GraphInputShape) -> None:
        super().__init__()
        arguments = config.hidden, config.hidden, config.heads, 0, config.dropout
        self.input_projection = nn.Linear(shape.node_features, config.hidden)
        layers = [nn.GraphTransformer(*arguments) for _ in range(config.depth)]
        for layer in layers:
            layer.attention.dropout = 0.0  # Dropout would disable PyTorch's fused attention.
        self.layers: Any = torch.nn.ModuleList(layers)

    def forward(self, batch: GraphBatch) -> tuple[Tensor, None]:
        h = self.input_projection(batch.x)
        for layer in self.layers:
            h = layer(batch.graph, h)
        return h, None

    def compute_attention(self, batch: GraphBatch) -> Tensor:
        h, attention = self.input_projection(batch.x), []
        for layer in self.layers:
            messages, weights = layer.attention.forward_with_attention_weights(batch.graph, h)
            h = layer.update_nodes(h, messages)
            attention.append(weights)
        return torch.stack(attention).mean((0, 2))


class _GCTEncoder(torch.nn.Module):
    def __init__(self, config: ModelConfig, shape: GraphInputShape) -> None:
        super().__init__()
        arguments = config.hidden, config.depth, config.heads, config.dropout
        self.gct = nn.GCT(shape.node_features, *arguments)
        self.prior_weight = config.prior_weight

    def forward(self, batch: GraphBatch) -> tuple[Tensor, Tensor]:
        h, _, divergence = self.gct(batch.graph, batch.x, batch.prior)
        return h, self.prior_weight * divergence

    def compute_attention(self, batch: GraphBatch) -> Tensor:
        """Return the mean attention, omitting the first of several layers: it equals the prior."""
        _, attention, _ = self.gct(batch.graph, batch.x, batch.prior)
        return (attention[1:] if len(attention) > 1 else attention).mean((0, 2))


RECORD_ENCODERS = {"gct": _GCTEncoder, "transformer": _TransformerEncoder}


class GraphLevelNetwork(torch.nn.Module):
    """An MLP over the sum-pooled and mean-pooled node embeddings and the graph-level features."""

    mean: Tensor
    scale: Tensor
    mean_num_nodes: Tensor

    def __init__(self, config: ModelConfig, shape: GraphInputShape, num_outputs: int) -> None:
        super().__init__()
        hidden, self.dropout = config.hidden, config.dropout
        encoders = RECORD_ENCODERS if shape.are_records else {}
        self.encoder: Any = encoders.get(config.model, _MessagePassingEncoder)(config, shape)
        self.readout = nn.Linear(2 * hidden + shape.dense_features, hidden)
        sparse_features = shape.sparse_features
        self.sparse_readout = nn.Linear(sparse_features, hidden) if sparse_features else None
        self.output = nn.Linear(hidden, num_outputs)
        for parameter in self.output.parameters():  # Start from the constant prediction.
            parameter.data.zero_()
        self.register_buffer("mean", torch.zeros(shape.dense_features))
        self.register_buffer("scale", torch.ones(shape.dense_features))
        self.register_buffer("mean_num_nodes", torch.ones(()))

    def fit_scaler(self, features: np.ndarray, sizes: np.ndarray) -> None:
        """Fit the scaler to the dense `features` and node counts `sizes` of the training graphs."""
        is_varying = torch.from_numpy(np.ptp(features, axis=0) > 0)
        self.mean[:] = torch.from_numpy(features.mean(0))
        self.scale[:] = torch.from_numpy(2 * features.std(0)).where(is_varying, torch.inf)
        self.mean_num_nodes.fill_(max(sizes.mean(), 1))

    def forward(self, batch: GraphBatch, hidden: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the scores (graph embeddings if `hidden`) and the auxiliary loss or None."""
        h, auxiliary_loss = self.encoder(batch)
        total = ops.pool(batch.graph, h)
        sizes = to_device(batch.graph.sizes.clamp(min=1)[:, None], h.device)
        features = 2 * torch.asinh((batch.dense - self.mean) / self.scale)  # Compresses outliers.
        z = self.readout(torch.cat([total / self.mean_num_nodes, total / sizes, features], 1))
        if self.sparse_readout is not None:
            z = z + self.sparse_readout(batch.sparse)
        z = ops.activate(z, dropout=self.dropout * self.training)
        return z if hidden else self.output(z), auxiliary_loss


class TrainedGraphNetwork(TrainedNetwork):
    def load_module(self, loader: GraphLoader) -> GraphLevelNetwork:
        shape, num_outputs = loader.get_input_shape(self.config), len(self.weights["output.bias"])
        return self.get_module(GraphLevelNetwork, loader.device, shape, num_outputs)

    def iterate_batches(self, loader: GraphLoader) -> Iterator[tuple[np.ndarray, GraphBatch]]:
        for rows in loader.split_for_prediction(np.arange(len(loader))):
            yield rows, loader.load_batch(rows, self.config)

    def predict(self, loader: GraphLoader, heads: Heads, hidden: bool = False) -> Tensor:
        network = self.load_module(loader)
        results = [(rows, network(x, hidden)[0]) for rows, x in self.iterate_batches(loader)]
        rows, outputs = zip(*results, strict=True)
        return torch.cat(outputs).cpu()[np.concatenate(rows).argsort()]
