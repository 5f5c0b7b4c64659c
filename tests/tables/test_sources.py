"""Every serialization of a table gives the same encoding, or an error that names the cause."""

import gzip
import json
from datetime import date, datetime

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from khop import DataError, read
from tests.defaults.reading import to_bytes

NODES = pl.DataFrame(
    {
        "id": ["007", "7", "NA", "Zoë", "#tag", "x"],
        "price": [1234.5, -2.25, None, 12000.0, 0.125, 7.0],
        "joined": [
            date(2024, month, day) for month, day in zip(range(1, 7), range(9, 30, 4), strict=True)
        ],
        "city": ["Köln", "Paris, TX", "Köln", "Köln", None, "Paris, TX"],
        "member": [True, False, True, True, False, False],
        "split": ["train", "train", "val", "test", "train", None],
        "label": ["café", "tea", "café", "tea", None, "tea"],
    }
)
EDGES = pl.DataFrame({"source": ["007", "7", "NA", "Zoë"], "target": ["7", "NA", "Zoë", "#tag"]})
CSV = NODES.write_csv()
HEADER, _, BODY = CSV.partition("\n")


def format_csv(separator=",", **columns):
    return NODES.with_columns(**{k: pl.Series(v) for k, v in columns.items()}).write_csv(
        separator=separator
    )


def format_dates(date_format):
    return NODES.write_csv(date_format=date_format)


def write_workbook(buffer):
    with xlsxwriter.Workbook(buffer) as book:
        book.add_worksheet("About").write("A1", "Exported today")
        book.add_worksheet("Members").write("B2", "Our members")
        NODES.write_excel(book, "Members", position="B4")


NODE_FILES = {
    "clean.csv": CSV,
    "a[1] (copy).CSV": CSV,
    "tabs.tsv": NODES.write_csv(separator="\t"),
    "pipes.txt": NODES.write_csv(separator="|"),
    "compressed.csv.gz": gzip.compress(CSV.encode()),
    "table.parquet": to_bytes(NODES.write_parquet),
    "table.arrow": to_bytes(NODES.write_ipc),
    "stream.arrows": to_bytes(NODES.write_ipc_stream),
    "lines.jsonl": NODES.write_ndjson(),
    "lines.json": NODES.write_ndjson(),
    "python_nan.jsonl": NODES.write_ndjson().replace('"price":null', '"price":NaN'),
    "array.jsonl": NODES.write_json(),
    "records.json": NODES.write_json(),
    "keyed.json": json.dumps(
        NODES.rows_by_key("id", named=True, unique=True), default=str, indent=1
    ),
    "plain.xlsx": to_bytes(NODES.write_excel),
    "titled.xlsx": to_bytes(write_workbook),
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "utf16.txt": NODES.write_csv(separator="\t", line_terminator="\r\n").encode("utf-16"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no_last_newline.csv": CSV.rstrip(),
    "quoted.csv": NODES.write_csv(quote_style="always"),
    "spaces.csv": CSV.replace(",", ", ").replace(",  TX", ", TX").replace("\n", " \n"),
    "blank_rows.csv": f"\n{HEADER}\n\n{BODY}   \n,,,,,,\n\n",
    "trailing_separator.csv": CSV.replace("\n", ",\n"),
    "title.csv": f"Members of the club\n\n{CSV}",
    "padded_title.csv": f"Members,,,,,,\nExported,2024-01-01,,,,,\n,,,,,,\n{CSV}",
    "comments.csv": f"# Members, 2024\n{CSV}# The end\n",
    "separator_hint.csv": "sep=;\n" + NODES.write_csv(separator=";"),
    "concatenated.csv": NODES[:3].write_csv() + NODES[3:].write_csv(),
    "uppercase_header.csv": f"{HEADER.upper()}\n{BODY}",
    "split_aliases.csv": format_csv(split=["Train", "TRAINING", "Valid", "Test", " train", "NA"]),
    "validation.csv": CSV.replace(",val,", ",validation,"),
    "yes_no.csv": format_csv(member=["Yes", "no", "YES", "y", "N", "No"]),
    "decimal_comma.csv": NODES.write_csv(separator=";", decimal_comma=True),
    "thousands.csv": format_csv(price=["1,234.5", "-2.25", "n/a", "12,000", ".125", "7"]),
    "dot_thousands_separator.csv": format_csv(
        ";", price=["1.234,5", "-2,25", "NULL", "12.000", "0,125", "7"]
    ),
    "thin_spaces.csv": format_csv(
        ";", price=["1\u202f234,5", "−2,25", "-", "12 000", "0,125", "7"]
    ),
    "currency.csv": format_csv(price=["$1,234.50", "($2.25)", "#N/A", "$12,000", "$0.125", "7"]),
    "day_first.csv": format_dates("%d/%m/%Y"),
    "month_first.csv": format_dates("%-m/%-d/%y"),
    "dots.csv": format_dates("%d.%m.%Y"),
    "month_name.csv": format_csv(joined=NODES["joined"].dt.to_string("%B %-d, %Y")),
    "short_month.csv": format_dates("%d-%b-%y"),
    "midnight.csv": format_dates("%Y/%m/%d 12:00 AM"),
    "utc_offset.csv": format_dates("%Y-%m-%dT02:30:00+02:30"),
}
FRAMES = {
    "lazy": NODES.lazy(),
    "arrow": NODES.to_arrow(),
    "pandas": NODES.to_pandas(),
    "pandas objects": NODES.to_pandas().astype(object),
    "pandas index": NODES.to_pandas().set_index("id"),
    "categorical": NODES.cast(dict.fromkeys(("id", "city", "split", "label"), pl.Categorical)),
}
EDGE_FILES = {
    "spaces.txt": "007 7\n7 NA\nNA Zoë\nZoë #tag\n",
    "snap.txt": "# A graph\n# From\tTo\n007\t7\n7\tNA\nNA\tZoë\nZoë\t#tag\n",
    "aligned.txt": "#made by hand\n 007   7\n7\tNA  # odd\n\n# more\nNA  Zoë \nZoë #tag",
    "no_header.csv": EDGES.write_csv(include_header=False),
    "other_names.csv": EDGES.rename({"source": "caller", "target": "callee"}).write_csv(),
    "pandas_index.csv": EDGES.to_pandas().set_axis(["a", "b"], axis=1).to_csv(),
    "standard_names.csv": EDGES.select(kind=pl.lit("x"), To="target", From="source").write_csv(),
    "export_details.csv": "Exported,today\nBy,script\n\n" + EDGES.write_csv(),
    "column_groups.csv": "Ends,,Other\n" + EDGES.with_columns(w=1).write_csv(),
    "markdown.txt": "|from|to|\n|---|---|\n" + "".join(f"|{a}|{b}|\n" for a, b in EDGES.rows()),
    "numbered.txt": "user1 user2\n" + EDGES.write_csv(separator=" ", include_header=False),
    "mail.csv": EDGES.select(day=1, sender="source", recipient="target").write_csv(),
    "payments.csv": EDGES.select(from_user="source", sum=5, to_user="target").write_csv(),
    "duplicates.csv": pl.concat([EDGES.reverse(), EDGES]).write_csv(),
}


def summarize_encoding(dataset):
    (target,) = dataset.examples.targets
    return {
        "ids": dataset.graph.nodes.ids[:].to_list(),
        "edges": (
            dataset.graph.edges.graph.source.tolist(),
            dataset.graph.edges.graph.target.tolist(),
        ),
        "features": dataset.graph.nodes.features.dense.tolist(),
        "labels": target.label.inverse_transform(target.values).to_list(),
        "split": dataset.examples.split.to_series().to_list(),
    }


@pytest.fixture
def assert_matches_reference(fit_dataset, transform_dataset):
    def assert_matches_reference(edges, nodes):
        reference = fit_dataset(EDGES, NODES, label="label", directed=True)
        fitted = fit_dataset(edges, nodes, label="label", directed=True)
        for dataset in fitted, transform_dataset(reference, edges, nodes):
            assert summarize_encoding(dataset) == summarize_encoding(reference)

    return assert_matches_reference


def test_reference_table_encoding(fit_dataset):
    dataset = fit_dataset(EDGES, NODES, label="label", directed=True)
    summary = summarize_encoding(dataset)
    assert summary["ids"] == NODES["id"].to_list()
    assert summary["edges"] == ([0, 1, 2, 3], [1, 2, 3, 4])
    assert summary["labels"] == NODES["label"].to_list()
    kinds = [encoder.name for encoder in dataset.schema.node_encoder.encoders]
    assert kinds == ["number", "date", "category", "boolean"]


@pytest.mark.parametrize("name", NODE_FILES)
def test_node_file_matches_reference(name, save, assert_matches_reference):
    assert_matches_reference(EDGES, save(name, NODE_FILES[name]))


@pytest.mark.parametrize("name", FRAMES)
def test_frame_matches_reference(name, assert_matches_reference):
    assert_matches_reference(EDGES, FRAMES[name])


@pytest.mark.parametrize("name", EDGE_FILES)
def test_edge_file_matches_reference(name, save, assert_matches_reference):
    assert_matches_reference(save(name, EDGE_FILES[name]), NODES)


@pytest.mark.parametrize(
    ("text", "columns", "row_count"),
    [
        ("1,2\n3,4\n", ["1", "2"], 2),
        ("root,1\n1,2\n", ["1", "2"], 2),
        ("u1,p7\nu2,p9\n", ["1", "2"], 2),
        ("ann bob\ncy di\n", ["1", "2"], 2),
        ("from to\ncy di\n", ["from", "to"], 1),
        ("u v\n1 2\n", ["u", "v"], 1),
        ("id_1,id_2\nann,bob\n", ["id_1", "id_2"], 1),
        ("mail,size,spam\na,1,spam\nb,2,ham\n", ["mail", "size", "spam"], 2),
        ("land,2021,2022,2023\na,1,5,2\n", ["land", "2021", "2022", "2023"], 1),
        (",0,1,2\na,1,5,2\n", ["index", "0", "1", "2"], 1),
        ('id,size\na,5" wide\nb,6" wide\nc,"x\n\ny"\n', ["id", "size"], 3),
        ("id,note\n1,the 'big' one\n2,x\n", ["id", "note"], 2),
        ("1;2,5\n2;3,5\n", ["1", "2"], 2),
        ("user,tags\n" + "".join(f"u{i},a|b|c|d\n" for i in range(40)), ["user", "tags"], 40),
        ("user,tags\n" + "".join(f"u{i},a;b;c;d\n" for i in range(40)), ["user", "tags"], 40),
        ("# FromNodeId\tToNodeId\nann\tbob\ncy\tdi\n", ["1", "2"], 2),
        ("id,*\na,1\n,\n", ["id", "*"], 1),
        ("id\na\n\nb\n", ["id"], 2),
    ],
)
def test_header_detection_gives_expected_columns_and_row_count(text, columns, row_count, save):
    table = read(save("t.csv", text)).edges
    assert (table.columns, table.frame.height) == (columns, row_count)


def test_first_edge_is_not_mistaken_for_a_header(save):
    edges = save("e.csv", "ann,bob\ncy,di\n")
    assert read(edges, {"id": ["ann", "bob", "cy", "di"]}).edges.frame.row(0) == ("ann", "bob")
    long_file = save("long.csv", "ann,bob\n" + "cy,di\n" * 2000 + "bob,ann\n")
    assert read(long_file).edges.frame.height == 2002


def test_pandas_sparse_period_and_interval_dtypes_are_converted():
    frame = pd.DataFrame(
        {
            "count": pd.arrays.SparseArray([0.0, 1.5]),
            "month": pd.period_range("2024-01", periods=2, freq="M"),
            "band": pd.cut([1, 3], [0, 2, 4]),
        }
    )
    assert read(frame).edges.frame.row(1) == (1.5, datetime(2024, 2, 1), "(2, 4]")


def test_non_ascii_byte_in_the_last_row_determines_the_encoding(save):
    text = "id,name\n" + "a,b\n" * 20_000 + "c,Zoë’s €\n"
    for encoding in "utf-8", "cp1252":
        assert read(save("t.csv", text.encode(encoding))).edges.frame[-1, 1] == "Zoë’s €"


def test_utf8_symbols_are_decoded_as_utf8(save):
    cell = "№℃㎡👩‍💻✅§¶Ã"
    assert read(save("t.csv", f"id,name\na,{cell}\n")).edges.frame[0, 1] == cell


def test_edges_and_nodes_are_read_from_sheets_of_one_workbook(save, assert_matches_reference):
    def write_sheets(buffer):
        with xlsxwriter.Workbook(buffer) as book:
            NODES.write_excel(book, "Nodes")
            EDGES.write_excel(book, "Edges")

    path = save("graph.xlsx", to_bytes(write_sheets))
    assert_matches_reference(path, path)


def test_mixed_pandas_objects_become_text():
    frame = pd.DataFrame({"source": [1, "a"], "target": [2, 3]})
    assert read(frame).edges.frame["source"].to_list() == ["1", "a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "t.csv cannot be read: it is empty"),
        ("t.csv", "\n \n# nothing\n", "it is empty"),
        ("t.jsonl", "", "it is empty"),
        ("t.json", "{}", "it is empty"),
        ("t.csv", "a,b\n1,2\n3\n4,5\n", "t.csv, row 3: it has 1 cell, where the header has 2"),
        ("t.csv", "a,b\n1,2\n\n3,4,5\n6,7\n", "row 4: it has 3 cells"),
        ("t.csv", "a,b,c\n1,2,\n3,\n4,5,6\n", "row 3: it has 2 cells"),
        ("t.csv", "a,b\n1,2,3\n4,5,6\n", "row 2: it has 3 cells"),
        ("t.csv", "a,b\n" + "1,2\n" * 5000 + "3\n", "row 5002: it has 1 cell"),
        ("t.txt", "1 2\n3\n4 5\n", "row 2: it has 1 cell, where the first row has 2"),
        ("t.csv", 'a,b\n1,"x\n2,y\n', "line 2: a quoted cell"),
        ("t.csv", "id,a,a\n1,2,3\n", "2 columns are named 'a'"),
        ("t.csv", b"a,b\n\x81\xe9,1\n", "Save it as UTF-8"),
        ("t.csv", b"\x00\x01\x02", "not plain text"),
        ("t.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-20], "t.csv.gz cannot be read"),
        ("t.parquet", to_bytes(NODES.write_parquet)[:-20], "t.parquet cannot be read"),
        ("t.xlsx", to_bytes(NODES.write_excel)[:-200], "corrupt"),
        ("t.jsonl", '{"a": 1}\n{"a": }\n', "line 2 is not JSON"),
        ("t.json", '{"a": 1, "a": 1}', "'a' is repeated"),
        ("t.mtx", "%%MatrixMarket matrix\n2 2 1\n1 2 5\n", "Matrix Market"),
        ("t.json", "[1, 2]", "not objects"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_file_raises_data_error(name, content, message, save):
    with pytest.raises(DataError, match=message):
        read(save(name, content))


@pytest.mark.parametrize(("source", "message"), [("absent.csv", "No such file"), (3, "a frame")])
def test_invalid_source_raises(source, message):
    with pytest.raises(DataError, match=message):
        read(source)
