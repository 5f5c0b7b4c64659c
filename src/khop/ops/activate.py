"""Bias, layer normalisation, activation, dropout and residual connection, fused into one pass."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from khop.graph import SparseMatrix
from khop.kernels.cpu import fused_activation as kernels
from khop.ops.arguments import cast, check_dropout, check_shape, draw_seed, get_compute_dtype
from khop.ops.backends.selection import get_backend
from khop.ops.registry import is_eager, operator, to_numpy, to_numpy_or_empty
from khop.ops.sparse import Gradients

FeaturesT = TypeVar("FeaturesT", Tensor, SparseMatrix)
_MAX_TRITON_NORM_WIDTH = 8192  # One Triton program loads an entire row.
_MAX_UNFUSED_SIZE = 1 << 14  # Up to this many values, PyTorch's unfused operators are faster.


def activate(
    h: FeaturesT,
    activation: str | None = "relu",
    *,
    bias: Tensor | None = None,
    norm: torch.nn.LayerNorm | None = None,
    dropout: float = 0.0,
    residual: Tensor | None = None,
) -> FeaturesT:
    """Return residual + dropout(activation(norm(h + bias))), without storing a dropout mask.

    `activation` is "relu", "elu", "gelu" or None. Pass `dropout` only while training. A
    `SparseMatrix` supports only the steps that preserve zeros: activation and dropout.
    """
    name = activation or "none"
    if name not in kernels.ACTIVATIONS:
        raise ValueError(f"activation must be 'relu', 'elu', 'gelu' or None, not {activation!r}.")
    preserves_zeros = bias is None and norm is None and residual is None
    if preserves_zeros and name == "none" and not dropout:
        return h
    if isinstance(h, SparseMatrix):
        if not preserves_zeros:
            raise ValueError("bias, norm and residual require a dense h. Call h.to_dense().")
        return h.with_values(activate(h._values, activation, dropout=dropout))

    check_dropout(dropout)
    width, backend, epsilon = h.shape[-1], get_backend(h), 0.0
    check_shape("bias", bias, (width,))
    scale = shift = None
    if norm is not None:
        if not isinstance(norm, torch.nn.LayerNorm):
            raise TypeError(f"norm must be a LayerNorm. Call a {type(norm).__name__} separately.")
        scale, shift, epsilon = norm.weight, norm.bias, norm.eps
        scale = h.new_ones(norm.normalized_shape) if scale is None else scale
        shift = torch.zeros_like(scale) if shift is None else shift
        check_shape("the norm's weight", scale, (width,))
        check_shape("the norm's bias", shift, (width,))
    check_shape("residual", residual, h.shape)
    out_dtype = h.dtype if residual is None else torch.promote_types(h.dtype, residual.dtype)
    dtype, vector_dtype = get_compute_dtype(h, out_dtype == h.dtype), get_compute_dtype(h)
    vectors: Any = cast(bias, vector_dtype), cast(scale, vector_dtype), cast(shift, vector_dtype)
    args: Any = cast(h, dtype), *vectors, cast(residual, dtype), epsilon, name, float(dropout)
    if backend == "numba":
        # Addition and ReLU round the same way in PyTorch as in the kernel.
        is_exact = norm is None and not dropout and name in ("relu", "none")
        is_fused = not is_exact or torch.is_grad_enabled() or not is_eager(h)
        is_fused = is_fused or h.numel() > _MAX_UNFUSED_SIZE or not h.is_contiguous()
    else:
        is_fused = backend == "triton" and (norm is None or width <= _MAX_TRITON_NORM_WIDTH)
    out = _activate(*args, draw_seed(dropout, h))[0] if is_fused else _activate_unfused(*args)
    return cast(out, out_dtype)


def _activate_unfused(h: Tensor, *args: Any) -> Tensor:
    bias, scale, shift, residual, epsilon, activation, dropout = args
    h = h if bias is None else h + bias
    if scale is not None:
        h = functional.layer_norm(h.to(scale.dtype), scale.shape, scale, shift, epsilon)
    h = h if activation == "none" else getattr(functional, activation)(h)
    h = functional.dropout(h, dropout) if dropout else h
    return h if residual is None else h + residual


def _to_matrix(tensor: Tensor) -> np.ndarray:
    return to_numpy(tensor).reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _build_config(h: np.ndarray, vectors: Any, eps: float, name: str, p: float, seed: Any) -> Any:
    bias, scale, shift = (to_numpy_or_empty(vector, h, 1) for vector in vectors)
    code, seed = kernels.ACTIVATIONS.index(name), 0 if seed is None else int(seed)
    return kernels.ActivationParameters(bias, scale, shift, eps, code, p, seed)


def _setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    h, bias, scale, shift, _, *ctx.settings, seed = inputs
    if scale is None and (ctx.settings[1] == "none" or output[1].shape[1]):
        h = bias = None  # The derivative is 1, or follows from the sign bits.
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(h, bias, scale, shift, output[1], seed)


def _backward(ctx: Any, grad: Tensor, _: Any) -> Gradients:
    h, bias, scale, shift, sign_bits, seed = ctx.saved_tensors
    grad_h, grad_scale, grad_shift = grad, None, None
    if h is not None or seed is not None or sign_bits.shape[1]:
        args = grad if h is None else h, grad, [bias, scale, shift, sign_bits], *ctx.settings, seed
        grad_h, grad_scale, grad_shift = _activate_backward(*args)
    grad_bias = grad_h.sum_to_size(grad.shape[-1]) if ctx.needs_input_grad[1] else None
    grads = grad_h, grad_bias, grad_scale, grad_shift, grad
    return tuple(grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


def _allocate_fake_outputs(h: Tensor, bias: Any, scale: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    word_count = kernels.count_sign_words(h.shape[-1], rest[3], scale is not None)
    shape = math.prod(h.shape[:-1]), word_count if get_backend(h) == "numba" else 0
    return h.new_empty(h.shape), h.new_empty(shape, dtype=torch.int16)


@operator(_allocate_fake_outputs, _setup_context, _backward)
def _activate(
    h: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    epsilon: float,
    activation: str,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows = _to_matrix(h)
    config = _build_config(rows, (bias, scale, shift), epsilon, activation, dropout, seed)
    addend = to_numpy_or_empty(None, rows) if residual is None else _to_matrix(residual)
    out, sign_bits = kernels.activate(rows, config, addend)
    return torch.from_numpy(out.reshape(h.shape)), torch.from_numpy(sign_bits)


def _allocate_fake_gradients(h: Tensor, grad: Tensor, saved: Any, *_: Any) -> tuple[Tensor, ...]:
    width = 0 if saved[1] is None else h.shape[-1]
    return h.new_empty(h.shape), *(h.new_empty(width, dtype=get_compute_dtype(h)) for _ in range(2))


@operator(_allocate_fake_gradients)
def _activate_backward(
    h: Tensor,
    grad: Tensor,
    saved: list[Tensor | None],
    epsilon: float,
    activation: str,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`saved` holds the bias, the norm's scale and shift, and the sign bits."""
    rows = _to_matrix(h)
    config = _build_config(rows, saved[:3], epsilon, activation, dropout, seed)
    sign_bits = to_numpy_or_empty(saved[3], rows)
    grad_h, *norm_grads = kernels.activate_backward(rows, config, sign_bits, _to_matrix(grad))
    return torch.from_numpy(grad_h.reshape(h.shape)), *map(torch.from_numpy, norm_grads)  # type: ignore[return-value]
