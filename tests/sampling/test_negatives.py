import itertools

import numpy as np
import pytest

import khop
from khop.sampling import non_links


def list_pairs(tensor):
    return list(zip(*tensor.tolist(), strict=True))


def test_a_path_has_three_unordered_non_links():
    negatives = list_pairs(non_links(khop.Graph([0, 1, 2], [1, 2, 3]), 10))
    assert sorted(map(sorted, negatives)) == [[0, 2], [0, 3], [1, 3]]


def test_ordered_pairs_include_the_reverse_of_an_edge():
    assert list_pairs(non_links(khop.Graph([0], [1]), 5, ordered=True)) == [(1, 0)]


def test_complete_graph_has_no_negatives():
    source, target = zip(*itertools.combinations(range(30), 2), strict=True)
    with pytest.raises(khop.DataError, match="Every pair"):
        non_links(khop.Graph(source, target), 1)
    assert sorted(list_pairs(non_links(khop.Graph(source[1:], target[1:]), 9))[0]) == [0, 1]


def test_endpoints_are_uniform_in_their_ranges_and_reproducible():
    graph, ranges = khop.Graph([0, 1], [100, 101], num_nodes=300), (range(100), range(100, 300))
    source, target = edge_index = non_links(graph, 8000, 1, sources=ranges[0], targets=ranges[1])
    assert len(set(list_pairs(edge_index)) - {(0, 100), (1, 101)}) == 8000
    assert set(source.tolist()) == set(ranges[0]) and set(target.tolist()) == set(ranges[1])
    assert np.ptp(np.bincount(source)) < 50
    assert edge_index.equal(non_links(graph, 8000, 1, sources=ranges[0], targets=ranges[1]))


@pytest.mark.parametrize(
    "options",
    [{"count": -1}, {"sources": range(9)}, {"sources": range(0, 4, 2)}, {"targets": range(2)}],
)
def test_invalid_counts_and_ranges_raise(options):
    with pytest.raises(khop.DataError, match=next(iter(options))):
        non_links(khop.Graph([0], [3]), **{"count": 1} | options)
