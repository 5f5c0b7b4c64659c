"""SIGKILL, a full disk or a concurrent writer leaves the old output or the complete new one."""

import errno
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from khop.cli import run
from khop.utils import atomic_write
from tests.robustness import crash_worker
from tests.robustness.crash_worker import read_tree
from tests.tasks.datasets import make_community_tables

resource = pytest.importorskip("resource")
TABLES = "--edges edges.csv --nodes nodes.csv --quiet"
FIT = f"fit nodes {TABLES} --label label --model gcn --epochs 3"


def run_command(command):
    return run(shlex.split(command))


@pytest.fixture(autouse=True)
def _write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, table in zip(("edges", "nodes"), make_community_tables(), strict=True):
        table.write_csv(f"{name}.csv")


def test_fifty_kills_leave_the_old_or_the_new_output():
    script = crash_worker.__file__
    process = subprocess.run([sys.executable, script, "50"], stdout=subprocess.PIPE, check=True)
    outcomes = process.stdout.splitlines()
    assert len(outcomes) == 50
    assert len(set(outcomes)) == 8  # Each job was killed both before and after its commit.


@pytest.mark.parametrize(
    "command",
    [
        f"{FIT} --out run",
        f"prepare {TABLES} --label label --out store",
        *(f"predict run {TABLES} --out p.{suffix}" for suffix in ("csv", "parquet", "xlsx")),
        f"predict run {TABLES} --embeddings --out p.vec",
        f"explain run {TABLES} --node n1 --out explanation.html",
    ],
)
def test_partial_write_preserves_the_old_output(command, capfd):
    assert run_command(f"{FIT} --out run") == run_command(f"{command} --force") == 0
    expected, limits = read_tree(Path()), resource.getrlimit(resource.RLIMIT_FSIZE)
    capfd.readouterr()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status = run_command(f"{command} --force")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "cannot be written: File too large" in capfd.readouterr().err
    assert read_tree(Path()) == expected


@pytest.mark.parametrize("force", ["", "--force"])
def test_concurrent_runs_leave_one_complete_output(force):
    serial_results = []
    for seed in range(3):
        assert run_command(f"{FIT} --seed {seed} --out run") == 0
        serial_results.append(read_tree(Path("run")))
        Path("run").rename(f"run{seed}")
    with ThreadPoolExecutor(3) as pool:
        statuses = list(
            pool.map(run_command, (f"{FIT} --seed {k} --out run {force}" for k in range(3)))
        )
    assert sorted(statuses) == ([0, 0, 0] if force else [0, 2, 2])
    assert statuses[serial_results.index(read_tree(Path("run")))] == 0


def test_backup_of_a_killed_run_is_restored(monkeypatch):
    """A backup exists only on systems without an atomic directory exchange."""
    monkeypatch.setattr(atomic_write, "_exchange", lambda *_: False)
    assert run_command(f"{FIT} --out run") == run_command(f"{FIT} --out run --force") == 0
    expected, staging_path = read_tree(Path()), Path(f"{atomic_write.STAGING_PREFIX}{0:016}")
    (backup := staging_path / atomic_write.BACKUP).mkdir(parents=True)
    staging_path.with_suffix(".lock").touch()
    Path("run").rename(backup / "run")
    assert run_command(f"{FIT} --out run --seed 1") == 2
    assert read_tree(Path()) == expected


def test_force_does_not_replace_the_id_table():
    Path("ids.csv").write_text("id\nn1\n")
    assert run_command(f"{FIT} --out run") == 0
    assert run_command(f"predict run {TABLES} --only ids.csv --out ids.csv --force") == 2
    assert Path("ids.csv").read_text() == "id\nn1\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_stdout_write_error_exits_with_status_2():
    command = [sys.executable, "-m", "khop", "completion", "bash"]
    with Path("/dev/full").open("w") as device:
        process = subprocess.run(command, stdout=device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert os.strerror(errno.ENOSPC) in process.stderr
