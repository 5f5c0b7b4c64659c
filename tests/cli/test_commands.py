import json
import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from khop.cli import run
from khop.cli.app import dispatch_command
from khop.options.embeddings import EmbedOptions
from khop.options.graphs import GraphOptions
from khop.options.links import LinkOptions
from khop.options.nodes import NodeOptions
from khop.options.values import format_flag
from tests.tasks.datasets import make_community_tables

TABLES = "--edges edges.csv --nodes nodes.csv"
FIT = f"fit nodes {TABLES} --label label --model gcn --epochs 20"


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Write the input tables. Return a function from a command to (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    for name, table in zip(("edges", "nodes"), make_community_tables(), strict=True):
        table.write_csv(f"{name}.csv")
    return lambda command: (run(shlex.split(command)), *capsys.readouterr())


def test_fit_then_predict(run_cli):
    status, output, stderr = run_cli(f"{FIT} --out run")
    assert status == 0
    assert "label propagation" in output
    assert "300 nodes" in stderr
    assert run_cli(f"predict run {TABLES} --out p.csv --quiet") == (0, "", "")
    predictions = pl.read_csv("run/predictions.csv", infer_schema=False)
    assert pl.read_csv("p.csv", infer_schema=False).equals(predictions.drop("split"))
    assert run_cli(f"predict run {TABLES} --out p.parquet")[0] == 0
    assert pl.read_parquet("p.parquet").write_csv() == Path("p.csv").read_text("utf-8")
    assert run_cli(f"predict run {TABLES} --out p.csv")[0] == 2
    assert run_cli(f"predict run {TABLES} --out p.csv --force")[0] == 0


def test_outputs_are_identical_across_processes(run_cli):
    command = f"fit nodes {TABLES} --label label --epochs 10 --threads 1 --quiet --out"
    assert run_cli(f"{command} first") == (0, "", "")
    subprocess.run([sys.executable, "-m", "khop", *shlex.split(command), "second"], check=True)
    for name in ("model.safetensors", "predictions.csv", "metrics.json"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()


def test_progress_bar_is_shown_on_a_terminal(run_cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "Training" in run_cli(f"{FIT} --out run")[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"fit nodes {TABLES} --label lable --out run", "'label'"),
        (f"fit nodes {TABLES} --out run", "--label"),
        ("fit nodes --edges absent.csv --out run", "absent.csv"),
        ("fit nodes --edges edges.csv --out run", "--nodes"),
        (FIT, "--out"),
        (f"{FIT} --out run --depth 0", "--depth"),
        (f"{FIT} --out run --dpeth 3", "--dpeth"),
        (f"{FIT} --out nodes.csv --force", "the input"),
        (f"{FIT} --out {'x' * 300}", "cannot be written"),
        (f"predict absent {TABLES} --out p.csv", "absent"),
        (f"predict absent {TABLES} --out p.txt", ".parquet"),
        (f"predict absent {TABLES} --out nodes.csv --force", "the input"),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(run_cli, command, message):
    status, output, stderr = run_cli(command)
    assert (status, output) == (2, "")
    assert message in stderr
    assert sorted(path.name for path in Path().iterdir()) == ["edges.csv", "nodes.csv"]


def test_force_replaces_a_corrupt_run(run_cli):
    assert run_cli(f"{FIT} --out run")[0] == 0
    model = Path("run/model.safetensors")
    model.write_bytes(model.read_bytes()[:200])
    assert "corrupt" in run_cli(f"predict run {TABLES} --out p.csv")[2]
    assert run_cli(f"{FIT} --out run --force")[0] == 0


def test_embed_then_predict(run_cli):
    assert run_cli("embed --edges edges.csv --dim 8 --walks 2 --out run")[0] == 0
    stored = pl.read_parquet("run/embeddings.parquet")
    vectors, predict = stored["embedding"].to_numpy(), "predict run --edges edges.csv"

    assert run_cli(f"{predict} --out all.vec")[0] == run_cli(f"{predict} --out all.csv")[0] == 0
    header, *lines = Path("all.vec").read_text().splitlines()
    assert header == "300 8"
    assert [line.split()[0] for line in lines] == stored["id"].to_list()
    assert (np.float32([line.split()[1:] for line in lines]) == vectors).all()
    assert (pl.read_csv("all.csv").drop("id").to_numpy().astype("f") == vectors).all()

    assert run_cli(f"{predict} --nearest n1 --nearest n2 --top 3 --out nearest.csv")[0] == 0
    assert pl.read_csv("nearest.csv")["rank"].to_list() == [1, 2, 3] * 2
    assert run_cli(f"{predict} --pairs edges.csv --out scores.csv")[0] == 0
    assert pl.read_csv("scores.csv").drop("score").equals(pl.read_csv("edges.csv"))
    assert run_cli(f"{predict} --pairs edges.csv --embeddings --out pairs.parquet")[0] == 0
    assert pl.read_parquet("pairs.parquet").columns == ["source", "target", "embedding"]
    for invalid in (
        "--pairs edges.csv --out x.vec",
        "--top 3 --out x.csv",
        "--nearest x --out x.csv",
    ):
        assert run_cli(f"{predict} {invalid}")[0] == 2
    assert not list(Path().glob("x.*"))


def test_inspect_reports_homophily(run_cli):
    status, output, _ = run_cli(f"inspect {TABLES} --label label")
    assert status == 0
    assert "Homophily" in output


def test_demo_prints_a_valid_fit_command(run_cli):
    status, output, _ = run_cli("demo --out 'my demo'")
    assert status == 0
    metrics = json.loads(Path("my demo/metrics.json").read_text())
    assert metrics["test"]["accuracy"] > 0.8
    command = output.splitlines()[0].removeprefix("$ khop ")
    assert run_cli(f"{command} --force --model gcn --epochs 5")[0] == 0


def test_database_demo_forecasts_churn_from_a_sqlite_file(run_cli, monkeypatch):
    def dispatch_without_networks(command):  # Training them would take most of the test's time.
        dispatch_command([*command, "--model", "boosting"] if command[0] == "fit" else command)

    monkeypatch.setattr("khop.cli.demo.dispatch_command", dispatch_without_networks)
    monkeypatch.setattr("khop.cli.demo.SHOP_ROWS", 3000)
    status, output, _ = run_cli("demo database")
    assert status == 0
    assert re.findall(r"^\$ khop (\w+)", output, re.MULTILINE) == ["fit", "predict"]
    metrics = json.loads(Path("khop-demo-database/metrics.json").read_text())
    assert metrics["test"]["roc_auc"] > 0.7
    with closing(sqlite3.connect("khop-demo-database-tables/shop.sqlite")) as connection:
        keys = connection.execute("PRAGMA foreign_key_list(order_items)").fetchall()
        customer_ids = [row[0] for row in connection.execute("SELECT * FROM customers")]
    assert {key[2] for key in keys} == {"orders", "products"}
    predictions = pl.read_csv("khop-demo-database-tables/churn.csv")
    assert predictions["customer_id"].to_list() == customer_ids


def test_help_does_not_import_torch_numba_or_polars():
    script = (
        "import sys; from khop.cli import run; run(['fit', 'nodes', '--help']);"
        "assert not {'torch', 'numba', 'polars'} & sys.modules.keys()"
    )
    process = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert b"--edge-features" in process.stdout


def test_every_option_is_documented():
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    documentation = "".join(page.read_text("utf-8") for page in pages)
    groups = NodeOptions, EmbedOptions, LinkOptions, GraphOptions
    flags = {format_flag(option.name) for group in groups for option in fields(group)}
    assert [name for name in flags if not re.search(f"`{name}[` ]", documentation)] == []


def test_json_option_prints_only_json(run_cli):
    assert json.loads(run_cli(f"inspect {TABLES} --label label --json")[1])["nodes"] == 300
    printed_metrics = json.loads(run_cli(f"{FIT} --out run --json")[1])
    assert printed_metrics == json.loads(Path("run/metrics.json").read_text("utf-8"))
    assert json.loads(run_cli(f"predict run {TABLES} --out p.csv --json")[1])["rows"] == 300


@pytest.mark.parametrize(
    "command",
    [
        "fit nodes",
        "fit links",
        "fit graphs",
        "embed",
        "predict",
        "explain",
        "inspect",
        "prepare",
        "demo",
    ],
)
def test_piped_help_has_an_example_and_no_ansi_codes(run_cli, command):
    status, output, _ = run_cli(f"{command} --help")
    assert status == 0 and "Example" in output and "\x1b" not in output


def test_completion_script_lists_options(run_cli):
    assert "--fanout" in run_cli("completion bash")[1]
