"""The options of `khop embed` and `Embedder`."""

from dataclasses import dataclass
from typing import Literal

from khop.options.tables import ColumnOptions
from khop.options.training import NetworkOptions, RunOptions, SamplingOptions
from khop.options.values import number_field


@dataclass(kw_only=True)
class WalkOptions:
    """Positive pairs are nodes that co-occur on a random walk. Defaults depend on the method."""

    walks: int | None = number_field(1)
    """Random walks per node, for deepwalk and node2vec."""
    length: int | None = number_field(2, 10_001)
    """Walk length in nodes, for deepwalk and node2vec."""
    window: int | None = number_field(1, 32)
    """Context size: the maximum number of steps between the nodes of a positive pair."""
    negatives: int | None = number_field(1, 101)
    """Negative samples per positive pair."""
    p: float | None = number_field(1e-6, 1e6)
    """node2vec's return parameter. Higher values make revisiting the previous node less likely."""
    q: float | None = number_field(1e-6, 1e6)
    """node2vec's in-out parameter. Walks tend to be depth-first below 1, breadth-first above."""


@dataclass(kw_only=True)
class EmbedOptions(RunOptions, SamplingOptions, NetworkOptions, WalkOptions, ColumnOptions):
    method: Literal["gnn", "deepwalk", "node2vec"] | None = None
    """The embedding method. Default: gnn if there are features, else deepwalk."""
    dim: int = number_field(1, 4097, default=128)
    """Embedding dimension."""
