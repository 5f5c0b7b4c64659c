"""A copy of an `Adjacency` on a GPU, with the same sampling interface."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from khop.graph.devices import to_device
from khop.kernels.cuda import neighbor_sampling as kernels
from khop.sampling.adjacency import Adjacency, clamp_fanout


class DeviceAdjacency:
    """Takes and returns tensors on `device` in place of NumPy arrays."""

    relabel_nodes = staticmethod(kernels.relabel_nodes)

    def __init__(self, host: Adjacency, device: torch.device) -> None:
        self._host, self._device = host, device
        # These copies are not pinned, which would double their memory on the host.
        csr = host.csr
        self.csr = replace(csr, indptr=csr.indptr.to(device), indices=csr.indices.to(device))
        self.weight, self.relation, self._time = (
            None if array is None else torch.from_numpy(array).to(device)
            for array in (host.weight, host.relation, host.time)
        )
        self._degrees: dict[bool, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_host"), name)

    def as_array(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)

    def get_edge_ranges(self, nodes: Tensor, cutoffs: Tensor | None) -> tuple[Tensor, ...]:
        starts, stops = self.csr.indptr[nodes], self.csr.indptr[1:][nodes]
        if cutoffs is not None:
            assert self._time is not None
            kernels.truncate_ranges(starts, stops, self._time, cutoffs)
        return nodes, starts, stops

    def sample_edges(
        self, ranges: Any, fanout: int, seed: int, weighted: bool, excluded: np.ndarray
    ) -> tuple[Tensor, ...]:
        weights = self.weight if weighted else None
        excluded_keys = self.as_array(excluded) if len(excluded) else None
        indptr, positions, inverse_probability = kernels.sample_edges(
            ranges, clamp_fanout(fanout), seed, self.csr.indices, weights, excluded_keys
        )
        return indptr, positions, inverse_probability, self.csr.indices[positions]

    def get_edge_ids(self, positions: Tensor) -> Tensor:
        return self.csr.edge_ids[positions]

    def get_degrees(self, nodes: Tensor, cutoffs: Tensor | None, self_loops: bool) -> Tensor:
        if cutoffs is not None:
            on_host = nodes.numpy(force=True), cutoffs.numpy(force=True)
            return self.as_array(self._host.get_degrees(*on_host, self_loops))
        if self_loops not in self._degrees:
            degrees = self._host.get_degrees(np.arange(self.num_nodes), None, self_loops)
            self._degrees[self_loops] = self.as_array(degrees)
        return self._degrees[self_loops][nodes]
