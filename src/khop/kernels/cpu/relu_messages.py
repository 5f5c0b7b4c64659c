"""GINE aggregation, Σ ReLU(h[u] + U e + b) over incoming edges, without storing the messages."""

from typing import Any, NamedTuple

import numpy as np

from khop.kernels.cpu.allocator import empty
from khop.kernels.cpu.compiler.launch import inline_function, kernel
from khop.kernels.cpu.compiler.memory_access import load, load_scalar, store
from khop.kernels.cpu.compiler.processor import NUM_REGISTERS
from khop.kernels.cpu.compiler.tiles import tiled
from khop.kernels.cpu.compiler.vector import maximum, where_greater
from khop.kernels.cpu.csr import CSRArrays, count_csr_chunks, get_row_range

_TILE_SIZES = (1, 2, 4, *([8] if NUM_REGISTERS > 16 else []))


class MessageInputs(NamedTuple):
    h: np.ndarray
    edge_attr: np.ndarray  # [edges, features], indexed by edge id.
    edge_ids: np.ndarray  # The edge id of each CSR entry.
    projection: np.ndarray  # [features + 1, width]: the rows of U.T, followed by the bias b.
    root_weight: float


@inline_function
def _compute_message(
    source: Any, inputs: MessageInputs, entry: int, column: int, column_count: int
) -> Any:
    num_features, width = inputs.edge_attr.shape[1], inputs.h.shape[1]
    offset = load_scalar(inputs.edge_ids, entry) * num_features
    message = source + load(source, inputs.projection, num_features * width + column, column_count)
    for feature in range(num_features):
        feature_value = load_scalar(inputs.edge_attr, offset + feature)
        message += feature_value * load(
            source, inputs.projection, feature * width + column, column_count
        )
    return message


@tiled(*_TILE_SIZES)
def _forward_tile(
    zero_vector: Any,
    column: int,
    column_count: int,
    csr: CSRArrays,
    row_range: tuple[int, int],
    inputs: MessageInputs,
    out: np.ndarray,
) -> None:
    width = out.shape[1]
    for position in range(row_range[0], row_range[1]):
        offset = load_scalar(csr.row_order, position) * width + column
        result = load(zero_vector, inputs.h, offset, column_count) * inputs.root_weight
        for entry in range(
            load_scalar(csr.indptr, position), load_scalar(csr.indptr, position + 1)
        ):
            source = load(
                zero_vector,
                inputs.h,
                load_scalar(csr.indices, entry) * width + column,
                column_count,
            )
            result += maximum(_compute_message(source, inputs, entry, column, column_count), 0)
        store(result, out, offset, column_count)


@kernel
def _forward(
    chunk: int, num_chunks: int, csr: CSRArrays, inputs: MessageInputs, out: np.ndarray
) -> None:
    _forward_tile(out, 0, out.shape[1], (csr, get_row_range(csr, chunk, num_chunks), inputs, out))


@tiled(*_TILE_SIZES)
def _backward_tile(
    zero_vector: Any,
    column: int,
    column_count: int,
    csr: CSRArrays,
    row_range: tuple[int, int],
    inputs: MessageInputs,
    grad_out: np.ndarray,
    grad_h: np.ndarray,
    grad_projection: np.ndarray,
) -> None:
    num_features, width = inputs.edge_attr.shape[1], grad_out.shape[1]
    for position in range(row_range[0], row_range[1]):
        offset = load_scalar(csr.row_order, position) * width + column
        grad_message_sum = zero_vector
        for entry in range(
            load_scalar(csr.indptr, position), load_scalar(csr.indptr, position + 1)
        ):
            message = _compute_message(
                load(zero_vector, inputs.h, offset, column_count),
                inputs,
                entry,
                column,
                column_count,
            )
            grad_target = load(
                zero_vector,
                grad_out,
                load_scalar(csr.indices, entry) * width + column,
                column_count,
            )
            grad_message = where_greater(message, 0, grad_target, 0)
            grad_message_sum += grad_message
            feature_offset = load_scalar(inputs.edge_ids, entry) * num_features
            for feature in range(num_features):
                feature_value = load_scalar(inputs.edge_attr, feature_offset + feature)
                if feature_value != 0:
                    _add_to_array(
                        grad_message * feature_value,
                        grad_projection,
                        feature * width + column,
                        column_count,
                    )
        _add_to_array(
            grad_message_sum, grad_projection, num_features * width + column, column_count
        )
        store(
            grad_message_sum
            + load(zero_vector, grad_out, offset, column_count) * inputs.root_weight,
            grad_h,
            offset,
            column_count,
        )


@inline_function
def _add_to_array(terms: Any, out: np.ndarray, offset: int, column_count: int) -> None:
    store(terms + load(terms, out, offset, column_count), out, offset, column_count)


@kernel
def _backward(
    chunk: int,
    num_chunks: int,
    csr: CSRArrays,
    inputs: MessageInputs,
    grad_out: np.ndarray,
    grad_h: np.ndarray,
    partial_grads: np.ndarray,
) -> None:
    arguments = (
        csr,
        get_row_range(csr, chunk, num_chunks),
        inputs,
        grad_out,
        grad_h,
        partial_grads[chunk],
    )
    _backward_tile(grad_out, 0, grad_out.shape[1], arguments)


def sum_rectified(by_target: CSRArrays, inputs: MessageInputs) -> np.ndarray:
    out = empty(inputs.h.shape, inputs.h.dtype)
    num_chunks = count_csr_chunks(by_target, 4 * out.shape[1])
    _forward(num_chunks, num_chunks, by_target, inputs, out)
    return out


def sum_rectified_backward(
    by_source: CSRArrays, inputs: MessageInputs, grad_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of `inputs.h` and `inputs.projection`."""
    grad_h = empty(grad_out.shape, grad_out.dtype)
    num_chunks = count_csr_chunks(by_source, 4 * grad_out.shape[1], 1)
    partial_grads = empty((num_chunks, *inputs.projection.shape), grad_out.dtype)
    partial_grads[:] = 0
    _backward(num_chunks, num_chunks, by_source, inputs, grad_out, grad_h, partial_grads)
    return grad_h, partial_grads.sum(0)
