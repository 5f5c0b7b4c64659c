"""An external sort of a store's edges into CSR format, one range of nodes at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from khop.data.edges import EdgeRows, merge_edges
from khop.data.schema import EdgeSchema
from khop.kernels.cpu.csr import CSRArrays
from khop.kernels.cpu.locality import compute_cluster_order
from khop.sampling.adjacency import MIN_NODES_FOR_REORDERING
from khop.tables.store.files import ArrayWriter

VALUE_CHUNK_SIZE = 1 << 23
ALIGNMENT_BITS = 4  # Node ranges start at multiples of 16.


def write_edges(
    writer: ArrayWriter,
    schema: EdgeSchema,
    num_nodes: int,
    edge_indices: Iterable[np.ndarray],
    read_rows: Callable[[], Iterator[EdgeRows]],
) -> None:
    """Write each node's incoming edges; then, if directed, each node's outgoing edges.

    `edge_indices` and `read_rows` both iterate over the edge table in chunks.
    """
    counts = np.zeros((num_nodes >> ALIGNMENT_BITS) + 1, np.int64)
    for edge_index in edge_indices:
        counts += np.bincount(edge_index.ravel() >> ALIGNMENT_BITS, minlength=len(counts))
    width = 2 + sum(int(np.prod(array.shape[1:])) for array in next(read_rows()).columns.values())
    _, starts, buckets = np.unique(counts.cumsum() * width // VALUE_CHUNK_SIZE, True, True)
    (directory := writer.directory / "unsorted").mkdir()
    buckets = buckets.astype(np.min_scalar_type(len(starts)))
    dtype = _write_buckets(read_rows(), buckets, directory)

    writer.append(offsets=np.zeros(1, np.int64))
    num_written = 0
    for is_outgoing in (False, True)[: 1 + schema.is_directed]:
        for bucket, (start, stop) in enumerate(pairwise([*(starts << ALIGNMENT_BITS), num_nodes])):
            (path := directory / str(bucket)).touch()
            records = np.fromfile(path, dtype)
            if is_outgoing == schema.is_directed:
                path.unlink()
            columns = {name: records[name] for name in dtype.names or ()}
            edge_index = columns.pop("edge_index").T
            rows = EdgeRows(edge_index[::-1] if is_outgoing else edge_index, **columns)
            edges = merge_edges(rows, num_nodes, schema.is_directed)
            indptr = edges.target.searchsorted(np.arange(start, stop + 1, dtype=np.int32))
            span, repeats = slice(indptr[0], indptr[-1]), edges.repeat_counts
            sources, has_self_loop = edges.source[span], np.zeros(stop - start, bool)
            has_self_loop[sources[sources == edges.target[span]] - start] = True
            repeated = slice(*repeats.edge_ids.searchsorted([span.start, span.stop]))
            writer.append(
                repeated=repeats.edge_ids[repeated] - span.start + num_written,
                counts=repeats.counts[repeated],
                offsets=indptr[1:] - indptr[0] + num_written,
                sources=sources,
                loops=has_self_loop,
                weight=None if edges.weight is None else schema.scale_weights(edges.weight[span]),
                relation=None if edges.relation is None else edges.relation[span],
                features=None if edges.features is None else edges.features[span],
            )
            num_written += len(sources)
    directory.rmdir()
    if num_nodes > MIN_NODES_FOR_REORDERING:
        nodes = np.arange(num_nodes, dtype=np.int32)
        csr = CSRArrays(nodes, writer.map_array("offsets"), writer.map_array("sources"))
        writer.append(tour=compute_cluster_order(csr))  # "tour" is the node order.
    writer.finish()


def _write_buckets(chunks: Iterator[EdgeRows], buckets: np.ndarray, directory: Path) -> np.dtype:
    """Append each row to the bucket file of both its endpoints. Returns the dtype of a row."""
    for rows in chunks:
        fields = {"edge_index": rows.edge_index.T, **rows.columns}
        dtype = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
        records = np.empty(len(rows), dtype)
        for name, array in fields.items():
            records[name] = array
        source_buckets, target_buckets = buckets.take(rows.edge_index >> ALIGNMENT_BITS)
        duplicated = np.flatnonzero(source_buckets != target_buckets)
        destinations = np.concatenate([source_buckets, target_buckets[duplicated]])
        order = np.append(np.arange(len(rows)), duplicated)[destinations.argsort(kind="stable")]
        ordered = records.view(f"V{dtype.itemsize}").take(order)
        for bucket, group in enumerate(np.split(ordered, np.bincount(destinations).cumsum())):
            if len(group):
                with (directory / str(bucket)).open("ab") as file:
                    file.write(group.view(np.uint8).data)
    return dtype
