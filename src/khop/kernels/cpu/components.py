"""Connected components by union-find."""

import numpy as np

from khop.kernels.cpu.compiler.launch import inline_function, kernel


@inline_function
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _union_edges(_: int, source: np.ndarray, target: np.ndarray, parents: np.ndarray) -> None:
    for edge in range(len(source)):
        source_root = _find_root(parents, source[edge])
        target_root = _find_root(parents, target[edge])
        parents[max(source_root, target_root)] = min(source_root, target_root)
    # A parent has a lower index than its children, so one pass maps every node to its root.
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


def find_connected_components(source: np.ndarray, target: np.ndarray, num_nodes: int) -> np.ndarray:
    """Return, for each node, the lowest node index in its component."""
    parents = np.arange(num_nodes, dtype=np.int32)
    _union_edges(1, *(np.ascontiguousarray(index, np.int32) for index in (source, target)), parents)
    return parents
