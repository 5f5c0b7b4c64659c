"""Time each command at two sizes, 10× apart: python -m benchmarks.growth [GRAPH or STEP ...]

Every fit has a fixed number of epochs, so that the work per node is the same at both sizes.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.environments import KHOP_ENVIRONMENT
from benchmarks.measure import format_usage, parse_names, print_table

NODE_COUNTS = 100_000, 1_000_000  # A star has one edge per node, and a random graph has four.
TOPOLOGIES = "star", "random"
EDGE_ARGUMENTS = "--edges {0}/edges.csv"
TABLE_ARGUMENTS = EDGE_ARGUMENTS + " --nodes {0}/nodes.csv"
TRAINING_ARGUMENTS = "--epochs 2 --effort quick --hidden 16"
FIT_NODES = f"fit nodes {TABLE_ARGUMENTS} --label label {TRAINING_ARGUMENTS}"
STEPS = {
    "nodes": f"{FIT_NODES} --out {{0}}/nodes",
    "predict": f"predict {{0}}/nodes {TABLE_ARGUMENTS} --out {{0}}/p.csv",
    "explain": f"explain {{0}}/nodes {TABLE_ARGUMENTS} --node 0",
    "sampled": f"{FIT_NODES} --fanout 5,5 --out {{0}}/sampled",
    "deepwalk": f"embed {EDGE_ARGUMENTS} --dim 16 --walks 1 --length 10 --out {{0}}/deepwalk",
    "encoder": f"embed {TABLE_ARGUMENTS} --dim 16 {TRAINING_ARGUMENTS} --out {{0}}/encoder",
    "links": f"fit links {EDGE_ARGUMENTS} --dim 16 --epochs 1 --negatives 64 --out {{0}}/links",
    "pairs": f"predict {{0}}/links {EDGE_ARGUMENTS} --pairs {{0}}/edges.csv --out {{0}}/p.csv",
}


def write_tables(directory: Path, topology: str, size: int) -> None:
    rng = np.random.default_rng(0)
    edge_index = [np.zeros(size, int), np.arange(1, size + 1)]
    edge_index = edge_index if topology == "star" else rng.integers(size, size=(2, 4 * size))
    edges = pl.DataFrame({"source": edge_index[0], "target": edge_index[1]})
    edges.write_csv(directory / "edges.csv")
    nodes = pl.DataFrame(rng.normal(size=(size + 1, 4)).round(3)).with_row_index("id")
    label = nodes["column_0"] > rng.normal(size=size + 1)
    nodes.with_columns(label=label).write_csv(directory / "nodes.csv")


def measure_growth(topology: str, steps: list[str]) -> Iterator[list[str]]:
    with TemporaryDirectory() as small_directory, TemporaryDirectory() as large_directory:
        for directory, size in zip((small_directory, large_directory), NODE_COUNTS, strict=True):
            write_tables(Path(directory), topology, size)
        for step in steps:
            commands = (
                STEPS[step].format(directory).split()
                for directory in (small_directory, large_directory)
            )
            small_usage, large_usage = (
                KHOP_ENVIRONMENT.run_python("-m", "khop", *command, "--force")
                for command in commands
            )
            yield [
                topology,
                step,
                *map(format_usage, (small_usage, large_usage)),
                f"{large_usage.seconds / small_usage.seconds:.1f}×",
            ]


if __name__ == "__main__":
    names = parse_names(__doc__, [*TOPOLOGIES, *STEPS])
    topologies = [topology for topology in TOPOLOGIES if topology in names] or TOPOLOGIES
    steps = [step for step in STEPS if step in names] or list(STEPS)
    header = ["Graph", "Step", *(f"{size:,} nodes" for size in NODE_COUNTS), "Growth in time"]
    print_table(
        "Growth",
        header,
        (row for topology in topologies for row in measure_growth(topology, steps)),
    )
