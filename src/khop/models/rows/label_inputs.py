"""Known labels as one more table, whose rows are children of the entities."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from khop.data.dataset import Examples
from khop.data.edges import NO_EDGES
from khop.data.graph_data import GraphData, NodeData
from khop.data.rows.graph import ForeignKeyEdges, RowIds
from khop.data.schema import NO_FEATURES, AggregatedValue, EdgeSchema, NodeSchema
from khop.models.heads import Heads

LABEL_TABLE = "(labels)"
NUM_FOLDS = 5


@dataclass(frozen=True)
class LabelInputs:
    """A graph, and the labels that examples on its `table` may see.

    A label with a time is visible from then on. Without times, an entity sees only the labels in
    other folds, since a leave-one-out mean would reveal its own label to a tree.
    """

    graph: GraphData
    table: str
    heads: Heads | None = None
    known: Examples | None = None

    @property
    def schema(self) -> NodeSchema:
        values = [
            AggregatedValue(f"{label.name} = {name}" if name else label.name, label.name)
            for label in (head.label for head in self.heads or ())
            for name in label.classes or [""]
        ]
        return NodeSchema(values=values)

    def iterate_folds(self, index: np.ndarray) -> Iterator[tuple[GraphData, np.ndarray]]:
        """Yield each graph with labels, and the positions in `index` of its entities."""
        if self.known and self.known.time is not None:
            yield self.get_graph(0), np.arange(len(index))
            return
        folds = self._get_folds(index)
        for fold in np.unique(folds):
            yield self.get_graph(fold), np.flatnonzero(folds == fold)

    def get_graph(self, fold: int) -> GraphData:
        if not (self.known and self.heads):
            return self.graph
        known, entities = self.known, self.graph.node_types[self.table]
        labels = self.heads.encode(known.targets, is_visible := known.is_labelled)
        index = np.arange(len(is_visible)) if known.index is None else known.index
        if known.time is None:
            is_visible = is_visible & (self._get_folds(index) != fold)
        values = self.heads.to_features(labels).where(labels.mask > 0, np.nan).numpy()
        attributes = {"values": values, "dates": np.empty((len(index), 0))}
        features = NO_FEATURES.transform([], len(index), [])
        nodes = NodeData(RowIds(pl.DataFrame([index]), []), features, None, known.time, attributes)
        parents, shape = (
            np.where(is_visible, index, -1).astype(np.int32),
            (len(index), len(entities)),
        )
        edges = ForeignKeyEdges(
            EdgeSchema(), NO_EDGES, shape, parents=parents, child_time=known.time
        )
        return GraphData(
            {**self.graph.node_types, LABEL_TABLE: nodes},
            {**self.graph.edge_types, (LABEL_TABLE, "", self.table): edges},
        )

    def _get_folds(self, index: np.ndarray) -> np.ndarray:
        return self.graph.node_types[self.table].ids.hashes[index] % NUM_FOLDS
