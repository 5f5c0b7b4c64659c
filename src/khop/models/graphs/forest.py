"""The baseline for graph labels: extra trees on the sums of the node features, without edges.

For records those sums are a bag of codes. For molecules it also uses fingerprints and descriptors.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from khop.data.collection import sum_node_features
from khop.kernels.cpu.forest import TreeArrays, find_leaves, fit_trees
from khop.kernels.cpu.paths import CanonicalCSR
from khop.models.graphs.loader import GraphLoader, stack_columns
from khop.models.heads import EncodedLabels, Heads
from khop.utils.state import Serializable

NUM_TREES = 200
MAX_ROWS = 50_000
MAX_LEAF_VALUES = 20_000  # The limit per tree, which bounds the size of the model file.
PRIOR_WEIGHT = 0.03  # So that no class has the probability 0.


@dataclass(frozen=True)
class ExtraTrees(Serializable):
    trees: Annotated[list[Tensor], "trees"]
    leaves: Annotated[Tensor, "leaves"]
    """The mean of the centred labels in each leaf, with shape [leaves, outputs]."""

    def __post_init__(self) -> None:
        """Validate the node indices, since the kernel does no bounds checking."""
        roots, features, thresholds, children = (tensor.numpy() for tensor in self.trees)
        sizes = np.diff(roots, append=len(children))
        nodes = np.arange(len(children)) - roots.repeat(sizes)
        is_valid = (children == 0) | ((nodes < children) & (children < sizes.repeat(sizes) - 1))
        shapes_match = features.shape == thresholds.shape == nodes.shape
        if not (sizes.all() and is_valid.all() and shapes_match):
            raise ValueError("The arrays do not describe valid trees.")

    @classmethod
    def fit(
        cls,
        loader: GraphLoader,
        train_rows: np.ndarray,
        labels: EncodedLabels,
        heads: Heads,
        seed: int,
    ) -> Self:
        if labels.censoring is not None:
            # Impute a censored label by a forest of the exact labels, if that is within its bound.
            is_exact = labels.censoring == 0
            exact = EncodedLabels(labels.values * is_exact, labels.mask * is_exact)
            forest = cls.fit(loader, train_rows, exact, heads, seed)
            y_pred = heads.to_expectation(forest.predict(loader, heads))
            is_satisfied = (y_pred - labels.values) * labels.censoring > 0
            labels = EncodedLabels(y_pred.where(is_satisfied, labels.values), labels.mask)
        rows = np.random.default_rng(seed).permutation(train_rows)[:MAX_ROWS]
        x, labels = _compute_features(loader)[rows], labels[torch.from_numpy(rows)]
        y = heads.to_features(labels).numpy()
        min_leaf_size = max(2, y.size // MAX_LEAF_VALUES)
        y = y / y.std(0).clip(0.05)  # So that rare labels also influence the splits.
        trees = fit_trees(CanonicalCSR.from_scipy(x), x.shape[1], y, NUM_TREES, min_leaf_size, seed)
        membership = _apply_trees(x, trees).T
        counts = (membership @ labels.mask.numpy()).clip(1)
        means = membership @ heads.center(labels).numpy() / counts
        return cls(list(map(torch.from_numpy, trees)), torch.from_numpy(means).half())

    def predict(self, loader: GraphLoader, heads: Heads) -> Tensor:
        trees = TreeArrays(*(tensor.numpy() for tensor in self.trees))
        total = _apply_trees(_compute_features(loader), trees) @ self.leaves.float().numpy()
        scale = torch.where(heads.is_regression, 1, 1 - PRIOR_WEIGHT) / len(trees.roots)
        return heads.to_scores(heads.prior + torch.from_numpy(total) * scale)


def _compute_features(loader: GraphLoader) -> csr_array:
    sums, sizes = sum_node_features(loader.graph), loader.sizes[:, None]
    blocks = [sums, sizes]
    if loader.schema.smiles:
        blocks.append(loader.graphs.attributes["fingerprints"])
    elif isinstance(sums, np.ndarray):
        blocks.append(sums / sizes.clip(1))
    x = csr_array(stack_columns(*blocks, loader.dense, loader.sparse))
    x.eliminate_zeros()
    return x


def _apply_trees(x: csr_array, trees: TreeArrays) -> csr_array:
    """Return the [rows, leaves] indicator matrix of each row's leaf in each tree."""
    leaf_index = np.cumsum(trees.children == 0, dtype=np.int32) - 1
    leaves = leaf_index[find_leaves(CanonicalCSR.from_scipy(x), x.shape[1], trees)]
    indptr = np.arange(len(leaves) + 1) * leaves.shape[1]
    arrays = np.ones(leaves.size, np.float32), leaves.ravel(), indptr
    return csr_array(arrays, (len(leaves), leaf_index[-1] + 1))
