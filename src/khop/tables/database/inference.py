"""Inference of the keys and time columns that a database does not declare."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import networkx as nx
import numpy as np

from khop.io.table import Table, format_count
from khop.options.tables import ReadOptions
from khop.tables.database.declarations import Database
from khop.tables.database.foreign_keys import (
    KeyColumn,
    infer_foreign_keys,
    infer_unconstrained_keys,
    is_contained,
)
from khop.tables.database.matching import match_rows
from khop.tables.database.names import (
    KEY_WORDS,
    NameMatch,
    is_own_id,
    match_name,
    parse_column_name,
)
from khop.tables.database.primary_keys import (
    can_hold_keys,
    infer_composite_key,
    infer_single_key,
    is_unique,
    list_named_keys,
)
from khop.tables.database.schema import DatabaseSchema, ForeignKey, TableSchema
from khop.tables.database.time_columns import TimeCandidates
from khop.tables.database.times import read_times

MIN_COMPOSITE_CONTAINMENT = 0.95


def infer_schema(database: Database, options: ReadOptions, notes: list[str]) -> DatabaseSchema:
    """Complete the declarations of `database`. Raise if a key or time column is ambiguous."""
    tables = database.tables
    declared = {name: database.declarations.get(name, {}) for name in tables}
    named_keys = {name: list_named_keys(name, table, tables) for name, table in tables.items()}

    def list_others(name: str) -> list[Table]:
        return [table for other, table in tables.items() if other != name]

    primary_keys = {}
    for name, table in tables.items():
        if (key := declared[name].get("primary_key")) is None:
            shared = {column for other in list_others(name) for column in other.columns}
            key = infer_single_key(table, named_keys[name], shared)
        primary_keys[name] = key

    foreign_keys = {name: declared[name].get("foreign_keys", []) for name in tables}
    undeclared = [name for name in tables if "foreign_keys" not in declared[name]]
    is_complete = not (undeclared or database.constrained_tables)
    parents = [] if is_complete else _list_parent_keys(database, primary_keys, named_keys)
    for name in database.constrained_tables:
        keys = foreign_keys[name]
        foreign_keys[name] = keys + infer_unconstrained_keys(name, tables[name], keys, parents)
    for name in undeclared:
        foreign_keys[name] = infer_foreign_keys(name, tables[name], primary_keys[name], parents)
    for name, table in tables.items():
        if not primary_keys[name] and "primary_key" not in declared[name]:
            columns = [column for key in foreign_keys[name] for column in key.columns]
            primary_keys[name] = infer_composite_key(table, columns, list_others(name))
    for name in undeclared:
        foreign_keys[name] += _infer_composite_references(name, tables, primary_keys, options)

    references = nx.DiGraph()
    references.add_nodes_from(tables)
    for name, table in tables.items():
        keys = [_complete_key(table, key, tables, primary_keys) for key in foreign_keys[name]]
        foreign_keys[name] = sorted(keys, key=lambda k: list(map(table.columns.index, k.columns)))
        references.add_edges_from((key.table, name) for key in keys)
    schemas: dict[str, TableSchema] = {}
    for name in nx.dfs_postorder_nodes(references):  # Children come first.
        table, keys = tables[name], foreign_keys[name]
        time_column = declared[name].get("time_column")
        if "time_column" not in declared[name]:
            is_leaf = bool(keys) and not set(references[name]) - {name}
            compute_bounds = partial(_compute_first_references, name, tables, schemas, options)
            candidates = TimeCandidates(
                name, table, options, primary_keys[name], keys, is_leaf, compute_bounds
            )
            time_column = candidates.select_column(notes)
        if not references.degree(name) and len(tables) > 1:
            notes.append(f"{table.name}: no key links it to another table. See --schema.")
        schemas[name] = TableSchema(primary_keys[name], time_column, keys)
    return DatabaseSchema({name: schemas[name] for name in tables})


def _compute_first_references(
    name: str, tables: dict[str, Table], schemas: dict[str, TableSchema], options: ReadOptions
) -> np.ndarray:
    """Return the time of the first row that refers to each row of table `name`, or NaN."""
    first = np.full(tables[name].frame.height + 1, np.nan)  # The last entry is for the parent -1.
    for child, schema in schemas.items():
        for key in schema.foreign_keys:
            if key.table == name and schema.time_column:
                rows = match_rows(
                    tables[name], key.referenced_columns, tables[child], key.columns, options
                )
                np.fmin.at(first, rows, read_times(tables[child], schema.time_column, options))
    return first[:-1]


def _list_parent_keys(
    database: Database, primary_keys: dict[str, list[str]], named_keys: dict[str, list[str]]
) -> list[KeyColumn]:
    """Return the columns that a foreign key may refer to, with primary keys first."""
    tables, parents, unnamed = database.tables, [], []
    for name, table in tables.items():
        key, named = primary_keys[name], named_keys[name]
        if len(key) == 1 and key[0] not in named:
            unnamed.append(KeyColumn(name, table.frame[key[0]]))
        columns = [c for c in named if [c] == key or is_unique(table, [c])]
        if not key and "primary_key" not in database.declarations.get(name, {}):
            # If another table refers to a key with duplicates, linking reports them.
            columns = [column for column in named[:1] if is_own_id(column, name)]
        parents += [
            KeyColumn(name, table.frame[c]) for c in sorted(columns, key=lambda c: [c] != key)
        ]

    def refers_to(column: KeyColumn, parent: KeyColumn) -> bool:
        name = column.values.name
        match = match_name(name, parent.table_name, parent.values.name, False)
        # `user_id` refers to auth_user, but `product_id` not to order_products, which has one too.
        if match == NameMatch.PARTIAL and not tables[parent.table_name].find_column(name):
            return is_contained(column, parent)
        return match == NameMatch.EXACT

    # Of tables that share a key, as customers and their profiles do, the largest is the parent.
    unnamed += _list_shared_keys(database, [*parents, *unnamed])
    for column in sorted(unnamed, key=lambda column: (-len(column.values), column.table_name)):
        if not any(refers_to(column, p) for p in parents if p.table_name != column.table_name):
            parents.append(column)
    return parents


def _list_shared_keys(database: Database, known: list[KeyColumn]) -> list[KeyColumn]:
    """Return the unique ids that another table repeats under the same name, except `known` names.

    An example is `subject_id` in patients, whose primary key is `row_id`.
    """
    groups, known_names, keys = defaultdict(list), {key.values.name for key in known}, []
    for name, table in database.tables.items():
        for column in set(table.columns) - known_names:
            if parse_column_name(column).key_word in KEY_WORDS:
                groups[column].append(KeyColumn(name, table.frame[column]))
    for column, group in sorted(groups.items()):
        if len(group) > 1 and all(can_hold_keys(key.values) for key in group):
            unique = {
                k.table_name for k in group if is_unique(database.tables[k.table_name], [column])
            }
            children = [key for key in group if key.table_name not in unique]
            parents = (key for key in group if key.table_name in unique and children)
            keys += [key for key in parents if all(is_contained(c, key) for c in children)]
    return keys


def _infer_composite_references(
    name: str, tables: dict[str, Table], primary_keys: dict[str, list[str]], options: ReadOptions
) -> list[ForeignKey]:
    """Return the composite primary keys whose columns and values table `name` also has."""
    table, keys = tables[name], {}
    for parent, key in sorted(primary_keys.items(), key=lambda item: len(tables[item[0]].frame)):
        columns = [column for column in map(table.find_column, key) if column]
        if parent == name or len(key) < 2 or len(columns) < len(key):
            continue
        if primary_keys[name] and set(primary_keys[name]) < set(columns):
            continue  # The other table is a child of this one.
        sizes = [(tables[other].frame.height, other) for other in (name, parent)]
        if set(columns) == set(primary_keys[name]) and sizes[0] > sizes[1]:
            continue  # Of two tables with one key, the larger is the parent.
        rows = match_rows(tables[parent], key, table, columns, options)
        present = table.frame[columns].drop_nulls().height
        if present and np.count_nonzero(rows >= 0) >= MIN_COMPOSITE_CONTAINMENT * present:
            keys[frozenset(columns)] = ForeignKey(columns, parent, key)
    return list(keys.values())


def _complete_key(
    table: Table, key: ForeignKey, tables: dict[str, Table], primary_keys: dict[str, list[str]]
) -> ForeignKey:
    """Return `key` with its referenced columns, which default to the parent's primary key."""
    namesakes = [column for column in map(tables[key.table].find_column, key.columns) if column]
    referenced = key.referenced_columns or primary_keys[key.table] or namesakes
    if len(referenced) != len(key.columns):
        size = format_count(len(referenced), "column")
        raise table.make_error(
            f"it refers to {key.table!r}, whose key has {size} instead of {len(key.columns)}. "
            "Declare that table's primary_key with --schema.",
            key.name,
        )
    return replace(key, referenced_columns=referenced)
