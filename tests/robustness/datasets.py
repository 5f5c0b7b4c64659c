"""A small configuration of each type of model, and its input tables."""

import khop
from tests.tasks import datasets as nodes
from tests.tasks.graphs import datasets as graphs
from tests.tasks.links import datasets as links

SMALL_OPTIONS = {"hidden": 8, "epochs": 5, "effort": "quick"}


def make_node_tables():
    return dict(zip(("edges", "nodes"), nodes.make_community_tables(60), strict=True))


MODELS = {
    "nodes": (khop.NodePredictor, make_node_tables, {"label": "label", **SMALL_OPTIONS}),
    "sampled": (
        khop.NodePredictor,
        make_node_tables,
        {"label": "label", "fanout": [3, 3], **SMALL_OPTIONS},
    ),
    "links": (
        khop.LinkPredictor,
        lambda: {"edges": links.make_purchases(30, 20)},
        {"bipartite": True, "time": "day", "dim": 4, "epochs": 5},
    ),
    "records": (
        khop.GraphPredictor,
        lambda: graphs.make_visits(40),
        {"label": "label", "node_type": "type", **SMALL_OPTIONS},
    ),
    "deepwalk": (
        khop.Embedder,
        lambda: {"edges": links.make_ring_edges(30)},
        {"dim": 4, "walks": 2},
    ),
    "encoder": (khop.Embedder, make_node_tables, {"dim": 4, **SMALL_OPTIONS}),
}


def fit_model(name, **options):
    """Return the fitted estimator `MODELS[name]`, and its tables."""
    estimator_class, make_tables, defaults = MODELS[name]
    tables = make_tables()
    return estimator_class(**defaults | options).fit(khop.read(**tables)), tables
