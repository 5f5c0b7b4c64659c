"""The rows and columns behind one prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.data.rows.entities import EntityTable, format_time
from khop.data.rows.examples import RowExamples
from khop.errors import DataError
from khop.explain.explanation import MAX_DRAWN_ROWS, ExplainedPrediction, Explanation
from khop.explain.row_importance import format_column_name
from khop.explain.row_occlusion import RowNeighbourhood, RowOccluder, TableRow
from khop.io.table import Table, format_values, quote_value
from khop.io.text import to_text
from khop.models.heads import Heads
from khop.tables.database.linking import LinkedDatabase

# Many rows are screened in a small neighbourhood, and the best are measured in a larger one.
SCREENED_ROWS_PER_HOP, MEASURED_ROWS_PER_HOP = 300, 3_000
MAX_SCREENED_ROWS, MAX_MEASURED_ROWS = 300, 24


@dataclass(frozen=True, repr=False)
class RowExplanation(Explanation):
    """`edges` holds the foreign keys that lead to the first rows, for the drawing."""

    @property
    def rows(self) -> pl.DataFrame:
        """The table, key, time and effect of each row."""
        return self.nodes

    @property
    def _tables(self) -> dict[str, pl.DataFrame]:
        return {"rows": self.rows, "columns": self.columns}


def select_example(
    database: LinkedDatabase, table: str, examples: RowExamples, key: Any
) -> RowExamples:
    """Return the latest example of the row `key`, which is its number if `table` has no key."""
    columns, name = database.tables[table].schema.primary_key, quote_value(key)
    values = key if isinstance(key, tuple | list) else str(key).split("+", len(columns) - 1)
    if not columns:
        row = int(key) - 1 if str(key).isdecimal() else -1
        row = row if row < database.tables[table].table.frame.height else -1
    elif len(values) == len(columns):
        frame = pl.DataFrame({c: [str(v).strip()] for c, v in zip(columns, values, strict=True)})
        row = database.find_rows(table, Table("--row", frame, range(1, 2)), columns)[0]
    else:
        raise DataError(f"--row takes one value for each of {format_values(columns)}, as in 7+2.")
    if row < 0:
        hint = f"a value of {'+'.join(columns)!r}" if columns else "a row number from 1"
        raise DataError(f"Table {table!r} has no row {name}. Pass {hint}.")
    if not len(matches := np.flatnonzero(examples.index == row)):
        raise DataError(
            f"Row {name} of {table!r} has no prediction: it does not exist at the cutoff, fails "
            "the query's WHERE, or is not in --labels. Pass another time with --at."
        )
    return examples.select(matches[[examples.time[matches].argmax()]])


def explain_example(
    database: LinkedDatabase, occluder: RowOccluder, heads: Heads, label: str | None
) -> RowExplanation:
    scores = occluder.compute_scores(occluder.inputs)

    def rank_effects(
        items: Sequence[Any], changes: Tensor
    ) -> tuple[ExplainedPrediction, dict[Any, float]]:
        """Return the prediction, and the non-zero effects by decreasing magnitude."""
        occluded = torch.cat([scores, scores + changes])
        prediction, outputs = ExplainedPrediction.from_scores(heads, label, scores, occluded)
        effects = zip(items, (outputs[0] - outputs[1:]).tolist(), strict=True)
        ranked = sorted(effects, key=lambda item: -abs(item[1]))
        return prediction, {item: effect for item, effect in ranked if effect}

    small = occluder.find_neighbourhood(SCREENED_ROWS_PER_HOP)
    seed, *rows = sorted(small.weights, key=lambda row: -small.weights[row])
    rows, columns = rows[:MAX_SCREENED_ROWS], occluder.list_columns(small)
    prediction, column_effects = rank_effects(columns, occluder.occlude(small, columns))
    rows = list(rank_effects(rows, occluder.occlude(small, rows))[1])[:MAX_MEASURED_ROWS]
    large = occluder.find_neighbourhood(MEASURED_ROWS_PER_HOP).merge(small)
    effects = rank_effects(rows, occluder.occlude(large, rows))[1]

    row_schema = dict.fromkeys(["table", "key", "time"], pl.String) | {"effect": pl.Float64}
    row_records = [
        (row.table, _format_key(database, row), _format_row_time(database, row), effect)
        for row, effect in effects.items()
    ]
    column_records = [(format_column_name(*c), effect) for c, effect in column_effects.items()]
    subject = f"Row {quote_value(_format_key(database, seed))} of {quote_value(seed.table)}"
    if np.isfinite(database.end_time):
        subject += f" at {format_time(occluder.example.time[0])}"
    return RowExplanation(
        subject,
        prediction,
        pl.DataFrame(row_records, row_schema, orient="row"),
        _list_path_edges(database, small, effects),
        pl.DataFrame(column_records, {"column": pl.String, "effect": pl.Float64}, orient="row"),
        (_format_node(database, seed),),
    )


def _list_path_edges(
    database: LinkedDatabase, neighbourhood: RowNeighbourhood, effects: dict[TableRow, float]
) -> pl.DataFrame:
    """Return the whole paths to the first rows of `effects`. An edge has its target's effect."""
    origins: dict[TableRow, TableRow] = {}
    for row in effects:
        path = {}
        while (origin := neighbourhood.origins[row]) != row:
            path[row], row = origin, origin
        if len(origins | path) <= MAX_DRAWN_ROWS:
            origins |= path
    records = [
        (_format_node(database, origin), _format_node(database, row), effects.get(row, 0.0))
        for row, origin in origins.items()
    ]
    schema = {"source": pl.String, "target": pl.String, "effect": pl.Float64}
    return pl.DataFrame(records, schema, orient="row")


def _format_key(database: LinkedDatabase, row: TableRow) -> str:
    """Return the primary key of `row`, or else its number, as in the table of predictions."""
    keys = EntityTable(database, row.table).get_keys(np.array([row.row]))
    width = len(database.tables[row.table].schema.primary_key) or 1
    return "+".join(str(to_text(column)[0]) for column in keys.get_columns()[:width])


def _format_row_time(database: LinkedDatabase, row: TableRow) -> str | None:
    time = database.tables[row.table].time
    return format_time(time[row.row]) if time is not None and np.isfinite(time[row.row]) else None


def _format_node(database: LinkedDatabase, row: TableRow) -> str:
    return f"{row.table} {_format_key(database, row)}"
