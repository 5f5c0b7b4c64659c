"""Row gather from a cache on the device, with cache misses read from pinned host memory."""

import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import ceil_divide, get_tile_size, launch

TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["num_rows"])
def _index_select_cached(
    table, cache, cache_slots, index, out, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    nodes = tl.load(index + rows, rows < num_rows, 0)
    slots = tl.load(cache_slots + nodes).to(tl.int64)
    mask = (rows < num_rows) & (columns < WIDTH)
    hits = tl.load(cache + slots * WIDTH + columns, mask & (slots >= 0))
    misses = tl.load(table + nodes * WIDTH + columns, mask & (slots < 0))
    tl.store(out + rows * WIDTH + columns, tl.where(slots >= 0, hits, misses), mask)


def index_select_cached(table: Tensor, cache: Tensor, cache_slots: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]`, reading the cached rows from `cache`.

    `cache_slots[i]` is the row of `cache` that holds `table[i]`, or -1 if that row is not cached.
    """
    out, tile = cache.new_empty(len(index), table.shape[1]), get_tile_size(table.shape[1], 512)
    rows = TILE_ELEMENTS // tile
    launch(
        _index_select_cached, (ceil_divide(len(index), rows), ceil_divide(table.shape[1], tile)),
        out, table, cache, cache_slots, index, out, len(index),
        WIDTH=table.shape[1], ROWS=rows, TILE=tile,
    )  # fmt: skip
    return out
