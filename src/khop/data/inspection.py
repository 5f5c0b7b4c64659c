"""Describing a dataset. Test labels are counted, and otherwise never read."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from khop.data.database_inspection import DatabaseInspection, select_read_options
from khop.data.dataset import Dataset
from khop.data.encoding import fit_tables
from khop.data.graph_data import GRAPH
from khop.data.schema import Schema
from khop.io.table import format_count, format_values, quote_value
from khop.kernels.cpu.components import find_connected_components
from khop.options.tables import TableOptions
from khop.preprocessing.features import Features
from khop.preprocessing.labels import Split, Target
from khop.tables.database.linking import link_database
from khop.tables.sources import Data
from khop.utils.fork_guard import fork_safe

MAX_SAMPLE_NODES = 1_000
MAX_SAMPLE_EDGES = 200_000
MAX_SAMPLE_VALUES = 1 << 25  # The number of label values at the sampled edges' endpoints.
MAX_UNEXPLAINED_VARIATION = 0.03  # A column that explains over 97% of a label's variation leaks.


@fork_safe
def inspect(data: Data, **options: Any) -> "Inspection | DatabaseInspection":
    """Return a printable summary of `data` as a fit with the same `options` would read it."""
    table_options = TableOptions(**options)
    if data.database:
        return DatabaseInspection(link_database(data.database, select_read_options(table_options)))
    if data.store:
        table_options = data.store.apply_stored_options(table_options)
    return Inspection(fit_tables(data.load_into_memory(), table_options))


def describe_dataset(dataset: Dataset) -> list[str]:
    """Return the summary lines and notes of `dataset` that are logged before a fit."""
    return Inspection(dataset).describe(brief=True)


@dataclass(frozen=True, repr=False)
class Inspection:
    """Dataset statistics. Degrees, components and homophily need an in-memory homogeneous graph."""

    dataset: Dataset

    @cached_property
    def _edge_index(self) -> tuple[np.ndarray, np.ndarray]:
        graph = self.dataset.graph.edges.graph
        return graph.source.numpy(), graph.target.numpy()

    @cached_property
    def degrees(self) -> np.ndarray:
        """The degree of each node, excluding self-loops."""
        (source, target), num_nodes = self._edge_index, len(self.dataset.graph.nodes)
        endpoints = (source, target) if self.dataset.schema.edges.is_directed else (target,)
        loops = np.bincount(target[source == target], minlength=num_nodes)
        return np.sum([np.bincount(nodes, minlength=num_nodes) - loops for nodes in endpoints], 0)

    @cached_property
    def counts(self) -> dict[str, int]:
        """Node and edge counts. "repeats" counts the edge rows that were merged into others."""
        edges = self.dataset.graph.edges
        return {
            "nodes": len(self.degrees),
            "edges": edges.num_distinct_edges,
            "isolated": int(np.count_nonzero(self.degrees == 0)),
            "loops": edges.num_self_loops,
            "repeats": int(np.count_nonzero(edges.rows.is_valid)) - edges.num_distinct_edges,
        }

    @cached_property
    def component_sizes(self) -> np.ndarray:
        """The sizes of the weakly connected components, largest first."""
        # SciPy's `connected_components` takes three times as long on 5M edges.
        sizes = np.bincount(find_connected_components(*self._edge_index, len(self.degrees)))
        return -np.sort(-sizes[sizes > 0])

    @property
    def column_kinds(self) -> dict[str, str]:
        """Each feature column's kind, or the reason that it was dropped."""
        encoder = self.dataset.schema.node_encoder
        return {item.column: item.name for item in encoder.encoders} | encoder.dropped_columns

    def compute_homophily(self, target: Target) -> tuple[float, float] | None:
        """Return the agreement of `target` between neighbours, and its expectation by chance.

        Agreement is the same class, a shared label, or for regression the correlation.
        """
        limit = min(MAX_SAMPLE_EDGES, MAX_SAMPLE_VALUES // max(target.values[:1].size, 1))
        step = 1 + len(self._edge_index[0]) // limit
        u, v = (nodes[::step] for nodes in self._edge_index)
        is_visible = _mask_visible_labels(target, self.dataset.examples.split)
        mask = is_visible[u] & is_visible[v] & (u != v)
        if mask.sum() < 2:
            return None
        y_u, y_v = target.values[u[mask]], target.values[v[mask]]
        if target.label.task == "regress":
            return (float(np.corrcoef(y_u, y_v)[0, 1]), 0.0) if y_u.std() and y_v.std() else None
        observed, expected = (
            y_u == y if target.label.task == "classify" else (y_u & y).any(axis=1)
            for y in (y_v, np.random.default_rng(0).permutation(y_v))
        )
        return float(observed.mean()), float(expected.mean())

    def find_leaking_columns(self, target: Target) -> list[str]:
        graph, split = self.dataset.graph, self.dataset.examples.split
        nodes = graph.node_types[GRAPH] if self.dataset.schema.collection else graph.nodes
        is_visible = _mask_visible_labels(target, split)
        return find_label_determining_columns(nodes.features, target, is_visible)

    def describe(self, brief: bool = False) -> list[str]:
        dataset, schema = self.dataset, self.dataset.schema
        in_memory = not dataset.graph.is_memory_mapped
        lines = [self._describe_collection()] if schema.collection else self._describe_graph(brief)
        lines += _describe_columns(schema, 3 if brief else 40)
        for target in dataset.examples.targets if schema.labels else []:
            lines.append(describe_label(target, dataset.examples.split, 3 if brief else 50))
            if in_memory and not schema.collection and (scores := self.compute_homophily(target)):
                lines.append(f"Homophily: {scores[0]:.2f}, against {scores[1]:.2f} by chance")
            if in_memory and (names := self.find_leaking_columns(target)):
                lines.append(
                    f"Warning: possible label leakage: {format_values(names)} alone determines the "
                    "label. If it is not known at prediction time, exclude it with --ignore."
                )
        if in_memory and schema.level == "node" and (split := dataset.examples.split):
            sizes = (f"{size:,} {name}" for name, size in split.count_rows().items())
            lines.append(f"Split {quote_value(schema.roles.split)}: {', '.join(sizes)}")
        return lines + [f"Note: {note}" for note in dataset.notes]

    def _describe_graph(self, brief: bool) -> list[str]:
        edges, schema = self.dataset.graph.edges, self.dataset.schema.edges
        source, target = quote_value(schema.source), quote_value(schema.target)
        size = format_count(edges.num_distinct_edges, "directed " * schema.is_directed + "edge")
        if edges.is_bipartite:
            sources, targets = f"{edges.shape[0]:,} of {source}", f"{edges.shape[1]:,} of {target}"
            return [f"Graph, bipartite: {size} from {sources} to {targets}"]
        items = [format_count(edges.shape[0], "node"), f"{size} from {source} to {target}"]
        if not edges.is_memory_mapped:
            items += [format_count(len(schema.relations), "relation")] if schema.relations else []
            nouns = {"isolated": "isolated node", "loops": "self-loop", "repeats": "repeated edge"}
            shown = [key for key in nouns if self.counts[key] or not brief]
            items += [format_count(self.counts[key], nouns[key]) for key in shown]
        if brief:
            return [f"Graph: {', '.join(items)}"]
        degrees, sizes = self.degrees, self.component_sizes
        return [
            f"Graph: {', '.join(items)}",
            f"Degrees: min {degrees.min():,}, median {np.median(degrees):g}, "
            f"mean {degrees.mean():.1f}, max {degrees.max():,}",
            f"Components: {len(sizes):,}, the largest with {format_count(sizes[0], 'node')}",
        ]

    def _describe_collection(self) -> str:
        edges, collection = self.dataset.graph.edges, self.dataset.schema.collection
        num_graphs, num_nodes = edges.graph.num_graphs, edges.graph.num_nodes
        if collection and collection.smiles:
            counts = {"molecule": num_graphs, "atom": num_nodes, "bond": edges.num_edges // 2}
        elif edges.graph.is_complete:
            counts = {"record": num_graphs, "node": num_nodes}
        else:
            counts = {"graph": num_graphs, "node": num_nodes, "edge": edges.num_distinct_edges}
        return f"Graphs: {', '.join(format_count(count, noun) for noun, count in counts.items())}"

    def to_dict(self) -> dict[str, Any]:
        labels = {
            target.label.name: {
                "task": target.label.task,
                "classes": target.label.classes,
                "known": int(target.is_labelled.sum()),
                "homophily": (self.compute_homophily(target) or [None])[0],
                "given_away_by": self.find_leaking_columns(target),
            }
            for target in self.dataset.examples.targets
        }
        counts, notes = self.counts | {"components": len(self.component_sizes)}, self.dataset.notes
        return {**counts, "columns": self.column_kinds, "labels": labels, "notes": notes}

    def __repr__(self) -> str:
        return "\n".join(self.describe())


def _mask_visible_labels(target: Target, split: Split | None) -> np.ndarray:
    """Return a mask of the labelled rows of `target`, restricted to training and validation."""
    return target.is_labelled & (split.train | split.val) if split else target.is_labelled


def _describe_columns(schema: Schema, limit: int) -> list[str]:
    encoders = {"Features": schema.node_encoder, "Edge features": schema.edges.encoder}
    if schema.collection:
        encoders = {"Graph features": schema.node_types[GRAPH].encoder} | encoders
    groups = defaultdict(list)
    for title, encoder in encoders.items():
        for item in encoder.encoders:
            groups[f"{title}, {item.name}"].append(item.column)
        for name, reason in encoder.dropped_columns.items():
            groups[f"Dropped, {reason}"].append(name)
    lines = [f"{title}: {format_values(names, limit)}" for title, names in groups.items()]
    return lines if schema.has_node_features or schema.collection else ["Features: none", *lines]


def describe_label(target: Target, split: Split | None, limit: int) -> str:
    label, values, is_visible = target.label, target.values, _mask_visible_labels(target, split)
    title = f"Label {quote_value(label.name)}: {label.task}, {target.is_labelled.sum():,} known"
    if not (row_count := np.count_nonzero(is_visible)):
        return title
    if label.task == "regress":
        values = values[is_visible]
        return f"{title}, from {values.min():g} to {values.max():g}, median {np.median(values):g}"
    if label.task == "multilabel":
        sizes = values.sum(axis=0, where=is_visible[:, None])
    else:
        sizes = np.bincount(values[is_visible & (values >= 0)])
    largest = np.argsort(-sizes, kind="stable")[:limit]
    fractions = [f"{quote_value(label.classes[i])} {sizes[i] / row_count:.1%}" for i in largest]
    ellipsis = ", ..." * (len(label.classes) > limit)
    return f"{title}, {len(label.classes):,} classes: {', '.join(fractions)}{ellipsis}"


def find_label_determining_columns(
    features: Features, target: Target, is_visible: np.ndarray
) -> list[str]:
    """Return the columns whose sort order also groups or orders the labels of `target`."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(is_visible))[:MAX_SAMPLE_NODES]
    if len(rows) < 20 or not features.width:
        return []
    # One sort key per table column: its first encoded feature, with ties broken by the others.
    all_names = features.dense_columns + features.sparse_columns
    names, first, column_index = np.unique(all_names, return_index=True, return_inverse=True)
    feature_index = np.arange(features.width)
    offsets = feature_index - first[column_index]
    weights = np.where(offsets == 0, 1, np.sqrt(offsets) * 1e-6)
    matrix = sparse.hstack([sparse.csr_array(features.dense[rows]), features.sparse[rows]])
    keys = (sparse.csr_array((weights, (column_index, feature_index))) @ matrix.T).toarray()
    order, values = keys.argsort(axis=1, kind="stable"), target.values[rows]

    # The variation between adjacent labels, and its expectation under a random order.
    if target.label.task == "regress":
        ranks = np.sort(values).searchsorted(values).astype(float)
        observed, expected = (np.diff(ranks[order]) ** 2).sum(axis=1), 2 * ranks.var() * len(rows)
    else:
        _, codes, sizes = np.unique(values, axis=0, return_inverse=True, return_counts=True)
        minimum = len(sizes) - 1
        observed = np.count_nonzero(np.diff(codes.ravel()[order]), axis=1) - minimum
        expected = len(rows) - (sizes**2).sum() / len(rows) - minimum
    return names[observed <= MAX_UNEXPLAINED_VARIATION * expected].tolist() if expected >= 8 else []
