"""A node order for cache locality, in which consecutive nodes share neighbors."""

import numpy as np

from khop.kernels.cpu.compiler.launch import kernel
from khop.kernels.cpu.csr import CSRArrays

_NUM_ITERATIONS = 6
# At most this many neighbors are sampled per node, which bounds the cost on dense graphs.
_MAX_NEIGHBORS = 32
_MAX_CLUSTER_SIZE = 4096


@kernel
def _propagate_labels(
    _: int,
    csr: CSRArrays,
    labels: np.ndarray,
    cluster_sizes: np.ndarray,
    label_counts: np.ndarray,
    neighbor_labels: np.ndarray,
) -> None:
    for iteration in range(_NUM_ITERATIONS):
        for node in range(labels.size):
            start, stop = csr.indptr[node], csr.indptr[node + 1]
            stride = (stop - start + _MAX_NEIGHBORS - 1) // _MAX_NEIGHBORS
            num_sampled = (stop - start) // max(stride, 1)
            for i in range(num_sampled):
                neighbor_labels[i] = labels[csr.indices[start + i * stride + iteration % stride]]
            current_label = best_label = labels[node]
            for i in range(num_sampled):
                label_counts[neighbor_labels[i]] += 1
            best_count = label_counts[current_label]
            for i in range(num_sampled):
                label = neighbor_labels[i]
                if label_counts[label] > best_count and cluster_sizes[label] < _MAX_CLUSTER_SIZE:
                    best_label, best_count = label, label_counts[label]
                label_counts[label] = 0
            cluster_sizes[current_label] -= 1
            cluster_sizes[best_label] += 1
            labels[node] = best_label


def compute_cluster_order(csr: CSRArrays) -> np.ndarray:
    """Order the nodes by label propagation cluster. `csr` is square, with rows in natural order."""
    labels = csr.row_order.copy()
    cluster_sizes, label_counts = np.ones_like(labels), np.zeros(labels.size, np.uint8)
    _propagate_labels(
        1, csr, labels, cluster_sizes, label_counts, np.empty(_MAX_NEIGHBORS, np.int32)
    )
    return np.argsort(labels, kind="stable").astype(np.int32)
