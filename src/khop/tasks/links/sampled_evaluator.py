"""Validation links with sampled negatives, on which ensemble weights are cheap to evaluate."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from khop.metrics.ranking import PER_QUERY_METRICS, compute_ranking_metrics
from khop.models.links.scorers import LinkScorer
from khop.tasks.links.evaluator import LinkEvaluator

MAX_LINKS, NUM_NEGATIVES = 4000, 127
MIN_PROBABILITY = 0.005
PROPOSAL_EXPONENT = 1.5  # P(top candidate) / P(last candidate) ≈ candidate count ** exponent.


class SampledRankingEvaluator:
    """Ranks links against importance-sampled negatives, favouring those with high scores."""

    def __init__(self, scorers: Sequence[LinkScorer], val: LinkEvaluator) -> None:
        generator = torch.Generator().manual_seed(val.seed)
        subset = torch.randperm(val.early_stopping_links.shape[1], generator=generator)[
            :MAX_LINKS
        ].sort()[0]
        links = val.early_stopping_links[:, subset.numpy()]
        scores = torch.empty(len(scorers), len(subset), 1 + NUM_NEGATIVES)
        self._importance_weights = torch.ones(len(subset), 1 + NUM_NEGATIVES)
        for indices, rows, queries, candidates in val.iterate_chunks(links):
            all_scores = [scorer.score_candidates(queries, candidates) for scorer in scorers]
            val.mask_scores(mask := torch.zeros_like(all_scores[0]), queries, candidates)
            proposal = reduce(torch.add, (_to_proposal(x, mask) for x in all_scores)).nan_to_num_()
            total = (cumulative := proposal.cumsum(1))[:, -1:]
            offsets = torch.rand(total.shape, generator=generator)
            quantiles = (torch.arange(NUM_NEGATIVES) + offsets) / NUM_NEGATIVES
            negatives = torch.searchsorted(cumulative, quantiles * total)
            negatives.clamp_(max=len(candidates) - 1)
            positives = torch.from_numpy(links[2, indices] - candidates.start)
            columns = torch.column_stack([positives, negatives[rows]])
            entries = torch.from_numpy(rows)[:, None], columns
            scores[:, indices] = torch.stack([x[entries] for x in all_scores])
            weights = total / (NUM_NEGATIVES * proposal.gather(1, negatives))
            self._importance_weights[indices, 1:] = weights.nan_to_num(0, 0)[rows]
        self.scores = list(scores - scores[:, :, :1])
        """Each scorer's [links, 1 + negatives] scores, minus the score of the true tail."""
        self.rows, self.standard_error = torch.arange(len(subset)), val.standard_error
        self._log_weights = self._importance_weights.log()
        self._query_keys, self._metric = val.space.get_query_keys(links), val.metric
        _, queries, counts = np.unique(self._query_keys, return_inverse=True, return_counts=True)
        is_per_query = self._metric in PER_QUERY_METRICS
        link_weights = 1 / counts[queries] if is_per_query else np.ones(len(subset))
        self._link_weights = torch.from_numpy(link_weights / link_weights.sum()).float()

    def compute_loss(self, split_scores: Tensor) -> Tensor:
        """Estimate the softmax loss over all negatives from `split_scores`."""
        losses = (split_scores + self._log_weights).logsumexp(1)
        if self._metric in PER_QUERY_METRICS:  # A link far outside the top K has a bounded loss.
            losses = -((-losses).exp() + MIN_PROBABILITY).log()
        return losses @ self._link_weights

    def compute_validation_score(self, scores: Tensor) -> tuple[float, ...]:
        ranks = ((scores >= 0) * self._importance_weights).sum(1).round().numpy()
        if self._metric == "roc_auc":
            return (1 - float(np.mean(ranks / self._importance_weights.sum(1).numpy())),)
        return (compute_ranking_metrics(ranks, self._query_keys)[self._metric],)


def _to_proposal(scores: Tensor, mask: Tensor) -> Tensor:
    masked = scores + mask
    score_range = (masked.amax(1, keepdim=True) - scores.amin(1, keepdim=True)).clamp(min=1e-3)
    return (masked * (PROPOSAL_EXPONENT * np.log(scores.shape[1] + 1) / score_range)).softmax(1)
