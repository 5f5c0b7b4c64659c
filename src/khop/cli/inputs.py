"""The input paths that each command accepts."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import khop

if TYPE_CHECKING:
    from khop.tables import Data


@dataclass(kw_only=True)
class ReadArguments:
    """The fields of this class and of its subclasses are keyword arguments of `khop.read`."""

    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as cp1251. Default: Windows-1252."""

    @property
    def paths(self) -> list[Path]:
        values = *vars(self).values(), *vars(self).get("nodes", ())
        return [value for value in values if isinstance(value, Path)]

    def read(self) -> "Data":
        return khop.read(**vars(self))


@dataclass(kw_only=True)
class InputArguments(ReadArguments):
    edges: Path | None = None
    """The edge table, with one row per edge."""
    nodes: tuple[Path, ...] = ()
    """A node table, with one row per node; repeatable. Several are joined on the id."""


@dataclass(kw_only=True)
class StoreArguments(ReadArguments):
    store: Path | None = None
    """A directory written by `khop prepare`, instead of the tables."""


@dataclass(kw_only=True)
class DatabaseArguments(StoreArguments):
    database: str | None = field(default=None, repr=False)  # A URL may contain a password.
    """A directory of tables, a workbook, a SQLite or DuckDB file, or a PostgreSQL URL."""
    schema: Path | None = None
    """A JSON file of keys and time columns, as `khop inspect --database --json` prints."""

    @property
    def paths(self) -> list[Path]:
        # An output may be inside a directory of tables, whose files `Data.paths` lists.
        is_file = self.database and os.path.isfile(self.database)  # noqa: PTH113  (A URL may be too long.)
        return [*super().paths, *([Path(self.database or "")] if is_file else [])]


@dataclass(kw_only=True)
class DatabaseInputArguments(DatabaseArguments):
    labels: Path | None = None
    """A table of examples for a database: an entity's key, a time, and a label."""


@dataclass(kw_only=True)
class NodeInputArguments(StoreArguments, InputArguments):
    pass


@dataclass(kw_only=True)
class InspectInputArguments(DatabaseArguments, InputArguments):
    pass


@dataclass(kw_only=True)
class LinkInputArguments(NodeInputArguments):
    source_nodes: Path | None = None
    """With --bipartite, the table of source nodes, such as users."""
    target_nodes: Path | None = None
    """With --bipartite, the table of target nodes, such as items."""
    val_edges: Path | None = None
    """Validation links, with the columns of --edges."""
    test_edges: Path | None = None
    """Test links, with the columns of --edges."""


@dataclass(kw_only=True)
class GraphInputArguments(InputArguments):
    graphs: Path
    """The graph table, with one row per graph, molecule or record."""


@dataclass(kw_only=True)
class AnyInputArguments(DatabaseInputArguments, LinkInputArguments):
    """Commands that load a trained model accept the input paths of every task."""

    graphs: Path | None = None
    """The graph table, with one row per graph, molecule or record."""
