"""Compressed files, matrices, graph files, molecule files and unsupported formats."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import torch

import khop
from tests.defaults.reading import get_graph_line, read_edges, to_bytes, write_file

CSV = b"source,target\na,b\nb,c\n"
ROWS = [("a", "b"), ("b", "c")]


def create_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def get_sorted_edges(data):
    return sorted(data.load_into_memory().edges.frame["source", "target"].rows())


COMPRESSED_FILES = {
    "edges.csv.bz2": bz2.compress(CSV),
    "edges.csv.xz": lzma.compress(CSV),
    "edges.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "frames.csv.zst": b"".join(pa.compress(s, "zstd", asbytes=True) for s in (CSV[:9], CSV[9:])),
    "edges.zip": create_zip({"data/": "", "data/a.csv": CSV, "__MACOSX/._a.csv": "", "README": ""}),
    "both.zip": create_zip({"nodes.csv": "id\na\n", "edges.csv": CSV}),
    "nested.zip": create_zip({"a.csv.gz": gzip.compress(CSV)}),
    "edges.avro.gz": gzip.compress(to_bytes(pl.read_csv(CSV).write_avro)),
    "json.zip": create_zip({"a.jsonl": pl.read_csv(CSV).write_ndjson()}),
    "edges.parquet.xz": lzma.compress(to_bytes(pl.read_csv(CSV).write_parquet)),
    "edges.xlsx.gz": gzip.compress(to_bytes(pl.read_csv(CSV).write_excel)),
}


@pytest.mark.parametrize("name", COMPRESSED_FILES)
def test_compressed_file_is_read_and_truncation_is_detected(name, tmp_path):
    path = write_file(tmp_path, name, COMPRESSED_FILES[name])
    assert read_edges(path).rows() == ROWS
    assert get_sorted_edges(khop.prepare(path, out=tmp_path / "store")) == ROWS
    with pytest.raises(khop.DataError, match="corrupt"):
        khop.read(write_file(tmp_path, name, COMPRESSED_FILES[name][:-12]))


def create_adjacency(size=30):
    """Create a directed adjacency matrix of `size` nodes whose last node is isolated."""
    matrix = (np.random.default_rng(0).random((size, size)) < 0.2).astype(int)
    matrix[-1], matrix[:, -1] = 0, 0
    return matrix


MATRIX = create_adjacency()
NAMES = [f"n{index}" for index in range(30)]
ZERO_BASED_IDS = list(map(str, range(30)))
ONE_BASED_IDS = list(map(str, range(1, 31)))
EVEN_IDS = list(map(str, range(8, 68, 2)))
LABELLED_FRAME, UNLABELLED_FRAME = pd.DataFrame(MATRIX, NAMES, NAMES), pd.DataFrame(MATRIX)
R_COLUMNS = [f"V{number}" for number in ONE_BASED_IDS]
MATRIX_FILES = {
    "both.csv": (LABELLED_FRAME.to_csv(), NAMES),
    "corner.csv": (LABELLED_FRAME.to_csv(index_label="id"), NAMES),
    "reordered.csv": (LABELLED_FRAME[NAMES[::-1]].to_csv(), NAMES),
    "columns.csv": (LABELLED_FRAME.to_csv(index=False), NAMES),
    "rows.csv": (LABELLED_FRAME.to_csv(header=False), NAMES),
    "short_header.tsv": (LABELLED_FRAME.to_csv(index_label=False, sep="\t"), NAMES),
    "none.csv": (UNLABELLED_FRAME.to_csv(index=False, header=False), ZERO_BASED_IDS),
    "numbered.csv": (UNLABELLED_FRAME.to_csv(), ZERO_BASED_IDS),
    "numbered_columns.csv": (UNLABELLED_FRAME.to_csv(index=False), ZERO_BASED_IDS),
    "even.csv": (pd.DataFrame(MATRIX, EVEN_IDS, EVEN_IDS).to_csv(), EVEN_IDS),
    "even_columns.csv": (pd.DataFrame(MATRIX, EVEN_IDS, EVEN_IDS).to_csv(index=False), EVEN_IDS),
    "from_r.csv": (pd.DataFrame(MATRIX, ONE_BASED_IDS, R_COLUMNS).to_csv(), ONE_BASED_IDS),
    "savetxt.txt": (to_bytes(lambda file: np.savetxt(file, MATRIX * 0.25)), ZERO_BASED_IDS),
    "both.parquet": (LABELLED_FRAME.to_parquet(), NAMES),
    "both.xlsx": (to_bytes(LABELLED_FRAME.to_excel), NAMES),
    "sparse.mtx": (to_bytes(scipy.io.mmwrite, a=scipy.sparse.coo_array(MATRIX)), ONE_BASED_IDS),
    "dense.mtx.gz": (gzip.compress(to_bytes(scipy.io.mmwrite, a=MATRIX)), ONE_BASED_IDS),
}


def get_expected_edges(ids):
    return sorted((ids[row], ids[column]) for row, column in np.argwhere(MATRIX))


@pytest.mark.parametrize("name", MATRIX_FILES)
def test_adjacency_matrix_is_converted_to_edges(name, tmp_path):
    content, ids = MATRIX_FILES[name]
    data = khop.read(write_file(tmp_path, name, content))
    assert get_sorted_edges(data) == get_expected_edges(ids)
    assert get_graph_line(data).startswith("Graph: 30 nodes")


def test_adjacency_matrix_as_a_frame_and_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("khop.io.files.BLOCK_SIZE", 500)
    store = khop.prepare(
        write_file(tmp_path, "a.csv", LABELLED_FRAME.to_csv()), out=tmp_path / "store"
    )
    assert (
        get_sorted_edges(store)
        == get_sorted_edges(khop.read(LABELLED_FRAME))
        == get_expected_edges(NAMES)
    )
    assert store.store.num_nodes == 30


@pytest.mark.parametrize("name", ["none.csv", "sparse.mtx"])
@pytest.mark.parametrize("ids", [ZERO_BASED_IDS, ONE_BASED_IDS])
def test_unnamed_nodes_are_numbered_as_in_the_node_table(name, ids, tmp_path):
    data = khop.read(write_file(tmp_path, name, MATRIX_FILES[name][0]), {"node": ids[::-1]})
    assert get_sorted_edges(data) == get_expected_edges(ids)


def test_symmetric_matrix_market_file_has_both_directions(tmp_path):
    text = "%%MatrixMarket matrix coordinate real symmetric\n% note\n3 3 1\n2 1 0.5"
    frame = read_edges(write_file(tmp_path, "a.mtx", text))
    assert sorted(frame.rows()) == [("1", "2", 0.5), ("2", "1", 0.5)]


def test_rectangular_matrix_market_file_has_two_node_types(tmp_path):
    text = "%%MatrixMarket matrix coordinate pattern general\n2 3 2\n1 1\n2 3\n"
    data = khop.read(write_file(tmp_path, "a.mtx", text))
    assert (get_sorted_edges(data), data.nodes) == (
        [("row 1", "column 1"), ("row 2", "column 3")],
        (),
    )


def test_square_edge_list_is_not_a_matrix(tmp_path):
    frame = read_edges(write_file(tmp_path, "edges.txt", "1 2 5\n2 3 1\n3 1 2\n"))
    assert frame.row(0) == ("1", "2", "5")


def test_rectangular_binary_matrix_is_rejected(tmp_path):
    with pytest.raises(khop.DataError, match="matrix of 0 and 1"):
        khop.read(write_file(tmp_path, "a.csv", LABELLED_FRAME.iloc[:, :20].to_csv()))


def create_graph():
    graph = nx.DiGraph([("ann", "Bo Li", {"weight": 2.0}), ("Bo Li", "Zoë", {"weight": 0.5})])
    graph.add_node("isolated")
    nx.set_node_attributes(graph, {"ann": "x", "Bo Li": "y", "Zoë": "x", "isolated": "y"}, "club")
    return graph


@pytest.mark.parametrize("suffix", ["gml", "gexf", "net", "graphml", "xml", "gml.bz2", "json"])
def test_graph_file_provides_nodes_and_attributes(suffix, tmp_path):
    writers = {"gml": nx.write_gml, "gexf": nx.write_gexf, "net": nx.write_pajek}
    path = tmp_path / f"graph.{suffix}"
    if suffix == "json":
        path.write_text(json.dumps(nx.node_link_data(create_graph(), edges="links")))
    else:
        writers.get(suffix.partition(".")[0], nx.write_graphml)(create_graph(), path)
    data = khop.read(path)
    expected = [("ann", "Bo Li", 2.0), ("Bo Li", "Zoë", 0.5)]
    assert data.edges.frame["source", "target", "weight"].rows() == expected
    assert set(data.nodes[0].columns) == {"id", "club"}
    assert data.nodes[0].frame["id", "club"].rows() == [*create_graph().nodes(data="club")]


def create_graphml(body):
    return f'<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{body}</graphml>'


def create_graph_element(first, second, inner=""):
    return (
        f'<graph edgedefault="undirected"><node id="{first}">{inner}</node><node id="{second}"/>'
        f'<edge source="{first}" target="{second}"/></graph>'
    )


GRAPH_FILES = {
    "several.graphml": create_graphml(create_graph_element(1, 2) + create_graph_element(3, 4)),
    "nested.graphml": create_graphml(create_graph_element(1, 2, create_graph_element(3, 4))),
    "unlisted.net": "% note\n*Vertices 4\n*Arcs\n1 2\n\n*Edges\n3 4 2\n",
    "lists.net": '*Vertices 4\n1 "a"\n2 "a"\n*Arcslist\n1 2\n*Edgeslist :2 "likes"\n3 4\n',
    "from_zero.net": '*Vertices 4\n0 1\n1 2\n2 "3" 0 0 box c d\'or\n3 4\n*Edges\n0 1\n2 3\n',
    "matrix.net": "*Vertices 4\n*Matrix\n0 0.5 0 0\n0 0 0 0\n0 0 0 1\n0 0 0 0\n",
    "unlabelled.gml": 'Creator "x"\ngraph\n[\n'
    + "".join(f"node [ id {number} ]\n" for number in range(1, 5))
    + "edge [ source 1 target 2 ]\n" * 2
    + "edge [ source 3 target 4 ]\n]\n",
}


@pytest.mark.parametrize("name", GRAPH_FILES)
def test_every_edge_of_a_graph_file_is_read(name, tmp_path):
    data = khop.read(write_file(tmp_path, name, GRAPH_FILES[name]))
    assert set(get_sorted_edges(data)) == {("1", "2"), ("3", "4")}
    assert sorted(data.nodes[0].frame["id"]) == ["1", "2", "3", "4"]


def test_n_triples_are_read_as_edges_with_relations(tmp_path):
    text = '# note\n<x:a> <x:knows> _:b .\n_:b <x:name> "Bo, \\u00e9"@en .\n'
    data = khop.read(write_file(tmp_path, "facts.nt", text))
    assert data.edges.frame.rows() == [("x:a", "x:knows", "_:b"), ("_:b", "x:name", '"Bo, é"@en')]
    line = get_graph_line(data, relation="relation")
    assert line.startswith("Graph: 3 nodes, 2 edges from 'source' to 'target'")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CCO m1\nCCN m2\n", {"smiles": ["CCO", "CCN"], "name": ["m1", "m2"]}),
        ("CCO\nCCN\n", {"smiles": ["CCO", "CCN"]}),
        ("CCO ethyl alcohol\nCCN\n", {"smiles": ["CCO", "CCN"], "name": ["ethyl alcohol", None]}),
        ("C[C@H](O)CC |&1:1,r|\ta b\n", {"smiles": ["C[C@H](O)CC |&1:1,r|"], "name": ["a b"]}),
        ("SMILES Name y\nCCO m1 0.5\n", {"SMILES": ["CCO"], "Name": ["m1"], "y": ["0.5"]}),
        ("CCO m1 0.5\n", {"smiles": ["CCO"], "name": ["m1"], "3": ["0.5"]}),
        ("CCO 0.5\n", {"smiles": ["CCO"], "2": ["0.5"]}),
    ],
)
def test_smiles_file_gives_expected_columns(text, expected, tmp_path):
    data = khop.read(graphs=write_file(tmp_path, "molecules.smi", text))
    assert data.tables["graphs"].frame.to_dict(as_series=False) == expected


def test_model_fitted_on_an_sdf_file_predicts_a_smiles_file(tmp_path):
    chem = pytest.importorskip("rdkit.Chem")
    smiles = [*("C" * size + "O" for size in range(1, 19)), "CC[C@H](C)O", "CC(C)(C)(C)C"]
    with chem.SDWriter(path := tmp_path / "molecules.sdf") as writer:
        for index, text in enumerate(smiles):
            molecule = chem.MolFromSmiles(text, sanitize=index < 19)
            molecule.SetProp("_Name", f"m{index}")
            molecule.SetProp("y", str(index / 7))
            writer.write(molecule)
    data = khop.read(graphs=path)
    expected = [(text, f"m{index}", str(index / 7)) for index, text in enumerate(smiles)]
    assert data.tables["graphs"].frame.rows() == expected
    model = khop.GraphPredictor(label="y", model="gin", epochs=1).fit(data)
    actual = model.predict(khop.read(graphs=write_file(tmp_path, "new.smi", "CO m0\nCCO m1\n")))
    assert actual["smiles"].to_list() == ["CO", "CCO"]
    expected = model.predict(data)["y_predicted"][:2].to_list()
    assert actual["y_predicted"].to_list() == pytest.approx(expected)


def create_sqlite():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table edges (source, target)")
        return connection.serialize()


def create_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("edges.csv"))
    return buffer.getvalue()


UNREADABLE_FILES = {
    "SQLite database": create_sqlite(),
    "DuckDB database": b"\xb7" * 8 + b"DUCK@" + bytes(99),
    "Python pickle": pickle.dumps(pd.DataFrame(ROWS)),
    "NumPy array": to_bytes(np.save, arr=MATRIX),
    "NumPy .npz archive": to_bytes(np.savez, edges=MATRIX),
    "PyTorch checkpoint": to_bytes(lambda file: torch.save(torch.ones(2), file)),
    "HDF5 file": b"\x89HDF\r\n\x1a\n" + bytes(99),
    "R data file": gzip.compress(b"X\n\0\0\0\3\0\4\3\1"),
    "MATLAB file": to_bytes(scipy.io.savemat, mdict={"a": MATRIX}),
    "tar archive": create_tar(),
    "HTML page": LABELLED_FRAME.to_html(),
    "not plain text": np.random.default_rng(0).bytes(5000),
    "zip archive of 2 files": create_zip({"a.csv": CSV, "b.csv": CSV}),
    "more than one has a node '1'": create_graphml(create_graph_element(1, 2) * 2),
    "not valid Matrix Market": MATRIX_FILES["sparse.mtx"][0][:-50],
    "not GML": "graph [\n node [ id 1 ",
}


@pytest.mark.parametrize("cause", UNREADABLE_FILES)
def test_unreadable_file_error_reports_the_cause(cause, tmp_path):
    with pytest.raises(khop.DataError, match=f"data cannot be read: .*{cause}"):
        khop.read(write_file(tmp_path, "data", UNREADABLE_FILES[cause]))
