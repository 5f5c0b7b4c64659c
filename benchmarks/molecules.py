"""`khop fit graphs` on public datasets, against Chemprop and PyG: python -m benchmarks.molecules

chemprop: each tool's whole command with its defaults, sequentially, on the same 80/10/10 splits.
folds: 10-fold cross-validation; the fold after the test fold is the validation set.
epoch: one epoch of the same GIN, batching included.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import StratifiedKFold

import khop
from benchmarks.environments import KHOP_ENVIRONMENT, PYG_TUNED, install_environment
from benchmarks.measure import DATA, format_time, print_table, run_command
from khop.tables.graphs import read_molecules
from khop.tables.graphs.scaffolds import split_by_scaffold

BATCH_SIZES = 32, 64, 128


@dataclass(frozen=True)
class MoleculeDataset:
    file: str
    labels: slice
    metric: str
    target: str
    by_scaffold: bool = False

    def read_table(self, seed: int) -> tuple[pl.DataFrame, list[str]]:
        """Return a table of SMILES, labels and split, and the names of the label columns.

        Rows that RDKit cannot parse are dropped, because Chemprop fails on them.
        """
        raw_table = pl.read_csv(DATA / self.file)
        labels = raw_table.columns[self.labels]
        table = raw_table.select(pl.col("smiles").str.strip_chars(), *labels)
        featurized = read_molecules(table["smiles"].to_list(), self.by_scaffold)
        is_valid = featurized.errors.is_null().to_numpy()
        if self.by_scaffold:
            split = split_by_scaffold(featurized.scaffolds, is_valid, seed).to_series()
        else:
            splits = np.resize(["train"] * 8 + ["val", "test"], len(table))
            split = np.random.default_rng(seed).permutation(splits)
        return table.with_columns(split=split).filter(is_valid), labels

    def compute_metric(self, y_true: pl.DataFrame, y_pred: np.ndarray) -> float:
        """Return scikit-learn's metric averaged over labels, ignoring missing values."""
        metric = root_mean_squared_error if self.metric == "RMSE" else roc_auc_score
        pairs = zip(y_true.to_numpy().astype(float).T, y_pred.T, strict=True)
        return mean(metric(y[~np.isnan(y)], y_score[~np.isnan(y)]) for y, y_score in pairs)


DATASETS = {
    "esol": MoleculeDataset("esol/delaney-processed.csv", slice(8, 9), "RMSE", "≤ 0.58"),
    "bbbp": MoleculeDataset("bbbp/BBBP.csv", slice(2, 3), "AUC", "≥ Chemprop", by_scaffold=True),
    "tox21": MoleculeDataset("tox21/tox21.csv", slice(0, 12), "AUC", "≥ 0.845"),
}
CROSS_VALIDATION_DATASETS = {
    "mutag": (0.86, {"edge_features": "edge_type"}),
    "proteins": (0.75, {}),
}


def measure_fit(tool: str, name: str, seed: int) -> tuple[float, float]:
    """Return the test metric and the wall time of `tool` on dataset `name`."""
    table, labels = DATASETS[name].read_table(seed)
    is_test, is_regression = table["split"] == "test", DATASETS[name].metric == "RMSE"
    with TemporaryDirectory() as directory:
        file, output_path = Path(directory, "molecules.csv"), Path(directory, "run")
        table.write_csv(file)
        if tool == "khop":
            options = [f"--label={label}" for label in labels] + [
                f"--seed={seed}",
                f"--out={output_path}",
            ]
            usage = KHOP_ENVIRONMENT.run_python(
                "-m", "khop", "fit", "graphs", "--force", "--graphs", file, *options
            )
            suffix = "_predicted" if is_regression else "_probability_1"
            y_pred = pl.read_csv(output_path / "predictions.csv").filter(is_test)
            y_pred = y_pred.select(label + suffix for label in labels)
        else:
            options = [
                "--smiles-columns",
                "smiles",
                "--splits-column",
                "split",
                "--output-dir",
                output_path,
            ]
            options += ["--task-type", "regression" if is_regression else "classification"]
            options += ["--pytorch-seed", seed, "--target-columns", *labels]
            command = Path(install_environment("chemprop")).with_name("chemprop")
            usage = run_command(command, "train", "--data-path", file, *options)
            y_pred = pl.read_csv(next(output_path.rglob("test_predictions.csv"))).select(labels)
    return DATASETS[name].compute_metric(
        table.filter(is_test).select(labels), y_pred.to_numpy()
    ), usage.seconds


def compare_with_chemprop(arguments: argparse.Namespace) -> None:
    def measure_rows():
        for name in (name for name in DATASETS if name in arguments.sets):
            results = {tool: [] for tool in arguments.tools}
            for seed in arguments.seeds:
                for tool in arguments.tools:
                    results[tool].append(measure_fit(tool, name, seed))
            for tool, runs in results.items():
                scores, seconds = zip(*runs, strict=True)
                by_split = ", ".join(f"{score:.3f}" for score in scores)
                score = f"{DATASETS[name].metric} {mean(scores):.4f}"
                yield name, tool, score, by_split, DATASETS[name].target, format_time(mean(seconds))

    header = ["Dataset", "Tool", "Test", "By split", "Target", "Whole command"]
    print_table(
        "Molecules (target on esol and tox21: half of Chemprop's time)", header, measure_rows()
    )


def cross_validate(name: str) -> list[str]:
    target, options = CROSS_VALIDATION_DATASETS[name]
    graphs = pl.read_csv(DATA / name / "graphs.csv")
    tables = {table: DATA / name / f"{table}.csv" for table in ("nodes", "edges")}
    splitter = StratifiedKFold(10, shuffle=True, random_state=0)
    folds, scores = [rows for _, rows in splitter.split(graphs, graphs["label"])], []
    for fold, test in enumerate(folds):
        split = np.full(len(graphs), "train")
        split[test], split[folds[(fold + 1) % 10]] = "test", "val"
        data = khop.read(graphs=graphs.with_columns(split=split), **tables)
        metrics = khop.GraphPredictor(seed=fold, **options).fit(data).metrics_
        scores.append(
            [result["test"]["accuracy"] for result in (metrics, metrics["baselines"]["no_edges"])]
        )
    row = [
        f"{mean(accuracies):.3f} ± {np.std(accuracies):.3f}"
        for accuracies in zip(*scores, strict=True)
    ]
    return [name, *row, f"≥ {target}"]


def report_cross_validation(arguments: argparse.Namespace) -> None:
    rows = (cross_validate(name) for name in CROSS_VALIDATION_DATASETS if name in arguments.sets)
    print_table("Accuracy over 10 folds", ["Dataset", "khop", "Without edges", "Target"], rows)


def compare_epoch(_: argparse.Namespace) -> None:
    table, labels = DATASETS["tox21"].read_table(0)
    featurized = read_molecules(table["smiles"].to_list())
    arrays = {"atoms": featurized.nodes, "bonds": featurized.edges, "sizes": featurized.graph.sizes}
    arrays["edge_index"] = np.stack([featurized.graph.source, featurized.graph.target])
    arrays["labels"] = table.select(labels).fill_null(-1).to_numpy().astype(np.float32)
    with TemporaryDirectory() as directory:
        np.savez(file := Path(directory, "tox21.npz"), **arrays)
        outputs = [
            environment.run_python(
                "-m", "benchmarks.gin_epoch", environment.library, file, *BATCH_SIZES
            ).output
            for environment in (KHOP_ENVIRONMENT, PYG_TUNED)
        ]
    khop_result, pyg_result = (json.loads(output.splitlines()[-1]) for output in outputs)
    np.testing.assert_allclose(khop_result["initial_loss"], pyg_result["initial_loss"], rtol=1e-4)
    times = zip(BATCH_SIZES, khop_result["seconds"], pyg_result["seconds"], strict=True)
    print_table(
        "One epoch of GIN on tox21 (target: 3×)",
        ["Batch", "khop", "PyG, tuned", "Speed-up"],
        (
            [
                size,
                format_time(khop_seconds),
                format_time(pyg_seconds),
                f"{pyg_seconds / khop_seconds:.1f}×",
            ]
            for size, khop_seconds, pyg_seconds in times
        ),
    )


SUITES = {
    "chemprop": compare_with_chemprop,
    "folds": report_cross_validation,
    "epoch": compare_epoch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--sets",
        nargs="+",
        choices=[*DATASETS, *CROSS_VALIDATION_DATASETS],
        default=[*DATASETS, *CROSS_VALIDATION_DATASETS],
    )
    tools = ["khop", "chemprop"]
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for name in arguments.suites:
        SUITES[name](arguments)


if __name__ == "__main__":
    main()
