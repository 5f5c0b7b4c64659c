import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNEL_COUNTS = {"attention": 2, "neighbor_sampling": 3, "spmm": 2}
KERNEL_COUNTS |= dict.fromkeys(["fused_activation", "gemm", "index_select", "relu_messages"], 1)


@pytest.mark.triton
@pytest.mark.skipif(sys.platform != "linux", reason="no Triton")
def test_every_kernel_compiles_for_sm_80_and_sm_90():
    settings = {"cwd": ROOT, "env": os.environ | {"TRITON_INTERPRET": "0"}, "text": True}
    command = [sys.executable, "-m", "tests.devices.compiling"]
    processes = [
        subprocess.Popen([*command, n], stdout=subprocess.PIPE, **settings) for n in ("80", "90")
    ]
    for output in [process.communicate()[0] for process in processes]:
        assert Counter(name.partition(".")[0] for name in output.split()) == KERNEL_COUNTS


def test_layers_load_no_triton_table_or_command_line_library():
    code = (
        "import sys, torch, khop, khop.training.cuda_graph;"
        "khop.nn.GAT(2, 2)(khop.Graph([0], [1]), torch.ones(2, 2)).sum().backward();"
        "assert not {'triton', 'polars', 'cyclopts', 'rich', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
