"""Input limits, which are well above realistic sizes. docs/inputs.md lists them.

The checks raise ValueError with the cause and the remedy, and the caller adds the file name.
"""

from khop.utils.resources import format_gigabytes, get_memory_limit

MAX_COLUMNS = 100_000
MAX_ROWS = 10**9  # For in-memory tables, whose edge endpoints are indexed with int32.
MAX_CELL_BYTES = 10**7
MAX_MAGNITUDE = 1e100  # In vectors, labels and times, so that sums of squares stay finite.
MAX_CLASSES = 10_000  # Per label column, multiclass or multilabel.
MAX_RELATIONS = 50_000
MAX_EDGE_VALUES = 10**9  # Edge features are dense.
MAX_RECORD_NODES = 1_000  # Attention is quadratic in this number.
MAX_RECORD_TYPES = 100
MAX_SMILES_LENGTH = 5_000
STREAM_REMEDY = "Stream it into a store with `khop prepare`"
TABLE_COPIES = 3  # Encoding holds at least this many copies of a table.


def get_table_byte_limit() -> int:
    return get_memory_limit() // TABLE_COPIES


def check_table_size(size: float, remedy: str = STREAM_REMEDY) -> None:
    if size > (limit := get_table_byte_limit()):
        cause = f"it would take over {format_gigabytes(limit)} when decompressed"
        raise ValueError(f"{cause}, and the limit is a third of the memory. {remedy}")


def check_table_shape(height: int, width: int) -> None:
    if width > MAX_COLUMNS:
        remedy = "Give one row for each edge or node, with sparse features as one column of lists"
        raise ValueError(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}. {remedy}")
    if height > MAX_ROWS:
        raise ValueError(f"it has {height:,} rows, and the limit is {MAX_ROWS:,}. {STREAM_REMEDY}")
