"""Atomic writes, resource limits and other utilities that are independent of graphs."""
