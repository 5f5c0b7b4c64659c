import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from khop import Graph
from khop.ops import aggregate
from tests import reference
from tests.ops.test_aggregate import REDUCTIONS
from tests.reference import assert_matches


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(0, 40), st.integers(1, 70), st.sampled_from(REDUCTIONS))
def test_random_graphs_with_ties_match_dense(nodes, edges, width, reduce):
    graph = Graph(*torch.randint(nodes, (2, edges)), num_nodes=nodes)
    assert_matches(
        lambda h, w: aggregate(graph, h, reduce, weight=w),
        lambda h, w: reference.aggregate(graph, h, w, reduce),
        torch.randint(-2, 3, (width, nodes)).float().T,  # Not contiguous.
        torch.randint(1, 3, (edges,)).float(),
    )
