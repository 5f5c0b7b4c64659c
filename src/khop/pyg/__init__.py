"""Running PyG models on khop's operators. PyG is imported only when `accelerate` is called."""

import warnings
from typing import TypeVar

from torch import nn

from khop.nn.replicas import replicate_modules

Model = TypeVar("Model", bound=nn.Module)
LAZY_PARENT_REASON = "a parent module has uninitialised parameters, so call the model once first"


def accelerate(model: Model) -> Model:
    """Return a copy of `model` that shares its parameters and buffers, and runs its `GCNConv`,
    `SAGEConv`, `GATConv`, `GATv2Conv`, `TransformerConv` and `GINConv` layers on khop's operators.

    Layers with no exact equivalent are unchanged. A warning lists them, and so does the result's
    `not_accelerated`, a dictionary from layer name to reason.
    """
    from torch_geometric.nn import MessagePassing

    from khop.pyg.base import AcceleratedLayer, GraphCache
    from khop.pyg.layers import ACCELERATED_CLASSES

    classes = {
        module: cls
        for module in model.modules()
        if (cls := ACCELERATED_CLASSES.get(type(module)))
        and not cls.find_unsupported_setting(module)
    }
    graphs, replicas, reasons = GraphCache(), replicate_modules(model, classes), {}
    for name, module in replicas[model].named_modules():
        name = name or type(module).__name__
        if isinstance(module, AcceleratedLayer):
            module.graphs = graphs
        elif cls := ACCELERATED_CLASSES.get(type(module)):
            reasons[name] = cls.find_unsupported_setting(module) or LAZY_PARENT_REASON
        elif isinstance(module, MessagePassing):
            reasons[name] = f"khop has no equivalent of {type(module).__name__}"
    if reasons:
        details = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        warnings.warn(f"These layers are not accelerated. {details}.", stacklevel=2)
    replicas[model].not_accelerated = reasons
    return replicas[model]
