"""Writes the fixtures of the current format: python -m tests.compatibility.formats [DIRECTORY]

Run it once for each new format. The directory of a released format must never change.
With --rows, it replaces only the fixtures of `RowPredictor`.
"""

import shutil
from argparse import ArgumentParser
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import polars as pl

import khop
from khop.data.shop import CHURN_QUERY, SHOP_SCHEMA, generate_shop
from khop.model_selection.ensemble import Ensemble
from khop.models.boosting import _grow_trees
from khop.persistence import model_file
from khop.tasks.rows.ranking import RANKING_MEMBER_TYPES, RankingTask
from tests.robustness.datasets import MODELS, SMALL_OPTIONS, make_node_tables
from tests.tasks.graphs import datasets as graphs
from tests.tasks.links import datasets as links

FIXTURE_DIRECTORY = Path(__file__).parent
LAYERS = "gcn", "sage", "gat", "gatv2", "transformer", "gin", "graphnetwork", "relational"
EDGE_ROLES = {"weight": "strength", "relation": "how", "edge_features": "since", "directed": True}


def build_mixed_tables():
    """Return tables with a column for each encoder, and a label for each task type."""
    tables, rng = make_node_tables(), np.random.default_rng(0)
    words, size = ["red", "green", "apple", "pear", "tree", "ripe", "old"], len(tables["nodes"])
    return {
        "nodes": tables["nodes"].with_columns(
            colour=rng.choice(words[:3], size),
            flag=rng.random(size) < 0.5,
            born=pl.date(1990, 1, 1) + pl.duration(days=pl.int_range(size) ** 2),
            note=pl.Series([" ".join(rng.choice(words, 9)) for _ in range(size)]),
            tags=pl.Series([rng.choice(words, 2).tolist() for _ in range(size)]),
            likes=pl.Series([rng.choice(words[:3], 2).tolist() for _ in range(size)]),
            vector=pl.Series(rng.normal(size=(size, 3))),
        ),
        "edges": tables["edges"].with_columns(
            strength=1 + pl.int_range(pl.len()) % 3,
            how=pl.int_range(pl.len()) % 2,
            since=pl.int_range(pl.len()).sqrt(),
        ),
    }


def build_featureless_tables():
    return {"edges": (tables := make_node_tables())["edges"], "nodes": tables["nodes"][:, :3]}


def build_skewed_tables():
    """Return tables with a skewed label, a censored label and duplicate edges."""
    tables, is_censored = make_node_tables(), pl.int_range(pl.len()) % 5 == 0
    level = pl.col("x1").round(2).cast(pl.String)
    return {
        "nodes": tables["nodes"].with_columns(
            revenue=(2 * pl.col("x0")).exp(),
            level=pl.when(is_censored).then("<" + level).otherwise(level),
        ),
        "edges": pl.concat([tables["edges"], tables["edges"][:20], tables["edges"][:5]]),
    }


TINY_OPTIONS = SMALL_OPTIONS | {"hidden": 4, "label": "label"}
CASES = MODELS | {
    "columns": (
        khop.NodePredictor,
        build_mixed_tables,
        TINY_OPTIONS | {"label": ["label", "likes", "x0"]},
    ),
    "featureless": (khop.NodePredictor, build_featureless_tables, TINY_OPTIONS),
    "skewed": (
        khop.NodePredictor,
        build_skewed_tables,
        TINY_OPTIONS | {"label": ["revenue", "level"]},
    ),
    "friends": (khop.LinkPredictor, make_node_tables, {"dim": 4, "hidden": 4, "epochs": 5}),
    "facts": (
        khop.LinkPredictor,
        lambda: {"edges": links.make_triples(15)},
        {"relation": "relation", "dim": 4, "epochs": 5},
    ),
    "shapes": (khop.GraphPredictor, lambda: graphs.make_rings_and_paths(30), TINY_OPTIONS),
    "molecules": (khop.GraphPredictor, graphs.make_molecules, TINY_OPTIONS),
    **{
        name: (khop.NodePredictor, build_mixed_tables, TINY_OPTIONS | EDGE_ROLES | {"model": name})
        for name in LAYERS
    },
}
RANKING_QUERY = (
    "PREDICT LIST_DISTINCT(order_items.product_id, 0, 90) RANK TOP 2 FOR EACH customers.customer_id"
)
TINY_ROW_OPTIONS = {"effort": "quick", "hidden": 4, "steps": 8}
ROW_CASES = {
    "rows_forecast": TINY_ROW_OPTIONS | {"query": CHURN_QUERY},
    "rows_labels": TINY_ROW_OPTIONS,
    **{
        f"rows_{kind}": {"effort": "quick", "query": RANKING_QUERY} for kind in RANKING_MEMBER_TYPES
    },
}


def read_tables(directory):
    files = {file.stem: file for file in directory.glob("*.parquet") if file.stem != "expected"}
    if directory.name.startswith("rows_"):
        return khop.read(database=directory.with_name("database"), **files)
    return khop.read(**files) if files else read_tables(directory.with_name("columns"))


def predict(model, data):
    """Predict on `data`. A link model scores the input edges, as top-k order varies on ties."""
    is_link_model = isinstance(model, khop.LinkPredictor)
    return model.predict(data, data.edges.frame) if is_link_model else model.predict(data)


def get_uniform_weights(scores, compute_loss, prior):
    return [1 / len(prior)] * len(prior)


@contextmanager
def keep_all_members():
    """Patch model selection to keep every ensemble member, and limit tree models to 5 trees."""
    link_evaluator = "khop.tasks.links.evaluator.LinkEvaluator"
    with (
        patch("khop.model_selection.ensemble.fit_ensemble_weights", get_uniform_weights),
        patch("khop.model_selection.evaluator.Evaluator.standard_error", 1.0),
        patch(f"{link_evaluator}.compute_validation_score", lambda *_: (0.0,)),
        patch(f"{link_evaluator}.standard_error", 1.0),
        patch("khop.models.graphs.forest.NUM_TREES", 5),
        patch("khop.models.boosting._grow_trees", lambda *args: islice(_grow_trees(*args), 5)),
    ):
        yield


def save_fixture(model, data, directory):
    with TemporaryDirectory() as run_directory:
        model.save(run_directory)
        shutil.copy(Path(run_directory, model_file.FILE_NAME), directory)
    predict(model, data).write_parquet(directory / "expected.parquet")


@keep_all_members()
def write_fixtures(output_directory):
    for name, (estimator_class, build_tables, options) in CASES.items():
        (directory := output_directory / name).mkdir(parents=True)
        table_directory = output_directory / "columns" if name in LAYERS else directory
        for role, table in (tables := build_tables()).items():
            table.write_parquet(table_directory / f"{role}.parquet")
        data = khop.read(**tables)
        save_fixture(estimator_class(**options).fit(data), data, directory)
    tables = build_mixed_tables()
    store = khop.prepare(**tables, out=output_directory / "store", label="label", **EDGE_ROLES)
    (directory := output_directory / "from_store").mkdir()
    save_fixture(khop.NodePredictor(**TINY_OPTIONS, label_inputs=True).fit(store), store, directory)


@keep_all_members()
def write_row_fixtures(output_directory):
    """Write one database, its store, and the models of ROW_CASES, which share that database."""
    for name in "database", "database_store", *ROW_CASES:
        shutil.rmtree(output_directory / name, ignore_errors=True)
    (database := output_directory / "database").mkdir(parents=True)
    for name, table in (tables := generate_shop(800)).items():
        table.write_parquet(database / f"{name}.parquet")
    khop.prepare(database=tables, schema=SHOP_SCHEMA, out=output_directory / "database_store")
    labels = tables["orders"].select("order_id", label=pl.col("customer_id") % 3 == 0)
    for name, options in ROW_CASES.items():
        (directory := output_directory / name).mkdir()
        if "query" not in options:
            labels.write_parquet(directory / "labels.parquet")

        def select_member(task, ensemble, name=name):
            return Ensemble(member for member in ensemble if f"rows_{member.kind}" == name)

        data = read_tables(directory)
        with patch.object(RankingTask, "finalize_ensemble", select_member):
            save_fixture(khop.RowPredictor(**options).fit(data), data, directory)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    default_directory = FIXTURE_DIRECTORY / f"format{model_file.FORMAT_VERSION}"
    parser.add_argument("directory", nargs="?", type=Path, default=default_directory)
    parser.add_argument("--rows", action="store_true")
    arguments = parser.parse_args()
    if not arguments.rows:
        write_fixtures(arguments.directory)
    write_row_fixtures(arguments.directory)
