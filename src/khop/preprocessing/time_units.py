"""Unit inference for dates and durations that were saved as plain numbers."""

from collections.abc import Sequence

import numpy as np

from khop.preprocessing.column import Column
from khop.preprocessing.dates import DAY, UNIT_SECONDS, YEAR

SERIAL_DAYS = "spreadsheet serial days"
# Seconds since 1970 are `scale * value + offset`.
DATE_UNITS = {SERIAL_DAYS: (DAY, -25_569 * DAY)} | {
    f"{unit} since 1970": (UNIT_SECONDS[unit], 0)
    for unit in ("days", "seconds", "milliseconds", "microseconds", "nanoseconds")
}
# The units that pandas' to_excel and to_json write.
FORMAT_DATE_UNIT = {"workbook": SERIAL_DAYS, "json": "milliseconds since 1970"}
FORMAT_DURATION_SECONDS = {"workbook": DAY, "json": 1e-3}
MAX_DATE_DISTANCE = 20 * YEAR  # The maximum distance from the range of the training dates.
MAX_LOG_RATIO = np.log(20)  # For new and training medians. Time units differ by a larger factor.


def convert_numeric_dates(column: Column, quantiles: Sequence[float]) -> np.ndarray:
    """Convert `column` to Unix seconds, in the unit that puts it near the training `quantiles`."""
    values = column.to_numbers()
    rows = np.flatnonzero(~np.isnan(values))
    candidates = {unit: values * scale + offset for unit, (scale, offset) in DATE_UNITS.items()}
    low, high = quantiles[0] - MAX_DATE_DISTANCE, quantiles[-1] + MAX_DATE_DISTANCE
    units = [unit for unit in candidates if low <= np.median(candidates[unit][rows]) <= high]
    # A unit that is too small maps any number to the first months of 1970.
    plausible = [unit for unit in units if np.abs(candidates[unit][rows]).max() >= YEAR]
    unit = FORMAT_DATE_UNIT.get(column.table.file_format, "")
    if unit not in (plausible if len(units) > 1 else units):
        if len(units := plausible) != 1:
            cause = f"could be {' or '.join(units)}" if units else "is not near the training dates"
            remedy = "Write it as 2024-01-31."
            column.reject_rows(rows, f"{cause}: the column held dates in training. {remedy}")
        unit = units[0]
    return candidates[unit].round(3)


def convert_numeric_durations(column: Column, quantiles: Sequence[float]) -> np.ndarray:
    """Convert the plain numbers of `column`, which held durations in training, to seconds."""
    values = column.to_numbers()
    scale = FORMAT_DURATION_SECONDS.get(column.table.file_format, 1)
    is_seconds = (ratio := _compute_log_ratio(values, quantiles)) <= MAX_LOG_RATIO
    # A workbook or a JSON file may also hold seconds that the user has computed.
    if scale != 1 and (not is_seconds or _compute_log_ratio(values * scale, quantiles) <= ratio):
        return (values * scale).round(6)
    if not is_seconds:
        cause = "has no unit, and the column held durations in training."
        remedy = "Write it as '1 days 02:30:00' or 'P1DT2H30M'."
        column.reject_rows(~np.isnan(values), f"{cause} {remedy}")
    return values


def check_trained_on_seconds(column: Column, quantiles: Sequence[float]) -> None:
    """Raise unless the training `quantiles` match the durations of `column` in seconds."""
    if _compute_log_ratio(column.to_numbers(), quantiles) > MAX_LOG_RATIO:
        span = f"from {quantiles[0]:g} to {quantiles[-1]:g}"
        cause = f"it holds durations, but held plain numbers {span} in training."
        raise column.make_error(f"{cause} Convert the durations to the training unit.")


def _compute_log_ratio(values: np.ndarray, quantiles: Sequence[float]) -> float:
    """Return the absolute log ratio of the median nonzero magnitudes of the two arguments."""
    new, old = (array[array > 0] for array in (np.abs(values), np.abs(quantiles)))
    return abs(float(np.log(np.median(new) / np.median(old)))) if len(new) and len(old) else 0.0
