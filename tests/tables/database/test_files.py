"""Directories, workbooks, schema files, `khop inspect` and stores."""

import gzip
import json
import sys

import polars as pl
import pytest
import xlsxwriter

import khop
from khop.cli import run
from khop.options.tables import ReadOptions
from khop.persistence.checkpoints import _fingerprint_tables
from khop.report.run_report import format_fit_command
from khop.tables.database.linking import link_database
from tests.tables.database.shop import SCHEMA, check_shop, link, make_shop, write_shop


@pytest.fixture
def shop(tmp_path):
    return write_shop(tmp_path / "shop")


def test_frames_of_any_library_give_the_same_database():
    tables = make_shop()
    check_shop(link(tables))
    check_shop(link({name: frame.to_pandas() for name, frame in tables.items()}))


def test_directory_mixes_formats_and_shards(tmp_path):
    tables = make_shop()
    text = tables["customers"].write_csv(separator=";")
    (tmp_path / "customers.CSV.gz").write_bytes(gzip.compress(text.encode()))
    tables["items"].write_excel(tmp_path / "items.xlsx")
    (tmp_path / "orders").mkdir()
    for index, shard in enumerate(tables["orders"].iter_slices(3)):
        shard.write_parquet(tmp_path / "orders" / f"part-0000{index}-9f3c.snappy.parquet")
    (tmp_path / "orders" / "_SUCCESS").touch()
    check_shop(link(tmp_path))


def test_directory_skips_what_is_not_a_table(shop):
    (shop / "tasks").mkdir()
    for name in "README.txt", ".~lock.orders.csv#", "~$orders.xlsx", "load.sql", "model.pkl":
        (shop / name).write_text("not a table")
    for name in "train.csv", "holdout.csv", "tasks/churn_30.csv", "tasks/churn_90.csv":
        (shop / name).write_text("customer_id,date,label\n7,2024-01-05,1\n")
    (shop / "churn.csv").write_text(
        "id,date,churn_predicted,churn_probability_1\n7,2024-01-05,1,1\n"
    )
    (shop / "keys.json").write_text(json.dumps(SCHEMA))
    (shop / "schema.json").write_text("replaced by keys.json")
    data = khop.read(database=shop, schema=shop / "keys.json", labels=shop / "train.csv")
    check_shop(link_database(data.database, ReadOptions()))
    assert all(name in str(data.database.notes) for name in ("churn", "holdout", "model.pkl"))
    assert data.tables["labels"].columns == ["customer_id", "date", "label"]
    assert {path.stem for path in data.paths} == {*SCHEMA, "keys", "train"}


def test_other_examples_are_skipped_whatever_the_name_of_the_label():
    labels = pl.DataFrame({"customer_id": [7, 8], "date": ["2024-01-05"] * 2, "churn": [0, 1]})
    tables = make_shop() | {"churn": labels, "churn_test": labels.head(1)}
    assert list(khop.read(database=tables, labels=labels).database.tables) == list(SCHEMA)
    assert "orders" in khop.read(database=tables, labels=tables["orders"].head(1)).database.tables


def test_workbook_has_a_table_on_each_sheet(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "shop.xlsx") as workbook:
        workbook.add_worksheet("README").write(0, 0, "Exported on Monday")
        for name, frame in make_shop().items():
            frame.write_excel(workbook, name)
    check_shop(link(tmp_path / "shop.xlsx"))


def test_invalid_sources_are_explained(shop, tmp_path):
    (tmp_path / "empty").mkdir()
    for source, message in [
        (tmp_path / "empty", "has no tables"),
        (tmp_path / "absent.db", "no such file"),
        (shop / "orders.csv", "not a database"),
        (make_shop()["orders"], "dict of frames"),
        ({"orders": 3}, "its type is int"),
    ]:
        with pytest.raises(khop.KhopError, match=message):
            khop.read(database=source)
    with pytest.raises(khop.OptionError, match="--edges does not apply"):
        khop.read(shop / "orders.csv", database=shop)
    with pytest.raises(khop.OptionError, match="--labels needs --database"):
        khop.read(shop / "orders.csv", labels=shop / "items.csv")
    make_shop()["orders"].write_parquet(shop / "Orders.parquet")
    with pytest.raises(khop.DataError, match=r"'Orders\.parquet', 'orders\.csv' would each be"):
        khop.read(database=shop)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"order": {}}, "Did you mean 'orders'"),
        ({"orders": {"time_column": "orderdate"}}, "Did you mean 'order_date'"),
        ({"orders": {"foreign_key": {}}}, "Did you mean 'foreign_keys'"),
        ({"orders": {"foreign_keys": {"customer_id": "customer"}}}, "Did you mean 'customers'"),
        ({"orders": {"foreign_keys": ["customer_id"]}}, "a schema has the form"),
        ({"orders": {"primary_key": 3}}, "not a column name"),
        ({"items": {"foreign_keys": {"order_id+price": "orders"}}}, "1 column instead of 2"),
        ([], "a schema has the form"),
    ],
)
def test_invalid_schema_is_explained(schema, message):
    with pytest.raises(khop.DataError, match=message):
        link(make_shop(), schema)


def test_schema_overrides_single_fields_and_excludes_tables():
    linked = link(make_shop(), {"Orders": {"time_column": None}, "items": None})
    assert list(linked.tables) == ["customers", "orders"]
    assert linked.schema.tables["orders"].time_column is None
    assert list(linked.tables["orders"].parents) == ["customer_id"]


def test_inspect_prints_a_schema_that_is_read_back(shop, capsys):
    (shop / "schema.json").touch()  # As the shell does for `> schema.json`.
    assert run(["inspect", "--database", str(shop), "--json"]) == 0
    text = capsys.readouterr().out
    assert json.loads(text) == SCHEMA
    (shop / "schema.json").write_text(text.replace('"created_at"', "null"))
    assert run(["inspect", "--database", str(shop)]) == 0
    output = capsys.readouterr().out
    assert "customers: 3 rows, 3 columns\n  Primary key: id\n  Time: none\n" in output
    assert "Time: that of its parents, from 2024-01-14 to 2024-01-17" in output
    assert "Foreign key: customer_id -> customers.id" in output


def test_command_and_fingerprint_cover_the_database(shop):
    data = khop.read(database=shop)
    command = format_fit_command("fit rows", "RowPredictor()", {}, data)
    assert command == f"khop fit rows --database {shop} --out again"
    frames = khop.read(database=make_shop())
    assert format_fit_command("fit rows", "RowPredictor()", {}, frames).endswith(".fit(data)")
    fingerprint = _fingerprint_tables(data)
    assert _fingerprint_tables(khop.read(database=shop)) == fingerprint
    untimed = khop.read(database=shop, schema={"orders": {"time_column": None}})
    assert _fingerprint_tables(untimed) != fingerprint
    (shop / "items.csv").write_text("order_id,price\n1,2\n")
    assert _fingerprint_tables(khop.read(database=shop)) != fingerprint


def test_store_is_a_snapshot_with_its_schema_and_options(shop, tmp_path, capsys):
    customers = make_shop()["customers"].with_columns(pl.col("created_at").dt.strftime("%d/%m/%Y"))
    customers.write_csv(shop / "customers.csv")
    (shop / "labels.csv").write_text("customer_id,churn\n7,1\n8,0\n")
    store = tmp_path / "store"
    command = ["prepare", "--database", str(shop), "--out", str(store)]
    assert run(command) == 2
    assert "--dates" in capsys.readouterr().err and not store.exists()
    assert run([*command, "--dates", "day-first"]) == 0
    assert run([*command, "--dates", "day-first"]) == 2
    assert run([*command, "--dates", "day-first", "--force"]) == 0
    (shop / "orders.csv").unlink()
    data = khop.read(store=store, labels=shop / "labels.csv")
    assert data.store is None and list(data.tables) == ["labels"]
    check_shop(link_database(data.database, ReadOptions()))
    assert data.database.tables["orders"].make_error("x", row=0).args[0].endswith("row 2: x")
    assert f"--store {store} --labels" in format_fit_command("fit rows", "", {}, data)
    assert list(khop.inspect(khop.read(store=store, schema={"orders": None})).to_dict()) == [
        "customers",
        "items",
        "labels",
    ]
    with pytest.raises(khop.OptionError, match="is a database"):
        khop.NodePredictor().fit(khop.read(store=store))
    with pytest.raises(khop.OptionError, match="--store"):
        khop.read(database=store)


@pytest.mark.parametrize("name", ["store.json", "tables/000001.arrow"])
def test_corrupt_store_is_rejected(name, tmp_path):
    khop.prepare(database=make_shop(), out=tmp_path / "store")
    file = tmp_path / "store" / name
    file.write_bytes(file.read_bytes().replace(b"price", b"prize"))
    with pytest.raises(khop.DataError, match=f"corrupt: {name} has changed"):
        khop.read(store=tmp_path / "store")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists mappings in /proc")
def test_store_columns_are_memory_mapped(tmp_path):
    data = khop.prepare(database=make_shop(), out=tmp_path / "store")
    address = data.database.tables["items"].frame["price"].to_numpy().ctypes.data
    with open("/proc/self/maps") as mappings:  # noqa: PTH123
        ranges = [line.split()[0].split("-") for line in mappings if str(tmp_path) in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def test_outputs_in_the_directory_are_not_tables(shop):
    khop.prepare(database=shop, out=shop / "store")
    (shop / "khop-run.checkpoint").mkdir()
    (shop / "khop-run.checkpoint" / "khop-0a1b.safetensors").write_text("weights")
    predictions = pl.DataFrame({"id": [7], "churn_predicted": [1], "churn_probability_1": [0.9]})
    for name in "churn.csv", "churn.parquet", "orders.parquet":
        getattr(predictions, f"write_{name.partition('.')[2]}")(shop / name)
    check_shop(linked := link(shop))
    assert linked.notes[0] == f"{shop}: skipped predictions: 'churn'."
    top = {"id": [7], "cutoff": ["2024-01-17"], "order_id": [1], "rank": [1], "score": [0.5]}
    check_shop(link(make_shop() | {"churn": predictions, "top": top}))


def test_skipped_subdirectory_is_reported_and_can_be_listed(shop):
    (shop / "orders").mkdir()
    (shop / "orders.csv").rename(shop / "orders" / "january.csv")
    assert "skipped subdirectories: 'orders'" in link(shop).notes[0]
    check_shop(link(shop, {"orders": {}}))


def test_run_directory_inside_a_sharded_table_is_rejected_before_training(shop, capsys):
    (shop / "orders").mkdir()
    (shop / "orders.csv").rename(shop / "orders" / "part-0.csv")
    out = shop / "orders" / "run"
    assert run(["fit", "rows", "--database", str(shop), "--label", "x", "--out", str(out)]) == 2
    assert "would be inside the input" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["duckdb", "pyarrow"])
def test_missing_extra_gives_the_install_command(module, tmp_path, monkeypatch):
    (tmp_path / "shop.duckdb").write_bytes(b"checksumDUCK")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(khop.OptionError, match="pip install duckdb pyarrow"):
        khop.read(database=tmp_path / "shop.duckdb")
