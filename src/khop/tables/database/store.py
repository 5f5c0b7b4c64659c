"""A database as a store: a snapshot of its tables as Arrow files, which are memory-mapped."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import polars as pl

from khop import __version__
from khop.io.databases.catalog import find_skip_reason, import_extra
from khop.io.table import Table
from khop.options.tables import ReadOptions
from khop.tables.database.declarations import (
    Database,
    format_schema,
    load_schema,
    parse_declarations,
    resolve_name,
)
from khop.tables.database.schema import DatabaseSchema
from khop.tables.store import directory as store
from khop.tables.store import files

FORMAT_VERSION = 2
MANIFEST_SCHEMA = {
    **{"khop_store": int, "identity": str, "notes": [str], "options": dict, "schema": dict},
    "database": {str: store.TABLE_SCHEMA | {"first_row": int}},
    "seals": {str: files.CHECKSUM_SCHEMA},
}


@dataclass
class DatabaseWriter:
    directory: Path
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)  # By `Table.name`.

    def add_table(self, table: Table) -> Table:
        """Write `table`, and return a memory-mapped copy."""
        import_extra("pyarrow", "A store of a database")
        name = f"tables/{len(self.entries):06}.arrow"
        (self.directory / name).parent.mkdir(exist_ok=True)
        frame, rows = table.frame.drop(pl.selectors.by_dtype(pl.Object)), table.row_numbers
        if not isinstance(rows, range):
            frame = frame.with_columns(pl.Series(store.ROW_COLUMN, rows))
        # One record batch is mapped as one chunk, which NumPy can view.
        frame.write_ipc(self.directory / name, record_batch_size=max(frame.height, 1))
        first_row = rows.start if isinstance(rows, range) else 0
        entry = store.build_table_entry(table, [name]) | {"first_row": first_row}
        self.entries[table.name] = entry
        return _map_table(self.directory, entry)

    def finish(self, database: Database, schema: DatabaseSchema, options: ReadOptions) -> None:
        names = [entry["pieces"][0] for entry in self.entries.values()]
        manifest = {
            "khop_store": FORMAT_VERSION,
            "version": __version__,
            "identity": uuid4().hex,
            "notes": database.notes,
            "options": options.to_state(),
            "schema": format_schema(schema),
            "database": {name: self.entries[table.name] for name, table in database.tables.items()},
            "seals": {name: files.compute_file_checksum(self.directory / name) for name in names},
        }
        files.write_metadata(self.directory / store.MANIFEST, manifest)


def is_database_store(path: Path) -> bool:
    with suppress(OSError), (path / store.MANIFEST).open("rb") as stream:
        return stream.read(64).startswith(store.SIGNATURE + b" %d," % FORMAT_VERSION)
    return False


def open_database_store(path: Path, schema: Any, labels: Table | None) -> Database:
    """Open the store at `path`. The entries of `schema` override those of its own schema."""
    schema_name, content = load_schema(schema)
    with store.translate_store_errors(str(path)):
        manifest = files.read_metadata(path, store.MANIFEST)
        files.check_metadata(store.MANIFEST, manifest, MANIFEST_SCHEMA)
        tables = {}
        for name, entry in manifest["database"].items():
            (file,) = entry["pieces"]
            was_read = files.verify_file(path, file, manifest["seals"][file], trust_mtime=True)
            tables[name] = _map_table(path, entry, validate=was_read)
        declarations = parse_declarations(manifest["schema"], tables, str(path))
    content = {
        resolve_name(str(key), tables, "table", schema_name): content[key] for key in content
    }
    tables = {name: table for name, table in tables.items() if content.get(name, {}) is not None}
    notes = manifest["notes"]
    for name in sorted(tables.keys() - content.keys()) if labels else ():
        if reason := find_skip_reason(name, tables[name], labels):
            notes.append(f"{path}: skipped {reason}: {name!r}.")
            del tables[name]
    for name, overrides in parse_declarations(content, tables, schema_name).items():
        declarations[name].update(overrides)
    for declaration in declarations.values():
        declaration["foreign_keys"] = [k for k in declaration["foreign_keys"] if k.table in tables]
    schema_paths = [] if schema is None or isinstance(schema, dict) else [Path(schema).expanduser()]
    arguments = {"store": str(path)} | ({"schema": str(schema)} if schema_paths else {})
    return Database(
        str(path),
        tables,
        declarations,
        tuple(notes),
        {} if isinstance(schema, dict) else arguments,
        (path, *schema_paths),
        manifest["identity"],
        ReadOptions.from_state(manifest["options"]),
    )


def _map_table(directory: Path, entry: dict[str, Any], validate: bool = False) -> Table:
    pyarrow = import_extra("pyarrow", "A store of a database")  # Polars would copy the file.
    with pyarrow.memory_map(str(directory / entry["pieces"][0])) as stream:
        arrow_table = pyarrow.ipc.open_file(stream).read_all()
    arrow_table.validate(full=validate)
    frame = pl.DataFrame(arrow_table)
    table = store.restore_table(entry, frame)
    if store.ROW_COLUMN in frame:
        return table
    return replace(table, row_numbers=range(entry["first_row"], entry["first_row"] + frame.height))
