import pickle
import subprocess
import sys

import pytest

from khop import DataError, KhopError, NodePredictor, read
from khop.data.loading import check_labels

EDGES = {"when": [1, 2], "buyer": ["a", "b"], "seller": ["b", "c"]}
NODES = {
    "id": ["a", "b", "c"],
    "age": [30, 41, 52],
    "churned": ["y", "n", "y"],
    "Split": ["train"] * 3,
}
COLUMN_OPTIONS = {"source": "buyer", "target": "seller", "label": "churned"}


def test_saved_roles_apply_to_new_tables(fit_dataset, transform_dataset):
    dataset = fit_dataset(EDGES, NODES, **COLUMN_OPTIONS)
    new = transform_dataset(dataset, dict(reversed(EDGES.items())), {"extra": [1, 2, 3]} | NODES)
    assert new.graph.edges.graph.source.equal(dataset.graph.edges.graph.source)
    assert new.graph.nodes.features.dense_columns == ["age"]
    assert "ignored 'when'" in dataset.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "chruned"}, "no column 'chruned' for --label. Did you mean 'churned'"),
        ({"ignore": ["agee"]}, "Did you mean 'age'"),
        ({"weight": "w"}, "edges: there is no column 'w' for --weight"),
        ({"features": "churned"}, "'churned' is a label"),
        ({"features": "split"}, "'Split' is the split"),
        ({"label": "id"}, "'id' is the id"),
        ({"target": "buyer"}, "both name 'buyer'"),
        ({"task": "regression"}, "Choose classify"),
    ],
)
def test_invalid_roles_are_rejected(options, message, fit_dataset):
    with pytest.raises(KhopError, match=message):
        fit_dataset(EDGES, NODES, **COLUMN_OPTIONS | options)


def test_a_column_in_two_tables_is_rejected(fit_dataset):
    with pytest.raises(DataError, match=r"nodes\[1\], column 'churned': nodes\[0\] has it too"):
        fit_dataset(EDGES, [NODES, {"id": ["a"], "churned": ["n"]}], **COLUMN_OPTIONS)


def test_label_is_inferred_only_from_a_single_candidate(fit_dataset):
    endpoints = {"source": "buyer", "target": "seller"}
    assert fit_dataset(EDGES, NODES, ignore="age", **endpoints).schema.labels[0].name == "churned"
    with pytest.raises(DataError, match="--label: one of 'age', 'churned'"):
        check_labels(fit_dataset(EDGES, NODES, **endpoints), read(EDGES, NODES))


@pytest.mark.parametrize("missing_column", ["age", "buyer"])
def test_a_column_absent_at_prediction_is_an_error(missing_column, fit_dataset, transform_dataset):
    tables = ({k: v for k, v in table.items() if k != missing_column} for table in (EDGES, NODES))
    with pytest.raises(DataError, match=f"no column '{missing_column}' that the model needs"):
        transform_dataset(fit_dataset(EDGES, NODES, **COLUMN_OPTIONS), *tables)


def test_labels_are_encoded_lazily_at_prediction(fit_dataset, transform_dataset):
    fitted = fit_dataset(EDGES, NODES, **COLUMN_OPTIONS)
    for dataset in fitted, transform_dataset(fitted, EDGES, NODES):
        (target,) = pickle.loads(pickle.dumps(dataset)).examples.targets
        assert target.values.tolist() == [1, 0, 1]
    invalid = NODES | {"Split": ["train", "trian", "test"]}
    dataset = transform_dataset(fitted, EDGES, invalid)
    with pytest.raises(DataError, match="'trian' is not train, val or test"):
        dataset.load_examples()
    with pytest.raises(DataError, match="'trian' is not train, val or test"):
        fit_dataset(EDGES, invalid, **COLUMN_OPTIONS)


def test_a_single_class_is_an_error(fit_dataset):
    nodes = NODES | {"churned": ["y", None, "y"]}
    with pytest.raises(DataError, match="every training and validation label is 'y'"):
        check_labels(fit_dataset(EDGES, nodes, **COLUMN_OPTIONS), read(EDGES, nodes))


def test_inspecting_csv_files_imports_no_heavy_dependency(save):
    edges, nodes = save("e.csv", "a,b\n1,2\n"), save("n.csv", "id,x,y\n1,0.5,a\n2,3,b\n")
    script = (
        "import sys, khop;"
        f"khop.inspect(khop.read({edges!r}, {nodes!r}), label='y').describe(brief=True);"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sklearn", "pandas", "clevercsv", "scipy.special"} & set(loaded)


@pytest.mark.parametrize(
    ("files", "label", "num_nodes", "num_edges", "num_classes", "num_features"),
    [
        ("cora edges.csv nodes.csv.gz", "label", 2708, 5278, 7, 1432),
        ("amazon_photo edges.csv nodes.parquet", "label", 7650, 119_081, 8, 745),
        ("tolokers edges.csv.gz nodes.csv.gz", "label", 11_758, 519_000, 2, 10),
        ("minesweeper edges.csv nodes.csv.gz", "label", 10_000, 39_402, 2, 7),
        ("pubmed_no_features edges.csv nodes.csv", (), 19_717, 44_324, 3, 0),
        ("wiki edges.txt labels.txt", (), 2405, 12_761, 17, 0),
        ("email_eu_core edges.txt labels.txt", (), 1005, 16_706, 42, 0),
        ("blogcatalog edges.csv.gz groups.csv", (), 10_312, 333_983, 39, 0),
        (
            "facebook_pages edges.csv target.csv features.json",
            "page_type",
            22_470,
            171_002,
            4,
            None,
        ),
    ],
)
def test_public_datasets_load_unmodified(
    files, label, num_nodes, num_edges, num_classes, num_features, datasets, fit_dataset
):
    directory, *names = files.split()
    edge_file, *node_files = (datasets / directory / name for name in names)
    dataset = fit_dataset(edge_file, node_files, label=label)
    assert len(dataset.graph.nodes) == num_nodes
    assert dataset.graph.edges.num_distinct_edges == num_edges
    assert len(dataset.schema.labels[0].classes) == num_classes
    if num_features is None:
        assert set(dataset.graph.nodes.features.sparse_columns) == {"page_name", "features"}
    else:
        assert dataset.graph.nodes.features.width == num_features


def test_predict_rejects_invalid_labels_if_the_model_uses_them(ring):
    labels = [str(index // 20 + 0.5) for index in range(100)]
    edges, nodes = ring(y=labels)
    model = NodePredictor(label="y", task="regress", effort="quick", epochs=1, quiet=True)
    model.fit(read(edges, nodes))
    with pytest.raises(DataError, match="'high' is not a number"):
        model.predict(read(*ring(y=["high", *labels[1:]])))
