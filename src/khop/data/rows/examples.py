"""Making the examples of a database task, from a label table, a column or a query."""

from khop.data.rows.labelled import fit_labelled_examples, load_labelled_examples
from khop.data.rows.problem import RowExamples, RowProblem
from khop.errors import OptionError
from khop.io.table import Table
from khop.options.rows import RowOptions
from khop.options.tables import ReadOptions
from khop.options.values import format_flag
from khop.preprocessing.labels import LabelEncoder
from khop.tables.database.linking import LinkedDatabase

__all__ = ["RowExamples", "RowProblem", "fit_examples", "load_examples"]


def fit_examples(
    database: LinkedDatabase, labels: Table | None, options: RowOptions
) -> tuple[RowProblem, RowExamples]:
    """Define the task, and return its encoded and split examples. Appends to `database.notes`."""
    if options.query is None:
        return fit_labelled_examples(database, labels, options)
    from khop.data.rows.query.examples import fit_query_examples  # Imports Lark.

    conflicts = [n for n in ("table", "label", "time", "label_delay") if getattr(options, n)]
    for name in conflicts + ["labels"] * (labels is not None):
        raise OptionError(f"--query defines the labels, so remove {format_flag(name)}.")
    return fit_query_examples(database, options)


def load_examples(
    problem: RowProblem,
    label_encoders: list[LabelEncoder],
    database: LinkedDatabase,
    labels: Table | None,
    at: object,
    options: ReadOptions,
) -> RowExamples:
    """Return the examples to predict: the rows of `labels`, or the entities at the time `at`."""
    if problem.query is None:
        return load_labelled_examples(problem, label_encoders, database, labels, at, options)
    from khop.data.rows.query.examples import load_query_examples

    return load_query_examples(problem, label_encoders, database, labels, at, options)
