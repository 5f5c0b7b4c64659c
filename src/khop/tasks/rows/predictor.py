"""The estimator behind `khop fit rows`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import polars as pl
from torch import Tensor

from khop.data.dataset import Dataset
from khop.data.rows.dataset import encode_row_dataset, fit_row_dataset, remove_hidden_keys
from khop.data.rows.entities import format_time
from khop.data.rows.examples import RowExamples, fit_examples, load_examples
from khop.errors import DataError, OptionError
from khop.explain.row_occlusion import RowOccluder
from khop.io.table import format_values
from khop.models.rows.inputs import RowInputs
from khop.models.rows.label_inputs import LabelInputs
from khop.models.rows.network import TrainedRowNetwork
from khop.models.rows.trees import RowTrees
from khop.options.rows import RowOptions
from khop.options.tables import ReadOptions
from khop.tables import Data
from khop.tables.database.linking import LinkedDatabase, link_database
from khop.tables.database.schema import DatabaseSchema
from khop.tasks.base import SupervisedEstimator, Task
from khop.tasks.rows import ranking
from khop.tasks.rows.explanation import RowExplanation, explain_example, select_example
from khop.tasks.rows.leakage import exclude_leaking_columns
from khop.tasks.rows.reporting import describe_row_dataset
from khop.tasks.rows.task import RowModel, RowTask, compute_scores
from khop.training.context import Context
from khop.utils.fork_guard import fork_safe


@dataclass(kw_only=True, repr=False, eq=False)
class RowPredictor(SupervisedEstimator, RowOptions):
    """Forecasts or predicts labels for the rows of one table in a database.

    Keyword arguments are the options of `khop fit rows`. After `fit`, `predictions_` and `metrics_`
    hold the results of a run directory, `split_` the split of each example, and `notes_` the notes
    about the tables.
    """

    NAME, COMMAND, MODEL_TYPE = "rows", "fit rows", RowModel
    MEMBER_TYPES: ClassVar = {
        "network": TrainedRowNetwork,
        **dict.fromkeys(["own_table", "past_labels", "aggregates", "without_labels"], RowTrees),
        **ranking.RANKING_MEMBER_TYPES,
    }
    INPUTS: ClassVar = {"database", "labels"}
    EXTRA_MODELS = ("appnp", "boosting")
    Y_ERROR_HINT = (
        "Define the labels with query=, with table= and label=, or in khop.read(labels=)."
    )
    quiet: bool = True

    @cached_property
    def predictions_(self) -> pl.DataFrame:
        return self._collect_table("predictions.csv")[:, :-1]  # Without the split.

    def _check_data_type(self, data: object) -> None:
        if not isinstance(data, Data):
            name = type(data).__name__
            raise DataError(f"data must be the result of khop.read(database=...), not a {name}.")

    def _get_model_options(self) -> dict[str, Any]:
        """Return the options, with dates and durations as the text that is parsed from them."""
        times = {"at": self.at, "label_delay": self.label_delay}
        return super()._get_model_options() | {k: str(v) for k, v in times.items() if v is not None}

    def _create_task(self, data: Data, options: Self, context: Context) -> Task:
        database, labels = _link_data(data, options), data.tables.get("labels")
        if (schema := remove_hidden_keys(database, labels is None, options)) != database.schema:
            database = replace(_link_data(data, options, schema), notes=database.notes)
        problem, examples = fit_examples(database, labels, options)
        dataset = fit_row_dataset(database, problem, examples, options)
        dataset, warnings = exclude_leaking_columns(database, dataset, problem, options)
        context.log_to_report(*describe_row_dataset(dataset, problem))
        if problem.top:
            return ranking.RankingTask(dataset, problem, database, options, context, warnings)
        return RowTask(dataset, problem, options, context, warnings)

    @fork_safe
    def predict(self, data: Data, at: Any = None) -> pl.DataFrame:
        """Return a prediction for each row of the label table, or else for each entity.

        `at` is the cutoff time for all entities, by default that of the database's latest row.
        """
        with self._open_database(data, at) as (database, dataset, examples, context):
            if self._model.problem.top:
                return ranking.recommend_items(self._model, self._ensemble, database, dataset)
            inputs = self._compute_inputs(dataset, examples, context)
            return self._model.heads.to_frame(examples.keys, self._compute_scores(examples, inputs))

    @fork_safe
    def explain(
        self, data: Data, row: Any, at: Any = None, label: str | None = None
    ) -> RowExplanation:
        """Estimate how rows and columns affect `label` (default: the first) of the entity whose
        primary key is `row`, at the cutoff that `predict(data, at)` uses."""
        self._check_is_fitted()
        if (model := self._model).problem.top:
            raise OptionError(
                "A RANK TOP model cannot be explained. Explain a COUNT query instead."
            )
        with self._open_database(data, at) as (database, dataset, examples, context):
            example = select_example(database, model.problem.table, examples, row)
            inputs = self._compute_inputs(dataset, example, context)
            labels = LabelInputs(dataset.graph, inputs.table, model.heads, example.known_labels)
            schemas, predict = self.schema_.node_types, partial(self._compute_scores, example)
            occluder = RowOccluder(labels, schemas, model.features, example, inputs, predict)
            explanation = explain_example(database, occluder, model.heads, label)
            return explanation.with_input_paths(data.paths)

    @contextmanager
    def _open_database(
        self, data: Data, at: Any
    ) -> Iterator[tuple[LinkedDatabase, Dataset, RowExamples, Context]]:
        """Yield `data`, linked and encoded as the database of `fit` was."""
        self._check_is_fitted()
        with self._open_context(data) as (options, context):
            schema, labels = self.schema_, data.tables.get("labels")
            read_options = schema.resolve_read_options(options)
            database = _link_data(data, read_options, schema.database)
            problem = self._model.problem
            examples = load_examples(problem, schema.labels, database, labels, at, read_options)
            dataset = encode_row_dataset(schema, database, examples, read_options)
            context.log(*dataset.notes, *self._describe_missing_rows(dataset, examples))
            yield database, dataset, examples, context

    def _describe_missing_rows(self, dataset: Dataset, examples: RowExamples) -> Iterator[str]:
        """Yield notes on empty tables, and on cutoffs that are long after the latest row."""
        if empty := [name for name, nodes in dataset.graph.node_types.items() if not len(nodes)]:
            yield f"There are no rows in {format_values(empty)}. Check that the export is complete."
        features, cutoff = self._model.features, examples.time.max(keepdims=True)
        (limit,) = features.limit_cutoffs(dataset.graph, cutoff)
        if cutoff[0] - limit > features.horizon:
            yield (
                f"The cutoff {format_time(cutoff[0])} is long after the latest row, so its inputs "
                f"are those of {format_time(limit)}. Export newer rows for a current forecast."
            )

    def _compute_inputs(
        self, dataset: Dataset, examples: RowExamples, context: Context
    ) -> RowInputs:
        model = self._model
        labels = LabelInputs(dataset.graph, model.problem.table, model.heads, examples.known_labels)
        return model.features.transform(labels, examples, context.device)

    def _compute_scores(self, examples: RowExamples, inputs: RowInputs) -> Tensor:
        heads, ensemble, known = self._model.heads, self._ensemble, examples.known_labels
        if known and not known.is_labelled.any() and any(m.weight_without_labels for m in ensemble):
            ensemble = ensemble.with_weights(m.weight_without_labels or 0.0 for m in ensemble)
        scores = compute_scores(ensemble, inputs, heads)
        return self._model.decay.apply(scores, examples.time - inputs.time)


def _link_data(
    data: Data, options: ReadOptions, schema: DatabaseSchema | None = None
) -> LinkedDatabase:
    if not data.database:
        raise DataError("There is no database. Give one with --database.")
    return link_database(data.database, options, schema)
