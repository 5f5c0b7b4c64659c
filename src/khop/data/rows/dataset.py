"""A database and its examples as a `Dataset`."""

from dataclasses import replace

import numpy as np

from khop.data.dataset import Dataset
from khop.data.rows.encoding import encode_database, fit_node_schemas
from khop.data.rows.examples import RowExamples, RowProblem
from khop.data.schema import EdgeSchema, Schema, get_read_options
from khop.options.rows import RowTaskOptions
from khop.options.tables import ReadOptions
from khop.options.values import to_string_list
from khop.tables.database.linking import LinkedDatabase
from khop.tables.database.schema import DatabaseSchema


def remove_hidden_keys(
    database: LinkedDatabase, has_label_column: bool, options: RowTaskOptions
) -> DatabaseSchema:
    """Return the schema without the foreign keys that are ignored or predicted."""
    texts = to_string_list(options.ignore)
    for label in to_string_list(options.label) if has_label_column else ():
        owners = [options.table] if options.table else database.tables
        texts = [*texts, label, *(f"{table}.{label}" for table in owners)]
    hidden, tables = {text.casefold() for text in texts}, {}
    for name, table in database.schema.tables.items():
        keys = [
            key
            for key in table.foreign_keys
            if not any(f"{name}.{column}".casefold() in hidden for column in key.columns)
        ]
        event_key = next((key.name for key in keys if key.name == table.event_key), None)
        tables[name] = replace(table, foreign_keys=keys, event_key=event_key)
    return DatabaseSchema(tables)


def fit_row_dataset(
    database: LinkedDatabase,
    problem: RowProblem,
    examples: RowExamples,
    options: RowTaskOptions,
) -> Dataset:
    """Fit the encoders on the training period."""
    assert examples.split
    end_time = float(np.max(examples.time[examples.split.train]))
    excluded = {(problem.table, column) for column in problem.excluded_columns}
    node_types = fit_node_schemas(database, problem.table, excluded, end_time, options)
    labels, read_options = [target.label for target in examples.targets], get_read_options(options)
    schema = Schema("row", node_types, EdgeSchema(), read_options, labels, database=database.schema)
    return encode_row_dataset(schema, database, examples, read_options)


def encode_row_dataset(
    schema: Schema, database: LinkedDatabase, examples: RowExamples, options: ReadOptions
) -> Dataset:
    graph = encode_database(database, schema.node_types, options)
    return Dataset(schema, graph, lambda: examples, database.notes)
