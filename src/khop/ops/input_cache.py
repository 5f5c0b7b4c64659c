"""A cache of results computed from an input that is the same at every step, like node features.

Changes are detected by a checksum: PyTorch's version counter misses writes via NumPy or `.data`.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from khop.kernels.cpu.checksum import compute_checksum
from khop.ops.backends.selection import get_backend
from khop.ops.registry import is_eager, to_numpy

Result = TypeVar("Result")
_MAX_ENTRIES_PER_INPUT = 4  # The graph, and so the key, may be new at every step.
_entries = WeakIdKeyDictionary()


def is_cacheable(h: Tensor) -> bool:
    if get_backend(h) != "numba" or not is_eager(h) or h.dtype not in (torch.float, torch.double):
        return False
    return h.is_contiguous() and not h.requires_grad and not torch.is_inference_mode_enabled()


def get_or_compute(h: Tensor, key: Hashable, compute: Callable[[], Result]) -> Result:
    """Return `compute()`, which must depend only on `key` and `h`, and must not be modified.

    The result is cached from the second request on, for the lifetime of `h`.
    """
    entries: dict[Hashable, Any] = _entries.setdefault(h, {})
    if key not in entries:
        _entries[h] = dict([*entries.items(), (key, None)][-_MAX_ENTRIES_PER_INPUT:])
        return compute()
    fingerprint, entry = (h.shape, h.dtype, compute_checksum(to_numpy(h))), entries[key]
    if entry is None or entry[0] != fingerprint:
        entry = entries[key] = fingerprint, compute()
    return entry[1]
