"""Reading of Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from itertools import zip_longest
from typing import Any

import polars as pl
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetVisibleEnum,
)

from khop.io.header import find_header, find_index_columns, name_columns
from khop.io.limits import check_table_size
from khop.io.table import EMPTY_MESSAGE, Table

SHEET_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')
BYTES_PER_CELL = 32  # The reader allocates every cell of a sheet's range, even empty ones.
HEADER_SAMPLE_ROWS = 100
DTYPES: dict[type, Any] = {bool: pl.Boolean, timedelta: pl.Duration("ms"), time: pl.Time}


def read_workbook(name: str, data: bytes, role: str) -> Table:
    """Read the sheet named like `role`, or else the first sheet with more than one column."""
    sheets = list_sheets(data)
    sheet = max(sheets, key=lambda s: (role.startswith(s.name.lower()), s.width > 1))
    notes = (f"{name}: read the sheet {sheet.name!r}, one of {len(sheets)}.",) * (len(sheets) > 1)
    return replace(convert_sheet(name, sheet), notes=notes)


def list_sheets(data: bytes) -> list[CalamineSheet]:
    """Return the visible sheets of a workbook that are not empty."""
    try:
        if data.startswith(b"PK"):
            _check_workbook_size(data)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        visible = (s for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible)
        sheets = [book.get_sheet_by_name(sheet.name, load_merged_cells=False) for sheet in visible]
        if not (sheets := [sheet for sheet in sheets if sheet.height]):
            raise ValueError(EMPTY_MESSAGE)
        return sheets
    except PasswordError:
        raise ValueError("it is password-protected. Save it without a password") from None
    except (CalamineError, zipfile.BadZipFile, RuntimeError):
        cause = "it is a corrupt or encrypted workbook, or another kind of document"
        raise ValueError(f"{cause}. Save it as CSV") from None


def convert_sheet(name: str, sheet: CalamineSheet) -> Table:
    rows = sheet.to_python()
    sample = [[_format_value(value) or "" for value in row] for row in rows[:HEADER_SAMPLE_ROWS]]
    header_row = find_header(sample)
    header, start = ([], 0) if header_row is None else (sample[header_row], header_row + 1)
    columns = list(zip_longest(*rows[start:])) or [()] * sheet.width
    frame = pl.DataFrame({str(n): _convert_column(values) for n, values in enumerate(columns)})
    frame = name_columns(frame, header)
    first_row = (sheet.start or (0, 0))[0] + start + 1
    table = Table(name, frame, range(first_row, first_row + frame.height), header_row is not None)
    index_columns = find_index_columns(header, frame.columns)
    return replace(table, index_columns=index_columns, file_format="workbook")


def _convert_column(cells: Sequence[Any]) -> pl.Series:
    """Return a typed series if all `cells` have one type, and otherwise their CSV text."""
    values = [None if cell == "" else cell for cell in cells]  # Errors such as #NAME? are empty.
    types = set(map(type, values)) - {type(None)}
    if types and types <= {int, float}:
        return pl.Series(values, dtype=pl.Float64, strict=False)
    if types and types <= {date, datetime}:
        values = [datetime.combine(v, time()) if type(v) is date else v for v in values]
        return pl.Series(values, dtype=pl.Datetime("ms"))
    if len(types) == 1 and (dtype := DTYPES.get(next(iter(types)))):
        return pl.Series(values, dtype=dtype)
    return pl.Series(values if types == {str} else map(_format_value, values), dtype=pl.String)


def _format_value(value: Any) -> str | None:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, timedelta):
        minutes, seconds = divmod(abs(value.total_seconds()), 60)
        text = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
        return f"-{text}" if value < timedelta() else text
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)


def _check_workbook_size(data: bytes) -> None:
    """Check the sizes that the workbook's metadata declares, before decompressing it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_table_size(sum(member.file_size for member in archive.infolist()), "Save it as CSV")
        for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(name) as sheet:
                extent = SHEET_DIMENSION.search(sheet.read(4096))
            if extent:
                left, top, right, bottom = extent.groups()
                width = _parse_column_letters(right) - _parse_column_letters(left) + 1
                remedy = f"A sheet extends to {(right + bottom).decode()}: delete unused cells"
                check_table_size(BYTES_PER_CELL * width * (int(bottom) - int(top) + 1), remedy)


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**power for power, letter in enumerate(letters[::-1]))
