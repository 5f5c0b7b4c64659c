"""The keys and time columns of a database."""

from dataclasses import dataclass, field
from typing import Annotated

from khop.utils.state import Serializable


@dataclass(frozen=True)
class ForeignKey(Serializable):
    columns: Annotated[list[str], "columns"]
    table: Annotated[str, "table"]
    referenced_columns: Annotated[list[str], "referenced_columns"]

    @property
    def name(self) -> str:
        """The name of the edge type, which is unique within the child table."""
        return "+".join(self.columns)


@dataclass(frozen=True)
class TableSchema(Serializable):
    primary_key: Annotated[list[str], "primary_key"] = field(default_factory=list)
    time_column: Annotated[str | None, "time_column"] = None
    foreign_keys: Annotated[list[ForeignKey], "foreign_keys"] = field(default_factory=list)
    event_key: Annotated[str | None, "event_key"] = None
    """In a table without a time column, the foreign key whose parent is nearly always the latest.
    It dates a row even if the time of another parent is unknown."""

    @property
    def key_columns(self) -> list[str]:
        foreign = (column for key in self.foreign_keys for column in key.columns)
        return list(dict.fromkeys([*self.primary_key, *foreign]))


@dataclass(frozen=True)
class DatabaseSchema(Serializable):
    tables: Annotated[dict[str, TableSchema], "tables"]
