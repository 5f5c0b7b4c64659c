"""Compiled kernels on arrays. They do no bounds checking, so callers must validate indices."""

from khop.kernels.cpu.compiler.caching import install_compile_listener

__all__ = ["install_compile_listener"]
