import numpy as np
import torch
from scipy.sparse import csr_array

from khop.kernels.cpu.forest import find_leaves, fit_trees
from khop.kernels.cpu.paths import CanonicalCSR


def to_csr(x):
    x = csr_array(x.astype(np.float32))
    return CanonicalCSR(x.indptr.astype(np.int64), x.indices.astype(np.int32), x.data)


X = np.random.default_rng(0).integers(-2, 3, (400, 6)) * (np.arange(400) % 7 > 0)[:, None]
Y = np.column_stack([(X[:, 0] < -1) | (X[:, 3] > 0), X[:, 1] > 1]).astype(float)


def test_leaves_match_a_reference_traversal():
    trees = fit_trees(to_csr(X), 6, Y, 3, 5, seed=0)
    for x, leaves in zip(X, find_leaves(to_csr(X), X.shape[1], trees), strict=True):
        for root, leaf in zip(trees.roots, leaves, strict=True):
            node = root
            while child := trees.children[node]:
                node = root + child + (x[trees.columns[node]] / trees.thresholds[node] > 1)
            assert node == leaf


def test_trees_respect_min_samples_leaf_and_fit_every_output():
    trees = fit_trees(to_csr(X), 6, Y, 20, 5, seed=0)
    leaves = find_leaves(to_csr(X), X.shape[1], trees)
    counts = np.bincount(leaves.ravel())
    assert counts[trees.children == 0].min() >= 5
    for y in Y.T:
        means = np.bincount(leaves.ravel(), y.repeat(20)) / counts.clip(1)
        assert np.square(means[leaves].mean(1) - y).mean() < y.var() / 10


def test_results_do_not_depend_on_the_thread_count():
    previous_num_threads, forests = torch.get_num_threads(), []
    for num_threads in 1, 2:
        torch.set_num_threads(num_threads)
        forests.append(fit_trees(to_csr(X), 6, Y, 20, 2, seed=1))
    torch.set_num_threads(previous_num_threads)
    np.testing.assert_equal(*map(tuple, forests))
