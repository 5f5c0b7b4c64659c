"""Sampling, stores and large graphs: python -m benchmarks.scale [SUITE ...]

The generated tables take 7 GB under benchmarks/.cache, and the largest store 15 GB in TMPDIR.
"""

import json
import sys
import time
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import khop
from benchmarks import graphs
from benchmarks.environments import DGL_TUNED, KHOP_ENVIRONMENT, Environment
from benchmarks.large import MILLION_NODES, PRODUCTS, TEN_MILLION_NODES
from benchmarks.measure import CACHE, DATA, Usage, format_time, parse_names, print_table
from khop.sampling.adjacency import Adjacency

PYG_LIB = Environment("pyg-lib", tuned=True)
ENVIRONMENTS = KHOP_ENVIRONMENT, DGL_TUNED, PYG_LIB


def prepare_arrays(name: str) -> Path:
    """Return the directory of arrays that every library reads."""
    if not (directory := CACHE / f"{name}-csr").exists():
        if name == "products":
            tables = PRODUCTS.prepare_tables()
            source, target = (
                pl.scan_csv(tables / "edges" / "*").collect().to_numpy().T.astype(np.int32)
            )
            source, target = np.append(source, target), np.append(target, source)
            nodes = pl.read_parquet(tables / "nodes")
            x, y = nodes.drop("id", "label").to_numpy(order="c"), nodes["label"].to_numpy()
        else:
            source, target, x, y = map(
                np.load(graphs.prepare_graph(name)).get, ("source", "target", "x", "y")
            )
        adjacency = Adjacency.from_graph(khop.Graph(source, target, num_nodes=len(x)))
        directory.mkdir()
        arrays = {"indptr": adjacency.indptr, "indices": adjacency.indices, "x": x, "y": y}
        for key, array in arrays.items():
            np.save(directory / key, array)
    return directory


def run_worker(environment: Environment, task: str, graph: str) -> tuple[float, Usage]:
    usage = environment.run_python(
        "-m", "benchmarks.sampled_worker", environment.library, task, prepare_arrays(graph)
    )
    return usage.parse_last_number(), usage


def format_memory(usage: Usage) -> list[str]:
    return [f"{size / 1e9:.2f} GB" for size in (usage.peak_bytes, usage.private_bytes)]


def report_sampling() -> None:
    def measure_row(graph: str) -> list[str]:
        khop_seconds, *reference_seconds = times = [
            run_worker(environment, "sample", graph)[0] for environment in ENVIRONMENTS
        ]
        return [graph, *map(format_time, times), f"{min(reference_seconds) / khop_seconds:.1f}×"]

    header = ["Graph", *map(str, ENVIRONMENTS), "Speed-up"]
    print_table(
        "Sampling 1,024 seeds (target: 3×)", header, map(measure_row, ["sparse", "products"])
    )


def report_products() -> None:
    def measure_row(task: str, environment: Environment) -> list[str]:
        seconds, usage = run_worker(environment, task, "products")
        return [task, str(environment), format_time(seconds), *format_memory(usage)]

    runs = [(task, environment) for task in ("epoch", "layerwise") for environment in ENVIRONMENTS]
    print_table(
        "SAGE at the size of ogbn-products (target: 3×, in half the memory)",
        ["Task", "Library", "Time", "Peak", "Private"],
        (measure_row(*run) for run in [*runs, ("full_graph", DGL_TUNED)]),
    )


def report_stores() -> None:
    def measure_rows():
        for dataset in MILLION_NODES, TEN_MILLION_NODES:
            tables, size = dataset.prepare_tables(), f"{dataset.num_nodes:,}"
            arguments = f"--edges {tables}/edges --nodes {tables}/nodes"
            with TemporaryDirectory() as directory:
                store, run = Path(directory, "store"), Path(directory, "run")
                commands = {
                    "prepare": f"prepare {arguments} --out {store}",
                    "fit": f"fit nodes --store {store} --label label --out {run}",
                    "predict": f"predict {run} --store {store} --out {directory}/p.parquet",
                }
                for name, command in commands.items():
                    usage = KHOP_ENVIRONMENT.run_python("-m", "khop", *command.split(), "--force")
                    print(usage.output, file=sys.stderr)
                    yield [size, name, format_time(usage.seconds), *format_memory(usage)]
                accuracy = json.loads((run / "metrics.json").read_text())["test"]["accuracy"]
                yield [size, f"test accuracy {accuracy:.3f}", "", "", ""]
                yield [size, "ten nodes", format_time(measure_latency(run, store)), "", ""]

    header = ["Nodes", "Command", "Time", "Peak", "Private"]
    print_table(
        "From tables to predictions (targets: private under 4 GB; 20 ms)", header, measure_rows()
    )


def measure_latency(run_directory: Path, store: Path) -> float:
    """Return the median latency of predicting ten random nodes, after one warm-up request."""
    model, data, times = khop.load(run_directory), khop.read(store=store), []
    for ids in np.random.default_rng(0).integers(data.store.num_nodes, size=(31, 10)):
        start = time.perf_counter()
        model.predict(data, only=ids)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def report_accuracy() -> None:
    data = khop.read(DATA / "amazon_photo" / "edges.csv", DATA / "amazon_photo" / "nodes.parquet")

    def measure_accuracy(**options: object) -> str:
        models = (khop.NodePredictor(label="label", seed=seed, **options) for seed in range(3))
        return f"{mean(model.fit(data).metrics_['test']['accuracy'] for model in models):.4f}"

    print_table(
        "Test accuracy on amazon_photo, mean of 3 seeds (target: within 0.01)",
        ["Model", "Full batch", "Sampled"],
        (
            [name, measure_accuracy(model=name), measure_accuracy(model=name, fanout=[15, 10])]
            for name in ("sage", "auto")
        ),
    )


SUITES = {
    "sampling": report_sampling,
    "products": report_products,
    "stores": report_stores,
    "accuracy": report_accuracy,
}

if __name__ == "__main__":
    for name in parse_names(__doc__, list(SUITES)) or SUITES:
        SUITES[name]()
