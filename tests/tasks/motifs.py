"""BA-Shapes (Ying et al., 2019): five-node house motifs attached to a Barabási-Albert graph."""

import networkx as nx
import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import khop

MOTIF_EDGES = [(0, 1), (1, 2), (2, 3), (3, 0), (4, 2), (4, 3)]
MOTIF_LABELS = ["bottom", "bottom", "middle", "middle", "top"]


def make_house_motifs(base_size=300, motif_count=80, seed=0):
    rng = np.random.default_rng(seed)
    edges = [(u, v, False) for u, v in nx.barabasi_albert_graph(base_size, 5, seed).edges]
    for offset in range(base_size, base_size + 5 * motif_count, 5):
        edges += [(offset + u, offset + v, True) for u, v in MOTIF_EDGES]
        edges.append((offset, int(rng.integers(base_size)), False))
    edges = pl.DataFrame(edges, ["source", "target", "planted"], orient="row")
    labels = ["none"] * base_size + MOTIF_LABELS * motif_count
    nodes = pl.DataFrame({"id": range(len(labels)), "label": labels})
    return edges.cast({"source": str, "target": str}), nodes.cast({"id": str})


def compute_edge_auc(model, edges, nodes, node_count):
    """Return the mean ROC AUC of the edge attributions of `node_count` test nodes in motifs.

    For each node, the positives are the edges of its motif.
    """
    data, scores = khop.read(edges.drop("planted"), nodes), []
    motif_nodes = nodes.filter(pl.col("label") != "none", model.split_ == "test")
    for node_id in motif_nodes["id"][:node_count]:
        edge_effects = model.explain(data, node_id).edges
        is_motif_edge = (edge_effects[:, :2].cast(int).to_numpy() // 5 == int(node_id) // 5).all(1)
        assert is_motif_edge.sum() == len(MOTIF_EDGES)
        scores.append(roc_auc_score(is_motif_edge, edge_effects["effect"].abs()))
    return np.mean(scores)
