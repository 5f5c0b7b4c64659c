"""The estimator behind `khop fit nodes`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from torch import Tensor

from khop.data.dataset import Dataset
from khop.data.loading import check_labels, fit_node_dataset
from khop.data.splits import split_examples
from khop.explain.explanation import ExplainedPrediction, Explanation, get_id_index
from khop.explain.occlusion import OcclusionBatch
from khop.io.table import format_count, quote_value
from khop.models.loaders import SampledLoader
from khop.models.node_baselines import LabelPropagation, NeighbourBoosting, NeighbourVote
from khop.models.node_inputs import NodeInputs, TrainedNodeNetwork
from khop.options.nodes import NodeOptions
from khop.tables import Data
from khop.tables.ids import NodeIds
from khop.tasks.base import SupervisedEstimator, Task
from khop.tasks.embeddings.vectors import to_embedding_pages
from khop.tasks.node_level import create_loader, describe_and_select_sampling, select_nodes
from khop.tasks.nodes.scoring import NodeModel, NodeScorer, uses_labels
from khop.tasks.nodes.task import FullBatchNodeTask, SampledNodeTask, get_embedding_network
from khop.training.context import Context
from khop.utils.fork_guard import fork_safe


@dataclass(kw_only=True, repr=False, eq=False)
class NodePredictor(SupervisedEstimator, NodeOptions):
    """Predicts labels for every node, from the node table and the graph.

    Keyword arguments are the options of `khop fit nodes`. After `fit`, `predictions_` is the result
    of `predict` on the same tables, `split_` the split of each of its rows, `metrics_` the metrics,
    and `notes_` the notes about the tables.
    """

    NAME, COMMAND, MODEL_TYPE = "nodes", "fit nodes", NodeModel
    MEMBER_TYPES: ClassVar = {
        "network": TrainedNodeNetwork,
        "label_propagation": LabelPropagation,
        "neighbour_vote": NeighbourVote,
        "boosting": NeighbourBoosting,
    }
    Y_ERROR_HINT = "Put the labels in a column of the node table, and name it with label=."
    quiet: bool = True

    @cached_property
    def predictions_(self) -> pl.DataFrame:
        return self._collect_table("predictions.csv")[:, :-1]  # Without the split.

    def _create_task(self, data: Data, options: Self, context: Context) -> Task:
        dataset = fit_node_dataset(data, options, context.log)
        num_outputs = sum(len(label.classes) or 1 for label in dataset.schema.labels)
        is_sampled = describe_and_select_sampling(dataset, options, num_outputs, context)
        check_labels(dataset, data)
        task_type = SampledNodeTask if is_sampled else FullBatchNodeTask
        return task_type(dataset, options, context, split_examples(dataset, options.seed))

    @fork_safe
    def predict(self, data: Data, only: Any = None, *, paged: bool = False) -> Any:
        """Return a row for each node: those of the node table, then those only in the edges.

        Args:
            only: Ids, or a table of ids, to return rows for instead.
            paged: Return an iterable of frames, for a result that is too large for memory.
        """
        self._check_is_fitted()
        models = [member.model for member in self._ensemble]
        with self._open_inputs(data, only, models) as (inputs, ids, context):
            if uses_labels(self._ensemble) and only is None and not self.quiet:
                context.log(_describe_label_inputs(inputs))
            pages = NodeScorer(inputs).to_pages(self._ensemble, ids, context)
            return pages if paged else pages.collect()

    @fork_safe
    def embed(self, data: Data, only: Any = None, *, paged: bool = False) -> Any:
        """Return the last hidden layer of the highest-weighted network, with rows as in `predict`.

        An MLP without smoothing is used only if the ensemble has no other network.
        """
        self._check_is_fitted()
        network = get_embedding_network(self._ensemble)
        with self._open_inputs(data, only, [network]) as (inputs, ids, _):
            pages = to_embedding_pages(ids, network.predict(inputs, hidden=True))
            return pages if paged else pages.collect()

    @fork_safe
    def explain(self, data: Data, node: Any, label: str | None = None) -> Explanation:
        """Estimate how nodes, edges and columns affect `label` (default: the first) of `node`."""
        with self._open_dataset(data) as (dataset, context):
            model, ensemble, device = self._model, self._ensemble, context.device

            def predict_nodes(dataset: Dataset, nodes: np.ndarray) -> Tensor:
                loader = create_loader(dataset.graph, device, model.vocabulary, model.is_sampled)
                return NodeScorer(model.create_inputs(dataset, loader, nodes)).predict(ensemble)

            ids, name = dataset.graph.nodes.ids.to_series(), str(node).strip()
            seeds = np.array([get_id_index(ids, name, "node")])
            batch = OcclusionBatch(dataset.graph, seeds, uses_labels(self._ensemble))
            examples = batch.create_examples(dataset.examples)
            copies = replace(dataset, graph=batch.create_graph(), load_examples=lambda: examples)
            scores = predict_nodes(dataset, seeds), predict_nodes(copies, batch.get_seed_indices(0))
            prediction, outputs = ExplainedPrediction.from_scores(model.heads, label, *scores)
            subject, occlusions = f"Node {quote_value(name)}", batch.describe_occlusions(ids)
            result = Explanation.from_occlusions(subject, prediction, occlusions, outputs, (name,))
            return result.with_input_paths(data.paths)

    @contextmanager
    def _open_inputs(
        self, data: Data, only: Any, models: list[Any]
    ) -> Iterator[tuple[NodeInputs, NodeIds, Context]]:
        """Yield the inputs for `models`, reading only the neighbourhoods of `only` if possible."""
        model, is_featureless = self._model, not self.schema_.has_node_features
        can_sample = model.is_sampled or all(
            isinstance(m, TrainedNodeNetwork) and SampledLoader.supports(m.config, is_featureless)
            for m in models
        )
        with self._open_dataset(data, allow_memory_map=can_sample) as (dataset, context):
            ids, nodes = select_nodes(dataset.graph, only)
            use_sampling = model.is_sampled or (can_sample and only is not None)
            loader = create_loader(dataset.graph, context.device, model.vocabulary, use_sampling)
            yield model.create_inputs(dataset, loader, nodes), ids, context


def _describe_label_inputs(inputs: NodeInputs) -> str:
    if label_count := len(inputs.find_labelled_nodes()):
        return f"Using {format_count(label_count, 'known label')} as inputs."
    return (
        "Using no labels as inputs. This model can use them: if any are known, pass the label "
        "column. A label held out during fit is used only if its split column has the value train."
    )
