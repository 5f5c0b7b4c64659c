"""The entry points from tables or a store to a `Dataset`: `fit_*` for training, else `load_*`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from khop.data.collection import encode_collection
from khop.data.collection import fit_collection_dataset as fit_collection_dataset
from khop.data.dataset import Dataset
from khop.data.encoding import encode_tables, fit_tables
from khop.data.links import encode_link_tables
from khop.data.links import fit_link_dataset as fit_link_dataset
from khop.data.schema import Schema, get_read_options
from khop.data.store_views import encode_store, fit_store, get_empty_tables
from khop.errors import DataError
from khop.io.table import format_values, locate_column
from khop.options.tables import ColumnOptions, ReadOptions
from khop.tables.columns import list_data_columns
from khop.tables.sources import Data


def fit_node_dataset(
    data: Data, options: ColumnOptions, log: Callable[[str], None], use_features: bool = True
) -> Dataset:
    """Fit a schema and encode `data`. A store is memory-mapped if `use_features` is True."""
    if data.store and use_features:
        # The store's own `unknown_nodes` must not apply to later tables.
        return fit_store(data.store, replace(options, unknown_nodes=None), log)
    return fit_edge_scales(fit_tables(data.load_into_memory(), options, use_features))


def fit_edge_scales(dataset: Dataset, train_mask: np.ndarray | None = None) -> Dataset:
    """Fit the median weight and the largest repeat count, on the edge rows in `train_mask`."""
    edges = dataset.graph.edges.fit_scales(train_mask)
    schema = replace(dataset.schema, edges=edges.schema)
    return replace(dataset, schema=schema, graph=dataset.graph.with_edges(edges))


def load_dataset(
    schema: Schema, data: Data, options: ReadOptions | None, log: Callable[[str], None]
) -> Dataset:
    """Encode new tables with a fitted schema. A store is memory-mapped for a node-level schema."""
    if data.store and schema.level == "node":
        return encode_store(schema, data.store, options, log)
    if data.store:  # Its set of nodes was fixed when it was prepared.
        options = replace(get_read_options(options), unknown_nodes="keep")
    encode = {"node": encode_tables, "pair": encode_link_tables, "graph": encode_collection}
    return encode[schema.level](schema, data.load_into_memory(), options)


def check_labels(dataset: Dataset, data: Data) -> None:
    """Raise `DataError` if the nodes have no label column, or if a label has only one class."""
    schema, tables = dataset.schema, get_empty_tables(data).nodes
    for label in schema.labels:
        label.check_multiple_classes(tables[locate_column(tables, label.name, "for --label")[0]])
    if schema.labels:
        return
    if not tables:
        raise DataError("There is nothing to predict. Give a table of labels with --nodes.")
    excluded = *schema.roles.keys, schema.roles.split
    names = [name for table in tables for name in list_data_columns(table, *excluded)]
    advice = f"Name it with --label: one of {format_values(names, 12)}." if names else "Add one."
    raise tables[0].make_error(f"it is unclear which column to predict. {advice}")
