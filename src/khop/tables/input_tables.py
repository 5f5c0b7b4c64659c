"""The tables of a graph or a collection in memory, joined on ids, and their columns by name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.io.table import NO_ROWS_MESSAGE, DecimalMarkConfidence, Table, format_count, quote_value
from khop.io.text import to_text
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column, iter_columns
from khop.preprocessing.factorize import get_indexer, merge_unicode_forms
from khop.preprocessing.features import Features, TableEncoder
from khop.preprocessing.labels import Split, nullify_missing_labels
from khop.tables import join
from khop.tables.columns import find_index_columns, find_required_column, list_data_columns
from khop.tables.endpoints import resolve_endpoints
from khop.tables.graphs.roles import GraphRoles, get_collection_tables
from khop.tables.ids import SeriesIdIndex
from khop.tables.roles import Roles
from khop.tables.sources import Data

KEY_SEPARATOR = "\x1f"  # Between the two parts of a composite key.
NodeChunks = Iterable[Iterable[Table]]  # The chunks of each node table.
MULTILABEL_BY_TASK: dict[str | None, bool] = {"regress": False, "multilabel": True}
"""Whether a task allows one row per (node, label) pair. For other tasks, this is inferred."""


class InputTables:
    """Base class for tables to encode. `decimal_marks` come from the training tables."""

    roles: Roles | GraphRoles
    edges: Table | None  # None is treated as a table with no rows and no columns.

    def __init__(self, options: ReadOptions, decimal_marks: list[str]) -> None:
        self.options, self._fitted_marks = options, decimal_marks
        self.decimal_marks: list[str] = []  # The marks detected in these tables.
        self.notes: list[str] = []

    def _add_table(self, table: Table, inputs: Iterable[str | None]) -> Table:
        """Infer `table`'s decimal mark from the `inputs` columns, so no test label affects it."""
        names = [name for name in inputs if name]
        table = table.resolve_decimal_mark(names, self.options.decimal, self._fitted_marks)
        if table.decimal_confidence == DecimalMarkConfidence.INFERRED:
            self.decimal_marks = sorted({*self.decimal_marks, table.decimal})
        self.notes += table.notes
        return table

    def get_columns(self, table: Table | None, names: Sequence[str]) -> Iterator[Column]:
        if not table:
            return iter(())
        return iter_columns(table, [find_required_column([table], n) for n in names], self.options)

    def get_column(self, table: Table | None, name: str | None) -> Column | None:
        return next(self.get_columns(table, [name])) if table and name else None

    def fit_transform(
        self, table: Table | None, names: list[str], stypes: dict[str, str]
    ) -> tuple[TableEncoder, Features]:
        columns, row_count = self.get_columns(table, names), table.frame.height if table else 0
        return TableEncoder.fit_transform(columns, stypes, row_count, self.notes)

    def transform(self, table: Table | None, encoder: TableEncoder) -> Features:
        columns = self.get_columns(table, [item.column for item in encoder.encoders])
        return encoder.transform(columns, table.frame.height if table else 0, self.notes)


class AlignedTables(InputTables):
    """Tables whose node tables already list the same nodes in the same order."""

    roles: Roles
    edges: Table

    def __init__(self, data: Data, roles: Roles, options: ReadOptions, marks: list[str]) -> None:
        super().__init__(options, marks)
        self.roles = roles
        self.edges = self._add_table(data.edges, [*roles.edge_features, roles.weight])
        self.nodes = [self._add_table(table, roles.features) for table in data.nodes]
        self.num_nodes = len(self.nodes[0].row_numbers) if self.nodes else 0

    @cached_property
    def split(self) -> Split | None:
        name = self.roles.split
        return Split.from_column(*self.get_node_columns([name])) if name else None

    def _find_table(self, name: str) -> Table | None:
        pairs = zip(self.nodes, self.roles.keys, strict=True)
        tables = (table for table, key in pairs if table.find_column(name) not in (None, key))
        return next(tables, None)

    def get_node_columns(self, names: Sequence[str]) -> Iterator[Column]:
        for _, group in groupby(names, lambda name: id(self._find_table(name))):
            batch = list(group)
            if (table := self._find_table(batch[0])) is None:
                raise DataError(f"Column {batch[0]!r} is this table's key. Add an id column.")
            yield from self.get_columns(table, batch)

    def get_label_column(self, name: str) -> Column:
        """Return the label column `name`, filled with nulls if no node table has it."""
        if self._find_table(name):
            return next(self.get_node_columns([name]))
        nulls = pl.Series(name, dtype=pl.String).extend_constant(None, self.num_nodes)
        return Column(self.edges, nulls, self.options)


class JoinedTables(AlignedTables):
    """Tables joined on their node ids. `is_multilabel` is passed to `group_label_rows`."""

    ids: pl.Series  # The node tables' ids in row order, then the other endpoint ids, sorted.
    listed_count: int  # The number of `ids` that come from node tables.
    edge_index: np.ndarray  # [2, num_edge_rows] indices into `ids`, or -1 for a dropped node.

    def __init__(
        self,
        data: Data,
        roles: Roles,
        options: ReadOptions,
        decimal_marks: list[str],
        is_multilabel: bool | None,
    ) -> None:
        super().__init__(data, roles, options, decimal_marks)
        chunks, table_ids = [[table] for table in self.nodes], []
        for i, (table, key) in enumerate(zip(self.nodes, roles.keys, strict=True)):
            if key in table.index_columns and key != "id":
                self.notes.append(f"{table.name}: joined on its row index, column {key!r}.")
            self.nodes[i], ids = group_label_rows(table, key, roles, is_multilabel, chunks)
            table_ids.append(ids)
        self._join_tables(table_ids)

    def _join_tables(self, table_ids: list[pl.Series]) -> None:
        roles, option = self.roles, self.options.unknown_nodes if self.nodes else "keep"
        names = [roles.source, roles.target]
        names = names if roles.endpoint is None else [names[roles.endpoint]] * 2
        endpoints = join.Endpoints.from_table(self.edges, names, deduplicate=True)
        endpoints.check_not_floats()
        index, table_indices = _index_node_tables(table_ids)
        matcher = join.EndpointMatcher(index, option, bool(roles.features))
        self.edge_index, self.listed_count = matcher.match(endpoints), matcher.listed_count
        self.ids, self.num_nodes = index.ids.alias(next(iter(roles.keys), "id")), len(index)

        has_edges = (matcher.has_edges[indices] for indices in table_indices)
        listed = list(map(join.ListedNodes, self.nodes, table_ids, has_edges))
        matcher.check_float_duplicates()
        hints = filter(None, (_suggest_key(nodes, endpoints.ids) for nodes in listed))
        problem = f"is missing from {' and '.join(table.name for table in self.nodes)}"
        self.notes += matcher.report_unknown_nodes(problem, hints)
        for nodes, indices in zip(listed, table_indices, strict=True):
            nodes.check_no_totals_row()
            if len(endpoints.ids) and nodes.has_edges.mean() <= 0.5:
                joins_first_table = nodes is not listed[0] and indices.min() < len(table_ids[0])
                hint = _suggest_key(nodes, endpoints.ids)
                if hint or not (nodes.has_edges.any() or joins_first_table):
                    raise nodes.build_overlap_error(endpoints, hint)
        if listed and option is None:
            listed[0].check_near_duplicate_ids(self.ids[self.listed_count :], self.edges)

        for i, indices in enumerate(table_indices):
            self.notes += join.describe_missing_rows(self.nodes[i], self.num_nodes)
            self.nodes[i] = join.align_rows(self.nodes[i], indices, self.num_nodes)


def _index_node_tables(table_ids: list[pl.Series]) -> tuple[SeriesIdIndex, list[np.ndarray]]:
    """Return an index of `table_ids` in order of appearance, and each table's node indices."""
    if not table_ids:
        return SeriesIdIndex(pl.Series(dtype=pl.String)), []
    index = SeriesIdIndex(table_ids[0], lambda ids: (np.arange(len(ids)), ids))
    table_indices = [np.arange(len(index)), *map(index.add, table_ids[1:])]
    return SeriesIdIndex(index.ids), table_indices


def _suggest_key(nodes: join.ListedNodes, edge_ids: pl.Series) -> str | None:
    """Return a hint if another column of `nodes` contains more of `edge_ids` than its key."""
    edge_ids = edge_ids.unique()
    frame = nodes.table.frame.select(pl.selectors.string() | pl.selectors.numeric())
    excluded = nodes.ids.name, *find_index_columns(nodes.table)
    frame = frame.drop(pl.selectors.by_name(excluded, require_all=False))
    distinct_counts = frame.select(pl.all().n_unique()).row(0, named=True) if frame.width else {}
    match_counts = {nodes.ids.name: int(nodes.has_edges.sum())}
    for name, distinct_count in distinct_counts.items():
        if distinct_count >= 0.9 * frame.height:
            match_counts[name] = int(edge_ids.is_in(to_text(frame[name]).implode()).sum())
    best = max(match_counts, key=match_counts.__getitem__)
    if best == nodes.ids.name or match_counts[best] < min(len(edge_ids), frame.height) / 2:
        return None
    overlap = f"{match_counts[best]:,} of the edges' {len(edge_ids):,} ids"
    return f"Column {best!r} of {nodes.table.name} holds {overlap}: name it with --id."


def group_label_rows(
    table: Table, key: str, roles: Roles, is_multilabel: bool | None, node_chunks: NodeChunks
) -> tuple[Table, pl.Series]:
    """Return `table` with one row per node, and the ids in its `key` column.

    A table of (id, label) pairs may repeat ids if `is_multilabel`. If that is None, 5% of the
    training and validation nodes (by the split column in `node_chunks`) must have several labels.
    """
    if not table.frame.height:
        raise table.make_error(NO_ROWS_MESSAGE)
    ids = merge_unicode_forms(raw_ids := join.read_ids(table, key))
    if ids.n_unique() == len(ids):
        return table, ids
    used = {*roles.labels, *roles.features}.intersection(table.columns)
    others = list({*list_data_columns(table), *used} - {key})
    may_repeat = len(others) == 1 and others[0] in roles.labels and is_multilabel is not False
    if may_repeat:
        text, labels = nullify_missing_labels(to_text(table.frame[others[0]])), pl.col("labels")
        by_id = pl.DataFrame({"id": ids, "labels": text}).group_by("id", maintain_order=True)
        groups = visible = by_id.agg(labels.drop_nulls().unique(maintain_order=True))
        if not is_multilabel and (visible_ids := list(_read_train_val_ids(node_chunks, roles))):
            visible = groups.filter(groups["id"].is_in(pl.concat(visible_ids).implode()))
        if is_multilabel or (visible["labels"].list.len() > 1).sum() >= max(len(visible) / 20, 1):
            lists = groups.select(pl.when(labels.list.len() > 0).then(labels)).to_series()
            frame = pl.DataFrame({key: groups["id"], others[0]: lists})
            first_rows = table.take(ids.is_first_distinct().arg_true().to_numpy())
            return replace(first_rows, frame=frame), frame[key]
    advice = ", or use --task multilabel if a node can have several labels" * may_repeat
    join.check_unique_ids(table, raw_ids, ids, f"{join.UNIQUE_NODES_ADVICE}{advice}.")
    return table, ids


def _read_train_val_ids(node_chunks: NodeChunks, roles: Roles) -> Iterator[pl.Series]:
    for chunks, key in zip(node_chunks, roles.keys, strict=True):
        for table in chunks:
            if not (name := roles.split and table.find_column(roles.split)):
                break
            split = Split.from_column(Column(table, table.frame[name], ReadOptions()))
            yield join.read_ids(table, key).filter(split.train | split.val)


class CollectionTables(InputTables):
    """A collection's tables. `marks` are the training tables' decimal marks; None when fitting."""

    roles: GraphRoles
    # These are unset for molecules. Nodes, and the rows of `nodes`, are sorted by graph index.
    sizes: np.ndarray  # The node count of each graph.
    edge_index: np.ndarray  # [2, num_edge_rows] node indices, or -1 for a dropped node.
    node_ids: pl.Series | None  # None if there is no edge table.

    def __init__(
        self, data: Data, roles: GraphRoles, options: ReadOptions, marks: list[str] | None = None
    ) -> None:
        super().__init__(options, marks or [])
        self.roles, self.is_fitting = roles, marks is None
        graphs, nodes, edges = get_collection_tables(data)
        self.graphs = self._add_table(graphs, roles.features)
        self.nodes = nodes and self._add_table(nodes, roles.node_features)
        self.edges = edges and self._add_table(edges, [*roles.edge_features, roles.weight])
        key = find_required_column([graphs], roles.key)
        if roles.smiles:  # The ids of molecules are only copied to the output, and may repeat.
            self.ids = Column(graphs, graphs.frame[key], options).text
            return
        self.ids = join.read_ids(graphs, key)
        advice = f"Keep one row per graph{', or name the key with --graph-id' * self.is_fitting}."
        join.check_unique_ids(graphs, self.ids, merge_unicode_forms(self.ids), advice)
        self._join_tables()

    def _join_tables(self) -> None:
        batch, edge_index, node_ids = np.empty(0, np.int32), np.empty((2, 0), np.int32), None
        if self.nodes:
            batch = self._get_graph_indices(self.nodes)
        listed_count = len(batch)
        if self.edges:
            batch, edge_index, node_ids = self._join_edges(self.edges, batch)
        if dropped_count := np.count_nonzero(batch < 0):
            dropped = format_count(dropped_count, "node")
            self.notes.append(f"Dropped {dropped} whose graph is not in the table of graphs.")
        order = np.argsort(batch, kind="stable")[dropped_count:]
        new_indices = np.full(len(batch) + 1, -1, np.int32)
        new_indices[order] = np.arange(len(order))
        self.sizes = np.bincount(batch[order], minlength=len(self.ids))
        if len(empty := np.flatnonzero(self.sizes == 0)):
            first_id = quote_value(self.ids[int(empty[0])])
            self.notes.append(f"No nodes in {format_count(len(empty), 'graph')}, first {first_id}.")
        self.nodes = self.nodes and self.nodes.take(np.where(order < listed_count, order, -1))
        self.node_ids = None if node_ids is None else node_ids.gather(order)
        self.edge_index = new_indices[edge_index]

    def _get_graph_indices(self, table: Table) -> np.ndarray:
        """Return the graph index of each row of `table`, or -1 for an unknown graph."""
        graph_ids = _read_required_ids(table, self.roles.foreign_key)
        indices = get_indexer(graph_ids, self.ids)
        if self.options.unknown_nodes != "drop":
            advice = f"{join.TEXT_IDS_HINT} Add it, or use --unknown-nodes drop."
            problem = f"is missing from the table of graphs. {advice}"
            Column(table, graph_ids, self.options).reject_rows(np.flatnonzero(indices < 0), problem)
        return indices

    def _join_edges(
        self, edges: Table, batch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, pl.Series]:
        """Return `batch` extended with the unlisted nodes, the edge index and the node ids.

        If `edges` has a graph id column, node ids need to be unique only within a graph.
        """
        nodes, foreign_key, keys = self.nodes, self.roles.foreign_key, None
        endpoints = join.Endpoints.from_table(edges, self._find_endpoint_columns(edges))
        if is_scoped := bool(edges.find_column(foreign_key)):
            graph_ids = _read_required_ids(edges, foreign_key)
            keys = pl.concat([graph_ids] * 2) + KEY_SEPARATOR + endpoints.ids
        index = SeriesIdIndex(self._read_node_keys(edges, is_scoped), _factorize_lexicographically)
        option = self.options.unknown_nodes if nodes else "keep"
        matcher = join.EndpointMatcher(index, option, has_features=True)
        edge_index = matcher.match(endpoints, keys)
        node_ids = index.ids.str.replace(f"(?s).*{KEY_SEPARATOR}", "")

        if unlisted_count := len(index) - len(batch):
            if not is_scoped:
                advice = ", or list every node in a table given with --nodes"
                raise edges.make_error(
                    f"there is no column {foreign_key!r} that identifies the graph of each edge. "
                    f"Add it{advice * bool(self.is_fitting or nodes)}."
                )
            endpoints.check_not_rounded()  # Rounded ids that are all listed are still distinct.
            matcher.check_float_duplicates(node_ids)
            is_unlisted = edge_index >= len(batch)
            graph_indices = np.tile(self._get_graph_indices(edges), (2, 1))
            batch = np.pad(batch, (0, unlisted_count))
            batch[edge_index[is_unlisted]] = graph_indices[is_unlisted]
        if nodes:
            problem = f"is not a node {'of that graph ' * is_scoped}in {nodes.name}"
            self.notes += matcher.report_unknown_nodes(problem)
        source_graphs, target_graphs = np.append(batch, -1)[edge_index]
        rows = np.flatnonzero((source_graphs != target_graphs) & (edge_index >= 0).all(axis=0))
        problem = "is in another graph than the edge's source. Correct or remove the edge."
        Column(edges, edges.frame[endpoints.columns[1]], self.options).reject_rows(rows, problem)
        return batch, edge_index, node_ids

    def _find_endpoint_columns(self, edges: Table) -> tuple[str, str]:
        roles = self.roles
        source, target = map(edges.find_column, roles.endpoints)
        if source and target:
            return resolve_endpoints(edges.drop_columns(roles.foreign_key), [source], [target])
        # The columns were renamed: search among those with no other role.
        inputs = roles.weight, roles.relation, *roles.edge_features
        return resolve_endpoints(edges.drop_columns(roles.foreign_key, *inputs), [], [])

    def _read_node_keys(self, edges: Table, is_scoped: bool) -> pl.Series:
        """Return the node table's ids, each prefixed with its graph id if `is_scoped`."""
        if not (self.nodes and self.roles.id):
            return pl.Series(dtype=pl.String)
        foreign_key = self.roles.foreign_key
        keys = ids = _read_required_ids(self.nodes, self.roles.id)
        advice = f"{join.UNIQUE_NODES_ADVICE}." if self.is_fitting else "Keep one row per node."
        if is_scoped:
            keys = _read_required_ids(self.nodes, foreign_key) + KEY_SEPARATOR + ids
        else:
            advice += f" If ids restart in each graph, add {foreign_key!r} to {edges.name}."
        join.check_unique_ids(self.nodes, ids, merge_unicode_forms(keys), advice)
        return keys


def _read_required_ids(table: Table, name: str) -> pl.Series:
    return join.read_ids(table, find_required_column([table], name))


def _factorize_lexicographically(keys: pl.Series) -> tuple[np.ndarray, pl.Series]:
    distinct_keys = keys.unique().sort()
    return get_indexer(keys, distinct_keys), distinct_keys
