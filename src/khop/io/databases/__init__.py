"""Readers of whole databases. Each lists its tables, which are then read one at a time."""
