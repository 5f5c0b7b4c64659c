"""Reading workbooks, Parquet, Arrow, JSON and data frames preserves their values."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from pyarrow import feather, parquet

import khop
from tests.defaults.reading import read_edges, read_nodes, write_file


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1.5e-10, "-", 2.123456789012345], ["1.5e-10", "-", "2.123456789012345"]),
        ([1, "NA", 123456789012345], ["1", "NA", "123456789012345"]),
        (["NA", "None", "x"], ["NA", "None", "x"]),
        ([1.5, "#NAME?", 3], [1.5, None, 3]),
        ([timedelta(1.5), None, timedelta(0.25)], [timedelta(1.5), None, timedelta(0.25)]),
        ([timedelta(1.5), "-", timedelta(seconds=61)], ["36:00:00", "-", "0:01:01"]),
        ([True, "NA", False], ["true", "NA", "false"]),
    ],
)
def test_workbook_cell_values_are_preserved(cells, expected, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "nodes.xlsx") as book:
        sheet, duration = book.add_worksheet(), book.add_format({"num_format": "[h]:mm:ss"})
        sheet.write_row(0, 0, ["id", "value"])
        sheet.write_column(1, 0, ["a", "b", "c"])
        for row, cell in enumerate(cells, 1):
            if cell == "#NAME?":
                sheet.write_formula(row, 1, "=unknown()", None, cell)
            elif isinstance(cell, timedelta):
                sheet.write_number(row, 1, cell / timedelta(1), duration)
            else:
                sheet.write(row, 1, cell)
    assert read_nodes(path)["value"].to_list() == expected


UTC_PLUS_0530 = timezone(timedelta(hours=5, minutes=30))
ARROW_COLUMNS = {
    "offset": (
        pa.array([datetime(2024, 1, 1, 5, 30, tzinfo=UTC_PLUS_0530)]),
        datetime(2024, 1, 1, tzinfo=UTC),
    ),
    "json": (pa.array(['{"a": 1}'], pa.json_()), '{"a": 1}'),
    "decimal": (pa.array([Decimal("0.15")], pa.decimal128(38, 38)), 0.15),
    "integer decimal": (pa.array([Decimal(2**60 + 1)], pa.decimal128(38, 9)), 2**60 + 1),
    "wide decimal": (pa.array([Decimal("1.5")], pa.decimal256(76, 38)), 1.5),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2))), [1.0, 1.0]),
}


@pytest.mark.parametrize("name", ARROW_COLUMNS)
def test_arrow_dtype_is_converted(name, tmp_path):
    values, expected = ARROW_COLUMNS[name]
    table = pa.table({"source": ["a"], "target": ["b"], "value": values})
    parquet.write_table(table, tmp_path / "edges.parquet")
    feather.write_feather(table, tmp_path / "edges.feather")
    for source in table, tmp_path / "edges.parquet", tmp_path / "edges.feather":
        assert read_edges(source)["value"].to_list() == [expected]
    store = khop.prepare(tmp_path / "edges.parquet", out=tmp_path / "store")
    assert store.load_into_memory().edges.frame["value"].to_list() == [expected]


def test_pandas_types_in_parquet_equal_the_frame(tmp_path):
    frequencies = "Y", "Y-JUN", "Q", "Q-NOV", "M", "W", "W-WED", "D", "h", "min", "s", "ms"
    frame = pd.DataFrame(
        {f"every {f}": pd.PeriodIndex(["2024-05-17 10:30", None], freq=f) for f in frequencies}
    )
    frame["band"] = pd.interval_range(0, 2)
    frame["range"] = pd.interval_range(0.5, 2.5, closed="left")
    frame["time"] = pd.date_range("2024", periods=2, tz=UTC_PLUS_0530)
    frame.to_parquet(path := tmp_path / "nodes.parquet")
    assert read_nodes(path).rows() == read_nodes(frame).rows()


def test_missing_category_in_feather_is_read_as_null(tmp_path):
    frame = pd.DataFrame({"id": [1, 2], "color": pd.Categorical(["red", None])})
    frame.to_feather(path := tmp_path / "nodes.feather")
    assert read_nodes(path).rows() == [(1, "red"), (2, None)]


NODES = pd.DataFrame({"id": [*"abcdef"], "x": np.arange(6) / 7, "label": [*"yyynnn"]})
EDGES = pd.DataFrame({"source": [*"abcdef"], "target": [*"bcdefa"]})
WRITERS = {
    "nodes.parquet": pd.DataFrame.to_parquet,
    "nodes.feather": pd.DataFrame.to_feather,
    "nodes.xlsx": pd.DataFrame.to_excel,
    "nodes.csv": pd.DataFrame.to_csv,
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("columns", "index", "split", "table", "records")
    },
}


@pytest.mark.parametrize("name", ["frame", *WRITERS])
@pytest.mark.parametrize("index", [[9, 4, 7, 1, 0, 3], range(3, 9), [*"uvwxyz"]], ids=str)
def test_unnamed_index_is_not_a_feature(name, index, tmp_path):
    source = frame = NODES.set_axis(index)
    if name in WRITERS:
        WRITERS[name](frame, source := tmp_path / name)
    data = khop.read(EDGES, source)
    assert data.nodes[0].frame["id", "label"].rows() == [*zip("abcdef", "yyynnn", strict=True)]
    lines = str(khop.inspect(data, label="label")).split("\n")
    assert [line for line in lines if line.startswith("Features")] == ["Features, number: 'x'"]


@pytest.mark.parametrize("name", ["nodes.parquet", "nodes.feather"])
@pytest.mark.parametrize("index", [pd.RangeIndex(6, name="key"), pd.Index([*"uvwxyz"], name="key")])
def test_named_index_is_the_first_column(name, index, tmp_path):
    frame = NODES.drop(columns="id").set_axis(index)
    WRITERS[name](frame, tmp_path / name)
    assert read_nodes(tmp_path / name).equals(read_nodes(frame))


def test_json_keyed_by_id_is_not_transposed(tmp_path):
    text = NODES.set_index("id")[["x"]].assign(y=1.5).to_json(orient="index")
    assert read_nodes(write_file(tmp_path, "nodes.json", text)).columns == ["id", "x", "y"]


NO_PYARROW_SCRIPT = """
import sys
sys.modules["pyarrow"] = None
import numpy as np, pandas as pd, khop
frame = pd.DataFrame({
    "id": ["a", None], "kind": pd.Categorical(["x", None]), "size": pd.array([1, None]),
    "flag": pd.array([True, None]), "vector": [np.array([0.5, 1.0]), None],
    "time": pd.to_datetime(["2024-01-01T05:30+05:30", None]), "x": [np.nan, 0.5],
})
first, second = khop.read(nodes=frame).nodes[0].frame.rows()
assert first[:5] == ("a", "x", 1, True, [0.5, 1.0]), first
assert first[5].timestamp() == 1704067200 and second == (*[None] * 6, 0.5), (first, second)
"""


def test_pandas_frame_is_read_without_pyarrow():
    result = subprocess.run(
        [sys.executable, "-c", NO_PYARROW_SCRIPT], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
