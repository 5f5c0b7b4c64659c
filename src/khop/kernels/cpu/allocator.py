"""A caching allocator for aligned output arrays.

The first write to newly allocated memory causes page faults, which make it several times slower
than later writes. Training steps request the same large sizes repeatedly, so freed blocks are
reused. Finalizers can free blocks on any thread at any time, so each update of the allocator's
state is a single atomic operation and no lock is used.
"""

import math
import threading
import time
import weakref
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64
_MIN_CACHED_BYTES, _MAX_SMALL_BYTES = 1 << 17, 1 << 22
_IDLE_TIMEOUT_SECONDS = 5.0
_MAX_PEAK_RATIO = 1.05  # Cached blocks may raise peak memory by this factor.
# The memory budget is at least this large, because small mini-batches vary in size and need more
# cached blocks.
_MIN_BUDGET_BYTES = 1 << 26


def _allocate_aligned(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


class CachingAllocator:
    def __init__(self) -> None:
        self.free_blocks: dict[int, list[np.ndarray]] = {}
        self.allocated_sizes: dict[int, int] = {}
        self.view_references: dict[int, weakref.ref] = {}
        # The value of `request_count` at each size's last request.
        self.last_requested: dict[int, int] = {}
        self.peak_bytes = self.request_count = 0
        self.release_thread = threading.Thread()

    def allocate(self, size: int) -> np.ndarray:
        """Return a byte array whose block returns to the cache when its last view is collected."""
        # Round up to a size class, so that similar sizes share blocks. Small sizes have coarser
        # classes.
        size += -size % (1 << (size.bit_length() - (5 if size > _MAX_SMALL_BYTES else 2)))
        self.last_requested[size] = self.request_count = self.request_count + 1
        try:
            block = self.free_blocks[size].pop()
        except LookupError:
            bytes_in_use = sum(self.allocated_sizes.copy().values()) + size
            self.peak_bytes = max(self.peak_bytes, bytes_in_use)
            self.evict_blocks(
                max(self.peak_bytes * _MAX_PEAK_RATIO, _MIN_BUDGET_BYTES) - bytes_in_use
            )
            block = _allocate_aligned(size)
        self.allocated_sizes[id(block)] = size
        view = np.frombuffer(block.data, np.uint8)
        self.view_references[id(block)] = weakref.ref(view, lambda _: self.free_block(block))
        return view

    def evict_blocks(self, max_cached_bytes: float) -> None:
        if not self.release_thread.is_alive():
            self.release_thread = thread = threading.Thread(
                target=self.release_when_idle, daemon=True
            )
            with suppress(RuntimeError):  # No thread can start once Python is exiting.
                thread.start()
        free_lists = sorted(
            self.free_blocks.copy().items(), key=lambda item: self.last_requested[item[0]]
        )
        excess_bytes = sum(size * len(blocks) for size, blocks in free_lists) - max_cached_bytes
        for size, blocks in free_lists:
            with suppress(IndexError):
                while excess_bytes > 0:
                    blocks.pop(0)
                    excess_bytes -= size

    def free_block(self, block: np.ndarray) -> None:
        size = self.allocated_sizes.pop(id(block))
        del self.view_references[id(block)]
        if self.peak_bytes:
            self.free_blocks.setdefault(size, []).append(block)

    def release_when_idle(self) -> None:
        """Empty the cache once nothing has been allocated for `_IDLE_TIMEOUT_SECONDS`."""
        previous_request_count = -1
        while previous_request_count != self.request_count:
            previous_request_count = self.request_count
            time.sleep(_IDLE_TIMEOUT_SECONDS)
        self.peak_bytes = 0
        self.free_blocks.clear()


_allocator = CachingAllocator()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array, like `np.empty`, that is aligned to a cache line.

    The memory is allocated by NumPy, which requests huge pages on Linux.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = _allocate_aligned(size) if size < _MIN_CACHED_BYTES else _allocator.allocate(size)
    return np.ndarray(shape, dtype, block)
