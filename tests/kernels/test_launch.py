import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

import khop
from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.csr import coo_to_csr
from khop.kernels.cpu.spmm import gather_rows

TRAINING_SCRIPT = """
import khop.kernels, sys, torch
(listener := khop.kernels.install_compile_listener(lambda: print("compiling"))).__enter__()
num_nodes, width = map(int, sys.argv[1:])
graph = khop.Graph(*torch.randint(num_nodes, (2, 5 * num_nodes)), num_nodes=num_nodes)
torch.set_num_threads(3)
network, x = khop.nn.GNN("gcn", [width, width, 3], 0.5), torch.randn(num_nodes, width)
for _ in range(2):
    network(graph, x).sum().backward()
assert torch.get_num_threads() == 3
assert not {"polars", "sklearn", "rich", "torch._dynamo"} & set(sys.modules)
"""


def run_operators(_=None):
    generator = torch.Generator().manual_seed(0)
    graph = khop.Graph(*torch.randint(3000, (2, 200_000), generator=generator))
    h = torch.from_numpy(np.random.default_rng(0).random((3000, 2, 20), np.float32))
    return khop.ops.attend(graph, h, h, khop.ops.aggregate(graph, h)).numpy().tobytes()


def test_cached_kernels_are_reused_across_processes_and_input_sizes(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    def run_script(*sizes):
        command = [sys.executable, "-c", TRAINING_SCRIPT, *sizes]
        return subprocess.check_output(command, env=environment, text=True)

    assert run_script("10", "4") == "compiling\n"
    assert run_script("30000", "101") == ""


def test_results_do_not_depend_on_the_thread_count():
    previous_num_threads, results = torch.get_num_threads(), set()
    for num_threads in (1, 2, 5):
        torch.set_num_threads(num_threads)
        results.add(run_operators())
    torch.set_num_threads(previous_num_threads)
    assert len(results) == 1


def test_results_match_across_concurrent_python_threads():
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run_operators, range(8))) == {run_operators()}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.parametrize(
    ("threading_layer", "start_methods"), [("omp", ["fork", "spawn"]), ("workqueue", ["fork"])]
)
def test_results_match_across_threads_and_worker_processes(threading_layer, start_methods):
    environment = os.environ | {"NUMBA_THREADING_LAYER": threading_layer, "NUMBA_NUM_THREADS": "2"}
    command = [sys.executable, Path(__file__).with_name("workers.py"), *start_methods]
    output = subprocess.check_output(command, env=environment, text=True, timeout=600)
    assert output == f"{threading_layer}\n"


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
@pytest.mark.parametrize("position", [0, 50_000, -1])
def test_out_of_bounds_index_in_any_chunk_raises_index_error(position):
    indices = np.zeros(100_000, np.int32)
    indices[position] = 1
    with pytest.raises(IndexError, match="_spmm"):
        gather_rows(np.ones((1, 20), np.float32), indices)
    with pytest.raises(IndexError, match="_count_row_entries"):
        coo_to_csr(indices, indices, np.zeros(1, np.int32), return_edge_ids=False)


def test_memory_is_aligned_and_reused_only_after_all_views_are_freed():
    first = empty((1000, 333), np.float32)
    address, view = first.ctypes.data, torch.from_numpy(first)[5:]
    assert address % 64 == 0
    del first
    second = empty((1000, 333), np.float32)
    assert second.ctypes.data != address
    del view
    assert empty((1000, 333), np.float32).ctypes.data == address
