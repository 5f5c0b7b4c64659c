"""The default node split: stable, stratified, grouped by duplicates, and saved with the run."""

import numpy as np
import polars as pl
import pytest

import khop

MODES = ["full_batch", "sampled", "store"]


def make_edges(ids):
    """Return a ring over `ids` in random order, so that edges are independent of labels."""
    ids = np.random.default_rng(1).permutation(ids)
    return pl.DataFrame({"source": ids, "target": np.roll(ids, 1)})


def make_nodes(row_count, class_count=3, **features):
    labels = np.random.default_rng(0).integers(class_count, size=row_count)
    ids = [f"n{index}" for index in range(row_count)]
    return pl.DataFrame({"id": ids, "label": [f"c{code}" for code in labels], **features})


def duplicate_rows(nodes, copy_count):
    return pl.concat(nodes.with_columns(pl.col("id") + f"-{copy}") for copy in range(copy_count))


def fit_model(nodes, mode="full_batch", directory=None, **options):
    edges = make_edges(nodes[:, 0].to_numpy())
    if mode == "store":
        data = khop.prepare(edges, nodes, out=directory / f"store{len(nodes)}", label="label")
    else:
        data = khop.read(edges, nodes)
    schedule = {"epochs": 1} if mode == "full_batch" else {"steps": 1}
    options = {"label": "label", "model": "sage", "hidden": 4, "threads": 1} | schedule | options
    return khop.NodePredictor(**options).fit(data)


def get_test_ids(model):
    return set(model.predictions_.filter(model.split_ == "test")[:, 0])


@pytest.mark.parametrize("mode", MODES)
def test_split_is_stable_when_one_percent_of_nodes_is_added(mode, tmp_path):
    nodes = make_nodes(1010)
    before = get_test_ids(fit_model(nodes[:1000], mode, tmp_path))
    # The new nodes are prepended, and their class sorts before the existing classes.
    new_class = nodes[1000:].with_columns(label=pl.lit("a"))
    after = get_test_ids(fit_model(pl.concat([new_class, nodes[:1000]]), mode, tmp_path))
    assert len(before) == 200
    assert len(before & after) >= 190


def test_the_split_depends_only_on_ids_and_seed():
    nodes = make_nodes(30)
    # Hard-coded to detect a change caused by a dependency upgrade.
    expected = {"n0", "n16", "n17", "n22", "n27", "n7"}
    assert get_test_ids(fit_model(nodes)) == expected
    assert get_test_ids(fit_model(nodes.reverse(), "sampled")) == expected
    assert get_test_ids(fit_model(nodes, seed=1)) != expected


@pytest.mark.parametrize("seed", range(3))
def test_small_tables_are_stratified_and_training_has_every_class(seed):
    nodes = make_nodes(23).with_columns(label=pl.Series([*"a" * 15, *"b" * 5, *"cde"]))
    nodes = nodes.with_columns(fit_model(nodes, seed=seed).split_)
    counts = {
        (label, split): size for label, split, size in nodes.group_by("label", "split").len().rows()
    }
    assert [counts["b", split] for split in ("train", "val", "test")] == [3, 1, 1]
    assert [counts["a", split] for split in ("train", "val", "test")] == [9, 3, 3]
    assert all(counts[label, "train"] == 1 for label in "cde")


def test_every_split_is_non_empty_with_four_labels():
    nodes = make_nodes(4).with_columns(label=pl.Series([*"aabb"]))
    assert fit_model(nodes).metrics_["rows"] == {"train": 2, "val": 1, "test": 1}


def test_duplicates_with_random_labels_score_at_chance_level():
    nodes = make_nodes(200, 2, x=np.random.default_rng(2).normal(size=(200, 8)))
    model = fit_model(
        duplicate_rows(nodes, 3), model="auto", epochs=30, hidden=None, effort="quick"
    )
    assert model.metrics_["rows"] == {"train": 360, "val": 120, "test": 120}
    assert model.metrics_["test"]["roc_auc"] == pytest.approx(0.5, abs=0.2)


def make_features(column_type, row_count=200):
    rng = np.random.default_rng(2)
    words = [f"word{index}" for index in range(300)]
    return {
        "one number": {"x": rng.normal(size=row_count)},
        "missing values": {
            "x": np.where(np.arange(row_count) % 2, rng.normal(size=row_count), np.nan)
        },
        "text": {"note": [" ".join(rng.choice(words, 8)) for _ in range(row_count)]},
        "categories": {f"x{k}": rng.choice([*"abcdef"], row_count) for k in range(6)},
    }[column_type]


@pytest.mark.parametrize(
    ("column_type", "mode", "copy_count"),
    [("one number", "full_batch", 15), ("text", "store", 3), ("categories", "sampled", 2)],
)
def test_duplicates_stay_in_one_split(column_type, mode, copy_count, tmp_path):
    nodes = duplicate_rows(make_nodes(200, **make_features(column_type)), copy_count)
    splits = fit_model(nodes, mode, tmp_path).split_.to_numpy().reshape(copy_count, 200)
    assert (splits == splits[0]).all()
    assert (splits == "test").mean() == pytest.approx(0.2, abs=0.01)


def test_duplicates_stay_in_one_split_if_validation_is_drawn_from_predefined_training_rows():
    nodes = make_nodes(200, **make_features("one number"), split=["train"] * 150 + ["test"] * 50)
    splits = fit_model(duplicate_rows(nodes, 3)).split_.to_numpy().reshape(3, 200)
    assert (splits == splits[0]).all()
    assert (splits == "val").sum() == 90


def test_shared_low_cardinality_values_are_not_duplicates():
    rng, nodes = np.random.default_rng(2), make_nodes(400)
    expected = get_test_ids(fit_model(nodes))
    city = rng.integers(15, size=400)
    for features in (
        {f"x{k}": rng.choice([*"abcd"], 400) for k in range(4)},
        {"city": [f"city {k}" for k in city], "latitude": city**0.5, "longitude": city**0.3},
    ):
        assert get_test_ids(fit_model(nodes.with_columns(**features))) == expected


def test_common_values_and_coincidences_are_not_duplicates():
    nodes = make_nodes(400)
    expected = get_test_ids(fit_model(nodes))
    amounts = np.random.default_rng(2).exponential(size=(3, 400)).round(4)
    amounts[np.random.default_rng(3).random((3, 400)) < 0.25] = 0
    names = pl.Series(make_features("text", 400)["note"]).gather(np.arange(400) % 380)
    for features in ({f"x{k}": amounts[k] for k in range(3)}, {"name": names}):
        assert get_test_ids(fit_model(nodes.with_columns(**features))) == expected


def test_a_few_duplicates_stay_in_one_split():
    nodes = make_nodes(400, **make_features("categories", 400), **make_features("one number", 400))
    splits = fit_model(pl.concat([duplicate_rows(nodes[:15], 2), nodes[15:]])).split_
    assert splits[:15].equals(splits[15:30])


def test_duplicates_are_found_among_rows_with_missing_values():
    nodes = duplicate_rows(make_nodes(200, **make_features("missing values")), 3)
    splits = fit_model(nodes).split_.to_numpy().reshape(3, 200)
    is_together = (splits == splits[0]).all(0)
    assert is_together[1::2].all()
    assert not is_together[::2].all()


def test_one_large_group_does_not_unbalance_the_split():
    nodes = make_nodes(200, **make_features("one number"))
    model = fit_model(pl.concat([nodes[1:], duplicate_rows(nodes[:1], 300)]))
    assert model.metrics_["rows"] == {"train": 419, "val": 40, "test": 40}


@pytest.mark.parametrize("mode", MODES)
def test_saved_predictions_mark_held_out_rows(mode, tmp_path):
    nodes = make_nodes(60).with_columns(label=pl.when(pl.int_range(60) < 50).then("label"))
    model = fit_model(nodes, mode, tmp_path)
    model.save(tmp_path / "run")
    written = pl.read_csv(tmp_path / "run/predictions.csv")
    assert written.columns == [*model.predictions_.columns, "split"]
    counts = dict(written["split"].value_counts().rows())
    assert counts == {"train": 30, "val": 10, "test": 10, None: 10}
    test_rows = written.join(nodes, on="id").filter(split="test")
    accuracy = (test_rows["label_predicted"] == test_rows["label"]).mean()
    assert accuracy == pytest.approx(model.metrics_["test"]["accuracy"])


def test_an_id_column_named_split_is_kept(tmp_path):
    nodes = make_nodes(30).rename({"id": "split"})
    fit_model(nodes, id="split").save(tmp_path / "run")
    written = pl.read_csv(tmp_path / "run/predictions.csv")
    assert written["split"].equals(nodes["split"])
    assert written.columns[-1] == "split_"
