"""Input over a limit raises `DataError`. `benchmarks.limits` checks the same at full size."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

import khop
from khop import DataError, read
from khop.io import limits
from khop.io.compression import zstd
from tests.defaults.reading import to_bytes

EDGES = pl.DataFrame({"source": [1] * 200_000, "target": 2})
COLUMN_NAMES = [f"c{number}" for number in range(limits.MAX_COLUMNS + 1)]


def create_workbook(last_cell, text):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", [f"{number}{text}" for number in range(50)])
        sheet.write(last_cell, "x")
    return buffer.getvalue()


def write_archive(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("edges.csv", b"a,b\n" + b"x" * 2_000_000)


def create_long_cells(dtype):
    return EDGES[:500].with_columns(text=pl.lit("x" * 10_000).cast(dtype))


OVERSIZED_FILES = {
    "plain.csv": lambda: b"a,b\n" + b"x" * 2_000_000,
    "compressed.csv.gz": lambda: gzip.compress(b"a,b\n" + b"x" * 2_000_000),
    "compressed.csv.bz2": lambda: bz2.compress(b"a,b\n" + b"x" * 2_000_000),
    "compressed.csv.xz": lambda: lzma.compress(b"a,b\n" + b"x" * 2_000_000),
    "compressed.csv.zst": lambda: zstd.compress(b"a,b\n" + b"x" * 2_000_000),
    "compressed.zip": lambda: to_bytes(write_archive),
    "sizes.mtx": lambda: "%%MatrixMarket matrix coordinate pattern general\n999999 999999 1\n1 2\n",
    "sizes.net": lambda: "*Vertices 999999\n*Edges\n1 2\n",
    "cells.csv": lambda: b"1,2\n" * 100_000,
    "rows.parquet": lambda: to_bytes(EDGES.write_parquet),
    "text.parquet": lambda: to_bytes(create_long_cells(pl.String).write_parquet),
    "categorical.parquet": lambda: to_bytes(create_long_cells(pl.Categorical).write_parquet),
    "leading_nulls.parquet": lambda: to_bytes(
        create_long_cells(pl.String).shift(100).write_parquet
    ),
    "rows.arrow": lambda: to_bytes(EDGES.write_ipc, compression="zstd"),
    "stream.arrow": lambda: to_bytes(EDGES.write_ipc_stream, compression="zstd"),
    "keys.json": lambda: json.dumps({name: {name: 1} for name in COLUMN_NAMES[:1000]}),
    "text.xlsx": lambda: create_workbook("B1", "x" * 30_000),
    "max_dimension.xlsx": lambda: create_workbook("XFD1048576", ""),
    "compressed.graphml.gz": lambda: gzip.compress(b" " * 2_000_000),
}


@pytest.fixture
def low_memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 3_000_000)


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_file_over_decompressed_size_limit_raises(save, low_memory_limit, name):
    with pytest.raises(DataError, match=f"{name} cannot be read: .* a third of the memory"):
        read(save(name, OVERSIZED_FILES[name]()))


def test_prepare_reads_large_file_in_chunks_unless_it_is_one_line(
    save, low_memory_limit, monkeypatch
):
    monkeypatch.setattr("khop.io.files.BLOCK_SIZE", 50_000)
    assert khop.prepare(save("e.csv", b"1,2\n" * 100_000), out="a").store.num_rows == 100_000
    with pytest.raises(DataError, match="all one line"):
        khop.prepare(save("e.gz", gzip.compress(b"x" * 2_000_000)), out="b")


@pytest.mark.parametrize("name", ["e.csv", "e.jsonl"])
def test_column_count_limit(save, name):
    text = ",".join(COLUMN_NAMES) if name == "e.csv" else json.dumps(dict.fromkeys(COLUMN_NAMES, 1))
    with pytest.raises(DataError, match=f"{name} .*100,001 columns, and the limit is 100,000"):
        read(save(name, text))


def test_row_count_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 10)
    with pytest.raises(DataError, match="11 rows, and the limit is 10"):
        read(EDGES[:11])


def test_cell_size_limit(save):
    with pytest.raises(DataError, match=r"e.csv, row 3, column 'to': .* limit is 10,000,000"):
        read(save("e.csv", "from,to\na,b\na," + "b" * (limits.MAX_CELL_BYTES + 1)))


@pytest.mark.parametrize("prefix", ["", "all|"])
def test_class_count_limit(fit_dataset, ring, prefix):
    with pytest.raises(DataError, match=r"column 'y': it has 10,00\d classes, and the limit"):
        fit_dataset(*ring(y=[prefix + name for name in COLUMN_NAMES[: limits.MAX_CLASSES + 1]]))


def test_multilabel_matrix_size_limit(fit_dataset, ring, low_memory_limit):
    with pytest.raises(DataError, match="2,001 labels for each of 2,000 rows"):
        fit_dataset(*ring(y=[f"all|{name}" for name in COLUMN_NAMES[:2000]]))


def test_relation_count_limit(fit_dataset):
    with pytest.raises(DataError, match="column 'r': it has 100,001 relations, and the limit"):
        fit_dataset(
            EDGES[: len(COLUMN_NAMES)].with_columns(r=pl.Series(COLUMN_NAMES)), relation="r"
        )


@pytest.mark.parametrize("columns", [{"y": [0.5, 1e101]}, {"y": [0, 1], "x": [[0.5], [-1e101]]}])
def test_magnitude_limit(fit_dataset, ring, columns):
    with pytest.raises(DataError, match=r"row 1, .*beyond .*1e\+100"):
        fit_dataset(*ring(**columns), label="y")


def test_smiles_length_limit():
    pytest.importorskip("rdkit")
    from khop.tables.graphs import read_molecules

    errors = read_molecules(["CC", "C" * 5001]).errors.to_list()
    assert errors == [None, "it has 5,001 characters, and the limit is 5,000"]


def test_every_limit_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "inputs.md").read_text(encoding="utf-8")
    documented_limits = re.findall(r"(?m)^\|[^|]+\| ([\d,]+)", manual.partition("## Limits")[2])
    values = [value for name, value in vars(limits).items() if name != "TABLE_COPIES"]
    assert {f"{value:,}" for value in values if isinstance(value, int)} <= {*documented_limits}
