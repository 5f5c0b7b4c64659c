"""Helpers that make examples from frames."""

from datetime import datetime, timedelta

import khop
from khop.data.rows.examples import fit_examples, load_examples
from khop.options.rows import RowOptions
from khop.tables.database.linking import link_database

DAY = 86_400
START = datetime(2020, 1, 1)


def to_date(days):
    return START + timedelta(days=float(days))


def to_days(seconds):
    return (seconds - (START - datetime(1970, 1, 1)).total_seconds()) / DAY


def link_tables(tables, schema=None, labels=None):
    data = khop.read(database=tables, schema=schema, labels=labels)
    return link_database(data.database, RowOptions()), data.tables.get("labels")


def make_examples(tables, schema=None, labels=None, **options):
    """Return the problem, the examples and the notes."""
    database, label_table = link_tables(tables, schema, labels)
    return *fit_examples(database, label_table, RowOptions(**options)), database.notes


def reload_examples(fitted, tables, schema=None, labels=None, at=None):
    """Return the examples to predict, for the result `fitted` of `make_examples`."""
    problem = type(fitted[0]).from_state(fitted[0].to_state())
    encoders = [target.label for target in fitted[1].targets]
    database, label_table = link_tables(tables, schema, labels)
    return load_examples(problem, encoders, database, label_table, at, RowOptions())
