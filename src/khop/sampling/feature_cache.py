"""Node features that are too large for a GPU."""

import torch
from torch import Tensor

from khop.errors import DataError
from khop.graph import Graph, checks
from khop.graph.devices import get_free_memory, to_device
from khop.ops.backends.selection import get_backend


class FeatureCache:
    """`x` in pinned host memory, with the most frequently sampled rows also on `device`.

    Pass it to a batch's `take`. The GPU reads the other rows directly from the host. Do not write
    to `x` afterwards.

    Args:
        graph: Nodes with more outgoing edges are sampled more often, and are cached first.
        x: [nodes, features], on the host.
        capacity: The number of rows to cache. By default, as many as fill half the free memory.
    """

    def __init__(
        self, graph: Graph, x: Tensor, device: torch.device | str, capacity: int | None = None
    ) -> None:
        if x.ndim != 2 or len(x) != graph.num_nodes or not x.is_cpu or x.requires_grad:
            raise DataError(
                f"x must be a [{graph.num_nodes}, features] tensor on the CPU that needs no "
                f"gradient, not {list(x.shape)} on {x.device}."
            )
        device, x = torch.device(device), x.contiguous()
        if capacity is None:
            capacity = get_free_memory(device) // 2 // max(x[:1].nbytes, 1)
        order = graph.out_degree.cpu().argsort(descending=True, stable=True)
        cached_rows = order[: checks.check_integer("capacity", capacity)]
        slots = torch.full([len(x)], -1, dtype=torch.int32)
        slots[cached_rows] = torch.arange(len(cached_rows), dtype=torch.int32)
        self._table = x.pin_memory() if device.type == "cuda" else x
        self._cache, self._slots = x[cached_rows].to(device), slots.to(device)

    def __getitem__(self, nodes: Tensor) -> Tensor:
        """Return `x[nodes]` on the device, for a one-dimensional tensor `nodes`."""
        if nodes.ndim != 1 or nodes.dtype not in (torch.int32, torch.int64):
            raise IndexError(f"nodes must be an integer vector, not {nodes.dtype} {nodes.shape}.")
        if ((nodes < 0) | (nodes >= len(self._table))).any():
            raise IndexError(f"nodes must be from 0 to {len(self._table) - 1:,}.")
        if get_backend(self._cache) != "triton":
            return to_device(self._table[nodes.cpu()], self._cache.device)
        from khop.kernels.cuda.index_select import index_select_cached

        index = to_device(nodes.long().contiguous(), self._cache.device)
        return index_select_cached(self._table, self._cache, self._slots, index)
