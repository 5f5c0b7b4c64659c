"""The tables of a collection of graphs: molecules, edge lists or records."""

from khop.preprocessing.molecules import read_molecules

__all__ = ["read_molecules"]
