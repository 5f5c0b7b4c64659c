"""Reading of JSON Lines and JSON documents."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any

import polars as pl

from khop.io.frames import UNNAMED_INDEX, create_edge_table, create_table
from khop.io.header import count_standard_names
from khop.io.limits import check_table_shape, check_table_size
from khop.io.table import EMPTY_MESSAGE, Table

OBJECT_KEY = re.compile(rb'"([^"]*)(?<!\\)"\s*:')
SCAN_CHUNK_SIZE = 1 << 22


def read_json(name: str, data: bytes) -> Table:
    """Read JSON Lines, or one JSON document in a layout that `_convert_document` supports."""
    first, _, rest = data.strip().partition(b"\n")
    if not first:
        raise ValueError(EMPTY_MESSAGE)
    if first.startswith(b"{") and first.rstrip().endswith(b"}") and rest.lstrip().startswith(b"{"):
        return read_json_lines(name, data)
    return replace(_convert_document(name, _parse_json(data)), file_format="json")


def read_json_lines(name: str, data: bytes) -> Table:
    """Read JSON Lines. Unlike in `read_json`, a file with a single object has one row."""
    if data.lstrip().startswith(b"["):
        return read_json(name, data)
    try:
        frame = _parse_ndjson(data)
    except pl.exceptions.PolarsError:  # Python's parser accepts NaN, and reports line numbers.
        lines = b",".join(line + b"\n" for line in data.strip().split(b"\n") if line.strip())
        frame = _load_records(_parse_json(b"[" + lines + b"]"))
    return create_table(name, frame, file_format="json")


def _convert_document(name: str, content: Any) -> Table:
    """Convert `content`: records, an object keyed by id, node-link data or a pandas `orient`."""
    if not isinstance(content, dict):
        if content and isinstance(content, list) and all(type(row) is list for row in content):
            records = [dict(enumerate(row, 1)) for row in content]
            return create_table(name, _load_records(records), has_header=False)
        return create_table(name, _load_records(content))
    edge_key = next((key for key in ("edges", "links") if _is_records(content.get(key))), None)
    if edge_key and _is_records(content.get("nodes")):
        return create_edge_table(name, *(_load_records(content[k]) for k in (edge_key, "nodes")))
    if {"directed", "multigraph"} <= content.keys() and content.keys() & {"adjacency", "elements"}:
        raise ValueError("it is adjacency or Cytoscape JSON. Write it as node-link JSON or GraphML")
    if content.keys() == {"schema", "data"} and _is_records(content["data"]):
        table = create_table(name, _load_records(content["data"]))
        return replace(table, index_columns=("index",) * (table.columns[0] == "index"))
    is_split_orient = {"columns", "data"} <= content.keys() <= {"columns", "index", "data"}
    if is_split_orient and isinstance(content["data"], list):
        records = [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
        return _create_indexed_table(name, _load_records(records), content.get("index"))
    if _is_column_oriented(content):
        columns = [[*v.values()] if isinstance(v, dict) else v for v in content.values()]
        records = [dict(zip(content, row, strict=True)) for row in zip(*columns, strict=True)]
        first = next(iter(content.values()))
        return _create_indexed_table(name, _load_records(records), type(first) is dict and [*first])

    values = _load_records([{"value": value} for value in content.values()]).to_series()
    if values.dtype != pl.Struct:
        frame = values.to_frame("features" if values.dtype == pl.List else "label")
    elif "id" in (frame := values.struct.unnest()):
        return _create_indexed_table(name, frame, [*content])
    frame = pl.DataFrame([pl.Series("id", [*content]), *frame])
    table = create_table(name, frame, has_header=False)
    is_index = values.dtype == pl.Struct and all(map(str.isdecimal, content))
    return replace(table, index_columns=("id",) * is_index)


def _is_records(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and isinstance(value[0], dict)


def _create_indexed_table(name: str, frame: pl.DataFrame, index: Any) -> Table:
    if index and UNNAMED_INDEX not in frame:
        frame = frame.hstack([pl.Series(UNNAMED_INDEX, list(map(str, index)))])
    return create_table(name, frame)


def _is_column_oriented(content: dict[str, Any]) -> bool:
    """Return whether the keys of `content` are column names, as in pandas' `to_json()`."""
    first = next(iter(content.values()), None)
    if not first or not isinstance(first, dict | list):
        return False
    if not all(type(v) is type(first) and len(v) == len(first) for v in content.values()):
        return False
    if isinstance(first, list):
        return count_standard_names([*content]) > (len(content) >= len(first))
    if any([*values] != [*first] for values in content.values()):
        return False
    # A column has values of one type, and a row usually does not.
    rows = islice(content.values(), 100)
    types = [list(map(_get_json_type, islice(row.values(), 100))) for row in rows]
    is_outer_uniform = all(len({*row} - {None}) <= 1 for row in types)
    is_inner_uniform = all(len({*row} - {None}) <= 1 for row in zip(*types, strict=True))
    if is_outer_uniform != is_inner_uniform:
        return is_outer_uniform
    outer_names, inner_names = count_standard_names([*content]), count_standard_names([*first])
    if outer_names != inner_names:
        return outer_names > inner_names
    return len(content) < len(first) + all(map(str.isdecimal, first))


def _get_json_type(value: Any) -> type | None:
    return None if value is None else float if type(value) is int else type(value)


def _parse_json(data: bytes) -> Any:
    constants = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
    try:
        return json.loads(data, object_pairs_hook=_build_dict, parse_constant=constants.get)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg}). Correct it") from None


def _load_records(records: Any) -> pl.DataFrame:
    if not records:
        raise ValueError(EMPTY_MESSAGE)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError('its rows are not objects. Write each as {"column": value}')
    # Serialized again, because Polars' JSON reader infers a common dtype for mixed values.
    return _parse_ndjson("\n".join(map(json.dumps, records)).encode())


def _parse_ndjson(data: bytes) -> pl.DataFrame:
    """Parse `data` after checking its size, which is large if the rows have different keys."""
    keys: set[bytes] = set()
    for start in range(0, len(data), SCAN_CHUNK_SIZE):
        keys.update(OBJECT_KEY.findall(data, start, start + SCAN_CHUNK_SIZE))
    check_table_shape(num_rows := data.count(b"\n"), len(keys))
    check_table_size(8 * num_rows * len(keys), "Use the same keys in every row")
    return pl.read_ndjson(data, infer_schema_length=None)


def _build_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated. Keep one entry for it")
    return content
