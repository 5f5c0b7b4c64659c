"""The options of `khop fit nodes` and `NodePredictor`."""

from dataclasses import dataclass

from khop.options.tables import TableOptions
from khop.options.training import MetricOptions, ModelOptions, RunOptions


@dataclass(kw_only=True)
class NodeOptions(MetricOptions, RunOptions, ModelOptions, TableOptions):
    pass
