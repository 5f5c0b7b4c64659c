"""Tests of the Transformer and GCT on records, which are node sets without an edge table."""

import polars as pl
import pytest
from numpy.testing import assert_allclose

import khop
from tests.tasks.graphs.datasets import fit_model, make_visits

TABLES = make_visits()
GRAPHS, NODES = TABLES.values()
GCT_OPTIONS = {"model": "gct", "node_type": "type", "attend": ["Diagnosis:treatment"]}


def get_type_pairs(table):
    return set(
        table.filter(pl.col("source") != pl.col("target"))["target_type", "source_type"].rows()
    )


def test_the_prior_is_fitted_on_training_records_only():
    nodes = pl.DataFrame(
        {"visit": 0, "type": ["diagnosis", *["treatment"] * 3], "code": ["d0", "t0", "t1", "new"]}
    )
    table = fit_model(TABLES, **GCT_OPTIONS).attention(
        khop.read(graphs=GRAPHS.head(1), nodes=nodes)
    )
    train = NODES.join(GRAPHS.filter(split="train"), on="visit")
    visits_by_code = {code: set(train.filter(code=code)["visit"]) for code in ("d0", "t0", "t1")}
    expected = {
        t: len(visits_by_code["d0"] & visits_by_code[t]) / len(visits_by_code["d0"])
        for t in ("t0", "t1")
    }
    expected |= {"d0": 0.5, "(record)": 0.5, "new": 0}
    actual = dict(table.filter(target="d0")["source", "prior"].rows())
    assert actual == pytest.approx({k: v / sum(expected.values()) for k, v in expected.items()})
    unseen = dict(table.filter(target="new")["source", "prior"].rows())
    assert unseen == {"(record)": 0.5, "d0": 0, "new": 0.5}


@pytest.mark.parametrize("options", [GCT_OPTIONS, {"model": "transformer"}, {}])
def test_attention_sums_to_one_for_each_target(options):
    table = fit_model(TABLES, **options).attention(khop.read(**TABLES))
    assert table["visit"].unique(maintain_order=True).to_list() == list(map(str, GRAPHS["visit"]))
    sums = table.group_by("visit", "target").agg(pl.col("attention").sum())["attention"]
    assert len(sums) == len(NODES) + len(GRAPHS) * ("prior" in table.columns)
    assert_allclose(sums, 1, atol=1e-5)


def test_the_transformer_attends_to_every_pair():
    table = fit_model(TABLES, model="transformer").attention(khop.read(**TABLES))
    assert len(table) == (NODES["visit"].unique_counts() ** 2).sum()


def test_the_attention_mask_follows_the_attend_option():
    allowed_pairs = [("record", "diagnosis"), ("diagnosis", "treatment")]
    options = GCT_OPTIONS | {"attend": list(map(":".join, allowed_pairs))}
    directed, undirected = (fit_model(TABLES, **options, directed=flag) for flag in (True, False))
    assert get_type_pairs(directed.attention(khop.read(**TABLES))) == set(allowed_pairs)
    assert get_type_pairs(undirected.attention(khop.read(**TABLES))) == {
        *allowed_pairs,
        *(pair[::-1] for pair in allowed_pairs),
    }


def test_the_kl_penalty_keeps_attention_near_the_prior():
    distances = []
    for weight in 0, 5:
        model = fit_model(
            TABLES, **GCT_OPTIONS, prior_weight=weight, epochs=20, lr=0.02, metric="log_loss"
        )
        table = model.attention(khop.read(**TABLES))
        distances.append((table["attention"] - table["prior"]).abs().mean())
    assert distances[1] < distances[0] * 0.75


@pytest.mark.parametrize("name", ["gct", "transformer", "mlp"])
def test_an_empty_record_gets_a_prediction(name):
    nodes = NODES.select("visit", item="code").filter(pl.col("visit") < len(GRAPHS) - 1)
    model = fit_model({"graphs": GRAPHS, "nodes": nodes}, model=name)
    assert model.predictions_["label_probability_true"].is_finite().all()
    prediction = model.predict(khop.read(graphs=GRAPHS.tail(1), nodes=nodes.head(0)))
    assert_allclose(prediction[:, 2:], model.predictions_[-1, 2:], atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        (NODES, {"model": "gin"}, "Give --edges"),
        (NODES, {"attend": "a:b"}, "needs --node-type"),
        (
            NODES,
            GCT_OPTIONS | {"attend": "diagnosis:lab"},
            "among 'diagnosis', 'treatment', 'record'",
        ),
        (NODES, GCT_OPTIONS | {"model": "transformer"}, "is for --model gct"),
        (NODES, {"structure": True}, "does not apply"),
        (NODES.drop("code"), GCT_OPTIONS, "--code"),
        (
            NODES.with_columns(pl.col("type").replace("treatment", None)),
            {"node_type": "type"},
            "an empty cell",
        ),
        (pl.concat([NODES, *[NODES.head(1)] * 1000]), {}, "record '0' has 1,00"),
    ],
)
def test_invalid_input_raises(nodes, options, message):
    with pytest.raises(khop.KhopError, match=message):
        fit_model({"graphs": GRAPHS, "nodes": nodes}, **options)


@pytest.mark.parametrize("name", ["item", "id", "what"])
def test_code_column_may_be_numeric(name):
    tables = make_visits()
    nodes = tables["nodes"].filter(type="diagnosis")
    nodes = nodes.select("visit", pl.col("code").str.slice(1).cast(int).alias(name))
    model = fit_model(tables | {"nodes": nodes}, model="gct")
    assert model.schema_.collection.vocabulary.codes == list("012345")
