"""The link network: a node encoder and a decoder."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from khop import ops
from khop.graph import Graph
from khop.graph.devices import to_device
from khop.models.config import ModelConfig
from khop.models.links.history import LinkHistory
from khop.models.links.scorers import EmbeddingScorer
from khop.models.node_network import InputShape, NodeNetwork
from khop.models.node_vocabulary import look_up_embeddings
from khop.models.trained_network import TrainedNetwork
from khop.nn.decoders import DECODERS

EMBEDDING_TABLE_MODELS = ("lookup", "lightgcn")


class LightGCN(torch.nn.Module):
    """Z = the mean of Âᵏ E over k = 0 … depth, where E is an embedding table (He et al., 2020)."""

    seen: Tensor
    """A mask of the rows of E that were trained."""

    def __init__(self, config: ModelConfig, num_embeddings: int) -> None:
        super().__init__()
        self.depth = config.depth
        self.is_mean = not config.temperature  # Otherwise the embeddings are normalized later.
        self.table = torch.nn.Parameter(torch.empty(num_embeddings, config.dim))
        self.register_buffer("seen", torch.zeros(num_embeddings, dtype=torch.bool))

    def forward(self, graph: Graph, indices: np.ndarray) -> Tensor:
        """Embed the nodes. `indices` maps each to its row of E or -1, and is unused in training."""
        table: Tensor = self.table
        if not self.training:
            indices = np.where(self.seen.numpy(force=True)[indices], indices, -1)
            table = look_up_embeddings(table.detach().cpu(), indices, [graph]).to(table.device)
        z = table
        for _ in range(self.depth):
            z = ops.aggregate(graph, z, "symmetric", add=table)
        return z / (1 + self.depth) if self.depth and self.is_mean else z


class LinkNetwork(torch.nn.Module):
    def __init__(self, config: ModelConfig, shape: InputShape | int, num_relations: int) -> None:
        """For an embedding table, `shape` is its number of rows."""
        super().__init__()
        self.config, self.num_relations = config, num_relations
        if isinstance(shape, int):
            self.encoder: Any = LightGCN(config, shape)
        else:
            self.encoder = NodeNetwork(config, shape, config.dim)
        self.decoder = DECODERS[config.decoder](config.dim, num_relations)

    @staticmethod
    def get_shape(config: ModelConfig, history: LinkHistory) -> tuple[InputShape | int, int]:
        """Return the constructor's arguments after `config`."""
        space = history.space  # With two node types, the head's type implies the direction.
        num_relations = space.num_relations if space.is_bipartite else space.num_query_types
        if config.model in EMBEDDING_TABLE_MODELS:
            return history.vocabulary.num_nodes, num_relations
        return history.get_loader(config).get_input_shape(config), num_relations

    def forward(self, history: LinkHistory) -> Tensor:
        """Return the unnormalized embeddings of all nodes."""
        if isinstance(self.encoder, LightGCN):
            return self.encoder(history.undirected, history.vocabulary_indices)
        return history.get_loader(self.config).predict(self.encoder)

    def normalize(self, z: Tensor) -> Tensor:
        return normalize(z) if self.config.temperature else z

    def decode(self, z: Tensor, relation: Tensor) -> Tensor:
        """Return the query vectors. A score is the dot product of one with a tail's embedding."""
        queries = self.decoder(z, to_device(relation % self.num_relations, z.device))
        return queries / self.config.temperature if self.config.temperature else queries

    def create_scorer(self, history: LinkHistory) -> EmbeddingScorer:
        return EmbeddingScorer(self.normalize(self(history).to(history.device)), self.decode)


class TrainedLinkNetwork(TrainedNetwork):
    @property
    def is_embedding_table(self) -> bool:
        return self.config.model in EMBEDDING_TABLE_MODELS

    def load_module(self, history: LinkHistory) -> LinkNetwork:
        arguments = LinkNetwork.get_shape(self.config, history)
        return self.get_module(LinkNetwork, history.device, *arguments)

    def create_scorer(self, history: LinkHistory) -> EmbeddingScorer:
        return self.load_module(history).create_scorer(history)
