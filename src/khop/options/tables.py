"""Options for parsing tables and assigning column roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

READ_OPTION_KEYS = "unknown_nodes", "decimal", "dates"


@dataclass(kw_only=True)
class ReadOptions:
    """Options that resolve ambiguous input. They are also accepted at prediction time."""

    unknown_nodes: Literal["keep", "drop"] | None = None
    """Keep nodes that occur only in the edge table, or drop their edges. Default: an error if the
    node table has features."""

    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, for ambiguous numbers such as 1,234."""

    dates: Literal["day-first", "month-first"] | None = None
    """The field order, for ambiguous dates such as 01/02/2024."""

    def to_state(self) -> dict[str, Any]:
        """Return the fields of `ReadOptions`, without those of subclasses."""
        return {key: getattr(self, key) for key in READ_OPTION_KEYS}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "ReadOptions":
        return ReadOptions(**{key: state.get(key) for key in READ_OPTION_KEYS})


@dataclass(kw_only=True)
class ColumnOptions(ReadOptions):
    """Column roles, which are saved with the model."""

    source: str | None = None
    """The source node column. Default: one with a conventional name, else the first that is not a
    row index and has no other role."""

    target: str | None = None
    """The target node column. Default: one with a conventional name, else the next column."""

    id: str | None = None
    """The node table's id column. Default: `id`, else the column that contains the edges' ids."""

    label: Sequence[str] = ()
    """The label column; repeatable. An empty value means unlabelled. Default: the only other
    column, if there is just one. `embed` excludes it, and any column named `label`."""

    split: str | None = None
    """A column of train, val and test. Default: `split`, else a seeded 60/20/20 split."""

    features: Sequence[str] = ()
    """A feature column; repeatable. Default: all other node columns, except row indices."""

    ignore: Sequence[str] = ()
    """A column to exclude; repeatable."""

    kind: Sequence[str] = ()
    """COLUMN=KIND, to override the inferred column type, as in zip=category; repeatable."""

    weight: str | None = None
    """The column of edge weights."""

    relation: str | None = None
    """The column of edge types."""

    edge_features: Sequence[str] = ()
    """A feature column of the edge table; repeatable."""

    directed: bool | None = None
    """Aggregate incoming and outgoing neighbours separately. Default: edges are undirected."""


@dataclass(kw_only=True)
class TableOptions(ColumnOptions):
    """Column roles for supervised tasks."""

    task: Literal["classify", "multilabel", "regress"] | None = None
    """The task type. Default: inferred from the labels."""


@dataclass(kw_only=True)
class LinkColumnOptions(ColumnOptions):
    split: str | None = None
    """A column of train, val and test in the edge table. Default: `split`, else 85/5/10."""

    time: str | None = None
    """The timestamp column, as dates or numbers. The latest links form the val and test splits."""

    bipartite: bool | None = None
    """Sources and targets have separate id spaces, so user 7 is not item 7. Default: on if either
    has a node table, or the columns name different entities, like customer_id and product_id."""
