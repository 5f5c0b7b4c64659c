"""Splitting examples by their cutoff times."""

from dataclasses import replace

import numpy as np

from khop.data.dataset import Examples
from khop.data.splits import choose_split
from khop.errors import DataError
from khop.preprocessing.labels import Split
from khop.utils.hashing import hash_with_seed

# The size of each held-out split. It is below a random split's, to train on recent rows.
HELD_OUT_TIME_FRACTION = 0.15


def split_by_time(examples: Examples, keys: np.ndarray, delay: float, seed: int) -> Split:
    """Return the predefined split of the labelled `examples`, else hold out the latest cutoffs.

    An example is dropped if its label, known `delay` seconds after its cutoff, is not known by the
    first cutoff of the next split. Examples with too few distinct cutoffs are divided by `keys`.
    """
    time, predefined, is_labelled = examples.time, examples.split, examples.is_labelled
    assert time is not None
    train, test = is_labelled, np.zeros(len(time), bool)
    if predefined:
        train, test = predefined.train & is_labelled, predefined.test
    if (predefined and (predefined.val & is_labelled).any()) or len(np.unique(time[train])) < 2:
        return choose_split(examples, keys, seed)

    size = HELD_OUT_TIME_FRACTION * train.sum()
    if not predefined:
        train, test = _hold_out_latest(time, train, size, delay, reserved_splits=2)
    if not predefined and not _can_hold_out(time[train], delay):
        train, latest = _hold_out_latest(time, is_labelled, 2 * size, delay, reserved_splits=1)
        is_val = _select_half(keys, latest, seed)
        val, test = latest & is_val, latest & ~is_val
    else:
        train, val = _hold_out_latest(time, train, size, delay, reserved_splits=1)
    if not train.any():
        raise DataError(
            "No training label is known by the first validation cutoff: the cutoffs span less "
            "than --label-delay. Add earlier examples, or mark train and val in a split column."
        )
    return choose_split(replace(examples, split=Split(train, val, test)), keys, seed)


def _can_hold_out(time: np.ndarray, delay: float) -> bool:
    return len(time) > 0 and time.min() < time.max() and time.min() + delay <= time.max()


def _hold_out_latest(
    time: np.ndarray, mask: np.ndarray, size: float, delay: float, reserved_splits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `mask` with earlier label windows, and about `size` latest rows."""
    cutoffs, counts = np.unique(time[mask], return_counts=True)
    start = cutoffs[find_split_start(cutoffs, counts, size, delay, reserved_splits)]
    return mask & (time < start) & (time + delay <= start), mask & (time >= start)


def find_split_start(
    cutoffs: np.ndarray, counts: np.ndarray, size: float, delay: float, reserved_splits: int
) -> int:
    """Return the index in the sorted `cutoffs` from which `counts` sum to about `size`.

    If possible, the earlier cutoffs suffice for `reserved_splits` more splits, `delay` apart.
    """
    first = 0
    for _ in range(reserved_splits):
        first = max(first + 1, int(cutoffs.searchsorted(cutoffs[first] + delay)))
        first = min(first, len(cutoffs) - 1)
    later_counts = counts[::-1].cumsum()[::-1]
    return first + int(np.abs(later_counts[first:] - size).argmin())


def _select_half(keys: np.ndarray, mask: np.ndarray, seed: int) -> np.ndarray:
    hashes = hash_with_seed(keys, seed)
    return hashes <= np.sort(hashes[mask])[(mask.sum() - 1) // 2]
