"""Immutable graphs and sparse features, with their derived matrices cached."""

from khop.graph.builders import chain, complete, grid
from khop.graph.conversions import (
    from_networkx,
    from_pyg,
    from_scipy,
    to_networkx,
    to_pyg,
    to_scipy,
)
from khop.graph.features import IndexedRows, SparseMatrix
from khop.graph.graph import Graph
from khop.graph.hetero import HeteroGraph
from khop.graph.packed import Packed

__all__ = [
    "Graph",
    "HeteroGraph",
    "IndexedRows",
    "Packed",
    "SparseMatrix",
    "chain",
    "complete",
    "from_networkx",
    "from_pyg",
    "from_scipy",
    "grid",
    "to_networkx",
    "to_pyg",
    "to_scipy",
]
