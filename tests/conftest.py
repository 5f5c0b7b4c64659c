import os
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # Spinning idle threads would starve the other workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch  # OpenMP reads its settings when it is loaded.

if not torch.cuda.is_available():  # Triton reads this once, and importing PyG imports Triton.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def datasets():
    """Return the directory of public datasets, which are not part of the repository."""
    directory = Path(os.environ.get("KHOP_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public datasets are missing: set KHOP_DATA to their directory")
    return directory
