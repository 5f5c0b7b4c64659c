"""The graph network block, which updates edge, node and graph features."""

import torch
from torch import Tensor, nn

from khop.graph import Graph
from khop.nn.dense import MLP, check_edge_features
from khop.nn.registry import LAYERS, LayerConfig, LayerSpec
from khop.ops import broadcast, linear, pool, to_edges, to_nodes
from khop.ops.linear import Features


class GraphNetwork(nn.Module):
    """e' = MLP[hᵤ, hᵥ, e, g], h'ᵥ = MLP[hᵥ, Σ e' into v, g], g' = MLP[mean h', mean e', g].

    Returns (h', e', g'), each `out_features` wide (Battaglia et al., 2018). Edge and graph inputs
    are optional. An edge's weight scales its e' in the sum and the mean. The MLPs' hidden width is
    `hidden`, by default `out_features`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        edge_features: int = 0,
        graph_features: int = 0,
        *,
        hidden: int | None = None,
    ) -> None:
        super().__init__()
        self.edge_widths = [in_features, in_features, edge_features, graph_features]
        self.node_widths = [in_features, out_features, graph_features]
        hidden = hidden or out_features
        self.edge = MLP(sum(self.edge_widths), hidden, out_features)
        self.node = MLP(sum(self.node_widths), hidden, out_features)
        self.graph = MLP(2 * out_features + graph_features, hidden, out_features)

    def forward(
        self, graph: Graph, h: Features, edges: Tensor | None = None, graphs: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        check_edge_features(self, self.edge_widths[2] > 0, edges)
        if graph.num_targets != graph.num_nodes:
            raise ValueError("GraphNetwork requires the full graph, not a sampled block.")
        if graphs is None:
            graphs = self.graph.first.weight.new_zeros(graph.num_graphs, self.node_widths[2])

        def project_graph_features(weight: Tensor, bias: Tensor) -> Tensor:
            """Return the projected graph features per node, or as a bias for a single graph."""
            term = linear(graphs, weight, bias)
            return term[0] if graph.num_graphs == 1 else broadcast(graph, term)

        # W [x, y] = W₁ x + W₂ y, so most of the products are computed per node, not per edge.
        w_source, w_target, w_edge, w_graph = self.edge.first.weight.split(self.edge_widths, 1)
        target_term = linear(h, w_target, project_graph_features(w_graph, self.edge.first.bias))
        edge_term = None if edges is None else linear(edges, w_edge)
        hidden = to_edges(graph, linear(h, w_source), target_term, edge_term)
        edges = self.edge.forward_from_hidden(hidden)

        edge_weight = graph.get_edge_weight(edges)
        incoming = to_nodes(graph, edges, weight=edge_weight)
        w_node, w_incoming, w_graph = self.node.first.weight.split(self.node_widths, 1)
        root_term = linear(h, w_node, project_graph_features(w_graph, self.node.first.bias))
        nodes = self.node.forward_from_hidden(linear(incoming, w_incoming, root_term))

        ones = torch.ones(graph.num_edges, 1, device=nodes.device)
        count = pool(graph, to_nodes(graph, ones, weight=edge_weight))
        mean_edge = pool(graph, incoming) / torch.where(count > 0, count, 1).to(incoming.dtype)
        pooled = torch.cat([pool(graph, nodes, "mean"), mean_edge, graphs], 1)
        return nodes, edges, self.graph(pooled)


def _build_layer(config: LayerConfig) -> nn.Module:
    widths = config.in_features, config.out_features, config.edge_features, config.graph_features
    return GraphNetwork(*widths, hidden=config.hidden)


LAYERS["graphnetwork"] = LayerSpec(_build_layer, 5, 120, is_residual=True, is_local=False)
