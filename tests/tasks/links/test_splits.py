"""Tests of the link split, and of leakage from held-out links."""

import numpy as np
import polars as pl
import pytest
import torch

import khop
from khop.tasks.links.splits import TEST, TRAIN, VAL
from tests.tasks.links.datasets import (
    fit_model,
    make_purchases,
    make_ring_edges,
    make_triples,
    to_pair_set,
)
from tests.tasks.links.pipeline import create_history, create_task, get_evaluators


def to_unordered_pairs(links):
    return {frozenset(pair) for pair in links[::2].T.tolist()}


def test_a_link_and_its_reverse_are_in_the_same_split():
    path = pl.DataFrame({"source": range(5), "target": range(1, 6)})
    task = create_task(pl.concat([path, path.select(source="target", target="source")]))
    assert [links.shape[1] for links in task.split.links] == [3, 1, 1, 0]
    for code in VAL, TEST:
        graph = create_history(task, code).graph.edges.graph
        message_edges = to_unordered_pairs(np.stack([graph.source, graph.source, graph.target]))
        assert message_edges == to_unordered_pairs(np.hstack(task.split.links[:code]))


def test_validation_and_test_negatives_are_disjoint():
    edges = {"source": [0, 1, 2], "target": [1, 2, 3], "split": ["train", "val", "test"]}
    for seed in range(20):
        task = create_task(edges, seed=seed)
        val, test = (to_unordered_pairs(get_evaluators(task)[c].negatives) for c in (VAL, TEST))
        assert len(val | test | to_unordered_pairs(np.hstack(task.split.links))) == 5


def test_the_split_is_85_5_10_for_any_row_order():
    edges = make_ring_edges().with_row_index("row_index").select("source", "target", "row_index")
    reversed_edges = edges.reverse().rename({"source": "target", "target": "source"})
    split, reversed_split = create_task(edges).split, create_task(reversed_edges).split
    sizes = np.array([links.shape[1] for links in split.links[:3]])
    assert sizes / sizes.sum() == pytest.approx([0.85, 0.05, 0.10], abs=0.002)
    assert (split.codes == reversed_split.codes[::-1]).all()


def test_a_temporal_split_excludes_later_duplicates_from_the_history():
    edges = make_purchases().with_columns(amount=1)
    task = create_task(edges, bipartite=True, time="day", weight="amount")
    train, val, test = (edges["day"].filter(task.split.codes == c) for c in (TRAIN, VAL, TEST))
    assert train.max() < val.min() and val.max() < test.min()
    assert sum(links.shape[1] for links in task.split.links) == len(to_pair_set(edges[:, :2]))
    assert create_history(task, VAL).graph.edges.graph.weight.sum() == 2 * len(train)


def test_date_and_numeric_time_columns_give_the_same_split():
    edges = make_purchases()
    dated = edges.with_columns(day=(pl.col("day") + 19_000).cast(pl.Date).dt.strftime("%d %b %Y"))
    expected, actual = (
        create_task(table, bipartite=True, time="day").split.codes for table in (edges, dated)
    )
    assert (actual == expected).all()


def test_a_link_listed_in_two_splits_is_excluded_from_training():
    edges = make_ring_edges().unique(maintain_order=True)
    test_edges = edges[:40].select(source="target", target="source")
    model = fit_model(edges, tables={"test_edges": test_edges}, epochs=1)
    assert model.metrics_["rows"]["test"] == 40
    assert model.split_[:40].null_count() == 40
    assert any("in two splits" in note and "40 links" in note for note in model.notes_)


@pytest.mark.parametrize("options", [{}, {"model": "gcn"}, {"directed": True}], ids=str)
def test_test_links_affect_neither_weights_nor_model_selection(options):
    edges = make_ring_edges().unique(maintain_order=True)
    sources = edges.select("source").unique(maintain_order=True)[:50]

    def fit_with_test_links(offset):
        target = (pl.col("source").str.slice(1).cast(int) + offset) % 200
        test_edges = sources.with_columns(target="n" + target.cast(str))
        return fit_model(edges, tables={"test_edges": test_edges}, **options)

    first, second = fit_with_test_links(20), fit_with_test_links(90)
    assert first.metrics_["blend"] == second.metrics_["blend"]
    weights = [model._ensemble.networks[0].weights for model in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"directed": True}, {"bipartite": True}], ids=str)
def test_a_random_graph_scores_at_chance(options):
    source, target = np.random.default_rng(0).integers(1500, size=(2, 8000))
    metrics = fit_model(pl.DataFrame({"a": source, "b": target}), **options).metrics_
    for result in metrics, *metrics["baselines"].values():
        assert result["test"]["roc_auc"] == pytest.approx(0.5, abs=0.05)
        assert result["test"]["hits@10"] < 0.03


def test_links_that_differ_only_in_relation_are_distinct():
    edges = pl.concat([make_triples(), make_triples().with_columns(pl.col("relation") + "2")])
    split = create_task(edges, relation="relation").split
    assert sum(links.shape[1] for links in split.links) == len(edges)


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ({"a": [0], "b": [1]}, {}, "1 distinct link, and none is left for validation"),
        ({"a": [0, 1], "b": [0, 1]}, {}, "none is left for training. Give more links"),
        ({"a": [0, 1, 2], "b": [1, 2, 0]}, {}, "Every pair of nodes is linked"),
        ({"a": [0, 1, 2], "b": [1, 2, 3], "t": [5, 5, 5]}, {"time": "t"}, "different times"),
        ({"a": [0, 1, 2], "b": [1, 2, 3], "t": [5, None, 6]}, {"time": "t"}, "row 1.*not a time"),
        ({"a": [0, 1], "b": [1, 2]}, {"time": "t"}, "no column 't' for --time"),
        ({"a": [0, 1], "b": [1, 2], "split": ["train", "x"]}, {}, "not train, val or test"),
    ],
)
def test_invalid_edges_raise(edges, options, message):
    with pytest.raises(khop.KhopError, match=message):
        fit_model(pl.DataFrame(edges), **options)


def test_an_error_in_test_edges_reports_the_file_name(tmp_path):
    (path := tmp_path / "test.csv").write_text("target,source\nn1,n2\nn3,\n")
    with pytest.raises(khop.DataError, match=r"test.csv, row 3, column 'source': the id is empty"):
        fit_model(make_ring_edges(), tables={"test_edges": path})
