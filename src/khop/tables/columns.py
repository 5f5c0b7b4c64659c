"""Finding columns: those that options or a fitted model name, and those that hold a row index."""

import re
from collections.abc import Collection, Sequence

import polars as pl

from khop.errors import OptionError
from khop.io.table import Table, format_values, locate_column
from khop.io.text import to_text
from khop.options.values import OptionsT, format_flag, to_string_list

MERGE_SUFFIX = r"(\.\d+)*([_.][xy])?"
UNNAMED_INDEX = re.compile(rf"(Unnamed: 0|\.\.\.1|__index_level_\d+__|level_\d){MERGE_SUFFIX}")
RESET_INDEX = re.compile(rf"(?i)(index|row[ _.]?(nr|num|number|index|names?)){MERGE_SUFFIX}")
R_INDEX = re.compile(rf"X{MERGE_SUFFIX}")
AMBIGUOUS_INDEX_NAME = re.compile(r"X|(?i:index)|level_\d|(?i:row).*")
MIN_COUNTER_ROWS, COUNTER_SAMPLE_ROWS = 20, 1_000
MAX_INDEX_TO_ROW_RATIO = 100  # Filtering rows leaves index values above the row count.


def find_option_columns(options: OptionsT, option: str, tables: Sequence[Table]) -> list[str]:
    """Return the distinct columns that `option` names, as spelled in `tables`."""
    names, purpose = to_string_list(getattr(options, option)), f"for {format_flag(option)}"
    return list(dict.fromkeys(locate_column(tables, name, purpose)[1] for name in names))


def find_option_column(options: OptionsT, option: str, table: Table) -> str | None:
    return next(iter(find_option_columns(options, option, [table])), None)


def find_required_column(tables: Sequence[Table], name: str) -> str:
    """Return the spelling in `tables` of `name`, a column that the model was fitted on."""
    return locate_column(tables, name, "that the model needs")[1]


def find_first_column(table: Table, *names: str | None) -> str | None:
    """Return the first of `names` that is a column of `table`, as spelled in `table`."""
    return next(filter(None, map(table.find_column, filter(None, names))), None)


def build_role_conflict_error(column: str, role: str, second_role: str) -> OptionError:
    problem = f"Column {column!r} is {role}, so it cannot also be {second_role}."
    return OptionError(f"{problem} Give it one role.")


def find_index_columns(table: Table) -> list[str]:
    """Return the row index columns of `table`: unnamed, or named by pandas, Polars or R.

    Such a column is not a default feature, label or endpoint: in a frame that was sorted by
    label, it leaks the label.
    """
    names: list[str] = []
    for position, name in enumerate(table.columns):
        if name in table.index_columns or _is_named_index(table, name, position == len(names)):
            names.append(name)
    return names


def list_data_columns(table: Table, *excluded: str | None) -> list[str]:
    """Return the columns of `table` that are neither a row index nor in `excluded`."""
    skipped = {*excluded, *find_index_columns(table)}
    return [name for name in table.columns if name not in skipped]


def describe_named_indices(table: Table, used: Collection[str]) -> list[str]:
    """Return a note on ignored index columns whose names, such as `X`, could denote features."""
    names = [name for name in find_index_columns(table) if AMBIGUOUS_INDEX_NAME.fullmatch(name)]
    names = [name for name in names if name not in (*used, *table.index_columns)]
    note = f"{table.name}: ignored {format_values(names)} as a row index. To use it, rename it."
    return [note] if names else []


def is_row_counter(values: pl.Series) -> bool:
    """Return whether `values` mostly increase by 1 from 0 or 1, as a row index does."""
    if len(values) < MIN_COUNTER_ROWS or values.dtype.is_nested():
        return False
    numbers = to_text(values.head(COUNTER_SAMPLE_ROWS)).cast(pl.Int64, strict=False)
    return numbers[0] in (0, 1) and (numbers.diff() == 1).sum() >= 0.9 * len(numbers)


def _is_named_index(table: Table, name: str, is_leading: bool) -> bool:
    if UNNAMED_INDEX.fullmatch(name):
        # `level_1` may also be a category, such as a level of a product hierarchy.
        return is_leading or not name.startswith("level") or _holds_row_numbers(table, name, 0.9)
    if RESET_INDEX.fullmatch(name):  # Its values repeat in concatenated frames.
        return _holds_row_numbers(table, name, 0.0 if is_leading else 0.9)
    is_r_index = R_INDEX.fullmatch(name) and "Y" not in table.columns  # Not a coordinate.
    return bool(is_r_index) and _holds_row_numbers(table, name, 1.0)


def _holds_row_numbers(table: Table, name: str, min_unique_ratio: float) -> bool:
    values = table.frame[name].drop_nulls()
    if not len(values) or not (values.dtype.is_numeric() or values.dtype == pl.String):
        return False
    values = values if values.dtype.is_integer() else to_text(values)
    if (numbers := values.cast(pl.UInt64, strict=False)).has_nulls():
        return False
    if not min_unique_ratio or is_row_counter(numbers):
        return True
    is_distinct = numbers.n_unique() >= min_unique_ratio * len(numbers)
    return is_distinct and (numbers <= MAX_INDEX_TO_ROW_RATIO * len(numbers)).all()
