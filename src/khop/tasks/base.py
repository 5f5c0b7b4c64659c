"""The pipeline that every supervised task runs, and the steps that a task supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.data.dataset import Dataset
from khop.io.paged_table import PagedTable
from khop.model_selection.ensemble import (
    Ensemble,
    EnsembleEvaluator,
    fit_ensemble,
    get_default_weights,
)
from khop.model_selection.evaluator import Evaluator, select_metrics
from khop.model_selection.successive_halving import Trial, run_search
from khop.models.config import ModelConfig
from khop.models.heads import Heads
from khop.models.trained_network import TrainedNetwork
from khop.preprocessing.labels import Split
from khop.report import Section
from khop.report.report_data import ReportData, to_learning_curve
from khop.tables import Data
from khop.tasks.estimator import Estimator, FitResult
from khop.training import Objective, Trainer
from khop.training.context import Context
from khop.utils.state import Serializable

Baselines = dict[str, Any]
"""Fitted baseline models, by their names in metrics.json."""


class SupervisedEstimator(Estimator):
    def _fit(self, data: Data, options: Self, context: Context) -> FitResult:
        # Infer the schema, split the examples, and fit the encoders.
        task = self._create_task(data, options, context)

        search_space = task.get_search_space()
        baselines = task.fit_baselines()
        trials = run_search(task, search_space, options.effort, context)

        networks = [task.to_network(trial) for trial in trials if trial.trainer.best_epoch]
        curves = list(map(to_learning_curve, trials))
        del trials  # Frees the optimizers' state.
        ensemble = task.list_candidates(networks, baselines)
        if validation := task.score_candidates(ensemble):
            ensemble = fit_ensemble(ensemble, *validation, len(networks))
        ensemble = task.finalize_ensemble(ensemble)

        metrics = {"model": options.model, **task.evaluate(ensemble, baselines)}
        return FitResult(
            dataset=task.dataset,
            model=task.get_model(ensemble),
            ensemble=ensemble,
            metrics=metrics | {"blend": ensemble.describe()},
            report=ReportData(context.report_lines, curves, task.create_report_sections(ensemble)),
            tables=task.create_output_tables(ensemble),
            split=task.split_names,
        )

    def _create_task(self, data: Data, options: Self, context: Context) -> "Task":
        raise NotImplementedError


class Task(ABC):
    """The data of one fit, and the task-specific steps of the pipeline."""

    NETWORK_TYPE: ClassVar[type[TrainedNetwork]]
    TOLERANCE_STANDARD_ERRORS = 0.4  # Below 1, since scores of one network are correlated.
    full_batch_steps_per_epoch = 1.0
    extra_trial: ModelConfig | None = None
    split: Any

    def __init__(self, dataset: Dataset, options: Any, context: Context) -> None:
        self.dataset, self.options, self.context = dataset, options, context
        self.is_auto = options.model == "auto"

    @cached_property
    def split_names(self) -> pl.Series:
        return self.split.to_series()

    @abstractmethod
    def get_search_space(self) -> list[ModelConfig]:
        """Return the fully resolved configs, in order of priority."""

    @abstractmethod
    def fit_baselines(self) -> Baselines: ...

    @abstractmethod
    def estimate_epoch_cost(self, config: ModelConfig) -> float: ...

    @abstractmethod
    def create_trainer(self, config: ModelConfig) -> Trainer: ...

    def to_network(self, trial: Trial) -> TrainedNetwork:
        """Return the best network of `trial`, with `config.epochs` set to its best epoch."""
        config = trial.config | ModelConfig(epochs=trial.trainer.best_epoch)
        return self.NETWORK_TYPE(config, trial.trainer.best_weights())

    def list_candidates(self, networks: list[TrainedNetwork], baselines: Baselines) -> Ensemble:
        """Return `networks`, then any `baselines`, as an ensemble with the prior weights."""
        models = [(network.KIND, network) for network in networks]
        if self.is_auto:
            models += [(getattr(model, "KIND", name), model) for name, model in baselines.items()]
        weights = get_default_weights(len(networks), len(models) - len(networks))
        return Ensemble.from_models(models, weights)

    @abstractmethod
    def score_candidates(
        self, candidates: Ensemble
    ) -> tuple[list[Tensor], EnsembleEvaluator] | None:
        """Return the scores of `candidates` and their evaluator, or None to keep the prior."""

    @abstractmethod
    def finalize_ensemble(self, ensemble: Ensemble) -> Ensemble:
        """Apply the task's constraints on the weights, and drop the members that it never uses."""

    @abstractmethod
    def evaluate(self, ensemble: Ensemble, baselines: Baselines) -> dict[str, Any]:
        """Return the task's entries of metrics.json."""

    @abstractmethod
    def create_report_sections(self, ensemble: Ensemble) -> list[Section]: ...

    @abstractmethod
    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]: ...

    @abstractmethod
    def get_model(self, ensemble: Ensemble) -> Serializable:
        """Return the fitted state that prediction requires besides the schema and `ensemble`."""

    def _create_trainer(
        self, config: ModelConfig, factory: Callable[[], Objective], val: Any, **options: Any
    ) -> Trainer:
        options = config.trainer_options | options
        tolerance = self.TOLERANCE_STANDARD_ERRORS * val.standard_error
        seed, context = self.options.seed, self.context
        return Trainer(factory, **options, tolerance=tolerance, seed=seed, context=context)


class LabelTask(Task):
    """A task whose examples have label columns."""

    USES_MEDIAN_FOR_MAE = False

    def __init__(
        self,
        dataset: Dataset,
        options: Any,
        context: Context,
        split: Split,
        evaluated: Split | None = None,
    ) -> None:
        """Scores cover all examples, or only the val and test rows of `evaluated` if it is set."""
        super().__init__(dataset, options, context)
        self.split, targets = split, dataset.examples.targets
        use_median = self.USES_MEDIAN_FOR_MAE and options.metric == "mae"
        self.heads = Heads.fit(targets, split.train, use_median)
        self.scored_rows = np.flatnonzero(evaluated.val | evaluated.test) if evaluated else None
        rows = slice(None) if self.scored_rows is None else self.scored_rows
        evaluated = evaluated or split
        metrics, targets = select_metrics(self.heads, options.metric), [y[rows] for y in targets]
        self.val = Evaluator(self.heads, targets, evaluated.val[rows], metrics)
        self.test = Evaluator(self.heads, targets, evaluated.test[rows], metrics)
        row_count = len(targets[0].is_labelled)
        self.constant_scores = torch.zeros(self.heads.num_outputs).expand(row_count, -1)

    @abstractmethod
    def get_cached_scores(self, model: Any) -> Tensor:
        """Return the scores of `model`, computing them on the first call."""

    @abstractmethod
    def predict(self, ensemble: Ensemble) -> Tensor: ...

    def score_candidates(self, candidates: Ensemble) -> tuple[list[Tensor], EnsembleEvaluator]:
        return [self.get_cached_scores(member.model) for member in candidates], self.val

    def evaluate(self, ensemble: Ensemble, baselines: Baselines) -> dict[str, Any]:
        scores, labels = self.predict(ensemble), [head.label.name for head in self.heads]
        chosen_by = dict(zip(labels, self.val.metrics, strict=True))
        metrics = {"rows": self.split.count_rows(), "chosen_by": chosen_by}
        metrics |= self._compute_metrics(scores)
        if len(self.test.rows):
            metrics["test_interval"] = self.test.compute_intervals(scores, self.options.seed)
        by_name = {"constant": self.constant_scores}
        by_name |= {name: self.get_cached_scores(model) for name, model in baselines.items()}
        return metrics | {"baselines": {k: self._compute_metrics(v) for k, v in by_name.items()}}

    def _compute_metrics(self, scores: Tensor) -> dict[str, Any]:
        splits = {"val": self.val, "test": self.test}
        return {name: s.compute_metrics(scores) for name, s in splits.items() if len(s.rows)}
