"""The report sections of a model of graphs."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from torch import Tensor

from khop.explain.feature_importance import plot_feature_importance
from khop.model_selection.evaluator import Evaluator
from khop.models.graphs.loader import GraphLoader
from khop.models.graphs.network import TrainedGraphNetwork
from khop.preprocessing.molecules import draw_molecule
from khop.report import ImageGallery, Section
from khop.report.diagnostics import get_label_groups, plot_diagnostics, plot_embeddings
from khop.report.sections import format_number

MAX_SAMPLE_GRAPHS, MAX_SAMPLE_COST, NUM_DRAWN_MOLECULES = 600, 200_000, 6


def create_graph_sections(
    loader: GraphLoader, best: TrainedGraphNetwork, scores: Tensor, val: Evaluator, test: Evaluator
) -> Iterator[Section]:
    size_name = "atoms" if loader.schema.smiles else "nodes"
    yield from plot_diagnostics(val, test, scores, size_name, loader.sizes)
    sample_size = np.clip(MAX_SAMPLE_COST / (1 + loader.costs.mean()), 1, MAX_SAMPLE_GRAPHS)
    sample, network = val.subsample(int(sample_size), 0), best.load_module(loader)
    batch = loader.load_batch(sample.rows.numpy(), best.config)
    vectors = network(batch, hidden=True)[0]
    yield plot_embeddings(vectors, get_label_groups(sample), "validation graphs")

    def compute_true_label_score(scaled: dict[str, Any]) -> Tensor:
        y_true = val.heads.to_features(sample.labels).to(loader.device)
        return (network(batch._replace(**scaled))[0] * y_true).sum()

    nodes, graphs = loader.graph.nodes.features, loader.graphs.features
    yield from plot_feature_importance(
        compute_true_label_score,
        x=(batch.x, nodes.dense_columns + nodes.sparse_columns),
        dense=(batch.dense, graphs.dense_columns),
        sparse=(batch.sparse, graphs.sparse_columns),
    )
    if loader.schema.smiles:
        split = test if test.label_masks[0].any() else val
        yield from _plot_extreme_errors(loader.graphs.attributes["canonical_smiles"], split, scores)


def _plot_extreme_errors(smiles: pl.Series, split: Evaluator, scores: Tensor) -> Iterator[Section]:
    head, _, y_true, y_pred = next(split.iterate_predictions(scores))
    smiles = smiles.gather(split.rows.numpy()[split.label_masks[0]])
    censoring = split.targets[0].censoring
    order = np.abs(y_true - y_pred).sum(1).argsort(kind="stable")
    if censoring is not None:  # A censored label has no true value to show.
        order = order[censoring[order] == 0]

    def format_label(values: np.ndarray) -> str:
        if head.is_regression:
            return format_number(values[0])
        name = head.label.classes[values.argmax()]
        return f"{name} ({values.max():.0%})" if values.max() < 1 else name

    def render_molecule(row: int) -> tuple[str, list[str]]:
        labels = f"True: {format_label(y_true[row])}", f"Predicted: {format_label(y_pred[row])}"
        return b64encode(draw_molecule(smiles[row]).encode()).decode(), [smiles[row], *labels]

    for title, rows in ("Smallest errors", order), ("Largest errors", order[::-1]):
        images = list(map(render_molecule, rows[:NUM_DRAWN_MOLECULES].tolist()))
        yield ImageGallery(title, f"Held-out molecules, by {head.label.name}.", images)
