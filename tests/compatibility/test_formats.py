"""Models and stores of every released format still give their recorded predictions."""

import pickle
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import khop
from khop.persistence import model_file
from khop.tasks.rows.search_space import DEFAULTS
from tests.compatibility.formats import FIXTURE_DIRECTORY, predict, read_tables

FORMAT_1 = FIXTURE_DIRECTORY / "format1"
MODEL_DIRECTORIES = sorted(
    file.parent for file in FIXTURE_DIRECTORY.glob(f"format*/*/{model_file.FILE_NAME}")
)


def get_fixture_id(directory):
    return f"{directory.parent.name}-{directory.name}"


def assert_expected_predictions(actual, directory):
    expected = pl.read_parquet(directory / "expected.parquet")
    assert_frame_equal(actual, expected, rel_tol=1e-3, abs_tol=1e-4)


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=get_fixture_id)
def test_saved_model_gives_recorded_predictions(directory):
    assert_expected_predictions(predict(khop.load(directory), read_tables(directory)), directory)


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=get_fixture_id)
def test_saving_in_the_current_format_preserves_predictions(directory, tmp_path):
    model, data = khop.load(directory), read_tables(directory)
    model.save(tmp_path / "run")
    reloaded = khop.load(tmp_path / "run")
    assert_frame_equal(predict(reloaded, data), predict(model, data), check_exact=True)
    assert reloaded.summary() == model.summary()


def test_format_1_link_model_scores_edges_with_only_unknown_ids():
    directory = FORMAT_1 / "links"
    model, edges = khop.load(directory), pl.read_parquet(directory / "edges.parquet")
    edges = edges.with_columns(pl.col(edges.columns[:2]).cast(pl.String) + "'")
    assert model.predict(khop.read(edges), edges)["score"].is_finite().all()


@pytest.mark.parametrize(
    "store", sorted(FIXTURE_DIRECTORY.glob("format*/store")), ids=get_fixture_id
)
@pytest.mark.parametrize("has_views", [True, False])
def test_saved_store_gives_recorded_predictions(store, has_views, tmp_path):
    ignore = shutil.ignore_patterns(*[] if has_views else ["views"])
    data = khop.read(store=shutil.copytree(store, tmp_path / "store", ignore=ignore))
    for directory in map(store.with_name, ["from_store", "gcn"]):
        assert_expected_predictions(khop.load(directory).predict(data), directory)


@pytest.mark.parametrize(
    "store", sorted(FIXTURE_DIRECTORY.glob("format*/database_store")), ids=get_fixture_id
)
def test_saved_database_store_gives_recorded_predictions(store, tmp_path):
    data = khop.read(store=shutil.copytree(store, tmp_path / "store"))
    directory = store.with_name("rows_forecast")
    assert_expected_predictions(khop.load(directory).predict(data), directory)


def test_row_fixtures_cover_every_network_type():
    directories = FIXTURE_DIRECTORY.glob(f"format{model_file.FORMAT_VERSION}/rows_*")
    members = (member for directory in directories for member in khop.load(directory)._ensemble)
    assert {member.model.config.model for member in members if member.is_network} == set(DEFAULTS)


@pytest.mark.parametrize(
    "root", sorted(FIXTURE_DIRECTORY.glob("format*/")), ids=lambda root: root.name
)
def test_fixtures_cover_every_member_type(root):
    states = map(model_file.read_state, root.glob(f"*/{model_file.FILE_NAME}"))
    actual = {(state["task"], member["kind"]) for state in states for member in state["ensemble"]}
    estimators = [khop.NodePredictor, khop.LinkPredictor, khop.GraphPredictor]
    estimators += [] if root.name in ("format1", "format2") else [khop.RowPredictor]
    assert actual == {(cls.NAME, kind) for cls in estimators for kind in cls.MEMBER_TYPES}


def test_truncation_and_bit_flips_are_detected(tmp_path):
    content, rng = (FORMAT_1 / "nodes" / model_file.FILE_NAME).read_bytes(), random.Random(0)
    start = content.index(b"checksum")  # The version precedes it, and is used only in messages.
    for offset in rng.sample(range(start, len(content)), 150):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for corrupt in content[:offset], flipped:
            (tmp_path / "model").write_bytes(corrupt)
            with pytest.raises(khop.DataError, match="corrupt"):
                khop.load(tmp_path / "model")


def test_pickle_is_rejected_and_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    (tmp_path / "pickle").write_bytes(pickle.dumps(Payload()))
    torch.save(Payload(), tmp_path / "zip")
    for name in "pickle", "zip":
        with pytest.raises(khop.DataError, match="not a khop model"):
            khop.load(tmp_path / name)
    assert not (tmp_path / "executed").exists()


def get_members(state):
    return state["ensemble" if "ensemble" in state else "members"]


def get_first_config(state):
    network = get_members(state)[0]["model"]
    return network["config" if "config" in network else "recipe"]


def get_tree_arrays(state):
    return get_members(state)[-1]["model"]["trees"]


def get_prior_indices(state):
    return state["model"]["prior"]["indices"] if "model" in state else state["prior"]["columns"]


# Each case is (fixture name, function that modifies the state, expected error substring).
INVALID_EDITS = {
    "empty": ("nodes", lambda state: state.clear(), "'task'"),
    "unknown task": ("nodes", lambda state: state.update(task="tables"), "model of tables"),
    "unknown option": ("nodes", lambda state: state["options"].update(colour="red"), "'colour'"),
    "unknown member": ("nodes", lambda s: get_members(s)[0].update(kind="os.system"), "os.system"),
    "unknown config field": ("gcn", lambda s: get_first_config(s).update(colour=1), "'colour'"),
    "weight shape": ("gcn", lambda s: get_first_config(s).update(hidden=5), "size mismatch"),
    "child index": ("shapes", lambda state: get_tree_arrays(state)[3].add_(10**6), "valid trees"),
    "root index": ("shapes", lambda state: get_tree_arrays(state)[0].sub_(9), "broadcast"),
    "prior index": ("records", lambda state: get_prior_indices(state).add_(10**6), "must be <"),
}


@pytest.mark.parametrize("file_format", [1, model_file.FORMAT_VERSION])
@pytest.mark.parametrize("case", INVALID_EDITS)
def test_invalid_state_with_a_valid_checksum_is_rejected(case, file_format, tmp_path):
    name, edit_state, message = INVALID_EDITS[case]
    path, data = tmp_path / "model", read_tables(FORMAT_1 / name)

    def write_and_predict(state):
        with patch.object(model_file, "FORMAT_VERSION", file_format):
            path.write_bytes(model_file.serialize(state))
        return khop.load(path).predict(data)

    # With FORMAT_VERSION set to 1, `read_state` does not migrate the state.
    with patch.object(model_file, "FORMAT_VERSION", file_format):
        state = model_file.read_state(FORMAT_1 / name)
    assert ("ensemble" in state) == (file_format > 1)
    assert_expected_predictions(write_and_predict(state), FORMAT_1 / name)
    edit_state(state)
    with pytest.raises(khop.DataError) as raised:
        write_and_predict(state)
    assert message in str(raised.value.__cause__ or raised.value)
