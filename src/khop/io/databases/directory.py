"""Reading of a directory of tables, or of a workbook with a table on each sheet."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from khop.errors import DataError
from khop.io.compression import COMPRESSION_SUFFIX, open_content
from khop.io.databases.catalog import Catalog, CatalogEntry, is_prediction
from khop.io.files import TableFile, read_file, translate_read_errors
from khop.io.frames import clean_table
from khop.io.shards import list_shards, read_shards
from khop.io.table import Table, concatenate_chunks, format_values, normalize_name
from khop.io.workbooks import convert_sheet, list_sheets

SCHEMA_FILE = "schema.json"
ROLE = "table"
WORKBOOK_SUFFIX = re.compile(r"(?i)\.(xls[xmb]?|ods)$")
TABLE_SUFFIX = re.compile(
    r"(?i)\.([ctp]sv|txt|tab|tbl|dat|(snappy\.)?parquet|pq|arrows?|feather|ipc|avro|jsonl?|ndjson"
    r"|xls[xmb]?|ods|sdf|smi)$"
)
# Hidden files, lock files, documentation and metadata.
AUXILIARY_NAME = re.compile(
    r"(?i)[._~#].*|(readme|licen[cs]e|changelog|notice|requirements|citation)([-_. ].*)?"
    r"|.*(schema|metadata|datapackage|manifest|metrics)[^.]*\.json|thumbs\.db"
    r"|.*\.(md|rst|pdf|docx?|html?|png|jpe?g|svg|py|r|sh|sql|ipynb|ya?ml|toml|ini|log|lock|crc)"
)
SHARD_WORD = re.compile(r"part|data|shard|chunk|batch|file|of|c|tid|snappy|zstd|lz|gz|[a-f]*")
OUTPUT_FILE = re.compile(r"store\.json|.*\.safetensors")  # In a store, a run or a checkpoint.


def list_directory(directory: Path, encoding: str | None, excluded: Collection[Path]) -> Catalog:
    """List the tables in `directory`, except the files `excluded`."""
    groups = defaultdict(list)
    for path in sorted(directory.iterdir()):
        if not AUXILIARY_NAME.fullmatch(path.name) and path.resolve() not in excluded:
            for name, entry in _list_path(path, encoding).items():
                groups[normalize_name(name)].append((name, entry))
    catalog: Catalog = {}
    for group in groups.values():
        tables = [(name, entry) for name, entry in group if not entry.skip_reason]
        if len(tables) > 1:  # `khop predict` may have written churn.csv and churn.xlsx.
            tables = [(name, entry) for name, entry in tables if not is_prediction(entry.read())]
        if len(tables) > 1:
            files = format_values([entry.paths[0].name for _, entry in tables])
            cause = f"{files} would each be the table {normalize_name(tables[0][0])!r}"
            raise DataError(f"{directory}: {cause}. Keep one, or rename the others.")
        catalog.update(tables or group[:1])
    return catalog


def _list_path(path: Path, encoding: str | None) -> Catalog:
    """List the tables in one file or subdirectory."""
    stem = re.sub(r"(?i)\.zip$", "", COMPRESSION_SUFFIX.sub("", path.name))
    name = TABLE_SUFFIX.sub("", stem)
    entry = CatalogEntry(partial(read_path, path, encoding), paths=[path])
    if path.is_dir():
        names = [file.name for file in path.glob("*")]
        if not names or any(map(OUTPUT_FILE.fullmatch, names)):
            return {}
        is_table = _is_sharded_table(path, name)
        return {name: entry if is_table else replace(entry, skip_reason="subdirectories")}
    if WORKBOOK_SUFFIX.search(stem):
        sheets = list_workbook(path, str(path))
        return {name: next(iter(sheets.values()))} if len(sheets) == 1 else sheets
    if name != path.name or not path.suffix:
        return {name: entry}
    return {name: replace(entry, skip_reason="files of other types")}


def list_workbook(path: Path, name: str) -> Catalog:
    with translate_read_errors(path), open_content(path, ROLE) as content:
        sheets = list_sheets(content.read_all())

    def read_sheet(index: int) -> Table:
        return clean_table(convert_sheet(f"{name}, sheet {sheets[index].name!r}", sheets[index]))

    return {
        sheet.name.strip(): CatalogEntry(partial(read_sheet, index), paths=[path])
        for index, sheet in enumerate(sheets)
        if not AUXILIARY_NAME.fullmatch(sheet.name)
    }


def _is_sharded_table(directory: Path, name: str) -> bool:
    """Return whether the files in `directory` are named like parts, such as part-0001.parquet."""
    if (directory / "_delta_log").is_dir():
        raise DataError(f"{directory}: it is a Delta Lake table. Export it as Parquet.")
    own_words = re.findall(r"[^\W\d_]+", name.lower())
    files = [file for file in list_shards(directory) if not AUXILIARY_NAME.fullmatch(file.name)]
    for file in files:
        words = re.findall(r"[^\W\d_]+", file.name.partition(".")[0].lower())
        is_partition = "=" in file.relative_to(directory).parts[0]
        if not is_partition and not all(w in own_words or SHARD_WORD.fullmatch(w) for w in words):
            return False
    return bool(files)


def read_path(path: Path, encoding: str | None) -> Table:
    if not path.is_dir():
        (table,) = read_file(TableFile(str(path), encoding), ROLE)
        return table
    table = concatenate_chunks(list(read_shards(path, ROLE, encoding)))
    return replace(table, frame=table.frame.rechunk())
