"""Scorers, which score either given links or all candidates of some queries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.gemm import gemm_packed, pack_panels
from khop.models.links.space import LinkSpace
from khop.ops.backends.selection import get_backend
from khop.ops.index_select import gather_rows
from khop.ops.registry import to_numpy

SCORE_CHUNK_SIZE = 1 << 21
MIN_CHUNK_QUERIES = 36  # Each chunk reads every node's embedding.
LINK_CHUNK_SIZE = 1 << 12
MAX_DENSE_QUERY_TYPES = 8


class LinkScorer(Protocol):
    def score_candidates(self, queries: np.ndarray, candidates: range) -> Tensor:
        """Return scores of shape [queries, candidates], which the caller may modify in place."""

    def score_links(self, links: np.ndarray) -> Tensor: ...


def chunk_queries(space: LinkSpace, queries: np.ndarray) -> Iterator[tuple[np.ndarray, range]]:
    """Yield chunks of query indices, each with the candidates that its queries share."""
    size = max(MIN_CHUNK_QUERIES, SCORE_CHUNK_SIZE // space.num_nodes)
    is_inverse = (queries[1] >= space.num_relations) & space.is_bipartite
    for indices in np.flatnonzero(~is_inverse), np.flatnonzero(is_inverse):
        for start in range(0, len(indices), size):
            yield indices[start : start + size], space.get_candidates(queries[1, indices[0]])


def _allocate_scores(queries: np.ndarray, candidates: range) -> Tensor:
    return torch.from_numpy(empty((queries.shape[1], len(candidates)), np.float32))


@dataclass(frozen=True)
class EmbeddingScorer:
    """Scores a link as decode(z_head, relation) · z_tail."""

    z: Tensor
    decode: Callable[[Tensor, Tensor], Tensor] = lambda z, relation: z
    _packed_candidates: dict[range, np.ndarray] = field(default_factory=dict)

    def score_candidates(self, queries: np.ndarray, candidates: range) -> Tensor:
        x, keys = self._embed_queries(queries), self.z[candidates.start : candidates.stop]
        if not (get_backend(keys) == "numba" and keys.dtype == x.dtype == torch.float32):
            return (x @ keys.T).cpu()
        if candidates not in self._packed_candidates:
            self._packed_candidates[candidates] = pack_panels(to_numpy(keys))
        panels = self._packed_candidates[candidates]
        return torch.from_numpy(gemm_packed(to_numpy(x), panels, len(keys)))

    def score_links(self, links: np.ndarray) -> Tensor:
        chunks = np.array_split(links, 1 + links.shape[1] // LINK_CHUNK_SIZE, 1)
        scores = [(self._embed_queries(chunk) * self._embed(chunk[2])).sum(1) for chunk in chunks]
        return torch.cat(scores).cpu()

    def _embed_queries(self, links: np.ndarray) -> Tensor:
        return self.decode(self._embed(links[0]), torch.from_numpy(links[1]))

    def _embed(self, nodes: np.ndarray) -> Tensor:
        return gather_rows(self.z, torch.from_numpy(nodes))


class CountScorer:
    """Scores a link as log1p(count(relation, tail)) + log1p(count(inverse relation, head))."""

    def __init__(self, space: LinkSpace, links: np.ndarray, weight: np.ndarray) -> None:
        self._space, keys = space, links[1] * space.num_nodes + links[2]
        if space.num_query_types <= MAX_DENSE_QUERY_TYPES:
            self._keys, indices, size = None, keys, space.num_query_types * space.num_nodes
        else:  # The last key is a sentinel for the binary search.
            self._keys, indices = np.unique(np.append(keys, 2**63 - 1), return_inverse=True)
            indices, size = indices[:-1], len(self._keys)
        self._values = np.log1p(np.bincount(indices, weight, size), dtype=np.float32)

    def score_candidates(self, queries: np.ndarray, candidates: range) -> Tensor:
        relations, rows = np.unique(queries[1], return_inverse=True)
        table = np.stack([self._get_row(r)[candidates.start : candidates.stop] for r in relations])
        tail_scores = torch.from_numpy(table if len(relations) == 1 else table[rows])
        head_scores = self._score_tails(self._space.invert(queries[[0, 1, 0]]))
        scores = _allocate_scores(queries, candidates)
        return torch.add(tail_scores, head_scores[:, None], out=scores)

    def score_links(self, links: np.ndarray) -> Tensor:
        return self._score_tails(links) + self._score_tails(self._space.invert(links))

    def _score_tails(self, links: np.ndarray) -> Tensor:
        keys = links[1] * self._space.num_nodes + links[2]
        if self._keys is None:
            return torch.from_numpy(self._values.take(keys))
        indices = self._keys.searchsorted(keys)
        return torch.from_numpy(self._values[indices] * (self._keys[indices] == keys))

    def _get_row(self, relation: int) -> np.ndarray:
        start, stop = relation * self._space.num_nodes, (relation + 1) * self._space.num_nodes
        if self._keys is None:
            return self._values[start:stop]
        row = np.zeros(stop - start, np.float32)
        entries = slice(*self._keys.searchsorted([start, stop]))
        row[self._keys[entries] - start] = self._values[entries]
        return row


@dataclass(frozen=True)
class LogScorer:
    """Maps scores to log(1 + score ÷ unit), which preserves ranks and has the scale of logits."""

    scorer: LinkScorer
    unit: float
    is_signed: bool = False
    """Whether scores may be negative. They keep their sign."""

    def score_candidates(self, queries: np.ndarray, candidates: range) -> Tensor:
        return self._apply_signed_log(self.scorer.score_candidates(queries, candidates))

    def score_links(self, links: np.ndarray) -> Tensor:
        return self._apply_signed_log(self.scorer.score_links(links))

    def _apply_signed_log(self, scores: Tensor) -> Tensor:
        scores = scores.div_(self.unit)
        return scores.abs().log1p_().copysign_(scores) if self.is_signed else scores.log1p_()


class WeightedSumScorer:
    def __init__(self, scorers: Sequence[LinkScorer], weights: Sequence[float]) -> None:
        self._terms = [term for term in zip(scorers, weights, strict=True) if term[1]]

    def score_candidates(self, queries: np.ndarray, candidates: range) -> Tensor:
        if not self._terms:
            return _allocate_scores(queries, candidates).zero_()
        (scorer, weight), *others = self._terms
        total = scorer.score_candidates(queries, candidates)
        total = total if weight == 1 else total.mul_(weight)
        for scorer, weight in others:
            total.add_(scorer.score_candidates(queries, candidates), alpha=weight)
        return total

    def score_links(self, links: np.ndarray) -> Tensor:
        terms = (weight * scorer.score_links(links) for scorer, weight in self._terms)
        return sum(terms, torch.zeros(links.shape[1]))
