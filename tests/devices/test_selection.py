"""Default device selection."""

import pytest
import torch

from khop import OptionError
from khop.training import devices


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """A GPU that accepts copies but has no kernels. Returns the list of copies made."""
    copies = []

    def copy_to(tensor, name):
        copies.append(name)
        return tensor

    def multiply(*_):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "to", copy_to)
    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply)
    return copies


def test_an_unsupported_gpu_falls_back_to_the_cpu_unless_requested(unsupported_gpu, caplog):
    assert devices.select_device(None).type == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(OptionError, match="no kernel image"):
        devices.select_device("cuda", row_count=1)


def test_small_tables_do_not_initialize_the_gpu(unsupported_gpu):
    devices.select_device(None, devices.MIN_ROWS_FOR_GPU - 1)
    assert unsupported_gpu == []
    devices.select_device(None, devices.MIN_ROWS_FOR_GPU)
    assert unsupported_gpu == ["cuda"]
