"""Generated tables of any size, with skewed degrees, communities, shuffled ids and labels."""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.graphs import COMMUNITY_SIZE, INTRA_COMMUNITY_FRACTION
from benchmarks.measure import CACHE

EDGES_PER_FILE, NODES_PER_FILE = 10_000_000, 500_000


@dataclass(frozen=True)
class GeneratedDataset:
    num_nodes: int
    num_edges: int  # Each row of the edge table is one undirected edge.
    num_features: int
    num_classes: int

    def prepare_tables(self) -> Path:
        """Return a directory that holds `edges`, as CSV files, and `nodes`, as Parquet files."""
        directory = CACHE / "-".join(map(str, astuple(self)))
        if not directory.exists():
            temporary_directory, rng = directory.with_suffix(".partial"), np.random.default_rng(0)
            ids = rng.permutation(self.num_nodes)
            for name in "edges", "nodes":
                (temporary_directory / name).mkdir(parents=True, exist_ok=True)
            for start in range(0, self.num_edges, EDGES_PER_FILE):
                edge_index = ids[
                    self._sample_edges(min(EDGES_PER_FILE, self.num_edges - start), rng)
                ]
                table = pl.DataFrame({"source": edge_index[0], "target": edge_index[1]})
                table.write_csv(temporary_directory / "edges" / f"{start:012}.csv")
            labels = ids.argsort() // COMMUNITY_SIZE % self.num_classes
            class_means = rng.standard_normal((self.num_classes, self.num_features), np.float32)
            for start in range(0, self.num_nodes, NODES_PER_FILE):
                y = labels[start : start + NODES_PER_FILE]
                x = rng.standard_normal((len(y), self.num_features), np.float32)
                x += class_means[y] * (0.3 / self.num_features**0.5)
                table = pl.DataFrame(x).with_columns(id=start + np.arange(len(y)), label=y)
                table.write_parquet(
                    temporary_directory / "nodes" / f"{start:012}.parquet", compression="lz4"
                )
            temporary_directory.rename(directory)
        return directory

    def _sample_edges(self, num_edges: int, rng: np.random.Generator) -> np.ndarray:
        communities = rng.integers(self.num_nodes // COMMUNITY_SIZE, size=(2, num_edges))
        is_intra_community = rng.random(num_edges) < INTRA_COMMUNITY_FRACTION
        communities[1] = np.where(is_intra_community, *communities)
        offsets = (COMMUNITY_SIZE * rng.random((2, num_edges)) ** 2).astype(int)
        return communities * COMMUNITY_SIZE + offsets


PRODUCTS = GeneratedDataset(2_400_000, 62_000_000, 100, 47)  # The size of ogbn-products.
MILLION_NODES = GeneratedDataset(1_000_000, 20_000_000, 32, 10)
TEN_MILLION_NODES = GeneratedDataset(10_000_000, 200_000_000, 32, 10)
