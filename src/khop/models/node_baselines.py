"""The baselines for node labels: label propagation, and boosting on neighbour means."""

from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from khop import ops
from khop.models.boosting import BoostedTrees, BoostingConfig
from khop.models.loaders import FullBatchLoader, SampledLoader
from khop.models.node_inputs import NodeInputs
from khop.models.node_network import diffuse
from khop.utils.memmap import concatenate_to_memmap
from khop.utils.state import Serializable

if TYPE_CHECKING:
    from khop.model_selection.evaluator import Evaluator

HOP_CHOICES = (1, 2, 4, 12)
MAX_UNPROJECTED_FEATURES, NUM_COMPONENTS = 100, 32


@dataclass(frozen=True)
class LabelPropagation(Serializable):
    """The mean of the labels within `hops`, weighted by personalized PageRank."""

    hops: Annotated[int, "hops"]
    uses_labels = True

    @classmethod
    def fit(cls, inputs: NodeInputs, val: "Evaluator") -> Self:
        models = map(cls, HOP_CHOICES)
        return max(models, key=lambda model: val.compute_validation_score(model._propagate(inputs)))

    def predict(self, inputs: NodeInputs) -> Tensor:
        return inputs.compute_out_of_fold(self._propagate)

    def _propagate(self, inputs: NodeInputs) -> Tensor:
        h = initial = torch.cat([inputs.labels.values, inputs.labels.mask], 1)
        for _ in range(self.hops):
            h = diffuse(inputs.loader.directions, h).lerp(initial, 0.2)
        (totals, weights), prior = h[inputs.output_nodes].chunk(2, 1), inputs.heads.prior
        mean = torch.where(weights > 0, totals / weights, prior)
        return inputs.heads.to_scores(mean.lerp(prior, 0.05))  # Smoothing avoids log(0).


@dataclass(frozen=True)
class NeighbourVote(Serializable):
    """One-hop label propagation: the mean of the neighbours' labels and the prior."""

    KIND = "neighbour_vote"
    uses_labels = True

    def predict(self, inputs: NodeInputs) -> Tensor:
        assert isinstance(inputs.loader, SampledLoader)
        heads, nodes = inputs.heads, inputs.output_nodes

        def score_chunk(
            size: int, rows: np.ndarray, sources: np.ndarray, weight: np.ndarray
        ) -> np.ndarray:
            means = []
            for head, target in zip(heads, inputs.dataset.examples.targets, strict=True):
                labels, width = target[sources], len(head.mean)
                weights = weight * labels.is_labelled
                if head.label.task == "classify":
                    weights *= labels.values >= 0
                    flat_indices = rows * width + labels.values.clip(0)
                    totals = np.bincount(flat_indices, weights, size * width).reshape(size, width)
                else:
                    incidence = csr_array((weights, (rows, range(len(rows)))), (size, len(rows)))
                    totals = incidence @ head.encode(labels).nan_to_num().numpy()
                counts = np.bincount(rows, weights, size)[:, None]
                means.append((totals + head.prior.numpy()) / (counts + 1))
            return heads.to_scores(torch.from_numpy(np.hstack(means)).float()).numpy()

        chunks = inputs.loader.iterate_edges(inputs.has_visible_label, nodes, heads.num_outputs)
        return torch.from_numpy(concatenate_to_memmap(starmap(score_chunk, chunks), len(nodes)))


@dataclass(frozen=True)
class NeighbourBoosting(Serializable):
    """Boosted trees on each node's features, structure and edge counts, and on the one-hop and
    two-hop means of the features and labels. Many features are first reduced by truncated SVD."""

    projections: Annotated[list[Tensor | None], "projections"]
    """The SVD projections of the dense and the sparse features."""
    trees: Annotated[BoostedTrees, "forest"]
    uses_labels = True

    @classmethod
    def fit(cls, inputs: NodeInputs, val: "Evaluator", seed: int) -> Self:
        blocks = inputs.loader.dense.numpy(), inputs.loader.sparse
        projections = [_fit_projection(x, seed) for x in blocks]
        features = _compute_features(inputs, projections)
        is_train = inputs.labels.mask.any(1)
        train = features[is_train], inputs.labels[is_train]
        trees = BoostedTrees.fit(*train, features[val.rows], val, BoostingConfig(), seed)
        return cls(projections, trees)

    def predict(self, inputs: NodeInputs) -> Tensor:
        return self.trees.predict(_compute_features(inputs, self.projections))


def _fit_projection(x: Any, seed: int) -> Tensor | None:
    """Compute the top right singular vectors by subspace iteration, or None if `x` is narrow."""
    if x.shape[1] <= MAX_UNPROJECTED_FEATURES:
        return None
    basis = torch.randn(x.shape[1], NUM_COMPONENTS, generator=torch.Generator().manual_seed(seed))
    for _ in range(4):
        basis = torch.linalg.qr(torch.from_numpy(x.T @ (x @ basis.numpy()))).Q
    return basis


def _compute_features(inputs: NodeInputs, projections: list[Tensor | None]) -> Tensor:
    loader, nodes = inputs.loader, slice(None) if inputs.nodes is None else inputs.nodes
    assert isinstance(loader, FullBatchLoader)
    projected = [
        x @ (np.eye(x.shape[1], dtype=np.float32) if basis is None else basis.numpy())
        for x, basis in zip((loader.dense.numpy(), loader.sparse), projections, strict=True)
    ]
    features = torch.cat([*map(torch.from_numpy, projected), loader.structure], 1)

    def compute_means(h: Tensor) -> Tensor:
        one_hop = [ops.aggregate(graph, h, "mean") for graph in loader.directions]
        return torch.cat([*one_hop, ops.aggregate(loader.directions[0], one_hop[-1], "mean")], 1)

    def compute_label_means(inputs: NodeInputs) -> Tensor:
        totals, labels = compute_means(inputs.heads.to_features(inputs.labels)), inputs.labels
        return (totals / compute_means(labels.mask).clamp(min=1e-9))[inputs.output_nodes]

    label_means = inputs.compute_out_of_fold(compute_label_means)
    columns = [features[nodes], compute_means(features)[nodes], label_means]
    if loader.edge_attr is not None and loader.graph.edges.schema.max_count > 1:
        log_counts = loader.edge_attr[:, -1:].contiguous()
        columns += [
            ops.to_nodes(graph, log_counts, reduce)[nodes]
            for graph in loader.directions
            for reduce in ("sum", "mean")
        ]
    return torch.cat(columns, 1)
