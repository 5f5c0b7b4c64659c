import html
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest

import khop
from khop.cli import run
from tests.tasks import datasets
from tests.tasks.graphs import datasets as graphs
from tests.tasks.links import datasets as links

EDGES, NODES = datasets.make_community_tables(120)
MARKUP = "<script>document.title='run'</script>{{ 7*7 }}"
NODES = NODES.with_columns(pl.col("label").replace("none", MARKUP)).rename({"x1": "<img src=x>"})
COMMON_TITLES = [
    "Baseline comparison",
    "Learning curves",
    "Score by number of",
    "Embeddings (PCA)",
    "Data summary",
]
CLASSIFICATION_TITLES = [*COMMON_TITLES, "Confusion matrix", "Calibration", "Feature importance"]
MULTILABEL_NODES = NODES.with_columns(label=pl.format("{}|k{}", "label", pl.int_range(120) % 2))
CASES = {
    "multiclass": (
        lambda: datasets.fit_node_predictor(EDGES, NODES, epochs=5),
        CLASSIFICATION_TITLES,
    ),
    "sampled": (
        lambda: datasets.fit_node_predictor(EDGES, NODES, epochs=2, fanout=3),
        CLASSIFICATION_TITLES,
    ),
    "regression": (
        lambda: datasets.fit_node_predictor(EDGES, NODES, epochs=5, label=["x0", "x2"]),
        ["Residuals"],
    ),
    "multilabel": (
        lambda: datasets.fit_node_predictor(EDGES, MULTILABEL_NODES, epochs=5),
        ["Average precision by class"],
    ),
    "links": (
        lambda: links.fit_model(EDGES, NODES, epochs=2, model="gcn"),
        [*COMMON_TITLES, "Example rec", "Feature importance"],
    ),
    "molecules": (
        lambda: graphs.fit_model(graphs.make_molecules()),
        [*COMMON_TITLES, "Smallest errors", "Largest errors"],
    ),
    "graphs": (
        lambda: graphs.fit_model(graphs.make_rings_and_paths()),
        [*COMMON_TITLES, "Calibration"],
    ),
    "embeddings": (
        lambda: khop.Embedder(walks=1).fit(khop.read(EDGES)),
        ["Embeddings (PCA)", "Nearest neighbours"],
    ),
}


def save_and_read_report(model, output_directory):
    model.save(output_directory)
    return (output_directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", CASES)
def test_report_has_the_expected_sections_and_no_external_resources(name, tmp_path):
    fit_model, titles = CASES[name]
    page = save_and_read_report(fit_model(), tmp_path / "run")
    headings = re.findall("<h2>(.*)</h2>", page)
    assert [
        title for title in titles if not any(heading.startswith(title) for heading in headings)
    ] == []
    assert not re.search(r"<script|<img src=x|https?:|\bnan\b", page)
    assert "<h1>" in save_and_read_report(khop.load(tmp_path / "run"), tmp_path / "copy")


def test_report_starts_with_a_baseline_that_outperforms_the_model(tmp_path):
    page = save_and_read_report(
        datasets.fit_node_predictor(EDGES, NODES, model="mlp", epochs=5), tmp_path / "run"
    )
    assert re.search(r"</h1>\s*<p>A baseline wins", page)


def test_the_command_in_the_report_reproduces_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EDGES.write_csv("my edges.csv")
    NODES.write_csv("n.csv")
    options = {"label": "label", "ignore": ["<img src=x>"], "residual": False, "fanout": [-1, 2]}
    model = khop.NodePredictor(model="sage", epochs=2, kind={"x0": "number"}, **options)
    page = save_and_read_report(model.fit(khop.read("my edges.csv", "n.csv")), Path("run"))
    assert run(shlex.split(html.unescape(re.findall("<pre>khop (.*)</pre>", page)[0]))) == 0
    assert Path("again/predictions.csv").read_bytes() == Path("run/predictions.csv").read_bytes()


def test_repr_html_contains_the_escaped_summary():
    model = datasets.fit_node_predictor(
        EDGES, NODES.rename({"label": MARKUP}), label=MARKUP, model="gcn", epochs=1
    )
    assert html.escape(model.summary()) in model._repr_html_()
    assert khop.Embedder(dim=3)._repr_html_() == "<pre>Embedder(dim=3)</pre>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_a_browser_shows_escaped_text_without_horizontal_overflow(tmp_path):
    page = save_and_read_report(CASES["multiclass"][0](), tmp_path / "run")
    probe_html = (
        f'<iframe width="360" srcdoc="{html.escape(page)}" onload="const d = this.contentDocument;'
        "document.body.textContent = [d.documentElement.scrollWidth <= 360, d.scripts.length,"
        "d.images.length, d.querySelectorAll('svg').length, d.body.innerText.includes('{{ 7*7 }}')]"
        '"></iframe>'
    )
    (tmp_path / "probe.html").write_text('<meta charset="utf-8">' + probe_html, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    process = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, timeout=60
    )
    assert b"<body>true,0,0,3,true" in process.stdout
