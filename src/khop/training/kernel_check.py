"""Run every Triton kernel on a small case against a reference, and print the result.

python -m khop.training.kernel_check cuda:0
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from khop import ops
from khop.graph import Graph
from khop.ops.backends import selection
from khop.ops.linear import MIN_TRITON_ROWS, MIN_TRITON_WIDTH
from khop.sampling import FeatureCache, NeighborLoader
from khop.training.cuda_graph import CudaGraphStep

NUM_NODES, HEADS, HEAD_WIDTH = 6, 2, 8
Case = Callable[[], list[Tensor]]


def find_failure(device: torch.device) -> str | None:
    """Return the first case where the Triton backend raises or differs from the torch backend."""
    previous = selection.forced_backend
    try:
        for name, case in _build_cases(device):
            selection.forced_backend = "torch"
            expected = case()
            selection.forced_backend = "triton"
            try:
                torch.testing.assert_close(case(), expected, rtol=1e-3, atol=1e-3)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                cause = " ".join(str(error).split())[:200]
                return f"{name}: {type(error).__name__}: {cause}"
    finally:
        selection.forced_backend = previous
    return None


def _build_cases(device: torch.device) -> Iterator[tuple[str, Case]]:
    from khop.kernels.cuda.partition import MAX_SEGMENT_LENGTH

    generator, hub_degree = torch.Generator().manual_seed(0), MAX_SEGMENT_LENGTH + 9
    source, target = torch.randint(NUM_NODES - 1, (2, 2 * hub_degree), generator=generator)
    target[:hub_degree], source[hub_degree:] = 0, 1  # Hub rows span several segments.
    graph = Graph(source, target, num_nodes=NUM_NODES)
    q, k, v = torch.randn(3, NUM_NODES, HEADS, HEAD_WIDTH, generator=generator).to(device)
    edges = torch.randn(len(source), 2, generator=generator).to(device)
    width = MIN_TRITON_WIDTH
    features = torch.randn(MIN_TRITON_ROWS, width, generator=generator).to(device) / width
    norm = torch.nn.LayerNorm(HEAD_WIDTH, device=device)

    def attend_gatv2(q: Tensor, k: Tensor, vector: Tensor) -> Tensor:
        return ops.attend(graph, q, k, k, "gatv2", vector=vector)

    def sum_rectified(h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.sum_rectified(graph, h, edges, weight, bias)

    operators: dict[str, Any] = {
        "aggregate": (partial(ops.aggregate, graph, reduce="mean"), v),
        "aggregate max": (partial(ops.aggregate, graph, reduce="max"), v),
        "edge_dot": (partial(ops.edge_dot, graph), q, k),
        "attend dot": (partial(ops.attend, graph), q, k, v),
        "attend additive": (partial(ops.attend, graph, score="additive"), q[..., 0], k[..., 0], v),
        "attend gatv2": (attend_gatv2, q, k, v[0]),
        "sum_rectified": (sum_rectified, q[:, 0], k[:4].flatten(0, 1)[:, :2], v[0, 0]),
        "linear": (ops.linear, features, features[:width], features[0]),
        "activate": (partial(ops.activate, activation="gelu", norm=norm), v),
    }
    for name, (operator, *inputs) in operators.items():
        yield name, partial(_differentiate, operator, inputs)
    if device.type == "cuda":
        step = partial(_differentiate, partial(ops.attend, graph), [q, k, v])
        yield (
            "CUDA graph",
            lambda: step() if selection.forced_backend == "torch" else CudaGraphStep(step)(),
        )

    time = torch.arange(len(source))
    options = {"edge_time": time, "seed_time": time[-3:], "exclude": [[0], [2]]}
    yield "sampling", partial(_sample_edges, graph, device, options)
    x, nodes = v.flatten(1).cpu(), torch.arange(NUM_NODES, device=device)
    yield "feature cache", lambda: [FeatureCache(graph, x, device, capacity=2)[nodes]]


def _differentiate(operator: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    inputs = [x.clone().requires_grad_() for x in inputs]
    out = operator(*inputs)
    grad_out = torch.arange(out.numel(), device=out.device).view_as(out).cos()
    return [out, *torch.autograd.grad(out, inputs, grad_out)]


def _sample_edges(graph: Graph, device: torch.device, options: Any) -> list[Tensor]:
    (batch,) = NeighborLoader(graph, [0, 1, 3], [3, 2], seed=0, device=device, **options)
    return [batch.graph.edges.sort().values]


if __name__ == "__main__":
    failure = find_failure(torch.device(sys.argv[1]))
    print(selection.PASSED if failure is None else selection.FAILED + failure)
