"""The tables of scored links and of top-K recommendations."""

import numpy as np
import polars as pl

from khop.data.link_queries import LinkQueries
from khop.io.table import make_unique_name
from khop.io.text import to_text
from khop.kernels.cpu.top_k import select_top_k
from khop.models.links.history import LinkHistory
from khop.models.links.scorers import LinkScorer, chunk_queries
from khop.models.links.space import KnownLinks, unique_sorted

DEFAULT_TOP = 10


def to_triples(queries: LinkQueries) -> np.ndarray:
    return np.stack([queries.edge_index[0], queries.relation, queries.edge_index[1]])


def append_column(queries: LinkQueries, column: pl.Series) -> pl.DataFrame:
    """Append `column` to the table of `queries`, casting nested columns to strings for CSV."""
    columns = [to_text(x) if x.dtype.is_nested() else x for x in queries.table.frame]
    new_names = {column.name: make_unique_name(column.name, queries.table.columns)}
    return pl.DataFrame(columns).rename(new_names, strict=False).with_columns(column)


def get_default_queries(history: LinkHistory) -> np.ndarray:
    """Return [2, count] queries: all sources or, with relations, all linked (head, relation)."""
    space = history.space
    if history.schema.relations:
        keys = unique_sorted(space.get_query_keys(np.hstack([history.links, history.dislikes])))
        return np.stack(np.divmod(keys, space.num_query_types))
    sources = np.array(space.sources, np.int64)
    return np.stack([sources, np.zeros_like(sources)])


def find_top_k(
    scorer: LinkScorer, history: LinkHistory, queries: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and indices of each query's top `k` new tails, padded with score -∞."""
    space, k = history.space, min(k, max(len(history.space.sources), len(history.space.targets)))
    known_links = KnownLinks(space, np.hstack([history.links, history.dislikes]))
    top_scores = np.empty((queries.shape[1], k), np.float32)
    top_nodes = np.empty(top_scores.shape, np.int64)
    for indices, candidates in chunk_queries(space, queries):
        scores = scorer.score_candidates(queries[:, indices], candidates).numpy()
        known_links.mask_scores(scores, queries[:, indices], candidates)
        top_scores[indices], columns = select_top_k(scores, k)
        top_nodes[indices] = columns + candidates.start
    return top_scores, top_nodes


def recommend(
    scorer: LinkScorer, history: LinkHistory, query_rows: LinkQueries | np.ndarray, k: int
) -> pl.DataFrame:
    """Return the top `k` new links for each of `query_rows`."""
    space, schema, ids = history.space, history.schema, history.graph.nodes.ids.to_series()
    if isinstance(query_rows, np.ndarray):
        queries, is_inverse = query_rows, np.zeros(query_rows.shape[1], bool)
        query_ids = ids.gather(query_rows[0])
    else:
        links, is_inverse = to_triples(query_rows), query_rows.edge_index[0] < 0
        queries = np.where(is_inverse, space.invert(links), links)[:2]
        query_ids = query_rows.columns[0].text.fill_null(query_rows.columns[1].text)
    scores, nodes = find_top_k(scorer, history, queries, k)
    row, rank = np.nonzero(np.isfinite(scores))
    heads, tails = query_ids.gather(row), ids.gather(nodes[row, rank])
    should_swap = pl.Series(is_inverse[row])
    columns = {str(schema.source): tails.zip_with(should_swap, heads)}
    if schema.relation:
        relations = queries[1, row] % space.num_relations
        columns[schema.relation] = pl.Series(schema.relations).gather(relations)
    columns[str(schema.target)] = heads.zip_with(should_swap, tails)
    for name, values in ("rank", rank + 1), ("score", scores[row, rank]):
        columns[make_unique_name(name, columns)] = pl.Series(values)
    return pl.DataFrame(columns)
