"""Mini-batches of seeds with their sampled neighbourhoods, for custom training loops."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from khop.errors import DataError
from khop.graph import Graph, checks
from khop.graph.checks import ArrayLike, check_integer
from khop.graph.devices import get_free_memory
from khop.ops.backends.selection import get_backend
from khop.sampling.adjacency import NO_EXCLUDED_EDGES, Adjacency
from khop.sampling.neighbor_sampler import NeighborSampler, SampledBatch, encode_pairs
from khop.sampling.prefetch import prefetch_map


class NeighborLoader:
    """Each epoch yields every seed once, with new samples. The same `seed` gives the same epochs.

    Args:
        seeds: Node indices, a node mask, or links as [2, count].
        fanout: The maximum number of incoming edges per node at each hop, from the seeds outward;
            -1 takes all. Edges are sampled without replacement.
        weighted: Sample in proportion to the edge weights, rather than uniformly.
        directed: Sample outgoing edges too, for `GNN(directed=True)`.
        edge_time, seed_time: Sample only edges with `edge_time` <= the seed's `seed_time`.
        exclude: Pairs as [2, count] whose edges, in both directions, are never sampled. By default,
            each mini-batch's target links are excluded; False excludes nothing.
        induced: Include every edge among the sampled nodes, in every block.
        seed: By default, drawn from PyTorch's generator.
        workers: The number of prefetching threads. It does not affect the results.
        device: The device of the batches' tensors. A CUDA GPU with enough memory for the graph also
            does the sampling, and selects the same edges as the CPU.
    """

    def __init__(
        self,
        graph: Graph,
        seeds: ArrayLike,
        fanout: Sequence[int],
        batch_size: int = 1024,
        *,
        shuffle: bool = True,
        weighted: bool = False,
        directed: bool = False,
        edge_time: ArrayLike | None = None,
        seed_time: ArrayLike | None = None,
        exclude: ArrayLike | bool | None = None,
        induced: bool = False,
        seed: int | None = None,
        workers: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        self._fanout = [check_integer("Each fanout", count, -1) for count in fanout]
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self.shuffle, self.workers = shuffle, check_integer("workers", workers)
        self._seeds = check_seeds("seeds", seeds, graph.num_nodes)
        times = _check_times(edge_time, graph.num_edges, seed_time, self._seeds.shape[-1])
        self._edge_time, self._seed_time = times
        self._excludes_seeds = self._seeds.ndim == 2 and (exclude is None or exclude is True)
        self._excluded_edges = NO_EXCLUDED_EDGES
        if exclude is not None and not isinstance(exclude, bool):
            if (pairs := check_seeds("exclude", exclude, graph.num_nodes)).ndim != 2:
                raise DataError("exclude must hold pairs of nodes, as [2, count].")
            self._excluded_edges = encode_pairs(pairs)
        self._graph, self._device = graph, torch.device(device)
        self._weighted, self._directed, self._induced = weighted, directed, induced
        self._sampler = self._build_sampler()
        self.seed = int(torch.randint(2**62, ())) if seed is None else check_integer("seed", seed)
        self.epoch = 0  # The index of the next epoch.

    def _build_sampler(self) -> NeighborSampler:
        if self._weighted:
            checks.check_non_negative(self._graph._get_weight_array())
        directions, time = (False, True) if self._directed else (False,), self._edge_time
        adjacencies: Any = [Adjacency.from_graph(self._graph, x, time) for x in directions]
        probe, size = torch.empty(0, device=self._device), sum(x.nbytes for x in adjacencies)
        # Half of the free memory is left for training.
        if get_backend(probe) == "triton" and 2 * size <= get_free_memory(probe.device):
            from khop.sampling.device_adjacency import DeviceAdjacency

            adjacencies = [DeviceAdjacency(adjacency, probe.device) for adjacency in adjacencies]
        options = self._fanout, self._weighted, self._induced, self._excluded_edges
        return NeighborSampler(adjacencies, *options, probe.device)

    @property
    def seeds(self) -> np.ndarray:
        """A copy, so that writing to it cannot corrupt a kernel's indices."""
        return self._seeds.copy()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampler": None}  # It holds closures, which cannot be pickled.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._sampler = self._build_sampler()

    def __len__(self) -> int:
        return -(-self._seeds.shape[-1] // self.batch_size)

    def __iter__(self) -> Iterator[SampledBatch]:
        generator, size = np.random.default_rng([self.seed, self.epoch]), self._seeds.shape[-1]
        self.epoch += 1
        order = generator.permutation(size) if self.shuffle else np.arange(size)
        random_seeds = generator.integers(2**62, size=len(self)).tolist()

        def sample_batch(batch_index: int) -> SampledBatch:
            index = order[batch_index * self.batch_size :][: self.batch_size]
            seeds = self._seeds[..., index]
            times = None if self._seed_time is None else self._seed_time[index]
            exclude = seeds if self._excludes_seeds else None
            return self._sampler(seeds, random_seeds[batch_index], times, exclude, index)

        is_on_host = isinstance(self._sampler.adjacencies[0], Adjacency)
        return prefetch_map(sample_batch, range(len(self)), self.workers if is_on_host else 0)


def check_seeds(name: str, values: ArrayLike, num_nodes: int) -> np.ndarray:
    """Convert node indices or a node mask to [count] indices, and links to [2, count]."""
    array = checks.as_numpy(values)
    if array.dtype == bool:
        if array.shape != (num_nodes,):
            shape = list(array.shape)
            raise DataError(f"The mask {name} must have shape [{num_nodes}], not {shape}.")
        return np.flatnonzero(array)
    if array.ndim == 2 and len(array) == 2:
        return np.stack([checks.check_indices(name, row, size=num_nodes) for row in array])
    return checks.check_indices(name, array, size=num_nodes)


def _check_times(
    edge_time: ArrayLike | None, num_edges: int, seed_time: ArrayLike | None, num_seeds: int
) -> list[Any]:
    """Convert both times to float64, or to int64 since float64 would round nanoseconds."""
    if edge_time is None and seed_time is None:
        return [None, None]
    times = [checks.as_numpy(edge_time), checks.as_numpy(seed_time)]
    if [x.shape for x in times] != [(num_edges,), (num_seeds,)]:
        raise DataError("edge_time must have one value per edge, and seed_time one per seed.")
    dtype = np.result_type(*times)
    if dtype.kind not in "iufM" or any(np.isnan(x).any() for x in times):
        raise DataError("Times must be numbers or dates, and none may be missing.")
    return [x.astype(dtype).astype("f8" if dtype.kind == "f" else "i8") for x in times]
