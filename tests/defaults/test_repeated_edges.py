"""Edge multiplicity is an input feature; a reverse edge does not count as a duplicate."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility"
RNG, NUM_NODES = np.random.default_rng(0), 120
NODES = pl.DataFrame(
    {
        "id": [f"n{k}" for k in range(NUM_NODES)],
        "label": np.arange(NUM_NODES) // 2 % 2,
        "x": RNG.random(NUM_NODES),
    }
)
# Each node has one neighbour. Only the multiplicity of that edge predicts the label.
UNIQUE_EDGES = pl.DataFrame(
    {"source": NODES["id"][::2], "target": NODES["id"][1::2], "amount": [50, 50, 60] * 20}
)
REPEATED_EDGES = UNIQUE_EDGES[np.arange(len(UNIQUE_EDGES)).repeat([1, 200] * 30)]


def add_reverse_edges(edges):
    return pl.concat([edges, edges.with_columns(source="target", target="source")])


def fit_model(data, **options):
    schedule = {"steps": 40} if data.store or "fanout" in options else {"epochs": 40}
    options = {"label": "label", "model": "sage", "hidden": 8, "threads": 1} | schedule | options
    return khop.NodePredictor(**options).fit(data)


@pytest.mark.parametrize(
    ("options", "use_store"),
    [
        ({}, False),
        ({"model": "auto", "effort": "quick"}, False),
        ({"model": "gat", "edge_features": "amount"}, False),
        ({"model": "gcn", "weight": "amount", "directed": True}, False),
        ({"fanout": 5}, False),
        ({"directed": True}, True),
        ({"weight": "amount", "edge_features": "amount"}, True),
    ],
)
def test_repeat_count_is_a_model_input(options, use_store, tmp_path):
    data = khop.read(REPEATED_EDGES, NODES)
    if use_store:
        data = khop.prepare(REPEATED_EDGES, NODES, out=tmp_path / "store", label="label")
    model = fit_model(data, lr=0.03, **options)
    assert model.metrics_["test"]["roc_auc"] > 0.95
    model.save(tmp_path / "run")
    model, is_frequent = khop.load(tmp_path / "run"), NODES["label"] == 1
    nodes = NODES.drop("label")
    repeated_scores = model.predict(khop.read(REPEATED_EDGES, nodes))[:, -1]
    unique_scores = model.predict(khop.read(UNIQUE_EDGES, nodes))[:, -1]
    differences = (repeated_scores - unique_scores).filter(is_frequent)
    assert differences.min() > 0.01
    assert differences.mean() > 0.5


def test_repeat_counts_weight_the_neighbours():
    rng = np.random.default_rng(1)
    labels = rng.integers(2, size=NUM_NODES)
    payers = NODES.select("id", label=labels, x=0)
    shops = pl.DataFrame({"id": ["shop0", "shop1"], "label": None, "x": [-1, 1]})
    edges = pl.concat(payers.select(source="id", target=pl.lit(shop)) for shop in shops["id"])
    edges = edges[np.arange(2 * NUM_NODES).repeat(np.where(np.append(1 - labels, labels), 20, 1))]
    model = fit_model(khop.read(edges, pl.concat([payers, shops], how="vertical_relaxed")))
    assert model.metrics_["test"]["roc_auc"] > 0.95


@pytest.mark.parametrize("options", [{}, {"edge_features": "amount"}])
def test_reverse_edges_and_uniform_duplication_do_not_change_predictions(options):
    def fit_predict(edges):
        return fit_model(khop.read(edges, NODES), epochs=2, **options).predictions_

    edges_with_self_loops = pl.concat(
        [UNIQUE_EDGES, UNIQUE_EDGES[:3].with_columns(target="source")]
    )
    assert_frame_equal(
        fit_predict(add_reverse_edges(edges_with_self_loops)), fit_predict(edges_with_self_loops)
    )
    assert_frame_equal(
        fit_predict(pl.concat([UNIQUE_EDGES, UNIQUE_EDGES])), fit_predict(UNIQUE_EDGES)
    )
    assert_frame_equal(fit_predict(add_reverse_edges(REPEATED_EDGES)), fit_predict(REPEATED_EDGES))


def test_random_walks_are_weighted_by_repeat_counts():
    ring = pl.DataFrame({"source": NODES["id"], "target": np.roll(NODES["id"], -1)})
    edges = ring[np.arange(NUM_NODES).repeat([50, 1] * (NUM_NODES // 2))]
    vectors = khop.Embedder(dim=16, walks=3, threads=1).fit(khop.read(edges)).embeddings_
    scores = khop.pair_scores(vectors, ring)["score"].to_numpy()
    assert (scores[::2] > scores[1::2]).mean() > 0.9


def test_repeat_counts_are_computed_for_a_format_1_store(tmp_path):
    data = khop.read(store=shutil.copytree(FIXTURE_DIRECTORY / "format1/store", tmp_path / "store"))
    model = fit_model(data, steps=2)
    tables = data.load_into_memory()
    edges, nodes = tables.edges.frame, tables.nodes[0].frame
    assert_frame_equal(model.predict(khop.read(edges, nodes)), model.predictions_, abs_tol=1e-4)
    assert model.schema_.edges.max_count > 1


def test_dataset_cache_of_a_store_is_bounded(tmp_path):
    data = khop.prepare(UNIQUE_EDGES, NODES, out=tmp_path / "store", label="label")
    model = fit_model(data, steps=1)
    model.save(tmp_path / "run")
    for _ in range(20):
        assert_frame_equal(khop.load(tmp_path / "run").predict(data), model.predictions_)
    assert len(data.store.dataset_cache) <= 8
