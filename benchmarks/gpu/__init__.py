"""Tests and timings on a CUDA GPU."""
