"""A fitted node model, and the scores of its ensemble on one set of inputs."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.data.dataset import Dataset, Examples
from khop.io.paged_table import PagedTable
from khop.model_selection.ensemble import Ensemble, sum_weighted
from khop.models.heads import Heads
from khop.models.loaders import NodeLoader
from khop.models.node_inputs import ROW_CHUNK_SIZE, NodeInputs
from khop.models.node_vocabulary import NodeVocabulary
from khop.preprocessing.labels import Split
from khop.tables.ids import NodeIds
from khop.training.context import Context
from khop.utils.state import Serializable

ALL_ROWS = slice(None)


@dataclass(frozen=True)
class TrainingMask(Serializable):
    """Selects the labels that may be inputs. Fields are sorted vocabulary indices or id hashes."""

    moved_to_validation: Annotated[Tensor, "moved_to_validation"]
    """The nodes of the table's training split that were used for validation."""
    held_out: Annotated[Tensor | None, "held_out"] = None
    """The labelled nodes that were excluded from training."""
    train_keys: Annotated[Tensor | None, "trained"] = None
    """The training nodes, which format 1 files store instead of `held_out`."""

    @classmethod
    def from_split(cls, examples: Examples, split: Split, keys: np.ndarray) -> Self:
        moved = split.val & (examples.split is not None and examples.split.train)
        masks = moved, examples.is_labelled & ~split.train
        return cls(*(torch.from_numpy(np.sort(keys[mask])) for mask in masks))

    def select(self, keys: np.ndarray, split: Split | None, nodes: np.ndarray) -> np.ndarray:
        """Mark the `nodes` in `split.train`, and those in no split that were not held out."""
        keys = keys[nodes]

        def is_in(sorted_keys: Tensor | None) -> np.ndarray:
            assert sorted_keys is not None
            values = sorted_keys.numpy()
            return values.searchsorted(keys) < values.searchsorted(keys, "right")

        if split is None:
            return is_in(self.train_keys) if self.held_out is None else ~is_in(self.held_out)
        is_allowed = np.zeros(len(nodes), bool)
        if self.held_out is not None:
            is_allowed = ~(split.val[nodes] | split.test[nodes] | is_in(self.held_out))
        return np.where(split.train[nodes], ~is_in(self.moved_to_validation), is_allowed)


@dataclass(frozen=True)
class NodeModel(Serializable):
    heads: Annotated[Heads, "heads"]
    is_sampled: Annotated[bool, "is_sampled"]
    vocabulary: Annotated[NodeVocabulary | None, "vocabulary"] = None
    training_mask: Annotated[TrainingMask | None, "training_mask"] = None

    def create_inputs(
        self, dataset: Dataset, loader: NodeLoader, nodes: np.ndarray | None
    ) -> NodeInputs:
        @cache
        def get_keys() -> np.ndarray:
            graph, vocabulary = dataset.graph, self.vocabulary
            return vocabulary.get_indices(graph) if vocabulary else graph.nodes.ids.hashes

        def is_visible(indices: np.ndarray) -> np.ndarray:
            if not (self.training_mask and (self.is_sampled or self.vocabulary)):
                return np.zeros(len(indices), bool)
            return self.training_mask.select(get_keys(), dataset.examples.split, indices)

        if self.is_sampled and nodes is not None and len(nodes) <= ROW_CHUNK_SIZE:
            return NodeInputs(dataset, loader, self.heads, is_visible, nodes)
        # Compute the mask once, since most nodes will be looked up repeatedly.
        get_mask = cache(lambda: is_visible(np.arange(loader.num_nodes)))
        return NodeInputs(dataset, loader, self.heads, lambda indices: get_mask()[indices], nodes)


def uses_labels(ensemble: Ensemble) -> bool:
    return any(member.weight and member.model.uses_labels for member in ensemble)


class NodeScorer:
    """Runs each model at most once with the visible labels, and once without any."""

    def __init__(self, inputs: NodeInputs) -> None:
        self.inputs, self._cache = inputs, dict[tuple[int, bool], Tensor]()
        row_count = inputs.loader.num_nodes if inputs.nodes is None else len(inputs.nodes)
        self._zeros = torch.zeros(inputs.heads.num_outputs).expand(row_count, -1)

    def get_cached_scores(self, model: Any, hide_labels: bool = False) -> Tensor:
        key = id(model), (hide_labels := hide_labels and model.uses_labels)
        if key not in self._cache:
            inputs = self.inputs.hide_labels() if hide_labels else self.inputs
            self._cache[key] = model.predict(inputs)
        return self._cache[key]

    def combine(self, ensemble: Ensemble, hide_labels: bool, rows: slice = ALL_ROWS) -> Tensor:
        if hide_labels:
            ensemble = ensemble.with_weights(m.weight_without_labels or 0.0 for m in ensemble)
        get_scores = partial(self.get_cached_scores, hide_labels=hide_labels)
        return self._zeros[rows] + ensemble.predict(lambda m: get_scores(m)[rows], sum_weighted)

    def predict(self, ensemble: Ensemble, rows: slice = ALL_ROWS) -> Tensor:
        """Return the scores of `rows`, using `weight_without_labels` where no label is nearby."""
        combine = partial(self.combine, ensemble, rows=rows)
        if not uses_labels(ensemble) or (is_near := self.inputs.has_label_nearby[rows, None]).all():
            return combine(False)
        return combine(False).where(is_near, combine(True)) if is_near.any() else combine(True)

    def to_pages(self, ensemble: Ensemble, ids: NodeIds, context: Context) -> PagedTable:
        """Return the table of predictions. The models run when the first page is requested."""
        # Use a new context, since that of `fit` references all trainers and would keep them alive.
        heads, context = self.inputs.heads, Context(context.device, context.num_threads)

        def get_page(rows: slice) -> pl.DataFrame:
            with context.activate():
                return heads.to_frame(ids[rows], self.predict(ensemble, rows))

        return PagedTable(len(ids), get_page, heads.num_outputs)
