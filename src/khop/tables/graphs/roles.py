"""The role of each column in the tables of graphs, nodes and edges."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Self

import polars as pl

from khop.errors import DataError, OptionError
from khop.io.table import NO_ROWS_MESSAGE, Table, format_values, locate_column, normalize_name
from khop.io.text import to_text
from khop.options.graphs import GraphColumnOptions
from khop.options.values import format_flag
from khop.preprocessing.molecules import find_smiles_columns
from khop.tables import columns
from khop.tables.columns import find_option_column, find_option_columns, list_data_columns
from khop.tables.endpoints import infer_endpoints
from khop.tables.keys import ForeignKeys, infer_key
from khop.tables.node_types import is_id_name
from khop.tables.sources import Data
from khop.utils.state import Serializable

CODE_NAME = re.compile(r"code|(item|product|sku|article|diagnosis|drug|procedure) ?(id|code)?")


@dataclass(frozen=True)
class GraphRoles(Serializable):
    """The column roles of a collection, with names as spelled in the training tables."""

    key: Annotated[str, "key"]  # The graph id column of the table of graphs.
    smiles: Annotated[str | None, "smiles"]
    split: Annotated[str | None, "split"]
    labels: Annotated[list[str], "labels"]
    features: Annotated[list[str], "features"]
    has_nodes: Annotated[bool, "has_nodes"] = False
    id: Annotated[str | None, "id"] = None
    node_features: Annotated[list[str], "node_features"] = field(default_factory=list)
    node_type: Annotated[str | None, "node_type"] = None
    code: Annotated[str | None, "code"] = None
    endpoints: Annotated[list[str], "ends"] = field(default_factory=list)
    weight: Annotated[str | None, "weight"] = None
    relation: Annotated[str | None, "relation"] = None
    edge_features: Annotated[list[str], "edge_features"] = field(default_factory=list)
    child_key: Annotated[str | None, "member_key"] = None
    """The graph id column of the node and edge tables, if its name is not `key`."""

    @property
    def foreign_key(self) -> str:
        return self.child_key or self.key

    @property
    def are_records(self) -> bool:
        return not (self.smiles or self.endpoints)

    @classmethod
    def infer_roles(cls, data: Data, options: GraphColumnOptions) -> Self:
        graphs, nodes, edges = get_collection_tables(data)
        find_column = partial(find_option_column, options, table=graphs)
        present = [table for table in (graphs, nodes, edges) if table]
        ignored = {normalize_name(name) for name in find_option_columns(options, "ignore", present)}
        smiles = find_column("smiles")
        smiles = smiles or (None if nodes or edges else _infer_smiles_column(graphs))
        _check_option_combinations(options, smiles, nodes, edges)
        labels = find_option_columns(options, "label", [graphs])
        if smiles:
            key, child_key = find_column("graph_id") or find_column("id") or smiles, None
        else:
            key, child_key = _infer_graph_keys(graphs, present[1:], options, labels)

        split = find_column("split")
        if not split and "split" not in {*ignored, *map(normalize_name, labels)}:
            split = graphs.find_column("split")
        # A name that both tables have refers to the node table's column.
        inputs = find_option_columns(options, "features", [t for t in (nodes, graphs) if t])
        inputs = [name for name in inputs if normalize_name(name) not in ignored]
        features = [name for name in inputs if not (nodes and nodes.find_column(name))]
        others = list_data_columns(graphs, key, smiles, split, *features)
        others = [name for name in others if normalize_name(name) not in {*ignored, "split"}]
        labels = labels or [_infer_label(graphs, others)]
        assigned = {key: "the id", smiles: "the molecules", split: "the split"}
        _check_single_role(labels, "a label", assigned)
        assigned |= dict.fromkeys(labels, "a label")
        _check_single_role(inputs, "an input", assigned)

        roles = cls(key, smiles, split, labels, features, child_key=child_key)
        if edges:
            edge_features = find_option_columns(options, "edge_features", [edges])
            _check_single_role(edge_features, "an input", assigned)
            roles = replace(
                roles,
                endpoints=list(infer_endpoints(edges.drop_columns(roles.foreign_key), options)),
                weight=find_option_column(options, "weight", edges),
                relation=find_option_column(options, "relation", edges),
                edge_features=edge_features,
            )
        if nodes:
            reserved = {*ignored, "split", *(normalize_name(name) for name in assigned if name)}
            inputs = [name for name in inputs if nodes.find_column(name)]
            roles = roles._add_node_roles(data, options, reserved, inputs)
        return roles

    def _add_node_roles(
        self, data: Data, options: GraphColumnOptions, reserved: set[str], inputs: list[str]
    ) -> Self:
        nodes, edges = data.nodes[0], data.tables.get("edges")
        locate_column([nodes], self.foreign_key, "to say which graph a node is in (--graph-id)")
        others = nodes.drop_columns(self.foreign_key)
        node_type, code = (find_option_column(options, n, others) for n in ("node_type", "code"))
        key = find_option_column(options, "id", others) or _find_named_key(nodes, self.foreign_key)
        if edges and not key:
            key = _infer_node_key(nodes, edges, self)
        unused = [n for n in list_data_columns(others, key) if normalize_name(n) not in reserved]
        if self.are_records and not code:
            usable = [name for name in inputs or unused if name != node_type]
            code = _find_code_column(nodes, usable or ([key] if key and not options.id else []))
        features = list(dict.fromkeys([*(inputs or unused), *filter(None, [node_type, code])]))
        roles = replace(self, has_nodes=True, id=key)
        return replace(roles, node_features=features, node_type=node_type, code=code)

    def resolve_columns(self, data: Data) -> Self:
        """Return these roles for `data`, which must have the same tables as the training data."""
        graphs, nodes, edges = get_collection_tables(data)
        inputs = ("nodes", nodes, self.has_nodes), ("edges", edges, self.endpoints)
        for option, table, expected in inputs:
            if bool(table) != bool(expected):
                advice = ("with", "Give it") if expected else ("without", "Omit it")
                raise DataError(f"This model was fitted {advice[0]} --{option}. {advice[1]} here.")
        if not self.smiles:
            return self
        smiles = _resolve_smiles_column(graphs, self.smiles)
        names = [] if self.key == self.smiles else [self.key, "id", "name"]
        return replace(self, smiles=smiles, key=columns.find_first_column(graphs, *names) or smiles)


def _infer_smiles_column(graphs: Table) -> str:
    names = find_smiles_columns(graphs)
    if len(names) > 1:
        problem = f"columns {format_values(names)} all hold SMILES. Choose one with --smiles."
        raise graphs.make_error(problem)
    if not names:
        raise graphs.make_error(
            f"none of its columns, {format_values(graphs.columns, 12)}, holds SMILES. Name the "
            "column of molecules with --smiles, or give the graphs with --nodes or --edges."
        )
    return names[0]


def _resolve_smiles_column(graphs: Table, fitted_name: str) -> str:
    """Find the SMILES column by `fitted_name`, or by content if that is absent or a position."""
    named = graphs.find_column(fitted_name)
    if named and not fitted_name.isdecimal():
        return named
    names = find_smiles_columns(graphs)
    if resolved := names[0] if len(names) == 1 else named:
        return resolved
    cause = f"columns {format_values(names)} all hold" if names else "no column holds"
    problem = f"there is no column {fitted_name!r}, and {cause} SMILES. Rename or add one."
    raise graphs.make_error(problem)


def _infer_label(graphs: Table, unused: list[str]) -> str:
    """Return the only column in `unused` that is not an identifier, or raise."""

    def is_identifier(name: str) -> bool:
        has_id_name = is_id_name(name) or normalize_name(name) == "name"
        return has_id_name and graphs.frame[name].n_unique() > 0.9 * graphs.frame.height

    candidates = [name for name in unused if not is_identifier(name)]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        advice = f"Name it with --label: one of {format_values(unused, 12)}."
        raise graphs.make_error(f"it is unclear which column to predict. {advice}")
    raise graphs.make_error(
        f"it has no label column to learn from, only {format_values(graphs.columns, 12)}. "
        "Add a column with the value to predict for each row, and name it with --label."
    )


def _infer_graph_keys(
    graphs: Table, children: list[Table], options: GraphColumnOptions, labels: list[str]
) -> tuple[str, str | None]:
    """Return `GraphRoles.key` and `child_key`. `children` are the node and edge tables."""
    name = [*find_option_columns(options, "graph_id", [graphs, *children]), "graph_id"][0]
    if key := graphs.find_column(name):
        return key, None
    if child_key := children[0].find_column(name):
        references = ForeignKeys(children[0], [child_key])
        return infer_key(graphs, references, excluded=labels), child_key
    shared = list(filter(children[0].find_column, list_data_columns(graphs, *labels)))
    if not shared:
        raise children[0].make_error(
            f"it shares no id column with {graphs.name} to say which graph each row belongs to. "
            "Name its column of graph ids with --graph-id."
        )
    return shared[0], None


def _find_named_key(nodes: Table, foreign_key: str) -> str | None:
    """Return the `id` or `node_id` column, preferring one that is unique within each graph."""
    graph_column = nodes.find_column(foreign_key)
    names = [n for n in map(nodes.find_column, ("id", "node_id")) if n and n != graph_column]
    if len(names) == 2 and graph_column:
        return max(names, key=lambda name: _is_unique_per_graph(nodes, name, graph_column))
    return next(iter(names), None)


def _is_unique_per_graph(nodes: Table, column: str, foreign_key: str) -> bool:
    graph_ids = nodes.frame[nodes.find_column(foreign_key) or ""]
    return pl.DataFrame([graph_ids, to_text(nodes.frame[column])]).is_unique().all()


def _infer_node_key(nodes: Table, edges: Table, roles: GraphRoles) -> str:
    """Return the column of `nodes` that the endpoints of `edges` refer to."""
    others = nodes.drop_columns(roles.foreign_key)
    if not others.columns:
        raise nodes.make_error("it has no column of node ids for the edges to name. Add one.")
    references = ForeignKeys(edges, roles.endpoints)
    first = next(iter(list_data_columns(others)), others.columns[0])
    if edges.find_column(roles.foreign_key):  # Ids need to be unique only within a graph.
        is_found = references.sample.is_in(to_text(nodes.frame[first]).unique().implode())
        is_referenced = 2 * is_found.sum() > len(is_found)
        if is_referenced and _is_unique_per_graph(nodes, first, roles.foreign_key):
            return first
    return infer_key(others, references)


def _find_code_column(nodes: Table, names: list[str]) -> str | None:
    """Return the column in `names` that holds each record item's code, even if it is numeric."""
    if named := [name for name in names if CODE_NAME.fullmatch(normalize_name(name))]:
        return nodes.find_column("code") if nodes.find_column("code") in named else named[0]
    if len(names) != 1:
        return None
    values = to_text(nodes.frame[names[0]]).drop_nulls()
    has_decimals = values.str.contains(r"^[-+]?\d*[.,]\d").any()
    return names[0] if not has_decimals and values.n_unique() < len(values) / 2 else None


def get_collection_tables(data: Data) -> tuple[Table, Table | None, Table | None]:
    """Return the graph table, the node table and the edge table of `data`."""
    if "graphs" not in data.tables:
        raise DataError("There is no table of graphs, molecules or records. Pass --graphs.")
    if len(data.nodes) > 1:
        raise OptionError("Graphs take one table of nodes. Join those given with --nodes into one.")
    graphs = data.tables["graphs"]
    if not graphs.frame.height:
        raise graphs.make_error(NO_ROWS_MESSAGE)
    return graphs, next(iter(data.nodes), None), data.tables.get("edges")


def _check_option_combinations(
    options: GraphColumnOptions, smiles: str | None, nodes: Table | None, edges: Table | None
) -> None:
    if smiles and (nodes or edges):
        raise OptionError("--smiles gives the atoms and bonds. Omit --nodes and --edges.")
    requirements = {
        "--edges": (edges, ["source", "target", "weight", "relation", "edge_features"]),
        "--nodes": (nodes, ["node_type", "code", "attend"]),
        "--smiles": (smiles, ["scaffold_split"]),
        "--node-type": (options.node_type, ["attend"]),
    }
    for required, (value, names) in requirements.items():
        for name in names:
            if getattr(options, name) and not value:
                raise OptionError(f"{format_flag(name)} needs {required}. Add that, or omit it.")
    if options.attend and edges:
        raise OptionError("--attend is for records with no --edges. Omit one of the two.")
    if options.scaffold_split and options.split:
        raise OptionError("--scaffold-split and --split each give a split. Choose one.")


def _check_single_role(names: list[str], role: str, assigned: dict[str | None, str]) -> None:
    roles = {normalize_name(name): other for name, other in assigned.items() if name}
    for name in names:
        if other := roles.get(normalize_name(name)):
            raise columns.build_role_conflict_error(name, other, role)
