"""Gradient-boosted trees in which each tree predicts all outputs (Iosipoi & Vakhrushev, 2022).

scikit-learn grows one tree for each class, takes a second to import, and saves only by pickle.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor
from torch.nn.functional import embedding_bag

from khop.kernels.cpu.boosting import find_binned_leaves, find_leaves, fit_tree
from khop.models.heads import EncodedLabels, Heads
from khop.utils.state import Serializable

if TYPE_CHECKING:
    from khop.model_selection.evaluator import Evaluator

PREDICT_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class BoostingConfig(Serializable):
    learning_rate: Annotated[float, "learning_rate"] = 0.1
    max_trees: Annotated[int, "max_trees"] = 300
    early_stopping_rounds: Annotated[int, "early_stopping_rounds"] = 15
    max_depth: Annotated[int, "max_depth"] = 6
    num_bins: Annotated[int, "num_bins"] = 32
    max_rows: Annotated[int, "max_rows"] = 20_000
    """The number of rows, and below of features, from which each tree chooses its splits."""
    max_features: Annotated[int, "max_features"] = 32
    l2_penalty: Annotated[float, "l2_penalty"] = 1.0
    is_second_order: Annotated[bool, "is_second_order"] = False
    """Whether the Hessian weights the rows in the choice of splits, and not only in the leaves."""


@dataclass(frozen=True)
class BoostedTrees(Serializable):
    """Complete binary trees in level order: the children of node i are 2i + 1 and 2i + 2."""

    features: Annotated[Tensor, "columns"]  # [trees, internal nodes]
    thresholds: Annotated[Tensor, "thresholds"]  # Larger values go to the right child.
    leaves: Annotated[Tensor, "leaves"]  # [trees, internal nodes + 1, outputs]

    @classmethod
    def fit(
        cls,
        x: Tensor,
        labels: EncodedLabels,
        x_val: Tensor,
        val: "Evaluator",
        config: BoostingConfig,
        seed: int,
    ) -> Self:
        """Train on all rows of `x`, with early stopping on the validation loss."""
        trees, val_scores = [], torch.zeros_like(val.labels.values)
        best_loss, best_count = np.inf, 1
        for tree in _grow_trees(x.numpy(), labels, val.heads, config, seed):
            trees.append(tree)
            features, thresholds, leaves = tree
            leaf = find_leaves(x_val.numpy(), features[None], thresholds[None])[0]
            val_scores += torch.from_numpy(leaves).index_select(0, torch.from_numpy(leaf))
            if (loss := float(val.compute_loss(val_scores))) < best_loss:
                best_loss, best_count = loss, len(trees)
            if len(trees) >= best_count + config.early_stopping_rounds:
                break
        return cls._from_trees(trees[:best_count])

    @classmethod
    def fit_all_trees(
        cls, x: Tensor, labels: EncodedLabels, heads: Heads, config: BoostingConfig, seed: int
    ) -> Self:
        """Train `config.max_trees` trees on all rows of `x`."""
        return cls._from_trees(_grow_trees(x.numpy(), labels, heads, config, seed))

    @classmethod
    def _from_trees(cls, trees: Iterable[tuple[np.ndarray, ...]]) -> Self:
        return cls(*(torch.from_numpy(np.stack(arrays)) for arrays in zip(*trees, strict=True)))

    def predict(self, x: Tensor) -> Tensor:
        tree_count, leaf_count, width = self.leaves.shape
        offsets, leaves = torch.arange(tree_count) * leaf_count, self.leaves.view(-1, width)

        def predict_chunk(rows: Tensor) -> Tensor:
            leaf = find_leaves(rows.numpy(), self.features.numpy(), self.thresholds.numpy())
            return embedding_bag(torch.from_numpy(leaf).T + offsets, leaves, mode="sum")

        return torch.cat(list(map(predict_chunk, x.split(PREDICT_CHUNK_SIZE))))


def _grow_trees(
    x: np.ndarray, labels: EncodedLabels, heads: Heads, config: BoostingConfig, seed: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the features, thresholds and leaves of each tree."""
    rng, (bin_edges, bins) = np.random.default_rng(seed), _bin_features(x, config.num_bins)
    depth = int(np.clip(np.log2(len(x) / 16), 2, config.max_depth))
    scores, ones = torch.zeros_like(labels.values), np.ones(len(x), np.float32)
    median_outputs = np.flatnonzero([head.link == "median" for head in heads for _ in head.mean])

    def subsample(size: int, max_size: int) -> np.ndarray:
        return np.sort(rng.choice(size, min(max_size, size // 2 + 1), replace=False))

    for _ in range(config.max_trees):
        negative_gradient, hessian = map(Tensor.numpy, heads.compute_derivatives(scores, labels))
        rows = subsample(len(x), config.max_rows)
        columns = subsample(x.shape[1], config.max_features)
        tree_bins = bins[columns].take(rows, 1)
        weight = hessian.take(rows, 0).mean(1) if config.is_second_order else np.ones(1)
        targets = negative_gradient.take(rows, 0), depth, weight / (weight.mean() or 1)
        indices, split_bins = fit_tree(tree_bins, config.num_bins, *targets)
        features = columns[indices]
        thresholds = bin_edges[features, split_bins]
        leaf = find_binned_leaves(bins, features, split_bins)
        membership = csc_array((ones, leaf, np.arange(len(leaf) + 1)), (2**depth, len(leaf)))
        # A damped Newton step.
        leaves = config.learning_rate * (membership @ negative_gradient)
        leaves /= membership @ hessian + np.float32(config.l2_penalty)
        for output in median_outputs:  # The absolute error has no curvature.
            known = rows[labels.mask[rows, output].numpy() > 0]
            residuals = (labels.values - scores)[known, output].numpy()
            medians, counts = _compute_medians(residuals, leaf[known], 2**depth)
            leaves[:, output] = (
                config.learning_rate * medians * counts / (counts + config.l2_penalty)
            )
        scores += torch.from_numpy(leaves).index_select(0, torch.from_numpy(leaf))
        yield features, thresholds, leaves


def _compute_medians(values: np.ndarray, groups: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Return the median and the size of each of `count` groups. An empty group's is arbitrary."""
    order, sizes = values.argsort(), np.bincount(groups, minlength=count)
    values = np.append(values[order[groups[order].astype(np.uint8).argsort(kind="stable")]], 0)
    return values[sizes.cumsum() - (sizes + 1) // 2], sizes


def _bin_features(x: np.ndarray, num_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantile bin edges [features, bins - 1] and the bin indices [features, rows]."""
    by_feature = torch.from_numpy(x).T.contiguous()
    edges = np.sort(by_feature.numpy())[:, np.arange(1, num_bins) * len(x) // num_bins]
    edges += 1e-4 * x.std(0)[:, None] + 1e-6  # So that rounding errors do not change a bin.
    bins = torch.searchsorted(torch.from_numpy(edges).contiguous(), by_feature, out_int32=True)
    return edges, bins.byte().numpy()
