"""Separators, comments, counts and headers of delimited text."""

import numpy as np
import pandas as pd
import pytest

import khop
from tests.defaults.reading import get_graph_line, read_edges, read_nodes, write_file

EDGES = [("1", "2"), ("2", "3"), ("3", "1"), ("1", "3"), ("2", "1")]
SPACE_SEPARATED = "".join(f"{source} {target}\n" for source, target in EDGES)
COMMA_SEPARATED = SPACE_SEPARATED.replace(" ", ",")
LAYOUTS = {
    "double colons": SPACE_SEPARATED.replace(" ", "::").replace("\n", "::5::978300000\n"),
    "double colons with header": "user::item\n" + SPACE_SEPARATED.replace(" ", "::"),
    "percent comments": f"% sym unweighted\n% 5 3 3\n{SPACE_SEPARATED}",
    "percent comments without spaces": f"%sym\n%Made, by hand\n{SPACE_SEPARATED}%end here\n",
    "percent comment among commas": "%made by hand\n"
    + COMMA_SEPARATED.replace("3,1", "% a,b\n3,1"),
    "percent comment below header": "from to\n%a b\n" + SPACE_SEPARATED,
    "percent comment as wide as a row": COMMA_SEPARATED.replace("3,1", "%a,b\n3,1"),
    "row count": f"5\n{SPACE_SEPARATED}",
    "row count above commas": f"5\n{COMMA_SEPARATED}",
    "row count above header": f"5\nsource,target\n{COMMA_SEPARATED}",
    "node count": f"3\n{SPACE_SEPARATED}",
    "node and edge counts": f"3 5\n{SPACE_SEPARATED}",
    "counts above weights": "3 5\n" + SPACE_SEPARATED.replace("\n", " 0.5\n"),
    "matrix sizes": f"3 3 5\n{SPACE_SEPARATED}",
    "zlib magic": f"x^,y\n{COMMA_SEPARATED}",
    "parquet magic": f"PAR1,PAR2\n{COMMA_SEPARATED}",
    "arrow magic": f"ARROW1,ARROW2\n{COMMA_SEPARATED}",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_parsed_to_the_expected_edges(name, tmp_path):
    path = write_file(tmp_path, "edges.txt", LAYOUTS[name])
    assert read_edges(path)[:, :2].rows() == EDGES


def test_row_count_is_checked_against_all_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("khop.io.files.BLOCK_SIZE", 100)
    path = write_file(tmp_path, "edges.txt", "200\n" + SPACE_SEPARATED * 40)
    assert khop.prepare(path, out=tmp_path / "store").store.num_rows == 200


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"9\n{SPACE_SEPARATED}", "first line, '9', is not .* the number of its 5 rows"),
        (
            f"source,target\n{COMMA_SEPARATED}target,source\n{COMMA_SEPARATED}",
            "row 7: it repeats the header",
        ),
        ("source,target\n1,2,0.5\n2,3,0.1\n3,4,0.2\n4,1,0.7\n", "row 2: it has 3 cells"),
    ],
)
def test_inconsistent_layout_is_rejected(text, message, tmp_path):
    with pytest.raises(khop.DataError, match=message):
        khop.read(write_file(tmp_path, "edges.txt", text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Gene::21\tGene::52\nGene::7\tDrug::3\n", ("Gene::21", "Gene::52")),
        ("fe80::1,fe80::2\nfe80::2,fe80::3\n", ("fe80::1", "fe80::2")),
        ("%C3%A9 b\nb %C3%A9\n", ("%C3%A9", "b")),
        ("geneA geneB\ngeneC geneD\n", ("geneA", "geneB")),
        ("3 2\n2 1\n1 0\n", ("3", "2")),
        ("1::Toy Story (1995)::A|B\n2::Heat, The (1995)::C\n", ("1", "Toy Story (1995)", "A|B")),
    ],
)
def test_first_row_is_parsed_as_data(text, expected, tmp_path):
    assert read_edges(write_file(tmp_path, "edges.txt", text)).row(0) == expected


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("size", [40, 900])
def test_arrays_wrapped_over_lines_are_single_cells(separator, size, tmp_path):
    vectors = list(np.random.default_rng(0).normal(size=(40, size)))
    frame = pd.DataFrame({"id": range(40), "vector": vectors})
    frame.to_csv(path := tmp_path / "nodes.csv", index=False, sep=separator)
    assert read_nodes(path)["vector"].to_list() == list(map(str, vectors))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("smiles", ["C[C@H](O)CC |&1:1|", "CCO"]),
        ("smiles", ["C[C@H](O)CC |&1:1|", "C[C@H](O)[C@H](N)C |&1:1,3,r|"]),
        ("structure", ["C[C@H](O)CC |o1:1|", "*C |$R1;$|"]),
        ("id", ["Ann Lee", "Bob Ray"]),
    ],
)
def test_single_column_is_not_split(name, values, tmp_path):
    frame = read_nodes(write_file(tmp_path, "table.csv", "\n".join([name, *values])))
    assert frame.to_dict(as_series=False) == {name: values}


@pytest.mark.parametrize(
    "text",
    [
        '"from" "to"\n"1" "a" "b"\n"2" "b" "c"\n"3" "c" "a"\n',
        '"from","to"\n"7","a","b"\n"3","b","c"\n"9","c","a"\n',
        "from,to\n0,a,b\n1,b,c\n2,c,a\n",
        "from\tto\n1\ta\tb\n2\tb\tc\n3\tc\ta\n",
    ],
)
def test_row_names_from_r_are_an_index(text, tmp_path):
    data = khop.read(write_file(tmp_path, "edges.txt", text))
    assert data.edges.frame["from", "to"].rows() == [("a", "b"), ("b", "c"), ("c", "a")]
    assert get_graph_line(data).startswith("Graph: 3 nodes, 3 edges from 'from' to 'to'")


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Exported,today\n\nid,x,y\na,1,2\nb,2,3\n", ["id", "x", "y"]),
        ('"Report"\n"k","x"\n"a",1\n"b",2\n', ["k", "x"]),
        ("Title\n\n|id|x|\n|---|---|\n|a|1|\n|b|2|\n", ["id", "x"]),
        ('"","label"\n1,0\n2,1\n', ["1", "label"]),
        (",,x\n1,2,0.5\n3,4,0.7\n", ["1", "2", "x"]),
    ],
)
def test_header_is_distinguished_from_a_title(text, columns, tmp_path):
    frame = read_nodes(write_file(tmp_path, "nodes.csv", text))
    assert (frame.columns, frame.height) == (columns, 2)


@pytest.mark.parametrize(
    ("index_value", "columns"), [("", ["1", "id"]), ("7", ["index", "1", "id"])]
)
def test_only_a_nonempty_unnamed_first_column_is_named_index(index_value, columns, tmp_path):
    path = write_file(tmp_path, "nodes.csv", f",1,id\n{index_value},a,b\n")
    assert read_nodes(path).columns == columns


def test_repeated_header_with_an_index_column_is_dropped(tmp_path):
    text = pd.DataFrame(EDGES, columns=["source", "target"]).to_csv()
    frame = read_edges(write_file(tmp_path, "edges.csv", text * 2))
    assert frame["source", "target"].rows() == EDGES * 2


def test_column_name_is_not_interpreted_as_a_regex(tmp_path):
    rows = "".join(f"{index},{index / 7},{index % 2}\n" for index in range(1, 4))
    nodes = write_file(tmp_path, "nodes.csv", f"id,^x$,^y$\n{rows}")
    edges = write_file(tmp_path, "edges.csv", COMMA_SEPARATED)
    assert "Features, number: '^x$" in str(khop.inspect(khop.read(edges, nodes), label="^y$"))
    assert khop.prepare(edges, nodes, out=tmp_path / "store", label="^y$").store.num_nodes == 3


@pytest.mark.parametrize(
    ("text", "nodes", "edge_count"),
    [
        ("ann,bob\ncy,di\n", ["ann", "bob", "cy", "di"], 2),
        ("ann,bob\n" + "cy,di\n" * 2000 + "di,ann\n", None, 2002),
        ("mentor,pupil\ncy,di\n", ["cy", "di"], 1),
        ("mentor,pupil\nCy,Di\n", None, 1),
        ("mentor,pupil\n" + "cy,di\ndi,ed\n" * 30, None, 60),
        ("caller,callee\ncy,di\n", None, 1),
        ("user item\ncy di\n", None, 1),
        ("word,name\nword,term\nterm,noun\n", None, 2),
    ],
)
def test_first_row_is_inferred_to_be_an_edge_or_a_header(text, nodes, edge_count, tmp_path):
    data = khop.read(write_file(tmp_path, "edges.csv", text), nodes and {"id": nodes})
    assert data.edges.frame.height == edge_count
    assert get_graph_line(data).startswith("Graph: ")


def test_ambiguous_header_requires_source_and_target_options(tmp_path):
    data = khop.read(write_file(tmp_path, "edges.csv", "ann,bob\ncy,di\ned,flo\n"))
    with pytest.raises(khop.DataError, match="'ann', 'bob', could be a header or an edge"):
        khop.inspect(data)
    assert get_graph_line(data, source="ann", target="bob").startswith("Graph: 4 nodes, 2 edges")


def test_first_node_is_not_mistaken_for_a_header(tmp_path):
    edges = write_file(tmp_path, "edges.csv", "source,target\nann,bob\nbob,cy\n")
    nodes = write_file(tmp_path, "nodes.csv", "ann,oslo\nbob,rome\ncy,rome\n")
    for data in khop.read(edges, nodes), khop.prepare(edges, nodes, out=tmp_path / "store"):
        assert data.load_into_memory().nodes[0].frame.row(0) == ("ann", "oslo")
