"""Integer and mask arithmetic that all GPU schedules use."""

from functools import reduce
from operator import and_

from gcomp.kernel import ir
from gcomp.kernel.ir import Value

# With no `maxnreg` option, ptxas picks a lower limit than the hardware's, and spills to meet it.
MAX_REGISTERS = 255
VECTOR_BYTES = 16


def count_tiles(count: int, tile_size: int) -> int:
    return -(-count // tile_size)


def round_up(count: int, multiple: int) -> int:
    return count_tiles(count, multiple) * multiple


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def combine_masks(*masks: Value | None) -> Value | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(and_, present) if present else None


def mask_tail(index: Value, limit: int, tile_size: int) -> Value | None:
    """Return `index < limit`, or None if `limit` is a multiple of `tile_size`."""
    return index < limit if limit % tile_size else None


def divide_index(index: Value, divisor: int) -> tuple[Value, Value]:
    """Return the quotient and the remainder."""
    return index // divisor, index % divisor if divisor > 1 else ir.lift(0)


def narrow(index: Value) -> Value:
    """Truncate to 32 bits, which hold any program index, and any row index of an op with indices."""
    return ir.unary("narrow", index)
