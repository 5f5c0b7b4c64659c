"""The graphs and network sizes that are timed. Every library reads the same saved arrays."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import CACHE, DATA

DROPOUT = 0.5
HEADS = 4
NUM_RELATIONS = 4
COMMUNITY_SIZE = 1000
INTRA_COMMUNITY_FRACTION = 0.8


@dataclass(frozen=True)
class GraphCase:
    """A graph and the layer widths trained on it. The counts are 0 for a public dataset."""

    widths: tuple[int, ...]
    num_nodes: int = 0
    num_edges: int = 0  # Each undirected edge counts twice.


CASES = {
    "sparse": GraphCase((128, 256, 256, 40), num_nodes=169_000, num_edges=2_200_000),
    "dense": GraphCase((128, 128, 40), num_nodes=50_000, num_edges=7_900_000),
    "cora-sized": GraphCase((1433, 64, 7), num_nodes=2_708, num_edges=10_556),
    "tolokers": GraphCase((10, 256, 256, 2)),
    "cora": GraphCase((1433, 64, 7)),
}


def is_available(name: str) -> bool:
    return bool(CASES[name].num_nodes) or (DATA / name).is_dir()


def prepare_graph(name: str) -> Path:
    """Return a file of source, target, relation, x and y, with each edge in both directions."""
    path = CACHE / f"{name}.npz"
    if not path.exists():
        rng = np.random.default_rng(0)
        case = CASES[name]
        pairs, x, y = generate_graph(case, rng) if case.num_nodes else read_graph(DATA / name)
        source, target = np.hstack([pairs, pairs[::-1]])
        relation = np.tile(rng.integers(NUM_RELATIONS, size=pairs.shape[1]), 2)
        CACHE.mkdir(exist_ok=True)
        temporary_path = path.with_suffix(".partial.npz")
        np.savez(temporary_path, source=source, target=target, relation=relation, x=x, y=y)
        temporary_path.rename(path)
    return path


def generate_graph(case: GraphCase, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return unique edges with log-normal degrees and communities, and random `x` and `y`."""
    cumulative_weights = np.append(0, rng.lognormal(size=case.num_nodes).cumsum())

    def sample_nodes(start: np.ndarray | int, stop: np.ndarray | int) -> np.ndarray:
        """Sample from [start, stop), with probability proportional to expected degree."""
        samples = rng.uniform(cumulative_weights[start], cumulative_weights[stop], case.num_edges)
        return cumulative_weights.searchsorted(samples, "right") - 1

    u = sample_nodes(0, case.num_nodes)
    start = u - u % COMMUNITY_SIZE
    in_community = sample_nodes(start, np.minimum(start + COMMUNITY_SIZE, case.num_nodes))
    v = np.where(
        rng.random(case.num_edges) < INTRA_COMMUNITY_FRACTION,
        in_community,
        sample_nodes(0, case.num_nodes),
    )
    keys = np.unique((np.minimum(u, v) * case.num_nodes + np.maximum(u, v))[u != v])
    pairs = np.divmod(rng.choice(keys, case.num_edges // 2, replace=False), case.num_nodes)
    x = rng.standard_normal((case.num_nodes, case.widths[0]), dtype=np.float32)
    y = rng.integers(case.widths[-1], size=case.num_nodes)
    return rng.permutation(case.num_nodes)[np.stack(pairs)], x, y


def read_graph(directory: Path) -> tuple[np.ndarray, ...]:
    """Return the edges, `x` and `y` of the dataset in `directory`, whose ids are row indices."""
    import polars as pl  # Other libraries' environments import this module, but lack Polars.

    edges, nodes = (pl.read_csv(path) for path in find_tables(directory))
    x = nodes.drop("id", "label", "split").cast(pl.Float32).to_numpy(order="c")
    y = nodes["label"].rank("dense").cast(pl.Int64).to_numpy() - 1
    return edges.to_numpy().T, x, y


def find_tables(directory: Path) -> tuple[Path, Path]:
    """Return the paths of the edge and node tables in `directory`, which may be compressed."""
    return next(directory.glob("edges.csv*")), next(directory.glob("nodes.csv*"))
