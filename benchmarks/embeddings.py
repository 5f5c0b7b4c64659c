"""Speed and quality of `khop embed`: python -m benchmarks.embeddings"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

import khop
from benchmarks.environments import install_environment
from benchmarks.measure import (
    COMPILE_MESSAGE,
    DATA,
    KHOP_COMMAND,
    format_time,
    print_table,
    run_command,
)
from khop.data.encoding import fit_tables
from khop.options.tables import ColumnOptions


def run_embed(*arguments: object) -> tuple[pl.DataFrame, float]:
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "run")
        usage = run_command(*KHOP_COMMAND, "embed", *arguments, "--out", output_path)
        table = pl.read_parquet(output_path / "embeddings.parquet")
    return run_embed(*arguments) if COMPILE_MESSAGE in usage.output else (table, usage.seconds)


def compute_micro_f1(embeddings: np.ndarray, y_true: np.ndarray) -> float:
    """Return the micro-F1 of a logistic regression that is fitted on half of the nodes.

    As in the DeepWalk paper, a node with k true labels is assigned its top k classes.
    """
    f1_scores = []
    for seed in range(3):
        train, test = np.array_split(np.random.default_rng(seed).permutation(len(y_true)), 2)
        model = OneVsRestClassifier(LogisticRegression(solver="liblinear"))
        scores = model.fit(embeddings[train], y_true[train]).decision_function(embeddings[test])
        y_pred = (-scores).argsort(1).argsort(1) < y_true[test].sum(1, keepdims=True)
        f1_scores.append(f1_score(y_true[test], y_pred, average="micro"))
    return mean(f1_scores)


def measure_deepwalk() -> Iterator[list[str]]:
    edges = DATA / "blogcatalog" / "edges.csv.gz"
    graph = fit_tables(khop.read(edges), ColumnOptions()).graph
    groups = pl.read_csv(DATA / "blogcatalog" / "groups.csv", infer_schema=False)
    members = groups.group_by("group").agg("id").sort("group")["id"]
    y_true = np.column_stack([graph.nodes.ids[:].is_in(ids.implode()) for ids in members])

    def measure_khop(seed: int) -> tuple[float, float]:
        table, seconds = run_embed("--edges", edges, "--seed", seed)
        return seconds, compute_micro_f1(table["embedding"].to_numpy(), y_true)

    def measure_gensim(seed: int) -> tuple[float, float]:
        generator = np.random.default_rng(seed)
        start_nodes = np.concatenate([generator.permutation(len(y_true)) for _ in range(10)])
        with tempfile.TemporaryDirectory() as directory:
            walks_path, output_path = Path(directory, "walks.txt"), Path(directory, "vectors.npy")
            walk_table = pl.DataFrame(
                khop.sampling.Walker(graph.edges.graph)(start_nodes, 80, seed).numpy()
            )
            walk_table.write_csv(walks_path, separator=" ", include_header=False)
            usage = run_command(
                install_environment("gensim"),
                "-m",
                "benchmarks.gensim_script",
                walks_path,
                output_path,
            )
            return float(usage.output.split()[-1]), compute_micro_f1(np.load(output_path), y_true)

    for name, measure in (
        ("khop, whole command", measure_khop),
        ("gensim, on precomputed walks", measure_gensim),
    ):
        seconds, scores = zip(*map(measure, range(3)), strict=True)
        yield [name, format_time(mean(seconds)), f"{mean(scores):.4f} ± {np.std(scores):.4f}"]


def measure_cora(split_name: str, seed: int) -> tuple[float, float]:
    """Return the linear probe accuracy on `split_name`, and the wall time of `khop embed`."""
    edges, nodes = DATA / "cora" / "edges.csv", DATA / "cora" / "nodes.csv.gz"
    table, seconds = run_embed("--edges", edges, "--nodes", nodes, "--seed", seed)
    labels, split = pl.read_csv(nodes, columns=["label", "split"])
    x, y = table["embedding"].to_numpy(), labels.to_numpy()
    train, held_out = (
        (split == name).fill_null(False).to_numpy() for name in ("train", split_name)
    )
    return LogisticRegression().fit(x[train], y[train]).score(x[held_out], y[held_out]), seconds


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table("DeepWalk on BlogCatalog", ["Library", "Time", "Micro-F1"], measure_deepwalk())
    accuracies, seconds = zip(*(measure_cora("test", seed) for seed in range(3)), strict=True)
    row = [f"{mean(accuracies):.4f} ± {np.std(accuracies):.4f}", "0.80", format_time(mean(seconds))]
    print_table("The gnn method on Cora", ["Test accuracy", "Target", "Whole command"], [row])
