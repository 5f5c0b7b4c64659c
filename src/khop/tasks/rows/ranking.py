"""The pipeline's steps for a query with RANK TOP, which recommends items to each entity."""

from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import polars as pl

from khop.data.dataset import Dataset
from khop.data.rows.examples import RowExamples, RowProblem
from khop.data.rows.query.items import ItemEvents
from khop.data.splits import append_split
from khop.errors import DataError, OptionError
from khop.io.paged_table import PagedTable
from khop.metrics.ranking import compute_top_k_metrics
from khop.metrics.supervised import compute_bootstrap_interval
from khop.model_selection.ensemble import Ensemble
from khop.model_selection.evaluator import Evaluator
from khop.models.boosting import BoostingConfig
from khop.models.config import ModelConfig
from khop.models.heads import Heads
from khop.models.rows.candidates import get_entries
from khop.models.rows.features import RowFeatures, order_examples
from khop.models.rows.label_inputs import LabelInputs
from khop.models.rows.ranker import (
    CPU,
    BoostedRanker,
    ItemHeuristic,
    Ranking,
    RankingInputs,
    compute_item_features,
    stack_features,
    to_tree_inputs,
)
from khop.models.rows.trees import RowTrees
from khop.models.trained_network import TrainedNetwork
from khop.options.rows import RowOptions
from khop.preprocessing.labels import LabelEncoder, Target
from khop.report import Section, TableSection
from khop.report.schema_diagram import plot_schema
from khop.tables.database.linking import LinkedDatabase
from khop.tasks.base import Baselines, Task
from khop.tasks.rows.task import RowModel
from khop.training.context import Context

RANKING_MEMBER_TYPES: dict[str, Any] = {
    "ranker": BoostedRanker,
    "recent_popularity": ItemHeuristic,
    "repeats": ItemHeuristic,
}
_create_config = partial(BoostingConfig, l2_penalty=20.0, num_bins=64, max_features=48)
RANKER_CONFIGS = {
    "quick": _create_config(
        0.15, max_trees=100, early_stopping_rounds=10, max_depth=5, num_bins=32, max_rows=50_000
    ),
    "standard": _create_config(0.1, max_trees=200, max_rows=60_000),
    "thorough": _create_config(
        0.05, max_trees=1_000, early_stopping_rounds=50, max_rows=200_000, max_features=64
    ),
}
MAX_NEGATIVE_PAIRS = {"quick": 100_000, "standard": 250_000, "thorough": 1_500_000}
TYPICAL_CANDIDATE_COUNT, MAX_AGGREGATES = 120, 12
MAX_CORRELATION_PAIRS, NUM_LISTED_EXAMPLES = 20_000, 6


def _create_inputs(
    problem: RowProblem, database: LinkedDatabase, dataset: Dataset
) -> RankingInputs:
    assert problem.top and isinstance(dataset.examples, RowExamples)
    events = ItemEvents.from_problem(problem, database)
    return RankingInputs(dataset.schema, dataset.graph, events, dataset.examples, problem.top)


def recommend_items(
    model: RowModel, ensemble: Ensemble, database: LinkedDatabase, dataset: Dataset
) -> pl.DataFrame:
    """Return a row for each example and rank, with the item and its score."""
    inputs = _create_inputs(model.problem, database, dataset)
    examples, labels = inputs.examples, LabelInputs(inputs.graph, model.problem.table)
    entity_x = model.features.transform(labels, examples, CPU).aggregates
    rows = np.arange(len(examples.index))
    (ranking,) = Ranking.from_models([ensemble[0].model], inputs, entity_x, rows)
    return inputs.events.to_frame(examples.keys, ranking.items, ranking.scores)


class RankingTask(Task):
    """Fits a ranker and two heuristics, and keeps the best on validation data."""

    def __init__(
        self,
        dataset: Dataset,
        problem: RowProblem,
        database: LinkedDatabase,
        options: RowOptions,
        context: Context,
        warnings: list[str],
    ) -> None:
        super().__init__(dataset, options, context)
        if options.model not in ("auto", "boosting") or options.metric or options.task:
            raise OptionError(
                "RANK TOP uses boosted trees, selected by MAP. Remove --model, --metric and --task."
            )
        self.problem, self.metric, self.warnings = problem, f"map@{problem.top}", warnings
        self.inputs = _create_inputs(problem, database, dataset)
        self.examples, self.split = self.inputs.examples, self.inputs.examples.split
        self.true_items = self.inputs.events.find_true_items(self.examples)
        self._order = order_examples(dataset.graph.node_types[problem.table], self.examples)
        self._rankings: dict[Any, Ranking] = {}

    def get_search_space(self) -> list[ModelConfig]:
        return []

    def estimate_epoch_cost(self, config: ModelConfig) -> NoReturn:
        raise TypeError("A ranking has no network.")

    create_trainer = estimate_epoch_cost

    def fit_baselines(self) -> Baselines:
        self._ranker, entity_x = self._fit_ranker()
        baselines = {"recent_popularity": ItemHeuristic("popularity")}
        baselines["repeats"] = ItemHeuristic("repeat")
        models: list[Any] = [self._ranker, *baselines.values()]
        rankings = Ranking.from_models(models, self.inputs, entity_x, self._held_out_rows)
        self._rankings = dict(zip(models, rankings, strict=True))
        return baselines

    def list_candidates(self, networks: list[TrainedNetwork], baselines: Baselines) -> Ensemble:
        models = [("ranker", self._ranker), *(baselines.items() if self.is_auto else ())]
        return Ensemble.from_models(models, [1.0] * len(models))

    def score_candidates(self, candidates: Ensemble) -> None:
        return None

    def finalize_ensemble(self, ensemble: Ensemble) -> Ensemble:
        scores = [self._compute_metrics(member.model)["val"][self.metric] for member in ensemble]
        return Ensemble([ensemble[int(np.argmax(scores))]])

    def evaluate(self, ensemble: Ensemble, baselines: Baselines) -> dict[str, Any]:
        model, name = ensemble[0].model, self.inputs.events.name
        values = self._score_examples(model, self.split.test)[self.metric]
        bounds = compute_bootstrap_interval(
            lambda x, _: x.mean(), values, values, self.options.seed
        )
        metrics: dict[str, Any] = {"warnings": self.warnings} if self.warnings else {}
        metrics |= {"rows": self.split.count_rows(), "chosen_by": {name: self.metric}}
        metrics |= self._compute_metrics(model) | {"test_interval": {self.metric: bounds}}
        return metrics | {"baselines": {k: self._compute_metrics(v) for k, v in baselines.items()}}

    def create_report_sections(self, ensemble: Ensemble) -> list[Section]:
        ranking, names = self._rankings[ensemble[0].model], self.inputs.events.items.cast(pl.String)
        rows = []
        for row in self._order[self.split.test[self._order]][-NUM_LISTED_EXAMPLES:]:
            lists = ranking.items[row], self.true_items[[row]].indices
            texts = (", ".join(names.gather(items[items >= 0][:10])) for items in lists)
            rows.append((", ".join(map(str, self.examples.keys.row(row))), *texts))
        header = [", ".join(self.examples.keys.columns), "Recommended", "Actual"]
        caption = "Test examples, with up to 10 items each."
        table = TableSection("Example recommendations", caption, header, rows)
        return [table, plot_schema(self.dataset, self.problem.table)]

    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]:
        ranking = self._rankings[ensemble[0].model]
        frame = self.inputs.events.to_frame(self.examples.keys, ranking.items, ranking.scores)
        split_names = self.split_names.gather(np.nonzero(ranking.items >= 0)[0])
        return {"predictions.csv": append_split(frame, split_names)}

    def get_model(self, ensemble: Ensemble) -> RowModel:
        return RowModel(self.problem, self._ranker.heads, self._entity_features)

    @cached_property
    def _held_out_rows(self) -> np.ndarray:
        return np.flatnonzero(self.split.val | self.split.test)

    def _score_examples(self, model: Any, mask: np.ndarray) -> dict[str, np.ndarray]:
        rows = self._order[mask[self._order]]
        items = self._rankings[model].items[rows]
        hits = get_entries(self.true_items, rows.repeat(items.shape[1]), items.clip(0).ravel())
        true_counts = np.diff(self.true_items.indptr)[rows]
        return compute_top_k_metrics(hits.reshape(items.shape) & (items >= 0), true_counts)

    def _compute_metrics(self, model: Any) -> dict[str, Any]:
        masks = {"val": self.split.val, "test": self.split.test}
        return {
            split: {name: float(x.mean()) for name, x in self._score_examples(model, mask).items()}
            for split, mask in masks.items()
        }

    def _sample_pairs(self, negative_rate: float) -> list[np.ndarray]:
        """Return the example, item, label and features of the training and validation pairs."""
        rng, chunks = np.random.default_rng(self.options.seed), []
        for chunk in self.inputs.iterate_chunks(self._order[~self.split.test[self._order]]):
            rows = chunk.examples[chunk.pairs.rows]
            y = get_entries(self.true_items, rows, chunk.pairs.items)
            pairs = chunk.pairs.select(mask := y | (rng.random(len(y)) < negative_rate))
            chunks.append((rows[mask], pairs.items, y[mask], stack_features(pairs)))
        return [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]

    def _fit_ranker(self) -> tuple[BoostedRanker, np.ndarray]:
        """Return the ranker, and the aggregates of every example's entity."""
        inputs, effort, seed = self.inputs, self.options.effort, self.options.seed
        pair_count = TYPICAL_CANDIDATE_COUNT * self.split.train.sum()
        negative_rate = float(min(1, MAX_NEGATIVE_PAIRS[effort] / pair_count))
        rows, items, y, x = self._sample_pairs(negative_rate)
        time, is_train = self.examples.time[rows], self.split.train[rows]
        if not (y[is_train].any() and len(y[~is_train])):
            raise DataError(
                f"No {inputs.events.name} in a training window occurred before its cutoff, so "
                "there is nothing to recommend. List a column whose values recur."
            )
        train = np.flatnonzero(is_train)
        sample = train[:: 1 + len(train) // MAX_CORRELATION_PAIRS]

        self._entity_features = self._fit_aggregates(
            self.problem.table, self.examples.select(rows[sample]), y[sample]
        )
        labels = LabelInputs(inputs.graph, self.problem.table)
        entity_x = self._entity_features.transform(labels, self.examples, CPU).aggregates
        columns, item_features = [x, entity_x[rows]], None
        if inputs.item_table:
            examples = inputs.create_item_examples(items[sample], time[sample])
            item_features = self._fit_aggregates(inputs.item_table, examples, y[sample])
            item_x, inverse = compute_item_features(item_features, inputs, items, time)
            columns.append(item_x[inverse])
        tree_inputs = to_tree_inputs(inputs, x := np.hstack(columns), time)

        is_any = np.ones(len(y), bool)
        targets = [Target(LabelEncoder("relevant", "multilabel", ["true"]), y[:, None], is_any)]
        heads = Heads.fit(targets, is_train)
        val, encoded = Evaluator(heads, targets, ~is_train, []), heads.encode(targets, is_any)
        arguments = train, encoded, val, RANKER_CONFIGS[effort], seed
        trees = RowTrees.fit(tree_inputs, list(range(x.shape[1])), *arguments)
        test_start = float(self.examples.time[self.split.test].min())
        trees = trees.refit(tree_inputs, np.arange(len(y)), encoded, heads, test_start, seed)
        return BoostedRanker(heads, trees, item_features, negative_rate), entity_x

    def _fit_aggregates(self, table: str, examples: RowExamples, y: np.ndarray) -> RowFeatures:
        """Return the aggregates of `table` that correlate most with the pairs' labels `y`."""
        labels, rows = LabelInputs(self.inputs.graph, table), np.arange(len(y))
        features = RowFeatures.fit(labels, examples, rows, self.problem.label_delay)
        x = np.nan_to_num(features.transform(labels, examples, CPU).aggregates)
        mask = np.zeros(x.shape[1], bool)
        mask[np.argsort(-np.abs((y - y.mean()) @ x), kind="stable")[:MAX_AGGREGATES]] = True
        return features.select(mask)
