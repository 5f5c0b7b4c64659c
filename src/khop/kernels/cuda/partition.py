"""CSR rows split into short segments, one per program, to balance the load of high-degree rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from khop.kernels.cuda.launch import get_accumulator_dtype

MAX_SEGMENT_LENGTH = 256


@dataclass(frozen=True)
class RowPartition:
    """The rows of a CSR matrix, split into segments of at most MAX_SEGMENT_LENGTH entries.

    A row with one segment writes its result to the output. The segments of a longer row write
    partial results, which a second launch over `merge` reduces in a fixed order.
    """

    segments: Tensor
    """int64 [segments, 4]: start, stop, row, and the index of the partial result or -1."""
    indices: Tensor
    num_rows: int
    num_partials: int = 0
    merge: "RowPartition | None" = None

    @classmethod
    def from_csr(
        cls,
        row_order: Tensor,
        indptr: Tensor,
        indices: Tensor,
        to_device: Callable[[Tensor], Tensor],
    ) -> Self:
        """Partition the CSR matrix whose i-th range in `indptr` is row `row_order[i]`.

        The segments are computed on the device of `indptr`, and then moved with `to_device`.
        """
        num_rows, rows, degrees = len(row_order), row_order.long(), indptr.diff()
        if len(indices) <= MAX_SEGMENT_LENGTH or degrees.max() <= MAX_SEGMENT_LENGTH:
            return cls(to_device(_stack_segments(indptr[:-1], indptr[1:], rows)), indices, num_rows)

        is_split = degrees > MAX_SEGMENT_LENGTH
        split_positions, unsplit_positions = is_split.nonzero()[:, 0], (~is_split).nonzero()[:, 0]
        segment_counts = (degrees[split_positions] - 1) // MAX_SEGMENT_LENGTH + 1
        partial_stops, segment_rows = (
            segment_counts.cumsum(0),
            torch.repeat_interleave(segment_counts),
        )
        partials = torch.arange(len(segment_rows), device=indptr.device)
        ranks, positions = (
            partials - (partial_stops - segment_counts)[segment_rows],
            split_positions[segment_rows],
        )
        starts = indptr[positions] + MAX_SEGMENT_LENGTH * ranks
        stops = torch.minimum(starts + MAX_SEGMENT_LENGTH, indptr[positions + 1])
        segments = [  # The longest segments are scheduled first.
            torch.stack([starts, stops, rows[positions], partials], 1),
            _stack_segments(
                indptr[unsplit_positions], indptr[unsplit_positions + 1], rows[unsplit_positions]
            ),
        ]
        merge_segments = _stack_segments(
            partial_stops - segment_counts, partial_stops, rows[split_positions]
        )
        merge = cls(to_device(merge_segments), to_device(partials.int()), num_rows)
        return cls(to_device(torch.cat(segments)), indices, num_rows, len(partials), merge)

    def __len__(self) -> int:
        return self.segments.shape[0]

    def allocate_outputs(
        self, width: int, like: Tensor, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Allocate the output and the partial results, each with `width` columns.

        The partial results have the accumulator dtype of `like`, and are None if no row is split.
        """
        out = like.new_empty(self.num_rows, width, dtype=dtype)
        if not self.num_partials:
            return out, None
        return out, like.new_empty(self.num_partials, width, dtype=get_accumulator_dtype(like))


def _stack_segments(starts: Tensor, stops: Tensor, rows: Tensor) -> Tensor:
    return torch.stack([starts, stops, rows, torch.full_like(rows, -1)], 1)


@triton.jit
def load_segment(segments):
    segment = segments + 4 * tl.program_id(0).to(tl.int64)
    return tl.load(segment), tl.load(segment + 1), tl.load(segment + 2), tl.load(segment + 3)


@triton.jit
def load_neighbors(indices, positions, stop):
    """Return the mask of `positions` that are in the segment, and their column indices."""
    is_edge = positions < stop
    return is_edge, tl.load(indices + positions, is_edge, 0).to(tl.int64)


@triton.jit
def load_rows(matrix, rows, width, columns, mask, ACCUMULATOR: tl.constexpr):
    """Load `matrix[rows, columns]` with broadcasting, and with zeros where `mask` is False."""
    return tl.load(matrix + rows * width + columns, mask, 0).to(ACCUMULATOR)


@triton.jit
def store_row(result, out, partials, row, partial_index, width, columns, mask):
    if partial_index < 0:
        tl.store(out + row * width + columns, result.to(out.dtype.element_ty), mask)
    elif partials is not None:
        tl.store(partials + partial_index * width + columns, result, mask)
