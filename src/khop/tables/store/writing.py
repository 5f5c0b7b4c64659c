"""Streaming tables into a store. Memory use grows with the node count, not the edge count."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import polars as pl

from khop import __version__
from khop.io.header import rename_chunks, restore_first_edge, restore_first_node
from khop.io.matrices import convert_adjacency_matrix
from khop.io.shards import read_shards
from khop.io.table import NO_ROWS_MESSAGE, Table, concatenate_chunks
from khop.options.tables import TableOptions
from khop.tables import join
from khop.tables.columns import list_data_columns
from khop.tables.ids import HashIdIndex, compute_id_hashes
from khop.tables.input_tables import MULTILABEL_BY_TASK, group_label_rows
from khop.tables.roles import Roles
from khop.tables.sources import Data, Source, list_node_sources, load_table
from khop.tables.store import directory as store
from khop.tables.store.files import ArrayWriter, compute_file_checksum, write_metadata

VALUES_PER_PAGE, MIN_PAGE_SIZE, MAX_PAGE_SIZE = 1 << 23, 1 << 10, 1 << 18


def write_store(
    directory: Path,
    edges: Source,
    nodes: Source | Sequence[Source],
    options: TableOptions,
    log: Callable[[str], None],
    encoding: str | None = None,
) -> None:
    # A "stream" iterates over the chunks of a table, and its "head" is the first chunk.
    sources = list(zip(*list_node_sources(nodes), strict=True))

    def open_edges() -> Iterator[Table]:
        return convert_adjacency_matrix(_read_chunks(edges, "edges", encoding), heads)

    def restore_nodes(raw_head: Table, stream: Iterator[Table]) -> Iterator[Table]:
        yield (head := restore_first_node(raw_head, edge_head))
        yield from rename_chunks(stream, head)

    def reopen_nodes(index: int) -> Iterator[Table]:
        if index < len(embedded):
            return iter(embedded)
        stream = _read_chunks(*sources[index - len(embedded)], encoding)
        return restore_nodes(next(stream), stream)

    streams = [_read_chunks(*source, encoding) for source in sources]
    heads = tuple(map(next, streams))
    edge_head = restore_first_edge(next(edge_stream := open_edges()), heads)
    embedded = [edge_head.node_table] if edge_head.node_table else []  # From a graph file.
    streams = [*(iter([table]) for table in embedded), *map(restore_nodes, heads, streams)]
    heads = tuple(map(next, streams))
    # The tables are read a second time only if several columns could be a key.
    readers = [partial(open_edges), *(partial(reopen_nodes, i) for i in range(len(heads)))]
    roles = Roles.infer_roles(Data({"edges": edge_head}, heads, ()), options, chunk_readers=readers)
    writer = _StoreWriter(directory, roles, options, sum(len(head.columns) for head in heads))
    node_entries = []
    for key, head, stream in zip(roles.keys, heads, streams, strict=True):
        log(f"Reading {head.name}.")
        if len(list_data_columns(head, key)) == 1:  # It may have one row per label of a node.
            table, chunks = concatenate_chunks([head, *stream]), (read() for read in readers[1:])
            is_multilabel = MULTILABEL_BY_TASK.get(options.task)
            head, _ = group_label_rows(table, key, roles, is_multilabel, chunks)
        node_entries.append(writer.add_nodes(key, head, stream))
    log(f"Reading {edge_head.name}.")
    writer.finish(writer.add_edges(edge_head, rename_chunks(edge_stream, edge_head)), node_entries)


class _StoreWriter:
    """`add_nodes` and `add_edges` each write a table and return its manifest entry."""

    def __init__(self, directory: Path, roles: Roles, options: TableOptions, width: int) -> None:
        self.directory, self.roles, self.options = directory, roles, options
        page_size = VALUES_PER_PAGE // max(width, 1)
        self.page_size = int(np.clip(page_size, MIN_PAGE_SIZE, MAX_PAGE_SIZE))
        for name in "edges", "nodes":
            (directory / name).mkdir(parents=True)
        self.index = HashIdIndex(on_add=self._write_ids)
        self.arrays = ArrayWriter(directory / "ids", uuid4().hex)
        self.id_counts: list[int] = []
        self.files: dict[str, list[str]] = {"edges": [], "nodes": [], "ids": []}
        # For each node table: a table with only its row numbers, and the node of each row.
        self.node_tables: list[tuple[Table, np.ndarray]] = []
        self.notes: list[str] = []
        self.edge_count = 0

    def add_nodes(self, key: str, head: Table, stream: Iterator[Table]) -> dict[str, Any]:
        first_file, is_seen = len(self.files["nodes"]), np.zeros(len(self.index), bool)
        pages: dict[str, list[str]] = {}
        chunk_rows, advice = [], f"{join.UNIQUE_NODES_ADVICE}."
        for chunk in chain([head], stream):
            indices = self.index.add(ids := join.read_ids(chunk, key))
            is_seen = np.pad(is_seen, (0, len(self.index) - len(is_seen)))
            nodes = pl.Series(store.NODE_COLUMN, indices)
            join.check_unique_ids(chunk, ids, nodes, advice, is_seen[indices])
            is_seen[indices] = True
            chunk_rows.append((np.asarray(chunk.row_numbers, int), indices))
            frame = chunk.frame.with_columns(_get_row_numbers(chunk), nodes).sort(nodes.name)
            row_pages = frame[nodes.name].to_numpy() // self.page_size
            page_ids, starts, sizes = np.unique(row_pages, return_index=True, return_counts=True)
            for page, start, size in zip(page_ids, starts, sizes, strict=True):
                file = self._write_chunk("nodes", frame.slice(start, size))
                pages.setdefault(str(page), []).append(file)
        if not pages:
            raise head.make_error(NO_ROWS_MESSAGE)
        rows, indices = map(np.concatenate, zip(*chunk_rows, strict=True))
        empty_table = replace(head, frame=head.frame.clear(), row_numbers=rows)
        self.node_tables.append((empty_table, indices))
        return store.build_table_entry(head, self.files["nodes"][first_file:]) | {"pages": pages}

    def add_edges(self, head: Table, stream: Iterator[Table]) -> dict[str, Any]:
        names = [self.roles.source, self.roles.target]
        option = self.options.unknown_nodes if self.node_tables else "keep"
        matcher = join.EndpointMatcher(self.index, option, bool(self.roles.features))
        for chunk in chain([head], stream):
            endpoints = join.Endpoints.from_table(chunk, names)
            endpoints.check_not_floats()
            edge_index = matcher.match(endpoints)
            frame = chunk.frame.with_columns(map(pl.Series, names, edge_index))
            if frame.width > 2:
                frame = frame.with_columns(_get_row_numbers(chunk))
            if edge_index.min(initial=0) < 0:
                frame = frame.filter(edge_index.min(axis=0) >= 0)
            self.edge_count += len(frame)
            self._write_chunk("edges", frame)
        if not matcher.edge_count:
            raise head.make_error(NO_ROWS_MESSAGE)
        matcher.check_float_duplicates()
        table_names = " and ".join(table.name for table, _ in self.node_tables)
        hint = f"{join.TEXT_IDS_HINT} If the key is another column, name it with --id."
        self.notes += matcher.report_unknown_nodes(f"is missing from {table_names}", [hint])
        self._check_node_tables(matcher, head)
        return store.build_table_entry(head, self.files["edges"])

    def finish(self, edge_entry: dict[str, Any], node_entries: list[dict[str, Any]]) -> None:
        self.index.on_add = None  # A reference cycle would keep the hash table in memory.
        self.arrays.append(slots=self.index.slots)
        self.arrays.finish()
        options = vars(self.options) | {"unknown_nodes": None}  # Option names are public API.
        files = chain(*self.files.values())
        manifest = {
            "khop_store": store.FORMAT_VERSION,
            "version": __version__,
            "identity": self.arrays.name,
            "nodes": len(self.index),
            "rows": self.edge_count,
            "page": self.page_size,
            "options": {name: value for name, value in options.items() if value},
            "ends": [self.roles.source, self.roles.target],
            "keys": self.roles.keys,
            "notes": self.notes,
            "edges": edge_entry,
            "tables": node_entries,
            "ids": {"pieces": self.files["ids"], "sizes": self.id_counts},
            "seals": {name: compute_file_checksum(self.directory / name) for name in files},
        }
        write_metadata(self.directory / store.MANIFEST, manifest)

    def _check_node_tables(self, matcher: join.EndpointMatcher, edges: Table) -> None:
        id_files = [self.directory / name for name in self.files["ids"]]
        for (table, indices), key in zip(self.node_tables, self.roles.keys, strict=True):
            if not (has_edges := matcher.has_edges[indices]).all():
                ids = pl.read_parquet(id_files, glob=False).to_series()
                nodes = join.ListedNodes(table, ids.gather(indices).alias(key), has_edges)
                nodes.check_no_totals_row()
                if self.options.unknown_nodes is None:
                    nodes.check_near_duplicate_ids(ids[matcher.listed_count :], edges)
                if not has_edges.any():
                    raise nodes.build_overlap_error(matcher.endpoints)
            self.notes += join.describe_missing_rows(table, len(self.index))

    def _write_ids(self, ids: pl.Series) -> None:
        self.id_counts.append(len(ids))
        self.arrays.append(keys=compute_id_hashes(ids)[:, 0])
        self._write_chunk("ids", ids.to_frame(next(iter(self.roles.keys), "id")))

    def _write_chunk(self, subdirectory: str, frame: pl.DataFrame) -> str:
        files = self.files[subdirectory]
        files.append(name := f"{subdirectory}/{len(files):06}.parquet")
        frame.write_parquet(self.directory / name, compression="lz4", statistics=False)
        return name


def _get_row_numbers(table: Table) -> pl.Series:
    return pl.Series(store.ROW_COLUMN, np.asarray(table.row_numbers))


def _read_chunks(source: Source, role: str, encoding: str | None = None) -> Iterator[Table]:
    """Yield one or more chunks of `source`, each with the columns of the first chunk."""
    if not isinstance(source, str | os.PathLike):
        yield load_table(source, role)
        return
    yield from read_shards(source, role, encoding)
