from itertools import pairwise

import numpy as np
import pytest
from scipy.sparse import csr_array

from khop.kernels.cpu.gemm import gemm_packed, pack_panels
from khop.kernels.cpu.top_k import select_top_k
from khop.models.links import paths


# The extreme costs force one algorithm each, and 8 selects a mixture of both.
@pytest.mark.parametrize("cost", [0, 8, 10**9])
@pytest.mark.parametrize("sizes", [(30, 7, 30), (30, 30, 30, 30)])
@pytest.mark.parametrize("hub_count", [0, 3, 30])
# At these sizes, hubs are selected only if min_savings is 0.
@pytest.mark.parametrize("min_savings", [0, paths.MIN_HUB_SAVINGS])
def test_paths_match_a_dense_product(monkeypatch, sizes, cost, hub_count, min_savings):
    monkeypatch.setattr(paths, "MAX_HUBS", hub_count)
    monkeypatch.setattr(paths, "MIN_HUB_SAVINGS", min_savings)
    monkeypatch.setattr(paths, "BINARY_SEARCH_COST", cost)
    monkeypatch.setattr(paths, "SPMM_SPEEDUP", cost)
    rng = np.random.default_rng(0)
    factors = [
        rng.normal(size=shape) * (rng.random(shape) < rng.random((shape[0], 1)) ** 3)
        for shape in pairwise(sizes)
    ]
    scorer, expected = paths.PathScorer(*map(csr_array, factors)), np.linalg.multi_dot(factors)
    links = rng.integers(30, size=(3, 70))
    for _ in range(2):  # The second pass checks that the accumulator was cleared.
        scores = scorer.score_candidates(links, range(3, 30)).numpy()
        assert scores == pytest.approx(expected[links[0], 3:], abs=1e-4)
        scores = scorer.score_links(links).numpy()
        assert scores == pytest.approx(expected[links[0], links[2]], abs=1e-4)
    assert scorer.score_links(links[:, :0]).shape == (0,)


@pytest.mark.parametrize("node_count", [1000, 10_000])
def test_paths_through_a_hub_are_traversed_once(node_count):
    nodes = np.arange(1, node_count)
    edge_index = np.append(nodes, nodes), np.append(0 * nodes, np.roll(nodes, 1))  # A wheel graph.
    adjacency = csr_array((np.ones(len(edge_index[0])), edge_index), (node_count, node_count))
    adjacency = adjacency + adjacency.T
    rows = paths.PathRows([adjacency] * 3, paths.SparseAccumulator.allocate(1, node_count))
    assert rows.path_counts.max() <= 6 * node_count and rows.path_counts[1:].max() <= 12
    assert rows.compute_rows(np.array([5])) == pytest.approx(
        (adjacency[[5]] @ adjacency @ adjacency).toarray()
    )


@pytest.mark.parametrize("width", [1, 5, 128, 700])
@pytest.mark.parametrize("k", [1, 4, 200])
def test_top_k_matches_a_stable_sort(width, k):
    matrix = np.random.default_rng(0).integers(40, size=(9, width)).astype(np.float32)
    matrix[matrix < 4] = -np.inf
    scores, indices = select_top_k(matrix, k)
    for row, row_scores, row_indices in zip(matrix, scores, indices, strict=True):
        expected = np.argsort(-row, kind="stable")[: min(k, np.isfinite(row).sum())]
        assert row_indices[np.isfinite(row_scores)].tolist() == expected.tolist()
        assert row_scores[: len(expected)].tolist() == row[expected].tolist()


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 5, 64), (36, 70, 1000)])
def test_packed_gemm_matches_float64(shape):
    (num_rows, depth, width), rng = shape, np.random.default_rng(0)
    a, b = (rng.standard_normal((size, depth), np.float32) for size in (num_rows, width))
    expected = a.astype(float) @ b.T
    assert gemm_packed(a, pack_panels(b), width) == pytest.approx(expected, abs=1e-4)
