"""Tests that the code blocks in the documentation and the example scripts run without errors."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from khop.cli import run
from khop.cli.demo import _serialize_sqlite
from khop.data.shop import SHOP_SCHEMA, generate_shop
from tests.tasks.datasets import make_community_tables
from tests.tasks.graphs.datasets import make_molecules, make_rings_and_paths, make_visits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges, nodes = make_community_tables()
    for prefix in "", "new_":
        edges.write_csv(f"{prefix}edges.csv")
        nodes.write_csv(f"{prefix}nodes.csv")
    make_molecules()["graphs"].write_csv("molecules.csv")
    for directory, frames in ("shapes", make_rings_and_paths()), ("visits", make_visits()):
        Path(directory).mkdir()
        for name, table in frames.items():
            table.write_csv(f"{directory}/{name}.csv")
    text = page.read_text("utf-8").replace("\\\n", "")
    if "shop.sqlite" in text:
        Path("shop.sqlite").write_bytes(_serialize_sqlite(generate_shop(2_000), SHOP_SCHEMA))
    for script in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for command in re.findall(r"^khop (?!demo)(.*)", script, re.MULTILINE):
            is_slow = command.startswith("fit") and "--effort" not in command
            assert run(shlex.split(command + " --effort quick" * is_slow)) == 0, command
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})


def list_anchors(page):
    """Return the anchor of each heading in `page`, as GitHub generates it."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


# For each example: arguments that make it fast, and a pattern that its output must match.
EXAMPLES = {
    "convolution.py": ("", "equals"),
    "transformer.py": ("", "equals"),
    "images.py": ("--images 60 --epochs 1", r"grid with directions +[01]\.\d"),
    "sequences.py": ("--sequences 500 --epochs 10", r"  directed chain +(0\.9|1)"),
    "molecule_shape.py": ("--molecules 20 --epochs 1", r"PairAttention +0\.\d"),
    "shop_forecasts.py": ("--rows 3000 --model boosting", r"Churn: test roc_auc 0\.[6-9]"),
    "structure_or_attention.py": ("--sizes 20 --held-out 10", r"all +20 +\d\.\d+ +\d\.\d"),
}


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_example_script_runs(script, capsys, tmp_path, monkeypatch):
    arguments, expected_pattern = EXAMPLES[script.name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script.name, *arguments.split()])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(expected_pattern, capsys.readouterr().out)


def test_fit_coordinates_reproduces_pairwise_distances():
    script = runpy.run_path(str(ROOT / "examples" / "molecule_shape.py"))
    distances = pdist(np.random.default_rng(0).normal(size=(9, 3)))
    assert pdist(script["fit_coordinates"](squareform(distances))) == pytest.approx(distances)
