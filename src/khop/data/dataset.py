"""The result of encoding the input tables: a graph, and the examples to predict on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from khop.data.graph_data import GraphData
from khop.data.schema import Schema
from khop.preprocessing.labels import Split, Target


@dataclass(frozen=True)
class Examples:
    """The nodes, edges, node pairs or graphs to predict, with their labels."""

    level: Literal["node", "edge", "pair", "graph"]
    targets: list[Target]
    split: Split | None
    """The split that the tables specify."""
    index: np.ndarray | None = None
    """The node, edge row, pair or graph of each example. None if example i refers to index i."""
    time: np.ndarray | None = None
    """The cutoff time of each example."""

    @property
    def is_labelled(self) -> np.ndarray:
        """Whether each example has a value for any of the targets."""
        return np.any([target.is_labelled for target in self.targets], axis=0)


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    graph: GraphData
    load_examples: Callable[[], Examples]
    """Loads the labels lazily, since prediction rarely needs them. Picklable for in-memory data."""
    notes: list[str]

    @cached_property
    def examples(self) -> Examples:
        return self.load_examples()
