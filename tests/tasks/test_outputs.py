import errno
import os

import pytest

from khop import OptionError
from khop.persistence import model_file
from khop.persistence.outputs import write_run


def make_run_files(predictions):
    return {model_file.FILE_NAME: model_file.serialize({}), "predictions.csv": predictions}


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def run_directory(tmp_path):
    write_run(tmp_path / "a" / "run", make_run_files(b"old"), [], force=False)
    return tmp_path / "a" / "run"


def test_overwriting_a_run_requires_force(run_directory):
    with pytest.raises(OptionError, match="--force"):
        write_run(run_directory, make_run_files(b"new"), [], force=False)
    assert (run_directory / "predictions.csv").read_bytes() == b"old"
    write_run(run_directory, make_run_files(b"new"), [], force=True)
    assert (run_directory / "predictions.csv").read_bytes() == b"new"
    assert list(run_directory.parent.iterdir()) == [run_directory]


def test_force_does_not_replace_inputs_or_unrelated_files(run_directory, tmp_path, monkeypatch):
    def assert_rejected(directory, message, inputs=()):
        original_tree = read_tree(tmp_path)
        with pytest.raises(OptionError, match=message):
            write_run(directory, make_run_files(b"new"), inputs, force=True)
        assert read_tree(tmp_path) == original_tree

    assert_rejected(run_directory, "the input", inputs=[run_directory / "predictions.csv"])
    assert_rejected(run_directory.parent, "not a khop run")
    assert_rejected(run_directory / "predictions.csv", "not a khop run")
    assert_rejected(run_directory / "predictions.csv" / "child", "cannot be written")
    (run_directory / "notes.txt").write_text("unrelated")
    assert_rejected(run_directory, "notes.txt")
    (run_directory / "notes.txt").unlink()
    (run_directory / model_file.FILE_NAME).write_text("invalid")
    assert_rejected(run_directory, "not a khop run")
    monkeypatch.chdir(run_directory)
    assert_rejected(run_directory, "working directory")


def test_a_full_disk_preserves_the_existing_run(run_directory, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_tree = read_tree(tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OptionError, match="No space"):
        write_run(run_directory, make_run_files(b"new"), [], force=True)
    assert read_tree(tmp_path) == original_tree
