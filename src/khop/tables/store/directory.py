"""A store on disk: the input tables with ids replaced by node indices, and cached views."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from filelock import FileLock
from polars.selectors import by_name

from khop.errors import DataError, KhopError, OptionError
from khop.graph.checks import MAX_NODES
from khop.io.numbers import THOUSANDS_SEPARATORS
from khop.io.table import POLARS_ERRORS, DecimalMarkConfidence, Table, normalize_name, quote_value
from khop.options.values import OptionsT, format_flag
from khop.tables.ids import HashIdIndex, StoredIds
from khop.tables.join import align_rows
from khop.tables.store import files
from khop.tables.store.files import ArraySpec, ArrayWriter, CorruptStoreError, open_arrays
from khop.utils.atomic_write import create_staging_directory, fsync_tree

ViewBuilder = Callable[[ArrayWriter], None]
MANIFEST, FORMAT_VERSION = "store.json", 1
CONTENTS = {MANIFEST, "edges", "nodes", "ids", "views", "tables"}
SIGNATURE = b'{"khop_store":'
# Each row's number in its file, and its node index. No input column starts with a space.
ROW_COLUMN, NODE_COLUMN = " row", " place"
# "pieces" lists chunk files, "ends" names the endpoint columns, and "seals" holds checksums.
TABLE_SCHEMA = {
    **{"name": str, "has_header": bool, "decimal": str, "trust": str},
    **{name: [str] for name in ("notes", "files", "columns", "pieces")},
}
MANIFEST_SCHEMA = {
    **{"identity": str, "nodes": int, "rows": int, "page": int, "options": dict},
    **{name: [str] for name in ("ends", "keys", "notes")},
    "edges": TABLE_SCHEMA,
    "tables": [TABLE_SCHEMA | {"pages": {str: [str]}}],
    "ids": {"pieces": [str], "sizes": [int]},
    "seals": {str: files.CHECKSUM_SCHEMA},
}
# The errors from reading a store that has valid checksums but was not written by khop.
CONTENT_ERRORS = (LookupError, TypeError, ValueError, OverflowError, *POLARS_ERRORS)
CONFIDENCE_BY_KEY = {
    "SHOWN": DecimalMarkConfidence.INFERRED,
    "SURE": DecimalMarkConfidence.SPECIFIED,
}
CONFIDENCE_BY_KEY |= {
    "LIKELY": DecimalMarkConfidence.DEFAULT,
    "DISPUTED": DecimalMarkConfidence.CONFLICTING,
}
PREPARE_REMEDY = "Run `khop prepare` again."
PREPARE_ADVICE = "Specify a directory that `khop prepare` wrote."


class Store:
    """An open store. `manifest` describes its tables and lists their chunk files.

    The chunks of a node table are grouped in pages of `page_size` consecutive nodes.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.name = path.absolute(), str(path)
        if not (path / MANIFEST).is_file():
            raise DataError(f"{path}: not a khop store. {PREPARE_ADVICE}")
        with self.translate_errors():
            self.manifest = files.read_metadata(self.path, MANIFEST)
            self._check_manifest(self.manifest)
        self.num_nodes, self.num_rows = self.manifest["nodes"], self.manifest["rows"]
        self.page_size = self.manifest["page"]
        self.dataset_cache: dict[int, Any] = {}  # Open datasets, by the id of their schema.
        self._verified_files: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the path, since memory-mapped arrays would be copied."""
        return Store, (self.path,), {"name": self.name}

    def close(self) -> None:
        """Unmap all files, since Windows cannot rename a directory while any is mapped."""
        self.dataset_cache.clear()
        vars(self).pop("ids", None)
        gc.collect()

    def _check_manifest(self, manifest: Any) -> None:
        if not isinstance(manifest, dict) or "khop_store" not in manifest:
            raise DataError(f"{self.name}: its {MANIFEST} is not a khop manifest. {PREPARE_ADVICE}")
        if manifest["khop_store"] > FORMAT_VERSION:
            writer = f"khop {quote_value(manifest.get('version'))}"
            raise DataError(f"{self.name}: written by {writer}, in a newer format. Upgrade khop.")
        files.check_metadata(MANIFEST, manifest, MANIFEST_SCHEMA)
        edges, nodes, endpoints = manifest["edges"], manifest["tables"], manifest["ends"]
        if not (
            0 < manifest["nodes"] == sum(manifest["ids"]["sizes"]) <= MAX_NODES
            and 0 < manifest["page"] <= MAX_NODES
            and len(endpoints) == len({*endpoints} & {*edges["columns"]}) == 2
            and all(key in t["columns"] for key, t in zip(manifest["keys"], nodes, strict=True))
            and all(t["pieces"] and t["decimal"] in THOUSANDS_SEPARATORS for t in (edges, *nodes))
        ):
            raise CorruptStoreError(f"{MANIFEST} is inconsistent")
        for name, checksum in manifest["seals"].items():
            files.check_size(self.path, name, checksum)

    def translate_errors(self, remedy: str = PREPARE_REMEDY) -> AbstractContextManager[None]:
        return translate_store_errors(self.name, remedy)

    def translate_view_errors(self) -> AbstractContextManager[None]:
        directory = Path(self.name, "views")
        return self.translate_errors(f"Delete {directory}, which khop then rebuilds.")

    def apply_stored_options(self, options: OptionsT) -> OptionsT:
        """Return `options` with each unset option filled in from those of `khop prepare`."""
        keys, endpoints = self.manifest["keys"], self.manifest["ends"]
        for name, columns in ("source", endpoints[:1]), ("target", endpoints[1:]), ("id", keys):
            column = getattr(options, name)
            if column and normalize_name(str(column)) not in map(normalize_name, columns):
                problem = f"{self.name} was prepared with another {format_flag(name)}."
                raise OptionError(f"{problem} Omit it, or pass it to `khop prepare`.")
        # Unknown nodes were already handled when the store was written.
        stored = (self.manifest["options"] | {"unknown_nodes": "keep"}).items()
        unset: Any = None, [], ()
        return replace(options, **{k: v for k, v in stored if getattr(options, k, True) in unset})

    @cached_property
    def ids(self) -> StoredIds:
        specs = {"keys": ArraySpec("<i8", (self.num_nodes,)), "slots": ArraySpec("<i8", (-1, 2))}
        with self.translate_errors():
            arrays = open_arrays(self.path, "ids", self.manifest["identity"], specs)
            id_hashes, slots = arrays["keys"], arrays["slots"]
            if len(slots).bit_count() != 1:
                raise CorruptStoreError("ids/slots.bin does not match the tables")
        key = next(iter(self.manifest["keys"]), "id")
        return StoredIds(key, self._read_ids, id_hashes, HashIdIndex(slots, self.num_nodes))

    def _read_ids(self, start: int, stop: int) -> pl.Series:
        chunks, offset, entry = [pl.Series(self.ids.name, dtype=pl.String)], 0, self.manifest["ids"]
        with self.translate_errors():
            for name, size in zip(entry["pieces"], entry["sizes"], strict=True):
                if (low := max(start - offset, 0)) < (high := min(stop - offset, size)):
                    chunks.append(
                        self._scan_chunk(name).slice(low, high - low).collect().to_series()
                    )
                offset += size
            if len(ids := pl.concat(chunks)) != max(stop - start, 0):
                raise CorruptStoreError("some ids are missing")
        return ids

    def read_empty_tables(self) -> tuple[Table, tuple[Table, ...]]:
        entries = self.manifest["edges"], *self.manifest["tables"]
        edges, *nodes = (self._build_table(entry, self._read_frame(entry, [])) for entry in entries)
        return edges, tuple(nodes)

    @property
    def pages(self) -> range:
        return range(-(-self.num_nodes // self.page_size))

    def read_edge_chunks(
        self, columns: Sequence[str] | None = None, files: Sequence[str] | None = None
    ) -> Iterator[Table]:
        """Yield the edge chunks in `files`, by default all, with node indices as endpoints."""
        entry = self.manifest["edges"]
        for file in files or entry["pieces"]:
            yield self._build_table(entry, self._read_frame(entry, [file], columns))

    def get_page_nodes(self, pages: Sequence[int]) -> np.ndarray:
        bounds = ((page * self.page_size, (page + 1) * self.page_size) for page in pages)
        return np.concatenate([np.arange(low, min(high, self.num_nodes)) for low, high in bounds])

    def read_node_tables(
        self, nodes: np.ndarray, columns: Sequence[str] | None = None
    ) -> tuple[Table, ...]:
        """Return each node table's rows for the sorted indices `nodes`, null where missing."""
        pages = nodes // self.page_size
        pages = pages[np.diff(pages, prepend=-1) > 0]
        is_range, node = len(nodes) == nodes[-1] - nodes[0] + 1, pl.col(NODE_COLUMN)
        predicate = node.is_between(nodes[0], nodes[-1]) if is_range else node.is_in(nodes.tolist())
        tables = []
        for entry, key in zip(self.manifest["tables"], self.manifest["keys"], strict=True):
            files = [name for page in pages for name in entry["pages"].get(str(page), [])]
            names = None if columns is None else [key, *columns]
            frame = self._read_frame(entry, files, names, predicate)
            table, row_nodes = self._build_table(entry, frame), frame[NODE_COLUMN].to_numpy()
            if not np.array_equal(row_nodes, nodes):
                table = align_rows(table, nodes.searchsorted(row_nodes), len(nodes))
            tables.append(table)
        return tuple(tables)

    def read_tables(self) -> tuple[Table, tuple[Table, ...]]:
        """Return the edge table and the node tables as they were passed to `khop prepare`."""
        edge_entry, ids, tables = self.manifest["edges"], self.ids[:], []
        edges = self._read_frame(edge_entry, edge_entry["pieces"])
        with self.translate_errors():
            endpoints = [ids.gather(edges[name]).alias(name) for name in self.manifest["ends"]]
            for entry in self.manifest["tables"]:
                frame = self._read_frame(entry, list(chain(*entry["pages"].values())))
                tables.append(self._build_table(entry, frame.sort(ROW_COLUMN)))
        return self._build_table(edge_entry, edges.with_columns(endpoints)), tuple(tables)

    def open_view(
        self, prefix: str, cache_key: Any, build: ViewBuilder, specs: Mapping[str, ArraySpec]
    ) -> dict[str, Any]:
        """Return the arrays for `cache_key`, calling `build` if they are not cached on disk."""
        name = f"{prefix}-{files.compute_digest([self.manifest['identity'], cache_key])}"
        directory = self.path / "views" / name
        with self.translate_view_errors():
            if directory.parent.is_symlink() or directory.parent.is_file():
                raise CorruptStoreError("views is not a directory inside the store")
            is_built = directory.exists()
        parent = directory.parent if directory.parent.exists() else self.path
        if not is_built and not os.access(parent, os.W_OK):
            with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
                build(ArrayWriter(Path(temporary, name), name))
                return open_arrays(Path(temporary), name, name, specs)
        if not is_built:
            lock_file = directory.with_name("lock")
            with create_staging_directory(directory) as staging_root, FileLock(lock_file):
                if not directory.exists():  # Another process may have built it meanwhile.
                    build(ArrayWriter(staged := staging_root / "view", name))
                    fsync_tree(staged)
                    staged.rename(directory)
        with self.translate_view_errors():
            return open_arrays(self.path, f"views/{name}", name, specs)

    def _scan_chunk(self, name: str) -> pl.LazyFrame:
        if name not in self._verified_files:
            files.verify_file(self.path, name, self.manifest["seals"][name], trust_mtime=False)
            self._verified_files.add(name)
        return pl.scan_parquet(self.path / name, glob=False)

    def _read_frame(
        self,
        entry: dict[str, Any],
        files: list[str],
        columns: Sequence[str] | None = None,
        predicate: pl.Expr | bool = True,
    ) -> pl.DataFrame:
        selected = {*map(normalize_name, entry["columns"] if columns is None else columns)}
        names = [name for name in entry["columns"] if normalize_name(name) in selected]
        with self.translate_errors():
            scans = list(map(self._scan_chunk, files)) or [
                self._scan_chunk(entry["pieces"][0]).head(0)
            ]
            scan = pl.concat(scans, how="vertical_relaxed").filter(predicate)
            internal = by_name(ROW_COLUMN, NODE_COLUMN, require_all=False)
            return scan.select(by_name(names), internal).collect()  # A column may be named `*`.

    def _build_table(self, entry: dict[str, Any], frame: pl.DataFrame) -> Table:
        key_columns = self.manifest["ends"]
        for node_entry, key in zip(self.manifest["tables"], self.manifest["keys"], strict=True):
            key_columns = [key] if node_entry is entry else key_columns
        with self.translate_errors():
            return replace(restore_table(entry, frame), key_columns=tuple(key_columns))


@contextmanager
def translate_store_errors(name: str, remedy: str = PREPARE_REMEDY) -> Iterator[None]:
    """Convert errors from unreadable or corrupt files to a `DataError`."""
    try:
        yield
    except KhopError:
        raise
    except OSError as error:
        problem = f"the store cannot be read: {error.strerror or error}."
        raise DataError(f"{name}: {problem}") from error
    except (CorruptStoreError, *CONTENT_ERRORS) as error:
        cause = error if isinstance(error, CorruptStoreError) else "its files are inconsistent"
        raise DataError(f"{name}: the store is corrupt: {cause}. {remedy}") from error


def restore_table(entry: dict[str, Any], frame: pl.DataFrame) -> Table:
    return Table(
        entry["name"],
        frame.drop(ROW_COLUMN, NODE_COLUMN, strict=False),
        frame[ROW_COLUMN].to_numpy() if ROW_COLUMN in frame else range(frame.height),
        entry["has_header"],
        entry["decimal"],
        CONFIDENCE_BY_KEY[entry["trust"]],
        tuple(entry["notes"]),
        tuple(entry["files"]),
        tuple(entry.get("index_columns", ())),  # Absent from older stores.
        entry.get("file_format", ""),
    )


def build_table_entry(table: Table, chunk_files: list[str]) -> dict[str, Any]:
    return {
        "name": table.name,
        "has_header": table.has_header,
        "decimal": table.decimal,
        "notes": table.notes,
        "files": table.files,
        "columns": table.columns,
        "index_columns": table.index_columns,
        "file_format": table.file_format,
        "trust": next(k for k, v in CONFIDENCE_BY_KEY.items() if v == table.decimal_confidence),
        "pieces": chunk_files,
    }
