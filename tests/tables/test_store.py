import gzip
import multiprocessing
import pickle
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop
from khop.data import store_sorting, store_views
from khop.data.loading import fit_node_dataset, load_dataset
from khop.io import columnar, files
from khop.options.tables import TableOptions
from khop.tables.ids import HashIdIndex, compute_id_hashes
from khop.tables.store import writing
from tests.tasks.datasets import make_community_tables

EDGES, NODES = make_community_tables()
ROW = pl.int_range(pl.len())
EDGES = pl.concat([EDGES, EDGES[:50], EDGES[:50].select(source="target", target="source")])
EDGES = EDGES.with_columns(w=ROW % 5 + 0.5, kind=ROW % 3, size=ROW % 11 / 4)
NODES = NODES.with_columns(
    tags=pl.format("a{}|b{}", ROW % 50, ROW % 41), text=pl.format('says "{}",\nagain', ROW % 4)
)
EDGE_OPTIONS = {"weight": "w", "relation": "kind", "edge_features": ["size"]}


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "BLOCK_SIZE", 9000)
    monkeypatch.setattr(columnar, "CHUNK_CELLS", 1500)
    monkeypatch.setattr(store_sorting, "VALUE_CHUNK_SIZE", 2000)
    monkeypatch.setattr(store_sorting, "MIN_NODES_FOR_REORDERING", 100)
    monkeypatch.setattr(writing, "MAX_PAGE_SIZE", 128)
    EDGES.write_csv("edges.csv")
    NODES.write_csv("nodes.csv")


def to_canonical_frames(dataset):
    """Return the nodes and edges of `dataset` as frames sorted by node id."""
    nodes, edges = dataset.graph.nodes, dataset.graph.edges
    ids, rows = nodes.ids[:], np.arange(len(nodes))
    (target,), split = dataset.examples.targets, dataset.examples.split
    arrays = [nodes.features.dense, nodes.features.sparse[rows].toarray(), target.values, split.val]
    result = [pl.DataFrame([ids, pl.Series("x", np.column_stack(arrays))]).sort("id")]
    for adjacency in edges.directions:
        row, sources, positions = adjacency.get_all_edges(rows)
        columns = {"target": ids[row], "source": ids[sources], "loop": adjacency.has_self_loop[row]}
        for name in "weight", "relation":
            columns |= {} if (x := getattr(adjacency, name)) is None else {name: x[positions]}
        if edges.features is not None:
            columns["features"] = edges.features[adjacency.get_edge_ids(positions)].sum(1)
        result.append(pl.DataFrame(columns).sort(pl.all()))
    return result


def assert_matches_tables(store, edges=EDGES, nodes=NODES, **options):
    options = TableOptions(label="label", **options)
    expected = fit_node_dataset(khop.read(edges, nodes), options, print)
    schema = expected.schema
    fitted = fit_node_dataset(store, store.store.apply_stored_options(options), print)
    assert fitted.schema.node_encoder == schema.node_encoder
    assert fitted.schema.labels == schema.labels
    for actual in fitted, load_dataset(schema, store, None, print):
        for pair in zip(to_canonical_frames(actual), to_canonical_frames(expected), strict=True):
            assert_frame_equal(*pair)


@pytest.mark.parametrize("options", [{}, EDGE_OPTIONS, EDGE_OPTIONS | {"directed": True}])
def test_store_matches_tables_for_options_not_passed_to_prepare(options):
    store = khop.prepare("edges.csv", "nodes.csv", out="store")
    assert len(store.store.manifest["edges"]["pieces"]) > 2 < len(store.store.pages)
    assert_matches_tables(store, "edges.csv", "nodes.csv", **options)
    loaded = store.load_into_memory()
    assert loaded.edges.frame.equals(khop.read("edges.csv").edges.frame)
    assert loaded.nodes[0].frame.equals(khop.read(nodes="nodes.csv").nodes[0].frame)


def test_store_reads_a_directory_of_files_and_several_node_tables(tmp_path):
    (directory := tmp_path / "parts").mkdir()
    EDGES[:700].write_parquet(directory / "0.parquet")
    EDGES[700:].select(EDGES.columns[::-1]).write_parquet(directory / "1.parquet")
    (directory / "_SUCCESS").write_text("done")
    labels = NODES.select("id", "label", "split").sample(200, shuffle=True, seed=0)
    text = labels.write_csv(separator=";", line_terminator="\r\n")
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    nodes = [NODES.drop("label", "split"), "labels.csv.gz"]
    assert_matches_tables(khop.prepare(directory, nodes, out="store"), nodes=nodes)


def test_store_applies_the_unknown_nodes_policy(tmp_path):
    EDGES.select("source", "target").write_csv("plain.txt", separator=" ", include_header=False)
    labels = NODES.select("id", "label", "split")[:100]
    store = khop.prepare("plain.txt", labels, out="store")
    assert_matches_tables(store, "plain.txt", labels)

    with pytest.raises(khop.DataError, match="'N5' has no edges"):
        khop.prepare("plain.txt", labels.with_columns(pl.col("id").replace("n5", "N5")), out="x")
    with pytest.raises(khop.DataError, match=r"edges.csv, row \d+, .*is missing from nodes"):
        khop.prepare("edges.csv", NODES[:290], out="other", label="label")
    for policy in "keep", "drop":
        store = khop.prepare("edges.csv", NODES[:290], out=policy, unknown_nodes=policy)
        assert store.store.num_nodes == (300 if policy == "keep" else 290)
        assert_matches_tables(store, nodes=NODES[:290], unknown_nodes=policy)


@pytest.mark.parametrize(
    ("file", "row", "message"),
    [
        ("edges.csv", "n1,n2", "edges.csv, row 1602: it has 2 cells"),
        ("edges.csv", "n1,,1,1,1", "edges.csv, row 1602, column 'target': the id is empty"),
        ("edges.csv", "n1,n2,-1,1,1", "edges.csv, row 1602, column 'w': '-1' is negative"),
        ("nodes.csv", "n5,007,train,1,1,1,a,b", "row 302, column 'id': the id 'n5' is repeated"),
        ("nodes.csv", "Total,,,1,1,1,,", "row 302, column 'id': this is a row of totals"),
        ("nodes.csv", "new,007,train,inf,1,1,a,b", "row 302, column 'x0': 'inf' is infinite"),
    ],
)
def test_error_in_the_last_chunk_reports_the_row_and_leaves_no_output(tmp_path, file, row, message):
    with (tmp_path / file).open("a") as stream:
        stream.write(row + "\n")
    with pytest.raises(khop.DataError, match=message):
        khop.prepare("edges.csv", "nodes.csv", out="store", weight="w")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["edges.csv", "nodes.csv"]


@pytest.mark.parametrize(
    ("targets", "node_ids", "message"),
    [
        (["2", None], None, "row 1, column 'target': the id is empty"),
        (["2", "1.0"], None, "row 1, column 'target': one id is spelled both '1.0' and '1'"),
        (["2", "3"], ["1", "2"], "row 1, column 'target': '3' is missing .* 1 of 2 edges"),
        (["2", "1"], ["1", "2", "1"], "row 2, column 'id': the id '1' is repeated from row 0"),
    ],
)
def test_store_and_tables_raise_the_same_id_errors(targets, node_ids, message):
    edges = {"source": ["1", "2"], "target": targets}
    nodes = node_ids and pl.DataFrame({"id": node_ids}).with_columns(x=ROW / 3, y=ROW / 7)
    with pytest.raises(khop.DataError, match=message):
        khop.inspect(khop.read(edges, nodes))
    with pytest.raises(khop.DataError, match=message):
        khop.prepare(edges, nodes, out="store")


def count_nodes(edges, nodes, use_store, **options):
    if use_store:
        return khop.prepare(edges, nodes, out="store", **options).store.num_nodes
    return khop.inspect(khop.read(edges, nodes), **options).to_dict()["nodes"]


@pytest.mark.parametrize("use_store", [False, True])
def test_an_endpoint_may_be_listed_in_any_node_table(use_store):
    tables = [NODES.select("id", "x0")[:290], NODES.select("id", "label")]
    assert count_nodes(EDGES, tables, use_store, label="label") == 300
    data = khop.read(store="store") if use_store else khop.read(EDGES, tables)
    assert "nodes[0] has no row for 10 nodes." in khop.inspect(data).to_dict()["notes"]


@pytest.mark.parametrize("use_store", [False, True])
def test_unknown_nodes_keep_accepts_a_float_id_equal_to_an_isolated_integer_id(use_store):
    edges = {"source": ["1", "2", "3"], "target": ["2", "3", "7.0"]}
    nodes = {"id": ["1", "2", "3", "7"], "label": list("abab")}
    with pytest.raises(khop.DataError, match=r"'7' has no edges, .* '7\.0'.*--unknown-nodes keep"):
        count_nodes(edges, nodes, use_store)
    connected = edges | {"source": ["1", "2", "7"]}
    with pytest.raises(khop.DataError, match=r"spelled both '7\.0' and '7'"):
        count_nodes(connected, nodes, use_store, unknown_nodes="keep")
    assert count_nodes(edges, nodes, use_store, unknown_nodes="keep") == 5


def test_sampling_keeps_every_non_constant_column(monkeypatch):
    monkeypatch.setattr(store_views, "MAX_SAMPLE_CELLS", 32 * 30)
    monkeypatch.setattr(store_views, "MAX_SAMPLE_EDGES", 60)
    nodes = NODES.select(
        "id",
        "label",
        parity=ROW % 2,
        rare=ROW == 217,
        last_row_only=pl.when(ROW == 299).then(3.5),
        constant=1,
    )
    store = khop.prepare(EDGES.with_columns(rare_flag=ROW == 1234), nodes, out="store")
    schema = fit_node_dataset(
        store, TableOptions(label="label", edge_features="rare_flag"), print
    ).schema
    assert (schema.roles.features, schema.roles.edge_features) == (
        ["parity", "rare", "last_row_only"],
        ["rare_flag"],
    )


def test_hive_partitions_become_columns_and_stored_options_can_be_overridden(tmp_path):
    for (split,), rows in NODES.partition_by("split", as_dict=True, include_key=False).items():
        (directory := tmp_path / "hive" / f"split={split}").mkdir(parents=True)
        rows.write_parquet(directory / "0.parquet")
    store = khop.prepare(EDGES, "hive", out="store", directed=True)
    assert store.store.apply_stored_options(TableOptions()).directed
    assert_matches_tables(store, directed=False)


def test_force_is_required_and_replaces_only_a_store(tmp_path):
    khop.prepare(EDGES, out="store")
    with pytest.raises(khop.OptionError, match="--force"):
        khop.prepare(EDGES, out="store")
    assert khop.prepare(EDGES[:5], out="store", force=True).store.num_rows == 5
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "store.json").write_text("{}")
    with pytest.raises(khop.OptionError, match="not a khop store"):
        khop.prepare(EDGES, out="other", force=True)


def test_ids_are_indexed_in_insertion_order():
    added, ids = [], pl.Series(["007", "7", "NA", "é" * 40, "7", "a\0", "a"])
    index = HashIdIndex(on_add=added.extend)
    indices = index.add(ids)
    assert indices.tolist() == [0, 1, 2, 3, 1, 4, 5]
    assert added == ids.unique(maintain_order=True).to_list()
    integer_ids = pl.Series(np.arange(5000)).cast(str)
    assert index.add(integer_ids)[5:9].tolist() == [11, 12, 1, 13]
    assert index.get_indexer(pl.concat([ids, pl.Series(["x"])])).tolist() == [*indices, -1]
    # Saved stores and models rely on these hashes.
    assert compute_id_hashes(ids[:1]).tolist() == [[-6907678898480989191, -56745915368603648]]


def inspect_store_or_tables(store):
    data = khop.read(store=store) if store else khop.read("edges.csv", "nodes.csv")
    return str(khop.inspect(data, label="label"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_worker_reads_tables_and_stores():
    data = khop.prepare("edges.csv", "nodes.csv", out="store")
    assert len(data.store.ids) == 300
    assert repr(pickle.loads(pickle.dumps(data))) == repr(data)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (
            pool.map_async(inspect_store_or_tables, ["store", None]).get(120)
            == [inspect_store_or_tables(None)] * 2
        )
