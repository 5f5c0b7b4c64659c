"""Compile, for the compute capability in argv[1], every kernel that the operators launch.

The interpreter accepts code that the compiler does not, and they cannot share a process.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from khop import Graph, ops
from khop.kernels.cuda import launch
from khop.kernels.cuda import neighbor_sampling as sampling
from khop.kernels.cuda.gemm import gemm
from khop.kernels.cuda.index_select import index_select_cached
from khop.ops.backends import selection
from tests.ops.test_attend import make_inputs

compiled = set()


def compile_only(kernel, grid, *arguments, num_warps=4, **constants):
    bound = dict(zip(kernel.arg_names, arguments, strict=False))
    constants |= {name: None for name, value in bound.items() if value is None}
    constants |= {
        p.name: bound[p.name] for p in kernel.params if p.is_constexpr and p.name in bound
    }
    signature = {
        n: "constexpr" if n in constants else mangle_type(bound[n]) for n in kernel.arg_names
    }
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    result = triton.compile(
        ASTSource(kernel, signature, constants), target, {"num_warps": num_warps}
    )
    assert result.asm["cubin"] and "atom." not in result.asm["ptx"]
    compiled.add(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")


def run_forward_backward(function, *tensors, dtype):
    tensors = [x.to(dtype).requires_grad_() for x in tensors]
    function(*tensors).sum().backward()


def main():
    launch.run_kernel, selection.forced_backend = compile_only, "triton"
    graph = Graph([1] * 600, [0] * 600, num_nodes=3)
    h, norm = torch.randn(3, 40), torch.nn.LayerNorm(40)
    for dtype, score, activation in [
        (torch.float32, "gatv2", "relu"),
        (torch.bfloat16, "dot", "gelu"),
        (torch.float16, "additive", "elu"),
    ]:
        inputs = make_inputs(graph, score, has_edge_inputs=score != "additive")

        def attend(*x, score=score, inputs=inputs):
            return ops.attend(graph, score=score, dropout=0.5, **dict(zip(inputs, x, strict=True)))

        def activate(x, activation=activation):
            layer_norm = None if activation == "elu" else norm
            return ops.activate(x, activation, bias=x[0], norm=layer_norm, dropout=0.5, residual=x)

        run_forward_backward(attend, *inputs.values(), dtype=dtype)
        run_forward_backward(activate, h, dtype=dtype)
        run_forward_backward(lambda x: ops.aggregate(graph, x, "mean", add=x), h, dtype=dtype)
    run_forward_backward(lambda x: ops.aggregate(graph, x, "max"), h, dtype=torch.float32)
    run_forward_backward(lambda x: ops.edge_dot(graph, x, x), h, dtype=torch.float64)
    edges, weight = torch.randn(600, 2), torch.randn(40, 2)
    run_forward_backward(
        lambda x: ops.sum_rectified(graph, x, edges, weight, x[0]), h, dtype=torch.float32
    )
    nodes, indices = torch.arange(3), torch.zeros(9, dtype=torch.int32)
    for weights in None, torch.ones(9):
        sampling.sample_edges((nodes, 3 * nodes, 3 * nodes + 3), 2, 2**40, indices, weights, None)
    sampling.truncate_ranges(nodes, nodes, torch.zeros(9).double(), torch.zeros(3).double())
    gemm(torch.randn(3, 64), torch.randn(64, 64), torch.randn(1, 64))
    index_select_cached(h, h, indices, nodes)
    print(*sorted(compiled))


if __name__ == "__main__":
    main()
