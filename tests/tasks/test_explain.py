import json
import shlex
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import khop
from khop.cli import run
from tests.tasks import datasets
from tests.tasks.graphs import datasets as graphs
from tests.tasks.links import datasets as links
from tests.tasks.motifs import compute_edge_auc, make_house_motifs

EDGES, NODES = datasets.make_community_tables(90)


def predict_log_odds(model, edges, nodes, row, class_name):
    probability = model.predict(khop.read(edges, nodes))[f"label_probability_{class_name}"][row]
    return np.log(probability / (1 - probability))


@pytest.mark.parametrize("options", [{"model": "auto"}, {"model": "sage", "fanout": 5}])
def test_an_effect_equals_the_change_after_removing_the_element(options):
    model, data = (
        datasets.fit_node_predictor(EDGES, NODES, epochs=10, **options),
        khop.read(EDGES, NODES),
    )
    row = model.split_.eq("test").arg_true()[0]
    explanation = model.explain(data, NODES["id"][row])
    assert explanation.to_json() == model.explain(data, NODES["id"][row]).to_json()
    name = explanation.to_dict()["predicted"]
    assert name == model.predictions_["label_predicted"][row]
    original_log_odds = predict_log_odds(model, EDGES, NODES, row, name)
    *endpoints, effect = explanation.edges.row(0)
    remaining_edges = EDGES.filter(
        ~(pl.col("source").is_in(endpoints) & pl.col("target").is_in(endpoints))
    )
    assert original_log_odds - predict_log_odds(
        model, remaining_edges, NODES, row, name
    ) == pytest.approx(effect, abs=0.03)
    node, effect = explanation.nodes.row(0)
    remaining_edges = EDGES.filter(pl.col("source") != node, pl.col("target") != node)
    assert original_log_odds - predict_log_odds(
        model, remaining_edges, NODES, row, name
    ) == pytest.approx(effect, abs=0.03)
    train_row = model.split_.eq("train").arg_true()[0]
    result = model.explain(data, NODES["id"][train_row]).to_dict()
    assert result["probability"] == pytest.approx(
        max(model.predictions_.row(train_row)[2:]), abs=1e-4
    )
    assert {"x0", "x1", "x2"} <= set(explanation.columns["column"])


def test_planted_motifs_rank_first():
    edges, nodes = make_house_motifs()
    model = datasets.fit_node_predictor(edges.drop("planted"), nodes, epochs=None, model="auto")
    assert compute_edge_auc(model, edges, nodes, 12) >= 0.9


def test_a_link_is_explained_by_the_paths_between_its_endpoints():
    edges = links.make_ring_edges(60)
    model, data = links.fit_model(edges, epochs=5), khop.read(edges)
    explanation = model.explain(data, "n10", "n19")
    pair = pl.DataFrame({"source": ["n10"], "target": ["n19"]})
    score, (*endpoints, effect) = explanation.to_dict()["score"], explanation.edges.row(0)
    assert score == pytest.approx(model.predict(data, pair)["score"].item(), abs=1e-4)
    remaining_edges = edges.filter(
        ~(pl.col("source").is_in(endpoints) & pl.col("target").is_in(endpoints))
    )
    assert score - model.predict(khop.read(remaining_edges), pair)["score"].item() == pytest.approx(
        effect, abs=1e-3
    )


def test_explain_supports_bipartite_temporal_and_relational_links():
    bipartite_model = links.fit_model(links.make_purchases(), bipartite=True, time="day", epochs=2)
    explanation = bipartite_model.explain(khop.read(links.make_purchases()), 3, 3)
    assert "'customer=3' to 'product=3'" in str(explanation)
    assert explanation.edges["source"].str.starts_with("customer=").all()
    relational_model = links.fit_model(links.make_triples(), relation="relation", epochs=2)
    assert len(relational_model.explain(khop.read(links.make_triples()), "e1", "e2", "next").edges)
    with pytest.raises(khop.OptionError, match="relation"):
        relational_model.explain(khop.read(links.make_triples()), "e1", "e2")
    with pytest.raises(khop.DataError, match="not in the tables"):
        bipartite_model.explain(khop.read(links.make_purchases()), 3, "missing_id")


def test_explain_supports_graphs_molecules_and_records():
    tables = graphs.make_rings_and_paths()
    model = graphs.fit_model(tables, edge_features="length")
    explanation = model.explain(khop.read(**tables), "002")
    endpoints = explanation.edges.row(0)[:2]
    is_removed = (pl.col("graph_id") == "002") & pl.all_horizontal(
        pl.col("source", "target").cast(str).is_in(endpoints)
    )
    name = f"label_probability_{explanation.to_dict()['predicted']}"
    before, after = (
        model.predict(khop.read(**tables | {"edges": edges}))[name][2]
        for edges in (tables["edges"], tables["edges"].filter(~is_removed))
    )
    change = np.log(before / (1 - before)) - np.log(after / (1 - after))
    assert change == pytest.approx(explanation.edges["effect"][0], abs=1e-3)
    assert set(explanation.columns["column"]) == {"colour", "mass"}

    model = graphs.fit_model(graphs.make_molecules(), epochs=20)
    assert model.explain(khop.read(**graphs.make_molecules()), "C1CC1CO").nodes["node"][0] == "O5"
    visits = graphs.make_visits()
    visit = visits["graphs"].filter("label")["visit"][0]
    explanation = graphs.fit_model(visits, node_type="type", epochs=10).explain(
        khop.read(**visits), visit
    )
    assert explanation.nodes["node"][0] == "d0"
    ElementTree.fromstring(explanation.to_svg())


def test_explain_command_escapes_output_and_rejects_invalid_arguments(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with_markup = pl.col("^id|source|target$").replace("n7", "<b>&\x1b")
    isolated = NODES[:1].with_columns(id=pl.lit("isolated"))
    edges = EDGES.with_columns(with_markup)
    nodes = pl.concat([NODES, isolated]).with_columns(with_markup)
    edges.write_csv("e.csv")
    nodes.write_csv("n.csv")
    datasets.fit_node_predictor(edges, nodes, model="gcn", label=["label", "x0"]).save("run")

    def run_explain(arguments):
        status = run(shlex.split(f"explain run --edges e.csv --nodes n.csv {arguments}"))
        return status, *capsys.readouterr()

    status, stdout, _ = run_explain("--node '<b>&\x1b' --out out.svg")
    assert status == 0 and "Edges" in stdout and "\x1b" not in stdout
    assert r"<b>&\x1b" in "".join(ElementTree.parse("out.svg").getroot().itertext())
    result = json.loads(run_explain("--node isolated --label x0 --json --out out.html")[1])
    assert result["edges"] == [] and isinstance(result["predicted"], float)
    for invalid_arguments in (
        "--node missing_id",
        "--link n1 n2",
        "",
        "--node n1 --label y",
        "--node n1 --out x.png",
    ):
        assert run_explain(invalid_arguments)[0] == 2
