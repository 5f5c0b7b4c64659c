"""Tests of endpoint column inference and of conflicts between column roles."""

import re

import numpy as np
import pandas as pd
import pytest

import khop

RNG = np.random.default_rng(0)
NUM_ROWS = 200
SUBJECTS, OBJECTS = RNG.integers(40, size=(2, NUM_ROWS))
RELATIONS = RNG.integers(3, size=NUM_ROWS)
TRIPLES = pd.DataFrame(
    {
        "subject": [f"e{i}" for i in SUBJECTS],
        "relation": np.array(["near", "owns", "likes"])[RELATIONS],
        "object": [f"e{i}" for i in OBJECTS],
    }
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_endpoints(edges, **options):
    description = str(khop.inspect(khop.read(edges), **options))
    return re.search(r"edges? from '(.*?)' to '(.*?)'", description).groups()


@pytest.mark.parametrize("keys", [None, ["a", "b"]])
def test_a_non_unique_index_is_not_an_endpoint(keys):
    edges = pd.DataFrame({"user_id": SUBJECTS, "item_id": OBJECTS + 100})
    concatenated = pd.concat([edges, edges], keys=keys)
    concatenated.to_csv("plain.csv")
    concatenated.reset_index().to_csv("reset.csv")
    concatenated.to_parquet("edges.parquet")
    for source in "plain.csv", "reset.csv", "edges.parquet", concatenated:
        assert get_endpoints(source) == ("user_id", "item_id")


def test_row_numbers_in_a_file_without_a_header_are_not_an_endpoint():
    pd.DataFrame({"a": SUBJECTS, "b": OBJECTS}).to_csv("edges.csv", header=False)
    assert get_endpoints("edges.csv") == ("2", "3")
    tree = pd.DataFrame({"parent": np.arange(NUM_ROWS) // 2, "length": RELATIONS})
    tree.to_csv("tree.csv", header=False)
    assert get_endpoints("tree.csv") == ("1", "2")


def test_an_index_is_an_endpoint_if_there_is_no_other_candidate():
    weights = pd.DataFrame(RNG.random((6, 9))).stack()
    weights.reset_index().to_csv("stacked.csv")
    assert get_endpoints("stacked.csv") == ("level_0", "level_1")
    pd.DataFrame({"friend": OBJECTS, "weight": 2.5}, index=SUBJECTS).to_csv("indexed.csv")
    assert get_endpoints("indexed.csv") == ("1", "friend")


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        (["subject", "relation", "object"], {"relation": "relation"}, ("subject", "object")),
        (["subject", "relation", "object"], {}, ("subject", "object")),
        (["a", "predicate", "b"], {}, ("a", "b")),
        (["s", "p", "o"], {}, ("s", "o")),
        (["a", "kind", "b"], {"edge_features": "kind"}, ("a", "b")),
        (["a", "kind", "b"], {"ignore": "kind"}, ("a", "b")),
        (False, {"relation": "2"}, ("1", "3")),
        (False, {}, ("1", "3")),
        (False, {"target": "2"}, ("1", "2")),
    ],
)
def test_the_relation_of_triples_is_not_an_endpoint(header, options, expected):
    TRIPLES.to_csv("triples.csv", header=header, index=False)
    assert get_endpoints("triples.csv", **options) == expected


@pytest.mark.parametrize(
    "columns",
    [
        (SUBJECTS, RELATIONS, OBJECTS),
        (TRIPLES["subject"], TRIPLES["relation"], [f"d{i}" for i in OBJECTS]),
    ],
)
def test_ambiguous_triples_are_an_error(columns):
    pd.DataFrame(dict(enumerate(columns))).to_csv("triples.csv", header=False, index=False)
    with pytest.raises(khop.DataError, match=r"triples\. Pass --relation 2"):
        get_endpoints("triples.csv")
    assert get_endpoints("triples.csv", relation="2") == ("1", "3")


@pytest.mark.parametrize(
    "third_column",
    [
        RELATIONS + 1,
        RNG.random(NUM_ROWS),
        SUBJECTS + 978_300_000,
        [f"2024-01-{i % 28 + 1:02}" for i in OBJECTS],
    ],
)
def test_an_attribute_in_the_third_column_is_not_an_endpoint(third_column):
    edges = pd.DataFrame({"a": SUBJECTS, "b": [f"item{i % 8}" for i in OBJECTS], "c": third_column})
    edges.to_csv("edges.csv", header=False, index=False)
    assert get_endpoints("edges.csv") == ("1", "2")


def test_a_weight_before_the_endpoints_is_not_an_endpoint():
    edges = pd.DataFrame({"km": RELATIONS + 1.5, "a": SUBJECTS, "b": OBJECTS})
    assert get_endpoints(edges, weight="km") == ("a", "b")
    assert get_endpoints(edges.rename(columns={"km": "timestamp"})) == ("a", "b")


@pytest.mark.parametrize("option", ["relation", "weight", "edge_features"])
def test_an_endpoint_cannot_have_another_role(option):
    edges = pd.DataFrame({"a": SUBJECTS, "b": OBJECTS, "c": RELATIONS})
    for table, endpoints in (edges, {"target": "b"}), (edges[["a", "b"]], {}):
        with pytest.raises(khop.OptionError, match=r"'b' of edges is the target .* one role"):
            get_endpoints(table, **endpoints, **{option: "b"})


def test_the_key_cannot_be_the_split():
    nodes = {"part": ["train", "test"], "y": [0, 1]}
    data = khop.read({"source": ["train"], "target": ["test"]}, nodes)
    with pytest.raises(khop.OptionError, match="'part' is the id"):
        khop.inspect(data, id="part", split="part")


def make_purchases(source, target, offset=0):
    edges = {source: [1, 2, 3], target: np.array([1, 1, 2]) + offset}
    source_nodes = {source: [1, 2, 3], "churned": [0, 1, 0]}
    return edges, [source_nodes, {target: np.array([1, 2]) + offset, "price": [1.5, 2.5]}]


@pytest.mark.parametrize("endpoints", [("customer_id", "product_id"), ("pilot", "aircraft")])
def test_two_node_types_with_shared_ids_are_an_error(endpoints):
    edges, nodes = make_purchases(*endpoints)
    for estimator in khop.NodePredictor(label="churned"), khop.Embedder():
        with pytest.raises(khop.DataError, match="different node types, but have 2 ids in common"):
            estimator.fit(khop.read(edges, nodes))
    with pytest.raises(khop.DataError, match="different node types"):
        khop.prepare(edges, nodes, out="store")


def test_embedding_two_node_types_with_shared_ids_is_an_error():
    edges = make_purchases("userId", "movieId")[0]
    khop.prepare(edges, out="store")
    for data in khop.read(edges), khop.read(store="store"):
        with pytest.raises(khop.DataError, match="different node types"):
            khop.Embedder().fit(data)


def test_shared_ids_at_prediction_are_an_error():
    model = khop.Embedder(dim=2, walks=1).fit(khop.read({"user": SUBJECTS, "item": OBJECTS + 50}))
    with pytest.raises(khop.DataError, match="different node types"):
        model.embed(khop.read({"user": SUBJECTS, "item": OBJECTS}))


@pytest.mark.parametrize(
    ("source", "target", "offset", "num_nodes"),
    [
        ("customer_id", "product_id", 100, 5),
        ("follower_id", "followee_id", 0, 3),
        ("user_id", "friend_id", 0, 3),
    ],
)
def test_one_id_space_is_accepted(source, target, offset, num_nodes):
    data = khop.read(*make_purchases(source, target, offset))
    assert khop.inspect(data, label="churned", unknown_nodes="keep").to_dict()["nodes"] == num_nodes
