"""The differentiable operators from which layers are written."""

from khop.ops.activate import activate
from khop.ops.aggregate import aggregate, convolve, pagerank
from khop.ops.attend import attend
from khop.ops.contrast import contrast
from khop.ops.edges import broadcast, edge_dot, edge_softmax, pool, to_edges, to_nodes
from khop.ops.linear import linear
from khop.ops.relate import relate
from khop.ops.relu_messages import sum_rectified

__all__ = [
    "activate",
    "aggregate",
    "attend",
    "broadcast",
    "contrast",
    "convolve",
    "edge_dot",
    "edge_softmax",
    "linear",
    "pagerank",
    "pool",
    "relate",
    "sum_rectified",
    "to_edges",
    "to_nodes",
]
