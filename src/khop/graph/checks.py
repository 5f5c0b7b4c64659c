"""Input validation of indices and weights. The kernels do no bounds checking."""

import operator
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from khop.errors import DataError

ArrayLike = Tensor | np.ndarray | Sequence[float]
MAX_NODES = 2**31 - 1


def as_numpy(values: ArrayLike | None) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def to_non_inference_tensor(array: np.ndarray) -> Tensor:
    """Convert `array` to a tensor that autograd can save, even in inference mode."""
    if not torch.is_inference_mode_enabled():
        return torch.from_numpy(array)
    with torch.inference_mode(False):
        return torch.from_numpy(array)


def check_integer(name: str, value: int, minimum: int = 0) -> int:
    with suppress(TypeError):
        if (number := operator.index(value)) >= minimum:
            return number
    raise DataError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def check_num_nodes(count: int) -> int:
    if not 0 <= count <= MAX_NODES:
        raise DataError(f"The number of nodes must be from 0 to {MAX_NODES:,}, not {count:,}.")
    return count


def _check_vector(name: str, values: ArrayLike, length: int | None) -> np.ndarray:
    array = as_numpy(values)
    if array.ndim != 1 or length not in (None, len(array)):
        expected = "be one-dimensional" if length is None else f"have shape [{length}]"
        raise DataError(f"{name} must {expected}, but its shape is {list(array.shape)}.")
    return array


def check_indices(
    name: str, values: ArrayLike, length: int | None = None, size: int | None = None
) -> np.ndarray:
    """Return an int32 copy of `values`, which must be indices into `size` elements."""
    array = _check_vector(name, values, length)
    size = MAX_NODES if size is None else check_num_nodes(size)
    if array.size and array.dtype.kind not in "iu":
        raise DataError(
            f"{name} must hold integers, not {array.dtype}. "
            "Number the nodes from 0, or pass tables of ids to khop.read."
        )
    if array.size and (array.min() < 0 or array.max() >= size):
        index = np.flatnonzero((array < 0) | (array >= size))[0]
        raise DataError(f"{name}[{index}] is {array[index]}, but must be in range({size}).")
    return array.astype(np.int32)


def check_floats(name: str, values: ArrayLike, length: int) -> np.ndarray:
    """Return a copy of `values`: in float64 if that is their dtype, otherwise in float32."""
    array = _check_vector(name, values, length)
    if array.dtype.kind in "biufO":
        with suppress(TypeError, ValueError):  # An object array may hold non-numeric values.
            return array.astype(np.float64 if array.dtype == np.float64 else np.float32)
    raise DataError(f"{name} must hold real numbers, not {array.dtype}.")


def check_finite(name: str, values: ArrayLike, length: int) -> np.ndarray:
    array = check_floats(name, values, length)
    if not np.isfinite(array).all():
        index = np.flatnonzero(~np.isfinite(array))[0]
        raise DataError(f"{name}[{index}] is {array[index]}, but must be a finite number.")
    return array


def check_non_negative(weight: Tensor | np.ndarray | None) -> None:
    if isinstance(weight, Tensor):
        # Values cannot be read during compilation or CUDA graph capture.
        if torch.compiler.is_compiling() or weight.is_meta:
            return
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        weight = as_numpy(weight) if weight.is_cpu or (weight < 0).any() else None
    if weight is not None and (weight < 0).any():
        index = np.argwhere(weight < 0)[0][0]
        raise DataError(
            f"Edge {index}, counting from 0, has the negative weight {weight[index].min()}. "
            "Normalisation, attention and sampling require non-negative edge weights."
        )
