"""Windows cannot rename a directory while a file in it is open or mapped."""

import os
import sys
from pathlib import Path

import psutil
import pytest

import khop


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux memory map listing")
@pytest.mark.parametrize("force", [False, True])
def test_prepare_renames_no_directory_that_is_in_use(force, tmp_path, monkeypatch):
    renamed = []

    def mock_windows_rename(rename):
        def rename_unless_in_use(source, target):
            process = psutil.Process()
            paths = [Path(file.path) for file in (*process.memory_maps(), *process.open_files())]
            if any(Path(source).resolve() in path.parents for path in paths):
                raise PermissionError(13, "Access is denied")
            renamed.append(Path(target))
            return rename(source, target)

        return rename_unless_in_use

    for name in "rename", "replace":
        monkeypatch.setattr(os, name, mock_windows_rename(getattr(os, name)))
    monkeypatch.setattr("khop.utils.atomic_write._exchange", lambda *paths: False)
    edges = {"source": [1, 2, 3], "target": [2, 3, 1], "w": [1, 2, 3]}
    nodes = {"id": [1, 2, 3], "x": [0.5, 0.1, 0.7], "label": ["a", "b", "a"]}
    options = {"out": tmp_path / "store", "label": "label", "weight": "w"}
    for _ in range(1 + force):
        assert khop.prepare(edges, nodes, force=force, **options).store.num_nodes == 3
    assert renamed.count(tmp_path / "store") == 1 + force
