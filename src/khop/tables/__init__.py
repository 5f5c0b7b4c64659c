"""The input tables: the role of each column, the joins on ids, and the on-disk store."""

from khop.tables.sources import Data

__all__ = ["Data"]
