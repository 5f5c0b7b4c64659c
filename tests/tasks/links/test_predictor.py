"""Tests of the public interface of `LinkPredictor` and `khop fit links`."""

import json
import shlex

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop
from khop.cli import run
from tests.tasks.datasets import make_community_tables
from tests.tasks.links.datasets import (
    fit_model,
    make_purchases,
    make_ring_edges,
    make_triples,
    to_edge_table,
    to_pair_set,
)

RING_EDGES, PURCHASES, TRIPLES = make_ring_edges(), make_purchases(), make_triples()


@pytest.fixture(scope="module")
def homogeneous_model():
    return fit_model(RING_EDGES)


@pytest.fixture(scope="module")
def bipartite_model():
    return fit_model(PURCHASES, bipartite=True, time="day")


@pytest.fixture(scope="module")
def relational_model():
    """Return a model fitted on a random split, so held-out triples follow from their inverses."""
    split = np.random.default_rng(0).choice(
        ["train", "val", "test"], len(TRIPLES), p=[0.85, 0.05, 0.1]
    )
    return fit_model(TRIPLES.with_columns(split=split), relation="relation", epochs=150, dim=32)


def test_the_ensemble_is_not_worse_than_any_baseline(
    homogeneous_model, bipartite_model, relational_model
):
    for model in homogeneous_model, bipartite_model, relational_model:
        metrics, (metric,) = model.metrics_, model.metrics_["chosen_by"].values()
        best_baseline = max(baseline["val"][metric] for baseline in metrics["baselines"].values())
        assert metrics["val"][metric] > best_baseline - 0.03
        assert metrics["test"]["roc_auc"] > 0.9
    baseline_names = homogeneous_model.metrics_["baselines"].keys()
    assert {"common_neighbours", "resource_allocation", "popularity"} < baseline_names
    assert "recent_popularity" in bipartite_model.metrics_["baselines"]
    assert relational_model.metrics_["test"]["mrr"] > 0.8


def test_top_k_has_only_new_links_and_matches_pair_scores(homogeneous_model):
    data = khop.read(RING_EDGES)
    top_k = homogeneous_model.predict(data, top=3)
    assert top_k.columns == ["source", "target", "rank", "score"] and len(top_k) == 600
    assert not to_pair_set(top_k[:, :2], False) & to_pair_set(RING_EDGES, False)
    assert (top_k["source"] != top_k["target"]).all()
    assert_frame_equal(homogeneous_model.predict(data, top_k).drop("score_"), top_k, abs_tol=1e-4)
    swapped = homogeneous_model.predict(data, top_k.select(source="target", target="source"))
    assert swapped["score"].to_list() == pytest.approx(top_k["score"].to_list(), abs=1e-4)
    all_pairs = pl.DataFrame({"source": "n0", "target": [f"n{k}" for k in range(9, 192)]})
    assert homogeneous_model.predict(data, all_pairs)["score"].max() <= top_k["score"][0] + 1e-4


def test_top_k_is_limited_by_the_candidate_count(bipartite_model):
    top_k = bipartite_model.predict(khop.read(PURCHASES), top=10**9)
    assert len(top_k) == 150 * 60 - len(to_pair_set(PURCHASES[:, :2]))


def test_each_node_type_has_its_own_id_space(bipartite_model):
    top_k = bipartite_model.predict(khop.read(PURCHASES), top=2).with_columns(
        pl.col("customer", "product").cast(int)
    )
    assert (
        top_k["product"].max() < 60
        and (top_k["customer"] % 5 == top_k["product"] % 5).mean() > 0.95
    )
    embeddings = bipartite_model.embed(khop.read(PURCHASES))
    assert embeddings["side"].value_counts(sort=True).rows() == [("customer", 150), ("product", 60)]
    assert khop.nearest(embeddings, "product=7", 1)["node"].to_list() == ["product=7"]


def test_user_and_item_column_names_imply_a_bipartite_graph():
    edges = PURCHASES.select(user_id="customer", item_id="product")
    assert len(fit_model(edges, epochs=1).embed(khop.read(edges))) == 210
    assert len(fit_model(edges, epochs=1, bipartite=False).embed(khop.read(edges))) == 150


def test_an_unseen_user_is_scored_from_its_edges(bipartite_model):
    new_rows = pl.DataFrame({"customer": 999, "product": [3, 8, 13], "day": 120})
    top_k = bipartite_model.predict(
        khop.read(pl.concat([PURCHASES, new_rows], how="vertical_relaxed")),
        pl.DataFrame({"customer": [999]}),
        4,
    )
    assert (
        top_k["customer"].to_list() == ["999"] * 4 and (top_k["product"].cast(int) % 5 == 3).all()
    )


def test_a_user_with_no_history_gets_the_most_popular_item():
    popular_rows = pl.DataFrame({"customer": range(0, 150, 2), "product": 77, "day": 0})
    edges = pl.concat([PURCHASES, popular_rows], how="vertical_relaxed")
    for options in {}, {"model": "lightgcn"}:
        model = fit_model(edges, bipartite=True, **options)
        top_k = model.predict(khop.read(edges), pl.DataFrame({"customer": ["unknown"]}), 3)
        assert top_k.row(0)[:3] == ("unknown", "77", 1)


def test_queries_rank_heads_or_tails(relational_model):
    queries = pl.DataFrame({"head": ["e4", None], "relation": "skip", "tail": [None, "e30"]})
    edges = TRIPLES.remove(pl.col("head").is_in(["e4", "e28"]), relation="skip")
    top_k = relational_model.predict(khop.read(edges), queries, 1)
    assert top_k[:, :3].rows() == [("e4", "skip", "e6"), ("e28", "skip", "e30")]


def test_a_model_with_features_is_inductive():
    edges, nodes = make_community_tables()
    model = fit_model(edges, nodes)
    edges, nodes = (
        frame.with_columns(pl.col("^(id|source|target)$") + "'")
        for frame in make_community_tables(seed=1)
    )
    top_k = model.predict(khop.read(edges, nodes), top=1)
    classes = top_k.select(pl.col("source", "target").str.extract(r"(\d+)").cast(int) % 3)
    assert (classes["source"] == classes["target"]).mean() > 0.8


def test_each_node_type_may_have_a_node_table():
    users = pl.DataFrame(
        {"customer": range(151), "segment": [f"t{k % 5}" for k in range(151)], "x": 1}
    )
    items = pl.DataFrame(
        {"name": "product", "product": range(61), "category": [f"k{k % 5}" for k in range(61)]}
    )
    node_tables = {"source_nodes": users, "target_nodes": items}
    model = fit_model(PURCHASES, tables=node_tables, model="gcn", ignore=["x"], epochs=60)
    top_k = model.predict(
        khop.read(PURCHASES, **node_tables), pl.DataFrame({"customer": [150]}), 13
    )
    # Neither user 150 nor item 60 has an edge.
    assert "60" in top_k["product"] and (top_k["product"].cast(int) % 5 == 0).mean() > 0.8


@pytest.mark.parametrize("model", ["lookup", "lightgcn", "relational", "gat"])
@pytest.mark.parametrize("decoder", ["distmult", "complex"])
def test_every_encoder_works_with_every_decoder(model, decoder, tmp_path):
    fitted = fit_model(TRIPLES, relation="relation", model=model, decoder=decoder, epochs=2)
    fitted.save(tmp_path / "run")
    data = khop.read(TRIPLES)
    assert khop.load(tmp_path / "run").predict(data, TRIPLES).equals(fitted.predict(data, TRIPLES))


def test_fit_is_deterministic_and_reported_options_reproduce_it(
    homogeneous_model, tmp_path, monkeypatch
):
    assert fit_model(RING_EDGES).metrics_ == homogeneous_model.metrics_
    monkeypatch.chdir(tmp_path)
    RING_EDGES.write_csv("e.csv")
    network = next(
        member for member in homogeneous_model.metrics_["blend"] if member["kind"] == "network"
    )
    options = shlex.split(network["options"])
    assert run(["fit", "links", "--edges=e.csv", "--out=run", "--threads=1", *options]) == 0
    data = khop.read(RING_EDGES)
    assert khop.load("run").embed(data).equals(homogeneous_model.embed(data))


def test_another_graph_with_the_same_ids_is_rejected(homogeneous_model):
    other_edges = to_edge_table(*np.random.default_rng(0).integers(200, size=(2, 1000)))
    with pytest.raises(khop.DataError, match="another graph"):
        homogeneous_model.predict(khop.read(other_edges))


@pytest.mark.parametrize(
    ("pairs", "top_k", "message"),
    [
        ({"source": ["n1"], "target": [None]}, None, "names 1 endpoint. Name both"),
        ({"source": ["n1"], "target": ["n2"]}, 3, "names 2 endpoints"),
        ({"source": ["1"], "target": ["2"]}, None, "none of its ids"),
        ({"source": ["n1"]}, 0, "--top cannot be 0"),
    ],
)
def test_invalid_queries_raise(homogeneous_model, pairs, top_k, message):
    with pytest.raises(khop.KhopError, match=message):
        homogeneous_model.predict(khop.read(RING_EDGES), pl.DataFrame(pairs), top_k)


def test_fit_and_predict_commands_write_the_expected_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    PURCHASES.write_csv("e.csv")
    pl.DataFrame({"note": "a", "product": [2, 1], "customer": [7, 7]}).write_csv("pairs.csv")
    command = "fit links --edges e.csv --bipartite --time day --epochs 10 --out run"
    assert run(shlex.split(command)) == 0
    assert "recent popularity" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test"]["recall@20"] > 0.9

    def run_predict(arguments):
        return run(shlex.split(f"predict run --edges e.csv {arguments}"))

    assert run_predict("--top 10 --out top.csv") == 0
    assert (tmp_path / "top.csv").read_bytes() == (tmp_path / "run/predictions.csv").read_bytes()
    assert run_predict("--pairs pairs.csv --out scores.csv") == 0
    scores = pl.read_csv("scores.csv")
    assert scores.columns == ["note", "product", "customer", "score"]
    assert scores["score"][0] > scores["score"][1]
    assert run_predict("--pairs pairs.csv --embeddings --out v.csv") == 0
    assert run_predict("--top 3 --embeddings --out w.csv") == 2
