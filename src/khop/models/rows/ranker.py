"""Models that order the candidate items of each example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from khop.data.graph_data import GraphData
from khop.data.rows.examples import RowExamples
from khop.data.rows.query.items import ItemEvents
from khop.data.schema import Schema
from khop.graph.devices import CPU
from khop.models.heads import Heads
from khop.models.rows.candidates import (
    CandidateGenerator,
    CandidatePairs,
    find_top_entries,
    get_entries,
)
from khop.models.rows.features import RowFeatures
from khop.models.rows.inputs import RowInputs
from khop.models.rows.label_inputs import LabelInputs
from khop.models.rows.trees import RowTrees
from khop.utils.state import Serializable

EXAMPLE_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class PairChunk:
    examples: np.ndarray
    """The examples that `pairs.rows` refer to."""
    cutoff: float
    pairs: CandidatePairs


@dataclass(frozen=True)
class RankingInputs:
    schema: Schema
    graph: GraphData
    events: ItemEvents
    examples: RowExamples
    top: int

    @property
    def item_table(self) -> str | None:
        """The table of the items, unless there is none or it is ignored."""
        table = self.events.item_table
        return table if table in self.graph.node_types else None

    def iterate_chunks(self, rows: np.ndarray) -> Iterator[PairChunk]:
        """Yield the candidates of the examples `rows`, in order of cutoff."""
        rows = rows[self.examples.time[rows].argsort(kind="stable")]
        cutoffs, starts = np.unique(self.examples.time[rows], return_index=True)
        for cutoff, group in zip(cutoffs, np.split(rows, starts[1:]), strict=False):
            generator = CandidateGenerator(self.events, cutoff, self.top)
            groups = list(self._list_item_groups(cutoff))
            for chunk in np.array_split(group, 1 + len(group) // EXAMPLE_CHUNK_SIZE):
                pairs = generator.generate(self.examples.index[chunk])
                for name, item_groups in groups:
                    pairs.features[name] = _compute_affinity(pairs, item_groups)
                yield PairChunk(chunk, cutoff, pairs)

    def create_item_examples(self, items: np.ndarray, time: np.ndarray) -> RowExamples:
        index = self.events.item_rows[items].astype(np.int64)
        keys = pl.DataFrame([index])
        return RowExamples(level="node", targets=[], split=None, index=index, time=time, keys=keys)

    def _list_item_groups(self, cutoff: float) -> Iterator[tuple[str, csr_array]]:
        """Yield a matrix [items, groups] for each category column and foreign key of the items."""
        if not (table := self.item_table):
            return
        items = np.flatnonzero(self.events.find_existing_items(cutoff))
        rows, num_items = self.events.item_rows[items], len(self.events.items)
        entries = np.ones(len(items), np.float32), (items, np.arange(len(items)))
        scatter = csr_array(entries, (num_items, len(items)))
        values = self.schema.node_types[table].values
        matrix = self.graph.node_types[table].attributes["values"][rows]
        for column in dict.fromkeys(value.column for value in values if value.output is not None):
            mask = [value.column == column and value.output is not None for value in values]
            yield f"share of {column}", scatter @ csr_array(matrix[:, mask])
        linked = self.events.evaluator.database.tables
        for key in linked[table].schema.foreign_keys:
            parents, time = linked[table].parents[key.name][rows], linked[key.table].time
            mask = (parents >= 0) & (time is None or np.append(time, np.inf)[parents] <= cutoff)
            entries = np.ones(mask.sum(), np.float32), (items[mask], parents[mask])
            shape = num_items, parents.max(initial=0) + 1
            yield f"share of {key.name}", csr_array(entries, shape)


def _compute_affinity(pairs: CandidatePairs, item_groups: csr_array) -> np.ndarray:
    """Return the share of the example's events whose items are in the candidate's groups."""
    shares, members = pairs.history @ item_groups, item_groups[pairs.items].tocoo()
    shares.sort_indices()
    values = get_entries(shares, pairs.rows[members.row], members.col) * members.data
    return np.bincount(members.row, values, len(pairs.rows))


@dataclass(frozen=True, eq=False)
class ItemHeuristic(Serializable):
    """Ranks by one feature, and then by recent popularity."""

    feature: Annotated[str, "feature"]

    def score(self, inputs: RankingInputs, chunk: PairChunk, _: object) -> np.ndarray:
        values, popularity = chunk.pairs.features[self.feature], chunk.pairs.features["popularity"]
        share = popularity / (1 + popularity)
        return share if self.feature == "popularity" else np.where(values > 0, 1 + values, share)


@dataclass(frozen=True, eq=False)
class BoostedRanker(Serializable):
    """Trees on the features of the pair, and on aggregates of the entity and of the item."""

    heads: Annotated[Heads, "heads"]
    trees: Annotated[RowTrees, "trees"]
    item_features: Annotated[RowFeatures | None, "item_features"]
    negative_rate: Annotated[float, "negative_rate"]
    """The fraction of the negative pairs that was sampled for training."""

    def score(self, inputs: RankingInputs, chunk: PairChunk, entity_x: np.ndarray) -> np.ndarray:
        """Return the probability that each candidate occurs in its example's label window."""
        pairs = chunk.pairs
        columns = [stack_features(pairs), entity_x[chunk.examples[pairs.rows]]]
        time = np.full(len(pairs.rows), chunk.cutoff)
        if self.item_features:
            item_x, inverse = compute_item_features(self.item_features, inputs, pairs.items, time)
            columns.append(item_x[inverse])
        scores = self.trees.predict(to_tree_inputs(inputs, np.hstack(columns), time), self.heads)
        sampled = self.heads.to_expectation(scores)[:, 0].numpy()
        return sampled * self.negative_rate / (sampled * self.negative_rate + 1 - sampled)


def stack_features(pairs: CandidatePairs) -> np.ndarray:
    return np.stack(list(pairs.features.values()), 1, dtype=np.float32)


def to_tree_inputs(inputs: RankingInputs, x: np.ndarray, time: np.ndarray) -> RowInputs:
    return RowInputs(inputs.graph, "", np.arange(len(x)), time, inputs.events.horizon, x, CPU)


def compute_item_features(
    features: RowFeatures, inputs: RankingInputs, items: np.ndarray, time: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the aggregates of each distinct item and time, and each pair's row in them."""
    keys = np.unique(time, return_inverse=True)[1] * len(inputs.events.items) + items
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    examples = inputs.create_item_examples(items[first], time[first])
    labels = LabelInputs(inputs.graph, str(inputs.item_table))
    return features.transform(labels, examples, CPU).aggregates, inverse


@dataclass(frozen=True)
class Ranking:
    """Matrices [examples, top] by decreasing score. A missing recommendation has the item -1."""

    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_models(
        cls,
        models: Sequence[BoostedRanker | ItemHeuristic],
        inputs: RankingInputs,
        entity_x: np.ndarray,
        rows: np.ndarray,
    ) -> list[Self]:
        """Return the ranking that each of `models` gives for the examples `rows`."""
        shape = len(inputs.examples.index), inputs.top
        rankings = [cls(np.full(shape, -1, np.int32), np.zeros(shape, np.float32)) for _ in models]
        for chunk in inputs.iterate_chunks(rows):
            for model, ranking in (
                zip(models, rankings, strict=True) if len(chunk.pairs.rows) else ()
            ):
                scores = model.score(inputs, chunk, entity_x)
                positions, ranks = find_top_entries(chunk.pairs.rows, scores, inputs.top)
                examples = chunk.examples[chunk.pairs.rows[positions]]
                ranking.items[examples, ranks] = chunk.pairs.items[positions]
                ranking.scores[examples, ranks] = scores[positions]
        return rankings
