"""The sections of a report. Each class names the macro that renders it in `report.html`.

Charts are inline SVG. A plotting library is slow to import, and its colours would not follow the
reader's light or dark theme.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

LEFT, TOP, RIGHT, BOTTOM = 52, 10, 388, 236  # The plot area within the 400 × 280 view box.


def format_number(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 10 else f"{value:.4g}"


@dataclass(frozen=True)
class Section:
    MACRO: ClassVar[str]
    IS_WIDE: ClassVar[bool] = False  # A wide section follows the two columns.
    title: str
    caption: str

    @property
    def height(self) -> int:
        """The approximate height in lines of text."""
        return 4 + len(getattr(self, "rows", range(14)))


@dataclass(frozen=True)
class BarChart(Section):
    MACRO = "bar_chart"
    values: dict[str, float]
    num_highlighted: int | None = None
    """The number of leading bars to highlight. Default: all."""

    @property
    def rows(self) -> list[tuple[str, str, float]]:
        """A list of each bar's name, formatted value, and length in percent."""
        maximum = max(self.values.values(), default=0)
        return [
            (name, format_number(value), round(100 * value / maximum, 1) if value > 0 else 0)
            for name, value in self.values.items()
        ]


@dataclass(frozen=True)
class TableSection(Section):
    MACRO = "table"
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Heatmap(Section):
    MACRO = "heatmap"
    names: Sequence[str]
    counts: np.ndarray

    @property
    def rows(self) -> list[tuple[str, list[tuple[int, int]]]]:
        """A list of each row's name and cells. A cell is a count and its percentage of the row."""
        percentages = 100 * self.counts // self.counts.sum(1, keepdims=True).clip(1)
        return list(zip(self.names, np.dstack([self.counts, percentages]).tolist(), strict=True))


@dataclass(frozen=True)
class ImageGallery(Section):
    MACRO = "image_gallery"
    items: Sequence[tuple[str, Sequence[str]]]
    """Each item is a base64-encoded SVG image and the lines of its caption."""


@dataclass(frozen=True)
class Series:
    name: str
    x: Any
    y: Any
    style: str = "dots"  # Or "line", "marked" (a line with markers), "guide" (a dashed line).

    @property
    def finite_points(self) -> np.ndarray:
        points = np.array([self.x, self.y], float)
        return points[:, np.isfinite(points).all(0)]


@dataclass(frozen=True)
class Chart(Section):
    MACRO = "xy_chart"
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""

    @cached_property
    def axes(self) -> tuple["ChartAxis", "ChartAxis"]:
        x, y = np.hstack([np.empty((2, 0)), *(series.finite_points for series in self.series)])
        return ChartAxis(x, LEFT, RIGHT), ChartAxis(y, BOTTOM, TOP)

    def to_pixels(self, series: Series) -> list[tuple[float, float]]:
        (x_axis, y_axis), (x, y) = self.axes, series.finite_points
        return list(zip(x_axis.to_pixels(x), y_axis.to_pixels(y), strict=True))


class ChartAxis:
    """A linear map from data values to pixel coordinates, with ticks at round values."""

    def __init__(self, values: np.ndarray, start_pixel: int, end_pixel: int) -> None:
        low, high = (values.min(), values.max()) if values.size else (0.0, 1.0)
        span = max(high - low, 1e-4 * abs(high)) or 1.0
        unit = 10.0 ** math.floor(math.log10(span / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
        first_index = math.floor(low / step)
        ticks = step * np.arange(first_index, max(math.ceil(high / step), first_index + 1) + 1)
        self._limits, self._pixel_limits = ticks[[0, -1]], (start_pixel, end_pixel)
        self.ticks = list(zip(self.to_pixels(ticks), (f"{x:.6g}" for x in ticks), strict=True))

    def to_pixels(self, values: np.ndarray) -> list[float]:
        return np.interp(values, self._limits, self._pixel_limits).round(1).tolist()


@dataclass(frozen=True)
class Report:
    title: str
    summary: list[str]
    sections: list[Section]
    notes: list[str] = field(default_factory=list)
    command: str = ""

    @property
    def columns(self) -> list[list[Section]]:
        """The narrow sections in order, divided into two columns of about equal height."""
        sections = [section for section in self.sections if not section.IS_WIDE]
        heights = np.cumsum([0, *(section.height for section in sections)])
        index = max(1, int(np.abs(2 * heights - heights[-1]).argmin()))
        return [column for column in (sections[:index], sections[index:]) if column]
