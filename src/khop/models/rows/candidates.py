"""The candidate items of a recommendation and their features, from the events up to one cutoff.

Ages are in units of the label window.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from khop.data.rows.query.items import ItemEvents

POPULARITY_WINDOWS = 0.125, 0.5, 1, 4, np.inf
OWN_WINDOWS, HALF_LIFE = (1, 4), 4.0
CANDIDATES_PER_SOURCE = 30  # In addition to the number of recommendations.
MAX_COOCCURRENCE_EVENTS, MAX_RECENT_EVENTS = 1_000_000, 40  # In all, and for each entity.
MAX_NEIGHBOURS, MAX_SUCCESSOR_DISTANCE = 100, 5
RECENCY_WEIGHT = 0.9  # An event's weight, relative to that of the entity's next event.
SIMILARITY_SHRINKAGE = 5


@dataclass(frozen=True)
class CandidatePairs:
    """Pairs of an example and an item, in order of both."""

    rows: np.ndarray
    items: np.ndarray
    features: dict[str, np.ndarray]
    history: csr_array
    """The fraction of each example's events that each item has."""

    def select(self, mask: np.ndarray) -> "CandidatePairs":
        features = {name: values[mask] for name, values in self.features.items()}
        return CandidatePairs(self.rows[mask], self.items[mask], features, self.history)


class CandidateGenerator:
    """Proposes an entity's own earlier items, the items that occur with those, and popular ones."""

    def __init__(self, events: ItemEvents, cutoff: float, top: int) -> None:
        self.entities, self.items, self.ages = events.select_history(cutoff)
        self.num_items, self.size = len(events.items), top + CANDIDATES_PER_SOURCE
        self.is_existing = events.find_existing_items(cutoff)

    def generate(self, index: np.ndarray) -> CandidatePairs:
        """Return the candidates of the entities `index`."""
        starts, stops = (self.entities.searchsorted(index, side) for side in ("left", "right"))
        counts, shape = stops - starts, (len(index), self.num_items)
        rows = np.arange(len(index)).repeat(counts)
        distances = counts.cumsum()[rows] - 1 - np.arange(len(rows))  # From the latest event.
        positions = stops[rows] - 1 - distances
        items, ages = self.items[positions], self.ages[positions]

        def sum_events(weights: np.ndarray) -> csr_array:
            return _create_matrix(weights, rows, items, shape)

        recent = sum_events(RECENCY_WEIGHT**distances * (distances < MAX_RECENT_EVENTS))
        scores = {"repeat": sum_events(0.5 ** np.minimum(ages / HALF_LIFE, 60))}
        scores |= {name: recent @ matrix for name, matrix in self._similarities.items()}
        popular = _select_top(csr_array(self._item_features["popularity"][None]), 2 * self.size)
        pairs = csr_array(np.ones((len(index), 1), np.float32)) @ popular
        for matrix in scores.values():
            matrix.sort_indices()
            matrix.data *= self.is_existing[matrix.indices]
            matrix.eliminate_zeros()
            pairs += _select_top(matrix, self.size)
        pairs.sort_indices()
        pair_rows, pair_items = _list_rows(pairs), pairs.indices

        features = {name: values[pair_items] for name, values in self._item_features.items()}
        for name, matrix in scores.items():
            features[name] = values = get_entries(matrix, pair_rows, pair_items)
            maxima = np.full(len(index), 1e-30, np.float32)
            np.maximum.at(maxima, pair_rows, values)
            features[f"relative {name}"] = values / maxima[pair_rows]
        own = sum_events(np.ones(len(rows)))
        history = csr_array(own / np.maximum(counts, 1)[:, None].astype(np.float32))
        matrices = {"count": own, "share": history}
        matrices |= {f"count in {window}": sum_events(ages < window) for window in OWN_WINDOWS}
        pair_keys = rows * self.num_items + items
        for name, step in ("first age", 1), ("last age", -1):  # Plus 1, as 0 means never.
            selected = np.arange(len(rows))[::step][np.unique(pair_keys[::step], True)[1]]
            entries = 1 + np.log1p(ages[selected]), rows[selected], items[selected]
            matrices[name] = _create_matrix(*entries, shape)
        features |= {name: get_entries(m, pair_rows, pair_items) for name, m in matrices.items()}
        last_ages = np.full(len(index), np.inf, np.float32)
        np.minimum.at(last_ages, rows, ages)
        entity_features = {
            "entity's count": np.log1p(counts),
            "entity's recent count": np.log1p(np.bincount(rows, ages < 1, len(index))),
            "entity's distinct fraction": np.diff(own.indptr) / np.maximum(counts, 1),
            "entity's last age": np.log1p(np.minimum(last_ages, 1e6)),
        }
        features |= {name: values[pair_rows] for name, values in entity_features.items()}
        return CandidatePairs(pair_rows, pair_items, features, history)

    @cached_property
    def _item_features(self) -> dict[str, np.ndarray]:
        """Shares of all events, since counts would grow from the training to the test period."""
        features, popularity = {}, np.zeros(self.num_items)
        for window in POPULARITY_WINDOWS:
            counts = np.bincount(self.items[self.ages < window], minlength=self.num_items)
            shares = (counts + 0.1) / max(counts.sum(), 1)
            features[f"popularity in {window}"] = np.log(shares)
            popularity += shares * (1 if window <= 1 else 0.01)  # Longer windows break ties.
        for short, long in (0.125, 1), (1, 4):
            ratio = features[f"popularity in {short}"] - features[f"popularity in {long}"]
            features[f"trend in {short}"] = ratio
        first_ages = np.zeros(self.num_items, np.float32)
        np.maximum.at(first_ages, self.items, self.ages)
        shape = self.entities.max(initial=0) + 1, self.num_items
        pairs = _create_matrix(np.ones(len(self.items)), self.entities, self.items, shape)
        entity_counts = np.bincount(pairs.indices, minlength=self.num_items)
        features["item's repeat rate"] = np.log((counts + 1) / (entity_counts + 1))
        features["item's age"] = np.log1p(np.minimum(first_ages, POPULARITY_WINDOWS[-2]))
        features["popularity"] = popularity * (counts > 0) * self.is_existing
        return {name: values.astype(np.float32) for name, values in features.items()}

    @cached_property
    def _similarities(self) -> dict[str, csr_array]:
        """Matrices [items, items]: the cosine of their entities, and how often one follows."""
        entities, items, ages = self.entities, self.items, self.ages
        # The event that many positions later is another entity's for each entity's latest events.
        mask = np.ones(len(entities), bool)
        mask[:-MAX_RECENT_EVENTS] = entities[MAX_RECENT_EVENTS:] != entities[:-MAX_RECENT_EVENTS]
        if mask.sum() > MAX_COOCCURRENCE_EVENTS:
            mask &= (
                ages < np.partition(ages[mask], MAX_COOCCURRENCE_EVENTS)[MAX_COOCCURRENCE_EVENTS]
            )
        entities, items, ages = entities[mask], items[mask], ages[mask]
        shape = entities.max(initial=0) + 1, self.num_items
        incidence = _create_matrix(np.ones(len(items)), entities, items, shape).sign()
        counts = np.bincount(incidence.indices, minlength=self.num_items).astype(np.float32)
        cosine = csr_array(incidence.T) @ incidence
        rows = _list_rows(cosine)
        norms = np.sqrt(counts[rows] * counts[cosine.indices]) + SIMILARITY_SHRINKAGE
        cosine.data *= (rows != cosine.indices) / norms

        successors = csr_array(cosine.shape, dtype=np.float32)
        for step in range(1, MAX_SUCCESSOR_DISTANCE + 1):
            is_pair = (entities[step:] == entities[:-step]) & (items[step:] != items[:-step])
            is_pair &= ages[step:] < ages[:-step]
            successors += _create_matrix(is_pair, items[:-step], items[step:], cosine.shape)
        successors.data /= counts[_list_rows(successors)] + SIMILARITY_SHRINKAGE
        matrices = {"co-occurrence": cosine, "succession": successors}
        return {name: _select_top(matrix, MAX_NEIGHBOURS) for name, matrix in matrices.items()}


def find_top_entries(rows: np.ndarray, values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and ranks of the `k` largest non-negative `values` in each row.

    `rows` is sorted. Ties go to the earlier position.
    """
    bits = values.astype(np.float32).view(np.int32)  # Ordered as the floats are.
    order = ((rows.astype(np.int64) << 32) - bits).argsort(kind="stable")
    counts = np.bincount(rows)
    ranks = np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)
    return order[ranks < k], ranks[ranks < k]


def _select_top(matrix: csr_array, k: int) -> csr_array:
    matrix.sort_indices()
    rows = _list_rows(matrix)
    kept, _ = find_top_entries(rows, matrix.data, k)
    return _create_matrix(matrix.data[kept], rows[kept], matrix.indices[kept], matrix.shape)


def _create_matrix(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    """Return the sums of `values` at each position, without zeros."""
    matrix = csr_array((values.astype(np.float32), (rows, columns)), shape)
    matrix.eliminate_zeros()
    return matrix


def _list_rows(matrix: csr_array) -> np.ndarray:
    return np.arange(matrix.shape[0], dtype=np.int32).repeat(np.diff(matrix.indptr))


def get_entries(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `matrix[rows, columns]`, for which SciPy returns a sparse array if they are empty."""
    return matrix[rows, columns] if len(rows) else np.zeros(0, matrix.dtype)
