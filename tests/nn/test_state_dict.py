"""State dict keys and shapes are a file format: these are those of version 0.1.0."""

import pytest

from khop import nn

RELEASED_STATE_DICTS = {
    "gcn": "edge.weight:3x2 layer.bias:3 layer.weight:3x5",
    "sage": "edge.weight:3x2 layer.neighbours.weight:3x5 layer.own.bias:3 layer.own.weight:3x5",
    "gin": """
        edge.bias:5 edge.weight:5x2 mlp.first.bias:5 mlp.first.weight:5x5 mlp.second.bias:3
        mlp.second.weight:3x5
    """,
    "relational": """
        edge.weight:3x2 layer.mixture:4x2 layer.own.bias:3 layer.own.weight:3x5 layer.weight:2x5x3
    """,
    "gat": """
        edge.weight:3x2 layer.at_edge:1x3 layer.at_source:1x3 layer.at_target:1x3 layer.bias:3
        layer.edge:3x2 layer.weight:3x5
    """,
    "gatv2": """
        edge.weight:3x2 layer.bias:3 layer.edge:3x2 layer.key.bias:3 layer.key.weight:3x5
        layer.query.bias:3 layer.query.weight:3x5 layer.vector:1x3
    """,
    "dot": """
        edge:3x2 key.bias:3 key.weight:3x5 query.bias:3 query.weight:3x5 value.bias:3
        value.weight:3x5
    """,
    "transformer": """
        layer.attention.edge:5x2 layer.attention.key.bias:5 layer.attention.key.weight:5x5
        layer.attention.query.bias:5 layer.attention.query.weight:5x5 layer.attention.value.bias:5
        layer.attention.value.weight:5x5 layer.first_norm.bias:5 layer.first_norm.weight:5
        layer.mlp.first.bias:10 layer.mlp.first.weight:10x5 layer.mlp.second.bias:5
        layer.mlp.second.weight:5x10 layer.output.bias:5 layer.output.weight:5x5
        layer.second_norm.bias:5 layer.second_norm.weight:5 readout.bias:3 readout.weight:3x5
    """,
    "graphnetwork": """
        edge.first.bias:5 edge.first.weight:5x12 edge.second.bias:3 edge.second.weight:3x5
        graph.first.bias:5 graph.first.weight:5x6 graph.second.bias:3 graph.second.weight:3x5
        node.first.bias:5 node.first.weight:5x8 node.second.bias:3 node.second.weight:3x5
    """,
    "gnn": """
        feed_forward.0.bias:3 feed_forward.0.weight:3x3 layers.0.incoming.bias:3
        layers.0.incoming.weight:3x3 layers.0.outgoing.bias:3 layers.0.outgoing.weight:3x3
        lead_in.bias:3 lead_in.weight:3x5 lead_out.bias:3 lead_out.weight:3x3 norms.0.bias:3
        norms.0.weight:3 norms.1.bias:3 norms.1.weight:3
    """,
    "gin-epsilon": """
        epsilon: mlp.first.bias:3 mlp.first.weight:3x5 mlp.second.bias:3 mlp.second.weight:3x3
    """,
    "transformer-resize": """
        attention.key.bias:3 attention.key.weight:3x3 attention.query.bias:3
        attention.query.weight:3x3 attention.value.bias:3 attention.value.weight:3x3
        first_norm.bias:3 first_norm.weight:3 mlp.first.bias:6 mlp.first.weight:6x3
        mlp.second.bias:3 mlp.second.weight:3x6 output.bias:3 output.weight:3x3 resize.bias:3
        resize.weight:3x5 second_norm.bias:3 second_norm.weight:3
    """,
    "gct": """
        layers.0.attention.value.bias:3 layers.0.attention.value.weight:3x3
        layers.0.first_norm.bias:3 layers.0.first_norm.weight:3 layers.0.mlp.first.bias:6
        layers.0.mlp.first.weight:6x3 layers.0.mlp.second.bias:3 layers.0.mlp.second.weight:3x6
        layers.0.output.bias:3 layers.0.output.weight:3x3 layers.0.second_norm.bias:3
        layers.0.second_norm.weight:3 lead_in.bias:3 lead_in.weight:3x5
    """,
    "pair-attention": """
        attention.key.bias:4 attention.key.weight:4x4 attention.query.bias:4
        attention.query.weight:4x4 attention.value.bias:4 attention.value.weight:4x4 bias.weight:1x2
        mlp.first.bias:8 mlp.first.weight:8x4 mlp.second.bias:4 mlp.second.weight:4x8 norms.0.bias:4
        norms.0.weight:4 norms.1.bias:4 norms.1.weight:4 norms.2.bias:2 norms.2.weight:2
        output.bias:4 output.weight:4x4 update.left.bias:2 update.left.weight:2x4
        update.mlp.first.bias:4 update.mlp.first.weight:4x2 update.mlp.second.bias:2
        update.mlp.second.weight:2x4 update.norms.0.bias:4 update.norms.0.weight:4
        update.norms.1.bias:2 update.norms.1.weight:2 update.norms.2.bias:2 update.norms.2.weight:2
        update.right.bias:2 update.right.weight:2x4 update.triangles.gate.bias:2
        update.triangles.gate.weight:2x2 update.triangles.norm.bias:2 update.triangles.norm.weight:2
        update.triangles.output.bias:2 update.triangles.output.weight:2x2
        update.triangles.sides.bias:8 update.triangles.sides.weight:8x2
    """,
    "distmult": "weight:2x4",
    "complex": "weight:2x4",
}
OTHER_MODULES = {
    "gnn": lambda: nn.GNN(
        "gcn", [5, 3], norm=True, residual=True, feed_forward=True, directed=True
    ),
    "gin-epsilon": lambda: nn.GIN(5, 3, learn_epsilon=True),
    "transformer-resize": lambda: nn.GraphTransformer(5, 3),
    "gct": lambda: nn.GCT(5, 3, depth=1),
    "pair-attention": lambda: nn.PairAttention(4, 2),
    "distmult": lambda: nn.DistMult(4, 2),
    "complex": lambda: nn.ComplEx(4, 2),
}


def create_layer(layer_type):
    """The output layer of a network, with its adapters and optional parameters."""
    return nn.GNN(layer_type, [5, 3], edge_features=2, relations=4, bases=2).layers[0]


def describe_state_dict(module):
    return {f"{key}:{'x'.join(map(str, x.shape))}" for key, x in module.state_dict().items()}


@pytest.mark.parametrize("name", RELEASED_STATE_DICTS)
def test_keys_and_shapes_match_the_release(name):
    module = OTHER_MODULES[name]() if name in OTHER_MODULES else create_layer(name)
    assert describe_state_dict(module) == set(RELEASED_STATE_DICTS[name].split())
