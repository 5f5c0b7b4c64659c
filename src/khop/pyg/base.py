"""The base class of accelerated layers, and their cache from `edge_index` values to graphs.

This is the only module that uses PyG's private attributes.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from khop.errors import DataError
from khop.graph import Graph
from khop.graph.hetero import BipartiteGraph
from khop.graph.lazy import disable_compile
from khop.ops import registry

MAX_RECENT_GRAPHS = 4
PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
REDUCTIONS = {
    ("add", pyg.SumAggregation): "sum",
    ("sum", pyg.SumAggregation): "sum",
    ("mean", pyg.MeanAggregation): "mean",
}
HOOKED_METHODS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
MESSAGE_HOOKS = [f"_{step}_forward{pre}_hooks" for step in HOOKED_METHODS for pre in ("", "_pre")]
MESSAGE_METHODS = (*HOOKED_METHODS, "update", "edge_updater")


class GraphCacheEntry(NamedTuple):
    key: tuple[Any, ...]
    edge_index: Tensor
    graph: Graph

    def matches(self, key: tuple[Any, ...], edge_index: Tensor) -> bool:
        return self.key == key and torch.equal(self.edge_index, edge_index)


class GraphCache:
    """A cache that a model's layers share. Edges are compared by value, so no entry is stale."""

    def __init__(self) -> None:
        self._recent: list[GraphCacheEntry] = []
        # A heterogeneous model has a graph for each edge type, which can exceed MAX_RECENT_GRAPHS.
        self._by_layer: dict[int, GraphCacheEntry] = {}

    @disable_compile
    def get_graph(
        self, layer: object, edge_index: Tensor, size: tuple[int, int], self_loops: bool
    ) -> Graph | None:
        """Return the graph of `size` (sources, targets), or None if an index is out of range.

        With `self_loops`, each node has exactly one self-loop, and these are the last edges.
        """
        edge_index = edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
        key = edge_index.shape[1], size, self_loops, edge_index.device, edge_index.dtype
        entry = self._by_layer.get(id(layer))
        if entry is None or not entry.matches(key, edge_index):
            others = {id(e): e for e in [*self._recent, *self._by_layer.values()] if e.key == key}
            entry = next((e for e in others.values() if e.matches(key, edge_index)), None)
        if entry is None:
            try:
                with torch.inference_mode(False):  # The model may be trained on it later.
                    graph = _build_graph(edge_index, size, self_loops)
                    entry = GraphCacheEntry(key, edge_index.clone(), graph)
            except DataError:
                return None
            self._recent = [entry, *self._recent[: MAX_RECENT_GRAPHS - 1]]
        self._by_layer[id(layer)] = entry
        return entry.graph

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, ()  # A saved model holds no edges.


def _build_graph(edge_index: Tensor, size: tuple[int, int], self_loops: bool) -> Graph:
    if self_loops:
        edge_index = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=min(size))[0]
    if size[0] == size[1]:
        return Graph(edge_index[0], edge_index[1], num_nodes=size[0])
    return BipartiteGraph(edge_index[0], edge_index[1], None, *size)


class AcceleratedLayer(pyg.MessagePassing):
    """Selects khop's or PyG's code per call. List it first, and the PyG layer last, as bases."""

    SUPPORTED_REDUCTIONS: ClassVar[tuple[str, ...]] = ("sum",)
    INLINED_MODULES: ClassVar[tuple[str, ...]] = ()
    """The linear maps whose weights `forward` reads, instead of calling them."""
    ACCEPTS_MISSING_TARGET: ClassVar[bool] = True
    """Whether PyG's layer takes `x = (x_src, None)`."""
    graphs: GraphCache
    _cached_edge_index: Any
    _cached_adj_t: Any

    @classmethod
    def find_unsupported_setting(cls, layer: Any) -> str | None:
        """Return the reason why khop's operators cannot run `layer`, or None if they can."""
        if get_reduction(layer) not in cls.SUPPORTED_REDUCTIONS:
            return f"aggr={layer.aggr!r} has no exact equivalent"
        if layer.flow != "source_to_target":
            return f"flow={layer.flow!r} is not supported"
        if layer.node_dim != 0 and (layer.node_dim != -2 or hasattr(layer, "heads")):
            return f"node_dim={layer.node_dim} is not supported"
        return None

    def match_inputs(
        self, x: Any, edge_index: Any, size: Any = None, self_loops: bool = False
    ) -> tuple[Graph, Tensor, Any] | None:
        """Return (graph, source features, target features or None), or None to fall back to PyG."""
        if registry.is_traced_or_transformed():
            return None
        source, target = x if type(x) in (tuple, list) and len(x) == 2 else (x, x)
        if not (_is_matrix(source) and _is_edge_index(edge_index) and self._is_unmodified()):
            return None
        if target is None:
            if not self.ACCEPTS_MISSING_TARGET:
                return None
        elif target is not source and not (_is_matrix(target) and target.dtype == source.dtype):
            return None
        if (shape := _infer_size(source, target, edge_index, size, self_loops)) is None:
            return None
        graph = self.graphs.get_graph(self, edge_index, shape, self_loops)
        return None if graph is None else (graph, source, target)

    def clear_gcn_cache(self) -> None:
        if self._cached_edge_index is not None or self._cached_adj_t is not None:
            self._cached_edge_index = self._cached_adj_t = None

    def fill_gcn_cache(self, *gcn_norm_arguments: Any) -> None:
        """Fill the cache of `GCNConv` for user code that reads it. `forward` does not read it."""
        if self.cached and self.normalize and self._cached_edge_index is None:
            with torch.no_grad():
                self._cached_edge_index = gcn_norm(*gcn_norm_arguments)

    def _is_unmodified(self) -> bool:
        """Return whether no hook, explainer, adapter or changed setting alters the output."""
        state, modules = vars(self), registry.get_child_modules(self)
        if self.explain or self.find_unsupported_setting(self):
            return False
        if any(map(state.get, MESSAGE_HOOKS)) or registry.has_module_hooks(modules["aggr_module"]):
            return False
        if not state.keys().isdisjoint(MESSAGE_METHODS) and any(
            _is_user_defined(state.get(name)) for name in MESSAGE_METHODS
        ):
            return False
        return all(map(_is_plain_linear, map(modules.get, self.INLINED_MODULES)))

    def _view_as_pyg_layer(self) -> Any:
        """Return an instance of PyG's own class that has this layer's `__dict__`."""
        layer: Any = object.__new__(type(self).__bases__[-1])
        layer.__dict__ = vars(self)
        return layer

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Run on PyG's class when unpickling: on a subclass, `propagate` ignores explainers."""
        self._view_as_pyg_layer()._set_jittable_templates(raise_on_error)

    def __prepare_scriptable__(self) -> Any:
        """Make TorchScript compile PyG's code."""
        # `torch.jit.script` also puts the result into this layer's parent module, whose eager
        # calls must remain accelerated.
        registry.pin_module_call(self)
        return self._view_as_pyg_layer()


def get_reduction(layer: Any) -> str | None:
    aggregation = registry.get_child_modules(layer).get("aggr_module")
    return REDUCTIONS.get((str(layer.aggr), type(aggregation)))


def _infer_size(
    source: Tensor, target: Tensor | None, edge_index: Tensor, size: Any, self_loops: bool
) -> tuple[int, int] | None:
    """Return (sources, targets) as PyG infers them, or None if PyG must resolve or reject them."""
    if target is None and isinstance(edge_index, EdgeIndex):
        return None  # PyG may take the number of targets from its metadata.
    if size is None:
        return source.shape[0], (source if target is None else target).shape[0]
    if len(size) != 2 or (self_loops and None in size) or size[0] not in (None, source.shape[0]):
        return None
    if target is None:
        return source.shape[0], source.shape[0] if size[1] is None else int(size[1])
    return (source.shape[0], target.shape[0]) if size[1] in (None, target.shape[0]) else None


def is_lazy(layer: Any) -> bool:
    """Return whether `layer` is a `Linear` that infers its input width at its next call."""
    return layer is not None and "_hook" in vars(layer)


def initialize_lazy(*calls: tuple[Any, Tensor | None]) -> None:
    """Initialize each (linear layer, input). In PyG's order, a seed gives PyG's weights."""
    for layer, x in calls:
        if x is not None and is_lazy(layer):
            _call_eagerly(layer, x[:0])


@disable_compile
def _call_eagerly(layer: Any, x: Tensor) -> None:
    layer(x)


def is_dense_float(x: Any) -> bool:
    return type(x) in PLAIN_TENSOR_TYPES and x.layout == torch.strided and x.is_floating_point()


def _is_matrix(x: Any) -> bool:
    return is_dense_float(x) and x.ndim == 2 and x.numel() > 0 and not x.is_meta


def _is_edge_index(x: Any) -> bool:
    if type(x) not in (*PLAIN_TENSOR_TYPES, EdgeIndex) or x.layout != torch.strided:
        return False
    return x.ndim == 2 and x.shape[0] == 2 and x.dtype in (torch.int64, torch.int32)


def _is_user_defined(method: Any) -> bool:
    """Return whether the user set `method`. PyG itself sets `propagate` for explainers."""
    name, module = getattr(method, "__name__", ""), getattr(method, "__module__", "")
    return callable(method) and not (name == "propagate" and module.startswith("torch_geometric"))


def _is_plain_linear(module: Any) -> bool:
    """Return whether `module` is None or a `Linear` that is not pruned or hooked."""
    if type(module) is not pyg.Linear:
        return module is None
    weight = registry.get_direct_parameters(module).get("weight")
    is_plain = type(weight) in (*PLAIN_TENSOR_TYPES, torch.nn.UninitializedParameter)
    return is_plain and not registry.has_module_hooks(module, is_lazy(module))
