"""Benchmarks of `khop fit rows`."""
