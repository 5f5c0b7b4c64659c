import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression

import khop
from tests.tasks.datasets import fit_node_predictor, make_community_tables, replace_labels

EDGES, NODES = make_community_tables()
LABELS = NODES.select("id", "label")
CASES = {
    "gnn": ({}, NODES),
    "gnn without features": ({"method": "gnn"}, LABELS),
    "deepwalk": ({}, LABELS),
    "node2vec": ({"method": "node2vec", "directed": True, "length": 30}, NODES),
}


def fit_embedder(edges, nodes, **options):
    return khop.Embedder(**{"dim": 24, "effort": "quick"} | options).fit(khop.read(edges, nodes))


def compute_probe_accuracy(embeddings):
    """Return the accuracy on the last 45 nodes of a linear probe fitted on the other nodes."""
    x, y = embeddings["embedding"].to_numpy(), NODES["label"].to_numpy()
    return LogisticRegression(C=10).fit(x[:-45], y[:-45]).score(x[-45:], y[-45:])


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    options, nodes = CASES[request.param]
    model = fit_embedder(EDGES, nodes, **options)
    assert model.metrics_["model"] == request.param.split()[0]
    return model, nodes, options


def test_communities_are_linearly_separable(fitted):
    table = fitted[0].embeddings_
    assert table.schema == {"id": pl.String, "embedding": pl.Array(pl.Float32, 24)}
    assert table["id"].equals(NODES["id"])
    assert compute_probe_accuracy(table) > 0.85


def test_fit_is_deterministic_and_independent_of_labels_and_splits(fitted):
    model, nodes, options = fitted
    relabelled = replace_labels(nodes, pl.col("id") > "n2").with_columns(split=pl.col("label"))
    assert fit_embedder(EDGES, relabelled, **options).embeddings_.equals(model.embeddings_)
    assert not fit_embedder(EDGES, nodes, **options, seed=1).embeddings_.equals(model.embeddings_)


def test_label_column_is_not_a_feature():
    model = fit_embedder(EDGES, NODES.rename({"label": "category"}), label="category")
    assert model.embeddings_.equals(fit_embedder(EDGES, NODES).embeddings_)


def test_single_non_id_column_is_used_as_a_feature():
    assert fit_embedder(EDGES, NODES.select("id", "x0")).metrics_["model"] == "gnn"


def test_saved_model_reproduces_the_embeddings(fitted, tmp_path):
    model, nodes, _ = fitted
    model.save(tmp_path / "run")
    assert pl.read_parquet(tmp_path / "run" / "embeddings.parquet").equals(model.embeddings_)
    assert khop.load(tmp_path / "run").embed(khop.read(EDGES, nodes)).equals(model.embeddings_)


def test_embeds_unseen_nodes(fitted):
    _, nodes, options = fitted
    new_ids = NODES["id"][-45:].implode()
    old_edges = EDGES.filter(~pl.col("source").is_in(new_ids), ~pl.col("target").is_in(new_ids))
    model = fit_embedder(old_edges, nodes[:-45], **options)
    assert compute_probe_accuracy(model.embed(khop.read(EDGES, nodes))) > 0.8


def test_deepwalk_rejects_another_graph():
    with pytest.raises(khop.DataError, match="another graph"):
        fit_embedder(EDGES, None, walks=1).embed(khop.read(make_community_tables(seed=1)[0]))


def test_star_graph_has_bounded_embeddings_and_an_isolated_node_has_a_zero_embedding():
    edges = pl.DataFrame({"source": [0] * 6000 + [-1], "target": [*range(1, 6001), -1]})
    table = fit_embedder(edges, None, walks=1).embeddings_
    assert np.abs(table["embedding"].to_numpy()).max() < 5
    assert not table.filter(id="-1")["embedding"].to_numpy().any()


def test_walks_use_edge_weights():
    noise_edges = make_community_tables(seed=1)[0].with_columns(
        pl.col("target").shuffle(seed=0), w=1e-3
    )
    edges = pl.concat([EDGES.with_columns(w=1.0), noise_edges])
    weighted, unweighted = fit_embedder(edges, LABELS, weight="w"), fit_embedder(edges, LABELS)
    assert compute_probe_accuracy(weighted.embeddings_) > compute_probe_accuracy(
        unweighted.embeddings_
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "deepwalk", "hidden": 8}, "--hidden does not apply"),
        ({"method": "deepwalk", "features": "x0"}, "--features does not apply"),
        ({"walks": 3}, "--walks does not apply"),
        ({"dim": 0}, "--dim"),
        ({"method": "deepwalk", "lr": 900}, "diverged"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(khop.OptionError, match=message):
        fit_embedder(EDGES, NODES, **options)


@pytest.mark.parametrize("options", [{}, {"model": "gcn"}, {"model": "graphnetwork"}])
def test_node_predictor_embeddings_are_linearly_separable(options):
    table = fit_node_predictor(EDGES, NODES, **options).embed(khop.read(EDGES, NODES))
    assert table.dtypes[1].size >= 32
    assert compute_probe_accuracy(table) > 0.8


EMBEDDINGS = pl.DataFrame(
    {"name": ["7", "007", "b", "c"], "embedding": np.float32([[2, 0], [0, 1], [3, 4], [0, 0]])}
)


def test_nearest_ranks_nodes_by_cosine_similarity():
    neighbours = khop.nearest(EMBEDDINGS, [7, "b"], top=2)
    assert neighbours[:, :3].rows() == [
        ("7", "b", 1),
        ("7", "007", 2),
        ("b", "007", 1),
        ("b", "7", 2),
    ]
    assert neighbours["score"].to_list() == pytest.approx([0.6, 0, 0.8, 0.6])
    with pytest.raises(khop.DataError, match="no node '07'"):
        khop.nearest(EMBEDDINGS, "07")


def test_pair_scores_and_embeddings_preserve_row_order():
    pairs = pl.DataFrame({"note": ["x", "y"], "from": ["b", "007"], "to": ["7", "b"]})
    scores = pairs.drop("note").with_columns(score=np.float32([0.6, 0.8]))
    assert_frame_equal(khop.pair_scores(EMBEDDINGS, pairs), scores)
    assert khop.pair_embeddings(EMBEDDINGS, pairs)["embedding"].to_list() == [[6, 0], [0, 4]]
    with pytest.raises(khop.DataError, match="column 'to': there is no node 'z'"):
        khop.pair_scores(EMBEDDINGS, pairs.with_columns(to=pl.lit("z")))
