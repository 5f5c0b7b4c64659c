"""A training step that is captured once as a CUDA graph, and then replayed by one call."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")
WARMUP_STEPS = 2  # These compile the kernels and copy the adjacency to the device.


class CudaGraphStep(Generic[Result]):
    """`step` must do the same work on the same tensors each time. Its results are overwritten.

    Random numbers that are drawn on the device, such as dropout masks, differ in every replay.
    """

    def __init__(self, step: Callable[[], Result]) -> None:
        stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARMUP_STEPS):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(self._graph):
            self._result = step()

    def __call__(self) -> Result:
        self._graph.replay()
        return self._result
