"""The options of `khop fit rows` and `RowPredictor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from khop.options.tables import ReadOptions
from khop.options.training import MetricOptions, RunOptions, SamplingOptions
from khop.options.values import number_field


@dataclass(kw_only=True)
class RowTaskOptions(ReadOptions):
    """What to predict: --query, --labels, or --table with --label."""

    query: str | None = None
    """A predictive query, as in "PREDICT COUNT(orders.*, 0, 90, days) = 0 FOR EACH
    customers.customer_id"."""

    table: str | None = None
    """The table whose rows are predicted. Default: the one that has the --label column, or whose
    key is in --labels."""

    label: Sequence[str] = ()
    """The label column of --table or --labels; repeatable. An empty value means unlabelled."""

    split: str | None = None
    """A column of train, val and test. Default: `split`, else a split by time or at random."""

    time: str | None = None
    """The column of cutoff times in --labels or --table. An example sees no later row."""

    at: str | None = None
    """With --table, one cutoff time for all rows, such as the day before the labels' period."""

    label_delay: str | None = None
    """The time from a cutoff until its label is known, as in "90 days". Earlier labels are then
    inputs. A query's window sets it."""

    task: Literal["classify", "multilabel", "regress"] | None = None
    """The task type. Default: inferred from the labels."""

    ignore: Sequence[str] = ()
    """A TABLE or TABLE.COLUMN to exclude from the inputs; repeatable."""

    keep: Sequence[str] = ()
    """A TABLE.COLUMN to use although it appears to contain the future; repeatable."""

    kind: Sequence[str] = ()
    """TABLE.COLUMN=KIND, to override an inferred type, as in shops.zip=category; repeatable."""


@dataclass(kw_only=True)
class RowModelOptions(SamplingOptions):
    model: str = "auto"
    """`sage`, `transformer` or `appnp` for one graph network, `mlp` for a network without message
    passing, or `boosting` for trees. `auto` builds an ensemble."""
    aggregates: bool | None = None
    """Give a network the point-in-time aggregates as inputs."""
    hidden: int | None = number_field(1, 16_385)
    """Number of hidden channels."""
    depth: int | None = number_field(1, 5)
    """Number of message passing layers, which equals the number of foreign keys followed."""
    heads: int | None = number_field(1, 257)
    """Number of attention heads, among which the hidden channels are divided."""
    dropout: float | None = number_field(0, 1)
    """Dropout probability."""
    weight_decay: float | None = number_field(0)
    """Weight of the L2 penalty."""
    lr: float | None = number_field(1e-9, 1000)
    """Adam's learning rate."""
    epochs: int | None = number_field(1)
    """Number of epochs; the best state is kept. Default: set by --effort and early stopping."""


@dataclass(kw_only=True)
class RowOptions(RunOptions, MetricOptions, RowModelOptions, RowTaskOptions):
    pass
