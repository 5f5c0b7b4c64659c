"""Structural node features for a collection of graphs."""

import numpy as np
from scipy.sparse import csr_array, diags_array

from khop.graph import Graph, Packed

MAX_RANDOM_WALK_NODES = 1_000  # For a larger graph, the matrix powers could exhaust memory.
NODE_PAIR_CHUNK_SIZE = 20_000_000
NUM_DEGREE_CLASSES, NUM_WALK_LENGTHS = 6, 5


def chunk_by_cost(costs: np.ndarray, max_cost: float) -> list[np.ndarray]:
    """Sort the indices by `costs`, and split them into chunks that cost about `max_cost`."""
    order = np.argsort(costs, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(costs[order].cumsum() // max_cost)) + 1)


def compute_structural_features(graph: Graph) -> np.ndarray:
    """Compute log degree, one-hot degree, and return probabilities of 2- to 6-step random walks.

    Return probabilities detect cycles that message passing cannot (Dwivedi et al., 2022).
    """
    degree = (graph.in_degree + graph.out_degree + 1).numpy()[:, None] // 2
    probabilities = np.zeros((graph.num_nodes, NUM_WALK_LENGTHS))
    sizes, packed = graph.sizes.numpy(), Packed(graph)
    small = np.flatnonzero(sizes <= MAX_RANDOM_WALK_NODES)
    for chunk in chunk_by_cost(sizes[small] ** 2, NODE_PAIR_CHUNK_SIZE):
        batch, nodes, _ = packed[small[chunk]]
        entries = np.ones(batch.num_edges, bool), (batch.target.numpy(), batch.source.numpy())
        adjacency = csr_array(entries, (batch.num_nodes,) * 2)
        adjacency = (adjacency + adjacency.T).astype(np.float32)
        scale = diags_array(adjacency.sum(1).clip(1) ** -0.5)
        p1 = scale @ adjacency @ scale  # pᵏ has the diagonal of the k-step transition matrix.
        p2 = p1 @ p1
        p3 = p2 @ p1
        factors = (p1, p1), (p1, p2), (p2, p2), (p2, p3), (p3, p3)
        probabilities[nodes.numpy()] = np.column_stack([(a * b).sum(1) for a, b in factors])
    one_hot = degree == np.arange(NUM_DEGREE_CLASSES)
    return np.hstack([np.log1p(degree), one_hot, 4 * probabilities], dtype=np.float32)
