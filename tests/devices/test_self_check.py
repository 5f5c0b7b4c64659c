"""Triton runs only where its kernels pass the self-check."""

import sys

import pytest
import torch

from khop.ops.backends import selection
from tests.devices.conftest import DEVICE

pytestmark = [pytest.mark.triton, pytest.mark.skipif(sys.platform != "linux", reason="no Triton")]
CHECK_WITH_BROKEN_KERNEL = """
import runpy, torch, triton, triton.language as tl
from khop.kernels.cuda import spmm

@triton.jit
def load_neighbors(indices, positions, stop):
    is_edge = positions < stop - 1  # Drops each row's last edge.
    return is_edge, tl.load(indices + positions, is_edge, 0).to(tl.int64)

spmm.load_neighbors = load_neighbors
runpy.run_module("khop.training.kernel_check", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_correct_kernels_pass_and_the_result_is_cached(monkeypatch, caplog):
    assert selection.check_device(torch.device(DEVICE)), caplog.text
    monkeypatch.setattr(selection, "CHECK_COMMAND", [sys.executable, "-c", "raise SystemExit(1)"])
    assert selection.check_device(torch.device(DEVICE))
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert not selection.check_device(torch.device(DEVICE))


def test_a_broken_kernel_is_rejected(tmp_path, monkeypatch, caplog):
    (script := tmp_path / "broken.py").write_text(CHECK_WITH_BROKEN_KERNEL)
    monkeypatch.setattr(selection, "CHECK_COMMAND", [sys.executable, str(script)])
    assert not selection.check_device(torch.device(DEVICE))
    assert "failed: aggregate: AssertionError" in caplog.text
    assert "Using PyTorch's slower operators" in caplog.text


def test_crashed_check_fails_and_is_not_cached(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(selection, "CHECK_COMMAND", [sys.executable, "-c", "raise MemoryError"])
    assert not selection.check_device(torch.device(DEVICE))
    assert "MemoryError" in caplog.text
    assert not list(tmp_path.rglob("*.txt"))


def test_environment_variable_disables_triton(monkeypatch):
    monkeypatch.setattr(selection, "_check_results", {})
    monkeypatch.setattr(selection, "check_device", lambda device: True)
    assert selection.is_triton_usable(0)
    monkeypatch.setenv("KHOP_TRITON", "0")
    assert not selection.is_triton_usable(1)
