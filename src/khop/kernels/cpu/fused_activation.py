"""Compute residual + dropout(activation(norm(h + bias))) or its gradient in one pass."""

import math
from typing import Any, NamedTuple

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import count_chunks, get_chunk_range, inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load, store
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import (
    exp,
    get_lane_indices,
    pack_positive_bits,
    reduce_sum,
    unpack_bits,
    where_greater,
    zeros,
)
from khop.kernels.cpu.dropout import draw_dropout_scales
from khop.kernels.cpu.random_numbers import hash_counter

ACTIVATIONS = ("none", "relu", "elu", "gelu")
_RELU, _ELU, _GELU = 1, 2, 3


class ActivationParameters(NamedTuple):
    """The parameters of the fused operations. An empty array disables its operation."""

    bias: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    epsilon: float
    activation: int
    dropout: float
    seed: int


@inline_function
def _activate_with_derivative(activation: int, x: Any, zero_vector: Any) -> tuple[Any, Any]:
    if activation == _RELU:
        return where_greater(0, x, 0, x), where_greater(x, 0, 1, 0)
    if activation == _ELU:
        term = exp(where_greater(x, 0, 0, x))
        return where_greater(x, 0, x, term - 1), term
    if activation == _GELU:
        # The normal distribution's tail, by Abramowitz and Stegun 26.2.17: error below 7.5e-8.
        pdf = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        t = 1 / (1 + 0.2316419 * abs(x))
        series = 1.781477937 + t * (t * 1.330274429 - 1.821255978)
        tail = pdf * t * (0.319381530 + t * (t * series - 0.356563782))
        term = where_greater(x, 0, 1 - tail, tail)
        return x * term, term + x * pdf
    return x, zero_vector + 1


@inline_function
def _load_with_bias(
    zero_vector: Any, h: np.ndarray, parameters: ActivationParameters, row: int, column: int
) -> Any:
    column_count = min(LANES, h.shape[1] - column)
    x = load(zero_vector, h, row * h.shape[1] + column, column_count)
    return (
        x + load(zero_vector, parameters.bias, column, column_count) if parameters.bias.size else x
    )


@inline_function
def _compute_moments(
    zero_vector: Any, h: np.ndarray, parameters: ActivationParameters, row: int
) -> tuple[float, float]:
    """Return the row's mean and inverse standard deviation."""
    if not parameters.scale.size:
        return 0.0, 1.0
    width, sums, squares = h.shape[1], zero_vector, zero_vector
    for column in range(0, width, LANES):
        sums += _load_with_bias(zero_vector, h, parameters, row, column)
    mean = reduce_sum(sums) / width
    for column in range(0, width, LANES):
        x = _load_with_bias(zero_vector, h, parameters, row, column) - mean
        squares += where_greater(width - column, get_lane_indices(zero_vector), x * x, 0)
    return mean, 1 / math.sqrt(reduce_sum(squares) / width + parameters.epsilon)


@kernel
def _forward(
    chunk: int,
    num_chunks: int,
    h: np.ndarray,
    parameters: ActivationParameters,
    residual: np.ndarray,
    out: np.ndarray,
    sign_bits: np.ndarray,
) -> None:
    width, zero_vector = h.shape[1], zeros(h, 1)
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(h))
    for row in range(chunk_start, chunk_stop):
        mean, inverse_std = _compute_moments(zero_vector, h, parameters, row)
        key = hash_counter(parameters.seed, row)
        for column in range(0, width, LANES):
            offset, column_count = row * width + column, min(LANES, width - column)
            x = _load_with_bias(zero_vector, h, parameters, row, column)
            if parameters.scale.size:
                x = (
                    (x - mean)
                    * inverse_std
                    * load(zero_vector, parameters.scale, column, column_count)
                )
                x += load(zero_vector, parameters.shift, column, column_count)
            if sign_bits.size:
                sign_bits[np.uint64(row), np.uint64(column // LANES)] = pack_positive_bits(x)
            x, _ = _activate_with_derivative(parameters.activation, x, zero_vector)
            if parameters.dropout:
                x *= draw_dropout_scales(zero_vector, key, column, parameters.dropout)
            if residual.size:
                x += load(zero_vector, residual, offset, column_count)
            store(x, out, offset, column_count)


@kernel
def _backward(
    chunk: int,
    num_chunks: int,
    h: np.ndarray,
    parameters: ActivationParameters,
    sign_bits: np.ndarray,
    grad_out: np.ndarray,
    grad_h: np.ndarray,
    norm_sums: np.ndarray,
) -> None:
    width, zero_vector = h.shape[1], zeros(h, 1)
    chunk_start, chunk_stop = get_chunk_range(chunk, num_chunks, len(h))
    for row in range(chunk_start, chunk_stop):
        mean, inverse_std = _compute_moments(zero_vector, h, parameters, row)
        key = hash_counter(parameters.seed, row)
        sums = weighted_sums = zero_vector
        for column in range(0, width, LANES):
            offset, column_count = row * width + column, min(LANES, width - column)
            x = normalized = scale = _load_with_bias(zero_vector, h, parameters, row, column)
            if parameters.scale.size:
                normalized = (x - mean) * inverse_std
                scale = load(zero_vector, parameters.scale, column, column_count)
                x = normalized * scale + load(zero_vector, parameters.shift, column, column_count)
            grad = load(zero_vector, grad_out, offset, column_count)
            if sign_bits.size:
                grad *= unpack_bits(
                    zero_vector, sign_bits[np.uint64(row), np.uint64(column // LANES)]
                )
            else:
                grad *= _activate_with_derivative(parameters.activation, x, zero_vector)[1]
            if parameters.dropout:
                grad *= draw_dropout_scales(zero_vector, key, column, parameters.dropout)
            if parameters.scale.size:
                sum_offset = 2 * chunk * width + column
                store(
                    load(zero_vector, norm_sums, sum_offset, column_count) + grad * normalized,
                    norm_sums,
                    sum_offset,
                    column_count,
                )
                sum_offset += width
                store(
                    load(zero_vector, norm_sums, sum_offset, column_count) + grad,
                    norm_sums,
                    sum_offset,
                    column_count,
                )
                grad *= scale
                sums += grad
                weighted_sums += grad * normalized
            store(grad, grad_h, offset, column_count)
        if parameters.scale.size:
            mean_grad = reduce_sum(sums) / width
            mean_weighted_grad = reduce_sum(weighted_sums) / width
            for column in range(0, width, LANES):
                offset, column_count = row * width + column, min(LANES, width - column)
                normalized = (
                    _load_with_bias(zero_vector, h, parameters, row, column) - mean
                ) * inverse_std
                grad = (
                    load(zero_vector, grad_h, offset, column_count)
                    - mean_grad
                    - normalized * mean_weighted_grad
                )
                store(grad * inverse_std, grad_h, offset, column_count)


def count_sign_words(width: int, activation: str, has_norm: bool) -> int:
    """Return the number of 16-bit words that store the sign bits of a row of `width` values.

    The backward pass of ReLU needs only these bits. The result is 0 if `activation` is not ReLU or
    if `has_norm` is True.
    """
    return -(-width // LANES) if activation == "relu" and not has_norm else 0


def activate(
    h: np.ndarray, parameters: ActivationParameters, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the output, and the sign bits for `activate_backward`."""
    out, num_chunks = empty(h.shape, h.dtype), count_chunks(h.size // 4, 2)
    num_words = count_sign_words(
        h.shape[1], ACTIVATIONS[parameters.activation], parameters.scale.size > 0
    )
    sign_bits = np.empty((len(h), num_words), np.int16)
    _forward(num_chunks, num_chunks, h, parameters, residual, out, sign_bits)
    return out, sign_bits


def activate_backward(
    h: np.ndarray, parameters: ActivationParameters, sign_bits: np.ndarray, grad_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gradients of `h`, `parameters.scale` and `parameters.shift`.

    If `sign_bits` is not empty, only the shape and dtype of `h` affect the result.
    """
    grad_h, num_chunks = empty(h.shape, h.dtype), count_chunks(h.size // 4, 2)
    norm_sums = np.zeros((num_chunks, 2, parameters.scale.size), h.dtype)
    _backward(num_chunks, num_chunks, h, parameters, sign_bits, grad_out, grad_h, norm_sums)
    grad_scale, grad_shift = norm_sums.sum(0) if parameters.scale.size else norm_sums[0]
    return grad_h, grad_scale.copy(), grad_shift.copy()
