"""Tests of key inference: a join on node ids is either correct or raises an error."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest

import khop

NUM_NODES = 80
SMALL_MODEL_OPTIONS = {"model": "sage", "epochs": 3, "hidden": 8}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_tables(key="node_id", base=0):
    """Return an edge table with homophily 1, and a node table in shuffled order."""
    rng = np.random.default_rng(0)
    ids, labels = np.arange(NUM_NODES) + base, rng.integers(2, size=NUM_NODES)
    members = [ids[labels == label] for label in (0, 1)]
    pairs = [pair for group in members for k in (1, 2) for pair in zip(group, np.roll(group, k))]  # noqa: B905
    nodes = pd.DataFrame({key: ids, "x": rng.normal(size=NUM_NODES).round(3), "label": labels})
    nodes = nodes.sample(frac=1, random_state=0).reset_index(drop=True)
    return pd.DataFrame(pairs, columns=["source", "target"]), nodes


def inspect_tables(edges, nodes, **options):
    return khop.inspect(khop.read(edges, nodes), label="label", **options).to_dict()


def assert_correct_join(edges, nodes, features=("x",), **options):
    description = inspect_tables(edges, nodes, **options)
    assert description["labels"]["label"]["homophily"] == 1.0
    used = [name for name, stype in description["columns"].items() if stype != "identifier"]
    assert used == list(features)


def write_csv_with_two_indices(frame, path):
    frame.to_csv(path)
    pd.read_csv(path).sample(frac=1, random_state=1).reset_index(drop=True).to_csv(path)


def write_r_style_csv(frame, path, name=""):
    frame.set_axis(range(1, len(frame) + 1)).to_csv(path, index_label=name, quoting=2)


INDEX_WRITERS = {
    "to_csv": lambda frame, path: frame.to_csv(path),
    "twice": write_csv_with_two_indices,
    "r": write_r_style_csv,
    "r_twice": lambda frame, path: write_r_style_csv(frame, path, "X"),
    "readr": lambda frame, path: write_r_style_csv(frame, path, "...1"),
    "unnamed": lambda frame, path: frame.to_csv(path, index_label="Unnamed: 0"),
    "reset": lambda frame, path: frame.reset_index().to_csv(path, index=False),
    "reset_twice": lambda frame, path: frame.reset_index().reset_index().to_csv(path),
    "polars": lambda frame, path: pl.from_pandas(frame).with_row_index().write_csv(path),
}


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("writer", INDEX_WRITERS)
def test_the_id_column_is_preferred_to_a_row_index_as_key(writer, base):
    edges, nodes = make_tables(base=base)
    INDEX_WRITERS[writer](nodes, "nodes.csv")
    INDEX_WRITERS[writer](edges.set_axis(["a", "b"], axis=1), "edges.csv")
    assert_correct_join("edges.csv", "nodes.csv")


@pytest.mark.parametrize("key", ["id", "user", "paperID", "Node", "key", "nid", "user_id:token"])
def test_a_key_is_found_in_any_column(key):
    edges, nodes = make_tables(key)
    nodes[["label", "x", key]].to_csv("nodes.csv")
    assert_correct_join(edges, "nodes.csv")


@pytest.mark.parametrize("counter", ["row", "No.", "rank", "row_id"])
def test_a_named_row_counter_is_not_the_key(counter):
    edges, nodes = make_tables()
    nodes.to_csv("nodes.csv", index_label=counter)
    assert_correct_join(edges, "nodes.csv")


@pytest.mark.parametrize("writer", ["to_csv", "twice", "reset", "unnamed"])
def test_an_index_that_holds_the_ids_is_the_key(writer):
    edges, nodes = make_tables()
    nodes = nodes.set_index("node_id").rename_axis(None)
    nodes = nodes.assign(account_id=np.arange(NUM_NODES) + 5, rank=np.arange(NUM_NODES))
    INDEX_WRITERS[writer](nodes, "nodes.csv")
    assert_correct_join(edges, "nodes.csv")


def test_a_category_named_like_an_id_is_not_the_key():
    edges, nodes = make_tables()
    nodes = nodes.set_index("node_id").rename_axis(None).assign(store_id=np.arange(NUM_NODES) % 5)
    nodes[["store_id", "x", "label"]].to_csv("nodes.csv")
    assert_correct_join(edges[:20], "nodes.csv", features=["store_id", "x"])


def test_a_partial_node_table_is_not_joined_on_its_index():
    edges, nodes = make_tables()
    isolated = pd.DataFrame({"node_id": [500, 501], "label": [0, 1]})
    pd.concat([nodes[["node_id", "label"]][:40], isolated], ignore_index=True).to_csv("nodes.csv")
    assert_correct_join(edges, "nodes.csv", features=())


def test_multilabel_rows_are_not_joined_on_their_index():
    edges, nodes = make_tables()
    rows = pd.concat([nodes[:70], nodes[:70].assign(label=2)], ignore_index=True)
    rows[["node_id", "label"]].to_csv("nodes.csv")
    label = inspect_tables(edges, "nodes.csv")["labels"]["label"]
    assert (label["task"], label["known"]) == ("multilabel", 70)


def test_the_key_is_inferred_for_each_node_table():
    edges, nodes = make_tables()
    nodes[["node_id", "label"]].to_csv("labels.csv")
    features = nodes.sort_values("x", ignore_index=True).rename(columns={"node_id": "user"})
    features[["user", "x"]].to_csv("features.csv")
    assert_correct_join(edges, ["features.csv", "labels.csv"])


def test_two_columns_that_could_be_the_key_are_an_error():
    edges, nodes = make_tables("xyz")
    nodes.to_csv("nodes.csv")
    assert_correct_join(edges, "nodes.csv")
    nodes.to_csv("headerless.csv", header=False)
    with pytest.raises(khop.DataError, match="key is ambiguous"):
        khop.inspect(khop.read(edges, "headerless.csv"), label="4")
    nodes[["x", "xyz", "label"]].to_csv("nodes.csv")
    with pytest.raises(khop.DataError, match=r"'xyz' .* '1' \(the row index\).*--id"):
        inspect_tables(edges, "nodes.csv")
    assert_correct_join(edges, "nodes.csv", id="xyz")


def test_a_column_that_matches_better_than_id_is_an_error():
    edges, nodes = make_tables()
    nodes = nodes[["node_id", "label"]].assign(id=np.arange(NUM_NODES) + 1)
    with pytest.raises(khop.DataError, match=r"'node_id' of nodes holds 80 .*'id' holds 79"):
        inspect_tables(edges, nodes)


@pytest.mark.parametrize(
    ("corrupt_nodes", "message"),
    [
        (lambda nodes: nodes.astype({"node_id": float}), "Ids are compared as text"),
        (lambda nodes: pd.concat([nodes, nodes[:1]], ignore_index=True), "is repeated"),
    ],
)
def test_an_invalid_key_is_not_replaced_by_the_index(corrupt_nodes, message):
    edges, nodes = make_tables()
    corrupt_nodes(nodes).to_csv("nodes.csv")
    with pytest.raises(khop.DataError, match=message):
        inspect_tables(edges, "nodes.csv")


def test_an_index_that_is_off_by_one_is_an_error():
    edges, nodes = make_tables()
    write_r_style_csv(nodes.sort_values("node_id")[["label"]], "nodes.csv", "X")
    with pytest.raises(khop.DataError, match=r"runs from 1 to 80, .* from 0 to 79"):
        inspect_tables(edges, "nodes.csv")


@pytest.mark.parametrize("writer", [*INDEX_WRITERS, "parquet", "merged"])
def test_an_index_is_not_a_feature(writer):
    edges, nodes = make_tables("id")
    nodes = nodes.sort_values("label", ignore_index=True).sample(frac=0.9, random_state=0)
    path = "nodes.parquet" if writer == "parquet" else "nodes.csv"
    if writer == "parquet":
        nodes.to_parquet(path)
    elif writer == "merged":
        nodes.assign(**{"Unnamed: 0_x": nodes.index, "X.y": nodes.index}).to_csv(path, index=False)
    else:
        INDEX_WRITERS[writer](nodes, path)
    assert_correct_join(edges, path, unknown_nodes="drop")


def test_measurements_named_like_an_index_are_features():
    edges, nodes = make_tables("id")
    grid = np.random.default_rng(0).permutation(NUM_NODES) * 3
    nodes = nodes.assign(X=grid, Y=grid % 7, index=grid % 5, level_1=grid % 3)
    assert_correct_join(edges, nodes, features=["x", "X", "Y", "index", "level_1"])


def test_the_only_non_key_non_index_column_is_the_label():
    edges, nodes = make_tables()
    nodes[["node_id", "label"]].to_csv("nodes.csv")
    assert list(khop.inspect(khop.read(edges, "nodes.csv")).to_dict()["labels"]) == ["label"]


@pytest.mark.parametrize("is_index_key", [False, True])
def test_prediction_resolves_the_key_in_new_tables(is_index_key):
    edges, nodes = make_tables()
    nodes = nodes.set_index("node_id").rename_axis(None) if is_index_key else nodes
    nodes.to_csv("nodes.csv")
    model = khop.NodePredictor(label="label", **SMALL_MODEL_OPTIONS).fit(
        khop.read(edges, "nodes.csv")
    )
    write_csv_with_two_indices(nodes, "twice.csv")
    renamed = (
        nodes.reset_index(names="id") if is_index_key else nodes.rename(columns={"node_id": "user"})
    )
    renamed.to_csv("renamed.csv")
    expected = model.predictions_.sort(pl.nth(0))
    for path in "twice.csv", "renamed.csv":
        actual = model.predict(khop.read(edges, path)).sort(pl.nth(0))
        assert actual[:, 0].to_list() == expected[:, 0].to_list()
        assert np.allclose(actual[:, -1], expected[:, -1], atol=1e-5)


def test_a_store_uses_the_key_inferred_by_prepare():
    edges, nodes = make_tables()
    nodes.to_csv("nodes.csv")
    edges.to_csv("edges.csv")
    khop.prepare("edges.csv", "nodes.csv", out="store", label="label")
    assert khop.inspect(khop.read(store="store")).to_dict()["labels"]["label"]["homophily"] == 1.0
    model = khop.NodePredictor(fanout=[3, 3], **SMALL_MODEL_OPTIONS).fit(khop.read(store="store"))
    assert model.predictions_["node_id"].to_list() == nodes["node_id"].astype(str).to_list()


def test_prepare_infers_the_key_from_all_files(tmp_path):
    """The first edge file alone matches both the index and the key of the first node file."""
    edges, nodes = make_tables()
    is_in_first_file = edges.max(axis=1) < 10
    parts = {
        "edges": (edges[is_in_first_file], edges[~is_in_first_file]),
        "nodes": (nodes[:10], nodes[10:]),
    }
    for name, frames in parts.items():
        (tmp_path / name).mkdir()
        for number, frame in enumerate(frames):
            frame.to_csv(f"{name}/{number}.csv")
    khop.prepare("edges", "nodes", out="store", label="label")
    assert khop.inspect(khop.read(store="store")).to_dict()["labels"]["label"]["homophily"] == 1.0


@pytest.mark.parametrize("name", ["user_id", "uid"])
def test_source_nodes_are_joined_on_the_source_column(name):
    rng = np.random.default_rng(0)
    users = pd.DataFrame({name: rng.permutation(30) + 10, "age": rng.random(30)})
    edges = {"user_id": rng.integers(10, 36, 300), "item_id": rng.integers(30, size=300)}
    users.to_csv("users.csv")
    model = khop.LinkPredictor(**SMALL_MODEL_OPTIONS).fit(
        data := khop.read(edges, source_nodes="users.csv")
    )
    actual = model.embed(data)
    assert actual.equals(model.embed(khop.read(edges, source_nodes=users)))
    assert actual[:30, 0].to_list() == users[name].astype(str).to_list()


def test_list_items_of_only_are_ids_not_paths(tmp_path):
    data = khop.read(*make_tables())
    model = khop.NodePredictor(label="label", **SMALL_MODEL_OPTIONS).fit(data)
    (tmp_path / "name").write_text("node_id\n7\n")
    for only in ["name"], ("name",), ["1,2"]:
        with pytest.raises(khop.DataError, match=f"unknown node, first '{only[0]}'"):
            model.predict(data, only=only)
    pd.DataFrame({"chosen": [7]}).to_csv("indexed.csv")
    for only in "name", tmp_path / "name", "indexed.csv", [7]:
        assert model.predict(data, only=only)["node_id"].to_list() == ["7"]


@pytest.mark.parametrize("use_store", [False, True])
@pytest.mark.parametrize("node_id", ["7", "-7"])
def test_an_id_with_and_without_a_decimal_point_is_an_error(node_id, use_store):
    edges = pl.DataFrame({"source": [node_id, "8", "9.0"], "target": ["8", "3", f"{node_id}.0"]})
    with pytest.raises(khop.DataError, match=f"'{node_id}.0' and '{node_id}'"):
        khop.prepare(edges, out="store") if use_store else khop.inspect(khop.read(edges))


def test_a_node_table_may_list_an_id_as_both_integer_and_float():
    edges = {"source": ["7", "7.0"], "target": ["7.1", "7.1"]}
    assert inspect_tables(edges, {"id": ["7", "7.0"], "label": ["a", "b"]})["nodes"] == 3


def to_unicode_ids(frame, columns, form):
    names = {c: [unicodedata.normalize(form, f"Zoë{i}") for i in frame[c]] for c in columns}
    return frame.assign(**names)


@pytest.mark.parametrize("use_store", [False, True])
@pytest.mark.parametrize(("form", "other_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_unicode_forms_of_an_id_are_one_node(form, other_form, use_store):
    edges, nodes = make_tables("id")
    edges = to_unicode_ids(to_unicode_ids(edges, ["source"], form), ["target"], other_form)
    tables = [
        to_unicode_ids(nodes[["id", c]], ["id"], f) for c, f in (("x", form), ("label", other_form))
    ]
    data = khop.read(edges, tables)
    if use_store:
        khop.prepare(edges, tables, out="store")
        data = khop.read(store="store")
    description = khop.inspect(data, label="label").to_dict()
    assert (description["nodes"], description["labels"]["label"]["homophily"]) == (NUM_NODES, 1.0)
    assert khop.inspect(khop.read(edges)).to_dict()["nodes"] == NUM_NODES
    model = khop.NodePredictor(label="label", **SMALL_MODEL_OPTIONS).fit(data)
    assert model.predictions_["id"].to_list() == tables[0]["id"].to_list()
    selected = model.predict(data, only=tables[1]["id"][:3].to_list())
    assert np.allclose(selected[:, -1], model.predictions_[:3, -1], atol=1e-5)


def test_two_unicode_forms_in_a_node_table_are_a_repeated_id():
    nodes = {"id": ["\u00e9", "e\u0301"], "x": [0.5, 1.5], "label": [0, 1]}
    with pytest.raises(khop.DataError, match="repeated in another Unicode form from row 0"):
        inspect_tables({"source": ["\u00e9"], "target": ["\u00e9"]}, nodes)


def test_embedder_matches_ids_in_another_unicode_form():
    edges = make_tables()[0]
    nfd, nfc = (khop.read(to_unicode_ids(edges, edges.columns, form)) for form in ("NFD", "NFC"))
    model = khop.Embedder(dim=4, walks=1).fit(nfd)
    assert np.array_equal(model.embed(nfc)["embedding"], model.embeddings_["embedding"])
