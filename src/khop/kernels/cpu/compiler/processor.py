"""The SIMD features of the CPU that Numba compiles for."""

from llvmlite import binding
from numba import config

_CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()
_CPU_FEATURES = config.CPU_FEATURES
if _CPU_FEATURES is None:
    _CPU_FEATURES = "" if config.CPU_NAME else binding.get_host_cpu_features().flatten()

AVX512 = "+avx512f" in _CPU_FEATURES
ARM = binding.get_process_triple().startswith(("arm", "aarch"))
AMD = _CPU_NAME.startswith("znver")
LANES = 16 if AVX512 else 4 if ARM else 8  # float32 values in one register
NUM_REGISTERS = 32 if AVX512 or ARM else 16
