"""Tables of embeddings, whose first column is the id and whose last column is the vector."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
import torch
from torch import Tensor

from khop.errors import DataError
from khop.io.paged_table import PagedTable
from khop.io.table import make_unique_name, quote_value
from khop.kernels.cpu.top_k import select_top_k
from khop.options.values import check_top
from khop.preprocessing.factorize import get_indexer
from khop.tables.ids import NodeIds
from khop.tables.queries import read_pairs
from khop.tables.sources import Source
from khop.utils.fork_guard import fork_safe

QUERY_CHUNK_SIZE = 32


def to_embedding_frame(ids: pl.Series, vectors: Tensor) -> pl.DataFrame:
    ids = ids.alias(make_unique_name(ids.name, ["embedding"]))
    return pl.DataFrame([ids, pl.Series("embedding", vectors.numpy())])


def to_embedding_pages(
    ids: NodeIds, vectors: Tensor, transform: Callable[[Tensor], Tensor] = lambda x: x
) -> PagedTable:
    def get_page(rows: slice) -> pl.DataFrame:
        return to_embedding_frame(ids[rows], transform(vectors[rows]))

    return PagedTable(len(ids), get_page, vectors.shape[1])


@fork_safe
def nearest(embeddings: pl.DataFrame, nodes: str | Sequence[str], top: int = 10) -> pl.DataFrame:
    """Find the `top` most cosine-similar nodes to each of `nodes`: node, neighbour, rank, score."""
    (ids, vectors), top = _unpack_embeddings(embeddings), check_top(top)
    vectors, hint = _normalize(vectors), "Ids are compared as text."
    if embeddings.columns[1] == "side":
        hint = f"Prefix the id with its node type, as in {quote_value(ids[-1])}."
    names = [str(name).strip() for name in ([nodes] if isinstance(nodes, str | int) else nodes)]
    queries = get_indexer(pl.Series(names, dtype=pl.String), ids)
    for index in np.flatnonzero(queries < 0):
        raise DataError(f"There is no node {quote_value(names[index])}. {hint}")
    results = []
    for chunk in np.array_split(queries, 1 + len(queries) // QUERY_CHUNK_SIZE):
        similarity = (torch.from_numpy(vectors[chunk]) @ torch.from_numpy(vectors).T).numpy()
        similarity[np.arange(len(chunk)), chunk] = -np.inf
        results.append(select_top_k(similarity, min(top, len(ids))))
    scores, neighbours = map(np.concatenate, zip(*results, strict=True))
    row, rank = np.nonzero(np.isfinite(scores))
    columns = {"node": ids.gather(queries[row]), "neighbour": ids.gather(neighbours[row, rank])}
    return pl.DataFrame(columns | {"rank": rank + 1, "score": scores[row, rank]})


@fork_safe
def pair_embeddings(embeddings: pl.DataFrame, pairs: Source) -> pl.DataFrame:
    """Return the two ids of each pair, and the elementwise product of their vectors."""
    ids, vectors = _unpack_embeddings(embeddings)
    frame, (source, target) = read_pairs(pairs, ids)
    name = make_unique_name("embedding", frame.columns)
    return frame.with_columns(pl.Series(name, vectors[source] * vectors[target]))


@fork_safe
def pair_scores(embeddings: pl.DataFrame, pairs: Source) -> pl.DataFrame:
    """Return the two ids of each pair, and the cosine similarity of their vectors."""
    ids, vectors = _unpack_embeddings(embeddings)
    frame, (source, target) = read_pairs(pairs, ids)
    scores = np.einsum("ij,ij->i", _normalize(vectors[source]), _normalize(vectors[target]))
    return frame.with_columns(pl.Series(make_unique_name("score", frame.columns), scores))


def _unpack_embeddings(embeddings: pl.DataFrame) -> tuple[pl.Series, np.ndarray]:
    """Return the unique ids with a vector, and those vectors. Bipartite ids become SIDE=ID."""
    ids = embeddings[:, 0]
    ids = embeddings["side"] + "=" + ids if embeddings.columns[1] == "side" else ids
    mask = ids.is_first_distinct() & embeddings["embedding"].is_not_null()
    return ids.filter(mask), embeddings["embedding"].filter(mask).to_numpy()


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
