"""Neighbor sampling on a GPU. For a given seed, it samples the same edges as the CPU kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cpu.neighbor_sampling import MAX_FLOYD_FANOUT
from khop.kernels.cuda.launch import ceil_divide, get_tile_size, launch

ROWS_PER_PROGRAM = 128
MAX_DIRECT_TABLE_SIZE = 1 << 27  # Larger key ranges are compressed by a sort first.


@triton.jit
def _hash_counter(key, counter):
    """Hash `key` and `counter` with SplitMix64."""
    z = key + counter.to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return z ^ (z >> 31)


@triton.jit
def _draw_uniform(seed, node, counter):
    bits = _hash_counter(_hash_counter(seed.to(tl.uint64), node), counter) >> 11
    return bits.to(tl.int64).to(tl.float64) * 2.0**-53


@triton.jit
def _get_rows(num_rows, ROWS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < num_rows


@triton.jit(do_not_specialize=["num_rows", "seed"])
def _sample_floyd(
    nodes, starts, degrees, indptr, positions, inverse_probabilities, num_rows, seed,
    FANOUT: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, is_row = _get_rows(num_rows, ROWS)
    rows, is_row, slots = rows[:, None], is_row[:, None], tl.arange(0, TILE)[None, :]
    degree = tl.load(degrees + rows, is_row, 0)
    upper = degree - FANOUT + slots
    uniform = _draw_uniform(seed, tl.load(nodes + rows, is_row, 0), slots)
    samples = (uniform * (upper + 1).to(tl.float64)).to(tl.int64)
    for slot in range(1, FANOUT):
        candidate = tl.sum(tl.where(slots == slot, samples, 0), 1, keep_dims=True)
        num_duplicates = tl.sum(
            ((slots < slot) & (samples == candidate)).to(tl.int32), 1, keep_dims=True
        )
        samples = tl.where((slots == slot) & (num_duplicates > 0), upper, samples)
    samples = tl.where(degree > FANOUT, samples, slots)
    output_indices, mask = (
        tl.load(indptr + rows, is_row, 0) + slots,
        slots < tl.minimum(degree, FANOUT),
    )
    tl.store(positions + output_indices, tl.load(starts + rows, is_row, 0) + samples, mask)
    inverse_probability = tl.maximum(degree, FANOUT).to(tl.float64) / FANOUT
    tl.store(inverse_probabilities + output_indices, inverse_probability.to(tl.float32), mask)


@triton.jit(do_not_specialize=["num_rows", "seed"])
def _fill_uniform(nodes, counters, out, num_rows, seed, ROWS: tl.constexpr):
    rows, is_row = _get_rows(num_rows, ROWS)
    node, counter = tl.load(nodes + rows, is_row, 0), tl.load(counters + rows, is_row, 0)
    tl.store(out + rows, _draw_uniform(seed, node, counter), is_row)


@triton.jit(do_not_specialize=["num_rows"])
def _search_times(starts, stops, times, cutoffs, num_rows, ROWS: tl.constexpr):
    rows, is_row = _get_rows(num_rows, ROWS)
    low, high = tl.load(starts + rows, is_row, 0), tl.load(stops + rows, is_row, 0)
    cutoff = tl.load(cutoffs + rows, is_row, 0)
    while tl.max(high - low) > 0:
        middle, is_searching = (low + high) // 2, low < high
        is_later = tl.load(times + middle, is_searching, 0) > cutoff
        low = tl.where(is_searching & ~is_later, middle + 1, low)
        high = tl.where(is_searching & is_later, middle, high)
    tl.store(stops + rows, low, is_row)


def truncate_ranges(starts: Tensor, stops: Tensor, times: Tensor, cutoffs: Tensor) -> None:
    """Reduce `stops` in place to exclude the edges with a time after `cutoffs[row]`.

    `times` must be sorted within each range.
    """
    grid = (ceil_divide(len(starts), ROWS_PER_PROGRAM),)
    launch(
        _search_times, grid, starts, starts, stops, times, cutoffs, len(starts), ROWS_PER_PROGRAM
    )


def sample_edges(
    ranges: tuple[Tensor, Tensor, Tensor],
    fanout: int,
    seed: int,
    indices: Tensor,
    weights: Tensor | None,
    excluded: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample up to `fanout` edges of each (node, start, stop) in `ranges`.

    Returns indptr, the edges' positions and their inverse inclusion probabilities. `excluded` is
    sorted, and holds node << 32 | source for each edge that must not be sampled.
    """
    nodes, starts, stops = ranges
    degrees, sampling_arguments = stops - starts, (fanout, seed, indices, weights, excluded)
    if weights is not None or not 0 < fanout <= MAX_FLOYD_FANOUT:
        sizes, positions, inverse_probabilities = _sample_bottom_k(
            nodes, starts, degrees, *sampling_arguments
        )
        return _compute_indptr(sizes), positions, inverse_probabilities

    sizes = degrees.clamp(max=fanout)
    if excluded is not None:  # Floyd's algorithm cannot skip edges.
        bounds = torch.searchsorted(excluded, torch.stack([nodes, nodes + 1]) << 32)
        rows = (bounds[0] < bounds[1]).nonzero()[:, 0]
        bottom_k_result = _sample_bottom_k(
            nodes[rows], starts[rows], degrees[rows], *sampling_arguments
        )
        sizes[rows], degrees[rows] = bottom_k_result[0], 0
    indptr = _compute_indptr(sizes)
    positions = starts.new_empty(int(indptr[-1]))
    inverse_probabilities = torch.empty_like(positions, dtype=torch.float32)
    launch(
        _sample_floyd, (ceil_divide(len(nodes), ROWS_PER_PROGRAM // 4),), nodes,
        nodes, starts, degrees, indptr, positions, inverse_probabilities, len(nodes), seed,
        FANOUT=fanout, TILE=get_tile_size(fanout), ROWS=ROWS_PER_PROGRAM // 4,
    )  # fmt: skip
    if excluded is not None:
        entry_rows, ranks = _expand_rows(bottom_k_result[0])
        output_indices = indptr[rows][entry_rows] + ranks
        positions[output_indices], inverse_probabilities[output_indices] = bottom_k_result[1:]
    return indptr, positions, inverse_probabilities


def _sample_bottom_k(
    nodes: Tensor,
    starts: Tensor,
    degrees: Tensor,
    fanout: int,
    seed: int,
    indices: Tensor,
    weights: Tensor | None,
    excluded: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each row's edges with the smallest exponential priorities.

    Returns the row sizes, the edges' positions and their inverse inclusion probabilities.
    """
    rows, counters = _expand_rows(degrees)
    if excluded is not None:
        edge_keys = nodes[rows] << 32 | indices[starts[rows] + counters]
        is_allowed = excluded[torch.searchsorted(excluded[:-1], edge_keys)] != edge_keys
        rows, counters = rows[is_allowed], counters[is_allowed]
        degrees = rows.bincount(minlength=len(nodes))
    positions, sizes = starts[rows] + counters, degrees.clamp(max=fanout)
    if torch.equal(sizes, degrees):
        return sizes, positions, torch.ones_like(positions, dtype=torch.float32)

    priorities = torch.empty_like(positions, dtype=torch.float64)
    grid = (ceil_divide(len(rows), ROWS_PER_PROGRAM),)
    launch(
        _fill_uniform,
        grid,
        rows,
        nodes[rows],
        counters,
        priorities,
        len(rows),
        seed,
        ROWS_PER_PROGRAM,
    )
    priorities = -priorities.log() / (1 if weights is None else weights[positions])
    order = priorities.argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]
    row_starts = _compute_indptr(degrees)[:-1]
    kept_rows, ranks = _expand_rows(sizes)
    positions = positions[order[row_starts[kept_rows] + ranks]]
    if weights is None:
        return sizes, positions, (degrees.double() / sizes)[kept_rows].float()
    # The smallest rejected priority gives the inclusion probabilities (Cohen & Kaplan, 2007).
    next_priorities = priorities[order[(row_starts + sizes).clamp(max=len(order) - 1)]]
    thresholds = next_priorities.where(sizes < degrees, torch.inf)[kept_rows]
    inverse_probabilities = (-1 / torch.expm1(-weights[positions] * thresholds)).where(
        thresholds < torch.inf, 1
    )
    return sizes, positions, inverse_probabilities.float()


def _compute_indptr(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes, (1, 0)).cumsum(0)


def _expand_rows(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each entry's row and its offset in that row, given the row lengths `sizes`."""
    rows = torch.repeat_interleave(sizes)
    return rows, torch.arange(len(rows), device=rows.device) - _compute_indptr(sizes)[rows]


def relabel_nodes(existing_keys: Tensor, new_keys: Tensor, key_bound: int) -> tuple[Tensor, Tensor]:
    """Return the distinct keys, and the index of each of `new_keys` among them.

    The distinct keys are ordered by first occurrence, starting with `existing_keys`. All keys must
    be less than `key_bound`.
    """
    slots = keys = torch.cat([existing_keys, new_keys])
    if key_bound > MAX_DIRECT_TABLE_SIZE:
        slots, key_bound = keys.unique(return_inverse=True)[1], len(keys)
    positions = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    table = positions.new_empty(key_bound)
    first_positions = table.scatter_reduce_(0, slots, positions, "amin", include_self=False)[slots]
    is_first = first_positions == positions
    return keys[is_first], is_first.cumsum(0, dtype=torch.int32)[
        first_positions[len(existing_keys) :]
    ] - 1
