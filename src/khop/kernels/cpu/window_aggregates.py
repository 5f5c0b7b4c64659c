"""Point-in-time aggregates: statistics of each group's events up to a cutoff.

The queries of a group are answered in order of cutoff, in one sweep over its events. Each window
keeps the running totals of the events before it, so the cost does not depend on its length.
"""

import math
from typing import NamedTuple

import numpy as np

from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel

GROUP_STATISTICS = (
    *("last_age", "first_age", "time_count", "mean_interval", "relative_last_age"),
    *("first_delay", "last_delay"),  # From the group's own time, such as a user's registration.
)
COLUMN_STATISTICS = ("min", "max", "std")
_NUM_GROUP_STATISTICS, _NUM_COLUMN_STATISTICS = len(GROUP_STATISTICS), len(COLUMN_STATISTICS)


class Events(NamedTuple):
    """Group g has the events `indptr[g] : indptr[g + 1]`, in order of `time`."""

    indptr: np.ndarray  # int64
    rows: np.ndarray  # int32: each event's row in the matrix of values.
    time: np.ndarray  # float64


class Queries(NamedTuple):
    """Sorted by group, then by cutoff."""

    groups: np.ndarray  # int64
    cutoffs: np.ndarray  # float64
    out_rows: np.ndarray  # int64

    @classmethod
    def from_unsorted(cls, groups: np.ndarray, cutoffs: np.ndarray) -> "Queries":
        order = np.lexsort([cutoffs, groups])
        return cls(groups[order].astype(np.int64), cutoffs[order], order)


class _Scratch(NamedTuple):
    """The first axis is the chunk. Cursor 0 is at the cutoff, and cursor w + 1 before window w."""

    cursors: np.ndarray  # [cursors, 2]: the next event, and the number of distinct earlier times.
    totals: np.ndarray  # [cursors, 2, columns]: the count and the sum of the non-missing values.
    moments: np.ndarray  # [4, columns]: minimum, maximum, first value, squared distance from it.
    statistics: np.ndarray


def list_statistics(num_windows: int, num_columns: int) -> list[tuple[str, int, int]]:
    """Return the name, window and column of each statistic, with -1 for all time or no column."""
    statistics, columns = [(name, -1, -1) for name in GROUP_STATISTICS], range(num_columns)
    statistics += [(name, -1, column) for name in COLUMN_STATISTICS for column in columns]
    for window in range(-1, num_windows):
        statistics.append(("count", window, -1))
        statistics += [(name, window, column) for name in ("mean", "sum") for column in columns]
    return statistics


@inline_function
def _advance_cursor(
    events: Events, values: np.ndarray, stop: int, cursor: np.ndarray, totals: np.ndarray
) -> None:
    """Add all events that have the time of the cursor's next event to `totals`."""
    position, time = cursor[0], events.time[cursor[0]]
    while position < stop and events.time[position] == time:
        row = values[events.rows[position]]
        for column in range(len(row)):
            is_present = not math.isnan(row[column])
            totals[0, column] += is_present
            totals[1, column] += row[column] if is_present else 0.0
        position += 1
    cursor[0], cursor[1] = position, cursor[1] + 1


@inline_function
def _update_moments(row: np.ndarray, moments: np.ndarray) -> None:
    for column in range(len(row)):
        value = np.float64(row[column])
        if not math.isnan(value):
            moments[0, column] = min(moments[0, column], value)
            moments[1, column] = max(moments[1, column], value)
            # Shifting by the first value avoids cancellation in the variance.
            if math.isnan(moments[2, column]):
                moments[2, column] = value
            moments[3, column] += (value - moments[2, column]) ** 2


@inline_function
def _write_statistics(
    events: Events,
    start: int,
    group_time: float,
    cutoff: float,
    cursors: np.ndarray,
    totals: np.ndarray,
    moments: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the statistics in the order of `list_statistics`."""
    stop, width = cursors[0, 0], totals.shape[2]
    out[0] = cutoff - events.time[stop - 1] if stop > start else np.nan
    out[1] = cutoff - events.time[start] if stop > start else np.nan
    out[2], offset = cursors[0, 1], _NUM_GROUP_STATISTICS
    out[3] = (events.time[stop - 1] - events.time[start]) / (out[2] - 1) if out[2] > 1 else np.nan
    out[4] = out[0] / out[1]
    out[5] = events.time[start] - group_time if stop > start else np.nan
    out[6] = events.time[stop - 1] - group_time if stop > start else np.nan
    for column in range(width):
        count = totals[0, 0, column]
        shifted_mean = totals[0, 1, column] / count - moments[2, column]
        variance = max(moments[3, column] / count - shifted_mean**2, 0.0)
        out[offset + column] = moments[0, column] if count else np.nan
        out[offset + width + column] = moments[1, column] if count else np.nan
        out[offset + 2 * width + column] = math.sqrt(variance) if count else np.nan
    offset += _NUM_COLUMN_STATISTICS * width
    for cursor in range(len(cursors)):
        out[offset] = stop - (cursors[cursor, 0] if cursor else start)
        for column in range(width):
            count = totals[0, 0, column] - (totals[cursor, 0, column] if cursor else 0.0)
            total = totals[0, 1, column] - (totals[cursor, 1, column] if cursor else 0.0)
            out[offset + 1 + column] = total / count if count else np.nan
            out[offset + 1 + width + column] = total
        offset += 1 + 2 * width


@kernel
def _aggregate_windows(
    chunk: int,
    events: Events,
    values: np.ndarray,
    queries: Queries,
    windows: np.ndarray,
    selected: np.ndarray,
    group_times: np.ndarray,
    scratch: _Scratch,
    out: np.ndarray,
) -> None:
    cursors, totals = scratch.cursors[chunk], scratch.totals[chunk]
    moments, statistics = scratch.moments[chunk], scratch.statistics[chunk]
    first, last = get_chunk_range(chunk, len(scratch.cursors), len(queries.groups))
    for query in range(first, last):
        group, cutoff = queries.groups[query], queries.cutoffs[query]
        start, stop = events.indptr[group], events.indptr[group + 1]
        if query == first or group != queries.groups[query - 1]:
            cursors[:, 0], cursors[:, 1], totals[:] = start, 0, 0
            moments[0], moments[1], moments[2], moments[3] = np.inf, -np.inf, np.nan, 0
        previous = cursors[0, 0]
        while cursors[0, 0] < stop and events.time[cursors[0, 0]] <= cutoff:
            _advance_cursor(events, values, stop, cursors[0], totals[0])
        for position in range(previous, cursors[0, 0]):
            _update_moments(values[events.rows[position]], moments)
        for index in range(len(windows)):
            window, cursor = windows[index], cursors[index + 1]
            while cursor[0] < cursors[0, 0] and (
                events.time[cursor[0]] <= cutoff - window
                if window > 0
                else cursors[0, 1] - cursor[1] > -window
            ):
                _advance_cursor(events, values, stop, cursor, totals[index + 1])
        group_time = group_times[group] if len(group_times) else np.nan
        _write_statistics(events, start, group_time, cutoff, cursors, totals, moments, statistics)
        out_row = out[queries.out_rows[query]]
        for index in range(len(selected)):
            out_row[index] = statistics[selected[index]]


def aggregate_windows(
    events: Events,
    values: np.ndarray,
    queries: Queries,
    windows: np.ndarray,
    selected: np.ndarray,
    group_times: np.ndarray | None = None,
) -> np.ndarray:
    """Return the `selected` entries of `list_statistics` for each query, as float32.

    `values` is float32 [rows, columns], with NaN for missing. A window w > 0 covers the times in
    (cutoff - w, cutoff], and a window -k covers the last k distinct times up to the cutoff.
    """
    num_queries, width, num_cursors = len(queries.groups), values.shape[1], len(windows) + 1
    size = len(list_statistics(len(windows), width))
    num_chunks = count_chunks(num_queries * size)
    scratch = _Scratch(
        np.empty((num_chunks, num_cursors, 2), np.int64),
        np.empty((num_chunks, num_cursors, 2, width)),
        np.empty((num_chunks, 4, width)),
        np.empty((num_chunks, size), np.float32),
    )
    out = np.empty((num_queries, len(selected)), np.float32)
    arguments = windows, selected, np.empty(0) if group_times is None else group_times
    _aggregate_windows(num_chunks, events, values, queries, *arguments, scratch, out)
    return out


@kernel
def _sort_groups(chunk: int, num_chunks: int, events: Events, keys: np.ndarray) -> None:
    """Shell sort, which needs no memory and is fast on groups that are short or nearly sorted."""
    first, last = get_chunk_range(chunk, num_chunks, len(events.indptr) - 1)
    for group in range(first, last):
        start, stop = events.indptr[group], events.indptr[group + 1]
        time, rows, gap = events.time[start:stop], events.rows[start:stop], stop - start
        while gap > 1:
            gap = gap * 4 // 9 | 1 if gap > 8 else 1
            for index in range(gap, len(time)):
                key, row, position = time[index], rows[index], index
                while position >= gap and (
                    time[position - gap] > key
                    or (time[position - gap] == key and keys[rows[position - gap]] > keys[row])
                ):
                    time[position], rows[position] = time[position - gap], rows[position - gap]
                    position -= gap
                time[position], rows[position] = key, row


def sort_groups(events: Events, keys: np.ndarray | None = None) -> None:
    """Sort the events of each group in place, by time and then by their rows' uint32 `keys`."""
    keys = np.arange(events.rows.max(initial=0) + 1, dtype=np.uint32) if keys is None else keys
    num_chunks = count_chunks(len(events.rows))
    _sort_groups(num_chunks, num_chunks, events, keys)
