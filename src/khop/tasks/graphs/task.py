"""The pipeline's steps for graph labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.data.dataset import Dataset
from khop.data.splits import append_split, rank_ids
from khop.io.paged_table import PagedTable
from khop.io.table import make_unique_name
from khop.model_selection.ensemble import Ensemble, sum_weighted
from khop.models.config import ModelConfig
from khop.models.graphs.forest import ExtraTrees
from khop.models.graphs.loader import GraphBatch, GraphLoader
from khop.models.graphs.network import GraphLevelNetwork, TrainedGraphNetwork
from khop.models.graphs.prior import CodePrior
from khop.models.heads import Heads
from khop.models.trained_network import TrainedNetwork
from khop.options.graphs import GraphOptions
from khop.preprocessing.labels import Split
from khop.report import Section
from khop.tasks.base import Baselines, LabelTask
from khop.tasks.graphs.reporting import create_graph_sections
from khop.tasks.graphs.search_space import list_configs
from khop.training import Objective, Trainer
from khop.training.context import Context
from khop.utils.state import Serializable

FOREST_PRIOR_WEIGHT = 0.4


@dataclass(frozen=True)
class GraphModel(Serializable):
    heads: Annotated[Heads, "heads"]
    prior: Annotated[CodePrior | None, "prior"] = None


def mask_invalid_molecules(frame: pl.DataFrame, loader: GraphLoader) -> pl.DataFrame:
    """Set the results of unparsable molecules to null, and add a column with the cause."""
    if not loader.schema.smiles:
        return frame
    problems = loader.graphs.attributes["problem"]
    results = pl.when(problems.is_null()).then(pl.nth(range(1, frame.width)))
    name = make_unique_name(problems.name, frame.columns)
    return frame.with_columns(results, problems.alias(name))


class GraphTask(LabelTask):
    NETWORK_TYPE = TrainedGraphNetwork

    def __init__(
        self, dataset: Dataset, options: GraphOptions, context: Context, split: Split
    ) -> None:
        super().__init__(dataset, options, context, split)
        schema, prior = dataset.schema.collection, None
        assert schema
        if schema.vocabulary and schema.code and options.model in ("auto", "gct"):
            prior = CodePrior.fit(dataset.graph, split.train, len(schema.vocabulary.codes))
        self.loader = loader = GraphLoader(dataset, prior, context.device)
        ids = loader.graphs.attributes.get("canonical_smiles", loader.ids)
        order = rank_ids(ids).argsort(kind="stable")  # So that row order has no effect.
        self.train_rows = order[split.train[order]]
        self.labels = self.heads.encode(dataset.examples.targets, split.train)
        self._scores: dict[int, Tensor] = {}

    def get_search_space(self) -> list[ModelConfig]:
        is_regression = bool(self.heads.is_regression.all())
        return list_configs(self.loader, self.train_rows, is_regression, self.options)

    def fit_baselines(self) -> Baselines:
        arguments = self.loader, self.train_rows, self.labels, self.heads
        forest = ExtraTrees.fit(*arguments, self.options.seed)
        return {"fingerprints" if self.loader.schema.smiles else "no_edges": forest}

    def estimate_epoch_cost(self, config: ModelConfig) -> float:
        """Return the steps per epoch. The unit is arbitrary, as all configs have fixed epochs."""
        return math.ceil(len(self.train_rows) / config.batch_size)

    def create_trainer(self, config: ModelConfig) -> Trainer:
        interval = min(5, math.ceil(100 / self.estimate_epoch_cost(config)))
        factory = partial(GraphObjective, config, self)
        return self._create_trainer(config, factory, self.val, validation_interval=interval)

    def list_candidates(self, networks: list[TrainedNetwork], baselines: Baselines) -> Ensemble:
        candidates = super().list_candidates(networks, baselines)
        if not self.is_auto:
            return candidates
        weight = (1 - FOREST_PRIOR_WEIGHT) / len(networks)
        return candidates.with_weights([weight] * len(networks) + [FOREST_PRIOR_WEIGHT])

    def finalize_ensemble(self, ensemble: Ensemble) -> Ensemble:
        """Drop baselines with weight 0. Networks are kept to provide embeddings and attention."""
        return Ensemble(member for member in ensemble if member.weight or member.is_network)

    def get_cached_scores(self, model: Any) -> Tensor:
        if id(model) not in self._scores:
            self._scores[id(model)] = model.predict(self.loader, self.heads)
        return self._scores[id(model)]

    def predict(self, ensemble: Ensemble) -> Tensor:
        return self.constant_scores + ensemble.predict(self.get_cached_scores, sum_weighted)

    def create_report_sections(self, ensemble: Ensemble) -> list[Section]:
        best, scores = ensemble.networks[0], self.predict(ensemble)
        return list(create_graph_sections(self.loader, best, scores, self.val, self.test))

    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]:
        frame = self.heads.to_frame(self.loader.ids, self.predict(ensemble))
        frame = mask_invalid_molecules(frame, self.loader)
        return {"predictions.csv": append_split(frame, self.split_names)}

    def get_model(self, ensemble: Ensemble) -> GraphModel:
        return GraphModel(self.heads, self.loader.prior)


class GraphObjective(Objective):
    network: GraphLevelNetwork

    def __init__(self, config: ModelConfig, task: GraphTask) -> None:
        self.config, self.task, loader, rows = config, task, task.loader, task.train_rows
        shape = loader.get_input_shape(config)
        self.network = GraphLevelNetwork(config, shape, task.heads.num_outputs)
        self.network.fit_scaler(loader.dense[rows], loader.sizes[rows])

    def losses(self) -> Iterator[Tensor]:
        task, group = self.task, self.task.context.process_group
        shuffled = task.train_rows[torch.randperm(len(task.train_rows)).numpy()]
        # Equal batch sizes, because a small last batch would give a noisy step.
        for rows in np.array_split(shuffled, -(-len(shuffled) // self.config.batch_size)):
            batch = task.loader.load_batch(rows[group.shard], self.config)
            scores, auxiliary_loss = self.network(batch)
            labels = task.labels[torch.from_numpy(rows)].to(scores.device)
            loss = task.heads.compute_loss(group.pad_shard(scores, len(rows)), labels)
            yield loss if auxiliary_loss is None else loss + auxiliary_loss / group.size

    def validate(self) -> tuple[float, ...]:
        scores = torch.zeros_like(self.task.labels.values)
        for rows, batch in self._val_batches:
            scores[rows] = self.network(batch)[0].cpu()
        return self.task.val.compute_validation_score(scores)

    @cached_property
    def _val_batches(self) -> list[tuple[np.ndarray, GraphBatch]]:
        loader, val_rows = self.task.loader, self.task.val.rows.numpy()
        batches = loader.split_for_prediction(val_rows)
        return [(rows, loader.load_batch(rows, self.config)) for rows in batches]
