"""The baselines for links: popularity, path counts and feature similarity."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from scipy.sparse import csr_array
from torch.nn.functional import normalize

from khop.models.links.history import LinkHistory, to_adjacency
from khop.models.links.paths import PathScorer
from khop.models.links.scorers import (
    CountScorer,
    EmbeddingScorer,
    LinkScorer,
    LogScorer,
    WeightedSumScorer,
)
from khop.utils.state import Serializable

COSINE_SCALE = 10.0  # Gives a cosine about the scale of a logit.


@dataclass(frozen=True)
class Popularity(Serializable):
    """Scores a link by its endpoints' link counts, decayed by age if `half_life` is set."""

    half_life: Annotated[float | None, "half_life"] = None

    def create_scorer(self, history: LinkHistory) -> LinkScorer:
        links, weight = history.links, np.ones(history.links.shape[1])
        if self.half_life:
            links, weight = history.events, history.compute_time_decay(self.half_life)
        return CountScorer(history.space, history.space.add_inverses(links), np.tile(weight, 2))


@dataclass(frozen=True)
class WalkCounts(Serializable):
    """The weighted number of walks of length `steps`, ignoring relations and directions.

    A walk's weight has the factor degree^-inner_power for each inner node, and
    degree^-endpoint_power for each endpoint. With a `half_life`, it decays with the age of its last
    link. If `is_weighted`, it is multiplied by its links' weights, which are negative for dislikes.
    """

    steps: Annotated[int, "steps"]
    inner_power: Annotated[float, "inner_power"] = 0.0
    endpoint_power: Annotated[float, "endpoint_power"] = 0.0
    half_life: Annotated[float | None, "half_life"] = None
    unit: Annotated[float, "unit"] = 1.0
    is_weighted: Annotated[bool, "is_weighted"] = False

    def fit(self, history: LinkHistory, val_links: np.ndarray) -> Self:
        """Choose a `unit` that is small compared with the scores of true links."""
        model = replace(self, is_weighted=history.is_weighted)
        scores = model._create_path_scorer(history).score_links(val_links)
        return replace(model, unit=float(scores[scores > 0].median().nan_to_num(1.0)) / 4)

    def create_scorer(self, history: LinkHistory) -> LinkScorer:
        return LogScorer(self._create_path_scorer(history), self.unit, history.dislikes.size > 0)

    def _create_path_scorer(self, history: LinkHistory) -> PathScorer:
        degree, space = history.degree.clip(1).astype(np.float32), history.space
        inner, endpoint = degree**-self.inner_power, degree**-self.endpoint_power
        adjacency = history.weighted_adjacency if self.is_weighted else history.adjacency
        first = last = adjacency
        if self.half_life:
            weight = np.tile(history.compute_time_decay(self.half_life), 2)
            last = to_adjacency(space.add_inverses(history.events)[::2], space.num_nodes, weight)
            first = adjacency if space.is_ordered else last  # An undirected score is symmetric.
        middle = [_scale_csr(adjacency, inner) for _ in range(self.steps - 2)]
        return PathScorer(_scale_csr(first, endpoint), *middle, _scale_csr(last, inner, endpoint))


def _scale_csr(matrix: csr_array, rows: np.ndarray, columns: np.ndarray | None = None) -> csr_array:
    values = matrix.data * rows.repeat(np.diff(matrix.indptr))
    values *= 1 if columns is None else columns[matrix.indices]
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


@dataclass(frozen=True)
class FeatureSimilarity(Serializable):
    """The mean of the cosine similarities of the dense and of the sparse features."""

    def create_scorer(self, history: LinkHistory) -> LinkScorer:
        dense, sparse = history.full_batch_loader.dense, history.full_batch_loader.sparse
        scorers: list[LinkScorer] = [EmbeddingScorer(normalize(dense))] * bool(dense.shape[1])
        scorers += [PathScorer(sparse, csr_array(sparse.T))] if sparse.shape[1] else []
        return WeightedSumScorer(scorers, [COSINE_SCALE / len(scorers)] * len(scorers))


HEURISTIC_TYPES: dict[str, type[Serializable]] = {
    **dict.fromkeys(["popularity", "recent_popularity"], Popularity),
    **dict.fromkeys(["common_neighbours", "resource_allocation"], WalkCounts),
    **dict.fromkeys(["walks", "recent_walks"], WalkCounts),
    "feature_similarity": FeatureSimilarity,
}
