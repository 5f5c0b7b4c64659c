"""Validation of operator arguments, and conversion to the shapes and dtypes that kernels take."""

from typing import Any

import torch
from torch import Tensor

from khop.graph import Graph
from khop.ops.backends.selection import get_backend


def get_compute_dtype(h: Tensor, allow_half: bool = False) -> torch.dtype:
    """Return the dtype in which kernels take `h`: float64 if `h` has it, otherwise float32.

    With `allow_half`, Triton kernels take 16-bit tensors unconverted, and accumulate in float32.
    """
    if (dtype := h.dtype) in (torch.float32, torch.float64):
        return dtype
    if not h.is_floating_point():
        raise TypeError(f"khop's operators take floating-point tensors, not {h.dtype}.")
    is_half = allow_half and h.element_size() == 2 and get_backend(h) == "triton"
    return dtype if is_half else torch.float32


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def check_shape(name: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
    # Most calls match the first shape, and so skip the generator.
    if tensor is not None and tensor.shape != shapes[0] and all(tensor.shape != x for x in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have the shape {expected}, not {list(tensor.shape)}.")


def select_target_rows(graph: Graph, x: Tensor) -> Tensor:
    """Return `x` with a row for each target. On a sampled block it may have one for each node."""
    return graph.own(x) if x.ndim and x.shape[0] == graph.num_nodes != graph.num_targets else x


def flatten_rows(name: str, x: Tensor, count: int, unit: str, allow_half: bool = False) -> Tensor:
    """Check that `x` has `count` rows, and convert it to a matrix in the kernels' dtype."""
    if x.ndim == 0 or x.shape[0] != count:
        expected = f"one row for each {unit} ({count} rows)"
        raise ValueError(f"{name} must have {expected}, but its shape is {list(x.shape)}.")
    if x.ndim != 2:
        x = x[:, None] if x.ndim == 1 else x.flatten(1)
    return cast(x, get_compute_dtype(x, allow_half))


def unflatten_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Restore the trailing dimensions and dtype of `like`, undoing `flatten_rows`."""
    if like.ndim != 2:
        rows = rows.reshape(rows.shape[0], *like.shape[1:])
    return cast(rows, like.dtype)


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}.")


def draw_seed(dropout: float, like: Tensor) -> Tensor | None:
    """Draw a dropout seed from PyTorch's generator on the device of `like`."""
    return torch.randint(2**62, (), device=like.device) if dropout else None
