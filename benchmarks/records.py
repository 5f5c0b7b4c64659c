"""Recovery of latent links by GCT's attention: python -m benchmarks.records

Each generated visit has diagnoses from one or two families. A diagnosis is linked to one or two of
its three treatments, and some routine treatments have no link. These links are not in the input.
The label is whether a severe diagnosis is linked to a risky treatment. In small families
the diagnoses mostly co-occur, so co-occurrence counts cannot separate their treatments.
"""

import argparse

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import khop
from benchmarks.measure import print_table

NUM_CODES, TREATMENTS_PER_DIAGNOSIS = 300, 3
SEVERE_FRACTION, RISKY_FRACTION = 0.3, 0.3


def generate_visits(
    visit_count: int, family_size: int, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the tables of visits, of their codes and of the true links."""
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(5, NUM_CODES + 5)
    popularity /= popularity.sum()
    treatment_options = [
        rng.choice(NUM_CODES, TREATMENTS_PER_DIAGNOSIS, replace=False, p=popularity)
        for _ in range(NUM_CODES)
    ]
    is_severe, is_risky = (
        rng.random(NUM_CODES) < SEVERE_FRACTION,
        rng.random(NUM_CODES) < RISKY_FRACTION,
    )
    labels, nodes, links = [], [], []
    for visit in range(visit_count):
        families = rng.integers(NUM_CODES // family_size, size=2)
        size = rng.integers(3, 9)
        diagnoses = np.unique(
            family_size * rng.choice(families, size) + rng.integers(family_size, size=size)
        )
        pairs = [(d, t) for d in diagnoses for t in np.unique(rng.choice(treatment_options[d], 2))]
        routine_treatments = rng.choice(NUM_CODES, 2, p=popularity)
        labels.append(any(is_severe[d] and is_risky[t] for d, t in pairs))
        nodes += [(visit, "diagnosis", f"d{d}") for d in diagnoses]
        nodes += [
            (visit, "treatment", f"t{t}")
            for t in sorted({*routine_treatments, *(t for _, t in pairs)})
        ]
        links += [(str(visit), f"d{d}", f"t{t}") for d, t in pairs]
    split = np.resize(["train"] * 8 + ["val", "test"], visit_count)
    return (
        pl.DataFrame({"visit": range(visit_count), "label": labels, "split": split}),
        pl.DataFrame(nodes, ["visit", "type", "code"], orient="row"),
        pl.DataFrame(links, ["visit", "diagnosis", "treatment"], orient="row"),
    )


def compute_link_auc(attention: pl.DataFrame, links: pl.DataFrame) -> dict[str, float]:
    """Return the ROC AUC of each score column of `attention`, with `links` as the positives.

    The candidates are each visit's (diagnosis, treatment) pairs, scored by the mean of both
    directions.
    """
    columns = [name for name in ("attention", "prior") if name in attention.columns]
    endpoints = pl.col("source"), pl.col("target")
    pairs = (
        attention.with_columns(
            diagnosis=pl.min_horizontal(endpoints), treatment=pl.max_horizontal(endpoints)
        )
        .filter(pl.col("diagnosis").str.starts_with("d"), pl.col("treatment").str.starts_with("t"))
        .group_by(links.columns)
        .agg(pl.col(columns).mean())
        .join(links.with_columns(linked=True), on=links.columns, how="left")
    )
    return {name: roc_auc_score(pairs["linked"].fill_null(False), pairs[name]) for name in columns}


def evaluate_methods(
    visit_count: int, family_size: int, seed: int, split: str
) -> dict[str, tuple[float, float]]:
    """Return each method's ROC AUC for label prediction and for link recovery."""
    graphs, nodes, links = generate_visits(visit_count, family_size, seed)
    held_out = graphs.filter(split=split)
    held_out = khop.read(graphs=held_out, nodes=nodes.join(held_out, on="visit", how="semi"))
    scores = {}
    for name, options in ("GCT", {"attend": "diagnosis:treatment"}), ("Transformer", {}):
        model = khop.GraphPredictor(model=name.lower(), node_type="type", seed=seed, **options)
        metrics = model.fit(khop.read(graphs=graphs, nodes=nodes)).metrics_
        link_auc = compute_link_auc(model.attention(held_out), links)
        scores[name] = metrics[split]["roc_auc"], link_auc["attention"]
        if "prior" in link_auc:
            scores["The prior alone"] = np.nan, link_auc["prior"]
    model = khop.GraphPredictor(model="mlp", node_type="type", seed=seed)
    metrics = model.fit(khop.read(graphs=graphs, nodes=nodes)).metrics_
    scores["Bag of codes, network"] = metrics[split]["roc_auc"], np.nan
    scores["Bag of codes, forest"] = metrics["baselines"]["no_edges"][split]["roc_auc"], np.nan
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--visits", type=int, default=5000)
    parser.add_argument("--families", nargs="+", type=int, default=[15, 3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=["test", "val"], default="test", help="tune on val only")
    arguments = parser.parse_args()

    def format_scores(scores: np.ndarray) -> str:
        return "" if np.isnan(scores).any() else f"{scores.mean():.3f} ± {scores.std():.3f}"

    for family_size in arguments.families:
        runs = [
            evaluate_methods(arguments.visits, family_size, seed, arguments.split)
            for seed in arguments.seeds
        ]
        print_table(
            f"Families of {family_size} diagnoses, {arguments.split} split",
            ["Method", "Label AUC", "Link AUC"],
            (
                [name, *map(format_scores, np.array([run[name] for run in runs]).T)]
                for name in runs[0]
            ),
        )


if __name__ == "__main__":
    main()
