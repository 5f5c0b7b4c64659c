"""The tiny, real and large input datasets, and the hyperparameters of both libraries."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.graphs import find_tables
from benchmarks.measure import CACHE, DATA

HIDDEN, DIM, TOP_K, NUM_SOURCES = 64, 64, 10, 10_000
NODE_EPOCHS, LINK_EPOCHS, LINK_BATCH_SIZE, GRAPH_EPOCHS, GRAPH_BATCH_SIZE = 100, 2, 65_536, 10, 64
SIZES = {"tiny": (200, 1_000, 60), "large": (200_000, 2_000_000, 20_000)}  # Nodes, edges, graphs.
NUM_FEATURES, NUM_CLASSES = 24, 6


@dataclass(frozen=True)
class InputFiles:
    edges: Path
    nodes: Path
    collection: Path
    """A directory of graphs.csv, nodes.csv and edges.csv."""
    sources: Path
    """The nodes to recommend links for."""


def prepare_files(name: str) -> InputFiles:
    directory = CACHE / f"end-to-end-{name}"
    directories = (
        (DATA / "tolokers", DATA / "proteins")
        if name == "real"
        else (directory, directory / "collection")
    )
    if not (sources := directory / "sources.csv").exists():
        (directory / "collection").mkdir(parents=True, exist_ok=True)
        if name in SIZES:
            node_count, edge_count, graph_count = SIZES[name]
            _write_ring_graph(directory, node_count, edge_count)
            _write_tree_collection(directory / "collection", graph_count)
        ids = pd.read_csv(find_tables(directories[0])[1])["id"][:NUM_SOURCES]
        ids.rename("source").to_csv(sources, index=False)
    return InputFiles(*find_tables(directories[0]), directories[1], sources)


def _write_ring_graph(directory: Path, size: int, edge_count: int) -> None:
    """Write a graph of `size` nodes with string ids and no communities to `directory`.

    Edge lengths along a ring are heavy-tailed, and 10% of the edges go to hubs.
    """
    rng = np.random.default_rng(0)
    ids = np.array([f"user-{value:09x}" for value in rng.choice(16**9, size, replace=False)])
    source = rng.integers(size, size=edge_count)
    nearby_node = (source + 1 + size / 200 * rng.pareto(1.2, edge_count)).astype(int) % size
    hub = rng.permutation(size)[(size * rng.random(edge_count) ** 4).astype(int)]
    target = np.where(rng.random(edge_count) < 0.1, hub, nearby_node)
    pd.DataFrame({"source": ids[source], "target": ids[target]}).to_csv(
        directory / "edges.csv", index=False
    )
    label = np.arange(size) * 2 * NUM_CLASSES // size % NUM_CLASSES
    x = (
        rng.normal(size=(size, NUM_FEATURES))
        + 0.1 * rng.normal(size=(NUM_CLASSES, NUM_FEATURES))[label]
    )
    nodes = pd.DataFrame(x.round(4)).add_prefix("x")
    nodes.insert(0, "id", ids)
    nodes["label"] = np.char.add("class ", label.astype(str))
    nodes["split"] = rng.choice(["train", "val", "test"], size, p=[0.6, 0.2, 0.2])
    nodes.sample(frac=1, random_state=0).to_csv(directory / "nodes.csv", index=False)


def _write_tree_collection(directory: Path, num_graphs: int) -> None:
    """Write `num_graphs` random trees, whose branching factor depends on their label."""
    rng = np.random.default_rng(0)
    sizes, label = rng.integers(5, 50, num_graphs), rng.integers(2, size=num_graphs)
    graph = np.arange(num_graphs).repeat(sizes)
    index = np.arange(len(graph)) - (sizes.cumsum() - sizes)[graph]
    parent = (index * rng.random(len(graph)) ** (1 + label[graph])).astype(int)
    node_type = rng.choice(list("abcdef"), len(graph))
    frames = {
        "graphs": pd.DataFrame({"graph_id": range(num_graphs), "label": label}),
        "nodes": pd.DataFrame({"graph_id": graph, "id": index, "category": node_type}),
        "edges": pd.DataFrame({"graph_id": graph, "source": index, "target": parent})[index > 0],
    }
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
