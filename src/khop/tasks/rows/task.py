"""The pipeline's steps for labels of database rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.data.dataset import Dataset
from khop.data.rows.examples import RowExamples, RowProblem
from khop.data.splits import append_split
from khop.io.paged_table import PagedTable
from khop.model_selection.ensemble import Ensemble, Member, fit_ensemble, sum_weighted
from khop.model_selection.evaluator import Evaluator
from khop.model_selection.sampling import MiniBatchSchedule
from khop.model_selection.successive_halving import Trial
from khop.models.boosting import BoostingConfig
from khop.models.config import ModelConfig
from khop.models.heads import Heads
from khop.models.rows.features import RowFeatures, order_examples
from khop.models.rows.inputs import RowInputs
from khop.models.rows.label_inputs import LabelInputs
from khop.models.rows.network import TrainedRowNetwork
from khop.models.rows.trees import RowTrees
from khop.models.trained_network import TrainedNetwork
from khop.options.rows import RowOptions
from khop.report import Section
from khop.tasks.base import Baselines, LabelTask
from khop.tasks.rows import reporting, search_space
from khop.tasks.rows.objective import RowObjective
from khop.tasks.rows.staleness import StalenessDecay
from khop.training import Trainer
from khop.training.context import Context
from khop.utils.state import Serializable

TREES_PRIOR_WEIGHT, MAX_VALIDATION_EXAMPLES = 0.5, 4096
MAX_TREE_ROWS = {"quick": 50_000, "standard": 200_000, "thorough": 1_000_000}
_create_config = partial(BoostingConfig, l2_penalty=20.0, is_second_order=True, num_bins=64)
BOOSTING_CONFIGS = {
    "quick": _create_config(0.1, max_trees=150, max_depth=5, num_bins=32, max_rows=10_000),
    "standard": _create_config(0.04, max_trees=500, early_stopping_rounds=40, max_features=48),
    "thorough": _create_config(
        0.02, max_trees=2_000, early_stopping_rounds=100, max_rows=100_000, max_features=96
    ),
}


@dataclass(frozen=True)
class RowModel(Serializable):
    problem: Annotated[RowProblem, "problem"]
    heads: Annotated[Heads, "heads"]
    features: Annotated[RowFeatures, "features"]
    decay: Annotated[StalenessDecay, "decay"] = field(default_factory=StalenessDecay)


def compute_scores(
    ensemble: Ensemble, inputs: RowInputs, heads: Heads, rows: np.ndarray | None = None
) -> Tensor:
    """Return a row of scores for every example. It is 0 for those outside `rows`."""
    scores = ensemble.predict(lambda model: model.predict(inputs, heads, rows), sum_weighted)
    return torch.zeros(len(inputs), heads.num_outputs) + scores


class RowTask(LabelTask):
    USES_MEDIAN_FOR_MAE = True

    def __init__(
        self,
        dataset: Dataset,
        problem: RowProblem,
        options: RowOptions,
        context: Context,
        warnings: Sequence[str] = (),
    ) -> None:
        examples, graph = dataset.examples, dataset.graph
        assert isinstance(examples, RowExamples) and examples.split
        super().__init__(dataset, options, context, split := examples.split)
        self.problem, self.examples, self.warnings = problem, examples, list(warnings)
        self._order = order_examples(graph.node_types[problem.table], examples)
        self.train_rows = self._order[split.train[self._order]]
        self.labels = self.heads.encode(examples.targets, split.train)
        self.label_inputs = LabelInputs(graph, problem.table, self.heads, examples.known_labels)
        self.features = RowFeatures.fit(
            self.label_inputs, examples, self.train_rows, problem.label_delay
        )
        self.inputs = self.features.transform(self.label_inputs, examples, context.device)
        self._has_label_inputs = any(b.reads_label_table for b in self.features.aggregator.blocks)
        self._held_out_rows = np.flatnonzero(split.val | split.test)
        val_rows, mask = self._order[split.val[self._order]], np.zeros(len(split.val), bool)
        mask[val_rows[:: -(-len(val_rows) // MAX_VALIDATION_EXAMPLES)]] = True
        self.val_sample = Evaluator(self.heads, examples.targets, mask, self.val.metrics)
        self._decay = StalenessDecay()
        self._scores: dict[Any, Tensor] = {}

    def get_search_space(self) -> list[ModelConfig]:
        return search_space.list_configs(self.inputs, self.train_rows, self.options)

    def fit_baselines(self) -> Baselines:
        """Fit trees on the entity's own columns, on its past labels, and on all aggregates."""
        blocks, baselines = self.features.aggregator.feature_blocks, {}
        subsets = {
            "own_table": [block.is_own for block in blocks],
            "past_labels": [block.is_own_label for block in blocks],
            "aggregates": [True] * len(blocks),
        }
        if self._has_label_inputs:
            subsets["without_labels"] = [not block.reads_label_table for block in blocks]
        for name, mask in subsets.items():
            effort = self.options.effort if name == "aggregates" else "quick"
            if columns := np.flatnonzero(mask).tolist():
                rows = self.train_rows[-MAX_TREE_ROWS[effort] :]
                arguments = self.labels, self.val, BOOSTING_CONFIGS[effort], self.options.seed
                baselines[name] = RowTrees.fit(self.inputs, columns, rows, *arguments)
        if "aggregates" in baselines:
            baselines["aggregates"] = self._refit(baselines["aggregates"])
        return baselines

    def _refit(self, trees: RowTrees) -> RowTrees:
        """Add the validation period, which is the most recent, for the cutoffs after it."""
        is_known, time = self.split.train | self.split.val, self.examples.time
        end_time = np.nextafter(time[is_known].max(), np.inf)
        end_time = max(end_time, time[is_known].max() + (self.problem.label_delay or 0))
        if (
            not self.problem.is_forecast
            or time[self.split.val].min() < time[self.split.train].max()
        ):
            return trees
        rows = self._order[is_known[self._order]][-MAX_TREE_ROWS[self.options.effort] :]
        labels = self.heads.encode(self.examples.targets, is_known)
        return trees.refit(
            self.inputs, rows, labels, self.heads, float(end_time), self.options.seed
        )

    def estimate_epoch_cost(self, config: ModelConfig) -> float:
        return search_space.estimate_epoch_cost(config, self.inputs, self.train_rows)

    def create_trainer(self, config: ModelConfig) -> Trainer:
        options = search_space.get_trainer_options(config, self.train_rows)
        return self._create_trainer(
            config, partial(RowObjective, config, self), self.val, **options
        )

    def to_network(self, trial: Trial) -> TrainedNetwork:
        schedule = MiniBatchSchedule(trial.config, self.train_rows, 0)
        config = trial.config | ModelConfig(steps=schedule.count_steps(trial.trainer.best_epoch))
        return TrainedRowNetwork(config, trial.trainer.best_weights())

    def list_candidates(self, networks: list[TrainedNetwork], baselines: Baselines) -> Ensemble:
        models: list[tuple[str, Any]] = [(network.KIND, network) for network in networks]
        has_trees = self.options.model in ("auto", "boosting") and "aggregates" in baselines
        tree_weight = (TREES_PRIOR_WEIGHT if networks else 1.0) * has_trees
        self._baselines = baselines
        models += baselines.items() if self.is_auto or has_trees else ()
        weights = [
            (1 - tree_weight) / len(networks)
            if kind == TrainedNetwork.KIND
            else tree_weight * (kind == "aggregates")
            for kind, _ in models
        ]
        return Ensemble.from_models(models, weights)

    def score_candidates(self, candidates: Ensemble) -> Any:
        return super().score_candidates(candidates) if candidates else None

    def finalize_ensemble(self, ensemble: Ensemble) -> Ensemble:
        def predict(examples: RowExamples) -> Tensor:
            inputs = self.features.transform(self.label_inputs, examples, self.context.device)
            return compute_scores(ensemble, inputs, self.heads)

        if self.problem.is_forecast and (self.problem.query or self.problem.key_columns):
            arguments = self.examples, self.val_sample, self.features.horizon
            self._decay = StalenessDecay.fit(predict, *arguments)
        return self._fit_weights_without_labels(ensemble).prune()

    def _fit_weights_without_labels(self, ensemble: Ensemble) -> Ensemble:
        """Fit `weight_without_labels`, for predictions that are given no known label."""
        if trees := self._baselines.get("without_labels"):
            if not any(member.model is trees for member in ensemble):
                ensemble = Ensemble([*ensemble, Member("without_labels", trees, 0.0)])
            networks = (m for m in ensemble if m.is_network and not m.model.config.aggregates)
            prior = Ensemble([*networks, *(m for m in ensemble if m.model is trees)])
            prior = prior.with_weights([1 / len(prior)] * len(prior))
            scores = [self.get_cached_scores(member.model) for member in prior]
            fitted = fit_ensemble(prior, scores, self.val, len(prior) - 1)
            weights = {id(member.model): member.weight for member in fitted}
            ensemble = Ensemble(
                replace(m, weight_without_labels=weights.get(id(m.model), 0.0)) for m in ensemble
            )
        return ensemble

    def get_cached_scores(self, model: Any) -> Tensor:
        """Return the scores of `model`, which are 0 outside the validation and test splits."""
        if model not in self._scores:
            self._scores[model] = model.predict(self.inputs, self.heads, self._held_out_rows)
        return self._scores[model]

    def predict(self, ensemble: Ensemble) -> Tensor:
        scores = self.constant_scores + ensemble.predict(self.get_cached_scores, sum_weighted)
        return self._decay.apply(scores, self.examples.time - self.inputs.time)

    def evaluate(self, ensemble: Ensemble, baselines: Baselines) -> dict[str, Any]:
        warnings = {"warnings": self.warnings} if self.warnings else {}
        rows = self._order[self.split.val[self._order]]
        self._importance = reporting.rank_inputs(self, baselines.get("aggregates"), rows)
        return warnings | super().evaluate(ensemble, baselines) | {"importance": self._importance}

    def create_report_sections(self, ensemble: Ensemble) -> list[Section]:
        return reporting.create_sections(self, self.predict(ensemble), self._importance)

    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]:
        rows = np.flatnonzero(~(self.split.val | self.split.test))
        others = compute_scores(ensemble, self.inputs, self.heads, rows)
        others = self._decay.apply(others, self.examples.time - self.inputs.time)
        frame = self.heads.to_frame(self.examples.keys, self.predict(ensemble) + others)
        return {"predictions.csv": append_split(frame, self.split_names)}

    def get_model(self, ensemble: Ensemble) -> RowModel:
        return RowModel(self.problem, self.heads, self.features, self._decay)
