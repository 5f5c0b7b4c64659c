"""The split of edge rows into training, validation and test."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from khop.data.dataset import Dataset
from khop.data.graph_data import GraphData
from khop.errors import DataError
from khop.io.table import format_count, quote_value
from khop.models.links.space import LinkSpace, unique_sorted
from khop.tables.ids import compute_id_hashes
from khop.utils.hashing import hash_int64

TRAIN, VAL, TEST, UNUSED = range(4)
SPLIT_NAMES = "train", "val", "test"
VAL_FRACTION, TEST_FRACTION = 0.05, 0.10
# The fraction of a relation's links that must have a reverse. Real directed graphs stay below it
# (0.71 in email-Eu-core). With times, a reply is a later event, so the threshold is higher.
MIN_RECIPROCITY, MIN_TEMPORAL_RECIPROCITY = 0.75, 0.9


@dataclass(frozen=True)
class LinkSplit:
    codes: np.ndarray
    """Each row's split. The history of a split is the rows of the earlier splits."""
    links: list[np.ndarray]
    """The unique links that each split scores. None is in two splits, and none is a self-loop."""
    true_links: list[np.ndarray]
    """`links`, plus the unscored links whose reverse is in an earlier split."""
    notes: list[str]

    def to_series(self) -> pl.Series:
        return pl.Series("split", [*SPLIT_NAMES, None]).gather(self.codes)


def split_links(dataset: Dataset, seed: int) -> LinkSplit:
    """Use the user's split, or split 85/5/10 by time if present, else by a seeded id hash."""
    space, edges = LinkSpace.from_graph(dataset.graph), dataset.graph.edges.to_homogeneous()
    links, notes, user_split = space.to_links(edges.rows), [], dataset.examples.split
    times, is_dislike = edges.rows.time, edges.is_dislike
    is_valid = links.min(0) >= 0
    is_loop = is_valid & (links[0] == links[2])
    is_link = is_valid & ~is_loop & ~is_dislike
    link_index = np.unique(space.get_link_keys(links), return_inverse=True)[1]

    codes = np.where(is_valid, TRAIN, UNUSED)
    if user_split:
        masks = [user_split.test, user_split.val, user_split.train]
        codes = np.select(masks, [TEST, VAL, TRAIN], UNUSED)
        codes[~is_valid] = UNUSED
        latest = np.zeros(link_index.max() + 1, int)
        np.maximum.at(latest, link_index, codes % UNUSED)
        if (is_superseded := is_link & (codes < latest[link_index])).any():
            codes[is_superseded] = UNUSED
            overlap = format_count(len(np.unique(link_index[is_superseded])), "link")
            notes.append(f"Given in two splits, and used only in the later one: {overlap}.")
        notes += _describe_reverse_link_leakage(space, links, is_link & (codes < UNUSED), codes)

    is_reciprocal = np.zeros(len(codes), bool)
    if not (is_link & (codes == VAL)).any():
        has_times = times is not None
        is_reciprocal = find_reciprocal_rows(space, links, is_link & (codes == TRAIN), has_times)
        order = times
        if order is None:
            order = _hash_links(dataset.graph, space, links, is_reciprocal, seed)
        if not user_split:
            codes[_select_last(order, codes == TRAIN, is_link, TEST_FRACTION, has_times)] = TEST
        val_fraction = VAL_FRACTION / (1 - TEST_FRACTION)
        codes[_select_last(order, codes == TRAIN, is_link, val_fraction, has_times)] = VAL
    if times is None and not user_split:
        codes[is_loop] = TRAIN

    is_new = is_scored = is_link & (codes == _get_earliest_splits(link_index, codes)[link_index])
    if is_reciprocal.any():
        rows = format_count(np.count_nonzero(is_reciprocal), "row")
        notes.append(
            f"{rows} belong to links that the table lists in both directions, so a link is not "
            "scored while its reverse is known. To score reciprocation, give a column `split`."
        )
        is_scored = is_new & ~(is_reciprocal & _has_earlier_reverse(space, links, is_link, codes))
    if duplicate_count := np.count_nonzero(is_link & ~is_scored & (codes < UNUSED)):
        rows = format_count(duplicate_count, "later row")
        notes.append(f"Not scored: {rows} repeating a link of an earlier split.")
    if dislike_count := np.count_nonzero(is_dislike):
        column = quote_value(edges.schema.weight or "")
        notes.append(
            f"Column {column} holds ratings, so a value below "
            f"{edges.schema.dislike_threshold:g} is a dislike, not a link: "
            f"{format_count(dislike_count, 'row')}."
        )
    if loop_count := np.count_nonzero(is_loop):
        notes.append(f"Neither scored nor recommended: {format_count(loop_count, 'self-loop')}.")

    def group_links(mask: np.ndarray) -> list[np.ndarray]:
        return [space.deduplicate(links[:, mask & (codes == code)]) for code in range(UNUSED + 1)]

    scored = group_links(is_scored)
    for code, purpose in (TRAIN, "training"), (VAL, "validation"):
        if not scored[code].size:
            total = format_count(len(np.unique(link_index[is_link])), "distinct link")
            remedy = "links at different times" if times is not None else "links"
            raise DataError(
                f"The edges hold {total}, and none is left for {purpose}. Give more {remedy}."
            )
    return LinkSplit(codes, scored, scored if is_scored is is_new else group_links(is_new), notes)


def _hash_links(
    graph: GraphData, space: LinkSpace, links: np.ndarray, is_reciprocal: np.ndarray, seed: int
) -> np.ndarray:
    """Hash each row's ids and relation name, independently of the other rows and their order.

    All rows between two nodes share one hash if any of them `is_reciprocal`.
    """
    relations = pl.Series(graph.edges.schema.relations or [""])
    id_hashes = [nodes.ids.hashes for nodes in graph.node_types.values()]
    source, target = np.concatenate([*id_hashes, [0]]).astype(np.uint64)[links[::2]]
    relation = compute_id_hashes(relations)[:, 0].astype(np.uint64)[links[1]]
    is_unordered = np.full(len(source), not space.is_ordered)
    if is_reciprocal.any():
        pairs = links[::2].min(0) * space.num_nodes + links[::2].max(0)
        is_unordered = np.isin(pairs, pairs[is_reciprocal])
    salt = hash_int64(np.array([seed + 1], np.uint64))
    keys = np.where(is_unordered, source + target, hash_int64(source + relation) + target)
    return hash_int64(hash_int64(keys) + salt)


def _select_last(
    order: np.ndarray, mask: np.ndarray, is_link: np.ndarray, fraction: float, has_times: bool
) -> np.ndarray:
    """Mark the last `fraction` of the rows in `mask` by `order`, without separating ties."""
    values = np.sort(order[mask & is_link])
    values = values if has_times else unique_sorted(values)
    if not len(values) or values[0] == values[-1]:
        return np.zeros_like(mask)
    start = values[-max(1, round(fraction * len(values)))]
    return mask & (order >= start) & (order > values[0])


def _get_earliest_splits(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    earliest = np.full(groups.max() + 1, UNUSED)
    np.minimum.at(earliest, groups, codes)
    return earliest


def _has_earlier_reverse(
    space: LinkSpace, links: np.ndarray, mask: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Mark the rows whose reverse is a row of `mask` in an earlier split."""
    forward, backward = index_pairs(space, links)
    earliest = _get_earliest_splits(forward, np.where(mask, codes, UNUSED))
    return (backward >= 0) & (earliest[backward] < codes)


def _describe_reverse_link_leakage(
    space: LinkSpace, links: np.ndarray, mask: np.ndarray, codes: np.ndarray
) -> list[str]:
    """Return a note if the user's split, which is never changed, separates reciprocal links."""
    is_reciprocal = find_reciprocal_rows(space, links, mask, has_times=False)
    if not is_reciprocal.any():
        return []
    leak_count = np.count_nonzero(is_reciprocal & _has_earlier_reverse(space, links, mask, codes))
    note = (
        f"The given split holds out {format_count(leak_count, 'row')} whose reverse is already "
        "known, which makes them easy to predict. Without a split, both directions stay together."
    )
    return [note] if leak_count else []


def index_pairs(space: LinkSpace, links: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's (source, target) pair, and of its reverse or -1 if absent."""
    keys, forward = np.unique(links[0] * space.num_nodes + links[2], return_inverse=True)
    reverse_keys = keys % space.num_nodes * space.num_nodes + keys // space.num_nodes
    indices = keys.searchsorted(reverse_keys).clip(max=len(keys) - 1)
    return forward, np.where(keys[indices] == reverse_keys, indices, -1)[forward]


def find_reciprocal_rows(
    space: LinkSpace, links: np.ndarray, mask: np.ndarray, has_times: bool
) -> np.ndarray:
    """Mark the rows in `mask` whose relation's links mostly have a reverse, under any relation."""
    if not space.is_ordered or space.is_bipartite or not mask.any():
        return np.zeros_like(mask)
    distinct = space.deduplicate(links[:, mask])
    has_reverse = index_pairs(space, distinct)[1] >= 0
    totals = np.bincount(distinct[1], minlength=space.num_relations)
    fractions = np.bincount(distinct[1], has_reverse, space.num_relations) / totals.clip(1)
    threshold = MIN_TEMPORAL_RECIPROCITY if has_times else MIN_RECIPROCITY
    return mask & (fractions >= threshold)[links[1]]
