"""Each layer equals PyG's under the same weights, in values and gradients."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import scatter

from khop import Graph, nn
from tests.nn.helpers import NUM_RELATIONS, assert_layers_match, replace_graph_fields

NARROWING_AND_WIDENING = pytest.mark.parametrize("sizes", [(9, 4), (4, 9)])
WITH_AND_WITHOUT_EDGES = pytest.mark.parametrize("edge_features", [0, 3])


def assert_equals_pyg(graph, layer, pyg_layer, names, width, edge_features=0, edge_weight=None):
    """`names` gives PyG's name for each khop parameter or submodule whose name differs."""

    def convert_weights(pyg_weights):
        def find_weight(name):
            module, _, last = name.rpartition(".")
            return pyg_weights[
                names.get(name, f"{names[module]}.{last}" if module in names else name)
            ]

        return {name: find_weight(name).reshape(p.shape) for name, p in layer.named_parameters()}

    edge_index = torch.stack([graph.source, graph.target])
    fixed = [] if edge_weight is None else [edge_weight]
    edges = [torch.randn(graph.num_edges, edge_features)] if edge_features else []
    assert_layers_match(
        (layer, lambda call, *inputs: call(graph, *inputs)),
        (pyg_layer, lambda call, h, *edges: call(h, edge_index, *edges, *fixed)),
        convert_weights,
        torch.randn(graph.num_nodes, width),
        *edges,
    )


def add_one_self_loop(graph):
    return Graph([*graph.source.tolist(), 3], [*graph.target.tolist(), 3], num_nodes=12)


def create_mlp(*widths):
    first, second = torch.nn.Linear(*widths[:2]), torch.nn.Linear(*widths[1:])
    return torch.nn.Sequential(first, torch.nn.ReLU(), second)


@NARROWING_AND_WIDENING
@pytest.mark.parametrize("self_loops", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_gcn(graph, sizes, self_loops, weighted):
    graph = add_one_self_loop(graph)
    weight = torch.rand(graph.num_edges) + 0.1 if weighted else torch.ones(graph.num_edges)
    graph = replace_graph_fields(graph, weight=weight) if weighted else graph
    layer = nn.GCN(*sizes, self_loops=self_loops)
    pyg_layer = pyg.GCNConv(*sizes, add_self_loops=self_loops)
    names = {"weight": "lin.weight"}
    assert_equals_pyg(graph, layer, pyg_layer, names, sizes[0], edge_weight=weight.double())


@NARROWING_AND_WIDENING
@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
def test_sage(graph, sizes, reduce):
    names = {"neighbours": "lin_l", "own.weight": "lin_r.weight", "own.bias": "lin_l.bias"}
    assert_equals_pyg(graph, nn.SAGE(*sizes, reduce), pyg.SAGEConv(*sizes, reduce), names, sizes[0])


@NARROWING_AND_WIDENING
@WITH_AND_WITHOUT_EDGES
@pytest.mark.parametrize("learn_epsilon", [False, True])
def test_gin(graph, sizes, edge_features, learn_epsilon):
    layer = nn.GIN(*sizes, edge_features, learn_epsilon=learn_epsilon)
    layer_class, options = (pyg.GINEConv, {"edge_dim": 3}) if edge_features else (pyg.GINConv, {})
    pyg_layer = layer_class(create_mlp(*sizes, sizes[1]), train_eps=learn_epsilon, **options)
    names = {"mlp.first": "nn.0", "mlp.second": "nn.2", "edge": "lin", "epsilon": "eps"}
    assert_equals_pyg(graph, layer, pyg_layer, names, sizes[0], edge_features)


@pytest.mark.parametrize("bases", [None, 2])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_relational(graph, bases, reduce):
    def convert_weights(pyg_weights):
        weights = {"weight": pyg_weights["weight"], "own.weight": pyg_weights["root"].T}
        return (
            weights
            | {"own.bias": pyg_weights["bias"]}
            | ({"mixture": pyg_weights["comp"]} if bases else {})
        )

    edge_index = torch.stack([graph.source, graph.target])
    pyg_layer = pyg.RGCNConv(5, 4, NUM_RELATIONS, bases, aggr=reduce)
    assert_layers_match(
        (nn.Relational(5, 4, NUM_RELATIONS, bases, reduce), lambda call, h: call(graph, h)),
        (pyg_layer, lambda call, h: call(h, edge_index, graph.relation)),
        convert_weights,
        torch.randn(graph.num_nodes, 5),
    )


GAT_NAMES = {
    "weight": "lin.weight",
    "at_source": "att_src",
    "at_target": "att_dst",
    "at_edge": "att_edge",
    "edge": "lin_edge.weight",
}
GATV2_NAMES = {"key": "lin_l", "query": "lin_r", "vector": "att", "edge": "lin_edge.weight"}


@WITH_AND_WITHOUT_EDGES
@pytest.mark.parametrize(("heads", "self_loops"), [(1, True), (3, True), (3, False)])
@pytest.mark.parametrize(
    ("layer_class", "pyg_class", "names"),
    [(nn.GAT, pyg.GATConv, GAT_NAMES), (nn.GATv2, pyg.GATv2Conv, GATV2_NAMES)],
)
def test_gat(graph, layer_class, pyg_class, names, heads, self_loops, edge_features):
    if not edge_features:  # PyG discards the features of existing self-loops; khop keeps them.
        graph = add_one_self_loop(graph)
    layer = layer_class(5, 6, heads, edge_features, self_loops=self_loops)
    pyg_layer = pyg_class(
        5, 6 // heads, heads, add_self_loops=self_loops, edge_dim=edge_features or None
    )
    assert_equals_pyg(graph, layer, pyg_layer, names, 5, edge_features)


@WITH_AND_WITHOUT_EDGES
@pytest.mark.parametrize("heads", [1, 3])
def test_dot_attention(graph, heads, edge_features):
    layer = nn.DotAttention(5, 6, heads, edge_features)
    options = {"root_weight": False, "edge_dim": edge_features or None}
    pyg_layer = pyg.TransformerConv(5, 6 // heads, heads, **options)
    names = {name: f"lin_{name}" for name in ("query", "key", "value")}
    assert_equals_pyg(
        graph, layer, pyg_layer, names | {"edge": "lin_edge.weight"}, 5, edge_features
    )


class EdgeModel(torch.nn.Sequential):
    def forward(self, at_source, at_target, edges, graphs, batch):
        return super().forward(torch.cat([at_source, at_target, edges, graphs[batch]], 1))


class NodeModel(torch.nn.Sequential):
    def forward(self, h, edge_index, edges, graphs, batch):
        incoming = scatter(edges, edge_index[1], dim_size=len(h))
        return super().forward(torch.cat([h, incoming, graphs[batch]], 1))


class GlobalModel(torch.nn.Sequential):
    def forward(self, h, edge_index, edges, graphs, batch):
        inputs = (h, batch), (edges, batch[edge_index[1]])
        means = [scatter(*pair, dim_size=len(graphs), reduce="mean") for pair in inputs]
        return super().forward(torch.cat([*means, graphs], 1))


@pytest.mark.parametrize(("edge_features", "graph_features"), [(0, 0), (3, 2)])
@pytest.mark.parametrize("copies", [1, 2])
def test_graph_network(graph, copies, edge_features, graph_features):
    graph = Graph.batch([graph] * copies)
    edge_index, batch = (
        torch.stack([graph.source, graph.target]),
        torch.repeat_interleave(graph.sizes),
    )
    pyg_layer = pyg.MetaLayer(
        EdgeModel(*create_mlp(5 + 5 + edge_features + graph_features, 4, 4)),
        NodeModel(*create_mlp(5 + 4 + graph_features, 4, 4)),
        GlobalModel(*create_mlp(4 + 4 + graph_features, 4, 4)),
    )
    layer = nn.GraphNetwork(5, 4, edge_features, graph_features)

    def call_layer(call, *inputs):
        return torch.cat(call(graph, *(x if x.numel() else None for x in inputs)))

    assert_layers_match(
        (layer, call_layer),
        (
            pyg_layer,
            lambda call, h, edges, graphs: torch.cat(call(h, edge_index, edges, graphs, batch)),
        ),
        lambda pyg_weights: dict(
            zip(dict(layer.named_parameters()), pyg_weights.values(), strict=True)
        ),
        torch.randn(graph.num_nodes, 5),
        torch.randn(graph.num_edges, edge_features),
        torch.randn(copies, graph_features),
    )
