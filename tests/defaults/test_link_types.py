"""Tests of endpoint and node type inference for link prediction."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import khop
from khop.cli import run

USERS, ITEMS = np.random.default_rng(0).integers(1, [[31], [21]], size=(2, 250))
CUSTOMERS = pl.DataFrame({"customer_id": range(1, 31), "age": np.linspace(20.5, 60, 30)})
PRODUCTS = pl.DataFrame({"product_id": range(1, 21), "price": np.linspace(0.5, 9, 20)})
ORDERS = pl.DataFrame({"customer_id": USERS, "product_id": ITEMS})


def fit_model(data, **options):
    return khop.LinkPredictor(epochs=1, dim=8, threads=1, **options).fit(data)


def count_nodes(data, **options):
    return len(fit_model(data, **options).embed(data))


def test_recbole_headers_are_inferred_as_bipartite(tmp_path):
    columns = {"user_id:token": USERS, "item_id:token": ITEMS, "rating:float": 4.0}
    pl.DataFrame(columns).write_csv(file := tmp_path / "ml.inter", separator="\t")
    assert run(["fit", "links", f"--edges={file}", "--epochs=1", f"--out={tmp_path}/run"]) == 0
    assert pl.read_csv(tmp_path / "run/predictions.csv")["item_id:token"].max() <= 20
    top = khop.load(tmp_path / "run").predict(khop.read(file), pl.DataFrame({"item": [3]}), 1)
    assert top["item_id:token"].item() == "3"
    assert count_nodes(khop.read(file), bipartite=False) == 30


@pytest.mark.parametrize(
    "header",
    [
        "customer_id,product_id",
        "userId,movieId",
        "drug,disease",
        "wine_id,dish_id",
        "userID,artistID",
        "CustomerID,StockCode",
    ],
)
def test_endpoint_names_of_different_entities_are_inferred_as_bipartite(header):
    assert count_nodes(khop.read(dict(zip(header.split(","), (USERS, ITEMS), strict=True)))) == 50


@pytest.mark.parametrize(
    "header",
    ["follower_id,followee_id", "id_1,id_2", "citing,cited", "user_id,friend_id", "user1,user2"],
)
def test_endpoint_names_of_one_entity_are_inferred_as_homogeneous(header):
    assert count_nodes(khop.read(dict(zip(header.split(","), (USERS, ITEMS), strict=True)))) == 30


def test_unknown_endpoint_names_without_self_loops_are_inferred_as_homogeneous():
    edges = pl.DataFrame({"employee_id": USERS, "deputy_id": ITEMS}).filter(USERS != ITEMS)
    assert count_nodes(khop.read(edges)) == 30


@pytest.mark.parametrize("nodes", [[CUSTOMERS, PRODUCTS], [PRODUCTS]])
def test_node_tables_are_matched_to_endpoints_by_id_column_name(nodes):
    data = khop.read(ORDERS, nodes)
    explicit = khop.read(
        ORDERS, target_nodes=PRODUCTS, source_nodes=CUSTOMERS if nodes[1:] else None
    )
    assert fit_model(data).predict(data).equals(fit_model(explicit).predict(explicit))


def test_a_node_table_with_an_ambiguous_node_type_is_rejected():
    with pytest.raises(khop.OptionError, match=r"--target-nodes.*--no-bipartite"):
        fit_model(khop.read(ORDERS, CUSTOMERS.rename({"customer_id": "id"})))


def test_one_node_table_may_list_both_types_under_distinct_ids():
    edges = ORDERS.with_columns(pl.col("product_id") + 30)
    data = khop.read(edges, pl.DataFrame({"id": range(1, 51), "x": np.linspace(0, 1, 50)}))
    assert fit_model(data).embed(data).columns == ["id", "embedding"]


@pytest.mark.parametrize("has_header", [True, False])
def test_the_relation_between_two_endpoints_is_not_an_endpoint(has_header, tmp_path):
    rng = np.random.default_rng(0)
    subject, target = (
        np.char.add("e", ids.astype(str)) for ids in rng.integers(200, size=(2, 900))
    )
    columns = {"subject": subject, "relation": rng.choice(["near", "far"], 900), "object": target}
    pl.DataFrame(columns).write_csv(file := tmp_path / "triples.csv", include_header=has_header)
    model = fit_model(data := khop.read(file), relation="relation" if has_header else "2")
    assert model.metrics_["test"]["mrr"] < 0.1
    assert set(model.predict(data, top=1)[:, 2]) <= {*subject, *target}


def test_pandas_index_column_in_csv_is_ignored(tmp_path):
    edges = pd.DataFrame(ORDERS.to_dict(as_series=False))
    pd.concat([edges[:100], edges[100:].reset_index(drop=True)]).to_csv(tmp_path / "edges.csv")
    pd.DataFrame({"query": [7, 9]}).to_csv(tmp_path / "pairs.csv")
    data, data_without_index = khop.read(tmp_path / "edges.csv"), khop.read(ORDERS)
    expected = fit_model(data_without_index).predict(
        data_without_index, pl.DataFrame({"customer_id": [7, 9]}), 2
    )
    assert fit_model(data).predict(data, tmp_path / "pairs.csv", 2).equals(expected)


@pytest.mark.parametrize("option", ["target", "weight", "edge_features", "split"])
def test_the_time_column_cannot_have_another_role(option):
    with pytest.raises(khop.OptionError, match="'day' is the time column, so it cannot also be"):
        fit_model(khop.read(ORDERS.with_columns(day=USERS)), time="day", **{option: "day"})
