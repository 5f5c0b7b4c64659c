"""Graphs with a regular structure: sequences, images and sets."""

import itertools
import math
from typing import Any

import numpy as np

from khop.graph import checks
from khop.graph.adjacency_cache import AdjacencyCache
from khop.graph.checks import ArrayLike
from khop.graph.graph import Graph
from khop.graph.lazy import cached_property, disable_compile
from khop.kernels.cpu import csr as kernels


def chain(length: int, reach: int = 1) -> Graph:
    """Return a path of `length` nodes, each with edges from the `reach` nodes on either side.

    The relations are the offsets -reach, ..., -1, 1, ..., reach from target to source.
    """
    return _build_lattice((length,), reach)


def grid(height: int, width: int, reach: int = 1) -> Graph:
    """Return a row-major pixel grid in which each node has edges from all nodes within `reach`.

    The relations are the offsets in the order of a convolution kernel, without its centre.
    """
    return _build_lattice((height, width), reach)


@disable_compile
def _build_lattice(shape: tuple[int, ...], reach: int) -> Graph:
    shape = tuple(checks.check_integer("Each dimension", size) for size in shape)
    reach = checks.check_integer("reach", reach, 1)
    nodes = np.arange(checks.check_num_nodes(math.prod(shape)))
    padded = np.pad(nodes.reshape(shape), reach, constant_values=-1)
    offsets = list(itertools.product(range(2 * reach + 1), repeat=len(shape)))
    del offsets[len(offsets) // 2]
    sources = np.stack([padded[tuple(map(slice, x, np.add(x, shape)))].ravel() for x in offsets])
    relation, target = np.nonzero(sources >= 0)
    return Graph(sources[relation, target], target, num_nodes=len(nodes), relation=relation)


def complete(sizes: int | ArrayLike) -> Graph:
    """Return a complete graph with self-loops, or a batch of them if `sizes` is a sequence.

    Edges are sorted by target, then by source. Attention and pooling never materialize them.
    """
    return Complete([sizes] if isinstance(sizes, int | np.integer) else sizes)


class Complete(Graph):
    is_complete = True
    _max_size: int

    @disable_compile
    def __init__(self, sizes: ArrayLike) -> None:
        counts = checks.check_indices("sizes", sizes).astype(np.int64)
        num_nodes = checks.check_num_nodes(int(counts.sum()))
        cache = _CompleteGraphCache((num_nodes, num_nodes), counts)
        self._set_adjacency(cache, int(counts @ counts))
        vars(self).update(_max_size=int(counts.max(initial=0)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Complete, (self._sizes,)


class _CompleteGraphCache(AdjacencyCache):
    def get_implicit_csr(self) -> tuple[kernels.CSRArrays, np.ndarray]:
        nodes, sizes = np.arange(self.shape[0], dtype=np.int32), self.sizes
        indptr = np.concatenate([[0], sizes.repeat(sizes).cumsum()])
        return kernels.CSRArrays(nodes, indptr, nodes), (sizes.cumsum() - sizes).repeat(sizes)

    @cached_property
    def target(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(self.shape[0], dtype=np.int32).repeat(self.sizes.repeat(self.sizes))

    @cached_property
    def source(self) -> np.ndarray:  # type: ignore[override]
        (_, indptr, _), starts = self.get_implicit_csr()
        shifts = (starts - indptr[:-1]).repeat(np.diff(indptr))
        return (np.arange(indptr[-1]) + shifts).astype(np.int32)
