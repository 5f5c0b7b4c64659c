"""Tests of graph collections that are read from tables of graphs, nodes and edges."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import khop
from khop.data.collection import encode_collection
from khop.models.graphs.structure import compute_structural_features
from khop.options.tables import ReadOptions
from tests.tasks.graphs.datasets import fit_model, get_float_values, make_rings_and_paths

TABLES = make_rings_and_paths()
GRAPHS, NODES, EDGES = TABLES.values()


def prefix_with_graph_id(*columns):
    return (pl.concat_str("graph_id", name, separator="-").alias(name) for name in columns)


@pytest.fixture(scope="module")
def model():
    return fit_model(TABLES, model="gin", epochs=15, hidden=32, lr=0.005)


@pytest.mark.parametrize(
    "name",
    ["gcn", "sage", "gat", "gatv2", "transformer", "gin", "graphnetwork", "relational", "mlp"],
)
def test_every_model_accepts_every_edge_option(name):
    tables = TABLES | {"edges": EDGES.with_columns(edge_type=pl.col("source") % 2)}
    options = {
        "weight": "length",
        "relation": "edge_type",
        "edge_features": "length",
        "directed": True,
    }
    model = fit_model(tables, model=name, epochs=2, **options)
    without_edges = model.predict(khop.read(**tables | {"edges": tables["edges"].head(0)}))
    assert np.isfinite(get_float_values(without_edges)).all()
    assert without_edges.equals(model.predictions_) == (name == "mlp")


def test_the_baseline_ignores_edges(model):
    assert model.metrics_["test"]["accuracy"] == 1
    assert model.metrics_["baselines"]["no_edges"]["test"]["accuracy"] < 0.8


def test_edge_graph_id_column_is_optional_if_node_ids_are_unique(model):
    nodes = NODES.with_columns(prefix_with_graph_id("id"))
    edges = EDGES.select(prefix_with_graph_id("target", "source")).rename(
        {"source": "from", "target": "to"}
    )
    data = khop.read(graphs=GRAPHS, nodes=nodes, edges=pl.concat([edges, edges]))
    assert model.predict(data).equals(model.predictions_)


def test_the_last_graph_may_be_empty_or_have_no_edges(model):
    graphs = pl.DataFrame({"graph_id": ["001", "isolated", "empty"]})
    isolated = NODES.head(1).with_columns(graph_id=pl.lit("isolated"))
    nodes = pl.concat([NODES.filter(graph_id="001"), isolated])
    table = model.predict(khop.read(graphs=graphs, nodes=nodes, edges=EDGES.filter(graph_id="001")))
    assert table["graph_id"].equals(graphs["graph_id"])
    assert np.isfinite(get_float_values(table)).all()
    assert_allclose(get_float_values(table)[0], get_float_values(model.predictions_)[1], atol=1e-5)


def test_the_node_table_is_optional():
    model = fit_model({"graphs": GRAPHS, "edges": EDGES}, model="gin", epochs=15, lr=0.01)
    assert model.metrics_["test"]["accuracy"] == 1


def test_a_label_in_the_node_table_is_not_a_feature():
    model = fit_model(TABLES | {"nodes": NODES.join(GRAPHS, on="graph_id")}, model="mlp")
    assert model.schema_.collection.roles.node_features == ["colour", "mass"]


def test_sparse_graph_and_node_features_are_supported():
    words = pl.format("w{}|w{}", pl.int_range(pl.len()) % 40, pl.int_range(pl.len()) // 2 + 40)
    graphs = GRAPHS.with_columns(tags=words + "|" + pl.col("label"))
    tables = TABLES | {"graphs": graphs, "nodes": NODES.with_columns(words=words)}
    model = fit_model(tables, model="mlp", features="tags", epochs=15, lr=0.02)
    schemas = model.schema_.node_types
    assert schemas["graph"].encoder.sparse_kinds == schemas["node"].encoder.sparse_kinds != []
    assert model.metrics_["test"]["accuracy"] > 0.9


def test_return_probabilities_match_powers_of_the_transition_matrix():
    graph = khop.Graph([0, 1, 2, 2, 5], [1, 2, 0, 3, 6], sizes=[5, 2])
    adjacency = np.zeros((7, 7))
    adjacency[graph.source, graph.target] = adjacency[graph.target, graph.source] = 1
    transition = adjacency / adjacency.sum(1, keepdims=True).clip(1)
    expected = [np.linalg.matrix_power(transition, steps).diagonal() for steps in range(2, 7)]
    actual = compute_structural_features(graph)[:, -5:] / 4
    assert_allclose(actual, np.transpose(expected), atol=1e-6)


EDGES_TO_UNKNOWN_NODES = EDGES.with_columns(pl.col("target").replace(3, 99))
EDGES_ACROSS_GRAPHS = EDGES.select(prefix_with_graph_id("source", "target")).with_columns(
    pl.col("target").reverse()
)


@pytest.mark.parametrize(
    ("table_overrides", "message"),
    [
        ({"graphs": pl.concat([GRAPHS, GRAPHS.head(1)])}, "row 80.*'000' is repeated"),
        ({"graphs": GRAPHS.tail(-1)}, "nodes, row 0.*'000'.* missing from the table of graphs"),
        ({"graphs": GRAPHS.head(0)}, "no rows"),
        ({"graphs": GRAPHS.with_columns(label=pl.lit("ring"))}, "another class"),
        ({"graphs": None}, "--graphs"),
        ({"nodes": NODES.drop("graph_id")}, "no column 'graph_id'"),
        ({"nodes": NODES.with_columns(pl.col("id").replace(2, None))}, "row 2.*the id is empty"),
        ({"nodes": [NODES, NODES]}, "one table of nodes"),
        ({"nodes": None, "edges": None}, "--smiles"),
        ({"nodes": None, "edges": EDGES.drop("graph_id")}, "identifies the graph of each edge"),
        ({"edges": EDGES.drop("graph_id")}, "If ids restart"),
        (
            {"edges": EDGES_TO_UNKNOWN_NODES},
            "row 2, column 'target': '99'.* is not a node of that graph",
        ),
        (
            {"edges": EDGES_ACROSS_GRAPHS, "nodes": NODES.with_columns(prefix_with_graph_id("id"))},
            "in another graph",
        ),
    ],
)
def test_invalid_tables_raise(table_overrides, message):
    with pytest.raises(khop.KhopError, match=message):
        fit_model(TABLES | table_overrides)


@pytest.mark.parametrize(("policy", "added_count"), [("keep", len(GRAPHS)), ("drop", 0)])
def test_unknown_nodes_are_kept_or_dropped(model, policy, added_count):
    data = khop.read(**TABLES | {"edges": EDGES_TO_UNKNOWN_NODES})
    options = ReadOptions(unknown_nodes=policy)
    graph = encode_collection(model.schema_, data, options).graph.edges.graph
    assert graph.num_nodes == len(NODES) + added_count
    assert graph.num_edges == 2 * len(
        EDGES_TO_UNKNOWN_NODES.filter((pl.col("target") != 99) | bool(added_count))
    )


def test_prediction_requires_the_tables_and_columns_used_in_fit(model):
    with pytest.raises(khop.DataError, match="fitted with --edges"):
        model.predict(khop.read(graphs=GRAPHS, nodes=NODES))
    with pytest.raises(khop.DataError, match="no column 'mass'"):
        model.predict(khop.read(**TABLES | {"nodes": NODES.drop("mass")}))
    with pytest.raises(khop.OptionError, match="--attention needs"):
        model.attention(khop.read(**TABLES))
