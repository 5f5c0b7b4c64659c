"""Loop tiling over columns with a few fixed tile sizes, so that all widths share compiled code."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from khop.kernels.cpu.compiler.launch import inline_function
from khop.kernels.cpu.compiler.processor import LANES
from khop.kernels.cpu.compiler.vector import SimdVector


def tiled(*register_counts: int) -> Callable[[Callable[..., None]], Any]:
    """Return a decorator that wraps a tile function in a loop over column tiles.

    The decorator converts `tile_function(zero_vector, column, column_count, *arguments)` to
    `for_each_tile(array, start, stop, arguments)`, which covers the columns from `start` to `stop`.
    `register_counts` are the tile sizes in registers, ascending from 1. Each iteration uses the
    largest size for which the remaining columns reach the last register.

    A tile has `column_count` columns starting at `column`. `zero_vector` has the size of the tile
    and the dtype of `array`.
    """

    def decorate(tile_function: Callable[..., None]) -> Any:
        compiled = inline_function(tile_function)

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
            (array, _, _, arguments), (_, start, stop, argument_tuple) = signature.args, values
            tile, operands = (
                types.Dispatcher(compiled),
                cgutils.unpack_tuple(builder, argument_tuple),
            )
            cursor, loop = cgutils.alloca_once_value(builder, start), builder.append_basic_block()
            builder.branch(loop)
            builder.position_at_end(loop)
            column = builder.load(cursor)
            remaining = builder.sub(stop, column)
            for num_registers in reversed(register_counts):
                vector, tile_width = (
                    SimdVector(array.dtype, num_registers),
                    remaining.type(num_registers * LANES),
                )
                argument_types = (vector, types.int64, types.int64, *arguments)
                run_tile = context.get_function(
                    tile, tile.get_call_type(context.typing_context, argument_types, {})
                )
                with builder.if_then(
                    builder.icmp_signed(">", remaining, remaining.type((num_registers - 1) * LANES))
                ):
                    column_count = builder.select(
                        builder.icmp_signed("<", remaining, tile_width), remaining, tile_width
                    )
                    run_tile(
                        builder,
                        [context.get_constant_null(vector), column, column_count, *operands],
                    )
                    builder.store(builder.add(column, column_count), cursor)
                    builder.branch(loop)

        @intrinsic
        def for_each_tile(_: Any, array: Any, start: Any, stop: Any, arguments: Any) -> Any:
            return types.void(array, types.int64, types.int64, arguments), codegen

        return for_each_tile

    return decorate
