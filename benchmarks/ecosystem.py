"""Benchmark explanations and `khop.accelerate`: python -m benchmarks.ecosystem"""

import argparse
import time
from collections.abc import Iterator
from statistics import mean, median

import numpy as np
import polars as pl
import torch
from torch.nn.functional import cross_entropy
from torch_geometric import nn as pyg

import khop
from benchmarks.graphs import CASES, DROPOUT, HEADS, prepare_graph
from benchmarks.measure import DATA, format_time, print_table
from benchmarks.worker import measure_median_seconds
from tests.tasks.motifs import compute_edge_auc, make_house_motifs

NUM_EXPLAINED_NODES, NUM_REMOVED_EDGES = 30, 3


def measure_explanations() -> Iterator[list[str]]:
    auc_scores = []
    for seed in range(3):
        edges, nodes = make_house_motifs(seed=seed)
        model = khop.NodePredictor(seed=seed).fit(khop.read(edges.drop("planted"), nodes))
        auc_scores.append(compute_edge_auc(model, edges, nodes, NUM_EXPLAINED_NODES))
    yield ["AUC of planted edges", f"{mean(auc_scores):.3f}", "≥ 0.9"]

    edges = pl.read_csv(DATA / "cora" / "edges.csv", infer_schema=False)
    nodes = pl.read_csv(DATA / "cora" / "nodes.csv.gz", infer_schema=False)
    model = khop.NodePredictor(label="label").fit(data := khop.read(edges, nodes))
    seconds, probability_changes = [], []
    for row in model.split_.eq("test").arg_true()[:NUM_EXPLAINED_NODES]:
        start, explanation = time.perf_counter(), model.explain(data, nodes["id"][row])
        seconds.append(time.perf_counter() - start)
        prediction = explanation.to_dict()
        top_edges = explanation.edges.sort("effect", descending=True)[:NUM_REMOVED_EDGES]
        edge_subsets = top_edges, explanation.edges.sample(len(top_edges), seed=row)
        remaining_tables = (
            edges.join(removed, edges.columns, how="anti") for removed in edge_subsets
        )
        new_predictions = [
            model.predict(khop.read(remaining, nodes))[row] for remaining in remaining_tables
        ]
        name = f"label_probability_{prediction['predicted']}"
        probability_changes.append(
            [abs(prediction["probability"] - table[name].item()) for table in new_predictions]
        )
    top_change, random_change = np.mean(probability_changes, 0)
    yield [
        f"Cora: change in probability after removing the top {NUM_REMOVED_EDGES} edges",
        f"{top_change:.3f}",
        "",
    ]
    yield [
        f"Cora: the same for {NUM_REMOVED_EDGES} random evaluated edges",
        f"{random_change:.3f}",
        "",
    ]
    yield ["Cora: time per node", format_time(median(seconds)), "< 1 s"]


def measure_accelerate() -> Iterator[list[str]]:
    arrays = {
        name: torch.from_numpy(array) for name, array in np.load(prepare_graph("sparse")).items()
    }
    edge_index = torch.stack([arrays["source"], arrays["target"]])
    in_features, hidden, *inner_widths, out_features = CASES["sparse"].widths
    for model_class, options in (pyg.GCN, {}), (pyg.GraphSAGE, {}), (pyg.GAT, {"heads": HEADS}):
        model = model_class(
            in_features, hidden, 2 + len(inner_widths), out_features, DROPOUT, **options
        )

        def run_step(model, optimizer=torch.optim.Adam(model.parameters())):  # noqa: B008
            optimizer.zero_grad()
            cross_entropy(model(arrays["x"], edge_index), arrays["y"]).backward()
            optimizer.step()

        khop_seconds, pyg_seconds = (
            measure_median_seconds(lambda variant=variant: run_step(variant), 3)
            for variant in (khop.accelerate(model), model)
        )
        yield [
            model_class.__name__,
            format_time(khop_seconds),
            format_time(pyg_seconds),
            f"{pyg_seconds / khop_seconds:.1f}×",
        ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table("Explanations", ["Metric", "Measured", "Target"], measure_explanations())
    print_table(
        "A step on the sparse graph (target: 4×)",
        ["Model", "khop", "PyG", "Speed-up"],
        measure_accelerate(),
    )
