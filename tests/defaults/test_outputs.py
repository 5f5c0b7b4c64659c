"""Tests of formula escaping, and of writing outputs under file system restrictions."""

import csv
import errno
import os
import shlex
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest

import khop
from khop.cli import run
from khop.training import Trainer
from khop.utils import atomic_write
from tests.tasks.datasets import make_community_tables

TABLES = "--edges edges.csv --nodes nodes.csv --quiet"
FIT = f"fit nodes {TABLES} --label label --model gcn --epochs 2"
PREPARE = f"prepare {TABLES} --label label"
RUN_FILES = {"metrics.json", "model.safetensors", "predictions.csv", "report.html"}
FORMULAS = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+Sheet!A1", '=A1,"b"', "-a\n(b)"]
NOT_FORMULAS = ["@handle", "-5", "+1 555", "a=(b)", "'quoted"]


def run_command(command):
    return run(shlex.split(command))


def list_names(directory):
    return {path.name for path in Path(directory).iterdir()}


@pytest.fixture(autouse=True)
def _write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, table in zip(("edges", "nodes"), make_community_tables(60), strict=True):
        table.write_csv(f"{name}.csv")


@pytest.fixture(scope="module")
def model():
    return khop.NodePredictor(label="label", model="gcn", epochs=2).fit(
        khop.read(*make_community_tables(60))
    )


@pytest.fixture
def _save_run(model, _write_tables):
    model.save("run")


def test_csv_output_escapes_formulas_and_reads_back():
    edges, nodes = make_community_tables(60)
    ids = {f"n{index}": text for index, text in enumerate(FORMULAS + NOT_FORMULAS)}
    nodes = nodes.with_columns(pl.col("id").replace(ids), "=" + pl.col("label"))
    nodes.rename({"id": "=key", "literal": "=y"}).drop("label").write_parquet("nodes.parquet")
    edges.select(pl.all().replace(ids)).write_parquet("edges.parquet")
    inputs = "--edges edges.parquet --nodes nodes.parquet --quiet"
    fit = f"fit nodes {inputs} --id =key --label =y --model gcn --epochs 2 --out run"
    assert run_command(fit) == run_command(f"predict run {inputs} --out all.csv") == 0
    for file in "run/predictions.csv", "all.csv":
        with Path(file).open(newline="") as stream:
            header, *rows = csv.reader(stream)
        assert header[0] == "'=key"
        assert [row[0] for row in rows[: len(ids)]] == [f"'{x}" for x in FORMULAS] + NOT_FORMULAS
        assert all(row[1].startswith("'=") for row in rows)
        assert not any(cell.startswith("=") for cell in header)

    assert run_command(f"predict run {inputs} --only all.csv --out selected.parquet") == 0
    assert pl.read_parquet("selected.parquet")["=key"].to_list() == nodes["id"].to_list()
    pl.DataFrame({"source": FORMULAS, "target": FORMULAS[::-1]}).write_parquet("pairs.parquet")
    assert run_command(f"predict run {inputs} --pairs pairs.parquet --out pairs.csv") == 0
    assert run_command(f"predict run {inputs} --pairs pairs.csv --out scores.parquet") == 0
    assert pl.read_parquet("scores.parquet")["source"].to_list() == FORMULAS


@pytest.fixture(params=["detected", "bind mount"])
def volume(request, monkeypatch):
    """Return a simulated mount point, which raises EBUSY if renamed and EXDEV across devices."""
    volume = Path("volume").resolve()
    volume.mkdir()

    def add_mount_checks(original):
        def wrapper(*paths, **options):
            resolved = [Path(path).resolve() for path in paths]
            if volume in resolved:
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
            if len({path.is_relative_to(volume) for path in resolved}) > 1:
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
            return original(*paths, **options)

        return wrapper

    for name in "rename", "replace", "rmdir":
        monkeypatch.setattr(os, name, add_mount_checks(getattr(os, name)))
    monkeypatch.setattr(atomic_write, "_exchange", lambda *_: False)
    if request.param == "detected":
        monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == volume)
    return volume


def test_run_is_written_to_a_mount_point(volume):
    assert run_command(f"{FIT} --out volume") == 0
    assert list_names(volume) == RUN_FILES
    (volume / "lost+found").mkdir()
    assert run_command(f"{FIT} --out volume --seed 1") == 2
    assert run_command(f"{FIT} --out volume --seed 1 --force") == 0
    assert khop.load(volume).seed == 1
    assert list_names(volume) == RUN_FILES | {"lost+found"}
    assert list_names(".") == {"edges.csv", "nodes.csv", "volume"}


def test_store_is_written_to_a_mount_point(volume):
    assert run_command(f"{PREPARE} --out volume") == 0
    assert run_command(f"{PREPARE} --out volume --force") == 0
    assert run_command("fit nodes --store volume --model gcn --epochs 1 --quiet --out run") == 0


def test_only_one_concurrent_run_writes_to_a_mount_point(volume):
    with ThreadPoolExecutor(3) as pool:
        statuses = [*pool.map(run_command, (f"{FIT} --seed {k} --out volume" for k in range(3)))]
    assert sorted(statuses) == [0, 2, 2]
    assert khop.load(volume).seed == statuses.index(0)
    assert list_names(volume) == RUN_FILES


@pytest.mark.parametrize("volume", ["detected"], indirect=True)
def test_checkpoint_is_inside_a_mount_point(volume, monkeypatch, capsys):
    run_epoch = Trainer._run_epoch

    def interrupt_epoch(trainer):
        if trainer.epoch == 1:
            signal.raise_signal(signal.SIGINT)
        run_epoch(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_run_epoch", interrupt_epoch)
        assert run_command(f"{FIT} --out volume") == 130
    assert list_names(".") == {"edges.csv", "nodes.csv", "volume"}
    assert run_command(f"{FIT.replace('--quiet', '')} --out volume --resume") == 0
    assert "Resuming" in capsys.readouterr().err
    assert list_names(volume) == RUN_FILES


@pytest.mark.parametrize("rename_count", range(1, 12))
def test_interrupted_in_place_replacement_is_atomic(model, rename_count, monkeypatch):
    Path("run/lost+found").mkdir(parents=True)
    model.save("run")
    for name in RUN_FILES:
        with Path("run", name).open("ab") as file:
            file.write(b"old")
    rename, remaining = os.rename, iter(range(rename_count))

    def rename_until_killed(*paths):
        if next(remaining, None) is None:
            raise SystemExit
        rename(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_until_killed)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # A killed process leaves its locks.
        with suppress(SystemExit):
            model.save("run", force=True)
    assert run_command(f"{FIT} --out run") == 2
    assert list_names("run") == RUN_FILES | {"lost+found"}
    assert len({Path("run", name).read_bytes().endswith(b"old") for name in RUN_FILES}) == 1


@pytest.mark.usefixtures("_save_run")
def test_bind_mounted_file_is_overwritten_in_place(monkeypatch):
    def raise_busy(*_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    Path("p.csv").touch()
    monkeypatch.setattr(os, "replace", raise_busy)
    assert run_command(f"predict run {TABLES} --out p.csv --force") == 0
    assert len(pl.read_csv("p.csv")) == 60


@pytest.mark.parametrize("name", [".DS_Store", "._metrics.json", "Thumbs.db", "desktop.ini"])
def test_file_manager_metadata_in_the_output_directory_is_ignored(model, name):
    Path("run").mkdir()
    for force in False, True:
        Path("run", name).touch()
        model.save("run", force=force)
        assert list_names("run") == RUN_FILES


@pytest.mark.usefixtures("_save_run")
def test_hard_link_to_an_input_is_not_overwritten(capsys):
    Path("Alias.csv").hardlink_to("nodes.csv")  # This simulates a case-insensitive file system.
    assert run_command(f"predict run {TABLES} --out Alias.csv --force") == 2
    assert "would replace the input nodes.csv" in capsys.readouterr().err


def test_explanation_save_requires_force_and_rejects_input_paths(model):
    pl.read_csv("nodes.csv", infer_schema=False).write_json("nodes.json")
    explanation = model.explain(khop.read("edges.csv", "nodes.json"), "n1")
    Path("explanation.json").write_text("old content")
    with pytest.raises(khop.OptionError, match="exists"):
        explanation.save("explanation.json")
    explanation.save("explanation.json", force=True)
    assert Path("explanation.json").read_text("utf-8") == explanation.to_json()
    with pytest.raises(khop.OptionError, match="would replace the input"):
        explanation.save("nodes.json", force=True)


@pytest.mark.parametrize("command", [FIT, PREPARE, f"{FIT} --force"])
def test_output_is_written_with_windows_rename_and_relpath_semantics(command, monkeypatch):
    rename = os.rename

    def rename_like_windows(source, destination):
        if Path(destination).exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        rename(source, destination)

    def fail_across_drives(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_like_windows)
        patch.setattr(os.path, "relpath", fail_across_drives)
        patch.setattr(atomic_write, "_exchange", lambda *_: False)
        assert run_command(f"{command} --out out") == 0
    assert list_names("out") & {"model.safetensors", "store.json"}


def test_write_error_in_the_parquet_footer_preserves_the_old_output(capfd):
    resource = pytest.importorskip("resource")
    command = f"predict run {TABLES} --out p.parquet --force"
    pl.read_csv("nodes.csv").with_columns(label="class " + pl.col("id")).vstack(
        pl.read_csv("nodes.csv").with_columns(label="class " + pl.col("id"), id="x" + pl.col("id"))
    ).write_csv("nodes.csv")
    assert run_command(f"{FIT} --task classify --out run") == run_command(command) == 0
    expected, limits = Path("p.parquet").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for missing_bytes in range(1, 12_000, 1500):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) - missing_bytes, limits[1]))
        try:
            status = run_command(command)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 2
        assert "p.parquet: cannot be written" in capfd.readouterr().err
    assert Path("p.parquet").read_bytes() == expected


@pytest.mark.usefixtures("_save_run")
def test_xlsx_output_above_the_zip64_limit_is_readable(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1000)
        assert run_command(f"predict run {TABLES} --out p.xlsx") == 0
    assert len(pl.read_excel("p.xlsx", engine="calamine")) == 60


@pytest.mark.usefixtures("_save_run")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict run --out p.vec", "pass --embeddings"),
        ("explain run --node n1 --out explanation.png", ".json, .svg or .html"),
    ],
)
def test_invalid_format_is_rejected_before_reading(command, message, capsys):
    assert run_command(f"{command} --edges absent.csv") == 2
    assert message in capsys.readouterr().err
