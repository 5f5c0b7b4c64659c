"""Writers of result tables, selected by the suffix of the output path."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import polars as pl

from khop.errors import OptionError
from khop.io.formulas import escape_formulas
from khop.io.paged_table import PagedTable
from khop.io.table import quote_value

SHEET_ROWS, SHEET_COLUMNS, CELL_LENGTH = 1 << 20, 1 << 14, 32_767  # Excel's limits.
FORMAT_REMEDY = "Write .csv or .parquet."
TEXT_CHUNK_CELLS = 1 << 20
HEADROOM, THREAD_HEADROOM = 64 << 20, 8 << 20  # Bytes of address space for Polars' writers.


def _unnest_embedding(table: pl.DataFrame) -> pl.DataFrame:
    """Expand the `embedding` column into one column per dimension, for formats without arrays."""
    if not isinstance(dtype := table.schema.get("embedding"), pl.Array):
        return table
    names = [f"embedding_{index}" for index in range(dtype.size)]
    return table.with_columns(pl.col("embedding").arr.to_struct(names)).unnest("embedding")


def _check_address_space(data_bytes: float = 0) -> None:
    """Raise `MemoryError` now, since Polars aborts the process when an allocation fails."""
    buffer_bytes = min(4 * data_bytes, 8 * HEADROOM)
    byte_count = HEADROOM + THREAD_HEADROOM * pl.thread_pool_size() + buffer_bytes
    np.empty(int(byte_count), np.uint8)  # Its pages are never touched.


def _write_text(table: pl.DataFrame, file: BinaryIO, **options: Any) -> None:
    """Write the rows in chunks, so that Polars' text buffers stay small."""
    for chunk in table.iter_slices(max(1, TEXT_CHUNK_CELLS // table.width)):
        _check_address_space(chunk.estimated_size())
        chunk.write_csv(file, include_header=False, **options)


def _write_csv(pages: PagedTable, path: Path) -> None:
    with path.open("wb") as file:
        for index, table in enumerate(pages):
            table = _unnest_embedding(table)
            if index == 0:
                header = escape_formulas(pl.DataFrame({"name": table.columns}))
                _write_text(header.transpose(), file)
            _write_text(escape_formulas(table), file)


def _write_parquet(pages: PagedTable, path: Path) -> None:
    with TemporaryDirectory(dir=path.parent) as directory:
        paths: list[Path] = []
        for table in pages:
            paths.append(Path(directory, str(len(paths))))
            _check_address_space(table.estimated_size())
            table.write_parquet(paths[-1], compression="lz4")
        if len(paths) == 1:
            paths[0].rename(path)
        else:
            pl.scan_parquet(paths, glob=False).sink_parquet(path, compression="lz4")


def _write_word2vec(pages: PagedTable, path: Path) -> None:
    with path.open("wb", buffering=0) as file:
        for index, table in enumerate(pages):
            if table.width != 2 or not isinstance(dtype := table.dtypes[1], pl.Array):
                raise OptionError(f"A .vec file holds only nodes' embeddings. {FORMAT_REMEDY}")
            ids = table[:, 0]
            for name in ids.filter(ids.str.contains(r"\s")).head(1):
                cause = f"The id {quote_value(name)} contains a space, which .vec does not allow."
                raise OptionError(f"{cause} {FORMAT_REMEDY}")
            file.write(b"" if index else f"{len(pages)} {dtype.size}\n".encode())
            _write_text(_unnest_embedding(table), file, separator=" ", quote_style="never")


def _write_workbook(pages: PagedTable, path: Path) -> None:
    """Write cells by type, so that no string is interpreted as a formula, number or link."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    _check_sheet_limit(len(pages), SHEET_ROWS - 1, "rows")
    table = _cast_for_workbook(_unnest_embedding(pages.collect()))
    _check_sheet_limit(table.width, SHEET_COLUMNS, "columns")
    for column in table.select(pl.col(pl.String)):
        _check_sheet_limit(column.str.len_chars().max() or 0, CELL_LENGTH, "characters in a cell")
    options = {"constant_memory": True, "nan_inf_to_errors": True, "tmpdir": path.parent}
    options["use_zip64"] = True  # It takes effect only on a sheet that is too large without it.
    try:
        with Workbook(path, options) as book:
            sheet = book.add_worksheet()
            sheet.add_write_handler(str, type(sheet).write_string)
            for index, row in enumerate(chain([table.columns], table.iter_rows())):
                sheet.write_row(index, 0, row)
    except FileCreateError as error:
        raise error.args[0] from error


def _cast_for_workbook(table: pl.DataFrame) -> pl.DataFrame:
    """Keep the numbers that a spreadsheet represents exactly, and cast all else to strings."""
    integers = (values for values in table if values.dtype.is_integer())
    exact = {values.name for values in integers if values.is_between(-1e15, 1e15).all()}
    inexact = [s for s in table if not (s.dtype.is_float() or s.name in exact)]
    return table.with_columns(values.cast(pl.String) for values in inexact)


def _check_sheet_limit(size: Any, limit: int, unit: str) -> None:
    if size > limit:
        cause = f"A workbook holds {limit:,} {unit}, and these results have {size:,}."
        raise OptionError(f"{cause} {FORMAT_REMEDY}")


WRITERS: dict[str, Callable[[PagedTable, Path], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
    ".vec": _write_word2vec,
}


def write_content(content: bytes | pl.DataFrame | PagedTable, path: Path) -> None:
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        _check_address_space()
        WRITERS[path.suffix.lower()](PagedTable.from_frame(content), path)
