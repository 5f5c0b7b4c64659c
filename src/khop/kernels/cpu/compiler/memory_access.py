"""Vector loads and stores on C-contiguous arrays, addressed by a flat 64-bit offset.

`count` is the number of values to load or store, and only the last register of a vector may be
partly filled. Memory beyond `count` values is not accessed, and unused lanes are loaded as zero.
`like` is a vector that specifies the dtype and the number of registers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import (
    I32,
    I32_VECTOR,
    LANE_INDICES,
    SimdVector,
    broadcast,
    call_llvm_intrinsic,
    get_type_suffix,
)

I64 = ir.IntType(64)
_CACHE_LINE_BYTES = 64


def _get_pointer(context: Any, builder: Any, array_type: Any, *values: Any) -> Any:
    array, offset, count = values
    if array_type.layout != "C":
        raise TypeError(f"flat offsets need a C-contiguous array, not {array_type}")
    array = context.make_array(array_type)(context, builder, array)
    if config.BOUNDSCHECK and count is not None:
        for index in (offset, builder.add(offset, builder.sub(count, I64(1)))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.gep(array.data, [offset])


def _emit_per_register(
    builder: Any,
    num_registers: int,
    base: Any,
    count: Any,
    emit_unmasked: Callable[[int, Any], Any],
    emit_masked: Callable[[int, Any, Any], Any],
) -> None:
    last_register = num_registers - 1
    pointer_type = ir.VectorType(base.type.pointee, LANES).as_pointer()
    pointers = [
        builder.bitcast(builder.gep(base, [I64(index * LANES)]), pointer_type)
        for index in range(num_registers)
    ]
    for index in range(last_register):
        emit_unmasked(index, pointers[index])
    remaining = builder.trunc(builder.sub(count, I64(last_register * LANES)), I32)
    mask = builder.icmp_signed("<", LANE_INDICES, broadcast(builder, remaining))
    # A branch is cheaper than an all-true mask, which also disables hardware prefetching.
    with builder.if_else(builder.icmp_signed(">=", remaining, I32(LANES))) as (full, partial):
        with full:
            emit_unmasked(last_register, pointers[last_register])
        with partial:
            emit_masked(last_register, pointers[last_register], mask)


@intrinsic
def load(_: Any, like: Any, array: Any, offset: Any, count: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        register_type = like.register_type
        slots = [cgutils.alloca_once(builder, register_type) for _ in range(like.num_registers)]

        def emit_unmasked(index: int, pointer: Any) -> None:
            builder.store(builder.load(pointer, align=4), slots[index])

        def emit_masked(index: int, pointer: Any, mask: Any) -> None:
            name = f"llvm.masked.load.{get_type_suffix(register_type)}.p0"
            value = call_llvm_intrinsic(
                builder, name, register_type, pointer, I32(4), mask, register_type(None)
            )
            builder.store(value, slots[index])

        base = _get_pointer(context, builder, array, *values[1:])
        _emit_per_register(builder, like.num_registers, base, values[3], emit_unmasked, emit_masked)
        return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

    return (
        (like(like, array, types.int64, types.int64), codegen)
        if like.dtype == array.dtype
        else None
    )


@intrinsic
def store(_: Any, vector: Any, array: Any, offset: Any, count: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        registers = cgutils.unpack_tuple(builder, values[0], vector.num_registers)

        def emit_unmasked(index: int, pointer: Any) -> None:
            builder.store(registers[index], pointer, align=4)

        def emit_masked(index: int, pointer: Any, mask: Any) -> None:
            name = f"llvm.masked.store.{get_type_suffix(vector.register_type)}.p0"
            call_llvm_intrinsic(
                builder, name, ir.VoidType(), registers[index], pointer, I32(4), mask
            )

        base = _get_pointer(context, builder, array, *values[1:])
        _emit_per_register(
            builder, vector.num_registers, base, values[3], emit_unmasked, emit_masked
        )

    signature = types.void(vector, array, types.int64, types.int64)
    return (signature, codegen) if vector.dtype == array.dtype else None


@intrinsic
def reduce_sum_batch(_: Any, array: Any, offset: Any) -> Any:
    """Return a register with the horizontal sums of LANES consecutive registers at `offset`.

    Each addition reduces two registers at once, so this takes about a third of the time of LANES
    separate calls to `reduce_sum`.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        base = _get_pointer(context, builder, array, *values, I64(LANES * LANES))
        base = builder.bitcast(base, signature.return_type.register_type.as_pointer())
        rows = [builder.load(builder.gep(base, [I64(row)]), align=4) for row in range(LANES)]
        while (half := len(rows) // 2) > 0:
            low_lanes = [lane for lane in range(2 * LANES) if not lane & half]
            shuffle_masks = I32_VECTOR(low_lanes), I32_VECTOR([lane + half for lane in low_lanes])
            rows = [
                builder.fadd(*(builder.shuffle_vector(a, b, mask) for mask in shuffle_masks))
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return cgutils.pack_array(builder, rows)

    return SimdVector(array.dtype, 1)(array, types.int64), codegen


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Load one value, without the negative-index check that `array[offset]` makes."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_pointer(context, builder, array, *values, I64(1)))

    return array.dtype(array, types.int64), codegen


@intrinsic
def prefetch(_: Any, like: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache lines of a later `load`. An out-of-bounds `offset` is safe."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        base = builder.bitcast(
            _get_pointer(context, builder, array, *values[1:], None), cgutils.voidptr_t
        )
        num_bytes = like.num_registers * LANES * like.dtype.bitwidth // 8
        for byte_offset in range(0, num_bytes, _CACHE_LINE_BYTES):
            cache_line = builder.gep(base, [I64(byte_offset)])
            call_llvm_intrinsic(
                builder, "llvm.prefetch.p0", ir.VoidType(), cache_line, I32(0), I32(3), I32(1)
            )

    return types.void(like, array, types.int64), codegen
