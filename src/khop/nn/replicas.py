"""A copy of a module tree that shares the parameters and buffers of the original."""

from collections import OrderedDict
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from khop.ops.registry import COMPILED_CALL_ATTRIBUTE, MODULE_TENSOR_REGISTRIES


def replicate_modules(
    model: nn.Module, classes: dict[nn.Module, Any] | None = None
) -> dict[nn.Module, Any]:
    """Map each module to its replica, which has its own children, hooks and training mode.

    `classes` overrides the class of some replicas. A scripted module, or one with
    uninitialised parameters, cannot be copied and maps to itself.
    """
    classes, replicas = classes or {}, {module: module for module in model.modules()}
    for module in filter(_is_copyable, replicas):
        replicas[module] = object.__new__(classes.get(module, type(module)))
    memo: dict[int, Any] = {id(module): replica for module, replica in replicas.items()}
    for module, replica in replicas.items():
        if replica is module:
            continue
        for name, value in vars(module).items():
            # `Module.to` replaces the entries of these registries, so the registry is shared.
            if name not in MODULE_TENSOR_REGISTRIES:
                value = _rebind(value, memo)
                value = value.copy() if name.startswith("_") and isinstance(value, dict) else value
            vars(replica)[name] = value
        vars(replica).pop(COMPILED_CALL_ATTRIBUTE, None)  # As in `copy.deepcopy`.
    return replicas


def _is_copyable(module: nn.Module) -> bool:
    is_lazy = any(map(nn.parameter.is_lazy, module.parameters(recurse=False)))
    return not (is_lazy or isinstance(module, torch.jit.ScriptModule))


def _rebind(value: Any, memo: dict[int, Any]) -> Any:
    """Make `value` refer to the replicas. Returns `value` itself if it refers to no module.

    PyG's `Sequential`, for example, stores `forward` as a method that is bound to the original.
    """
    if id(value) in memo:
        return memo[id(value)]

    def rebind_items(items: Any) -> list[Any] | None:
        memo[id(value)] = value  # Ends the recursion in a cycle.
        rebound = [_rebind(item, memo) for item in items]
        return None if all(new is old for new, old in zip(rebound, items, strict=True)) else rebound

    cls = type(value)
    if cls in (list, tuple, set) and (items := rebind_items(value)):
        memo[id(value)] = cls(items)
    elif cls in (dict, OrderedDict) and (items := rebind_items(value.values())):
        memo[id(value)] = cls(zip(value, items, strict=True))
    elif cls is MethodType and (items := rebind_items([value.__func__, value.__self__])):
        function, owner = items
        if function is getattr(type(value.__self__), name := getattr(value, "__name__", ""), None):
            function = getattr(type(owner), name)  # The replica's class may override it.
        memo[id(value)] = MethodType(function, owner)
    elif cls is partial and (items := rebind_items([value.func, value.args, value.keywords])):
        memo[id(value)] = partial(items[0], *items[1], **items[2])
    elif cls is FunctionType and (items := rebind_items([value.__defaults__, value.__closure__])):
        function = memo[id(value)] = FunctionType(value.__code__, value.__globals__, None, *items)
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
    elif cls is CellType:
        with suppress(ValueError):  # The cell is empty.
            if items := rebind_items([value.cell_contents]):
                memo[id(value)] = CellType(*items)
    return memo.get(id(value), value)
