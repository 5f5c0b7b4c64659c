"""Reading a table of node pairs to score, or of single nodes to recommend links for."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from khop.data.encoding import read_relations
from khop.data.graph_data import GraphData
from khop.io.table import Table, format_count, normalize_name, quote_value
from khop.options.tables import ReadOptions
from khop.preprocessing.column import Column
from khop.tables.columns import find_required_column, list_data_columns
from khop.tables.endpoints import resolve_endpoints
from khop.tables.join import TEXT_IDS_HINT
from khop.tables.node_types import are_same_entity, is_id_name
from khop.tables.sources import Source, read


@dataclass(frozen=True)
class LinkQueries:
    table: Table
    columns: list[Column]
    """The source column and the target column."""
    edge_index: np.ndarray
    """[2, rows], numbered as in `GraphData.to_homogeneous(padding=1)`. An unknown id is the
    padding node, and an empty cell is -1."""
    relation: np.ndarray
    notes: list[str]


def read_link_queries(source: Source, graph: GraphData, is_ranking: bool) -> LinkQueries:
    """Read the table `source`. Each row has two endpoints, or exactly one if `is_ranking`."""
    schema, ids = graph.edges.schema, [nodes.ids for nodes in graph.node_types.values()]
    table = read(source, [type_ids.to_series().to_frame("id") for type_ids in ids]).edges
    relation, id_table = np.zeros(table.frame.height, np.int32), table
    endpoints = schema.source or "", schema.target or ""
    names = [table.find_column(n) or _find_similar_column(table, n, endpoints) for n in endpoints]
    is_ambiguous = len(ids) > 1 and not any(names)
    if schema.relation:
        name = find_required_column([table], schema.relation)
        relation = read_relations(Column(table, table.frame[name], ReadOptions()), schema.relations)
        id_table = table.drop_columns(name)
    if is_ranking and not any(names) and len(candidates := list_data_columns(id_table)) == 1:
        names[0] = candidates[0]
    elif not (is_ranking and any(names)):
        names = list(resolve_endpoints(id_table, *([name] if name else [] for name in names)))
    empty = pl.Series(dtype=pl.String).extend_constant(None, table.frame.height)
    columns = [Column(table, table.frame[name] if name else empty, ReadOptions()) for name in names]

    edge_index, notes = np.full((2, table.frame.height), -1), []
    if is_ambiguous:
        advice = f"If it holds {endpoints[1]!r}, give it that name."
        notes.append(f"{table.name}: read column {names[0]!r} as {endpoints[0]!r}. {advice}")
    padding_index = sum(map(len, ids))
    node_ranges = (ids[0], 0), (ids[-1], padding_index - len(ids[-1]))
    for column, (type_ids, offset), nodes in zip(columns, node_ranges, edge_index, strict=True):
        indices, has_id = type_ids.get_indexer(column.text), column.text.is_not_null().to_numpy()
        nodes[has_id] = np.where(indices < 0, padding_index, indices + offset)[has_id]
        if len(unknown := column.text.filter(nodes == padding_index).unique(maintain_order=True)):
            column.add_note(
                f"{format_count(len(unknown), 'id')} not in the tables, first "
                f"{quote_value(unknown[0])}, treated as having no edges. {TEXT_IDS_HINT}"
            )
            notes += column.notes
    id_counts = (edge_index >= 0).sum(0)
    for row in np.flatnonzero(id_counts != (1 if is_ranking else 2))[:1]:
        advice = "one, and leave the other empty" if is_ranking else "both, or add --top"
        problem = f"it names {format_count(id_counts[row], 'endpoint')}. Name {advice}."
        raise table.make_error(problem, row=row)
    if not is_ranking and edge_index.size and (edge_index == padding_index).all():
        problem = f"none of its ids is in the tables. {TEXT_IDS_HINT} Use the same spelling."
        raise table.make_error(problem)
    return LinkQueries(table, columns, edge_index, relation, notes)


def _find_similar_column(table: Table, name: str, endpoints: tuple[str, str]) -> str | None:
    """Find a synonym of `name` (`item` for `movie_id`) that does not match both `endpoints`."""

    def is_match(column: str, endpoint: str) -> bool:
        stems = {normalize_name(n).removesuffix("id").rstrip("s ") for n in (column, endpoint)}
        return len(stems) == 1 or (is_id_name(column) and are_same_entity(column, endpoint))

    matches = (column for column in table.columns if is_match(column, name))
    return next((c for c in matches if not all(is_match(c, other) for other in endpoints)), None)
