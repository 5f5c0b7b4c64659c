"""Quality and speed of `khop fit links`: python -m benchmarks.links [DATASET or epochs ...]"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import polars as pl

from benchmarks.environments import KHOP_ENVIRONMENT, PYG_TUNED, Environment
from benchmarks.measure import (
    DATA,
    KHOP_COMMAND,
    format_time,
    parse_names,
    print_table,
    run_command,
)

KNOWLEDGE_GRAPH_ARGUMENTS = (
    "--edges {}/train.csv --val-edges {}/valid.csv --test-edges {}/test.csv --relation relation"
)
MOVIE_ARGUMENTS = "--edges {}/ratings.csv --target-nodes {}/movies.csv --bipartite --time timestamp"
# The arguments, the metric, its target, and the number of seeds.
DATASETS = {
    "cora": ("--edges {}/edges.csv --nodes {}/nodes.csv.gz", "roc_auc", 0.95, 3),
    "movietweetings": (MOVIE_ARGUMENTS, "recall@20", 0.29, 1),
    "umls": (KNOWLEDGE_GRAPH_ARGUMENTS, "mrr", 0.93, 3),
    "gowalla": ("--edges {}/interactions.parquet --bipartite", "recall@20", 0.183, 1),
    "wn18rr": (KNOWLEDGE_GRAPH_ARGUMENTS, "mrr", 0.45, 1),
}
# The reference library, the batch size, the embedding dimension, and the target speed-up.
EPOCH_CASES = {
    "gowalla": (PYG_TUNED, 8192, 64, 3),
    "umls": (Environment("pykeen", tuned=True), 1024, 256, 2),
    "wn18rr": (Environment("pykeen", tuned=True), 1024, 256, 2),
}


def measure_quality(name: str) -> list[str]:
    template, metric, target, num_seeds = DATASETS[name]
    arguments, runs, usages = [word.format(DATA / name) for word in template.split()], [], []
    for seed in range(num_seeds):
        with tempfile.TemporaryDirectory() as directory:
            output_path = Path(directory, "run")
            usages.append(
                run_command(
                    *KHOP_COMMAND, "fit", "links", *arguments, "--seed", seed, "--out", output_path
                )
            )
            runs.append(json.loads((output_path / "metrics.json").read_text()))
            print(usages[-1].output, file=sys.stderr)

    def compute_mean_metric(entries: list[dict]) -> float:
        # Published results for this dataset count only users with training interactions.
        if name == "movietweetings":
            entries = [entry["known_sources"] for entry in entries]
        return mean(entry["test"][metric] for entry in entries)

    baselines = {
        baseline: compute_mean_metric([run["baselines"][baseline] for run in runs])
        for baseline in runs[0]["baselines"]
    }
    best_baseline = max(baselines, key=baselines.get)
    time_and_memory = (
        f"{mean(usage.seconds for usage in usages):.0f} s, {usages[0].peak_bytes / 1e6:,.0f} MB"
    )
    return [
        name,
        metric,
        f"{compute_mean_metric(runs):.4f}",
        target,
        f"{baselines[best_baseline]:.4f} ({best_baseline})",
        time_and_memory,
    ]


def read_training_links(name: str) -> np.ndarray:
    if name == "gowalla":
        edges = pl.read_parquet(DATA / name / "interactions.parquet").filter(split="train")
        return edges.select("user_id", pl.lit(0), "place_id").cast(pl.Int64).to_numpy().T
    head, relation, tail = pl.read_csv(DATA / name / "train.csv", infer_schema=False)
    edge_index = np.unique([head, tail], return_inverse=True)[1].reshape(2, -1)
    return np.stack([edge_index[0], np.unique(relation, return_inverse=True)[1], edge_index[1]])


def measure_epoch(name: str) -> list[str]:
    reference, *sizes, target = EPOCH_CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        np.save(file := Path(directory, "links.npy"), read_training_links(name))
        command = "-m", "benchmarks.link_epoch"
        khop_seconds, reference_seconds = (
            environment.run_python(*command, environment.library, file, *sizes).parse_last_number()
            for environment in (KHOP_ENVIRONMENT, reference)
        )
    return [
        name,
        format_time(khop_seconds),
        f"{reference}: {format_time(reference_seconds)}",
        f"{reference_seconds / khop_seconds:.1f}×",
        f"≥ {target}×",
    ]


if __name__ == "__main__":
    names = parse_names(__doc__, choices := [*DATASETS, "epochs"]) or choices
    if datasets := [name for name in names if name != "epochs"]:
        header = ["Dataset", "Metric", "khop", "Target", "Best baseline", "Whole command"]
        print_table("Links, on the test split", header, map(measure_quality, datasets))
    if "epochs" in names:
        print_table(
            "One epoch",
            ["Dataset", "khop", "Reference", "Speed-up", "Target"],
            map(measure_epoch, EPOCH_CASES),
        )
