"""A Numba type for a fixed number of SIMD registers, with arithmetic.

Numba's auto-vectorizer keeps a row's accumulator in memory. A `SimdVector` has a size known at
compile time, so it stays in registers. A scalar operand is broadcast in the vector's dtype.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from khop.kernels.cpu.compiler.processor import LANES

I32 = ir.IntType(32)
I32_VECTOR = ir.VectorType(I32, LANES)
LANE_INDICES = I32_VECTOR(list(range(LANES)))
RANDOM_BITS = 24  # float32 represents integers of this many bits exactly.
_FMA_FLAGS = ("contract",)


class SimdVector(types.Type):
    def __init__(self, dtype: Any, num_registers: int) -> None:
        self.dtype, self.num_registers = dtype, num_registers
        self.register_type = ir.VectorType(
            ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), LANES
        )
        super().__init__(f"SimdVector({dtype}, {num_registers})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(
            manager, vector_type, ir.ArrayType(vector_type.register_type, vector_type.num_registers)
        )


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, I32_VECTOR(None))


def call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def get_type_suffix(register_type: Any) -> str:
    return f"v{LANES}{register_type.element.intrinsic_name}"


def _call_math(builder: Any, name: str, *registers: Any) -> Any:
    register_type = registers[0].type
    return call_llvm_intrinsic(
        builder, f"llvm.{name}.{get_type_suffix(register_type)}", register_type, *registers
    )


def _register_elementwise(emit: Callable[..., Any], *functions: Any) -> Any:
    """Overload `functions` (by default `emit` itself) to apply `emit` to each register."""

    def get_vector_type(*argument_types: Any) -> SimdVector | None:
        return next(
            (value_type for value_type in argument_types if isinstance(value_type, SimdVector)),
            None,
        )

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.return_type

        def get_registers(value_type: Any, value: Any) -> list[Any]:
            if isinstance(value_type, SimdVector):
                return cgutils.unpack_tuple(builder, value, vector.num_registers)
            scalar = context.cast(builder, value, value_type, vector.dtype)
            return [broadcast(builder, scalar)] * vector.num_registers

        operands = map(get_registers, signature.args, values)
        results = [emit(builder, *registers) for registers in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, results)

    arity = emit.__code__.co_argcount - 1
    for function in functions or [emit]:
        type_callable(function)(
            lambda _: lambda a, b=None, c=None, d=None: get_vector_type(a, b, c, d)
        )
        lower_builtin(function, SimdVector, *[types.Any] * (arity - 1))(lower)
        if arity > 1:
            lower_builtin(function, types.Number, SimdVector, *[types.Any] * (arity - 2))(lower)
    return emit


_register_elementwise(
    lambda builder, a, b: builder.fadd(a, b, flags=_FMA_FLAGS), operator.add, operator.iadd
)
_register_elementwise(lambda builder, a, b: builder.fsub(a, b, flags=_FMA_FLAGS), operator.sub)
_register_elementwise(
    lambda builder, a, b: builder.fmul(a, b, flags=_FMA_FLAGS), operator.mul, operator.imul
)
_register_elementwise(lambda builder, a, b: builder.fdiv(a, b), operator.truediv)
_register_elementwise(lambda builder, a: _call_math(builder, "fabs", a), abs)


@_register_elementwise
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Return the elementwise maximum of `a` and `b`, propagating NaN."""
    return _call_math(builder, "maximum", a, b)


@_register_elementwise
def where_greater(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


@_register_elementwise
def where_equal(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", a, b), if_true, if_false)


@_register_elementwise
def exp(builder: Any, x: Any) -> Any:
    """Return eˣ for `x` ≤ 0, as 2ⁿ times a Taylor series, because libm's is not vectorized."""
    if isinstance(x.type.element, ir.DoubleType):
        return _call_math(builder, "exp", x)

    def splat(value: float) -> Any:
        return x.type([value] * LANES)

    n = _call_math(builder, "rint", builder.fmul(x, splat(1 / math.log(2))))
    remainder = x
    for ln2_term in (0.693359375, math.log(2) - 0.693359375):  # n times the first term is exact.
        remainder = _call_math(builder, "fmuladd", n, splat(-ln2_term), remainder)
    series = reduce(
        lambda accumulator, term: _call_math(builder, "fmuladd", accumulator, remainder, term),
        [splat(1 / math.factorial(power)) for power in range(6, -1, -1)],
    )
    # Adding 2²³ leaves the biased exponent in the low bits.
    exponent = builder.bitcast(builder.fadd(n, splat(2.0**23 + 127)), I32_VECTOR)
    power = builder.bitcast(builder.shl(exponent, I32_VECTOR([23] * LANES)), x.type)
    underflows = builder.fcmp_ordered("<", x, splat(-87.0))
    return builder.select(underflows, splat(0.0), builder.fmul(series, power))


def _build_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def reduce_lanes(_: Any, vector: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            registers = cgutils.unpack_tuple(builder, values[0], vector.num_registers)
            result = reduce(lambda a, b: combine(builder, a, b), registers)
            while (half := result.type.count // 2) > 0:
                mask_type = ir.VectorType(I32, half)
                low, high = (
                    builder.shuffle_vector(
                        result, result, mask_type(list(range(start, start + half)))
                    )
                    for start in (0, half)
                )
                result = combine(builder, low, high)
            return builder.extract_element(result, I32(0))

        return vector.dtype(vector), codegen

    return reduce_lanes


reduce_sum = _build_reduction(lambda builder, a, b: builder.fadd(a, b, flags=_FMA_FLAGS))
reduce_max = _build_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


@intrinsic
def sum_registers(_: Any, vector: Any) -> Any:
    """Add the registers of `vector` lane by lane, giving one register."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        registers = cgutils.unpack_tuple(builder, values[0], vector.num_registers)
        result = reduce(lambda a, b: builder.fadd(a, b, flags=_FMA_FLAGS), registers)
        return cgutils.pack_array(builder, [result])

    return SimdVector(vector.dtype, 1)(vector), codegen


@intrinsic(prefer_literal=True)
def zeros(_: Any, array: Any, num_registers: Any) -> Any:
    """Return a zero vector of `num_registers` registers in the dtype of `array`."""
    if not isinstance(num_registers, types.IntegerLiteral):
        return None
    vector = SimdVector(array.dtype, num_registers.literal_value)
    return vector(array, num_registers), lambda context, *_: context.get_constant_null(vector)


@intrinsic
def pack_positive_bits(_: Any, vector: Any) -> Any:
    """Return a bit mask of the positive lanes of `vector`, which has one register."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_positive = builder.fcmp_ordered(
            ">", builder.extract_value(values[0], 0), vector.register_type(None)
        )
        return builder.zext(builder.bitcast(is_positive, ir.IntType(LANES)), I32)

    return types.uint32(vector), codegen


@intrinsic
def unpack_bits(_: Any, like: Any, bits: Any) -> Any:
    """Expand the bit mask `bits` into one register of ones and zeros."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mask = builder.trunc(values[1], ir.IntType(LANES))
        mask = builder.bitcast(mask, ir.VectorType(ir.IntType(1), LANES))
        ones = like.register_type([1.0] * LANES)
        return cgutils.pack_array(builder, [builder.select(mask, ones, like.register_type(None))])

    return like(like, types.uint32), codegen


@intrinsic
def get_lane_indices(_: Any, like: Any) -> Any:
    """Return one register with the values 0 to LANES - 1, in the dtype of `like`."""

    def codegen(context: Any, builder: Any, *_: Any) -> Any:
        return cgutils.pack_array(builder, [builder.sitofp(LANE_INDICES, like.register_type)])

    return like(like), codegen


@intrinsic
def hash_lanes(_: Any, like: Any, key: Any, column: Any) -> Any:
    """Hash `key` and `column + lane` to an integer of RANDOM_BITS bits, stored as a float.

    The hash is a keyed variant of MurmurHash3's finalizer.
    """

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def splat(value: int) -> Any:
            return I32_VECTOR([value] * LANES)

        low, column, high = (
            broadcast(builder, builder.trunc(value, I32))
            for value in (*values[1:], builder.lshr(values[1], values[1].type(32)))
        )
        z = builder.add(builder.add(column, LANE_INDICES), low)
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            z = builder.xor(z, builder.lshr(z, splat(shift)))
            z = builder.xor(builder.mul(z, splat(multiplier)), high)
        high_bits = builder.lshr(z, splat(32 - RANDOM_BITS))
        return cgutils.pack_array(builder, [builder.sitofp(high_bits, like.register_type)])

    return like(like, types.uint64, types.int64), codegen
