"""Link prediction metrics, from each held-out link's filtered rank and the id of its query."""

import numpy as np

from khop.metrics.supervised import compute_bootstrap_interval, get_metric_functions

HITS_CUTOFFS, TOP_K_CUTOFFS = (1, 3, 10), (10, 20)
PER_QUERY_METRICS = {f"{name}@{k}" for name in ("recall", "ndcg") for k in TOP_K_CUTOFFS}
QueryTerms = dict[str, tuple[np.ndarray, np.ndarray]]


def _compute_query_terms(ranks: np.ndarray, query_ids: np.ndarray) -> QueryTerms:
    """Return each query's term in the numerator and in the denominator of each metric.

    MRR and Hits@K are means over links. Recall@K and NDCG@K are means over queries.
    """
    order = np.lexsort([ranks, query_ids])
    _, starts, query_index, link_counts = np.unique(query_ids[order], True, True, True)
    ranks, ones = ranks[order], np.ones(len(link_counts))
    # A top-k list also contains the query's other positives, which filtered ranks exclude.
    positives_above = np.arange(len(order)) - starts[query_index]
    top_k_ranks = ranks + positives_above
    terms: QueryTerms = {"mrr": (np.bincount(query_index, 1 / ranks), link_counts)}
    for k in HITS_CUTOFFS:
        terms[f"hits@{k}"] = np.bincount(query_index, ranks <= k), link_counts
    for k in TOP_K_CUTOFFS:
        dcg, ideal_dcg = (
            np.bincount(query_index, (rank <= k) / np.log2(rank + 1))
            for rank in (top_k_ranks, 1 + positives_above)
        )
        terms[f"recall@{k}"] = np.bincount(query_index, top_k_ranks <= k) / link_counts, ones
        terms[f"ndcg@{k}"] = dcg / ideal_dcg, ones
    return terms


def _divide_sums(numerators: np.ndarray, denominators: np.ndarray) -> float:
    return float(numerators.sum() / denominators.sum())


def compute_ranking_metrics(ranks: np.ndarray, query_ids: np.ndarray) -> dict[str, float]:
    terms = _compute_query_terms(ranks, query_ids)
    return {metric: _divide_sums(*terms[metric]) for metric in terms}


def compute_ranking_interval(
    metric: str, ranks: np.ndarray, query_ids: np.ndarray, seed: int
) -> list[float]:
    """Return a bootstrap interval that resamples queries, as a query's links are correlated."""
    numerators, denominators = _compute_query_terms(ranks, query_ids)[metric]
    return compute_bootstrap_interval(_divide_sums, numerators, denominators, seed)


def compute_roc_auc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    y_true = np.repeat([1.0, 0.0], [len(positive_scores), len(negative_scores)])
    y_score = np.append(positive_scores, negative_scores)
    return get_metric_functions("multilabel", [])["roc_auc"](y_true[:, None], y_score[:, None])


def compute_top_k_metrics(hits: np.ndarray, true_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return each query's metrics, from whether each of its ranked items [queries, k] is true.

    `true_counts` include the true items that were never candidates. As in RelBench, the average
    precision is divided by the smaller of that count and k.
    """
    k = hits.shape[1]
    ranks, best_counts = np.arange(1, k + 1), np.minimum(true_counts, k)
    discounts = 1 / np.log2(ranks + 1)
    return {
        f"map@{k}": (hits * hits.cumsum(1) / ranks).sum(1) / best_counts,
        f"recall@{k}": hits.sum(1) / true_counts,
        f"ndcg@{k}": hits @ discounts / discounts.cumsum()[best_counts - 1],
        f"precision@{k}": hits.mean(1),
    }
