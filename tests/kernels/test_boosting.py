import numpy as np
import pytest

from khop.kernels.cpu.boosting import L2_PENALTY, find_leaves, fit_tree


@pytest.mark.parametrize("num_outputs", [1, 16, 19])
def test_each_split_maximizes_the_gain(num_outputs):
    rng = np.random.default_rng(0)
    bins, residual = (
        rng.integers(8, size=(5, 300), dtype=np.uint8),
        rng.normal(size=(300, num_outputs)),
    )
    features, split_bins = fit_tree(bins, 8, residual, 3)

    def compute_gain(mask, feature, split_bin):
        children = mask & (bins[feature] <= split_bin), mask & (bins[feature] > split_bin)
        return sum(
            (residual[child].sum(0) ** 2).sum() / (child.sum() + L2_PENALTY) for child in children
        )

    node_masks = [np.ones(300, bool)]
    for mask, feature, split_bin in zip(node_masks, features, split_bins, strict=False):
        best_gain = max(compute_gain(mask, *split) for split in np.ndindex(5, 7))
        assert compute_gain(mask, feature, split_bin) == pytest.approx(best_gain, rel=1e-4)
        node_masks += [mask & (bins[feature] <= split_bin), mask & (bins[feature] > split_bin)]
    leaves = find_leaves(bins.T, np.stack([features] * 2), np.stack([split_bins, split_bins + 8]))
    assert leaves.tolist() == [np.argmax(node_masks[7:], 0).tolist(), [0] * 300]


@pytest.mark.parametrize("features", [[[0, 1]], [[2]], [[-1]]])
def test_invalid_trees_are_rejected(features):
    with pytest.raises(ValueError, match="trees must be complete"):
        find_leaves(np.zeros((3, 2)), np.array(features), np.array(features))
