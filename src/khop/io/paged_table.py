"""A result table that is computed lazily, one page of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

PAGE_CELLS = 1 << 22


@dataclass(frozen=True)
class PagedTable:
    """Iterating over it yields the pages in order. An empty table yields one empty page."""

    num_rows: int
    get_page: Callable[[slice], pl.DataFrame]
    width: int = 1

    @classmethod
    def from_frame(cls, table: "pl.DataFrame | PagedTable") -> "PagedTable":
        return table if isinstance(table, PagedTable) else cls(len(table), table.__getitem__)

    def __len__(self) -> int:
        return self.num_rows

    def __iter__(self) -> Iterator[pl.DataFrame]:
        page_size = max(1, PAGE_CELLS // self.width)
        for start in range(0, max(self.num_rows, 1), page_size):
            yield self.get_page(slice(start, start + page_size))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the computed rows instead of the function that computes them."""
        return PagedTable.from_frame, (self.collect(),)

    def collect(self) -> pl.DataFrame:
        return pl.concat(self)
