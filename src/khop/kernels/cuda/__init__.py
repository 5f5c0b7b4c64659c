"""Triton kernels on contiguous tensors. They use no atomics, so results are deterministic.

These modules are imported lazily, when an operator first uses the Triton backend.
"""
