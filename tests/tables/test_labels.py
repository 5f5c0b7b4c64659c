import numpy as np
import polars as pl
import pytest

from khop import DataError, inspect, prepare

PATH_GRAPH_EDGES = pl.DataFrame({"source": ["a", "b"], "target": ["b", "c"]})


@pytest.mark.parametrize(
    "values",
    [
        ["cat", "Dog", None, "cat", "one of a kind"],
        ["007", "7", None],
        ["NA", "EU", None],
        ["None", "mild", "unknown"],
        ["1.0", "0.0", None, "1.0"],
        ["+1", "-1", "-1"],
        ["Yes", "No", None],
        ["Sales, EU", "Sales, US", "Ops, EU", "Ops, US"],
        ["AA", "Aa", "aa"],
        [3, 1, None, 2, 2],
        [1.0, 0.0, None],
        [True, False, None],
    ],
)
def test_class_labels_round_trip(values, ring, fit_dataset, transform_dataset):
    tables = ring(y=values)
    (target,) = transform_dataset(fit_dataset(*tables), *tables).examples.targets
    assert target.label.task == "classify"
    assert target.is_labelled.tolist() == [value is not None for value in values]
    assert target.label.inverse_transform(target.values).equals(
        pl.Series(values), check_dtypes=True
    )


@pytest.mark.parametrize(
    ("values", "classes", "codes"),
    [
        (["10", "2", "2.0", "2", "n/a", " "] * 3, ["2", "10"], [1, 0, 0, 0, -1, -1] * 3),
        (["yes", "YES", "yes", "no", "NA"], ["no", "yes"], [1, 1, 1, 0, -1]),
        (["dog", "Dog ", "dog", "cat"], ["cat", "dog"], [1, 1, 1, 0]),
    ],
)
def test_spellings_of_one_class_are_merged(values, classes, codes, ring, fit_dataset):
    dataset = fit_dataset(*ring(y=values))
    assert dataset.examples.targets[0].label.classes == classes
    assert dataset.examples.targets[0].values.tolist() == codes
    assert any("another spelling" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (np.arange(600) % 42, "classify"),
        (np.arange(600) % 60 + 18, "regress"),
        (np.arange(600) % 5 / 2, "regress"),
        ([120, 340, 95, 410], "regress"),
        (["a|b", "b", "a"], "multilabel"),
    ],
)
def test_task_is_inferred_from_labels(values, task, ring, fit_dataset):
    assert fit_dataset(*ring(y=values)).examples.targets[0].label.task == task


@pytest.mark.parametrize("null_marker", ["NA", "N/A", "nan", "NULL", "#N/A", "?"])
@pytest.mark.parametrize("labels", [["spam", "ham"], ["a|b", "a"]])
def test_null_markers_are_missing_labels(null_marker, labels, ring, fit_dataset):
    (clean,), (marked,) = (
        fit_dataset(*ring(y=[*labels, marker])).examples.targets for marker in (None, null_marker)
    )
    assert marked.label == clean.label
    assert marked.is_labelled.tolist() == [True, True, False]


def test_classify_does_not_split_classes_at_commas(ring, fit_dataset):
    (target,) = fit_dataset(*ring(y=["Sales", "Sales, EU", "EU"]), task="classify").examples.targets
    assert target.label.classes == ["EU", "Sales", "Sales, EU"]


def test_multiclass_model_rejects_repeated_ids(fit_dataset, transform_dataset):
    dataset = fit_dataset(PATH_GRAPH_EDGES, {"id": ["a", "b"], "y": ["x", "z"]})
    with pytest.raises(DataError, match="'a' is repeated"):
        transform_dataset(dataset, PATH_GRAPH_EDGES, {"id": ["a", "a"], "y": ["x", "z"]})


def test_label_columns_are_not_features(ring, fit_dataset):
    tables = ring(y=["a", "b", "a"], z=["1,5", "", "2,25"], x=[1, 2, 4])
    dataset = fit_dataset(*tables, label=["y", "Z"])
    assert dataset.graph.nodes.features.dense_columns == ["x"]
    np.testing.assert_array_equal(dataset.examples.targets[1].values, [1.5, np.nan, 2.25])
    assert dataset.examples.targets[1].is_labelled.tolist() == [True, False, True]


@pytest.mark.parametrize(
    "nodes",
    [
        {"id": ["a", "b", "c"], "y": [["x", "z"], ["z"], None]},
        {"id": ["a", "b", "c"], "y": ["z|x", "z", ""]},
        {"id": ["a", "b", "c"], "y": ["['x', 'z']", "['z']", None]},
        {"id": ["a", "b", "a", "c", "a"], "y": ["z", "z", "x", None, "z"]},
        {"id": ["a", "b", "a", "c"], "y": ["z", "z", "x", "NA"]},
    ],
)
def test_multilabel_formats_are_equivalent(nodes, fit_dataset, transform_dataset):
    (target,) = transform_dataset(
        fit_dataset(PATH_GRAPH_EDGES, nodes), PATH_GRAPH_EDGES, nodes
    ).examples.targets
    assert target.values.tolist() == [[True, True], [False, True], [False, False]]
    assert target.is_labelled.tolist() == [True, True, False]
    assert target.label.inverse_transform(target.values).to_list() == ["x|z", "z", ""]


def test_single_repeated_id_raises_unless_task_is_multilabel(ring, fit_dataset):
    edges, nodes = ring(y=["a", "b"] * 50)
    nodes = pl.concat([nodes, pl.DataFrame({"id": [0], "y": ["b"]})])
    with pytest.raises(DataError, match=r"'0' is repeated .*--task multilabel"):
        fit_dataset(edges, nodes)
    assert fit_dataset(edges, nodes, task="multilabel").examples.targets[0].values.sum() == 101


def test_schema_is_independent_of_test_labels(ring, fit_dataset):
    split = ["train", "train", "val", "test", None]
    first, second = (
        fit_dataset(*ring(y=["1", "2", "1", *held_out], split=split, x=[1, 2, 3, 4, 9]), label="y")
        for held_out in (["2", "1"], ["new", "0.5"])
    )
    assert first.schema.to_state() == second.schema.to_state()
    (target,) = second.examples.targets
    assert target.values[3] == -1 and target.is_labelled[3]


def test_labels_and_split_may_be_absent_at_prediction(ring, fit_dataset, transform_dataset):
    edges, nodes = ring(y=["a", "b"], w=[["a"], []], split=["train"] * 2, x=[1, 2])
    dataset = fit_dataset(edges, nodes, label=["y", "w"], features="x")
    new = transform_dataset(dataset, edges, nodes["id", "x"])
    assert new.examples.split is None
    assert not any(target.is_labelled.any() for target in new.examples.targets)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": [None, " "]}, {}, "no training or validation row has a label"),
        ({"y": ["a", "b"]}, {"task": "regress"}, "'a' .* is not a number"),
        ({"y": [0.5, 1.5, float("inf")]}, {}, "row 2, column 'y': 'inf' is infinite"),
        ({"y": [0.0, 1.0, float("inf")] * 9}, {}, "row 2, column 'y': 'inf' .* is infinite"),
        ({"y": ["a", "b"], "split": ["train", "tset"]}, {}, "'tset' is not train, val or test"),
        ({"y": [f"c{i}" for i in range(10_001)]}, {}, "the limit is 10,000"),
    ],
)
def test_invalid_labels_raise_data_error(columns, options, message, ring, fit_dataset):
    with pytest.raises(DataError, match=message):
        fit_dataset(*ring(**columns), **options)


@pytest.mark.parametrize("use_store", [False, True])
def test_multilabel_task_is_not_inferred_from_test_rows(fit_dataset, ring, tmp_path, use_store):
    edges, split = ring(split=["train"] * 6 + ["test"] * 4)
    unique_rows = pl.DataFrame({"id": range(10), "y": ["a", "b"] * 5})

    def infer_task(repeated_ids):
        nodes = [pl.concat([unique_rows, pl.DataFrame({"id": repeated_ids, "y": "c"})]), split]
        if use_store:
            return inspect(prepare(edges, nodes, out=tmp_path / "s")).dataset.schema.labels[0].task
        return fit_dataset(edges, nodes).schema.labels[0].task

    with pytest.raises(DataError, match="is repeated"):
        infer_task([7, 8, 9])
    assert infer_task([0, 1]) == "multilabel"


@pytest.mark.parametrize(
    "values", [pl.Series([0.1, 2.3, 0.1], dtype=pl.Float32), pl.Series([1, 2, 1]).cast(pl.Duration)]
)
def test_float32_and_duration_labels_match_their_classes(fit_dataset, ring, values):
    (target,) = fit_dataset(*ring(y=values), task="classify").examples.targets
    assert target.values.tolist() == [0, 1, 0]
