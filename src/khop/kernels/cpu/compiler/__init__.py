"""Compilation, caching and SIMD intrinsics. Only this package uses Numba's internal API."""
