"""The Python environment of each compared library, and its installation."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

from benchmarks.measure import COMPILE_MESSAGE, ROOT, Usage, run_command

ENVIRONMENTS_DIRECTORY = ROOT / "benchmarks" / ".peers"
REQUIREMENTS = {
    "dgl": "torch==2.2.1 numpy<2 dgl==2.1.0 torchdata==0.7.1 "
    "pandas pyyaml pydantic setuptools packaging",
    "pyg": "torch==2.13.0 torch-geometric==2.8.1 pandas pyarrow scipy",
    "gensim": "gensim==4.4.0",
    "chemprop": "torch==2.13.0 chemprop==2.3.1",
    "pykeen": "torch==2.13.0 pykeen==1.11.1",
    "relbench": "relbench==3.1.0 pytorch-frame==0.3.0 sentence-transformers",
    "kumo": "torch==2.13.0 kumo-engine[text]==1.0.0",
    "featuretools": "featuretools==1.31.0 pandas<3 pyarrow setuptools<81",
}
# PyG's compiled samplers are not on PyPI. Any REQUIREMENTS are installed on top of these.
PYG_LIB = "python=3.11 pyg-lib=0.4.0=cpu* pytorch_sparse pytorch_geometric pytorch=*=cpu*"
CONDA_REQUIREMENTS = {"pyg-lib": PYG_LIB, "relbench": f"{PYG_LIB} pip"}


@dataclass(frozen=True)
class Environment:
    """A library's environment. If `tuned`, PyTorch's allocator uses transparent huge pages."""

    library: str
    tuned: bool = False

    def __str__(self) -> str:
        return self.library + "-tuned" * self.tuned

    def run_python(self, *arguments: object) -> Usage:
        """Run and measure this environment's Python interpreter with `arguments`."""
        python = sys.executable if self == KHOP_ENVIRONMENT else install_environment(self.library)
        tuning_variables = {"THP_MEM_ALLOC_ENABLE": "1"} if self.tuned else {}
        launch = partial(run_command, python, *arguments, DGLBACKEND="pytorch", **tuning_variables)
        usage = launch()
        return launch() if COMPILE_MESSAGE in usage.output else usage  # Exclude compilation time.


KHOP_ENVIRONMENT = Environment("khop")
DGL, DGL_TUNED = Environment("dgl"), Environment("dgl", tuned=True)
PYG, PYG_TUNED = Environment("pyg"), Environment("pyg", tuned=True)
ENVIRONMENTS = (KHOP_ENVIRONMENT, DGL, DGL_TUNED, PYG, PYG_TUNED)


def install_environment(library: str) -> str:
    """Return the interpreter path of the environment of `library`. Create it on first use."""
    directory = ENVIRONMENTS_DIRECTORY / library
    python = str(directory / "bin" / "python")
    if not directory.exists():
        print(f"Installing {library} in {directory}", file=sys.stderr)
        try:
            if library in CONDA_REQUIREMENTS:
                create_command = [
                    "micromamba",
                    "create",
                    "-q",
                    "-y",
                    "-c",
                    "conda-forge",
                    "-p",
                    directory,
                ]
                subprocess.run([*create_command, *CONDA_REQUIREMENTS[library].split()], check=True)
            else:
                subprocess.run([sys.executable, "-m", "venv", directory], check=True)
            if library in REQUIREMENTS:
                pip = [python, "-m", "pip", "install", "--quiet"]
                subprocess.run([*pip, *REQUIREMENTS[library].split()], check=True)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    return python
