"""SQLite, DuckDB and PostgreSQL. KHOP_TEST_POSTGRESQL is the URL of a server's superuser."""

import os
import pickle
import sqlite3
import traceback
from contextlib import closing
from datetime import date
from urllib.parse import urlsplit
from uuid import uuid4

import duckdb
import polars as pl
import pytest
from adbc_driver_postgresql import dbapi

import khop
from khop.cli import run
from khop.io.databases import sqlite
from khop.io.databases.postgresql import PostgresUrl
from khop.report.run_report import format_fit_command
from khop.tables.database.reading import read_database
from tests.tables.database.shop import check_shop, link

SHOP = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, created_at DATE);
CREATE TABLE orders (
    order_id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers, order_date TIMESTAMP);
CREATE TABLE items (order_id BIGINT, price NUMERIC(6, 2));
CREATE VIEW totals AS SELECT order_id, sum(price) AS total FROM items GROUP BY 1;
INSERT INTO customers VALUES (7, 'Ann', '2024-01-01'), (8, 'Zoë', '2024-01-02');
INSERT INTO customers VALUES (9, 'Cy', '2024-01-03');
INSERT INTO orders VALUES (1, 9, '2024-01-14 00:00:00'), (2, 7, '2024-01-15 00:00:00');
INSERT INTO orders VALUES (3, NULL, '2024-01-16 00:00:00'), (4, 9, '2024-01-17 00:00:00');
INSERT INTO items VALUES (4, 1.5), (1, 2), (1, 3.25)
"""
# No name suggests these keys, and each needs quoting.
DECLARED_KEYS = """
CREATE TABLE "a.""b' %s" ("x"".y" INTEGER, "select" TEXT, u INTEGER UNIQUE,
    PRIMARY KEY ("select", "x"".y"));
CREATE TABLE "order" (p TEXT, q INTEGER, r INTEGER REFERENCES "a.""b' %s" (u),
    FOREIGN KEY (p, q) REFERENCES "a.""b' %s" ("select", "x"".y"));
CREATE TABLE empty (id INTEGER, name TEXT);
INSERT INTO "a.""b' %s" VALUES (1, 'k', 5), (2, 'k', 6);
INSERT INTO "order" VALUES ('k', 2, 5), ('k', 1, 5)
"""
PASSWORD = "p@ss/w:rd#9"


class PostgresDatabase:
    def __init__(self, url):
        self.url = url

    def execute(self, script):
        with dbapi.connect(self.url, autocommit=True) as connection, connection.cursor() as cursor:
            for statement in script.split(";"):
                cursor.execute(statement)
        return self.url


@pytest.fixture
def postgresql():
    if not (url := os.environ.get("KHOP_TEST_POSTGRESQL")):
        pytest.skip("there is no PostgreSQL server: set KHOP_TEST_POSTGRESQL to its URL")
    name, server = f"khop_{uuid4().hex}", PostgresDatabase(url)
    server.execute(f"CREATE DATABASE {name}")
    yield PostgresDatabase(urlsplit(url)._replace(path=f"/{name}").geturl())
    server.execute(f"DROP DATABASE {name} WITH (FORCE); DROP ROLE IF EXISTS {name}")


def write_sqlite(directory, script):
    with closing(sqlite3.connect(path := directory / "my shop?#%20.db")) as connection:
        connection.executescript(script)
    return path


def write_duckdb(directory, script):
    with duckdb.connect(path := directory / "shop.duckdb") as connection:
        connection.execute(script)
    return path


@pytest.fixture(params=["sqlite", "duckdb", "postgresql"])
def create_database(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql").execute
    write = write_sqlite if request.param == "sqlite" else write_duckdb
    return lambda script: write(tmp_path, script)


def test_engines_give_the_same_database_and_skip_views(create_database, tmp_path):
    source = create_database(SHOP)
    contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    check_shop(linked := link(source))
    assert "skipped views: 'totals'" in linked.notes[0]
    assert link(source, {"totals": {}}).tables["totals"].table.frame.shape == (2, 2)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == contents


def test_declared_keys_are_used(create_database):
    linked = link(create_database(DECLARED_KEYS))
    assert linked.schema.tables["a.\"b' %s"].primary_key == ["select", 'x".y']
    parents = {name: rows.tolist() for name, rows in linked.tables["order"].parents.items()}
    assert parents == {"p+q": [1, 0], "r": [0, 0]}
    assert linked.tables["empty"].table.frame.shape == (0, 2)


def test_key_without_a_constraint_is_inferred_unless_a_schema_lists_the_keys(tmp_path):
    path = write_sqlite(tmp_path, f"{SHOP}; ALTER TABLE items ADD buyer REFERENCES customers")
    assert list(link(path).tables["items"].parents) == ["order_id", "buyer"]
    schema = {"items": {"foreign_keys": {"buyer": "customers"}}}
    assert list(link(path, schema).tables["items"].parents) == ["buyer"]


@pytest.mark.parametrize("row_count", [1, 64])
def test_sqlite_columns_may_mix_types(row_count, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "CHUNK_CELLS", 1)  # Chunks then have 64 rows.
    first = ", ".join(["(1, 1, 9007199254740993, NULL, x'00ff', zeroblob(99))"] * row_count)
    script = f"""CREATE TABLE t (number, text, id, late, uuid, photo); INSERT INTO t VALUES {first},
        (2.5, CAST(x'e9' AS TEXT), 2.0, 3, x'01', NULL)"""
    table = khop.read(database=write_sqlite(tmp_path, script)).database.tables["t"]
    assert table.frame.row(0) == (1.0, "1", "9007199254740993", None, "00ff")
    assert table.frame.row(-1) == (2.5, "é", "2", 3, "01")
    assert "binary data in 'photo'" in table.notes[0]


def test_sqlite_declarations_may_be_misspelled_or_broken(tmp_path):
    script = """CREATE TABLE Users (Id PRIMARY KEY); INSERT INTO Users VALUES (1), (2);
        CREATE TABLE log (who REFERENCES users (ID), what REFERENCES dropped);
        INSERT INTO log VALUES ('2', 1); CREATE VIRTUAL TABLE search USING fts5(body)"""
    linked = link(f"sqlite:///{write_sqlite(tmp_path, script)}")
    assert list(linked.tables) == ["Users", "log"]
    assert linked.tables["log"].parents["who"].tolist() == [1]
    assert "skipped the key 'what' to 'dropped'" in linked.notes[0]


def count_items_during_writes(source, execute):
    def insert_item(table):
        execute("INSERT INTO items VALUES (2, 9)")
        return table

    return read_database(source, None, None, store_table=insert_item).tables["items"].frame.height


def test_sqlite_reads_one_snapshot_including_the_write_ahead_log(tmp_path):
    path = tmp_path / "shop.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript(f"PRAGMA journal_mode = WAL; {SHOP}")
        assert count_items_during_writes(path, writer.execute) == 3


def test_truncated_files_are_reported(tmp_path):
    for path in write_sqlite(tmp_path, SHOP), write_duckdb(tmp_path, SHOP):
        path.write_bytes(path.read_bytes()[:5000])
        with pytest.raises(khop.DataError, match="cannot be read"):
            khop.read(database=path)


def test_duckdb_types_and_schemas(tmp_path):
    script = """CREATE SCHEMA old; CREATE TABLE old.t (id INT); CREATE TABLE t AS SELECT
        INTERVAL 2 HOUR AS i, 'infinity'::DATE AS d, 5::HUGEINT AS h, {'a': 1} AS s, [1, 2] AS l,
        MAP {1: 2} AS m, 'a'::ENUM('a') AS e, 1 AS source"""
    tables = khop.read(database=write_duckdb(tmp_path, script)).database.tables
    assert list(tables) == ["main_t", "old_t"]
    assert tables["main_t"].frame.row(0) == (7200, None, 5, 1, [1, 2], "{1=2}", "a", 1)


def test_postgresql_types(postgresql):
    identifier = str(uuid4())
    url = postgresql.execute(f"""
        CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN day AS date;
        CREATE TABLE t AS SELECT '{identifier}'::uuid AS id, 1.25::numeric AS n,
            9007199254740993::numeric AS big, '{{"a": 1}}'::jsonb AS j, 'glad'::mood AS e,
            ARRAY['sad'::mood] AS es, ARRAY[1, 2] AS l, ARRAY[0.5] AS ns, '2 hours'::interval AS i,
            '2024-01-02'::day AS d, 'infinity'::timestamp AS t, '3.5'::money AS m,
            'a'::char(3) AS c, true AS b, '2024-01-01 02:00+02'::timestamptz AS z""")
    frame = khop.read(database=url).database.tables["t"].frame
    assert frame.with_columns(pl.col("z").dt.epoch("s")).row(0) == (
        *(identifier, 1.25, 9007199254740993, '{"a": 1}', "glad", ["sad"], [1, 2], [0.5], 7200),
        *(date(2024, 1, 2), None, 3.5, "a", True, 1_704_067_200),
    )


def test_postgresql_schemas_and_partitions(postgresql):
    url = postgresql.execute("""
        CREATE SCHEMA crm; CREATE TABLE crm.people (id int PRIMARY KEY);
        CREATE TABLE crm.visits (n int); INSERT INTO crm.people VALUES (1);
        CREATE TABLE visits (who int REFERENCES crm.people, n int) PARTITION BY LIST (n);
        CREATE TABLE visits_1 PARTITION OF visits FOR VALUES IN (1);
        INSERT INTO visits VALUES (1, 1)""")
    linked = link(url)
    assert list(linked.tables) == ["people", "visits"]
    assert linked.tables["visits"].parents["who"].tolist() == [0]
    assert "outside the search_path: 'crm_visits'" in linked.notes[0]
    assert link(f"{url}?options=-csearch_path%3Dcrm").tables["visits"].table.columns == ["n"]


def test_postgresql_reads_one_snapshot_and_cannot_write(postgresql):
    url = postgresql.execute(f"{SHOP}; CREATE SEQUENCE s; CREATE VIEW v AS SELECT nextval('s')")
    assert count_items_during_writes(url, postgresql.execute) == 3
    with pytest.raises(khop.DataError, match="read-only transaction"):
        khop.read(database=url, schema={"v": {}})


@pytest.mark.parametrize("template", ["{0}:{1}@{2}/{0}", "{2}/{0}?user={0}&password={1}"])
def test_postgresql_password_is_never_shown(template, postgresql, tmp_path, capsys):
    parts = urlsplit(postgresql.url)
    role, address = parts.path[1:], parts.netloc.rpartition("@")[2]
    postgresql.execute(f"""{SHOP}; CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}';
        GRANT SELECT ON customers, orders TO {role}""")
    url = f"postgresql://{template.format(role, PASSWORD, address)}"
    data = khop.read(database=url)
    assert list(data.database.tables) == ["customers", "orders"]
    assert run(["prepare", "--database", url, "--out", str(tmp_path / "store")]) == 0
    assert run(["inspect", "--database", url]) == 0
    assert run(["inspect", url]) == run(["inspect", "--edges", url]) == 2
    with pytest.raises(khop.DataError, match="password authentication failed") as error:
        khop.read(database=url.replace(PASSWORD, f"{PASSWORD}0"))
    texts = [*capsys.readouterr(), *traceback.format_exception(error.value), pickle.dumps(data)]
    texts += [
        format_fit_command("fit rows", "", {}, data),
        (tmp_path / "store/store.json").read_text(),
    ]
    assert not any(part in str(texts) for part in ("p@ss", "p%40ss", "rd#9", "rd%239"))


@pytest.mark.parametrize(
    ("url", "name", "password"),
    [
        ("postgres://ann:a%40b@db:5432/shop", "postgresql://ann@db:5432/shop", "a@b"),
        ("postgresql+psycopg://ann:a?b@c/d@db/shop", "postgresql://ann@db/shop", "a?b@c/d"),
        ("postgresql://a@b:c@[::1]:1/shop", "postgresql://a%40b@[::1]:1/shop", "c"),
        ("postgresql:///shop?password=a@b&host=/run", "postgresql:///shop?host=%2Frun", "a@b"),
        ("postgresql://db:1/shop?password=a@b", "postgresql://db:1/shop", "a@b"),
    ],
)
def test_url_is_split_into_name_and_password(url, name, password):
    parsed = PostgresUrl.from_text(url)
    assert (parsed.name, parsed.passwords) == (name, [password])


@pytest.mark.parametrize(
    "url", ["mysql://ann:secret@db/shop", "host=db password=secret", "postgresql://ann:secret/shop"]
)
def test_unsupported_connection_string_is_not_repeated(url):
    with pytest.raises(khop.OptionError, match="postgresql://") as error:
        khop.read(database=url)
    assert "secret" not in str(error.value)
