"""Test and time the CUDA backend: PYTHONPATH=src python -m benchmarks.gpu

It needs no network access. Without Polars, the tests of the estimators are skipped.
"""

import argparse
import os
import subprocess
import sys

import torch

from benchmarks.gpu import kernels, sampled, steps
from benchmarks.graphs import CASES, prepare_graph
from benchmarks.measure import ROOT, print_table

SUITES = ("tests", "steps", "kernels", "sampled")
MAX_TEST_WORKERS = 12


def start_tests() -> subprocess.Popen:
    workers = str(min(os.cpu_count() or 1, MAX_TEST_WORKERS))
    command = [sys.executable, "-m", "pytest", "-q", "-n", workers, "--tb=short", "tests/devices"]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    return subprocess.Popen([*command, "-k", "not sm_80"], cwd=ROOT, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    generated_graphs = [name for name, case in CASES.items() if case.num_nodes]
    parser.add_argument("--graphs", nargs="+", choices=generated_graphs, default=generated_graphs)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, flush=True)
    test_process = start_tests() if "tests" in arguments.suites else None
    for name in arguments.graphs:
        prepare_graph(name)
    status = test_process.wait() if test_process else 0
    if "steps" in arguments.suites:
        rows = steps.measure_steps(arguments.graphs)
        print_table("Training steps", steps.HEADER, rows)
    if "kernels" in arguments.suites:
        bandwidth = kernels.measure_bandwidth()
        title = f"Kernels at width {kernels.WIDTH}, lower bounds at {bandwidth / 1e12:.2f} TB/s"
        print_table(title, kernels.HEADER, kernels.measure_kernels(arguments.graphs, bandwidth))
    if "sampled" in arguments.suites:
        print_table("Sampled epochs", sampled.HEADER, sampled.measure_epochs())
    sys.exit(status)


if __name__ == "__main__":
    main()
