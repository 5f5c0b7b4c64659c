"""The pipeline's steps for links."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import polars as pl
from torch import Tensor

from khop.data.dataset import Dataset
from khop.io.paged_table import PagedTable
from khop.metrics.ranking import compute_ranking_interval, compute_ranking_metrics
from khop.model_selection.ensemble import Ensemble, EnsembleEvaluator
from khop.models.config import ModelConfig
from khop.models.links.heuristics import FeatureSimilarity, Popularity, WalkCounts
from khop.models.links.history import LinkHistory
from khop.models.links.network import TrainedLinkNetwork
from khop.models.links.scorers import LinkScorer, LogScorer, WeightedSumScorer
from khop.models.links.space import LinkSpace
from khop.models.node_vocabulary import NodeVocabulary
from khop.models.trained_network import TrainedNetwork
from khop.options.links import LinkOptions
from khop.report import Section
from khop.report.diagnostics import plot_by_size
from khop.tasks.base import Baselines, Task
from khop.tasks.links import reporting, search_space
from khop.tasks.links.evaluator import MAX_GENERATED_SPLIT_SCORES, MAX_SCORES, create_evaluators
from khop.tasks.links.objective import LinkObjective
from khop.tasks.links.predictions import DEFAULT_TOP, get_default_queries, recommend
from khop.tasks.links.sampled_evaluator import SampledRankingEvaluator
from khop.tasks.links.splits import SPLIT_NAMES, TEST, TRAIN, VAL, LinkSplit
from khop.tasks.links.training_edges import TrainingEdges
from khop.training import Trainer
from khop.training.context import Context
from khop.training.trainer import EARLY_STOPPING_EPOCHS, VALIDATION_INTERVAL
from khop.utils.state import Serializable, State

HALF_LIFE_FRACTIONS = 2.0 ** -np.arange(1, 11)  # Fractions of the training period.
MIN_EARLY_STOPPING_EPOCHS = 5
MIN_POPULARITY_WEIGHT = 0.01  # Popularity ranks the candidates of a node that has no links.
MIN_WALK_WEIGHT = 0.1  # With --weight, only walk counts use dislikes and new nodes' edge weights.


@dataclass(frozen=True)
class LinkModel(Serializable):
    vocabulary: Annotated[NodeVocabulary, "vocabulary"]
    training_edges: Annotated[TrainingEdges | None, "training_edges"] = None
    """The edge rows of `fit`, or None for a model file of format 1."""

    def __post_init__(self) -> None:
        if self.training_edges:
            self.training_edges.check_indices(self.vocabulary)


def create_scorer(ensemble: Ensemble, history: LinkHistory) -> LinkScorer:
    return ensemble.predict(lambda model: model.create_scorer(history), WeightedSumScorer)


class LinkTask(Task):
    NETWORK_TYPE, TOLERANCE_STANDARD_ERRORS = TrainedLinkNetwork, 0.2
    _final_scorer: tuple[LinkScorer, LinkHistory] | None = None

    def __init__(
        self, dataset: Dataset, options: LinkOptions, context: Context, split: LinkSplit
    ) -> None:
        super().__init__(dataset, options, context)
        graph, space = dataset.graph.to_homogeneous(padding=1), LinkSpace.from_graph(dataset.graph)
        self.split, self._vocabulary = split, NodeVocabulary.from_graph(graph)
        self._create_history = partial(LinkHistory, graph, space, self._vocabulary, context.device)
        self._training_edges = TrainingEdges.from_rows(graph.edges.rows, split.codes == TRAIN)
        metric = options.metric or ("recall@20" if space.is_bipartite else "mrr")
        max_scores = MAX_SCORES if dataset.examples.split else MAX_GENERATED_SPLIT_SCORES
        evaluators = create_evaluators(graph, space, split, metric, options.seed, max_scores)
        self.val, self._evaluators = evaluators
        self.history = self._create_history(split.codes < VAL)

    def get_search_space(self) -> list[ModelConfig]:
        configs = search_space.list_configs(self.history, self.options, self.context)
        step_count = search_space.count_epoch_steps(configs[0], self.history)
        self.full_batch_steps_per_epoch = step_count**0.5
        return configs

    @cached_property
    def _recent_popularity(self) -> Popularity | None:
        if (times := self.history.times) is None:
            return None
        models = [Popularity(float(x) or 1.0) for x in HALF_LIFE_FRACTIONS * np.ptp(times)]
        compute_score = self.val.compute_validation_score
        return max(models, key=lambda model: compute_score(model.create_scorer(self.history)))

    def fit_baselines(self) -> Baselines:
        history, links = self.history, self.val.early_stopping_links
        is_bipartite = history.space.is_bipartite
        steps = 2 + is_bipartite  # A walk between the two node types has an odd length.
        baselines: Baselines = {
            "common_neighbours": WalkCounts(steps).fit(history, links),
            "resource_allocation": WalkCounts(steps, inner_power=1.0).fit(history, links),
            "walks": WalkCounts(3, inner_power=1.0, endpoint_power=0.5).fit(history, links),
            "popularity": Popularity(),
        }
        if recent := self._recent_popularity:
            walks = WalkCounts(steps, inner_power=1.0, half_life=recent.half_life)
            baselines |= {"recent_popularity": recent, "recent_walks": walks.fit(history, links)}
        if history.graph.nodes.features.width and not is_bipartite:
            baselines["feature_similarity"] = FeatureSimilarity()
        return baselines

    def estimate_epoch_cost(self, config: ModelConfig) -> float:
        return search_space.estimate_epoch_cost(config, self.history)

    def create_trainer(self, config: ModelConfig) -> Trainer:
        steps = search_space.count_epoch_steps(config, self.history)
        recent = self._recent_popularity
        offset = recent.create_scorer(self.history) if recent else None
        shard = self.context.process_group.shard
        return self._create_trainer(
            config,
            partial(LinkObjective, config, self.history, self.val, offset, shard),
            self.val,
            early_stopping_epochs=max(MIN_EARLY_STOPPING_EPOCHS, EARLY_STOPPING_EPOCHS // steps),
            validation_interval=-(-VALIDATION_INTERVAL // steps),
        )

    def list_candidates(self, networks: list[TrainedNetwork], baselines: Baselines) -> Ensemble:
        """Set the prior weight to 1 for the best network and recent popularity, else to 0."""
        models = [*((network.KIND, network) for network in networks), *baselines.items()]
        trained = networks[0], self._recent_popularity
        self._prior_weights = [float(any(model is x for x in trained)) for _, model in models]
        return Ensemble.from_models(models, self._prior_weights)

    def score_candidates(
        self, candidates: Ensemble
    ) -> tuple[list[Tensor], EnsembleEvaluator] | None:
        if not self.is_auto:
            return None
        self._scorers = [member.model.create_scorer(self.history) for member in candidates]
        evaluator = SampledRankingEvaluator(self._scorers, self.val)
        return evaluator.scores, evaluator

    def finalize_ensemble(self, ensemble: Ensemble) -> Ensemble:
        """Apply the minimum weights, and drop the members with weight 0.

        The best network is kept to provide embeddings, and the best inductive one for new graphs.
        """
        weights, kinds = ensemble.weights, [member.kind for member in ensemble]
        popularity = "recent_popularity" if self._recent_popularity else "popularity"
        min_weights = {popularity: MIN_POPULARITY_WEIGHT}
        if self.is_auto:  # The weights were fitted on sampled negatives, so check them on all.
            weights = max(weights, self._prior_weights, key=self._score_weights)
            self._scorers.clear()  # Frees every candidate's embeddings.
            min_weights["resource_allocation"] = MIN_WALK_WEIGHT * bool(self.history.schema.weight)
        ensemble = ensemble.with_weights(map(max, weights, (min_weights.get(k, 0) for k in kinds)))
        pruned = ensemble.prune(keep=ensemble[0].model)
        is_transductive = all(network.is_embedding_table for network in pruned.networks)
        if self.dataset.schema.has_node_features and is_transductive:
            pruned += [m for m in ensemble if m.is_network and not m.model.is_embedding_table][:1]
        return pruned

    def _score_weights(self, weights: list[float]) -> tuple[float, ...]:
        return self.val.compute_validation_score(WeightedSumScorer(self._scorers, weights))

    def evaluate(self, ensemble: Ensemble, baselines: Baselines) -> dict[str, Any]:
        rows = {name: self.split.links[code].shape[1] for code, name in enumerate(SPLIT_NAMES)}
        metrics: State = {"rows": rows, "chosen_by": {"links": self.val.metric}, "ranked": {}}
        baseline_metrics: dict[str, Any] = {name: {} for name in baselines}
        for code, evaluator in self._evaluators.items():
            name, links = SPLIT_NAMES[code], evaluator.ranked_links
            history = self.history if code == VAL else self._create_history(self.split.codes < code)
            metrics["ranked"][name], keys = links.shape[1], history.space.get_query_keys(links)
            ranks = self._evaluate_scorer(create_scorer(ensemble, history), code, history, metrics)
            for model, entry in zip(baselines.values(), baseline_metrics.values(), strict=True):
                self._evaluate_scorer(model.create_scorer(history), code, history, entry)
            if code == TEST and (metric := evaluator.metric) != "roc_auc":
                bounds = compute_ranking_interval(metric, ranks, keys, evaluator.seed)
                metrics["test_interval"] = {metric: bounds}
        degrees, subject = history.degree[links[0]], f"mrr of the {name} links"
        self._degree_plot = plot_by_size(
            "known links", degrees, lambda i: np.mean(1 / ranks[i]), subject
        )
        return metrics | {"baselines": baseline_metrics}

    def _evaluate_scorer(
        self, scorer: LinkScorer, code: int, history: LinkHistory, metrics: dict[str, Any]
    ) -> np.ndarray:
        """Add the metrics of one split to `metrics`, and return the ranks."""
        evaluator, name = self._evaluators[code], SPLIT_NAMES[code]
        scorer = scorer.scorer if isinstance(scorer, LogScorer) else scorer  # The ranks are equal.
        links, roc_auc = evaluator.ranked_links, evaluator.compute_roc_auc(scorer)
        ranks, keys = evaluator.compute_ranks(scorer, links), history.space.get_query_keys(links)
        metrics[name] = compute_ranking_metrics(ranks, keys)
        metrics[name] |= {"roc_auc": roc_auc} if np.isfinite(roc_auc) else {}
        if (is_known := history.degree[links[0]] > 0).any():
            values = compute_ranking_metrics(ranks[is_known], keys[is_known])
            metrics.setdefault("known_sources", {})[name] = values
        return ranks

    def create_report_sections(self, ensemble: Ensemble) -> list[Section]:
        return [
            reporting.list_example_recommendations(*self._get_final_scorer(ensemble)),
            self._degree_plot,
            *reporting.create_network_sections(ensemble.networks[0], self.history, self.val.links),
        ]

    def create_output_tables(self, ensemble: Ensemble) -> dict[str, pl.DataFrame | PagedTable]:
        scorer, history = self._get_final_scorer(ensemble)
        queries = get_default_queries(history)
        if queries.shape[1] * len(history.space.targets) > MAX_SCORES:
            return {}
        return {"predictions.csv": recommend(scorer, history, queries, DEFAULT_TOP)}

    def get_model(self, ensemble: Ensemble) -> LinkModel:
        return LinkModel(self._vocabulary, self._training_edges)

    def _get_final_scorer(self, ensemble: Ensemble) -> tuple[LinkScorer, LinkHistory]:
        """Return the scorer of `ensemble` and its history, which has the links of all splits."""
        if not self._final_scorer:
            self._final_scorer = create_scorer(ensemble, history := self._create_history()), history
        return self._final_scorer
