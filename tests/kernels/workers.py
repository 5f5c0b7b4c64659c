"""A script that runs layers in threads and in forked and spawned workers, and compares results."""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import khop
from khop.kernels.cpu.compiler.launch import global_compiler_lock


def run_forward_backward(network, graph, x, _=None):
    out = network(graph, x)
    (gradient,) = torch.autograd.grad(out.square().mean(), next(network.parameters()))
    return out.detach(), gradient


def hold_compiler_lock(started):
    with global_compiler_lock:
        started.set()
        time.sleep(0.2)


def run_unloaded_kernel():
    return khop.sampling.Walker(khop.chain(2))([0], 3).tolist()


def main(start_methods):
    torch.set_num_threads(2)
    graph = khop.Graph(*torch.randint(6000, (2, 60_000)), num_nodes=6000)
    network = khop.nn.GNN("gcn", [32, 64, 8], directed=True)
    run_step = partial(run_forward_backward, network, graph, torch.randn(6000, 32))
    with ThreadPoolExecutor(4) as threads:  # No kernel is loaded and no cache is populated yet.
        results = list(threads.map(run_step, range(12)))
    assert multiprocessing.get_start_method(allow_none=True) is None
    numba.set_num_threads(1)
    expected = run_step()
    assert numba.get_num_threads() == 1

    for start_method in start_methods:
        threading.Thread(target=hold_compiler_lock, args=[started := threading.Event()]).start()
        started.wait()
        with multiprocessing.get_context(start_method).Pool(1) as pool:
            results += pool.map_async(run_step, range(2)).get(200)
            assert pool.apply_async(run_unloaded_kernel).get(200) == [[0, 1, 0]]
    if "fork" in start_methods:
        options = {"multiprocessing_context": "fork", "timeout": 200, "num_workers": 1}
        results += DataLoader(range(2), collate_fn=run_step, **options)
    for result in [*results, run_step()]:
        assert_close(tuple(result), expected)
    print(numba.threading_layer())


if __name__ == "__main__":
    main(sys.argv[1:])
