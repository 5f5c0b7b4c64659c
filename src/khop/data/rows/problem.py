"""What to predict on a database, and the examples that this gives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Self

import numpy as np
import polars as pl

from khop.data.dataset import Examples
from khop.preprocessing.labels import Split
from khop.utils.state import Serializable


@dataclass(frozen=True)
class RowProblem(Serializable):
    """The definition of a task, which is saved with the model."""

    table: Annotated[str, "table"]
    """The entity table. Each example refers to one of its rows."""
    is_forecast: Annotated[bool, "is_forecast"]
    """Whether examples have their own cutoff times. Otherwise they share one, and are split at
    random."""
    query: Annotated[str | None, "query"] = None
    label_delay: Annotated[float | None, "label_delay"] = None
    """The seconds from a cutoff until its label is known, such as a query's window."""
    excluded_columns: Annotated[list[str], "excluded_columns"] = field(default_factory=list)
    """The entity table's label and split columns, which are never features."""
    key_columns: Annotated[list[str], "key_columns"] = field(default_factory=list)
    """The label table's columns that hold the entity's key. Empty without a label table."""
    time_column: Annotated[str | None, "time_column"] = None
    """The column of cutoffs. None if they are the entity table's times, or made by khop."""
    split_column: Annotated[str | None, "split_column"] = None
    top: Annotated[int | None, "top"] = None
    """The number of recommendations per example, for a query with RANK TOP."""


@dataclass(frozen=True, kw_only=True)
class RowExamples(Examples):
    """`index` holds rows of the entity table as int64, and `time` cutoffs as float64 Unix times."""

    index: np.ndarray
    time: np.ndarray
    keys: pl.DataFrame
    """The leading columns of the predictions: the entity's key, and a forecast's cutoff."""
    past_labels: dict[str, np.ndarray] = field(default_factory=dict)
    """By name, a query's value in an earlier window for each example, with NaN if undefined."""
    compute_past_labels: Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]] | None = None
    """Returns `past_labels` for other entities and cutoffs."""
    known_labels: Examples | None = None
    """The labels that may be inputs. Their `time` is when each becomes known, or None if the task
    is not a forecast."""

    def move_cutoffs(self, time: np.ndarray) -> Self:
        """Return the examples with the cutoffs `time`, and with the past labels as of those."""
        past_labels, rows = self.past_labels, np.flatnonzero(time != self.time)
        if self.compute_past_labels and len(rows):
            past_labels = {name: values.copy() for name, values in past_labels.items()}
            for name, values in self.compute_past_labels(self.index[rows], time[rows]).items():
                past_labels[name][rows] = values
        return replace(self, time=time, past_labels=past_labels)

    def select(self, rows: np.ndarray) -> Self:
        """Return the examples with the indices `rows`."""
        split = self.split
        return replace(
            self,
            targets=[target[rows] for target in self.targets],
            split=split and Split(split.train[rows], split.val[rows], split.test[rows]),
            index=self.index[rows],
            time=self.time[rows],
            keys=self.keys[rows],
            past_labels={name: values[rows] for name, values in self.past_labels.items()},
        )
