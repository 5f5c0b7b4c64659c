import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import khop
from khop.cli import run
from khop.io import paged_table
from khop.model_selection import sampling
from khop.sampling.adjacency import Adjacency
from khop.utils import memmap, resources
from tests.tasks.datasets import compute_accuracy, make_community_tables, replace_labels

EDGES, NODES = make_community_tables()
ROW_INDEX = pl.int_range(pl.len())
DATA = khop.read(EDGES, NODES)


def fit_sampled(data=DATA, **options):
    defaults = {"label": "label", "fanout": [4, 3], "steps": 40, "hidden": 16, "threads": 1}
    return khop.NodePredictor(**defaults | options).fit(data)


def assert_close(actual, expected):
    assert_frame_equal(actual, expected, abs_tol=1e-4)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return khop.prepare(EDGES, NODES, out=tmp_path_factory.mktemp("store") / "store")


@pytest.fixture(scope="module")
def model():
    return fit_sampled()


def test_outperforms_the_mlp_baseline_and_predicts_a_new_graph(model, tmp_path):
    metrics = model.metrics_
    assert metrics["test"]["accuracy"] > metrics["baselines"]["no_graph"]["test"]["accuracy"] + 0.1
    assert metrics["baselines"]["label_propagation"]["test"]["accuracy"] > 0.85
    model.save(tmp_path / "run")
    assert_close(khop.load(tmp_path / "run").predict(DATA), model.predictions_)
    edges, nodes = make_community_tables(seed=1)
    assert (
        compute_accuracy(model.predict(khop.read(edges, nodes.drop("label", "split"))), nodes)
        > 0.75
    )


def test_store_gives_the_same_predictions_as_its_tables(model, store):
    assert_close(fit_sampled(store).predictions_, model.predictions_)
    assert_close(model.predict(store), model.predictions_)


@pytest.mark.parametrize("options", [{}, {"model": "gcn"}, {"model": "gat", "residual": True}])
def test_full_batch_model_predicts_from_a_store(options, store):
    model = fit_sampled(fanout=None, steps=None, epochs=5, effort="quick", **options)
    assert_close(model.predict(store), model.predictions_)
    assert_close(model.predict(store, only=["n7", "n2"]), model.predictions_[[7, 2]])
    assert_close(model.embed(store, only="n7"), model.embed(DATA)[7])


def test_only_option_restricts_sampling_to_the_receptive_field(model, monkeypatch):
    ids = NODES["id"]
    path_graph = khop.read(pl.DataFrame({"a": ids[1:], "b": ids[:-1]}), NODES)
    visited, get_edge_ranges = set(), Adjacency.get_edge_ranges

    def record_nodes(adjacency, nodes, *arguments):
        visited.update(nodes)
        return get_edge_ranges(adjacency, nodes, *arguments)

    expected = model.predict(path_graph)
    monkeypatch.setattr(Adjacency, "get_edge_ranges", record_nodes)
    assert_close(model.predict(path_graph, only="n100"), expected[100])
    assert {99, 100, 101} <= visited <= set(range(98, 103))


@pytest.mark.parametrize("node_table", [NODES, NODES.drop("split")], ids=["explicit", "random"])
def test_label_inputs_do_not_leak(node_table):
    nodes = node_table.select(pl.exclude("^x.$"))
    model = fit_sampled(khop.read(EDGES, nodes), steps=60)
    assert model.metrics_["test"]["accuracy"] > 0.8
    assert_close(model.predict(khop.read(EDGES, nodes), only=nodes[:9]), model.predictions_[:9])
    relabelled = replace_labels(nodes, model.split_ != "train")
    assert_close(model.predict(khop.read(EDGES, relabelled)), model.predictions_)
    for row in model.split_.eq("train").arg_true()[:3]:
        changed = model.predict(khop.read(EDGES, replace_labels(nodes, row == ROW_INDEX, "none")))
        assert_close(changed[row], model.predictions_[row])
    if "split" in nodes:
        refitted = fit_sampled(
            khop.read(EDGES, replace_labels(nodes, pl.col("split") == "test")), steps=60
        )
        assert refitted.predictions_.equals(model.predictions_)


@pytest.mark.parametrize("name", ["gcn", "gat", "gin", "relational", "transformer", "mlp", "auto"])
def test_every_sampled_model_accepts_all_column_and_label_types(name, monkeypatch):
    monkeypatch.setattr(memmap, "MAX_IN_MEMORY_BYTES", 100)
    edges = EDGES.with_columns(w=ROW_INDEX % 5, edge_type=ROW_INDEX % 3)
    tags = pl.format("a{}|b{}", ROW_INDEX % 50, ROW_INDEX % 41)
    nodes = NODES.with_columns(tags=tags, groups=pl.format("{}|c{}", "label", ROW_INDEX % 2))
    nodes = nodes.with_columns(x0=pl.when(ROW_INDEX % 7 > 0).then("x0"))
    data, labels = khop.read(edges, nodes), ["label", "groups", "x0"]
    edge_options = {"weight": "w", "relation": "edge_type", "edge_features": "w", "directed": True}
    model = fit_sampled(data, model=name, label=labels, steps=2, **edge_options)
    assert np.isfinite(model.predictions_.select(pl.selectors.float()).to_numpy()).all()
    assert_close(model.predict(data, only="n5"), model.predictions_[5])


def test_reported_options_reproduce_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EDGES.write_csv("e.csv")
    NODES.write_csv("n.csv")
    model = fit_sampled(model="sage", steps=None, fanout=-1, effort="quick", lr=0.05)
    options = model.metrics_["blend"][0]["options"]
    command = f"fit nodes --edges e.csv --nodes n.csv --label label --threads 1 --out run {options}"
    assert run(shlex.split(command)) == 0
    assert_close(khop.load("run").predict(DATA), model.predictions_)


def test_insufficient_memory_selects_sampling_and_logs_it(monkeypatch, capsys):
    monkeypatch.setattr(sampling, "get_training_memory", lambda device: 10**9)
    model = fit_sampled(model="sage", fanout=None, steps=None, epochs=2, quiet=False)
    assert "sampled neighbourhoods" in capsys.readouterr().err
    assert "--fanout=15,10" in model.summary()


@pytest.mark.parametrize("file", ["a/memory.max", "memory/a/b/memory.limit_in_bytes"])
def test_memory_limit_is_read_from_the_cgroup(file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/a/b\n")
    monkeypatch.setattr(resources, "CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    assert resources.get_memory_limit() == 123456


@pytest.mark.parametrize(
    "options",
    [
        {"fanout": "3,x"},
        {"fanout": [0]},
        {"depth": 3},
        {"epochs": 2},
        {"smoothing": 2},
        {"model": "graphnetwork"},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(khop.OptionError):
        fit_sampled(**options)


def test_commands_accept_a_store_and_reject_invalid_arguments(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paged_table, "PAGE_CELLS", 400)
    EDGES.write_csv("edges.csv")
    NODES.rename({"label": "y"}).write_parquet("nodes.parquet")
    Path("ids.txt").write_text("n9\nn3\n")
    for command in [
        "prepare --edges edges.csv --nodes nodes.parquet --out store",
        "inspect --store store --label y",
        "fit nodes --store store --label y --fanout 4 3 --steps 9 --out run",
        "predict run --store store --out all.parquet",
        "predict run --store store --only ids.txt --only n1,n2 --out subset.csv",
        "embed --store store --ignore y --steps 9 --dim 8 --out vectors",
        "predict vectors --store store --out all.vec",
        "predict vectors --edges edges.csv --nodes nodes.parquet --only n5 --out one.parquet",
        "embed --store store --method deepwalk --walks 1 --out walks",
        "fit links --store store --ignore y --fanout -1,-1 --epochs 1 --dim 8 --out links",
        "predict links --store store --top 1 --out top.csv",
    ]:
        assert run(shlex.split(command)) == 0, capsys.readouterr().err
    predictions = pl.read_parquet("all.parquet")
    expected_csv = Path("run/predictions.csv").read_text("utf-8")
    assert predictions.with_columns(NODES["split"]).write_csv() == expected_csv
    assert_close(pl.read_csv("subset.csv", schema=predictions.schema), predictions[[9, 3, 1, 2]])
    assert_close(pl.read_parquet("one.parquet"), pl.read_parquet("vectors/embeddings.parquet")[5])
    assert len(Path("all.vec").read_text().splitlines()) == 301
    for command, message in [
        ("predict run --store store --only missing_id --out p.csv", "unknown node"),
        ("predict run --store store --edges edges.csv --out p.csv", "stands for all"),
        ("predict run --store run --out p.csv", "not a khop store"),
        ("predict run --store store --out store/p.csv", "inside the input"),
        ("fit nodes --store store --out other", "which column"),
        ("fit nodes --store store --id x0 --label y --out other", "another --id"),
    ]:
        assert run(shlex.split(command)) == 2
        assert message in capsys.readouterr().err
