"""A store as a memory-mapped `Dataset`. Encoded arrays are cached in the store, as *views*."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from khop.data.dataset import Dataset, Examples
from khop.data.edges import NO_EDGES, EdgeRows, RepeatCounts, merge_edges
from khop.data.encoding import encode_edge_rows, encode_examples, encode_node_features, infer_schema
from khop.data.graph_data import HOMOGENEOUS_EDGE, NODE, EdgeData, GraphData, NodeData
from khop.data.schema import Schema, get_read_options
from khop.data.store_sorting import VALUE_CHUNK_SIZE, write_edges
from khop.errors import DataError
from khop.graph import Graph
from khop.graph.packed import concatenate_ranges
from khop.io.table import Table, concatenate_chunks
from khop.options.tables import ColumnOptions, ReadOptions
from khop.preprocessing.features import Features
from khop.preprocessing.labels import Split, Target
from khop.sampling.adjacency import Adjacency
from khop.tables.input_tables import AlignedTables
from khop.tables.roles import Roles
from khop.tables.sources import Data
from khop.tables.store.directory import Store, ViewBuilder
from khop.tables.store.files import ArraySpec, ArrayWriter, CorruptStoreError

Log = Callable[[str], None]
MAX_OPEN_DATASETS = 8  # The limit per store. Each dataset holds about ten memory maps.
MAX_SAMPLE_CELLS, MAX_SAMPLE_EDGES, MAX_SAMPLE_CHUNKS = 1 << 23, 1 << 19, 32
MAX_NON_CONSTANT_ROWS = 50
CORRUPT_FEATURES_MESSAGE = "The store's features are corrupt. Run `khop prepare` again."


@dataclass(frozen=True)
class MappedCSR:
    """A memory-mapped CSR matrix. SciPy's would copy the index arrays to give them one dtype."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    shape: tuple[int, int]

    @property
    def nnz(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: np.ndarray) -> csr_array:
        starts = self.indptr[rows]
        lengths = self.indptr[1:][rows] - starts
        if ((starts < 0) | (lengths < 0) | (lengths > self.nnz - starts)).any():
            raise DataError(CORRUPT_FEATURES_MESSAGE)
        entries, indptr = concatenate_ranges(starts, lengths)[0], np.append(0, lengths.cumsum())
        indices = self.indices[entries]
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.shape[1]:
            raise DataError(CORRUPT_FEATURES_MESSAGE)
        return csr_array((self.data[entries], indices, indptr), (len(rows), self.shape[1]))


@dataclass(frozen=True, kw_only=True)
class MappedEdgeData(EdgeData):
    """Memory-mapped edges, which have neither `rows` nor `graph`."""

    adjacencies: list[Adjacency]
    edge_attr: np.ndarray | None
    is_memory_mapped = True

    @property
    def graph(self) -> Graph:
        raise TypeError("Memory-mapped edges have no `graph`. Use `directions`, or load the store.")

    @property
    def features(self) -> np.ndarray | None:
        return self.edge_attr

    @cached_property
    def directions(self) -> list[Adjacency]:
        return self.adjacencies

    @property
    def num_edges(self) -> int:
        return self.adjacencies[0].num_edges

    @cached_property
    def num_self_loops(self) -> int:
        return int(self.adjacencies[0].has_self_loop.sum())


def get_empty_tables(data: Data) -> Data:
    """Return the tables of `data.store` with no rows, or `data` itself if it has no store."""
    if not data.store:
        return data
    edges, nodes = data.store.read_empty_tables()
    return Data({"edges": edges}, nodes, ())


def fit_store(store: Store, options: ColumnOptions, log: Log) -> Dataset:
    """Fit encoders on a sample of `store`'s rows, and classes and relations on all rows."""
    data = Data({"edges": _sample_edge_table(store)}, nodes := _sample_node_tables(store), ())
    roles, read_options = Roles.infer_roles(data, options), get_read_options(options)
    sample, relations = AlignedTables(data, roles, read_options, []), data.edges
    if name := roles.relation:
        values = (table.frame[name].unique() for table in store.read_edge_chunks([name]))
        relations = replace(relations, frame=pl.concat(values).to_frame())
    if roles.labels:
        nodes = store.read_node_tables(store.get_page_nodes(store.pages), _get_label_columns(roles))
    full_data = Data({"edges": relations}, nodes, ())
    full = AlignedTables(full_data, roles, read_options, sample.decimal_marks)
    schema, _, features = infer_schema(data, sample, full, options)
    edges = schema.edges
    if roles.weight:
        rows = encode_edge_rows(edges, sample, _get_edge_index(store, sample.edges), features)
        merged = merge_edges(rows, store.num_nodes, edges.is_directed)
        edges = replace(edges, median_weight=merged.median_weight)
    views = _StoreViews(store, replace(schema, edges=edges), read_options, log)
    max_count = views.repeat_counts.choose_max_count(len(views.edge_view["sources"]))
    views.schema = replace(schema, edges=replace(edges, max_count=max_count))
    _cache_dataset(store, read_options, dataset := views.open_dataset())
    return replace(dataset, notes=store.manifest["notes"] + sample.notes)


def encode_store(schema: Schema, store: Store, options: ReadOptions | None, log: Log) -> Dataset:
    """Open the store's views for `schema`, and first build those that are missing."""
    read_options = schema.resolve_read_options(options)
    cached_options, dataset = store.dataset_cache.pop(id(schema), (None, None))
    if cached_options != read_options:
        dataset = _StoreViews(store, schema, read_options, log).open_dataset()
    _cache_dataset(store, read_options, dataset)
    return dataset


def _cache_dataset(store: Store, read_options: ReadOptions, dataset: Dataset) -> None:
    # `dataset` keeps its schema alive, so no other object can take that id.
    store.dataset_cache[id(dataset.schema)] = read_options, dataset
    for least_recent in list(store.dataset_cache)[:-MAX_OPEN_DATASETS]:
        store.dataset_cache.pop(least_recent, None)


class _StoreViews:
    """Builds and opens cached arrays. On disk, "offsets" is indptr and "tour" the node order."""

    def __init__(self, store: Store, schema: Schema, read_options: ReadOptions, log: Log) -> None:
        self.store, self.schema, self.read_options, self.log = store, schema, read_options, log
        self.empty_tables = get_empty_tables(Data({}, (), (), store))
        self.decimal_marks = schema.node_types[NODE].decimal_marks
        (source, target), keys = store.manifest["ends"], store.manifest["keys"]
        roles = replace(schema.roles, source=source, target=target, keys=keys)
        self.roles, edges = roles.resolve_columns(self.empty_tables), schema.edges
        columns = [self.roles.weight, self.roles.relation, edges.encoder.to_state()["kinds"]]
        self.edge_key = [*columns, edges.is_directed, edges.relations, edges.median_weight]
        self.num_relations = max(1, len(edges.relations))
        self.num_csr_rows = store.num_nodes * (1 + edges.is_directed)

    def open_dataset(self) -> Dataset:
        edges, (features, notes) = self._open_edges(), self._open_features()
        graph = GraphData({NODE: NodeData(self.store.ids, features)}, {HOMOGENEOUS_EDGE: edges})
        return Dataset(self.schema, graph, cache(self._open_examples), notes)

    @cached_property
    def edge_view(self) -> dict[str, Any]:
        return self._open_edge_view(self.edge_key)

    @cached_property
    def repeat_counts(self) -> RepeatCounts:
        view = self.edge_view
        if "repeated" not in view:  # A view of format 1 has no counts.
            view = self._open_edge_view([self.edge_key, "counts"])
        with self.store.translate_view_errors():
            return RepeatCounts(view["repeated"], view["counts"])

    def _open_edge_view(self, key: list[Any]) -> dict[str, Any]:
        num_nodes = self.store.num_nodes
        per_edge = {"sources": ArraySpec("<i4", (-1,), range(num_nodes))}
        if self.roles.weight:
            per_edge["weight"] = ArraySpec("<f4", (-1,))
        if self.roles.relation:
            per_edge["relation"] = ArraySpec("<i4", (-1,), range(self.num_relations))
        if self.schema.edges.encoder.encoders:
            per_edge["features"] = ArraySpec("<f4", (-1, -1))
        per_node = {
            "offsets": ArraySpec("<i8", (self.num_csr_rows + 1,)),
            "loops": ArraySpec("|b1", (self.num_csr_rows,)),
            "tour": ArraySpec("<i4", (num_nodes,), range(num_nodes)),
        }
        per_repeat = dict.fromkeys(["repeated", "counts"], ArraySpec("<i8", (-1,)))
        view = self._open_view("edges", key, self._write_edges, per_node | per_edge | per_repeat)
        with self.store.translate_view_errors():
            _check_indptr(view["offsets"], [view[name] for name in per_edge])
        return view

    def _open_repeat_view(self) -> dict[str, Any]:
        """Open the edge features and weights with repeat counts, as in `MergedEdges.encode`."""
        view, repeats, max_count = self.edge_view, self.repeat_counts, self.schema.edges.max_count
        features, num_edges = view.get("features"), len(view["sources"])
        width = 1 + (0 if features is None else features.shape[1])

        def write_view(writer: ArrayWriter) -> None:
            chunk_size = max(1, VALUE_CHUNK_SIZE // width)
            for start in range(0, max(num_edges, 1), chunk_size):
                edges = range(start, min(start + chunk_size, num_edges))
                chunk = None if features is None else features[start : edges.stop]
                with self.store.translate_view_errors():
                    counts, chunk = repeats.encode(edges, max_count, chunk)
                writer.append(features=chunk, weight=None if "weight" in view else counts)
            writer.finish()

        specs = {"features": ArraySpec("<f4", (num_edges, width))}
        if "weight" not in view:
            specs["weight"] = ArraySpec("<f4", (num_edges,))
        arrays = self._open_view("repeats", [self.edge_key, max_count], write_view, specs)
        with self.store.translate_view_errors():
            return {name: arrays[name] for name in specs}

    def _open_edges(self) -> EdgeData:
        schema, num_nodes = self.schema.edges, self.store.num_nodes
        view = self.edge_view | (self._open_repeat_view() if schema.max_count > 1 else {})
        with self.store.translate_view_errors():
            adjacencies = [
                Adjacency(
                    view["offsets"][start : start + num_nodes + 1],
                    view["sources"],
                    view["loops"][start : start + num_nodes],
                    view.get("weight"),
                    view.get("relation"),
                    self.num_relations,
                    get_node_order=(lambda: view["tour"]) if "tour" in view else None,
                )
                for start in range(0, self.num_csr_rows, num_nodes)
            ]
        shape, features = (num_nodes, num_nodes), view.get("features")
        return MappedEdgeData(schema, NO_EDGES, shape, adjacencies=adjacencies, edge_attr=features)

    def _open_features(self) -> tuple[Features, list[str]]:
        key, size = self.schema.node_encoder.to_state() | {"left_out": None}, self.store.num_nodes
        specs = {
            "dense": ArraySpec("<f4", (size, -1)),
            "offsets": ArraySpec("<i8", (size + 1,)),
            "columns": ArraySpec("<i4", (-1,)),
            "values": ArraySpec("<f4", (-1,)),
        }
        view = self._open_view("features", key, self._write_features, specs)
        with self.store.translate_view_errors():
            dense, indptr, indices, data = (view[name] for name in specs)
            _check_indptr(indptr, [indices, data])
            dense_columns, sparse_columns = view["names"]
            if dense.shape[1] != len(dense_columns):
                raise CorruptStoreError("its features do not match their column names")
            sparse = MappedCSR(indptr, indices, data, (size, len(sparse_columns)))
            return Features(dense, sparse, dense_columns, sparse_columns), list(view["notes"])

    def _open_examples(self) -> Examples:
        labels, size = self.schema.labels, self.store.num_nodes
        split_names, mask = ("train", "val", "test"), ArraySpec("|b1", (size,))
        specs = dict.fromkeys(split_names, mask)
        for index, label in enumerate(labels):
            by_task = {
                "classify": ArraySpec("<i8", (size,), range(-1, len(label.classes))),
                "multilabel": ArraySpec("|b1", (size, len(label.classes))),
                "regress": ArraySpec("<f8", (size,)),
            }
            specs |= {f"values{index}": by_task[label.task], f"known{index}": mask}
            specs[f"censoring{index}"] = ArraySpec("<i4", (size,), range(-1, 2))
        key = [[label.to_state() for label in labels], self.roles.split]
        view = self._open_view("labels", key, self._write_labels, specs)
        with self.store.translate_view_errors():
            split = Split(*(view[name] for name in split_names)) if self.roles.split else None
            targets = [
                Target(label, view[f"values{i}"], view[f"known{i}"], view.get(f"censoring{i}"))
                for i, label in enumerate(labels)
            ]
        return Examples("node", targets, split)

    def _open_view(
        self, name: str, key: Any, write: ViewBuilder, specs: dict[str, ArraySpec]
    ) -> dict[str, Any]:
        def build_view(writer: ArrayWriter) -> None:
            self.log(f"Encoding the {name}, which the store keeps for later runs.")
            write(writer)

        parsing = [(self.read_options.decimal, self.read_options.dates), self.decimal_marks]
        has_edge_values = self.roles.weight or self.roles.edge_features
        parses_values = name not in ("edges", "repeats") or has_edge_values
        return self.store.open_view(name, [key, parses_values and parsing], build_view, specs)

    def _align_tables(self, data: Data) -> AlignedTables:
        return AlignedTables(data, self.roles, self.read_options, self.decimal_marks)

    def _read_pages(self, columns: list[str]) -> Iterator[AlignedTables]:
        for page in self.store.pages:
            nodes = self.store.get_page_nodes([page])
            data = replace(self.empty_tables, nodes=self.store.read_node_tables(nodes, columns))
            tables = self._align_tables(data)
            tables.num_nodes, tables.notes = len(nodes), []
            yield tables

    def _write_edges(self, writer: ArrayWriter) -> None:
        store, schema = self.store, self.schema.edges

        def read_rows() -> Iterator[EdgeRows]:
            for chunk in store.read_edge_chunks():
                tables = self._align_tables(replace(self.empty_tables, tables={"edges": chunk}))
                yield encode_edge_rows(schema, tables, _get_edge_index(store, chunk))

        chunks = store.read_edge_chunks(store.manifest["ends"])
        edge_indices = (_get_edge_index(store, chunk) for chunk in chunks)
        write_edges(writer, schema, store.num_nodes, edge_indices, read_rows)

    def _write_features(self, writer: ArrayWriter) -> None:
        writer.append(offsets=np.zeros(1, np.int64))
        nnz, notes = 0, None
        for tables in self._read_pages(self.roles.features):
            features = encode_node_features(self.schema, tables)
            sparse, notes = features.sparse, tables.notes if notes is None else notes
            writer.append(
                dense=features.dense,
                offsets=sparse.indptr[1:].astype(np.int64) + nnz,
                columns=sparse.indices.astype(np.int32),
                values=sparse.data,
            )
            nnz += sparse.nnz
        writer.finish(notes=notes, names=[features.dense_columns, features.sparse_columns])

    def _write_labels(self, writer: ArrayWriter) -> None:
        for tables in self._read_pages(_get_label_columns(self.roles)):
            for index, target in enumerate(encode_examples(self.schema, tables).targets):
                arrays = {"values": target.values, "known": target.is_labelled}
                if target.censoring is not None:  # A store has no int8 arrays.
                    arrays["censoring"] = target.censoring.astype(np.int32)
                writer.append(**{f"{name}{index}": array for name, array in arrays.items()})
            if split := tables.split:
                writer.append(train=split.train, val=split.val, test=split.test)
        writer.finish()


def _check_indptr(indptr: np.ndarray, arrays: list[np.ndarray]) -> None:
    """Check the first and last entries of `indptr`. The others are checked on access."""
    if indptr[0] or any(len(array) != indptr[-1] for array in arrays):
        raise CorruptStoreError("its arrays differ in length")


def _get_label_columns(roles: Roles) -> list[str]:
    return [*roles.labels, *filter(None, [roles.split])]


def _get_edge_index(store: Store, edges: Table) -> np.ndarray:
    with store.translate_errors():
        index = np.stack([edges.frame[name].to_numpy() for name in store.manifest["ends"]])
        if index.dtype != np.int32 or index.view(np.uint32).max(initial=0) >= store.num_nodes:
            raise CorruptStoreError("an edge's node index is out of range")
    return index


def _sample_node_tables(store: Store) -> tuple[Table, ...]:
    column_count = sum(len(table["columns"]) for table in store.manifest["tables"])
    nodes = store.get_page_nodes(_sample_indices(len(store.pages), MAX_SAMPLE_CHUNKS).tolist())
    nodes = nodes[_sample_indices(len(nodes), MAX_SAMPLE_CELLS // max(column_count, 32))]
    tables = store.read_node_tables(nodes)
    if len(nodes) == store.num_nodes or not (constants := _find_constant_columns(tables)):
        return tables
    for page in store.pages:
        page_nodes = store.get_page_nodes([page])
        for table in store.read_node_tables(page_nodes, list(constants)):
            nodes = np.append(nodes, page_nodes[_find_non_constant_rows(table, constants)])
        if not constants:
            break
    return store.read_node_tables(np.unique(nodes))


def _sample_edge_table(store: Store) -> Table:
    files = store.manifest["edges"]["pieces"]
    files = [files[index] for index in _sample_indices(len(files), MAX_SAMPLE_CHUNKS)]
    chunks, row_limit = store.read_edge_chunks(files=files), MAX_SAMPLE_EDGES // len(files)
    samples = [chunk.take(_sample_indices(len(chunk.row_numbers), row_limit)) for chunk in chunks]
    sample = concatenate_chunks(samples)
    is_complete = len(sample.row_numbers) == store.num_rows
    if is_complete or not (constants := _find_constant_columns([sample])):
        return sample
    samples = [c.take(_find_non_constant_rows(c, constants)) for c in store.read_edge_chunks()]
    return concatenate_chunks([sample, *samples])


def _sample_indices(size: int, limit: int) -> np.ndarray:
    """Return up to `limit` sorted random indices below `size`. A stride could miss a pattern."""
    return np.sort(np.random.default_rng(0).choice(size, min(size, max(limit, 1)), replace=False))


def _find_constant_columns(tables: Iterable[Table]) -> dict[str, pl.Series]:
    columns = (column for table in tables for column in table.frame if len(column))
    return {column.name: column[:1] for column in columns if column.eq_missing(column[:1]).all()}


def _find_non_constant_rows(table: Table, constants: dict[str, pl.Series]) -> np.ndarray:
    """Sample the rows of `table` that differ from `constants`, and remove those columns from it."""
    rows = [np.empty(0, int)]
    for name in constants.keys() & table.columns:
        column = table.frame[name]
        indices = column.ne_missing(constants[name].cast(column.dtype, strict=False)).arg_true()
        if len(indices):
            rows.append(indices.to_numpy()[_sample_indices(len(indices), MAX_NON_CONSTANT_ROWS)])
            del constants[name]
    return np.unique(np.concatenate(rows))
