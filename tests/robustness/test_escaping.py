"""User text is never interpreted as a spreadsheet formula or a terminal control sequence."""

import re
import shlex
import zipfile

import polars as pl
import pytest

from khop.cli import run
from khop.io import writers
from tests.tasks.datasets import make_community_tables

SPECIAL_IDS = ["=1+1", "{=A1}", "007", "https://example.com/", "@SUM(A1)", "a\x1b[2Jb\x9b\x07"]
CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges, nodes = make_community_tables(60)
    ids = {f"n{index}": text for index, text in enumerate(SPECIAL_IDS)}
    nodes = nodes.with_columns(
        pl.col("id").replace(ids), pl.col("label").replace({"007": "=A2", "none": CLEAR_SCREEN})
    )
    nodes.rename({"label": f"=y{CLEAR_SCREEN}", "x0": f"x{CLEAR_SCREEN}"}).write_csv(
        f"nodes{CLEAR_SCREEN}.csv"
    )
    edges.select(pl.all().replace(ids)).write_csv("edges.csv")
    inputs = f"--edges edges.csv --nodes nodes{CLEAR_SCREEN}.csv"
    fit = f"fit nodes {inputs} --label =y{CLEAR_SCREEN} --epochs 3 --out run"
    assert run(shlex.split(fit)) == 0
    return lambda command: run(shlex.split(f"{command} {inputs}"))


def test_xlsx_output_contains_no_formula(run_cli):
    assert run_cli("predict run --out p.xlsx") == run_cli("predict run --out p.parquet") == 0
    sheet = zipfile.ZipFile("p.xlsx").read("xl/worksheets/sheet1.xml")
    assert not re.search(rb"<f[ >]|<hyperlink", sheet)
    actual, expected = pl.read_excel("p.xlsx", engine="calamine"), pl.read_parquet("p.parquet")
    assert actual[:5, 0].to_list() == SPECIAL_IDS[:5]
    assert "=A2" in actual[:, 1]
    assert actual[:, 2:].to_numpy() == pytest.approx(expected[:, 2:].to_numpy())


def test_xlsx_output_above_the_row_limit_is_rejected(run_cli, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(writers, "SHEET_ROWS", 60)
    assert run_cli("predict run --out p.xlsx") == 2
    assert "holds 59 rows, and these results have 60" in capsys.readouterr().err
    assert not (tmp_path / "p.xlsx").exists()


def test_control_characters_are_escaped_in_stdout_and_stderr(capsys, run_cli):
    assert run_cli(f"inspect --label =y{CLEAR_SCREEN}") == 0
    assert run_cli(f"predict run --out {CLEAR_SCREEN}.csv") == 0
    assert run_cli(f"explain run --node {SPECIAL_IDS[-1]}") == 0
    assert run_cli("explain run --node n9 --json") == 0
    assert run_cli(f"inspect --label {CLEAR_SCREEN}") == run_cli(f"inspect --{CLEAR_SCREEN}") == 2
    printed = "".join(capsys.readouterr())
    assert "\\x1b[2J" in printed
    assert printed.replace("\n", "").isprintable()
