"""Conversion of Polars, pandas and Arrow frames to a `Table`, and the cleanup of every table."""

import json
import os
import re
import sys
from dataclasses import replace
from functools import reduce
from operator import or_
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl

from khop.io.header import count_standard_names, find_index_columns, name_columns
from khop.io.limits import MAX_CELL_BYTES, check_table_shape
from khop.io.table import EMPTY_MESSAGE, Table, format_values
from khop.io.text import to_text

HORIZONTAL_RULE = re.compile(r"\s*:?-{3,}:?\s*")
# Polars otherwise panics on a fixed offset such as +05:30. `_simplify_dtype` replaces the zone.
os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")

MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
PERIOD_UNITS = {"H": "h", "T": "m", "min": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
INDEX_METADATA = re.compile(rb'\{"index_columns": (\[.*?\]), "column_indexes"')
UNNAMED_INDEX = "__index_level_0__"


def create_table(name: str, frame: pl.DataFrame, first_row: int = 1, **fields: Any) -> Table:
    """Simplify the dtypes, and unnest struct columns. `fields` are passed to `Table`."""
    frame = pl.DataFrame(list(map(_simplify_dtype, frame)))
    if structs := [values.name for values in frame if values.dtype == pl.Struct]:
        frame = frame.unnest(pl.selectors.by_name(structs), separator=".")
        return create_table(name, frame, first_row, **fields)
    rows = range(first_row, first_row + frame.height)
    header, frame = frame.columns, name_columns(frame, frame.columns)
    index_columns = find_index_columns(header, frame.columns)
    return Table(name, frame, rows, index_columns=index_columns, **fields)


def create_edge_table(name: str, edges: pl.DataFrame, nodes: pl.DataFrame) -> Table:
    node_table = create_table(name, nodes) if nodes.height else None
    return create_table(name, edges, node_table=node_table)


def clean_table(table: Table) -> Table:
    """Check the limits on shape and cell size, and drop the rows that hold no data."""
    if not table.columns:
        raise table.make_error(f"{EMPTY_MESSAGE}.")
    check_table_shape(*table.frame.shape)
    for values in table.frame:
        if values.dtype == pl.String and values.estimated_size() > MAX_CELL_BYTES:
            for row in ((sizes := values.str.len_bytes()) > MAX_CELL_BYTES).arg_true()[:1]:
                cause = f"the cell has {sizes[row]:,} bytes, and the limit is {MAX_CELL_BYTES:,}."
                remedy = "Shorten it, or close a quote that was left open."
                raise table.make_error(f"{cause} {remedy}", values.name, row)
    return _drop_non_data_rows(table)


def convert_frame(source: Any, role: str) -> Table:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        frame = source.collect() if isinstance(source, pl.LazyFrame) else source
    elif (pandas := sys.modules.get("pandas")) and isinstance(source, pandas.DataFrame):
        return _convert_pandas(source, pandas, role)
    elif (pyarrow := sys.modules.get("pyarrow")) and isinstance(source, pyarrow.Table):
        metadata = (source.schema.metadata or {}).get(b"pandas", b"")
        frame = restore_index(pl.DataFrame(cast_wide_decimals(source)), metadata, role)
    elif isinstance(source, dict) or hasattr(source, "__arrow_c_stream__"):
        frame = pl.DataFrame(source)
    else:
        raise TypeError(f"its type is {type(source).__name__}. Give a path or a frame")
    return create_table(role, frame, first_row=0)


def _convert_pandas(frame: Any, pandas: ModuleType, role: str) -> Table:
    if not len(frame.columns):
        raise ValueError(EMPTY_MESSAGE)
    index, unnamed = frame.index, []
    if any(index.names) or index.dtype.kind != "i":  # The index may contain the node ids.
        is_redundant = set(index.names) <= set(frame.columns)
        frame = frame.reset_index(drop=is_redundant)
        levels = () if is_redundant else zip(frame.columns, index.names, strict=False)
        unnamed = [str(column) for column, name in levels if name is None]
    columns = [_convert_series(values, pandas).alias(str(name)) for name, values in frame.items()]
    # An integer index may hold a node table's ids, unless it is the default one.
    is_candidate = "nodes" in role and index.names == [None] and index.dtype.kind == "i"
    is_candidate = is_candidate and not index.equals(pandas.RangeIndex(len(index)))
    if is_candidate and UNNAMED_INDEX not in frame:
        columns.append(_convert_series(index.to_series(), pandas).alias(UNNAMED_INDEX))
    numbered = pl.DataFrame({str(number): values for number, values in enumerate(columns)})
    table = create_table(role, name_columns(numbered, [s.name for s in columns]), first_row=0)
    return replace(table, index_columns=(*table.index_columns, *unnamed))


def _convert_series(values: Any, pandas: ModuleType) -> pl.Series:
    if isinstance(values.dtype, pandas.SparseDtype):
        values = values.sparse.to_dense()
    if isinstance(values.dtype, pandas.PeriodDtype):
        values = values.dt.to_timestamp()
    if values.dtype.kind in "mM" and not isinstance(values.dtype, pandas.ArrowDtype):
        values = values.dt.as_unit("ms") if values.dt.unit == "s" else values
    is_mixed = values.dtype == object and not any(map(pandas.api.types.is_list_like, values))
    value_dtype = getattr(values.dtype, "categories", values).dtype
    if is_mixed or isinstance(value_dtype, pandas.IntervalDtype | pandas.PeriodDtype):
        values = values.astype("string")
    if isinstance(values.dtype, np.dtype) and values.dtype != object:
        return pl.Series(values.to_numpy(), nan_to_null=True)
    if sys.modules.get("pyarrow"):  # pandas imports it if it is installed, and Polars needs it.
        return pl.Series(values.rename(None), nan_to_null=True)
    items = values.astype(object).where(values.notna(), None)
    items = [item.tolist() if isinstance(item, np.ndarray) else item for item in items]
    return pl.Series(items, strict=False)


def _drop_non_data_rows(table: Table) -> Table:
    """Drop blank rows, a Markdown rule below the header, and headers of concatenated files."""
    frame, first = table.frame, table.frame.to_series()
    masks = [first.is_null()] if first.has_nulls() else []
    is_text = table.has_header and frame.width > 1 and set(frame.dtypes) == {pl.String}
    has_standard_names = is_text and count_standard_names(table.columns) > 0
    if first.dtype == pl.String:  # Cheap tests of one column rule out most rows.
        masks += [first < "!", *map(first.eq, table.columns[: 3 if has_standard_names else 1])]
        is_rule = (s.dtype == pl.String and HORIZONTAL_RULE.fullmatch(s[0] or "") for s in frame)
        if len(first) and all(is_rule):
            return _drop_non_data_rows(table.take(np.arange(1, frame.height)))
    if not masks or not (is_candidate := reduce(or_, masks)).any():
        return table
    candidates = [to_text(s) if s.dtype == pl.String else s for s in frame.filter(is_candidate)]
    indices = is_candidate.arg_true().to_numpy()
    is_dropped = np.logical_and.reduce([values.is_null().to_numpy() for values in candidates])
    if is_text:
        names = [s.fill_null(s.name) if s.name in table.index_columns else s for s in candidates]
        is_dropped |= np.all([s.eq_missing(s.name.strip()).to_numpy() for s in names], axis=0)
        if has_standard_names:
            is_kept = ~is_dropped
            _check_header_order(table, pl.DataFrame(names).filter(is_kept), indices[is_kept])
    return table.take(np.delete(np.arange(frame.height), indices[is_dropped]))


def _check_header_order(table: Table, rows: pl.DataFrame, indices: np.ndarray) -> None:
    """Raise if one of `rows` repeats the header of `table` in a different column order."""
    is_name = rows.select(pl.all_horizontal(pl.nth(0, 1).is_in(table.columns))).to_series()
    for index in is_name.arg_true():
        if set(row := rows.row(index)) == set(table.columns):
            cause = f"it repeats the header in another order: {format_values(row)}."
            remedy = "Use the same column order in all concatenated files."
            raise table.make_error(f"{cause} {remedy}", row=int(indices[index]))


def _simplify_dtype(values: pl.Series) -> pl.Series:
    dtype = values.dtype
    if isinstance(dtype, pl.BaseExtension):
        values = values.ext.storage()
        if dtype.ext_name() == "pandas.period":
            return _convert_periods(values, json.loads(dtype.ext_metadata() or "")["freq"])
        if dtype.ext_name() == "pandas.interval":
            return _format_intervals(values, json.loads(dtype.ext_metadata() or "")["closed"])
        return _simplify_dtype(values)
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-", "UTC")):
        return values.dt.convert_time_zone("UTC")
    if isinstance(dtype, pl.Decimal) and dtype.scale:
        # Integers may be ids, which need every digit and no decimal point.
        is_integer = (values == values.floor()).all()
        return values.cast(pl.Decimal(38, 0) if is_integer else pl.Float64)
    return values


def cast_wide_decimals(table: Any) -> Any:
    """Cast the decimal columns of the pyarrow `table` that Polars does not support."""
    import pyarrow as pa

    for index, field in enumerate(table.schema):
        dtype = field.type
        if pa.types.is_decimal(dtype) and (dtype.bit_width > 128 or dtype.scale < 0):
            text = [value if value is None else f"{value:f}" for value in table[index].to_pylist()]
            numbers = pl.Series(text, dtype=pl.String).str.replace(r"\.0*$", "")
            if numbers.str.contains(".", literal=True).any():
                numbers = numbers.cast(pl.Float64)
            table = table.set_column(index, field.name, numbers.to_arrow())
    return table


def restore_index(frame: pl.DataFrame, metadata: bytes, role: str, offset: int = 0) -> pl.DataFrame:
    """Move a named pandas index to the front of `frame`, since pyarrow stores it last.

    A RangeIndex is stored only in the `metadata`. `offset` is the number of rows above `frame`.
    """
    if not (match := INDEX_METADATA.search(metadata)):
        return frame
    names = []
    for level in json.loads(match[1]):
        name = level
        if isinstance(level, dict):
            name = UNNAMED_INDEX if level["name"] is None else str(level["name"])
            index = range(level["start"], level["stop"], level["step"])
            is_default = level["name"] is None and (index.start, index.step) == (0, 1)
            index = index[offset : offset + frame.height]
            is_unused = is_default or (name == UNNAMED_INDEX and "nodes" not in role)
            if is_unused or name in frame or len(index) < frame.height:
                continue
            frame = frame.hstack([pl.Series(name, index, pl.Int64)])
        if name in frame and not name.startswith("__index_level_"):
            names.append(name)
    # A unique index of an edge table holds edge ids, and must not become the source column.
    is_edge_id = role.endswith("edges") and len(names) == 1 and frame.width > 2
    if is_edge_id and frame[names[0]].is_unique().all():
        return frame
    return pl.DataFrame([frame[name] for name in dict.fromkeys([*names, *frame.columns])])


def _convert_periods(ordinals: pl.Series, frequency: str) -> pl.Series:
    """Convert pandas period `ordinals` to their start times, as `Period.to_timestamp` does."""
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    values = ordinals.fill_null(0).to_numpy()
    if months := {"Y": 12, "A": 12, "Q": 3}.get(unit):
        starts = (values * months + MONTHS.index(anchor or "DEC") - 11).astype("datetime64[M]")
    elif unit == "W":
        starts = (values * 7 - 10 + WEEKDAYS.index(anchor or "SUN")).astype("datetime64[D]")
    elif unit == "B":
        starts = np.busday_offset(np.datetime64("1970-01-01"), values)
    else:
        starts = values.astype(f"datetime64[{PERIOD_UNITS.get(unit, unit)}]")
    return pl.Series(ordinals.name, starts.astype("datetime64[us]")).set(ordinals.is_null(), None)


def _format_intervals(bounds: pl.Series, closed: str) -> pl.Series:
    """Format the interval `bounds` as pandas does, for example `(0, 2]`."""
    left, right = (_simplify_dtype(bound).cast(pl.String) for bound in bounds.struct.unnest())
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    return (opening + left + ", " + right + closing).alias(bounds.name)
