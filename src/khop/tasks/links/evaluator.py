"""Filtered ranking of the validation and test links."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from khop.data.graph_data import GraphData
from khop.graph import Graph
from khop.kernels.cpu.ranking import count_not_below
from khop.metrics.ranking import compute_ranking_metrics, compute_roc_auc
from khop.models.links.scorers import LinkScorer, chunk_queries
from khop.models.links.space import KnownLinks, LinkSpace, unique_sorted
from khop.sampling import non_links
from khop.tasks.links.splits import TEST, VAL, LinkSplit

MAX_SCORES, MIN_QUERIES = 2e9, 1000
# Below MAX_SCORES, which applies to a user's split, since its metrics may be published.
MAX_GENERATED_SPLIT_SCORES = 2e8
MAX_EARLY_STOPPING_SCORES, MAX_EARLY_STOPPING_QUERIES = 1e8, 5000
MAX_ROC_AUC_LINKS = 20_000
LOG_RANK_WEIGHT = 5.0


class LinkEvaluator:
    """Computes filtered ranks and ROC AUC for the links of one held-out split."""

    def __init__(
        self,
        space: LinkSpace,
        links: np.ndarray,
        negatives: np.ndarray,
        known_links: np.ndarray,
        is_excluded: np.ndarray,
        metric: str,
        seed: int,
        max_scores: float,
    ) -> None:
        """Ranking filters out `known_links`, which include `links`, and the `is_excluded` nodes.

        Queries are sampled if ranking all of them would take more than `max_scores` scores.
        """
        self.space, self.links, self.negatives = space, links, negatives
        self.metric, self.seed = metric, seed
        shuffle = np.random.default_rng(seed).permutation
        self._roc_links = [shuffle(x, axis=1)[:, :MAX_ROC_AUC_LINKS] for x in (links, negatives)]
        self._known_links, self._is_excluded = KnownLinks(space, known_links), is_excluded
        links = space.add_inverses(links) if space.ranks_heads else links
        num_candidates = len(space.targets)
        self.ranked_links = self._sample_queries(links, max_scores / num_candidates)
        sample_size = min(MAX_EARLY_STOPPING_SCORES / num_candidates, MAX_EARLY_STOPPING_QUERIES)
        self.early_stopping_links = self._sample_queries(self.ranked_links, sample_size)
        """The links for `compute_validation_score`, which training calls often."""

    def _sample_queries(self, links: np.ndarray, query_count: float) -> np.ndarray:
        keys = self.space.get_query_keys(links)
        shuffled = np.random.default_rng(self.seed).permutation(unique_sorted(keys))
        sampled_keys = shuffled[: max(MIN_QUERIES, int(query_count))]
        return self.space.deduplicate(links[:, np.isin(keys, sampled_keys)])

    @property
    def standard_error(self) -> float:
        """The approximate standard error of the difference between two validation scores."""
        return 0.25 / self.early_stopping_links.shape[1] ** 0.5

    def compute_validation_score(self, scorer: LinkScorer) -> tuple[float, ...]:
        """Return the metric minus a mean log rank term, which reduces noise on few links."""
        ranks = self.compute_ranks(scorer, self.early_stopping_links)
        metrics = compute_ranking_metrics(
            ranks, self.space.get_query_keys(self.early_stopping_links)
        )
        value = metrics[self.metric] if self.metric in metrics else self.compute_roc_auc(scorer)
        return (value - LOG_RANK_WEIGHT * self.standard_error * float(np.log(ranks).mean()),)

    def compute_roc_auc(self, scorer: LinkScorer) -> float:
        return compute_roc_auc(*(scorer.score_links(links).numpy() for links in self._roc_links))

    def compute_ranks(self, scorer: LinkScorer, links: np.ndarray) -> np.ndarray:
        """Return each link's rank: 1 plus the number of negatives with an equal or higher score."""
        ranks = np.empty(links.shape[1], np.int64)
        for indices, rows, queries, candidates in self.iterate_chunks(links):
            scores = scorer.score_candidates(queries, candidates).contiguous()
            true_scores = scores[rows, links[2, indices] - candidates.start].numpy()
            self.mask_scores(scores, queries, candidates)
            ranks[indices] = 1 + count_not_below(scores.numpy(), rows, true_scores)
        return ranks

    def iterate_chunks(
        self, links: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, range]]:
        """Yield (link indices, their query indices, queries, candidates) for sorted `links`."""
        _, first_links, query_index = np.unique(self.space.get_query_keys(links), True, True)
        for chunk, candidates in chunk_queries(self.space, links[:, first_links]):
            indices = np.arange(*query_index.searchsorted([chunk[0], chunk[-1] + 1]))
            yield indices, query_index[indices] - chunk[0], links[:, first_links[chunk]], candidates

    def mask_scores(self, scores: Tensor, queries: np.ndarray, candidates: range) -> None:
        """Set the `scores` of known links and excluded nodes to -inf, in place."""
        self._known_links.mask_scores(scores.numpy(), queries, candidates)
        is_excluded = self._is_excluded[candidates.start : candidates.stop]
        scores[:, np.flatnonzero(is_excluded)] = -torch.inf


def create_evaluators(
    graph: GraphData, space: LinkSpace, split: LinkSplit, metric: str, seed: int, max_scores: float
) -> tuple[LinkEvaluator, dict[int, LinkEvaluator]]:
    """Return the evaluator for model selection, and one for the metrics of each non-empty split.

    Metrics filter all known links, as published results do. Model selection must not depend on the
    test links even through that filter, or through nodes that occur only in them.
    """
    negatives = _sample_negatives(space, split, seed)
    edges, is_in_node_table = graph.edges, graph.nodes.is_in_node_table
    assert is_in_node_table is not None

    def create_evaluator(code: int, true_links: list[np.ndarray]) -> LinkEvaluator:
        dislikes = space.to_links(edges.rows[edges.is_dislike & (split.codes < code)])
        known_links, is_excluded = np.hstack([*true_links, dislikes]), ~is_in_node_table
        is_excluded[known_links[::2]] = False
        links = split.links[code], negatives[code], known_links
        return LinkEvaluator(space, *links, is_excluded, metric, seed, max_scores)

    codes = [code for code in (VAL, TEST) if split.links[code].size]
    by_split = {code: create_evaluator(code, split.true_links) for code in codes}
    return create_evaluator(VAL, split.true_links[:TEST]), by_split


def _sample_negatives(space: LinkSpace, split: LinkSplit, seed: int) -> dict[int, np.ndarray]:
    """Sample a negative with the same relation for each held-out link, disjoint between splits."""
    known = np.hstack(split.true_links)
    relations = np.append(split.links[VAL][1], split.links[TEST][1])
    known, negatives = known[:, known[1].argsort(kind="stable")], np.full((3, len(relations)), -1)
    ranges = {"sources": space.sources, "targets": space.targets}
    for relation in np.unique(relations):
        head, _, tail = known[:, slice(*known[1].searchsorted([relation, relation + 1]))]
        indices = np.random.default_rng(seed).permutation(np.flatnonzero(relations == relation))
        graph = Graph(head, tail, num_nodes=space.num_nodes)
        pairs = non_links(graph, len(indices), seed + relation, ordered=space.is_ordered, **ranges)
        indices = indices[: pairs.shape[1]]
        negatives[::2, indices], negatives[1, indices] = pairs.numpy(), relation
    by_split = zip((VAL, TEST), np.split(negatives, [split.links[VAL].shape[1]], 1), strict=True)
    return {code: links[:, links[0] >= 0] for code, links in by_split}
