"""Assigning labelled examples to the training, validation and test splits."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from khop.data.dataset import Dataset, Examples
from khop.data.duplicates import group_duplicate_graphs, group_duplicate_nodes
from khop.errors import DataError
from khop.io.table import format_count, make_unique_name
from khop.preprocessing.labels import Split, Target
from khop.tables.ids import NodeIds
from khop.utils.hashing import hash_int64, hash_with_seed

HELD_OUT_FRACTION = 0.2  # The size of each of the validation and test splits.
MAX_GROUP_FRACTION = 0.05  # An outlier group above this fraction is never held out.


def rank_ids(ids: pl.Series) -> np.ndarray:
    """Return the rank of each of `ids` in sorted order, which is independent of row order."""
    return ids.rank("dense").to_numpy().astype(np.int64)


def append_split(predictions: pl.DataFrame, split_names: pl.Series) -> pl.DataFrame:
    """Append `split_names` to `predictions` as `split`, with a suffix if that name is in use."""
    name = make_unique_name("split", predictions.columns)
    return predictions.with_columns(split_names.alias(name))


def split_examples(dataset: Dataset, seed: int) -> Split:
    """Split the labelled nodes or graphs, as `choose_split` does, with duplicates kept together.

    Appends to `dataset.notes` if a predefined split holds out duplicates of training graphs.
    """
    examples, collection = dataset.examples, dataset.schema.collection
    if collection is None:
        return choose_split(examples, group_duplicate_nodes(dataset), seed)
    keys, hashes = group_duplicate_graphs(dataset.graph, examples)
    split = choose_split(examples, keys, seed)
    if overlap := np.isin(hashes[split.val | split.test], hashes[split.train]).sum():
        noun = "held-out molecule" if collection.smiles else "held-out graph"
        dataset.notes.append(
            f"The split has {format_count(overlap, noun)} among the training rows too, "
            "so the metrics are optimistic."
        )
    return split


def choose_split(examples: Examples, keys: np.ndarray, seed: int) -> Split:
    """Return the predefined split of the labelled `examples`, else a stratified 60/20/20 split.

    A predefined split with no validation rows gets a fifth of its training rows. Rows are ordered
    by a hash of `keys` and `seed`, so row order has no effect and a new row displaces about one
    other at most. Rows with equal keys are duplicates of one example, and stay in one split.
    """
    targets, predefined, is_labelled = examples.targets, examples.split, examples.is_labelled
    if predefined is None:
        train, test, val = _hold_out(targets, is_labelled, keys, seed, split_count=2)
    else:
        masks = predefined.train, predefined.val, predefined.test
        train, val, test = (mask & is_labelled for mask in masks)
        if not val.any():
            train, val = _hold_out(targets, train, keys, seed, split_count=1)
    for target in targets:
        for rows, purpose in ((train, "training"), (val, "validation")):
            if not (rows & target.is_labelled).any():
                raise DataError(
                    f"Column {target.label.name!r} has {target.is_labelled.sum():,} labels, which "
                    f"leaves none for {purpose}. Label more rows, or mark some train and some val "
                    "in a split column."
                )
    return Split(train=train, val=val, test=test)


@dataclass(frozen=True)
class _RowGroups:
    """Rows with equal keys. Groups are numbered in the order of their seeded hashes."""

    index: np.ndarray  # Each row's group.
    sizes: np.ndarray
    strata: np.ndarray  # A seeded hash of each group's classes and missing labels.

    def select(self, candidates: np.ndarray, fraction: float) -> np.ndarray:
        """Return the `candidates` groups that hold the first `fraction` of each stratum's rows."""
        groups = np.flatnonzero(candidates)
        groups = groups[self.strata[groups].argsort(kind="stable")]
        strata, sizes = self.strata[groups], self.sizes[groups]
        _, starts, lengths = np.unique(strata, return_index=True, return_counts=True)
        offsets = sizes.cumsum() - sizes
        quotas = fraction * np.add.reduceat(sizes, starts) + offsets[starts]
        coverage = ((quotas.repeat(lengths) - offsets) / sizes).round(6)
        # A group that straddles its stratum's quota is rounded in or out by the stratum's hash.
        priority = np.select([coverage >= 1, coverage <= 0], [-1, 1], strata / 2.0**64 - coverage)
        order = priority.argsort(kind="stable")
        return groups[order[sizes[order].cumsum() - sizes[order] / 2 < fraction * sizes.sum()]]


def _hold_out(
    targets: list[Target], mask: np.ndarray, keys: np.ndarray, seed: int, split_count: int
) -> list[np.ndarray]:
    """Divide the rows in `mask` into training rows and `split_count` held-out splits."""
    rows = np.flatnonzero(mask)
    if not len(rows):
        return [mask] * (split_count + 1)
    targets = [target[rows] for target in targets]
    salt = hash_int64(np.array([seed + 1], np.uint64))
    hashes = hash_with_seed(keys[rows], seed)
    _, index, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    strata = np.zeros(len(sizes), np.uint64)
    np.maximum.at(strata, index, _hash_strata(targets, salt))
    groups = _RowGroups(index, sizes, strata)

    group_splits = np.zeros(len(sizes), np.int8)  # 0 is training.
    is_small = sizes <= max(MAX_GROUP_FRACTION * len(rows), 2 * np.median(sizes))
    for split in range(split_count):
        fraction = HELD_OUT_FRACTION / (1 - split * HELD_OUT_FRACTION)
        group_splits[groups.select(is_small & (group_splits == 0), fraction)] = split + 1
    _ensure_label_coverage(group_splits, groups, targets, split_count)
    row_split = np.full(len(mask), -1, np.int8)
    row_split[rows] = group_splits[index]
    return [row_split == split for split in range(split_count + 1)]


def _hash_strata(targets: list[Target], salt: np.ndarray) -> np.ndarray:
    """Hash each row's class names and missing labels. Class codes would shift with a new class."""
    hashes = salt
    for target in targets:
        hashes = hash_int64(hashes + target.is_labelled)
        if target.label.task == "classify":
            names = NodeIds(pl.Series([*target.label.classes, ""])).hashes.astype(np.uint64)
            hashes = hash_int64(hashes + names[target.values])
    return hashes


def _ensure_label_coverage(
    group_splits: np.ndarray, groups: _RowGroups, targets: list[Target], split_count: int
) -> None:
    """Update `group_splits` so training has every class and, if possible, each split a label."""
    is_required = np.zeros(len(group_splits), bool)
    for target in targets:
        index = groups.index[target.is_labelled]
        is_class = target.label.task == "classify"
        classes = target.values[target.is_labelled] + 1 if is_class else np.zeros(len(index), int)
        # Reserve for training each class's last training group, or else its last held-out group.
        last = np.full(classes.max(initial=0) + 1, -1)
        np.maximum.at(last, classes, index + len(group_splits) * (group_splits[index] == 0))
        is_required[last[last >= 0] % len(group_splits)] = True
        group_splits[is_required] = 0
    for split in range(split_count, 0, -1):  # Validation first: a fit needs it.
        for target in targets:
            index = groups.index[target.is_labelled]
            if (group_splits[index] == split).any():
                continue
            if len(movable := index[~is_required[index] & (group_splits[index] < split)]):
                group_splits[movable[np.lexsort([movable, group_splits[movable]])[0]]] = split
