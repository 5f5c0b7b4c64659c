import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import khop
from khop.data.shop import generate_shop
from tests.compatibility.formats import FIXTURE_DIRECTORY, read_tables
from tests.tasks.datasets import make_community_tables
from tests.training.distributed_worker import COMMANDS, compute_first_gradients

TORCHRUN_ARGUMENTS = (
    "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --max-restarts 1"
)
WORKER_ARGUMENTS = "-m tests.training.distributed_worker"


@pytest.fixture(scope="module")
def torchrun_result(tmp_path_factory):
    """Run each of COMMANDS twice with two ranks on 127.0.0.1. Rank 1 interrupts the second fit."""
    directory = tmp_path_factory.mktemp("job")
    khop.prepare(*make_community_tables(), out=directory / "store")
    khop.prepare(database=generate_shop(1_000), out=directory / "database_store")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [
        sys.executable,
        *TORCHRUN_ARGUMENTS.split(),
        f"--master-port={port}",
        *WORKER_ARGUMENTS.split(),
    ]
    python_path = os.pathsep.join(
        filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])])
    )
    run_options = {
        "cwd": directory,
        "env": os.environ | {"PYTHONPATH": python_path},
        "timeout": 300,
    }
    process = subprocess.run(command, capture_output=True, text=True, **run_options)
    assert process.returncode == 0, process.stderr
    return directory, process


def test_two_rank_gradients_equal_single_process_gradients(torchrun_result):
    expected = compute_first_gradients()
    assert len(expected) == 5
    assert all(any(gradient.any() for gradient in gradients) for gradients in expected.values())
    for rank in 0, 1:
        torch.testing.assert_close(torch.load(torchrun_result[0] / f"gradients{rank}.pt"), expected)


@pytest.mark.parametrize("task", COMMANDS)
def test_restart_after_a_rank_failure_writes_identical_files(torchrun_result, task):
    directory, process = torchrun_result
    assert process.stderr.count(f"Resuming from the checkpoint in {task}_resumed") == 1
    assert process.stdout.count("khop (auto)") == 2 * len(COMMANDS)
    for file in (directory / f"{task}_uninterrupted").iterdir():
        assert (directory / f"{task}_resumed" / file.name).read_bytes() == file.read_bytes()
    assert not (directory / f"{task}_resumed.checkpoint").exists()


def test_ranks_emit_no_warning(torchrun_result):
    assert "UserWarning" not in torchrun_result[1].stderr


def test_predict_does_not_join_a_process_group(monkeypatch):
    """Joining would block a rank that calls `predict` while the other ranks do not."""
    model = khop.load(directory := FIXTURE_DIRECTORY / "format2" / "nodes")
    monkeypatch.setattr(
        "khop.tasks.estimator.init_process_group",
        lambda: pytest.fail("init_process_group was called."),
    )
    assert len(model.predict(read_tables(directory))) == 60
