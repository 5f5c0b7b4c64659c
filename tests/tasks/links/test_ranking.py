"""Tests of scorers and ranking metrics against dense reference implementations."""

import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

from khop.metrics.ranking import compute_ranking_metrics
from khop.models.links.heuristics import WalkCounts
from khop.models.links.scorers import EmbeddingScorer, WeightedSumScorer
from khop.nn.decoders import ComplEx, DistMult
from khop.tasks.links.sampled_evaluator import SampledRankingEvaluator
from khop.tasks.links.splits import TEST
from tests.tasks.datasets import make_community_tables
from tests.tasks.links.datasets import make_purchases, make_ring_edges, make_triples
from tests.tasks.links.pipeline import create_history, create_task, get_evaluators

CASES = {
    "homogeneous": ([make_ring_edges()], {}),
    "features": (make_community_tables(), {}),
    "bipartite": ([make_purchases()], {"bipartite": True, "time": "day"}),
    "relations": ([make_triples()], {"relation": "relation"}),
}


def prepare_case(name):
    """Return the task of `CASES[name]`, and the history and evaluator of its test split."""
    frames, options = CASES[name]
    task = create_task(*frames, **options)
    return task, create_history(task, TEST), get_evaluators(task)[TEST]


@pytest.mark.parametrize("name", CASES)
def test_rank_counts_every_negative_with_an_equal_or_higher_score(name):
    task, history, evaluator = prepare_case(name)
    link_space, links = history.space, evaluator.ranked_links
    known_links = set(map(tuple, link_space.add_inverses(np.hstack(task.split.links)).T.tolist()))
    for baseline in task.fit_baselines().values():
        scorer, expected = baseline.create_scorer(history), []
        for head, relation, tail in links.T.tolist():
            candidates = link_space.get_candidates(relation)
            row = scorer.score_candidates(np.array([[head], [relation]]), candidates)[0]
            scores = dict(zip(candidates, row.tolist(), strict=True))
            negatives = [
                v for v in candidates if v != head and (head, relation, v) not in known_links
            ]
            expected.append(1 + sum(scores[v] >= scores[tail] for v in negatives))
        errors = np.abs(evaluator.compute_ranks(scorer, links) - expected)
        assert errors.mean() < 0.02  # Rounding errors may break ties.


@pytest.mark.parametrize("name", CASES)
def test_score_links_matches_score_candidates(name):
    task, history, evaluator = prepare_case(name)
    candidates, links = history.space.targets, evaluator.links
    for baseline in task.fit_baselines().values():
        scorer = baseline.create_scorer(history)
        scores = scorer.score_candidates(links, candidates)
        expected = scores[np.arange(links.shape[1]), links[2] - candidates.start]
        torch.testing.assert_close(scorer.score_links(links), expected)


def test_ties_give_a_constant_scorer_the_worst_rank():
    _, history, evaluator = prepare_case("homogeneous")
    constant = WeightedSumScorer([], [])
    ranks = evaluator.compute_ranks(constant, evaluator.ranked_links)
    assert ranks.min() > history.space.num_nodes - 30
    assert evaluator.compute_roc_auc(constant) == 0.5


def test_walk_counts_match_networkx():
    _, history, evaluator = prepare_case("homogeneous")
    graph, pairs = nx.Graph(history.links[::2].T.tolist()), evaluator.links[::2].T.tolist()
    common_neighbours, resource_allocation = (
        WalkCounts(2, inner_power).create_scorer(history).score_links(evaluator.links).expm1()
        for inner_power in (0.0, 1.0)
    )
    expected = [len(nx.common_neighbors(graph, *pair)) for pair in pairs]
    assert common_neighbours.tolist() == pytest.approx(expected)
    expected = [score for _, _, score in nx.resource_allocation_index(graph, pairs)]
    assert resource_allocation.tolist() == pytest.approx(expected, rel=1e-5)


def test_ranking_metrics_match_their_definitions():
    rng = np.random.default_rng(0)
    scores, y_true = rng.random((30, 50)), rng.random((30, 50)) < 0.3
    rows, columns = y_true.nonzero()
    ranks = 1 + ((scores[rows] > scores[rows, columns, None]) & ~y_true[rows]).sum(1)
    metrics = compute_ranking_metrics(ranks, rows)
    hits = np.take_along_axis(y_true, (-scores).argsort(1)[:, :20], 1)
    assert metrics["recall@20"] == pytest.approx((hits.sum(1) / y_true.sum(1)).mean())
    assert metrics["ndcg@10"] == pytest.approx(ndcg_score(y_true, scores, k=10))
    assert metrics["mrr"] == pytest.approx((1 / ranks).mean())
    assert metrics["hits@3"] == pytest.approx((ranks <= 3).mean())


def test_sampled_negatives_estimate_the_exact_mrr():
    _, history, evaluator = prepare_case("features")
    torch.manual_seed(0)
    scorers = [
        WalkCounts(2, inner_power=1.0).create_scorer(history),
        EmbeddingScorer(torch.randn(history.space.num_nodes, 4)),
    ]
    sampled = SampledRankingEvaluator(scorers, evaluator)
    for scorer, scores in zip(scorers, sampled.scores, strict=True):
        expected = np.mean(1 / evaluator.compute_ranks(scorer, evaluator.early_stopping_links))
        assert sampled.compute_validation_score(scores)[0] == pytest.approx(expected, abs=0.005)


def test_decoders_match_their_equations():
    torch.manual_seed(0)
    (head, tail), relation = torch.randn(2, 5, 6), torch.tensor([0, 1, 2, 0, 1])
    decoder = DistMult(6, 3)
    expected = (head * decoder.weight[relation] * tail).sum(1)
    torch.testing.assert_close((decoder(head, relation) * tail).sum(1), expected)

    decoder = ComplEx(6, 3)
    factors = head, decoder.weight[relation], tail
    h, r, t = (torch.complex(z[:, ::2], z[:, 1::2]) for z in factors)
    expected = (h * r * t.conj()).sum(1).real
    torch.testing.assert_close((decoder(head, relation) * tail).sum(1), expected)
    torch.testing.assert_close(decoder.compute_n3_penalty(head), h.abs().pow(3).sum())


def test_the_query_count_is_bounded_on_a_large_graph_with_a_hub():
    node_count = 50_000
    leaves = np.arange(1, node_count)
    edges = {
        "source": np.append(0 * leaves, leaves),
        "target": np.append(leaves, np.roll(leaves, 1)),
    }
    for evaluator in get_evaluators(create_task(edges)).values():
        assert 1000 <= len(np.unique(evaluator.ranked_links[0])) <= 2e8 / node_count
