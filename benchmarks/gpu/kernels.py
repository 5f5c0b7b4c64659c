"""Compare the time of each kernel with its memory bandwidth bound.

The bound is the time to read the inputs and write the result once, at the bandwidth of a
device-to-device copy.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.timing import load_graph, measure_device_seconds
from benchmarks.graphs import HEADS
from benchmarks.libraries import khop, pyg
from benchmarks.measure import format_time
from khop import ops

WIDTH = 128
HEADER = ["Graph", "Kernel", "Time", "Lower bound"]


def measure_bandwidth() -> float:
    """Return the device memory bandwidth, in bytes read and written per second."""
    buffer = torch.rand(1 << 28, device="cuda")
    return (
        2 * buffer.nbytes / measure_device_seconds(partial(torch.neg, buffer, out=buffer.clone()))
    )


def measure_kernels(graph_names: list[str], bandwidth: float) -> Iterator[list[str]]:
    for name in graph_names:
        edges = load_graph(name)[0]
        graph, csr = khop.build_graph(edges, "sum"), pyg.build_graph(edges, "sum")
        h, q, k, v = torch.randn(4, edges.num_nodes, WIDTH, device="cuda")
        q, k, v = (x.unflatten(1, (HEADS, -1)) for x in (q, k, v))
        scores = torch.randn(graph.num_edges, HEADS, device="cuda")
        feature_bytes, index_bytes = h.nbytes, 4 * graph.num_edges
        cases = {
            "aggregate": (partial(ops.aggregate, graph, h), 2 * feature_bytes + index_bytes),
            "cuSPARSE SpMM": (partial(torch.mm, csr, h), 2 * feature_bytes + 2 * index_bytes),
            "attend": (partial(ops.attend, graph, q, k, v), 4 * feature_bytes + index_bytes),
            "attend, with backward": (
                partial(_attend_with_backward, graph, q, k, v),
                12 * feature_bytes + 3 * index_bytes,
            ),
            "edge_dot": (
                partial(ops.edge_dot, graph, q, k),
                2 * feature_bytes + index_bytes + scores.nbytes,
            ),
            "edge_softmax": (
                partial(ops.edge_softmax, graph, scores),
                2 * scores.nbytes + index_bytes,
            ),
            "pool": (partial(ops.pool, graph, h), feature_bytes),
            "activate": (partial(ops.activate, h, dropout=0.5), 2 * feature_bytes),
        }
        for kernel, (call, transferred_bytes) in cases.items():
            times = measure_device_seconds(call), transferred_bytes / bandwidth
            yield [name, kernel, *map(format_time, times)]


def _attend_with_backward(graph, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(ops.attend(graph, *inputs), inputs, inputs[2])
