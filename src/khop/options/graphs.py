"""The options of `khop fit graphs` and `GraphPredictor`."""

from collections.abc import Sequence
from dataclasses import dataclass

from khop.options.tables import TableOptions
from khop.options.training import LayerOptions, MetricOptions, RunOptions
from khop.options.values import number_field


@dataclass(kw_only=True)
class GraphColumnOptions(TableOptions):
    """Column roles for graph prediction, where labels and split are in the graph table."""

    smiles: str | None = None
    """The column of SMILES strings. Default, if there is no other table: `smiles`, else the only
    column that contains SMILES."""

    graph_id: str | None = None
    """The graph id column, in every table. Default: `graph_id`, else the first column that --graphs
    shares with the other tables."""

    id: str | None = None
    """The node table's id column, or the column that identifies molecules in the output."""

    features: Sequence[str] = ()
    """A feature column; repeatable. Default: all other columns of the node table, and none of the
    graph table."""

    scaffold_split: bool = False
    """Split molecules 80/10/10 by Bemis-Murcko scaffold."""

    node_type: str | None = None
    """The node table's column of node types, such as diagnosis and treatment."""

    code: str | None = None
    """The node table's column of codes or items, whose co-occurrence is GCT's prior. Default: one
    named like `code` or `item`, else the only categorical or integer column."""

    attend: Sequence[str] = ()
    """TYPE:TYPE, two node types that may attend to each other in GCT; repeatable. With --directed,
    only the first attends to the second. Default: all."""


@dataclass(kw_only=True)
class GraphModelOptions(LayerOptions):
    model: str = "auto"
    """The layer type, such as gin, gcn or gatv2. `auto` builds an ensemble. Without edges:
    `transformer`, `gct` or `mlp`."""

    structure: bool | None = None
    """Add each node's degree and random-walk return probabilities to its features."""

    batch_size: int | None = number_field(1)
    """Graphs per mini-batch."""

    prior_weight: float | None = number_field(0)
    """Weight of GCT's regularizer, which keeps attention close to the previous layer's."""


@dataclass(kw_only=True)
class GraphOptions(RunOptions, MetricOptions, GraphModelOptions, GraphColumnOptions):
    pass
