"""Time the conversion of a CSV edge list with string ids to CSR, in khop and in pandas + PyG.

    python -m benchmarks.reading [MILLIONS_OF_EDGES ...] [--undirected]
    python -m benchmarks.reading --sets

Each library runs in a fresh process and builds a CSR matrix without duplicates. Times omit imports
and compilation; peak memory is that of the whole process. `--sets` times reading, encoding and
inspecting public datasets, which are the first steps of a fit.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from benchmarks.measure import (
    CACHE,
    DATA,
    Usage,
    format_time,
    format_usage,
    print_table,
    run_command,
)

LIBRARIES = {"khop": "khop", "c": "pandas + PyG", "pyarrow": "pandas (pyarrow engine) + PyG"}
DATASETS = {  # Maps a directory name to its label column, edge file and node file.
    "cora": ("label", "edges.csv", "nodes.csv.gz"),
    "amazon_photo": ("label", "edges.csv", "nodes.parquet"),
    "tolokers": ("label", "edges.csv.gz", "nodes.csv.gz"),
    "facebook_pages": ("page_type", "edges.csv", "target.csv"),
}
WORKER_COMMAND = (sys.executable, "-W", "ignore", "-m", "benchmarks.reading")


def prepare_edge_file(edge_count: int) -> Path:
    """Return a CSV file with skewed degrees, ten edges per node and ids like `user_0012345`."""
    path = CACHE / f"edges-{edge_count}.csv"
    if not path.exists():
        import numpy as np
        import polars as pl

        rng, node_count = np.random.default_rng(0), edge_count // 10
        ids = "user_" + pl.Series(rng.permutation(node_count)).cast(pl.String).str.zfill(7)
        source, target = (rng.random((2, edge_count)) ** 2 * node_count).astype(np.int64)
        path.parent.mkdir(exist_ok=True)
        frame = pl.DataFrame({"source": ids.gather(source), "target": ids.gather(target)})
        frame.write_csv(path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def read_with_khop(path: Path, directed: bool) -> int:
    from khop import read
    from khop.data.encoding import fit_tables
    from khop.options.tables import TableOptions

    graph = fit_tables(read(path), TableOptions(directed=directed)).graph.edges.graph
    return len(graph.get_matrix().csr_arrays.indices)


def read_with_pandas(path: Path, directed: bool, engine: str) -> int:
    import pandas as pd
    import torch
    from torch_geometric.utils import to_torch_csr_tensor, to_undirected

    frame = pd.read_csv(path, dtype=str, keep_default_na=False, engine=engine)
    codes, ids = pd.factorize(pd.concat([frame["target"], frame["source"]], ignore_index=True))
    del frame
    edge_index = torch.from_numpy(codes).view(2, -1)
    if not directed:
        edge_index = to_undirected(edge_index, num_nodes=len(ids))
    matrix = to_torch_csr_tensor(edge_index, size=len(ids), is_coalesced=not directed)
    return len(matrix.col_indices())


def run_worker(library: str, path: Path, directed: bool) -> None:
    for file in prepare_edge_file(200_000), path:  # Warm up imports and compilation first.
        start = time.perf_counter()
        edge_count = (
            read_with_khop(file, directed)
            if library == "khop"
            else read_with_pandas(file, directed, library)
        )
    print(time.perf_counter() - start, edge_count)


def compare_libraries(row_count: int, undirected: bool) -> list[str]:
    prepare_edge_file(200_000)
    path, usages, edge_counts = prepare_edge_file(row_count), [], set()
    for library in LIBRARIES:
        options = ["--library", library, "--file", path, *["--undirected"] * undirected]
        usage = run_command(*WORKER_COMMAND, *options)
        seconds, edge_count = usage.output.split()[-2:]
        usages.append(Usage(float(seconds), usage.peak_bytes))
        edge_counts.add(edge_count)
    if len(edge_counts) > 1:
        raise RuntimeError(f"The libraries built different graphs, with {edge_counts} edges.")
    khop_usage, *references = usages
    ratios = [
        f"{format_usage(reference)} ({reference.seconds / khop_usage.seconds:.1f}×)"
        for reference in references
    ]
    return [f"{row_count:,}", format_usage(khop_usage), *ratios]


def time_inspection(name: str) -> None:
    from khop import inspect, read

    label, edges, nodes = DATASETS[name]
    start = time.perf_counter()
    inspect(read(DATA / name / edges, DATA / name / nodes), label=label).describe(brief=True)
    print(time.perf_counter() - start)


def measure_dataset(name: str) -> list[str]:
    times = [run_command(*WORKER_COMMAND, "--set", name).parse_last_number() for _ in range(3)]
    return [name, format_time(statistics.median(times))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("millions", nargs="*", type=float, default=[1, 3, 10])
    parser.add_argument("--undirected", action="store_true", help="add the reverse edges")
    parser.add_argument("--sets", action="store_true", help="time public datasets instead")
    parser.add_argument("--set", choices=DATASETS, help=argparse.SUPPRESS)
    parser.add_argument("--library", choices=LIBRARIES, help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.set:
        return time_inspection(arguments.set)
    if arguments.sets:
        return print_table(
            "Read, encode and inspect", ["Dataset", "Median of 3"], map(measure_dataset, DATASETS)
        )
    if arguments.library:
        return run_worker(arguments.library, arguments.file, not arguments.undirected)
    rows = (
        compare_libraries(round(millions * 1e6), arguments.undirected)
        for millions in arguments.millions
    )
    title = f"CSV to {'undirected' if arguments.undirected else 'directed'} CSR, text ids"
    print_table(title, ["Edges", *LIBRARIES.values()], rows)


if __name__ == "__main__":
    main()
