"""Random walks along the edges."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from khop.graph import Graph, checks
from khop.graph.checks import ArrayLike
from khop.kernels.cpu.random_walk import Node2VecBias, WalkAdjacency, sample_walks


class Walker:
    """Samples walks from source to target, with probabilities proportional to the edge weights.

    As in node2vec (Grover & Leskovec, 2016), the weight of returning to the previous node is
    divided by `p`, and the weight of moving to a node not adjacent to it is divided by `q`.
    """

    def __init__(self, graph: Graph, p: float = 1.0, q: float = 1.0) -> None:
        if not (0 < p < math.inf and 0 < q < math.inf):
            raise ValueError(f"p and q must be positive and finite, not {p} and {q}.")
        coo, weight, self._num_nodes = graph._adjacency, graph._get_weight_array(), graph.num_nodes
        checks.check_non_negative(weight)
        weight = np.ones(graph.num_edges) if weight is None else weight.astype(float)
        matrix = csr_array((weight, (coo.source, coo.target)), (graph.num_nodes,) * 2)
        matrix.eliminate_zeros()  # The constructor has summed duplicate edges.
        indptr, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
        self._transitions = WalkAdjacency(indptr, indices, _compute_row_cdfs(matrix))
        self._bias = Node2VecBias(*(float(min(p, 1.0, q) / divisor) for divisor in (p, 1.0, q)))

    def __call__(self, starts: ArrayLike, length: int, seed: int = 0) -> Tensor:
        """Return a walk of `length` nodes per start, padded with -1 after a sink node."""
        length, seed = checks.check_integer("length", length, 1), int(seed) % 2**63
        nodes = checks.check_indices("starts", starts, size=self._num_nodes)
        walks = sample_walks(self._transitions, self._bias, nodes, length, seed)
        return torch.from_numpy(walks).long()


def _compute_row_cdfs(matrix: csr_array) -> np.ndarray:
    """Return each row's cumulative probabilities, or an empty array for equal weights."""
    if (matrix.data == matrix.data[:1]).all():
        return np.empty(0)
    # Normalize before summing, so that large weights do not reduce later rows' precision.
    degrees = np.diff(matrix.indptr)
    cumulative = np.append(0, (matrix.data / matrix.sum(1).repeat(degrees)).cumsum())
    return cumulative[1:] - cumulative[matrix.indptr[:-1]].repeat(degrees)
