"""Tests that the generated link split leaks no reverse edge and is stable under added rows."""

import numpy as np
import polars as pl
import pytest

import khop

NODE_COUNT, LINK_COUNT = 400, 2000
UNORDERED_PAIR = pl.min_horizontal("source", "target"), pl.max_horizontal("target", "source")


def fit_model(edges, **options):
    options = {"epochs": 8, "dim": 16, "threads": 1} | options
    return khop.LinkPredictor(**options).fit(khop.read(edges))


def make_random_edges(seed=0, link_count=LINK_COUNT):
    rng = np.random.default_rng(seed)
    source, target = rng.integers(NODE_COUNT, size=(2, link_count))
    edges = pl.DataFrame({"source": source, "target": target, "relation": "friend"})
    return edges.with_columns(time=rng.random(link_count))


def reverse_edges(edges, **columns):
    return edges.with_columns(source="target", target="source", **columns)


def count_pairs_in_multiple_splits(edges, model):
    return (edges.with_columns(model.split_).group_by(UNORDERED_PAIR).n_unique()["split"] > 1).sum()


EDGES = make_random_edges()
RANDOM_RELATIONS = pl.Series(np.random.default_rng(1).choice(list("abc"), 2 * LINK_COUNT))
INVERSE_RELATIONS = pl.Series(["father_of", "mother_of"] * (LINK_COUNT // 2))
RECIPROCAL_CASES = {
    "directed": (pl.concat([EDGES, reverse_edges(EDGES)]), {"directed": True}),
    "relation": (pl.concat([EDGES, reverse_edges(EDGES)]), {"relation": "relation"}),
    "mostly reciprocal": (pl.concat([EDGES, reverse_edges(EDGES[:1400])]), {"directed": True}),
    "inverse": (
        pl.concat([EDGES, reverse_edges(EDGES, relation=INVERSE_RELATIONS)]),
        {"relation": "relation"},
    ),
    "random relations": (
        pl.concat([EDGES, reverse_edges(EDGES)]).with_columns(relation=RANDOM_RELATIONS),
        {"relation": "relation"},
    ),
    "one symmetric relation": (
        pl.concat(
            [
                EDGES[:700],
                reverse_edges(EDGES[:700]),
                EDGES[700:].with_columns(relation=pl.lit("cites")),
            ]
        ),
        {"relation": "relation"},
    ),
}


@pytest.mark.parametrize("name", RECIPROCAL_CASES)
def test_random_reciprocal_edges_score_at_chance(name):
    edges, options = RECIPROCAL_CASES[name]
    model = fit_model(edges, **options)
    for metrics in model.metrics_, *model.metrics_["baselines"].values():
        assert (
            metrics["val"]["mrr"] < 0.06 and metrics["test"]["mrr"] < 0.04
        )  # Random ranking: 0.016.
    assert any("both directions" in note for note in model.notes_)


def test_a_reverse_edge_with_a_later_time_is_not_scored():
    edges = pl.concat([EDGES, reverse_edges(EDGES, time=pl.col("time").shuffle(0))])
    model = fit_model(edges, directed=True, time="time")
    first_times = edges.group_by(UNORDERED_PAIR).agg(pl.col("time").min())["time"]
    test_start = edges["time"].filter(model.split_ == "test").min()
    assert model.metrics_["rows"]["test"] == 2 * (first_times >= test_start).sum()


def test_generated_validation_split_keeps_reverse_edges_together():
    edges = EDGES.with_columns(split=pl.when(pl.col("time") < 0.9).then(0).otherwise(1))
    edges = edges.with_columns(pl.col("split").replace_strict({0: "train", 1: "test"}))
    edges = edges.unique(["source", "target"], maintain_order=True).filter(
        pl.col("source") < pl.col("target")
    )
    edges = pl.concat([edges, reverse_edges(edges)])
    model = fit_model(edges, directed=True, epochs=1)
    assert model.metrics_["rows"]["val"] > 0 and count_pairs_in_multiple_splits(edges, model) == 0


def test_an_explicit_split_that_separates_reverse_edges_is_kept_with_a_note():
    split_names = np.random.default_rng(0).choice(["train", "val", "test"], 2 * LINK_COUNT)
    model = fit_model(
        RECIPROCAL_CASES["directed"][0].with_columns(split=split_names), directed=True, epochs=1
    )
    assert any("whose reverse is already known" in note for note in model.notes_)


def test_partial_reciprocity_is_still_learned_and_scored():
    edges = pl.concat([EDGES, reverse_edges(EDGES[:700])])
    model = fit_model(edges, directed=True, epochs=30, dim=64)
    assert count_pairs_in_multiple_splits(edges, model) > 100
    assert model.metrics_["test"]["mrr"] > 0.1


@pytest.mark.parametrize(
    "options", [{}, {"directed": True}, {"bipartite": True}, {"relation": "relation"}], ids=str
)
def test_split_is_stable_when_one_percent_of_rows_is_added(options):
    new_edges = make_random_edges(seed=1, link_count=LINK_COUNT // 100)
    new_edges = new_edges.with_columns(source=pl.col("source") + 1000, relation=pl.lit("ally"))
    before, after = (
        fit_model(edges, epochs=1, model="lookup", **options).split_.tail(LINK_COUNT)
        for edges in (EDGES, pl.concat([new_edges, EDGES]))
    )
    for name in "val", "test":
        assert (after.filter(before == name) == name).mean() >= 0.95
