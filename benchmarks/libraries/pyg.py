"""PyG's fastest configuration: int32 CSR or sorted edges; self-loops and norms computed once."""

from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    MessagePassing,
    SAGEConv,
    TransformerConv,
)
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import (
    add_self_loops,
    scatter,
    sort_edge_index,
    spmm,
    to_torch_csr_tensor,
)

from benchmarks.graphs import NUM_RELATIONS
from benchmarks.libraries import Edges
from benchmarks.libraries.shared import (
    MODELS_WITH_SELF_LOOPS,
    GraphNetwork,
    LayerStack,
    Relational,
    create_mlp,
)

aggregate = spmm


def to_edges(graph: EdgeIndex, source_features: Tensor, target_features: Tensor) -> Tensor:
    source, target = graph.as_tensor()
    return source_features.index_select(0, source).add_(target_features.index_select(0, target))


def to_nodes(graph: EdgeIndex, edges: Tensor) -> Tensor:
    return scatter(edges, graph.as_tensor()[1], dim_size=graph.num_cols)


LAYERS = {
    "gcn": lambda shape: GCNConv(shape.in_features, shape.out_features, normalize=False),
    "sage": lambda shape: SAGEConv(shape.in_features, shape.out_features),
    "gat": lambda shape: GATConv(*shape.attention_sizes, add_self_loops=False),
    "gatv2": lambda shape: GATv2Conv(*shape.attention_sizes, add_self_loops=False),
    "dot": lambda shape: TransformerConv(*shape.attention_sizes, root_weight=False),
    "gin": lambda shape: GINConv(create_mlp(shape.in_features, shape.hidden, shape.out_features)),
    "graphnetwork": lambda shape: GraphNetwork(shape, to_edges, to_nodes),
    "relational": lambda shape: Relational(shape, partial(spmm, reduce="mean")),
}
EDGE_INDEX_MODELS = {"gat", "gatv2", "dot", "graphnetwork"}  # CSR is no faster for these.


def build_graph(edges: Edges, model: str) -> Tensor | list[Tensor]:
    if model == "relational":
        return [
            build_graph(edges.filter_by_relation(relation), "sage")
            for relation in range(NUM_RELATIONS)
        ]
    edge_index, size = torch.stack([edges.source, edges.target]), (edges.num_nodes, edges.num_nodes)
    if model in MODELS_WITH_SELF_LOOPS:
        edge_index, _ = add_self_loops(edge_index, num_nodes=edges.num_nodes)
    if model in EDGE_INDEX_MODELS:
        edge_index = sort_edge_index(edge_index, sort_by_row=False)
        return EdgeIndex(edge_index, sparse_size=size, sort_order="col").fill_cache_()
    weight = gcn_norm(edge_index, add_self_loops=False)[1] if model == "gcn" else None
    csr = to_torch_csr_tensor(edge_index.flip(0), weight, size)
    indptr, indices = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(indptr, indices, csr.values(), size)


def to_edge_list(csr: Tensor, model: str) -> tuple[Tensor, ...]:
    """Return the `edge_index` of `csr`, and its edge weights if `model` is "gcn".

    They are copies, because a view of a sparse tensor causes a graph break in `torch.compile`.
    """
    if isinstance(csr, EdgeIndex):
        return (csr.as_tensor().clone(),)
    coo = csr.to_sparse_coo().coalesce()
    return (coo.indices().flip(0), coo.values().clone())[: 1 + (model == "gcn")]


def call_layer(layer: nn.Module, graph: Tensor, *inputs: Tensor) -> object:
    if isinstance(graph, tuple):
        return layer(*inputs, *graph)
    return layer(*inputs, graph) if isinstance(layer, MessagePassing) else layer(graph, *inputs)


def build_network(model: str, widths: list[int]) -> LayerStack:
    return LayerStack(LAYERS[model], call_layer, widths)
