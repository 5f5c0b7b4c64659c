"""Lazy computation that is safe with threads, forks and `torch.compile`."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

__all__ = ["cached_property", "disable_compile"]
Params = ParamSpec("Params")
Result = TypeVar("Result")

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Omits Python 3.11's class-wide lock, which a forked child may inherit while held."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


def disable_compile(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Apply `torch.compiler.disable` only after Dynamo, which is slow to import, is loaded."""
    disabled: Any = None

    @functools.wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = torch.compiler.disable(function)
        return (function if disabled is None else disabled)(*args, **kwargs)

    return call
