import json
import os
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import khop
from khop.data import store_sorting, store_views
from khop.tables.store import files
from tests.tasks.datasets import make_community_tables

ROW = pl.int_range(pl.len())
STORE = Path("store")


@pytest.fixture(scope="module")
def fitted_store(tmp_path_factory):
    """Return the directory of a store with every array type, and a model fitted on it."""
    edges, nodes = make_community_tables()
    edges = edges.with_columns(w=ROW % 5 + 0.5, kind=ROW % 3, size=ROW % 11 / 4)
    nodes = nodes.with_columns(tags=pl.format("a{}|b{}", ROW % 50, ROW % 41))
    options = {"label": "label", "weight": "w", "relation": "kind", "edge_features": ["size"]}
    directory = tmp_path_factory.mktemp("intact") / "store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_sorting, "MIN_NODES_FOR_REORDERING", 100)
        data = khop.prepare(edges, nodes, out=directory, **options)
    model = khop.NodePredictor(model="gin", steps=1, quiet=True).fit(data)
    model.predict(data)
    return directory, model


@pytest.fixture
def read_store(fitted_store, tmp_path, monkeypatch):
    """Return a function that reads every file of a fresh copy of the store."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(fitted_store[0], STORE)

    def read_all():
        data = khop.read(store=STORE)
        data.load_into_memory()
        fitted_store[1].predict(data, only=["n1", "n2"])
        store_views.encode_store(fitted_store[1].schema_, data.store, None, print).load_examples()
        return fitted_store[1].predict(data)

    return read_all


def list_files():
    return sorted(f for f in STORE.rglob("*.*") if f.is_file() and f.stat().st_size)


def flip_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def edit_metadata(file, edit):
    metadata = json.loads(file.read_text())
    del metadata["checksum"]
    edit(metadata)
    files.write_metadata(file, metadata)


@pytest.mark.parametrize("corrupt", [None, lambda content: content[:-1], flip_bit])
def test_error_names_a_missing_truncated_or_modified_file(read_store, corrupt):
    assert len(list_files()) > 20
    for file in list_files():
        content = file.read_bytes()
        file.write_bytes(corrupt(content)) if corrupt else file.unlink()
        with pytest.raises(khop.DataError, match=f"corrupt: .*{file.name}|not a khop store"):
            read_store()
        file.write_bytes(content)
    assert len(read_store()) == 300


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"khop_store": 3}', "newer format"),
        ('{"khop_store": "1"}', "corrupt"),
        ('{"shop": 1}', "not a khop manifest"),
        ("[]", "not a khop manifest"),
        ("[" * 100_000, "is not JSON"),
    ],
    ids=range(5),
)
def test_invalid_or_newer_manifest_is_rejected(read_store, text, message):
    (STORE / "store.json").write_text(text)
    with pytest.raises(khop.DataError, match=message):
        read_store()


def test_ids_of_another_store_are_rejected(read_store):
    khop.prepare(*make_community_tables(), out="other", label="label")
    for name in "arrays.json", "keys.bin", "slots.bin":
        shutil.copy(Path("other/ids", name), STORE / "ids")
    with pytest.raises(khop.DataError, match="belongs to other tables"):
        read_store()


@pytest.mark.parametrize("name", ["edges", "edges/000000.parquet", "ids/keys.bin", "views"])
def test_symlinks_are_rejected(read_store, name):
    (STORE / name).rename("outside")
    (STORE / name).symlink_to(Path("outside").absolute())
    with pytest.raises(khop.DataError, match="inside the store"):
        read_store()


def test_manifest_path_outside_the_store_is_rejected(read_store):
    shutil.copy(STORE / "edges/000000.parquet", "outside.parquet")

    def add_outside_path(manifest):
        manifest["edges"]["pieces"] = ["../outside.parquet"]
        manifest["seals"]["../outside.parquet"] = files.compute_file_checksum(
            Path("outside.parquet")
        )

    edit_metadata(STORE / "store.json", add_outside_path)
    with pytest.raises(khop.DataError, match="not a valid file name"):
        read_store()


@pytest.mark.parametrize("value", [-5, 2**31 - 1])
@pytest.mark.parametrize(
    "pattern",
    [
        *(f"views/edges*/{name}" for name in ("sources", "offsets", "relation", "tour")),
        *("views/features*/columns", "views/features*/offsets", "views/labels*/values0"),
        "ids/slots",
    ],
)
def test_out_of_range_index_with_valid_checksum_is_rejected(read_store, pattern, value):
    for file in STORE.glob(f"{pattern}.bin"):
        metadata_file = file.with_name("arrays.json")
        array = np.fromfile(
            file, json.loads(metadata_file.read_text())["arrays"][file.stem]["kind"]
        )
        if file.stem == "slots":
            array[1::2] += (value % 2**32 - array[1::2] % 2**32) * (array[1::2] != 0)
        else:
            array[1:-1] = value
        array.tofile(file)
        edit_metadata(
            metadata_file,
            lambda content, file=file: content["arrays"][file.stem].update(
                files.compute_file_checksum(file)
            ),
        )
    with pytest.raises(khop.DataError, match="corrupt"):
        read_store()


def test_edited_manifest_with_valid_checksum_is_rejected_or_changes_no_prediction(read_store):
    expected, original = read_store(), json.loads((STORE / "store.json").read_text())
    paths = [(None, key) for key in original]
    paths += [(parent, key) for parent in ("edges", "ids") for key in original[parent]]
    rejected_count = 0
    for parent, key in paths:
        for value in None, 0, 10**30, "x", [], ["x", "y"], {}:
            manifest = deepcopy(original)
            (manifest[parent] if parent else manifest)[key] = value
            del manifest["checksum"]
            files.write_metadata(STORE / "store.json", manifest)
            try:
                assert read_store().equals(expected)
            except khop.DataError:
                rejected_count += 1
    assert rejected_count > 5 * len(paths)


def test_large_array_is_verified_only_if_its_mtime_changed(read_store, monkeypatch):
    monkeypatch.setattr(files, "MAX_ALWAYS_VERIFIED_BYTES", 0)
    read_names, crc32 = [], files._compute_crc32
    monkeypatch.setattr(
        files, "_compute_crc32", lambda file: read_names.append(file.name) or crc32(file)
    )
    file = next(STORE.glob("views/features*/dense.bin"))
    os.utime(file)  # Copying a file also changes its mtime.
    read_store(), read_store()
    assert [name for name in read_names if name.endswith(".bin")] == ["dense.bin"]
    file.write_bytes(flip_bit(file.read_bytes()))
    with pytest.raises(khop.DataError, match=r"dense.bin has changed. Delete store.views"):
        read_store()
    shutil.rmtree(STORE / "views")
    assert len(read_store()) == 300
