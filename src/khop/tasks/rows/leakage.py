"""Excluding the columns that contain the future, and the warnings that name them.

A column such as `customers.total_orders` holds its value at export time, although its row is
visible earlier.
"""

from dataclasses import replace

from khop.data.dataset import Dataset
from khop.data.rows.encoding import ColumnName, encode_table, resolve_column_name
from khop.data.rows.examples import RowProblem
from khop.data.schema import NodeSchema
from khop.io.table import format_values
from khop.options.rows import RowTaskOptions
from khop.options.values import to_string_list
from khop.tables.database.linking import LinkedDatabase
from khop.tasks.rows.leakage_checks import ALL_ROWS, LeakingColumn
from khop.tasks.rows.leakage_detector import LeakageDetector

MAX_LISTED_COLUMNS = 8


def exclude_leaking_columns(
    database: LinkedDatabase, dataset: Dataset, problem: RowProblem, options: RowTaskOptions
) -> tuple[Dataset, list[str]]:
    """Return `dataset` without the columns that contain the future, and the warnings to show."""
    kept = {
        (database.resolve_table(text.removesuffix(f".{ALL_ROWS}")), ALL_ROWS)
        if text.endswith(f".{ALL_ROWS}")
        else resolve_column_name(database, text, "keep")
        for text in to_string_list(options.keep)
    }
    kept.add((problem.table, ALL_ROWS))
    found: dict[ColumnName, LeakingColumn] = {}
    for leak in LeakageDetector(dataset, problem, database.end_time).find_leaks():
        if leak.name not in kept:
            found.setdefault(leak.name, leak)
    schemas, nodes = dict(dataset.schema.node_types), dict(dataset.graph.node_types)
    excluded = [name for name, leak in found.items() if leak.is_excluded]
    for table in {table for table, _ in excluded}:
        names = [column for source, column in excluded if source == table]
        if ALL_ROWS in names:
            del schemas[table], nodes[table]
            continue
        schemas[table] = _drop_columns(schemas[table], names)
        nodes[table] = encode_table(database.tables[table], schemas[table], options)
    schema = replace(dataset.schema, node_types=schemas)
    edges = {k: v for k, v in dataset.graph.edge_types.items() if k[0] in nodes and k[2] in nodes}
    graph = replace(dataset.graph, node_types=nodes, edge_types=edges)
    dataset = replace(dataset, schema=schema, graph=graph)
    return dataset, _format_warnings(list(found.values()))


def _drop_columns(schema: NodeSchema, names: list[str]) -> NodeSchema:
    encoder = replace(
        schema.encoder,
        encoders=[item for item in schema.encoder.encoders if item.column not in names],
        dropped_columns=schema.encoder.dropped_columns | dict.fromkeys(names, "leakage"),
    )
    dates = [item for item in schema.dates if item.column not in names]
    values = [item for item in schema.values if item.column not in names]
    return replace(schema, encoder=encoder, dates=dates, values=values)


def _format_warnings(leaks: list[LeakingColumn]) -> list[str]:
    warnings = []
    for is_excluded in True, False:
        selected = [leak for leak in leaks if leak.is_excluded == is_excluded]
        if not (names := [".".join(leak.name) for leak in selected]):
            continue
        items = [f"{name!r} {leak.reason}" for name, leak in zip(names, selected, strict=True)]
        if others := names[MAX_LISTED_COLUMNS:]:
            items[MAX_LISTED_COLUMNS:] = [f"also {format_values(others, 50)}"]
        warnings.append(
            f"Excluded for leakage: {'; '.join(items)}. If a column is known at "
            "prediction time, use it with --keep TABLE.COLUMN."
            if is_excluded
            else f"Possible label leakage: {'; '.join(items)}. If a column is not known at "
            "prediction time, exclude it with --ignore TABLE.COLUMN."
        )
    return warnings
