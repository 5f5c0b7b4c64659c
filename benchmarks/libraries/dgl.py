"""DGL's fastest configuration: int32 graphs, with self-loops and formats created once."""

import dgl
from dgl import DGLGraph, ops
from dgl.nn import GATConv, GATv2Conv, GINConv, GraphConv, SAGEConv
from torch import Tensor, nn

from benchmarks.graphs import NUM_RELATIONS
from benchmarks.libraries import Edges
from benchmarks.libraries.shared import (
    MODELS_WITH_SELF_LOOPS,
    GraphNetwork,
    LayerShape,
    LayerStack,
    Relational,
    create_mlp,
)

aggregate = ops.copy_u_sum


class DotAttention(nn.Module):
    """Dot-product attention. Unlike DotGatConv, it has separate query, key and value weights."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.projections = nn.ModuleList(
            nn.Linear(shape.in_features, shape.out_features) for _ in "qkv"
        )

    def forward(self, graph: DGLGraph, h: Tensor) -> Tensor:
        query, key, value = (
            linear(h).unflatten(1, (self.heads, -1)) for linear in self.projections
        )
        scores = ops.u_dot_v(graph, key, query) * key.shape[-1] ** -0.5
        return ops.u_mul_e_sum(graph, value, ops.edge_softmax(graph, scores))


# Since every node has a self-loop, allow_zero_in_degree only skips a check.
LAYERS = {
    "gcn": lambda shape: GraphConv(
        shape.in_features, shape.out_features, allow_zero_in_degree=True
    ),
    "sage": lambda shape: SAGEConv(shape.in_features, shape.out_features, "mean"),
    "gat": lambda shape: GATConv(*shape.attention_sizes, allow_zero_in_degree=True),
    "gatv2": lambda shape: GATv2Conv(*shape.attention_sizes, allow_zero_in_degree=True),
    "dot": DotAttention,
    "gin": lambda shape: GINConv(create_mlp(shape.in_features, shape.hidden, shape.out_features)),
    "graphnetwork": lambda shape: GraphNetwork(shape, ops.u_add_v, ops.copy_e_sum),
    "relational": lambda shape: Relational(shape, ops.copy_u_mean),
}


def build_graph(edges: Edges, model: str) -> DGLGraph | list[DGLGraph]:
    if model == "relational":
        return [
            build_graph(edges.filter_by_relation(relation), "sage")
            for relation in range(NUM_RELATIONS)
        ]
    graph = dgl.graph((edges.source.int(), edges.target.int()), num_nodes=edges.num_nodes)
    if model in MODELS_WITH_SELF_LOOPS:
        graph = graph.add_self_loop()
    graph.create_formats_()
    return graph


def build_network(model: str, widths: list[int]) -> LayerStack:
    return LayerStack(LAYERS[model], nn.Module.__call__, widths)
