"""The role of each column of a graph's tables, from options and conventional names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Annotated, Self

from khop.errors import OptionError
from khop.io.table import Table, locate_column, normalize_name
from khop.options.tables import ColumnOptions, LinkColumnOptions, TableOptions
from khop.options.values import to_string_list
from khop.preprocessing.encoders import ENCODER_TYPES
from khop.tables import columns
from khop.tables.columns import find_option_column, find_option_columns, find_required_column
from khop.tables.endpoints import infer_endpoints, resolve_endpoints
from khop.tables.keys import ChunkReader, ForeignKeys, infer_key
from khop.tables.node_types import check_disjoint_endpoints, have_different_types
from khop.tables.sources import Data
from khop.utils.state import Serializable


@dataclass(frozen=True)
class Roles(Serializable):
    source: Annotated[str, "source"]
    target: Annotated[str, "target"]
    has_named_endpoints: Annotated[bool, "ends_are_named"]  # Set by --source or --target.
    weight: Annotated[str | None, "weight"]
    relation: Annotated[str | None, "relation"]
    keys: Annotated[list[str], "keys"]  # One for each node table.
    split: Annotated[str | None, "split"]
    labels: Annotated[list[str], "labels"]
    features: Annotated[list[str], "features"]
    edge_features: Annotated[list[str], "edge_features"]
    expects_split: Annotated[bool, "expects_split"]
    """Whether a column named `split` in a table at prediction time is the split column."""
    endpoint: Annotated[int | None, "side"] = None
    """0 if the node tables describe only source nodes, 1 if only target nodes, else None."""
    has_disjoint_endpoints: Annotated[bool, "has_disjoint_ends"] = False
    """Whether sources and targets are different node types in one id space."""

    @classmethod
    def infer_roles(
        cls,
        data: Data,
        options: ColumnOptions,
        endpoint: int | None = None,
        chunk_readers: Sequence[ChunkReader] = (),
    ) -> Self:
        """Infer the roles. If `data` holds only first chunks, `chunk_readers` read all chunks."""
        edges, nodes, find_columns = data.edges, data.nodes, partial(find_option_columns, options)
        endpoints = infer_endpoints(edges, options)
        weight, relation = (find_option_column(options, n, edges) for n in ("weight", "relation"))
        ignored = set(find_columns("ignore", [*nodes, edges]))
        features, labels, splits = (find_columns(n, nodes) for n in ("features", "label", "split"))
        foreign_keys = endpoints if endpoint is None else [endpoints[endpoint]]
        references = ForeignKeys(edges, foreign_keys, *chunk_readers[:1])
        key_names = find_columns("id", nodes) if nodes else []
        keys = _infer_keys(nodes, references, key_names, {*labels, *splits}, chunk_readers[1:])
        keyed_tables = list(zip(nodes, keys, strict=True))
        non_keys = [name for table, key in keyed_tables for name in table.columns if name != key]
        if splits and splits[0] not in non_keys:
            raise columns.build_role_conflict_error(splits[0], "the id", "the split")
        default_splits = [name for name in non_keys if normalize_name(name) == "split"]
        splits += [name for name in default_splits if name not in {*ignored, *labels}]
        split = next(iter(splits), None)

        is_supervised = isinstance(options, TableOptions)
        if not is_supervised:
            default_labels = (name for name in non_keys if normalize_name(name) == "label")
            ignored |= {split or "", *labels, *default_labels}
            ignored -= set(features) - {split, *labels}
            split, labels = None, []
        reserved = split, *default_splits, *ignored, *labels
        unused = [n for t, k in keyed_tables for n in columns.list_data_columns(t, k, *reserved)]
        if is_supervised and not labels and len(unused) == 1 and not features:
            labels, unused = unused, []
        for name in labels + features:
            if name == split or name not in non_keys or (name in labels and name in features):
                role = "the split" if name == split else "a label" if name in non_keys else "the id"
                second_role = "an input" if name in features else "a label"
                raise columns.build_role_conflict_error(name, role, second_role)
        features = [name for name in features if name not in ignored] if features else unused
        for name in [*labels, *features, *filter(None, [split])] if len(nodes) > 1 else []:
            tables = [t for t, key in keyed_tables if t.find_column(name) not in (None, key)]
            if len(tables) > 1:
                problem = f"{tables[0].name} has it too. Rename or remove one."
                raise tables[1].make_error(problem, name)
        edge_features = find_columns("edge_features", [edges])
        # Without node tables, the edges may be meant for `fit links`, which allows two node types.
        has_one_type = not isinstance(options, LinkColumnOptions) and (nodes or not is_supervised)
        if is_disjoint := bool(has_one_type) and have_different_types(endpoints, nodes, keys):
            check_disjoint_endpoints(edges, endpoints)
        edge_roles = *endpoints, bool(options.source or options.target), weight, relation
        node_roles = keys, split, labels, features
        expects_split = is_supervised and not default_splits
        return cls(*edge_roles, *node_roles, edge_features, expects_split, endpoint, is_disjoint)

    def resolve_columns(self, data: Data) -> Self:
        """Return these roles as spelled in `data`, which may lack the label and split columns."""
        edges, nodes = data.edges, data.nodes
        find_edge_column = partial(find_required_column, [edges])

        def find_optional(name: str | None) -> str | None:
            return next(filter(None, (table.find_column(name) for table in nodes if name)), None)

        # Endpoint columns that were inferred may have other names now.
        fitted_endpoints = edges.find_column(self.source), edges.find_column(self.target)
        sources, targets = [], []
        if self.has_named_endpoints or all(fitted_endpoints):
            sources, targets = [find_edge_column(self.source)], [find_edge_column(self.target)]
        options = {"--weight": self.weight, "--relation": self.relation}
        roles = {edges.find_column(name): "--edge-features" for name in self.edge_features}
        roles |= {edges.find_column(name): option for option, name in options.items() if name}
        # In an older model, an endpoint column may also have another role.
        reserved = {n: option for n, option in roles.items() if n and n not in fitted_endpoints}
        endpoints = resolve_endpoints(edges, sources, targets, reserved=reserved)
        if self.has_disjoint_endpoints:
            check_disjoint_endpoints(edges, endpoints)
        foreign_keys = endpoints if self.endpoint is None else [endpoints[self.endpoint]]
        references = ForeignKeys(edges, foreign_keys)
        excluded = {*map(find_optional, [*self.labels, *self.features, self.split])}
        return replace(
            self,
            source=endpoints[0],
            target=endpoints[1],
            weight=self.weight and find_edge_column(self.weight),
            relation=self.relation and find_edge_column(self.relation),
            keys=_infer_keys(nodes, references, self.keys, excluded, is_fitted=True),
            split=find_optional(self.split) or find_optional("split" * self.expects_split),
            labels=list(filter(None, map(find_optional, self.labels))),
            features=[find_required_column(nodes, name) for name in self.features],
            edge_features=list(map(find_edge_column, self.edge_features)),
        )


def list_stype_overrides(option: Sequence[str] | Mapping[str, str]) -> list[str]:
    """Return `option`, the value of --kind, as COLUMN=KIND strings."""
    if isinstance(option, Mapping):
        return [f"{name}={stype}" for name, stype in option.items()]
    return to_string_list(option)


def parse_stype_overrides(data: Data, option: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Return the semantic type of each column that `option`, the value of --kind, names."""
    overrides = {}
    for name, _, stype in (text.rpartition("=") for text in list_stype_overrides(option)):
        if not name or stype not in ENCODER_TYPES:
            choices = ", ".join(ENCODER_TYPES)
            raise OptionError(f"--kind takes COLUMN=KIND, where KIND is one of {choices}.")
        overrides[locate_column([*data.nodes, data.edges], name, "for --kind")[1]] = stype
    return overrides


def _infer_keys(
    tables: Sequence[Table],
    references: ForeignKeys,
    names: list[str],
    excluded: Collection[str | None],
    chunk_readers: Sequence[ChunkReader] = (),
    *,
    is_fitted: bool = False,
) -> list[str]:
    """Return a key for each of `tables`. `names` come from --id or, if `is_fitted`, a model."""
    keys: list[str] = []
    for table, read_chunks in zip_longest(tables, chunk_readers):
        named = list(filter(None, map(table.find_column, names)))
        indices = columns.find_index_columns(table)
        # Any saved DataFrame has an index column, so infer the key again if a model used that.
        explicit_keys = [name for name in named if not (is_fitted and name in indices)]
        if explicit_keys and not table.key_columns:
            keys.append(explicit_keys[0])
            continue
        preferred = ["id", *named, *(key for key in keys if table.find_column(key) not in indices)]
        keys.append(infer_key(table, references, preferred, excluded, read_chunks))
    return keys
