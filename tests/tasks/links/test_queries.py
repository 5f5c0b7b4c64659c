"""Tests of how `predict` and `embed` read the edge table and the pair table."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop
from tests.tasks.links.datasets import fit_model, make_purchases, make_ring_edges


@pytest.fixture(scope="module")
def model_and_edges():
    edges = make_purchases().rename({"customer": "user_id", "product": "movie_id"})
    return fit_model(edges, time="day", epochs=2), edges


def test_endpoint_columns_are_matched_by_synonym(model_and_edges):
    model, edges = model_and_edges
    data = khop.read(edges)
    exact = model.predict(data, pl.DataFrame({"user_id": [4], "movie_id": [3]}))
    similar = model.predict(data, pl.DataFrame({"item": [3], "Users": [4], "score": ["input"]}))
    assert similar.row(0)[2:] == ("input", exact["score"].item())
    assert model.predict(data, pl.DataFrame({"item": [3]}), 2)["movie_id"].to_list() == ["3", "3"]


def test_duplicate_edges_are_ignored_if_the_training_edges_were_unique():
    edges = make_purchases().unique(["customer", "product"], keep="first", maintain_order=True)
    model = fit_model(edges, bipartite=True, time="day", epochs=2)
    with_duplicates = khop.read(pl.concat([edges, edges.tail(300)]))
    assert_frame_equal(model.predict(with_duplicates), model.predict(khop.read(edges)))


def test_a_user_and_an_item_with_the_same_id_have_different_embeddings(model_and_edges):
    model, edges = model_and_edges
    pairs = pl.DataFrame({"source": ["user_id=3"], "target": ["movie_id=3"]})
    assert khop.pair_scores(model.embed(khop.read(edges)), pairs)["score"].item() < 0.999
    with pytest.raises(khop.DataError, match="fit links"):
        khop.Embedder().fit(khop.read(edges))


def test_held_out_links_do_not_affect_edge_scaling():
    edges = make_ring_edges().with_columns(w=pl.int_range(pl.len()) % 7 + 1)
    options = {"weight": "w", "edge_features": "w", "model": "gin", "epochs": 2}
    train, test = edges[:1000], edges[1000:]
    models = [
        fit_model(train, tables={"test_edges": test.with_columns(pl.col("w") * factor)}, **options)
        for factor in (1, 100)
    ]
    assert_frame_equal(*(model.predict(khop.read(train)) for model in models))


def test_an_embedding_table_rejects_another_graph_even_with_features():
    nodes = pl.DataFrame({"id": [f"n{k}" for k in range(200)], "x": [k / 7 for k in range(200)]})
    model = fit_model(make_ring_edges(), nodes, model="lightgcn", epochs=2)
    other_edges = make_ring_edges().with_columns(pl.col("target").shuffle(0))
    with pytest.raises(khop.DataError, match="another graph"):
        model.predict(khop.read(other_edges, nodes))
