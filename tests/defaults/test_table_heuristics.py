"""Tests of tables that resemble a row index, an adjacency matrix or a bipartite graph."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import khop
from tests.defaults.reading import get_graph_line, read_edges, write_file

NODE_COUNT = 60
IDS = np.arange(NODE_COUNT)
PERMUTATION = np.random.default_rng(0).permutation(NODE_COUNT)
EDGES = pd.DataFrame({"source": IDS, "target": (IDS + 2) % NODE_COUNT})


def make_nodes(key="id", **columns):
    return pd.DataFrame({key: IDS, **columns, "label": IDS % 2})


def inspect_tables(edges, nodes):
    return khop.inspect(khop.read(edges, nodes), label="label").to_dict()


@pytest.mark.parametrize("endpoints", [("supplier_id", "customer_id"), ("buyer", "vendor")])
def test_supplier_and_customer_columns_may_share_one_node_table(endpoints):
    edges = EDGES.set_axis(endpoints, axis=1)
    assert inspect_tables(edges, make_nodes("company_id"))["nodes"] == NODE_COUNT
    with pytest.raises(khop.DataError, match="different node types"):
        inspect_tables(edges, make_nodes(endpoints[0]))


@pytest.mark.parametrize(("key", "second_key"), [("airport", "operator_id"), ("id", "node_id")])
def test_two_plausible_keys_are_an_error(key, second_key):
    with pytest.raises(khop.DataError, match="key is ambiguous"):
        inspect_tables(EDGES, make_nodes(key, **{second_key: PERMUTATION}))


def test_unique_node_id_is_preferred_to_a_non_unique_id():
    description = inspect_tables(EDGES, make_nodes("node_id", ID=IDS % 7))
    assert description["labels"]["label"]["homophily"] == 1.0


def test_graphs_prefer_a_unique_node_id_to_a_repeating_id():
    graph_ids = IDS // 3
    data = khop.read(
        pl.DataFrame({"graph_id": graph_ids, "source": IDS % 3, "target": (IDS + 1) % 3}),
        pl.DataFrame({"graph_id": graph_ids, "node_id": IDS % 3, "ID": IDS // 2 % 5}),
        graphs=pl.DataFrame({"graph_id": IDS[:20], "label": IDS[:20] % 2}),
    )
    model = khop.GraphPredictor(effort="quick", hidden=8, epochs=1).fit(data)
    assert len(model.predict(data)) == 20


@pytest.mark.parametrize("name", ["index", "level_1", "row_num"])
def test_non_unique_integer_column_with_an_index_name_is_a_feature(name):
    values = np.random.default_rng(0).integers(40, size=NODE_COUNT)
    assert inspect_tables(EDGES, make_nodes(**{name: values}))["columns"] == {name: "number"}


def test_named_index_is_reported():
    description = inspect_tables(EDGES, make_nodes(X=PERMUTATION * 3))
    assert any("ignored 'X' as a row index" in note for note in description["notes"])


@pytest.mark.parametrize(
    ("columns", "endpoints"),
    [
        ({"id": IDS, "parent_id": IDS // 4, "depth": IDS % 3}, "'id' to 'parent_id'"),
        ({"id": IDS, "name": [f"n{i}" for i in IDS], "manager": IDS // 4}, "'id' to 'manager'"),
        ({"id": IDS, "employee": PERMUTATION, "manager": IDS // 4}, "'employee' to 'manager'"),
        ({"~id": IDS, "~from": PERMUTATION, "~to": IDS // 4}, "'~from' to '~to'"),
        ({"_key": IDS, "_from": PERMUTATION, "_to": IDS // 4}, "'_from' to '_to'"),
    ],
)
def test_endpoints_are_inferred_in_a_table_with_an_id_column(columns, endpoints):
    assert f"from {endpoints}," in get_graph_line(khop.read(pl.DataFrame(columns)))


@pytest.mark.parametrize(("endpoints", "scale"), [(("a", "b"), 0.001), (("node1", "node2"), 1)])
def test_square_edge_table_is_not_a_matrix(endpoints, scale):
    features = np.random.default_rng(0).integers(1, 999, (8, 10)) * scale
    columns = dict(zip([*endpoints, *"cdefghij"], [IDS[:10], IDS[1:11], *features], strict=True))
    assert get_graph_line(khop.read(pl.DataFrame(columns))).startswith("Graph: 11 nodes, 10 edges")


@pytest.mark.parametrize("text", ["1,2,3\n2,3,5\n3,1,2\n", "%1,%2\n%2,%3\n%3,%1\n"])
def test_small_headerless_table_keeps_its_edges(text, tmp_path):
    expected = [tuple(line.split(",")) for line in text.split()]
    assert read_edges(write_file(tmp_path, "edges.csv", text)).rows() == expected


@pytest.mark.parametrize("options", [{}, {"index": False}, {"index": False, "header": False}])
def test_a_two_row_edge_index_is_read_as_one_edge_per_column(options, tmp_path):
    pd.DataFrame(EDGES.to_numpy().T).to_csv(path := tmp_path / "edges.csv", **options)
    assert np.array_equal(read_edges(path).cast(int).to_numpy(), EDGES.to_numpy())


@pytest.mark.parametrize("fill_value", [0, None])
def test_pivoted_ratings_are_an_error(fill_value, tmp_path):
    ratings = pd.DataFrame(
        {"user": IDS, "movie": [f"m{i % 12}" for i in IDS], "rating": IDS % 5 + 1}
    )
    matrix = ratings.pivot_table("rating", "user", "movie", fill_value=fill_value)
    matrix.to_csv(path := tmp_path / "edges.csv")
    with pytest.raises(khop.DataError, match="it is a matrix whose rows and columns"):
        khop.read(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(1, 2)\n(2, 3)\n(3, 1)\n", "printed tuples"),
        ("p sp 3 2\na 1 2 5\na 2 3 5\n", "DIMACS"),
        ("#graph.py\n# GMT Mon Jan 01 00:00:00 2024\n# \n0 1 2\n1 2\n2\n", "adjacency list"),
        (json.dumps(nx.adjacency_data(nx.path_graph(3))), "node-link JSON"),
    ],
)
def test_error_names_the_unsupported_edge_format(text, cause, tmp_path):
    with pytest.raises(khop.DataError, match=cause):
        khop.inspect(khop.read(write_file(tmp_path, "edges.txt", text)))


def test_sets_and_periods_round_trip_through_csv(tmp_path):
    nodes = make_nodes(
        tags=[set("abcd"[i % 3 : i % 5]) for i in IDS],
        quarter=pd.period_range("2001-01", periods=NODE_COUNT, freq="Q"),
        week=pd.period_range("2001-01", periods=NODE_COUNT, freq="W"),
    )
    nodes.to_csv(path := tmp_path / "nodes.csv")
    data = khop.read(EDGES, nodes)
    model = khop.NodePredictor(label="label", model="sage", epochs=2, hidden=8).fit(data)
    expected, actual = (
        model.predict(tables).select(pl.selectors.float())
        for tables in (data, khop.read(EDGES, path))
    )
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("header", ["", "smiles\n", "structure\n"])
def test_the_first_molecule_of_a_list_is_not_a_header(header, tmp_path):
    molecules = ["CCO", "CC(=O)Cl", "c1ccccc1", "C[C@H](N)O"]
    (path := tmp_path / "molecules.txt").write_text(header + "\n".join(molecules))
    assert khop.read(graphs=path).tables["graphs"].frame.to_series().to_list() == molecules
