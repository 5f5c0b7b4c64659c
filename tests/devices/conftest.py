import sys

import pytest
import torch

from khop.ops.backends import selection
from tests import reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.fixture
def device(request, monkeypatch):
    """The device on which tensors use the backend named by the test's parameter."""
    monkeypatch.setattr(reference, "DEVICE", DEVICE)
    if DEVICE == "cuda":
        monkeypatch.setattr(selection, "forced_cuda_backend", request.param)
    else:
        monkeypatch.setattr(selection, "forced_backend", request.param)
    if request.param == "triton":
        monkeypatch.setattr("khop.kernels.cuda.partition.MAX_SEGMENT_LENGTH", 40)
    return DEVICE


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marks = [
            pytest.mark.triton,
            pytest.mark.skipif(sys.platform != "linux", reason="no Triton"),
        ]
        cases = ["torch", pytest.param("triton", marks=marks)]
        metafunc.parametrize("device", cases, indirect=True)
