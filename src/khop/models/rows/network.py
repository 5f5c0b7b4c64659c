"""The network that maps an example's sampled rows and its aggregates to scores."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from khop import nn, ops
from khop.graph import HeteroGraph
from khop.models.config import ModelConfig
from khop.models.heads import Heads
from khop.models.rows.inputs import RowInputs
from khop.models.rows.loader import (
    RowBatch,
    RowInputShape,
    RowLoader,
    TableBatch,
    TableShape,
    to_edge_type,
)
from khop.models.trained_network import TrainedNetwork
from khop.ops.index_select import gather_rows
from khop.sampling.temporal import SamplingStep

TELEPORT_PROBABILITY = 0.2
FULL_SCALE_AGGREGATES = 64  # More aggregates are scaled down, since Adam's steps add up over them.
Embeddings = dict[str, Tensor]


class _TableEncoder(torch.nn.Module):
    """Maps each node's features, degrees and ages to its initial embedding."""

    def __init__(self, config: ModelConfig, shape: TableShape, num_degrees: int) -> None:
        super().__init__()
        hidden, self.dropout = config.hidden, config.dropout
        widths = shape.inline_features + num_degrees, shape.shared_features, shape.sparse_features
        self.inline, self.shared, self.sparse = (
            nn.Linear(width, hidden, False) if width else None for width in widths
        )
        # Wide features have unit norm. With few labels, larger inputs would be fitted first.
        self.inline_scale = max(widths[0], 1) ** -0.5 if config.model == "appnp" else 1.0
        self.ages = torch.nn.ModuleList(nn.TimeEncoder(hidden) for _ in range(shape.num_ages))
        self.bias = torch.nn.Parameter(torch.full([hidden], 0.1))

    def forward(self, batch: TableBatch) -> Embeddings:
        h: Tensor = self.bias
        dropout = self.dropout * self.training
        if self.shared is not None and batch.shared is not None:
            h = ops.linear(ops.activate(batch.shared, None, dropout=dropout), self.shared.weight, h)
        if self.sparse is not None and batch.sparse is not None:
            h = ops.linear(ops.activate(batch.sparse, None, dropout=dropout), self.sparse.weight, h)
        if batch.shared_index is not None:
            h = gather_rows(h, batch.shared_index)
        if self.inline is not None:
            h = ops.linear(batch.inline, self.inline.weight * self.inline_scale, h)
        for index, encoder in enumerate(self.ages):
            h = encoder(batch.ages[:, index], h)
        h = ops.activate(h.expand(len(batch.ages), -1))
        return dict(zip(batch.sizes, h.split(list(batch.sizes.values())), strict=True))


class _Smoothing(torch.nn.Module):
    """A step of APPNP in which all edge types have the same weight. It has no parameters."""

    def forward(self, graph: HeteroGraph, h: Embeddings) -> Embeddings:
        means = defaultdict(list)
        for edge_type in graph:
            source, _, target = edge_type
            means[target].append(ops.aggregate(graph[edge_type], h[source], "mean"))
        return {
            target: torch.stack(values).mean(0).lerp(h[target], TELEPORT_PROBABILITY)
            for target, values in means.items()
        }


def _create_layer(config: ModelConfig, steps: list[SamplingStep]) -> torch.nn.Module:
    edge_types = list(map(to_edge_type, steps))
    node_types = dict.fromkeys(target for _, _, target in edge_types)
    arguments = config.hidden, config.hidden, node_types, edge_types
    if config.model == "transformer":
        return nn.HeteroAttention(*arguments, config.heads)
    return _Smoothing() if config.model == "appnp" else nn.HeteroSAGE(*arguments)


class RowNetwork(torch.nn.Module):
    """Passes messages from the last hop to the example's row, with one typed layer for each hop.

    An MLP, or for APPNP a linear layer, then reads that row's embedding and the aggregates.
    """

    def __init__(self, config: ModelConfig, shape: RowInputShape, num_outputs: int) -> None:
        super().__init__()
        self.root, self.dropout, hidden = str(shape.root), config.dropout, config.hidden
        self.encoders = torch.nn.ModuleList(
            _TableEncoder(config, table, len(shape.list_child_steps(name)))
            for name, table in shape.tables
        )
        self.layers = torch.nn.ModuleList(_create_layer(config, steps) for steps in shape.hops)
        self.aggregate_encoder, width = None, hidden
        if shape.num_aggregates:
            self.aggregate_encoder, width = nn.Linear(shape.num_aggregates, 2 * hidden), 3 * hidden
        self.readout = None if config.model == "appnp" else nn.Linear(width, hidden)
        self.output = nn.Linear(hidden if self.readout else width, num_outputs)
        for parameter in self.output.parameters():  # Start from the constant prediction.
            parameter.data.zero_()

    def forward(self, batch: RowBatch) -> Tensor:
        h: Embeddings = {}
        dropout = self.dropout * self.training
        for encoder, table in zip(self.encoders, batch.tables, strict=True):
            h |= encoder(table)
        h[self.root] = h[self.root] * batch.is_root_visible
        for layer, graph in reversed(list(zip(self.layers, batch.graphs, strict=True))):
            h |= {name: ops.activate(rows) for name, rows in layer(graph, h).items()}
        z = h[self.root]
        if self.aggregate_encoder is not None and (x := batch.aggregates) is not None:
            x = x.nan_to_num() * min(1, FULL_SCALE_AGGREGATES / x.shape[1]) ** 0.5
            x = self.aggregate_encoder(ops.activate(x, None, dropout=dropout))
            z = torch.cat([z, ops.activate(x)], 1)
        if self.readout is not None:
            z = ops.activate(self.readout(ops.activate(z, None, dropout=dropout)), dropout=dropout)
        return self.output(z)


class TrainedRowNetwork(TrainedNetwork):
    @torch.no_grad()
    def predict(
        self, inputs: RowInputs, heads: Heads, examples: np.ndarray | None = None
    ) -> Tensor:
        """Return a row of scores for every example. It is 0 for those outside `examples`."""
        loader = RowLoader(inputs, self.config)
        network = self.get_module(RowNetwork, inputs.device, loader.shape, heads.num_outputs)
        scores = torch.zeros(len(inputs), heads.num_outputs)
        for rows in loader.split_for_prediction(
            np.arange(len(inputs)) if examples is None else examples
        ):
            scores[rows] = network(loader.load_batch(rows)).cpu()
        return scores
