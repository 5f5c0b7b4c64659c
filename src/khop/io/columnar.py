"""Reading of Parquet, Arrow and Avro files, which may be far larger in memory than on disk."""

import io
import os
import re
from collections.abc import Iterator
from typing import IO

import polars as pl

from khop.io.frames import cast_wide_decimals, create_table, restore_index
from khop.io.limits import check_table_shape, check_table_size
from khop.io.table import POLARS_ERRORS, Table

CHUNK_CELLS = 1 << 22
SAMPLE_ROWS = 64
# Polars' errors for wide decimals, and for the code -1 that pandas gives a missing category.
UNSUPPORTED_BY_POLARS = re.compile("Int256|precision must be|dictionary key must fit")
MAX_SCHEMA_SIZE = 1 << 24


def read_columnar(name: str, data: bytes, file_format: str, role: str) -> Table:
    metadata = data[:MAX_SCHEMA_SIZE]  # An Arrow file starts with its schema.
    try:
        if file_format == "parquet":
            frame = _collect_within_limit(pl.scan_parquet(data))
            metadata = _read_pandas_metadata(data)
        elif file_format == "arrow":
            frame = _collect_within_limit(pl.scan_ipc(data))
        else:
            read = pl.read_avro if file_format == "avro" else pl.read_ipc_stream
            frame = _check_size(read(io.BytesIO(data)))
    except POLARS_ERRORS as error:
        if not UNSUPPORTED_BY_POLARS.search(str(error)):
            raise
        frame = _read_with_pyarrow(io.BytesIO(data), file_format)
    return create_table(name, restore_index(frame, metadata, role))


def read_parquet_chunks(name: str, file: io.BufferedReader, role: str) -> Iterator[Table]:
    file.raw.seek(0, os.SEEK_SET)  # Polars uses the descriptor, which the buffer has advanced.
    metadata = _read_pandas_metadata(file)
    file.raw.seek(0, os.SEEK_SET)
    try:
        (scan := pl.scan_parquet(file)).head(1).collect()
    except POLARS_ERRORS as error:
        if not UNSUPPORTED_BY_POLARS.search(str(error)):
            raise
        scan = _read_with_pyarrow(file, "parquet").lazy()
    num_rows = _count_rows(scan)
    chunk_size = max(1, int(8 * CHUNK_CELLS // _estimate_row_bytes(scan, min_cell_bytes=8)))
    for start in range(0, max(num_rows, 1), chunk_size):  # An empty file gives one empty chunk.
        frame = _check_size(scan.slice(start, chunk_size).collect())
        yield create_table(name, restore_index(frame, metadata, role, start), start + 1)


def _read_pandas_metadata(source: bytes | IO[bytes]) -> bytes:
    return pl.read_parquet_metadata(source).get("pandas", "").encode()


def _read_with_pyarrow(file: IO[bytes], file_format: str) -> pl.DataFrame:
    try:
        from pyarrow import ipc, parquet
    except ImportError:
        cause = "it has decimals of more than 38 digits or categories with missing values"
        raise ValueError(f"{cause}, which need pyarrow. Run: pip install pyarrow") from None
    if file_format == "parquet":
        table = parquet.ParquetFile(file).read()
    else:
        table = (ipc.open_file if file_format == "arrow" else ipc.open_stream)(file).read_all()
    return _check_size(pl.DataFrame(cast_wide_decimals(table)))


def _collect_within_limit(scan: pl.LazyFrame) -> pl.DataFrame:
    """Collect `scan`, unless the size that is estimated from its first rows exceeds the limit."""
    check_table_shape(num_rows := _count_rows(scan), 0)
    check_table_size(num_rows * _estimate_row_bytes(scan))
    return _check_size(scan.collect())


def _check_size(frame: pl.DataFrame) -> pl.DataFrame:
    check_table_size(_estimate_size(frame))
    return frame


def _count_rows(scan: pl.LazyFrame) -> int:
    return scan.select(pl.len().cast(pl.Int64)).collect().item()


def _estimate_row_bytes(scan: pl.LazyFrame, min_cell_bytes: int = 4) -> float:
    schema = scan.collect_schema()
    check_table_shape(0, width := sum(map(_count_fields, schema.dtypes())))
    min_bytes = min_cell_bytes * max(width, 1)
    if all(dtype.is_numeric() for dtype in schema.dtypes()):
        return min_bytes
    sample = scan.head(SAMPLE_ROWS).collect()
    return max(min_bytes, _estimate_size(sample) / max(sample.height, 1))


def _count_fields(dtype: object) -> int:
    if isinstance(dtype, pl.Struct):
        return sum(_count_fields(field.dtype) for field in dtype.fields)
    return _count_fields(dtype.inner) if isinstance(dtype, pl.List) else 1


def _estimate_size(frame: pl.DataFrame) -> float:
    """Estimate the size of `frame` in bytes, with categorical columns converted to strings."""
    dtypes = pl.Categorical, pl.Enum
    return sum((s.cast(pl.String) if s.dtype in dtypes else s).estimated_size() for s in frame)
