"""Conversions to and from NetworkX, SciPy and PyG, each imported on first use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from khop.errors import DataError
from khop.graph.graph import Graph
from khop.graph.hetero import BipartiteGraph, HeteroGraph


def from_networkx(graph: Any, weight: str | None = "weight") -> Graph:
    """Convert `graph`, with nodes in `graph.nodes` order and two edges per undirected edge.

    If any edge has the attribute `weight`, the others default to 1.
    """
    index = {node: i for i, node in enumerate(graph)}
    edges = [(index[u], index[v], data.get(weight)) for u, v, data in graph.edges(data=True)]
    edges += [] if graph.is_directed() else [(v, u, w) for u, v, w in edges if u != v]
    source, target, weights = zip(*edges, strict=True) if edges else ((), (), ())
    values = np.array([1.0 if w is None else w for w in weights], np.float32)
    is_weighted = any(w is not None for w in weights)
    return Graph(source, target, values if is_weighted else None, len(index))


def to_networkx(graph: Graph) -> Any:
    """Convert `graph` to a `DiGraph`, or to a `MultiDiGraph` if it has duplicate edges."""
    import networkx as nx

    _check_one_node_set(graph)
    pairs = list(zip(graph.source.tolist(), graph.target.tolist(), strict=True))
    result = nx.DiGraph() if len(set(pairs)) == len(pairs) else nx.MultiDiGraph()
    result.add_nodes_from(range(graph.num_nodes))
    attributes = {"weight": graph.weight, "relation": graph.relation}
    columns = {name: values.tolist() for name, values in attributes.items() if values is not None}
    data = [{name: values[edge] for name, values in columns.items()} for edge in range(len(pairs))]
    result.add_edges_from((*pair, values) for pair, values in zip(pairs, data, strict=True))
    return result


def from_scipy(matrix: Any) -> Graph:
    """Convert `matrix`, whose entry [i, j] is an edge from i to j, as in NetworkX."""
    from scipy.sparse import coo_array

    coo = coo_array(matrix)
    if coo.ndim != 2 or coo.shape[0] != coo.shape[1]:
        raise DataError(f"An adjacency matrix must be square, but its shape is {coo.shape}.")
    weight = None if (coo.data == 1).all() else coo.data
    return Graph(coo.row, coo.col, weight, coo.shape[0])


def to_scipy(graph: Graph) -> Any:
    """Convert `graph` to a `csr_array`, summing the weights of duplicate edges."""
    from scipy.sparse import csr_array

    _check_one_node_set(graph)
    coo, weight = graph._adjacency, graph._get_weight_array()
    values = np.ones(graph.num_edges, np.float32) if weight is None else weight
    return csr_array((values, (coo.source, coo.target)), (graph.num_nodes,) * 2)


def from_pyg(data: Any) -> Any:
    """Convert the `edge_index`, `edge_weight` and `edge_type` of a `Data` or `Batch` to a `Graph`,
    or each type's `edge_index` and `edge_weight` of a `HeteroData` to a `HeteroGraph`.
    """
    from torch_geometric.data import HeteroData

    if isinstance(data, HeteroData):
        return _from_hetero_data(data)
    sizes, edges = data.ptr.diff() if "ptr" in data else None, _get_edge_index(data)
    weight, relation = data.get("edge_weight", None), data.get("edge_type", None)
    graph = Graph(edges[0], edges[1], weight, data.num_nodes, relation=relation, sizes=sizes)
    return graph.to(edges.device)


def _get_edge_index(storage: Any) -> torch.Tensor:
    if (edges := storage.get("edge_index", None)) is None:
        if "adj_t" in storage or "adj" in storage:
            raise DataError("from_pyg reads edge_index. Call it before ToSparseTensor.")
        return torch.empty(2, 0, dtype=torch.long)
    if edges.ndim != 2 or len(edges) != 2:
        raise DataError(f"edge_index must have the shape [2, edges], not {list(edges.shape)}.")
    return edges


def _from_hetero_data(data: Any) -> HeteroGraph:
    edges = {key: _get_edge_index(storage) for key, storage in data.edge_items()}
    weights = {key: storage.get("edge_weight") for key, storage in data.edge_items()}
    num_nodes = {name: storage.num_nodes for name, storage in data.node_items()}
    # As in PyG, a type with no node attributes has as many nodes as its edges refer to.
    inferred: dict[str, int] = {}
    for key, edge_index in edges.items():
        for name, indices in zip(key[::2], edge_index, strict=True):
            if num_nodes.get(name) is None:
                count = int(indices.max()) + 1 if len(indices) else 0
                inferred[name] = max(count, inferred.get(name, 0))
    graph = HeteroGraph({name: n or 0 for name, n in num_nodes.items()} | inferred, edges, weights)
    return graph.to(next((x.device for x in edges.values() if x.numel()), graph.device))


def to_pyg(graph: Graph | HeteroGraph, **attributes: Any) -> Any:
    """Convert `graph` to a `Data` that also has `attributes`, such as `x`.

    A `HeteroGraph` gives a `HeteroData`, and its attributes are dictionaries by node or edge type.
    """
    from torch_geometric.data import Data

    if isinstance(graph, HeteroGraph):
        return _to_hetero_data(graph, attributes)
    _check_one_node_set(graph)
    edge_index = torch.stack([graph.source, graph.target])
    defaults = {"edge_weight": graph.weight, "edge_type": graph.relation}
    return Data(edge_index=edge_index, **defaults | {"num_nodes": graph.num_nodes} | attributes)


def _to_hetero_data(graph: HeteroGraph, attributes: dict[str, Any]) -> Any:
    from torch_geometric.data import HeteroData

    data = HeteroData()
    for name, count in graph.num_nodes.items():
        data[name].num_nodes = count
    for key in graph.edge_types:
        data[key].edge_index = torch.stack([graph[key].source, graph[key].target])
        data[key].edge_weight = graph[key].weight
    types = [*graph.node_types, *graph.edge_types]
    for attribute, values in attributes.items():
        if not isinstance(values, Mapping) or any(key not in types for key in values):
            raise DataError(f"{attribute} must be a dictionary whose keys are among {types}.")
        data.set_value_dict(attribute, dict(values))
    return data


def _check_one_node_set(graph: Any) -> None:
    if isinstance(graph, HeteroGraph | BipartiteGraph):
        raise DataError(
            f"This conversion requires one node type, but the graph is a {type(graph).__name__}. "
            "to_pyg converts a whole HeteroGraph."
        )
