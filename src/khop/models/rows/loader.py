"""Batches of examples, each with the rows that its foreign keys reach before its cutoff."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from khop.data.graph_data import GraphData, NodeData
from khop.graph import HeteroGraph, SparseMatrix
from khop.graph.devices import to_device
from khop.kernels.cpu.neighbor_sampling import relabel_keys
from khop.models.config import ModelConfig
from khop.models.loaders import normalize_rows
from khop.models.rows.inputs import RowInputs
from khop.sampling.temporal import (
    NodeSet,
    SamplingStep,
    TemporalSample,
    TemporalSampler,
    TimedRows,
    list_key_steps,
)

MAX_STEPS_PER_HOP = 24
MAX_INLINE_WIDTH = 96  # Narrower features are cheaper to repeat for each cutoff than to share.
MAX_PREDICTION_BATCH_SIZE, MAX_PREDICTION_NODES = 4096, 200_000


class TableShape(NamedTuple):
    inline_features: int
    """The number of dense features that are encoded for each node, with its ages."""
    shared_features: int
    """The number of dense features that are encoded once for each distinct row."""
    sparse_features: int
    num_ages: int

    @classmethod
    def from_nodes(cls, nodes: NodeData) -> "TableShape":
        width, dates = nodes.features.dense.shape[1], nodes.attributes["dates"]
        inline = width if width <= MAX_INLINE_WIDTH else 0
        num_ages = (nodes.time is not None) + dates.shape[1]
        return cls(inline, width - inline, nodes.features.sparse.shape[1], num_ages)


class RowInputShape(NamedTuple):
    """The structure of a batch. It depends on the schema and the encoders, but on no row."""

    root: NodeSet
    steps: tuple[SamplingStep, ...]
    tables: tuple[tuple[str, TableShape], ...]
    num_aggregates: int

    @property
    def hops(self) -> list[list[SamplingStep]]:
        return [list(steps) for _, steps in groupby(self.steps, lambda step: step.origin.hop)]

    def list_child_steps(self, table: str) -> list[SamplingStep]:
        return [step for step in self.steps if step.origin.table == table and step.child_key]


class TableBatch(NamedTuple):
    """The nodes of all node sets of one table, concatenated."""

    sizes: dict[str, int]
    """The number of nodes in each node set, by its name in the batch's graphs."""
    inline: Tensor
    """The inline features, then the log degree for each of the table's steps to children."""
    ages: Tensor
    """The seconds from the row's time and from its other dates to the cutoff, or NaN."""
    shared: Tensor | None
    sparse: SparseMatrix | None
    shared_index: Tensor | None
    """Each node's row in `shared` and `sparse`, on the host."""


class RowBatch(NamedTuple):
    tables: list[TableBatch]
    graphs: list[HeteroGraph]
    """For each hop, the edges from the next hop's nodes."""
    is_root_visible: Tensor
    """[examples, 1]: 0 if the example's own row is later than its cutoff, else 1."""
    aggregates: Tensor | None


def to_edge_type(step: SamplingStep) -> tuple[str, str, str]:
    return str(step.destination), str((step.child_key, step.parent_key)), str(step.origin)


def plan_steps(graph: GraphData, table: str, depth: int) -> list[SamplingStep]:
    """Return the steps of up to `depth` hops from `table` that lead to any feature or time."""
    keys = sorted(graph.edge_types)
    key_counts, parent_tables = Counter(key[0] for key in keys), {key[2] for key in keys}
    shapes = {name: TableShape.from_nodes(nodes) for name, nodes in graph.node_types.items()}
    junctions = {
        name
        for name, nodes in graph.node_types.items()
        if key_counts[name] == 2 and name not in parent_tables
        if not (nodes.features.width or nodes.attributes["dates"].shape[1])
    }
    hops, origins, visit_counts = [], [NodeSet(0, table)], Counter([table])
    for _ in range(depth):
        ranks = {}  # On a wide schema, the tables that were reached least often have priority.
        for step in (
            step for origin in origins for step in list_key_steps(origin, keys, junctions)
        ):
            ranks[step] = visit_counts[step.destination.table]
            visit_counts[step.destination.table] += 1
        hops.append(sorted(ranks, key=ranks.__getitem__)[:MAX_STEPS_PER_HOP])
        origins = list(dict.fromkeys(step.destination for step in hops[-1]))
    steps: list[SamplingStep] = []
    for hop in reversed(hops):
        expanded = {step.origin for step in steps}
        steps[:0] = [
            s for s in hop if s.destination in expanded or any(shapes[s.destination.table])
        ]
    return steps


class RowLoader:
    """Loads samples of `config.fanout[hop]` children for each node, over that list's hops."""

    def __init__(self, inputs: RowInputs, config: ModelConfig) -> None:
        self.inputs, self.fanout, graph = inputs, config.fanout, inputs.graph
        steps = tuple(plan_steps(graph, inputs.table, len(self.fanout)))
        names = dict.fromkeys([inputs.table, *(step.destination.table for step in steps)])
        tables = tuple((name, TableShape.from_nodes(graph.node_types[name])) for name in names)
        num_aggregates = inputs.aggregates.shape[1] * config.aggregates
        self.shape = RowInputShape(NodeSet(0, inputs.table), steps, tables, num_aggregates)
        edges: Any = graph.edge_types
        self._sampler = TemporalSampler(
            {name: nodes.time for name, nodes in graph.node_types.items()},
            {key: edges[key].parents for step in steps if (key := step.parent_key)},
            {key: edges[key].directions[0] for step in steps if (key := step.child_key)},
        )

    def sample(self, examples: np.ndarray) -> TemporalSample:
        seeds = TimedRows(self.inputs.index[examples], self.inputs.time[examples])
        return self._sampler.sample(self.inputs.table, seeds, self.shape.steps, self.fanout)

    def load_batch(self, examples: np.ndarray) -> RowBatch:
        sample, inputs, shape = self.sample(examples), self.inputs, self.shape
        is_visible = self._sampler.is_visible(inputs.table, *sample.nodes[shape.root])
        return RowBatch(
            [self._load_table(sample, *table) for table in shape.tables],
            [_build_graph(sample, steps) for steps in shape.hops],
            self._to_device(is_visible[:, None].astype(np.float32)),
            self._to_device(inputs.aggregates[examples] if shape.num_aggregates else None),
        )

    def split_for_prediction(self, examples: np.ndarray) -> Iterator[np.ndarray]:
        """Yield batches of `examples` in order of cutoff, so that they share nodes."""
        examples = examples[self.inputs.time[examples].argsort(kind="stable")]
        pending = np.array_split(examples, -(-len(examples) // MAX_PREDICTION_BATCH_SIZE) or 1)
        while pending:
            batch = pending.pop()
            if len(batch) > 1 and self._compute_size_bound(batch) > MAX_PREDICTION_NODES:
                pending += np.array_split(batch, 2)
            else:
                yield batch

    def _compute_size_bound(self, examples: np.ndarray) -> float:
        """Return an upper bound on the number of edges in the sample of `examples`."""
        cutoff_count, total = len(np.unique(self.inputs.time[examples])), 0.0
        counts: dict[NodeSet, float] = {self.shape.root: len(examples)}
        for step in self.shape.steps:
            count, tables = counts[step.origin], self.inputs.graph.node_types
            if step.child_key:
                fanout = self.fanout[step.origin.hop]
                all_children = len(tables[step.child_key[0]]) * cutoff_count
                count = min(count * fanout, all_children) if fanout > 0 else all_children
            total += count
            count += counts.get(step.destination, 0)
            counts[step.destination] = min(
                count, len(tables[step.destination.table]) * cutoff_count
            )
        return total

    def _load_table(self, sample: TemporalSample, table: str, shape: TableShape) -> TableBatch:
        data, steps = self.inputs.graph.node_types[table], self.shape.list_child_steps(table)
        node_sets = {key: nodes for key, nodes in sample.nodes.items() if key.table == table}
        rows, cutoffs = map(np.concatenate, zip(*node_sets.values(), strict=True))
        sizes = {str(key): len(nodes.rows) for key, nodes in node_sets.items()}
        starts = dict(zip(node_sets, accumulate(sizes.values(), initial=0), strict=False))
        inline = np.zeros((len(rows), shape.inline_features + len(steps)), np.float32)
        if shape.inline_features:
            inline[:, : shape.inline_features] = data.features.dense.take(rows, 0)
        for column, step in enumerate(steps, shape.inline_features):
            degrees, start = sample.edges[step].degrees, starts[step.origin]
            inline[start : start + len(degrees), column] = np.log1p(degrees) / 2
        shared = sparse = index = None
        if shape.shared_features or shape.sparse_features:
            distinct, positions = relabel_keys(np.empty(0, np.int64), rows, len(data))
            index = torch.from_numpy(positions).long()
            if shape.shared_features:
                shared = data.features.dense.take(distinct, 0)
            if shape.sparse_features:
                sparse = SparseMatrix.from_scipy(normalize_rows(data.features.sparse[distinct]))
        move, ages = self._to_device, _compute_ages(data, rows, cutoffs)
        return TableBatch(sizes, move(inline), move(ages), move(shared), move(sparse), index)

    def _to_device(self, values: Any) -> Any:
        return to_device(values, self.inputs.device)


def _compute_ages(data: NodeData, rows: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Return `TableBatch.ages`. A date after the cutoff is not yet known, so it is NaN."""
    times = data.attributes["dates"].take(rows, 0)
    times = times if data.time is None else np.column_stack([data.time[rows], times])
    with np.errstate(invalid="ignore"):
        ages = (cutoffs[:, None] - times).astype(np.float32)
    ages[(ages < 0) | (ages == np.inf)] = np.nan
    return ages


def _build_graph(sample: TemporalSample, steps: list[SamplingStep]) -> HeteroGraph:
    num_targets = {str(step.origin): len(sample.nodes[step.origin].rows) for step in steps}
    num_sources = {str(s.destination): len(sample.nodes[s.destination].rows) for s in steps}
    csr = {to_edge_type(step): sample.edges[step][:2] for step in steps}
    return HeteroGraph.from_csr(num_targets | num_sources, csr, num_targets)
