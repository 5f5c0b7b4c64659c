"""Operator registration, and every use of PyTorch's private APIs (tested with 2.13).

`torch.library.custom_op` is avoided because it imports Dynamo, which takes over a second.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.utils import _pytree

from khop.ops.backends.selection import get_backend, is_triton_usable

MODULE_TENSOR_REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"  # `Module.__call__` prefers it, if it is set.
_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("khop", "DEF")
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # As under `is_grads_batched=True`.
tree_map_only = _pytree.tree_map_only


def _reject_double_backward(*_: Any) -> None:
    raise NotImplementedError("This khop operator has no second derivative.")


def operator(
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] = _reject_double_backward,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as the Numba implementation of `torch.ops.khop.<its name>`.

    Other implementations have the same name in `backends.torch_ops` and `backends.triton_ops`.
    The arguments are those of `torch.library.register_fake` and `register_autograd`.
    """

    def register(numba_function: Callable[..., Any]) -> Callable[..., Any]:
        name = numba_function.__name__.lstrip("_")
        dispatch_index = next(  # The first feature tensor selects the backend.
            index
            for index, (parameter, annotation) in enumerate(numba_function.__annotations__.items())
            if parameter != "handle" and annotation in (Tensor, list[Tensor | None])
        )

        def compute(*args: Any) -> Any:
            x = args[dispatch_index]
            if (backend := get_backend(x[0] if type(x) is list else x)) == "numba":
                return numba_function(*args)
            return getattr(import_module(f"khop.ops.backends.{backend}_ops"), name)(*args)

        def forward(ctx: Any, *args: Any) -> Any:
            output = compute(*args)
            if setup_context:
                setup_context(ctx, args, output)
            return output

        _library.define(name + torch.library.infer_schema(numba_function, mutates_args=()))
        _library.impl(name, compute, "CompositeExplicitAutograd")
        op = getattr(torch.ops.khop, name).default
        torch.library.register_fake(op, fake, lib=_library)
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        apply = super(torch.autograd.Function, function).apply  # Skips the checks in `is_eager`.

        def call(*args: Any) -> Any:
            # On a small graph, PyTorch's dispatcher takes longer than the kernel.
            if not is_eager(*args):
                _check_transforms(args)
            elif not torch.is_grad_enabled():
                return compute(*args)
            elif setup_context:
                return apply(*args)
            # The dispatcher takes a `MatrixSpec` as a list of integers.
            return op(*[[int(n) for n in x] if isinstance(x, tuple) else x for x in args])

        return call

    return register


def _check_transforms(args: tuple[Any, ...]) -> None:
    """Reject forward-mode AD, which would return zeros, and `jit.trace`, which skips checks."""
    if torch.compiler.is_compiling():
        return
    if torch.jit.is_tracing():
        raise NotImplementedError("khop's operators work under torch.compile, not torch.jit.trace.")
    transforms = {level.key().name for level in torch._C._functorch.get_interpreter_stack() or []}
    tangents = (forward_ad.unpack_dual(x).tangent for x in args if isinstance(x, Tensor))
    if transforms & {"Grad", "Jvp"} or any(tangent is not None for tangent in tangents):
        raise NotImplementedError(
            "Differentiate khop's operators with torch.autograd in reverse mode, not torch.func."
        )


def is_eager(*args: Any) -> bool:
    """Return whether `args` has no tensor subclass, and no compiler or transform is active."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    if _is_transformed() or torch._C._is_tracing():
        return False
    for x in args:  # A loop is faster than `all` with a generator.
        if type(x) in _PLAIN_TENSOR_TYPES:
            if x.is_meta or _is_batched(x):
                return False
        elif x is not None and isinstance(x, Tensor):
            return False
    return True


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced_or_transformed() -> bool:
    """Return whether a full-graph tracer, `torch.func` or forward-mode AD is active."""
    if _is_transformed():
        return True
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting() or _forbids_graph_breaks()
    if torch._C._len_torch_dispatch_stack():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Slow to import.

        if get_proxy_mode() is not None:
            return True
    return bool(torch.jit.is_tracing())


def _forbids_graph_breaks() -> bool:
    """Return whether `torch.compile` runs with `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


# Equivalent to `torch.compiler.assume_constant_result`, without importing Dynamo.
for _function in _forbids_graph_breaks, is_triton_usable:
    vars(_function)["_dynamo_marked_constant"] = True


def get_child_modules(module: Module) -> dict[str, Any]:
    return module._modules


def get_direct_parameters(module: Module) -> dict[str, Any]:
    return module._parameters


def pin_module_call(module: Module) -> None:
    """Make every object that shares the `__dict__` of `module` run the `forward` of `module`."""
    vars(module).setdefault(COMPILED_CALL_ATTRIBUTE, module._call_impl)


def has_module_hooks(module: Module, expected_pre_hooks: int = 0) -> bool:
    """Return whether a hook or an instance-level `forward` alters the calls of `module`."""
    has_hooks: Any = len(module._forward_pre_hooks) > expected_pre_hooks
    has_hooks = has_hooks or module._forward_hooks or "forward" in vars(module)
    has_hooks = has_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(has_hooks or torch.nn.modules.module._has_any_global_hook())


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Call `tensor.lerp_(end, weight)` for each pair, fused if PyTorch supports that."""
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(tensors, ends, weight)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def to_numpy_or_empty(tensor: Tensor | None, like: np.ndarray, ndim: int = 2) -> np.ndarray:
    """Convert `tensor`, or None to an empty array, so that kernels need one signature."""
    return np.empty((0,) * ndim, like.dtype) if tensor is None else to_numpy(tensor)
