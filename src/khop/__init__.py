"""Graph neural networks for the tables you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from khop.errors import DataError, KhopError, OptionError
from khop.utils import fork_guard  # noqa: F401  (Registers its fork handlers on import.)

if TYPE_CHECKING:
    from khop import graph, nn, ops, sampling
    from khop.data.inspection import inspect
    from khop.graph import (
        Graph,
        HeteroGraph,
        chain,
        complete,
        from_networkx,
        from_pyg,
        from_scipy,
        grid,
        to_networkx,
        to_pyg,
        to_scipy,
    )
    from khop.ops import pagerank
    from khop.pyg import accelerate
    from khop.tables.sources import read
    from khop.tasks.embeddings.embedder import Embedder
    from khop.tasks.embeddings.vectors import nearest, pair_embeddings, pair_scores
    from khop.tasks.graphs.predictor import GraphPredictor
    from khop.tasks.links.predictor import LinkPredictor
    from khop.tasks.loading import load
    from khop.tasks.nodes.predictor import NodePredictor
    from khop.tasks.preparation import prepare
    from khop.tasks.rows.predictor import RowPredictor

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "Embedder",
    "Graph",
    "GraphPredictor",
    "HeteroGraph",
    "KhopError",
    "LinkPredictor",
    "NodePredictor",
    "OptionError",
    "RowPredictor",
    "accelerate",
    "chain",
    "complete",
    "from_networkx",
    "from_pyg",
    "from_scipy",
    "graph",
    "grid",
    "inspect",
    "load",
    "nearest",
    "nn",
    "ops",
    "pagerank",
    "pair_embeddings",
    "pair_scores",
    "prepare",
    "read",
    "sampling",
    "to_networkx",
    "to_pyg",
    "to_scipy",
]

# Imports are lazy, so `khop --help` does not load PyTorch and `khop.nn` does not load Polars.
_SUBPACKAGES = ("graph", "nn", "ops", "sampling")
_MODULE_BY_NAME = {  # All other names in `__all__` come from `khop.graph`.
    "accelerate": "khop.pyg",
    "pagerank": "khop.ops",
    "inspect": "khop.data.inspection",
    "read": "khop.tables.sources",
    "Embedder": "khop.tasks.embeddings.embedder",
    **dict.fromkeys(["nearest", "pair_embeddings", "pair_scores"], "khop.tasks.embeddings.vectors"),
    "GraphPredictor": "khop.tasks.graphs.predictor",
    "LinkPredictor": "khop.tasks.links.predictor",
    "NodePredictor": "khop.tasks.nodes.predictor",
    "RowPredictor": "khop.tasks.rows.predictor",
    "load": "khop.tasks.loading",
    "prepare": "khop.tasks.preparation",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"khop.{name}")
    if name in __all__:
        return getattr(import_module(_MODULE_BY_NAME.get(name, "khop.graph")), name)
    raise AttributeError(f"module 'khop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
