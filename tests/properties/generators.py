"""Generators of small tables with edge-case ids, names and values, in several file formats."""

import gzip
import io
import os
import tempfile
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import polars as pl
import pytest

NAN, INF = float("nan"), float("inf")
FILE_FORMATS = [
    "parquet",
    "parquet.gz",
    "arrow",
    "csv",
    "csv.gz",
    "tsv",
    "json",
    "jsonl",
    "jsonl.gz",
]
IDS = [
    *("007", "7", "7.5", "NA", "nan", "null", "-1", "a b", "a,b", 'a"b', "a\nb", "=1+1", "#tag"),
    *("é", "o\u0301", "名前", "🙂", "\x1b[31m", "a\x1fb", "*", "^a$", "x" * 300, "[b]", "<i>"),
]
COLUMN_NAMES = [
    *("*", "^a", "a$", "a b", "é", "名", "{x}", "[/b]", "\x1b[0m", "a.b", "a'b", "%s", "0", "1"),
    *("index", "key", "value", "count", "len", "row", "term", "item", "code", "text", "literal"),
    *("score", "rank", "embedding", "problem", "all", "y_predicted", "y_probability_a", "Y", "ID"),
]
INVALID_COLUMN_NAMES = ["^a$", "", " ", "id", "y", "split", "source"]
TEXT_POOLS = [
    ["a", "b"],
    ["only"],
    ["b$", "*", "=x", "A", "a", "\x07", "[/b]", "{0}", "é" * 200],
    ["yes", "no", "n/a"],
    ["a|b", "b", "c|a", "|"],
    ["['a', 'b']", "[]", "['c']"],
    ["[0.5, 1.5]", "[1e90, -1e90]", "[nan, 2]"],
    ["2024-01-31", "0001-01-01", "9999-12-31T23:59:59Z"],
    ["2024-01-31 ٠٩:٣٠", "٨:3٠", "2024-01-31"],
    ["8:30", "23:59", "99999999999999999999:00"],
    ["1,234.5", "$3.25", "(2)", "1e400", "１２"],
    [
        "the cat sat",
        "!!!",
        "on a mat",
        "名前です",
        "a dog ran off",
        "🙂 and so",
        "so it goes",
        "?!",
    ],
    ["", " "],
]
VALUE_POOLS = [
    *((pl.String, texts) for texts in TEXT_POOLS),
    (pl.Categorical, ["a", "b", "1"]),
    (pl.Enum(["a", "b", "unused"]), ["a", "b"]),
    (pl.Boolean, [True, False]),
    (pl.Int8, [0, 1, 2]),
    (pl.Int64, [-(2**63), 0, 2**63 - 1]),
    (pl.UInt64, [0, 2**64 - 1, 2**64 - 2]),
    (pl.Float64, [0.5, -1.25, 3.0, 0.0, -0.0, NAN]),
    (pl.Float64, [1.7e308, -1.7e308, 5e-324, 0.5]),
    (pl.Float64, [1e-300, 2e-300, 0.0]),
    (pl.Float32, [INF, -INF, 0.1]),
    (pl.Float64, [NAN]),
    (pl.Float16, [0.5, 60000.0, 2.0]),
    (pl.Decimal(38, 2), [Decimal("1.50"), Decimal("-3"), Decimal(10**25)]),
    (pl.Date, [date(1, 1, 1), date(2024, 2, 29)]),
    (
        pl.Datetime("ns", "UTC"),
        [datetime(2020, 1, 1, 5, tzinfo=UTC), datetime(1960, 1, 1, tzinfo=UTC)],
    ),
    (pl.Time, [time(0), time(13, 5, 1)]),
    (pl.Duration, [timedelta(0), timedelta(days=-3, seconds=5)]),
    (pl.Binary, [b"\xff\x00", b"a"]),
    (pl.Null, [None]),
    (pl.List(pl.String), [[], ["a", None], ["b", "a", "a"]]),
    (pl.List(pl.Int64), [[], [1, 2], [3]]),
    (pl.List(pl.Float64), [[0.5, 1e200], [NAN, 1.0], [None, 2.0], [-1e200, 0.0]]),
    (pl.List(pl.Binary), [[b"\xff"], []]),
    (pl.List(pl.Null), [[], [None]]),
    (pl.List(pl.Boolean), [[True, False], [False, False]]),
    (pl.List(pl.Duration), [[timedelta(1)], [timedelta(2)]]),
    (pl.List(pl.Categorical), [["a"], ["b", "a"]]),
    (pl.List(pl.List(pl.Int64)), [[[1], [2]], [[]]]),
    (pl.List(pl.Struct({"a": pl.Int64})), [[{"a": 1}], []]),
    (pl.Array(pl.Float32, 2), [[0.0, 1.0], [2.0, 3.5]]),
    (pl.Struct({"a": pl.Int64, "b": pl.String}), [{"a": 1, "b": "x"}, {"a": 2, "b": None}]),
]


# Values that khop must accept. It may reject those of the other pools, with an error message.
VALID_IDS = [text for text in IDS if text != "007"]  # It is a near-duplicate of "7".
VALID_VALUE_POOLS = [
    *((pl.String, texts) for texts in (*TEXT_POOLS[:6], TEXT_POOLS[11])),
    (pl.Categorical, ["a", "b", "1"]),
    (pl.Boolean, [True, False]),
    (pl.Int64, [-5, 0, 12, 10**12]),
    (pl.Float64, [0.5, -1.25, 3.0, 0.0, NAN]),
    (pl.Decimal(38, 2), [Decimal("1.50"), Decimal("-3")]),
    (pl.Date, [date(1999, 1, 1), date(2024, 2, 29)]),
    (pl.Duration, [timedelta(0), timedelta(days=-3, seconds=5)]),
    (pl.List(pl.String), [[], ["a"], ["b", "a", "a"]]),
    (pl.Array(pl.Float32, 2), [[0.0, 1.0], [2.0, 3.5]]),
]
VALID_LABELS = [["a", "b"], ["b$", "*", "=x"], [True, False], [0.5, -1.25, 3.75]]
VALID_EDGE_COLUMNS = {
    "weight": [0.0, 0.5, 2.0, 7.0],
    "relation": ["a", "b$", "名"],
    "edge-features": [0.5, -1.25, 3.0, None],
}


def parametrize_seeds(count):
    """Run a test with `count` × $KHOP_EXAMPLES seeds of the `rng` fixture."""
    seeds = range(count * int(os.environ.get("KHOP_EXAMPLES", 1)))
    return pytest.mark.parametrize("rng", seeds, indirect=True)


def choose_variant(rng, default, *variants, probability=0.15):
    """Return one of `variants` with `probability`, else `default`."""
    return rng.choice(variants) if rng.random() < probability else default


def sample_column(rng, row_count, pools=VALUE_POOLS):
    dtype, pool = rng.choice(pools)
    pool = [*pool, *choose_variant(rng, [], [None], probability=0.3)]
    return pl.Series([rng.choice(pool) for _ in range(row_count)], dtype=dtype)


def add_random_columns(rng, frame, max_count, is_valid=False):
    for name in rng.sample(COLUMN_NAMES, rng.randint(0, max_count)):
        name = (
            name if is_valid else choose_variant(rng, name, *INVALID_COLUMN_NAMES, probability=0.03)
        )
        if name.casefold() not in map(str.casefold, frame.columns) or not is_valid:
            values = sample_column(
                rng, frame.height, VALID_VALUE_POOLS if is_valid else VALUE_POOLS
            )
            frame = pl.DataFrame(frame.to_dict() | {name: frame.get_column(name, default=values)})
    return frame


def sample_ids(rng, is_valid=False):
    if is_valid:
        size = rng.randint(16, 30)
        return rng.sample([f"n{index}" for index in range(size)] + VALID_IDS, size)
    size = choose_variant(rng, rng.randint(8, 30), 1, 2, 3)
    simple_ids = [f"n{index}" for index in range(size)]
    return rng.sample(simple_ids + choose_variant(rng, IDS, [], probability=0.4), size)


def sample_edges(rng, ids):
    random_edges = [(rng.choice(ids), rng.choice(ids)) for _ in range(3 * len(ids))]
    loops, star = [(node, node) for node in ids], [(ids[0], node) for node in ids]
    complete = [(source, target) for source in ids[:6] for target in ids[:6]]
    return choose_variant(
        rng, random_edges, loops, star, complete, random_edges[:1], [], probability=0.2
    )


def make_label_table(rng, key, ids, is_valid=False):
    """Return a table of ids, labels and an optional split, and its label and task options."""
    if is_valid:
        pool, label = rng.choice(VALID_LABELS), rng.choice(["y", "a b", "名", "{x}"]) + " label"
        values = [pool[index % len(pool)] for index in range(len(ids))]
        return pl.DataFrame({key: ids, label: values}), [f"--label={label}"]
    label = choose_variant(
        rng, "y", *(name for name in COLUMN_NAMES if name != key), probability=0.3
    )
    values = sample_column(
        rng, len(ids), choose_variant(rng, VALUE_POOLS[:1], VALUE_POOLS, probability=0.6)
    )
    columns = {key: pl.Series(ids, dtype=pl.String), label: values}
    if rng.random() < 0.3:
        splits = choose_variant(
            rng, ["train", "train", "val", "test"], ["train"], ["test"], ["val"]
        )
        columns["split"] = sample_column(rng, len(ids), [(pl.String, splits)])
    task = choose_variant(
        rng, [], *([f"--task={t}"] for t in ("classify", "regress", "multilabel"))
    )
    return pl.DataFrame(columns), [f"--label={label}", *task]


@dataclass
class TableCase:
    """The first column of `nodes` is its id, and the first two of `edges` are the endpoints."""

    edges: pl.DataFrame
    nodes: pl.DataFrame
    label: list[str]
    options: list[str]


def make_valid_case(rng):
    """Return tables with edge-case names, ids and columns that every command must accept."""
    ids, key = (
        sample_ids(rng, is_valid=True),
        choose_variant(rng, "id", *COLUMN_NAMES, probability=0.3),
    )
    nodes, label = make_label_table(rng, key, ids, is_valid=True)
    # Endpoint columns named "term" and "item" are two node types, which `fit nodes` rejects.
    names = [name for name in COLUMN_NAMES if not name.isupper() and name != "term"]
    source, target, *extra_columns = rng.sample(names, 5)
    source, target = choose_variant(rng, ("source", "target"), (source, target), probability=0.3)
    rows = list(pairwise(ids)) + [tuple(rng.choices(ids, k=2)) for _ in range(2 * len(ids))]
    rows += choose_variant(
        rng, [], [row[::-1] for row in rows], [(ids[0], node) for node in ids], probability=0.4
    )
    columns = dict(zip((source, target), zip(*rows, strict=True), strict=True))
    options = [f"--id={key}", f"--source={source}", f"--target={target}"]
    options += choose_variant(rng, [], ["--directed"], probability=0.3)
    for name, (role, pool) in zip(extra_columns, VALID_EDGE_COLUMNS.items(), strict=True):
        if rng.random() < 0.3:
            columns[name] = rng.choices(pool, k=len(rows))
            options.append(f"--{role}={name}")
    return TableCase(
        pl.DataFrame(columns), add_random_columns(rng, nodes, 3, is_valid=True), label, options
    )


def make_case(rng, is_valid=False):
    if is_valid:
        return make_valid_case(rng)
    ids, key = sample_ids(rng), choose_variant(rng, "id", *COLUMN_NAMES, probability=0.3)
    nodes, label = make_label_table(rng, key, ids)
    nodes = add_random_columns(rng, nodes, 3)
    endpoints = choose_variant(
        rng, ["source", "target"], rng.sample(COLUMN_NAMES, 2), probability=0.3
    )
    edges = pl.DataFrame(sample_edges(rng, ids), dict.fromkeys(endpoints, pl.String), orient="row")
    edges = add_random_columns(rng, edges, 2)
    options = [f"--id={key}", f"--source={endpoints[0]}", f"--target={endpoints[1]}"]
    options += choose_variant(rng, [], ["--directed"], probability=0.3)
    for name in edges.columns[2:]:
        role = rng.choice(["weight", "relation", "edge-features", "edge-features"])
        options += [f"--{role}={name}"] * (f"--{role}" not in str(options) and rng.random() < 0.6)
    if nodes.width > 2 and rng.random() < 0.25:
        stypes = "boolean", "index", "date", "vector", "tokens", "text", "category", "identifier"
        options.append(f"--kind={nodes.columns[-1]}={rng.choice(stypes)}")
    return TableCase(
        edges, choose_variant(rng, nodes, nodes.clear(), probability=0.02), label, options
    )


@contextmanager
def enter_temporary_directory():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        yield


def write_table(frame, stem, file_format):
    """Write a file and return its name, whose brackets and `*` must not be read as a glob."""
    buffer = io.BytesIO()
    match file_format.removesuffix(".gz"):
        case "parquet":
            frame.write_parquet(buffer)
        case "arrow":
            frame.write_ipc(buffer)
        case "jsonl":
            frame.write_ndjson(buffer)
        case "json":
            frame.write_json(buffer)
        case "csv":
            frame.write_csv(buffer, quote_style="always")
        case "xlsx":
            frame.write_excel(buffer)
        case "tsv":
            frame.write_csv(buffer, separator="\t", line_terminator="\r\n", include_bom=True)
    name = f"{stem}[1]{'*' * (os.name == 'posix')}.{file_format}"
    Path(name).write_bytes(
        (gzip.compress if file_format.endswith(".gz") else bytes)(buffer.getvalue())
    )
    return name
