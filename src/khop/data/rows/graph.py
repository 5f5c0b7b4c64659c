"""A database as a graph: a row is a node, and a foreign key is an edge type."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from khop.data.graph_data import EdgeData
from khop.io.text import to_text
from khop.kernels.cpu.csr import coo_to_csr
from khop.kernels.cpu.window_aggregates import Events, sort_groups
from khop.sampling.adjacency import Adjacency
from khop.tables.ids import NodeIds


@dataclass(frozen=True, kw_only=True)
class ForeignKeyEdges(EdgeData):
    """The edges of type (child table, foreign key name, parent table)."""

    parents: np.ndarray
    """The int32 index of each child row's parent, or -1."""
    child_time: np.ndarray | None
    child_hashes: np.ndarray | None = None
    """A uint32 hash of each child's content, which breaks ties independently of row order."""

    @cached_property
    def directions(self) -> list[Adjacency]:
        """Each parent's children, in order of time."""
        children = np.flatnonzero(self.parents >= 0).astype(np.int32)
        groups = np.arange(self.shape[1], dtype=np.int32)
        csr, _ = coo_to_csr(self.parents[children], children, groups, return_edge_ids=False)
        time = None if self.child_time is None else self.child_time[csr.indices]
        events = Events(csr.indptr, csr.indices, np.zeros(len(children)) if time is None else time)
        sort_groups(events, self.child_hashes)
        return [Adjacency(csr.indptr, csr.indices, np.zeros(len(groups), bool), time=time)]


class RowIds(NodeIds):
    """The primary keys of a table, or else its row indices. They become text only on demand."""

    def __init__(self, frame: pl.DataFrame, key_columns: list[str]) -> None:
        self.name, self._size = "+".join(key_columns) or "row", frame.height
        self._keys = [frame[name] for name in key_columns]

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _series(self) -> pl.Series:  # type: ignore[override]
        keys = map(to_text, self._keys or [pl.int_range(self._size, eager=True)])
        return pl.select(pl.concat_str(keys, separator="+")).to_series().alias(self.name)
