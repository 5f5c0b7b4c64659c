"""Small edge tables with learnable structure, and helpers for the link prediction tests."""

import numpy as np
import polars as pl

import khop


def make_ring_edges(node_count=200, seed=0):
    """Return random edges between nodes that are 1 to 8 positions apart on a ring."""
    rng = np.random.default_rng(seed)
    source = rng.integers(node_count, size=6 * node_count)
    target = (source + rng.integers(1, 9, len(source))) % node_count
    return to_edge_table(source, target)


def make_purchases(user_count=150, item_count=60, seed=0):
    """Return purchases in which customer % 5 == product % 5. Both id ranges start at 0."""
    rng = np.random.default_rng(seed)
    user = rng.integers(user_count, size=8 * user_count)
    item = rng.integers(item_count // 5, size=len(user)) * 5 + user % 5
    return pl.DataFrame({"customer": user, "product": item, "day": np.arange(len(user)) // 10})


def make_triples(entity_count=60):
    """Return triples with tail = (head + offset) % entity_count, for one offset per relation."""
    offsets = {"next": 1, "back": -1, "skip": 2, "return": -2}
    rows = [
        (f"e{head}", relation, f"e{(head + offset) % entity_count}")
        for relation, offset in offsets.items()
        for head in range(entity_count)
    ]
    return pl.DataFrame(rows, ["head", "relation", "tail"], orient="row")


def to_edge_table(source, target):
    """Return an edge table whose ids are the indices in `source` and `target`, prefixed by "n"."""
    edges = pl.DataFrame({"source": source, "target": target})
    return edges.select(pl.all().cast(str).str.replace("^", "n"))


def fit_model(edges, nodes=None, tables=None, **options):
    options = {"epochs": 20, "dim": 16, "threads": 1} | options
    return khop.LinkPredictor(**options).fit(khop.read(edges, nodes, **tables or {}))


def to_pair_set(frame, ordered=True):
    return {row if ordered else frozenset(row) for row in frame.select(pl.all().cast(str)).rows()}
