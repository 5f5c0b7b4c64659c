"""Negative sampling: pairs of nodes that are not edges."""

import numpy as np
import torch
from torch import Tensor

from khop.errors import DataError
from khop.graph import Graph, checks


def non_links(
    graph: Graph,
    count: int,
    seed: int = 0,
    *,
    ordered: bool = False,
    sources: range | None = None,
    targets: range | None = None,
) -> Tensor:
    """Sample up to `count` distinct non-edges uniformly, as [2, count], without self-loops.

    Args:
        ordered: Whether (u, v) differs from (v, u), both as an edge and as a pair.
        sources, targets: Equal or disjoint ranges of candidate endpoints; all nodes by default.
    """
    num_nodes, count = graph.num_nodes, checks.check_integer("count", count)
    sources, targets = (range(num_nodes) if x is None else x for x in (sources, targets))
    if any(x.step != 1 or x.start < 0 or x.stop > num_nodes for x in (sources, targets)):
        raise DataError(f"sources and targets must be within range({num_nodes}), with step 1.")
    if sources != targets and max(sources.start, targets.start) < min(sources.stop, targets.stop):
        raise DataError(f"sources and targets must be equal or disjoint: {sources}, {targets}.")

    def encode_edges(source: np.ndarray, target: np.ndarray) -> np.ndarray:
        if not ordered:
            source, target = np.minimum(source, target), np.maximum(source, target)
        return source * num_nodes + target

    edge_keys = np.sort(encode_edges(checks.as_numpy(graph.source), checks.as_numpy(graph.target)))
    generator, num_pairs = np.random.default_rng(seed), len(sources) * len(targets)
    size = 2 * count + 16
    while True:
        pair_ids = generator.choice(num_pairs, min(size, num_pairs), replace=False)
        row, column = np.divmod(pair_ids, len(targets))
        pairs = np.stack([row + sources.start, column + targets.start])
        keys = encode_edges(*pairs)
        is_edge = edge_keys.searchsorted(keys) != edge_keys.searchsorted(keys, "right")
        is_negative = (pairs[0] != pairs[1]) & ~is_edge
        unique_rows = np.sort(np.unique(keys[is_negative], return_index=True)[1])
        if len(unique_rows) >= count or size >= num_pairs:
            break
        size *= 4
    if count and not len(unique_rows):
        raise DataError("Every pair of nodes is linked, so there are no negative examples.")
    return torch.from_numpy(pairs[:, is_negative][:, unique_rows[:count]])
