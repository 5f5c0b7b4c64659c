import polars as pl
import pytest

from khop import DataError

EDGES = {"source": ["a", "b", "10"], "target": ["b", "9", "a"]}
NODES_WITH_FEATURES = {"id": ["b", "a"], "x": [1.5, 2.5], "y": ["p", "q"]}


def get_edge_set(dataset):
    graph, ids = dataset.graph.edges.graph, dataset.graph.nodes.ids[:]
    return set(zip(ids[graph.source.numpy()], ids[graph.target.numpy()], strict=True))


def test_ids_are_text_with_only_spaces_stripped(save, fit_dataset):
    dataset = fit_dataset(save("e.csv", "source,target\n007, 7\nNA,7 \nnull,8.0\n"), directed=True)
    assert get_edge_set(dataset) == {("007", "7"), ("NA", "7"), ("null", "8.0")}
    assert dataset.graph.nodes.ids[:].to_list() == ["7", "NA", "007", "8.0", "null"]


def test_numeric_ids_match_their_string_form(fit_dataset):
    edges = {"source": [1, 2**62], "target": [2.0, 1.0]}
    dataset = fit_dataset(edges, {"key": ["2", "1", str(2**62)], "y": [0, 1, 0]}, directed=True)
    assert get_edge_set(dataset) == {("1", "2"), (str(2**62), "1")}
    assert dataset.graph.nodes.ids.name == "key"


def test_unlisted_nodes_are_unlabelled_if_there_are_no_features(fit_dataset):
    dataset = fit_dataset(EDGES, {"id": ["b", "a"], "y": ["p", "q"]})
    assert (dataset.graph.nodes.ids[:].to_list(), dataset.graph.nodes.is_in_node_table.sum()) == (
        ["b", "a", "9", "10"],
        2,
    )
    assert dataset.examples.targets[0].is_labelled.tolist() == [True, True, False, False]


def test_unlisted_nodes_are_an_error_if_there_are_features(fit_dataset):
    message = "row 1, column 'target': '9' is missing .* 2 of 3 edges .*--unknown-nodes keep"
    with pytest.raises(DataError, match=message):
        fit_dataset(EDGES, NODES_WITH_FEATURES, label="y")


def test_unknown_nodes_option_keeps_or_drops_unlisted_nodes(fit_dataset, transform_dataset):
    kept = fit_dataset(EDGES, NODES_WITH_FEATURES, label="y", unknown_nodes="keep")
    assert kept.graph.nodes.features.dense[2:].tolist() == [[0, 1], [0, 1]]
    dropped = transform_dataset(kept, EDGES, NODES_WITH_FEATURES, unknown_nodes="drop")
    assert dropped.graph.nodes.ids[:].to_list() == ["b", "a"]
    assert get_edge_set(dropped) == {("a", "b"), ("b", "a")}


def test_node_tables_join_on_the_id(save, fit_dataset):
    tokens = save("features.json", '{"9": [4, 7], "a": [7], "10": []}')
    dataset = fit_dataset(EDGES, [NODES_WITH_FEATURES, tokens], label="y")
    assert dataset.graph.nodes.ids[:].to_list() == ["b", "a", "9", "10"]
    assert dataset.graph.nodes.features.dense_columns == ["x", "x", "features", "features"]
    assert dataset.graph.nodes.features.dense[:, 1:].tolist() == [
        [0, 0, 0],
        [0, 0, 1],
        [1, 1, 1],
        [1, 0, 0],
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            "id,x,y\na,1,p\nb,2,q\n\na,3,p\n",
            "row 5, column 'id': the id 'a' is repeated from row 2",
        ),
        ("id,x,y\na,1,p\n,2,q\n", "row 3, column 'id': the id is empty"),
        ("id,x,y\n", "no rows"),
        ("id,name,y\n1,a,p\n2,b,q\n3,9,p\n4,10,p\n", "Column 'name' of n.csv holds 4 .*--id"),
        ("id,y\nA,p\nB,q\n", "only 0 of its 2 ids appear in edges"),
        ("id,y\na,p\nb,q\n009,p\n", "row 4, .*'009' has no edges, while edges has '9'"),
        ("id,y\na,1.5\nb,2\nTotal,3.5\n", "row 4, .*row of totals"),
    ],
)
def test_invalid_node_ids_are_an_error(nodes, message, save, fit_dataset):
    with pytest.raises(DataError, match=message):
        fit_dataset(EDGES, save("n.csv", nodes), label="y")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (["b", " "], "row 1, column 'target': the id is empty"),
        ([1.0, float("nan")], "row 1, column 'target': the id is empty"),
        ([1.0, 2.0**60], "lose digits"),
        ([["a"], ["b"]], "ids must be text"),
    ],
)
def test_invalid_endpoint_ids_are_an_error(target, message, fit_dataset):
    with pytest.raises(DataError, match=message):
        fit_dataset(pl.DataFrame({"source": ["a", "b"], "target": target}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target\n1,2.0\n2,1.0\n", "column 'target': its ids are written like '2.0'"),
        ("source,target\n1,2\n2,1.23457E+15\n", "row 3, column 'target': .* has rounded"),
    ],
)
def test_ids_converted_to_floats_are_an_error(text, message, save, fit_dataset):
    with pytest.raises(DataError, match=message):
        fit_dataset(save("e.csv", text))
