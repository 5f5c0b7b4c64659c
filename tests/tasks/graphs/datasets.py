"""Small tables of molecules, of cycle and path graphs, and of medical visits."""

from itertools import product

import numpy as np
import polars as pl

import khop

SCAFFOLDS = [
    "c1ccccc1",
    "c1ccncc1",
    "C1CCCCC1",
    "C1CCCC1",
    "c1ccsc1",
    "C1CCOC1",
    "C1CC1",
    "C1CCNCC1",
]
SUBSTITUENTS = ["", "C", "CCCC", "O", "CO", "N", "Cl", "C(=O)O", "Cc2ccoc2", "OC2CCC2"]


def add_split_column(table):
    splits = np.resize(["train", "val", "train", "test", "train"], len(table))
    return table.with_columns(split=np.random.default_rng(0).permutation(splits))


def make_molecules():
    table = pl.DataFrame({"smiles": list(map("".join, product(SCAFFOLDS, SUBSTITUENTS)))})
    oxygen_count = pl.col("smiles").str.count_matches("[Oo]")
    return {"graphs": add_split_column(table.with_columns(label=oxygen_count + 0.5))}


def make_rings_and_paths(graph_count=80):
    """Return cycle and path graphs that differ only in their edges. Node ids are per graph."""
    rng, nodes, edges = np.random.default_rng(0), [], []
    for graph in range(graph_count):
        size, name = rng.integers(4, 9), f"{graph:03}"
        nodes += [(name, n, rng.choice(["red", "blue"]), rng.normal()) for n in range(size)]
        edges += [(name, n, (n + 1) % size, rng.random()) for n in range(size - graph % 2)]
    names = [f"{graph:03}" for graph in range(graph_count)]
    graphs = pl.DataFrame({"graph_id": names, "label": np.resize(["ring", "path"], graph_count)})
    return {
        "graphs": add_split_column(graphs),
        "nodes": pl.DataFrame(nodes, ["graph_id", "id", "colour", "mass"], orient="row"),
        "edges": pl.DataFrame(edges, ["graph_id", "source", "target", "length"], orient="row"),
    }


def make_visits(visit_count=100):
    """Return visits whose label is whether diagnosis 0 occurs.

    Diagnosis k co-occurs with treatment k with probability 0.8.
    """
    rng, nodes, labels = np.random.default_rng(0), [], []
    for visit in range(visit_count):
        diagnoses = rng.choice(6, rng.integers(1, 4), replace=False)
        nodes += [(visit, "diagnosis", f"d{k}") for k in diagnoses]
        nodes += [(visit, "treatment", f"t{k}") for k in diagnoses if rng.random() < 0.8]
        labels.append(0 in diagnoses)
    return {
        "graphs": add_split_column(pl.DataFrame({"visit": range(visit_count), "label": labels})),
        "nodes": pl.DataFrame(nodes, ["visit", "type", "code"], orient="row"),
    }


def fit_model(tables, **options):
    options = {"label": "label", "epochs": 3, "hidden": 16, "batch_size": 8, "threads": 1} | options
    return khop.GraphPredictor(**options).fit(khop.read(**tables))


def get_float_values(predictions):
    return predictions.select(pl.selectors.float()).to_numpy()
