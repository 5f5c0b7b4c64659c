"""A stack of graph layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from khop.graph import Graph
from khop.graph.block import Block
from khop.nn.dense import Linear, check_edge_features
from khop.nn.registry import LAYERS, DirectedConv, LayerConfig, call_layer
from khop.ops import activate
from khop.ops.linear import Features, to_dense
from khop.ops.registry import has_module_hooks

GraphOrBlocks = Graph | Sequence[Graph]
_BUILTIN_PACKAGES = ("khop.nn.", "torch.nn.")


class GNN(nn.Module):
    """One graph layer per pair of consecutive `widths`: K + 1 widths give a K-hop network.

    By default, every layer but the last is followed by dropout(activation(norm(·))).

    With `residual`, there are input and output projections, and each of the K layers is a block
    h + dropout(activation(layer(norm(h)))). The hidden widths must then be equal.

    Args:
        kind: A key of `khop.nn.LAYERS`.
        heads: Attention heads per layer. Without `residual`, the last layer has one.
        norm: Use LayerNorm.
        feed_forward: Add a linear map after each layer's activation.
        directed: Use separate weights for incoming and outgoing edges.
        edge_features: The width of `edges`, or 0 if the network takes none.
        relations, bases: The arguments of `Relational`.
    """

    def __init__(
        self,
        kind: str,
        widths: Sequence[int],
        dropout: float = 0.0,
        *,
        heads: int = 1,
        norm: bool = False,
        residual: bool = False,
        feed_forward: bool = False,
        activation: str = "relu",
        attention_dropout: float = 0.0,
        directed: bool = False,
        edge_features: int = 0,
        relations: int = 0,
        bases: int | None = None,
    ) -> None:
        super().__init__()
        if kind not in LAYERS:
            raise ValueError(f"kind must be one of {tuple(LAYERS)}, not {kind!r}.")
        if len(widths) < 2 or (residual and len(set(widths[1:-1])) > 1):
            raise ValueError(
                f"widths {list(widths)} must include the input and output widths, "
                "and with residual=True the hidden widths must be equal."
            )
        self.dropout, self.activation, self.edge_features = dropout, activation, edge_features
        self.lead_in = Linear(widths[0], widths[1]) if residual else None
        self.lead_out = Linear(widths[1], widths[-1]) if residual else None
        layer_widths = [widths[1]] * len(widths) if residual else widths

        self.layers, graph_features, build = nn.ModuleList(), 0, LAYERS[kind].create_layer
        for in_features, out_features in pairwise(layer_widths):
            is_output = not residual and len(self.layers) == len(widths) - 2
            hidden, num_heads = (in_features, 1) if is_output else (out_features, heads)
            options = edge_features, graph_features, attention_dropout, max(relations, 1), bases
            config = LayerConfig(in_features, out_features, hidden, num_heads, is_output, *options)
            layer = build(config)
            self.layers.append(DirectedConv(layer, build(config)) if directed else layer)
            if not LAYERS[kind].is_local:
                edge_features = graph_features = out_features
        norm_widths = layer_widths if residual else widths[1:-1]
        block_widths = layer_widths[1:] if residual else widths[1:-1]
        self.norms = nn.ModuleList([nn.LayerNorm(width) for width in norm_widths if norm])
        self.feed_forward = nn.ModuleList([Linear(n, n) for n in block_widths if feed_forward])

    def forward(self, graph: GraphOrBlocks, x: Features, edges: Tensor | None = None) -> Tensor:
        """Map [nodes, widths[0]] to [nodes, widths[-1]].

        If `graph` is the `blocks` of a sampled batch, the output has a row per seed node, and
        `edges` still holds the features of the full graph.
        """
        return self._run_layers(graph, x, edges, hidden=False)

    def hidden(self, graph: GraphOrBlocks, x: Features, edges: Tensor | None = None) -> Tensor:
        """Return the last hidden representation, or the output if there is no hidden layer."""
        return self._run_layers(graph, x, edges, hidden=True)

    def _run_layers(
        self, graph: GraphOrBlocks, x: Features, edges: Tensor | None, hidden: bool
    ) -> Tensor:
        check_edge_features(self, self.edge_features > 0, edges)
        graphs = [graph] * len(self.layers) if isinstance(graph, Graph) else graph
        if len(graphs) != len(self.layers):
            raise ValueError(f"fanout must have {len(self.layers)} entries, not {len(graphs)}.")
        h, extras = self.project_input(x), [] if edges is None else [edges]
        for index in range(self.count_hops(hidden)):
            h, extras = self.apply_layer(index, graphs[index], h, extras)
        return self.project_output(graphs[-1].own(h), hidden)

    # Layer-wise inference calls these stages itself. Only `apply_layer` passes messages.

    def count_hops(self, hidden: bool = False) -> int:
        return max(1, len(self.layers) - (hidden and self.lead_in is None))

    def project_input(self, x: Features) -> Features:
        if self.lead_in is None:
            return x
        return activate(self.lead_in(x), self.activation, dropout=self.dropout * self.training)

    def apply_layer(
        self, index: int, graph: Graph, h: Any, extras: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Apply layer `index` to `h`. `extras` holds any edge features, then any graph features."""
        dropout, is_residual = self.dropout * self.training, self.lead_in is not None
        layer = self.layers[index]
        z = h = _split_target_rows(graph, layer, to_dense(h) if is_residual else h)
        if is_residual:
            z = _split_target_rows(graph, layer, activate(h, None, norm=self._get_norm(index)))
        z = call_layer(layer, graph, z, *extras)
        if isinstance(z, tuple):
            z, *extras = z
        activation: str | None = self.activation
        if is_residual:
            if self.feed_forward:
                z = self.feed_forward[index](activate(z, activation, dropout=dropout))
                activation = None
            return activate(z, activation, dropout=dropout, residual=graph.own(h)), extras
        if index == len(self.layers) - 1:
            return z, extras
        if self.feed_forward:
            z = self.feed_forward[index](activate(z, activation))
        return activate(z, activation, norm=self._get_norm(index), dropout=dropout), extras

    def project_output(self, h: Tensor, hidden: bool = False) -> Tensor:
        if self.lead_in is None:
            return h
        h = activate(h, None, norm=self._get_norm(-1))
        return h if hidden or self.lead_out is None else self.lead_out(h)

    def _get_norm(self, index: int) -> nn.LayerNorm | None:
        return self.norms[index] if self.norms else None  # type: ignore[return-value]


def _split_target_rows(graph: Graph, layer: nn.Module, h: Any) -> Any:
    """Split `h` unless `layer` runs user code, which may share the gradient of `h`."""
    if not isinstance(graph, Block) or torch.compiler.is_compiling():
        return h  # `torch.compile` fuses the backward pass of a slice by itself.
    has_user_code = any(
        has_module_hooks(module) or not type(module).__module__.startswith(_BUILTIN_PACKAGES)
        for module in layer.modules()
    )
    return h if has_user_code else graph.split_target_rows(h)
