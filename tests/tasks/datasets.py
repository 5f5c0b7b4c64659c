"""A small graph of three communities, whose features are only weakly correlated with the label."""

import numpy as np
import polars as pl

import khop

CLASSES = np.array(["007", "none", "é b"])


def make_community_tables(num_nodes=300, seed=0):
    """Return the edge table and the node table."""
    rng = np.random.default_rng(seed)
    community = np.arange(num_nodes) % 3
    ids = np.array([f"n{index}" for index in range(num_nodes)])
    source = rng.integers(num_nodes, size=5 * num_nodes)
    same_community = rng.integers(num_nodes // 3, size=len(source)) * 3 + community[source]
    target = np.where(
        rng.random(len(source)) < 0.85, same_community, rng.integers(num_nodes, size=len(source))
    )
    edges = pl.DataFrame({"source": ids[source], "target": ids[target]})
    nodes = pl.DataFrame(
        {
            "id": ids,
            "label": CLASSES[community],
            "split": rng.choice(["train", "val", "test"], num_nodes, p=[0.5, 0.25, 0.25]),
            **{f"x{k}": (community == k) + rng.normal(size=num_nodes) for k in range(3)},
        }
    )
    return edges, nodes


def fit_node_predictor(edges, nodes, **options):
    options = {"label": "label", "epochs": 30, "effort": "quick", "threads": 1} | options
    return khop.NodePredictor(**options).fit(khop.read(edges=edges, nodes=nodes))


def compute_accuracy(predictions, nodes):
    joined = predictions.join(nodes, on="id")
    return (joined["label_predicted"] == joined["label"]).mean()


def replace_labels(nodes, mask, label="007"):
    return nodes.with_columns(label=pl.when(mask).then(pl.lit(label)).otherwise("label"))
