"""The estimator behind `khop fit graphs`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import polars as pl
import torch
from torch import Tensor

from khop.data.graph_data import GRAPH
from khop.data.inspection import describe_dataset
from khop.data.loading import fit_collection_dataset
from khop.data.splits import split_examples
from khop.errors import DataError
from khop.explain.explanation import ExplainedPrediction, Explanation, get_id_index
from khop.explain.graph_occlusion import occlude_graph
from khop.io.table import quote_value
from khop.model_selection.ensemble import sum_weighted
from khop.models.graphs.forest import ExtraTrees
from khop.models.graphs.loader import GraphLoader
from khop.models.graphs.network import TrainedGraphNetwork
from khop.options.graphs import GraphOptions
from khop.preprocessing.molecules import get_atom_names
from khop.tables import Data
from khop.tasks.base import SupervisedEstimator, Task
from khop.tasks.embeddings.vectors import to_embedding_frame
from khop.tasks.graphs.attention import compute_attention_table
from khop.tasks.graphs.task import GraphModel, GraphTask, mask_invalid_molecules
from khop.training.context import Context
from khop.utils.fork_guard import fork_safe


@dataclass(kw_only=True, repr=False, eq=False)
class GraphPredictor(SupervisedEstimator, GraphOptions):
    """Predicts labels for every graph, molecule or record.

    Keyword arguments are the options of `khop fit graphs`. After `fit`, `predictions_` and
    `metrics_` hold the results of a run directory, `split_` the split of each row, and `notes_` the
    notes about the tables.
    """

    NAME, COMMAND, MODEL_TYPE = "graphs", "fit graphs", GraphModel
    MEMBER_TYPES: ClassVar = {
        "network": TrainedGraphNetwork,
        "fingerprints": ExtraTrees,
        "no_edges": ExtraTrees,
    }
    INPUTS: ClassVar = {"graphs", "edges"}
    EXTRA_MODELS = ("gct",)
    Y_ERROR_HINT = "Put the labels in a column of the table of graphs, and name it with label=."
    quiet: bool = True

    @cached_property
    def predictions_(self) -> pl.DataFrame:
        return self._collect_table("predictions.csv")[:, :-1]  # Without the split.

    def _create_task(self, data: Data, options: Self, context: Context) -> Task:
        dataset = fit_collection_dataset(data, options)
        split = split_examples(dataset, options.seed)
        context.log_to_report(*describe_dataset(dataset))
        return GraphTask(dataset, options, context, split)

    @fork_safe
    def predict(self, data: Data) -> pl.DataFrame:
        """Return a prediction for each row of the table of graphs, in order."""
        with self._open_loader(data) as loader:
            frame = self._model.heads.to_frame(loader.ids, self._compute_scores(loader))
            return mask_invalid_molecules(frame, loader)

    @fork_safe
    def embed(self, data: Data) -> pl.DataFrame:
        """Return the last hidden layer of the best network. Rows are as in `predict`."""
        with self._open_loader(data) as loader:
            vectors = self._ensemble.networks[0].predict(loader, self._model.heads, hidden=True)
            return mask_invalid_molecules(to_embedding_frame(loader.ids, vectors), loader)

    @fork_safe
    def attention(self, data: Data) -> pl.DataFrame:
        """Return the attention weight of each `target` on each `source` within each record.

        It is the mean over heads and layers. GCT's first layer, whose attention equals the column
        `prior`, is excluded unless it is the only layer.
        """
        with self._open_loader(data) as loader:
            return compute_attention_table(self._ensemble.networks, loader)

    @fork_safe
    def explain(self, data: Data, graph: Any, label: str | None = None) -> Explanation:
        """Estimate how nodes, edges and columns affect `label` (default: the first) of `graph`.

        A molecule with no id is identified by its SMILES.
        """
        with self._open_dataset(data) as (dataset, context):
            graphs, name, names = dataset.graph.node_types[GRAPH], str(graph).strip(), None
            row, schema = (
                get_id_index(graphs.ids.to_series(), name, "graph"),
                dataset.schema.collection,
            )
            if schema and schema.smiles:
                if problem := graphs.attributes["problem"][row]:
                    raise DataError(f"{quote_value(name)} has no prediction: {problem}.")
                names = get_atom_names(graphs.attributes["smiles"][row], schema.molecule_version)
            copies, occlusions = occlude_graph(dataset.graph, row, names)
            loader = GraphLoader(replace(dataset, graph=copies), self._model.prior, context.device)
            heads, scores = self._model.heads, self._compute_scores(loader)
            prediction, outputs = ExplainedPrediction.from_scores(heads, label, scores[:1], scores)
            subject = f"{'Graph' if names is None else 'Molecule'} {quote_value(name)}"
            explanation = Explanation.from_occlusions(subject, prediction, occlusions, outputs)
            return explanation.with_input_paths(data.paths)

    @contextmanager
    def _open_loader(self, data: Data) -> Iterator[GraphLoader]:
        with self._open_dataset(data) as (dataset, context):
            yield GraphLoader(dataset, self._model.prior, context.device)

    def _compute_scores(self, loader: GraphLoader) -> Tensor:
        heads = self._model.heads
        scores = self._ensemble.predict(lambda model: model.predict(loader, heads), sum_weighted)
        return torch.zeros(len(loader), heads.num_outputs) + scores
