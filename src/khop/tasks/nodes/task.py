"""The pipeline's steps for node labels."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from torch import Tensor

from khop.data.dataset import Dataset
from khop.data.splits import append_split
from khop.explain.feature_importance import plot_feature_importance
from khop.io.paged_table import PagedTable
from khop.model_selection.cost_model import estimate_full_batch_cost, estimate_mini_batch_cost
from khop.model_selection.ensemble import Ensemble, fit_ensemble, get_default_weights, sum_weighted
from khop.model_selection.sampling import MiniBatchSchedule, resolve_steps
from khop.model_selection.successive_halving import Trial
from khop.models.config import ModelConfig, resolve_fanout
from khop.models.loaders import FullBatchLoader, NodeLoader, SampledLoader
from khop.models.node_baselines import LabelPropagation, NeighbourBoosting, NeighbourVote
from khop.models.node_inputs import NodeInputs, TrainedNodeNetwork
from khop.models.node_vocabulary import NodeVocabulary
from khop.options.nodes import NodeOptions
from khop.options.training import ModelOptions
from khop.preprocessing.labels import Split
from khop.report import Section
from khop.report.diagnostics import MAX_POINTS, get_label_groups, plot_diagnostics, plot_embeddings
from khop.tasks.base import Baselines, LabelTask
from khop.tasks.nodes import search_space
from khop.tasks.nodes.objectives import FullBatchObjective, SampledObjective
from khop.tasks.nodes.scoring import NodeModel, NodeScorer, TrainingMask, uses_labels
from khop.tasks.nodes.search_space import DatasetStatistics
from khop.training import Trainer
from khop.training.context import Context

MIN_GAIN_STANDARD_ERRORS = 2.0
SUFFICIENT_RELATIVE_GAIN = 0.1  # This fraction of the baseline's loss needs no significance test.
MAX_EVALUATED_ROWS, MAX_EVALUATED_SCORES = 100_000, 2_000_000  # Per split, in sampled training.
MAX_EARLY_STOPPING_ROWS = 4096


def get_embedding_network(ensemble: Ensemble) -> TrainedNodeNetwork:
    """Return the network with the largest weight, preferring those that use the graph."""
    return min(ensemble.networks, key=lambda n: n.config.is_mlp and not n.config.smoothing)


class NodeTask(LabelTask):
    """Base class whose subclasses define the loader, search space, objective and baselines."""

    NETWORK_TYPE = TrainedNodeNetwork
    _mlp_baseline: TrainedNodeNetwork | None = None

    def _set_loader(self, loader: NodeLoader) -> None:
        is_train = self.split.train.take
        self.inputs = NodeInputs(self.dataset, loader, self.heads, is_train, self.scored_rows)
        self.scorer, self.train_rows = NodeScorer(self.inputs), self.inputs.find_labelled_nodes()
        self.statistics = DatasetStatistics.from_inputs(self.inputs, len(self.train_rows))
        self.overrides = ModelConfig.from_options(self.options, ModelOptions)

    def _fit_mlp_baseline(self, config: ModelConfig) -> Baselines:
        if self.statistics.is_featureless:
            return {}
        trainer = self.create_trainer(config)
        trainer.train(trainer.epochs or 0)
        self._mlp_baseline = TrainedNodeNetwork(config, trainer.best_weights())
        return {"no_graph": self._mlp_baseline}

    def get_cached_scores(self, model: Any) -> Tensor:
        return self.scorer.get_cached_scores(model)

    def predict(self, ensemble: Ensemble) -> Tensor:
        return self.scorer.predict(ensemble)

    def finalize_ensemble(self, ensemble: Ensemble) -> Ensemble:
        """Fit `weight_without_labels` and prune, keeping the best network for embeddings."""
        if self.is_auto and self._mlp_baseline and not self._beats_mlp_baseline(ensemble):
            ensemble = ensemble.with_weights(float(m.model is self._mlp_baseline) for m in ensemble)
        fallback = self._fit_without_labels(ensemble) if uses_labels(ensemble) else ensemble
        weights = {id(member.model): member.weight for member in fallback}
        result = (replace(m, weight_without_labels=weights.get(id(m.model), 0.0)) for m in ensemble)
        return Ensemble(result).prune(keep=ensemble[0].model)

    def _beats_mlp_baseline(self, ensemble: Ensemble) -> bool:
        """Test whether `ensemble` has lower validation losses than the MLP, by a paired test.

        It applies only to skewed labels, where a few rows can favour an overfitted ensemble.
        """
        if not all(head.link == "log" for head in self.heads):
            return True
        total = self.constant_scores + ensemble.predict(self.get_cached_scores, sum_weighted)
        baseline_losses, ensemble_losses = (
            self.heads.compute_row_losses(scores[self.val.rows], self.val.labels)
            for scores in (self.get_cached_scores(self._mlp_baseline), total)
        )
        gains = baseline_losses - ensemble_losses
        margin = MIN_GAIN_STANDARD_ERRORS * gains.std(correction=0) * len(gains) ** 0.5
        return bool(gains.sum() > min(margin, SUFFICIENT_RELATIVE_GAIN * baseline_losses.sum()))

    def _fit_without_labels(self, ensemble: Ensemble) -> Ensemble:
        """Fit an ensemble of the members that were trained without label inputs.

        The other members memorize the training graph, so validation would overestimate them.
        """
        members = Ensemble(member for member in ensemble if not member.model.uses_labels)
        network_count = sum(member.model is not self._mlp_baseline for member in members)
        if not network_count:
            members, network_count = Ensemble(ensemble[:1]), 1
        weights = get_default_weights(network_count, len(members) - network_count)
        prior = members.with_weights(weights)
        scores = [self.scorer.get_cached_scores(m.model, hide_labels=True) for m in members]
        return fit_ensemble(prior, scores, self.val, network_count)

    def evaluate(self, ensemble: Ensemble, baselines: Baselines) -> dict[str, Any]:
        metrics = super().evaluate(ensemble, baselines)
        results = metrics.pop("baselines")
        if uses_labels(ensemble):
            metrics["without_labels"] = self._compute_metrics(self.scorer.combine(ensemble, True))
        # Without features, the best model that ignores the graph is the constant.
        constant = dict.fromkeys(["constant", "no_graph"], results["constant"])
        metrics["baselines"] = constant | results
        if self.scored_rows is not None:
            metrics["scored_rows"] = {"val": len(self.val.rows), "test": len(self.test.rows)}
        return metrics

    def create_report_sections(self, ensemble: Ensemble) -> list[Section]:
        inputs, loader, sample = self.inputs, self.inputs.loader, self.val.subsample(MAX_POINTS, 0)
        network = get_embedding_network(ensemble).load_module(inputs)
        # No held-out label is an input, so these nodes need no cross-fitting.
        subgraph = loader.sample(network.config, inputs.output_nodes[sample.rows.numpy()])
        batch = loader.collate(network, subgraph, inputs.get_label_feature_function(network.config))
        y_true = self.heads.to_features(sample.labels).to(loader.device)
        features = batch.get_named_features(loader.graph.nodes.features)
        degrees = loader.get_degrees(inputs.output_nodes)

        def compute_true_label_score(scaled: dict[str, Any]) -> Tensor:
            return (network.forward_batch(batch.with_features(**scaled)) * y_true).sum()

        vectors, scores = network.forward_batch(batch, hidden=True), self.predict(ensemble)
        return [
            *plot_diagnostics(self.val, self.test, scores, "neighbours", degrees.sum(1)),
            plot_embeddings(vectors, get_label_groups(sample), "validation nodes"),
            *plot_feature_importance(compute_true_label_score, **features),
        ]

    def _create_pages(self, scorer: NodeScorer, ensemble: Ensemble) -> PagedTable:
        pages = scorer.to_pages(ensemble, self.dataset.graph.nodes.ids, self.context)
        names = self.split_names
        return replace(pages, get_page=lambda rows: append_split(pages.get_page(rows), names[rows]))


class FullBatchNodeTask(NodeTask):
    def __init__(
        self, dataset: Dataset, options: NodeOptions, context: Context, split: Split
    ) -> None:
        super().__init__(dataset, options, context, split)
        self._vocabulary = NodeVocabulary.from_graph(dataset.graph)
        self._set_loader(FullBatchLoader(dataset.graph, context.device, self._vocabulary))
        self.extra_trial = search_space.NO_LABEL_INPUTS if self.is_auto else None

    def get_search_space(self) -> list[ModelConfig]:
        configs = [self.overrides]
        if self.is_auto:
            homophily = search_space.compute_homophily(self.inputs)
            effort = self.options.effort
            configs = search_space.list_full_batch_configs(self.statistics, homophily, effort)
            configs = [search_space.apply_overrides(config, self.overrides) for config in configs]
        return [search_space.resolve_config(config, self.statistics) for config in configs]

    def fit_baselines(self) -> Baselines:
        config = search_space.resolve_config(search_space.MLP_BASELINE, self.statistics)
        return self._fit_mlp_baseline(config) | {
            "label_propagation": LabelPropagation.fit(self.inputs, self.val),
            "boosting": NeighbourBoosting.fit(self.inputs, self.val, self.options.seed),
        }

    def estimate_epoch_cost(self, config: ModelConfig) -> float:
        return estimate_full_batch_cost(config, self.inputs.loader, self.heads.num_outputs)

    def create_trainer(self, config: ModelConfig) -> Trainer:
        factory = partial(FullBatchObjective, config, self.inputs, self.val)
        return self._create_trainer(config, factory, self.val)

    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]:
        return {"predictions.csv": self._create_pages(self.scorer, ensemble).collect()}

    def get_model(self, ensemble: Ensemble) -> NodeModel:
        if not (uses_labels(ensemble) or self.statistics.is_featureless):
            return NodeModel(self.heads, False)  # Ids are user data: save them only if needed.
        keys = np.arange(self._vocabulary.num_nodes)
        mask = TrainingMask.from_split(self.dataset.examples, self.split, keys)
        return NodeModel(self.heads, False, self._vocabulary, mask)


class SampledNodeTask(NodeTask):
    full_batch_steps_per_epoch = 2.5

    def __init__(
        self, dataset: Dataset, options: NodeOptions, context: Context, split: Split
    ) -> None:
        num_outputs = sum(len(label.classes) or 1 for label in dataset.schema.labels)
        max_rows = min(MAX_EVALUATED_SCORES // num_outputs, MAX_EVALUATED_ROWS)
        max_rows = max(max_rows, MAX_EARLY_STOPPING_ROWS)

        def subsample(mask: np.ndarray) -> np.ndarray:
            rows, result = np.flatnonzero(mask), np.zeros_like(mask)
            rows = rows[dataset.graph.nodes.ids.hashes[rows].argsort()]  # Independent of row order.
            result[np.random.default_rng(options.seed).permutation(rows)[:max_rows]] = True
            return result

        evaluated = Split(split.train, subsample(split.val), subsample(split.test))
        super().__init__(dataset, options, context, split, evaluated)
        self._set_loader(SampledLoader(dataset.graph, context.device))
        self._early_stopping_val = self.val.subsample(MAX_EARLY_STOPPING_ROWS, options.seed)

    def get_search_space(self) -> list[ModelConfig]:
        effort = self.options.effort
        configs = search_space.list_sampled_configs(self.statistics, self.overrides, effort)
        return list(map(self._resolve_config, configs))

    def fit_baselines(self) -> Baselines:
        config = self._resolve_config(search_space.SAMPLED_MLP_BASELINE)
        return self._fit_mlp_baseline(config) | {"label_propagation": NeighbourVote()}

    def estimate_epoch_cost(self, config: ModelConfig) -> float:
        step_cost = estimate_mini_batch_cost(config, self.inputs.loader, self.heads.num_outputs)
        return self._create_schedule(config).steps_per_round * step_cost

    def create_trainer(self, config: ModelConfig) -> Trainer:
        schedule, val = self._create_schedule(config), self._early_stopping_val
        group = self.context.process_group
        factory = partial(SampledObjective, config, self.inputs, val, schedule, group)
        return self._create_trainer(config, factory, val, **schedule.trainer_options)

    def to_network(self, trial: Trial) -> TrainedNodeNetwork:
        steps = self._create_schedule(trial.config).count_steps(trial.trainer.best_epoch)
        config = trial.config | ModelConfig(steps=steps)
        return TrainedNodeNetwork(config, trial.trainer.best_weights())

    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]:
        scorer = NodeScorer(replace(self.inputs, nodes=None))
        return {"predictions.csv": self._create_pages(scorer, ensemble)}

    def get_model(self, ensemble: Ensemble) -> NodeModel:
        if not any(member.model.uses_labels for member in ensemble):
            return NodeModel(self.heads, True)
        keys = self.dataset.graph.nodes.ids.hashes
        mask = TrainingMask.from_split(self.dataset.examples, self.split, keys)
        return NodeModel(self.heads, True, None, mask)

    def _resolve_config(self, config: ModelConfig) -> ModelConfig:
        config = search_space.resolve_config(resolve_fanout(config), self.statistics)
        return resolve_steps(config, len(self.train_rows))

    def _create_schedule(self, config: ModelConfig) -> MiniBatchSchedule:
        return MiniBatchSchedule(config, self.train_rows, self.options.seed)
