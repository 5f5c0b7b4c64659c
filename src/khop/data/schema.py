"""The fitted state that encodes new tables in the same way as the training tables."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import numpy as np

from khop.data.graph_data import GRAPH, SOURCE
from khop.options.tables import ReadOptions
from khop.options.values import get_overrides, validate_options
from khop.preprocessing.encoders import TimestampEncoder
from khop.preprocessing.features import TableEncoder
from khop.preprocessing.labels import LabelEncoder
from khop.preprocessing.molecules import FEATURE_VERSION
from khop.tables.database.schema import DatabaseSchema
from khop.tables.graphs.records import RecordVocabulary
from khop.tables.graphs.roles import GraphRoles
from khop.tables.roles import Roles
from khop.utils.state import Serializable

NO_FEATURES = TableEncoder([], [], {})


@dataclass(frozen=True)
class AggregatedValue(Serializable):
    """One number for each row of a table, such as a price or the indicator of a category."""

    name: Annotated[str, "name"]
    column: Annotated[str, "column"]
    output: Annotated[int | None, "output"] = None
    """The index among the outputs of the column's encoder, or None for the unscaled number."""


@dataclass(frozen=True)
class NodeSchema(Serializable):
    """The fitted state of one node type. A collection's roles are in `CollectionSchema`."""

    encoder: Annotated[TableEncoder, "encoder"] = NO_FEATURES
    roles: Annotated[Roles | None, "roles"] = None
    decimal_marks: Annotated[list[str], "decimal_marks"] = field(default_factory=list)
    """The decimal marks that were detected in the training tables."""
    dates: Annotated[list[TimestampEncoder], "dates"] = field(default_factory=list)
    """In a database, the date columns other than the time column. They are inputs only as ages."""
    values: Annotated[list[AggregatedValue], "values"] = field(default_factory=list)


@dataclass(frozen=True)
class EdgeSchema(Serializable):
    """The fitted state of one edge type. The first five fields are column names."""

    source: Annotated[str | None, "source"] = None
    target: Annotated[str | None, "target"] = None
    weight: Annotated[str | None, "weight"] = None
    relation: Annotated[str | None, "relation"] = None
    time: Annotated[str | None, "time"] = None
    encoder: Annotated[TableEncoder, "encoder"] = NO_FEATURES
    is_directed: Annotated[bool, "is_directed"] = False
    relations: Annotated[list[str], "relations"] = field(default_factory=list)
    median_weight: Annotated[float, "median_weight"] = 1.0
    max_count: Annotated[int, "max_count"] = 1
    """The largest number of rows that list one edge. Above 1, that count is a model input."""
    dislike_threshold: Annotated[float | None, "dislike_threshold"] = None
    """If the weights are ratings, a row with a lower rating is a dislike and not a link."""
    date_order: Annotated[str | None, "date_order"] = None
    converts_time_zones: Annotated[bool, "converts_time_zones"] = True
    """False for older models, which ignore time zone abbreviations."""

    def scale_weights(self, weight: np.ndarray | None) -> np.ndarray | None:
        """Divide `weight` by `median_weight`, to match the weight 1 of an added self-loop."""
        if weight is None:
            return None
        return (weight.astype(float) / self.median_weight).clip(max=1e12).astype(np.float32)


@dataclass(frozen=True)
class CollectionSchema(Serializable):
    """The additional state for a collection of graphs, molecules or records."""

    roles: Annotated[GraphRoles, "roles"]
    decimal_marks: Annotated[list[str], "decimal_marks"]
    code: Annotated[str | None, "code"] = None
    """The column of the records' codes, which may have been inferred."""
    vocabulary: Annotated[RecordVocabulary | None, "vocabulary"] = None
    molecule_version: Annotated[int, "molecule_version"] = FEATURE_VERSION

    @property
    def smiles(self) -> str | None:
        return self.roles.smiles

    @property
    def node_type(self) -> str | None:
        return self.roles.node_type

    @property
    def has_edge_table(self) -> bool:
        return bool(self.roles.endpoints)

    @property
    def are_records(self) -> bool:
        return self.roles.are_records


@dataclass(frozen=True)
class Schema(Serializable):
    level: Annotated[Literal["node", "pair", "graph", "row"], "level"]
    """The prediction level: each example is a node, a node pair, a graph or a database row."""
    node_types: Annotated[dict[str, NodeSchema], "node_types"]
    edges: Annotated[EdgeSchema, "edges"]
    read_options: Annotated[ReadOptions, "read_options"]
    labels: Annotated[list[LabelEncoder], "labels"] = field(default_factory=list)
    collection: Annotated[CollectionSchema | None, "collection"] = None
    database: Annotated[DatabaseSchema | None, "database"] = None

    @property
    def roles(self) -> Roles:
        """The column roles of the first node type. A collection has `collection.roles` instead."""
        roles = next(iter(self.node_types.values())).roles
        assert roles
        return roles

    @property
    def node_encoder(self) -> TableEncoder:
        """An encoder for the columns of all node types, excluding graph-level features."""
        encoders = [nodes.encoder for name, nodes in self.node_types.items() if name != GRAPH]
        columns = [column for encoder in encoders for column in encoder.encoders]
        dropped = {name: reason for e in encoders for name, reason in e.dropped_columns.items()}
        return replace(encoders[0], encoders=columns, dropped_columns=dropped)

    @property
    def has_node_features(self) -> bool:
        return bool(self.node_encoder.encoders)

    @property
    def has_features(self) -> bool:
        return self.has_node_features or bool(self.edges.encoder.encoders)

    @property
    def is_bipartite(self) -> bool:
        return SOURCE in self.node_types

    def resolve_read_options(self, options: ReadOptions | None) -> ReadOptions:
        """Return the saved read options, overridden by those that are set in `options`."""
        return replace(self.read_options, **get_overrides(get_read_options(options), ReadOptions))


def get_read_options(options: ReadOptions | None) -> ReadOptions:
    """Validate `options`, which may be of a subclass, and keep the read options alone."""
    return ReadOptions(**get_overrides(validate_options(options or ReadOptions()), ReadOptions))
