"""Scaffold split: the held-out molecules have scaffolds that are absent from training."""

import numpy as np
import polars as pl

from khop.errors import DataError
from khop.preprocessing.labels import Split
from khop.tables.ids import compute_id_hashes

HELD_OUT_FRACTION = 0.1  # The size of each of the validation and test splits.


def split_by_scaffold(scaffolds: pl.Series, is_usable: np.ndarray, seed: int) -> Split:
    """Assign whole scaffolds to the test split and then to the validation split.

    Scaffolds are ordered by a seeded hash, so adding molecules reassigns few others. A scaffold
    that would exceed half of a held-out split always goes to training.
    """
    groups = np.unique(compute_id_hashes(f"{seed}:" + scaffolds)[:, 0], return_inverse=True)[1]
    sizes = np.bincount(groups[is_usable], minlength=groups.max() + 1)
    split_size = HELD_OUT_FRACTION * is_usable.sum()
    order = np.flatnonzero((sizes > 0) & (sizes <= max(split_size / 2, 1)))
    splits = np.full(len(sizes), 2)
    offsets = sizes[order].cumsum() - sizes[order]
    splits[order] = np.minimum(offsets // max(min(split_size, sizes[order].sum() / 2), 1), 2)
    test, val, train = (is_usable & (splits[groups] == index) for index in range(3))
    if not (train.any() and val.any() and test.any()):
        raise DataError(
            f"The {is_usable.sum():,} labelled molecules have too few rare scaffolds for three "
            "splits. Omit --scaffold-split, or add molecules with other rings."
        )
    return Split(train, val, test)
