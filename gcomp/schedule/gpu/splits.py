"""Splits float32 operands into a high and a low part, so that three tensor-core products keep float32's
accuracy.

`split_tf32` and `split_float16` keep the high part finite, and put an infinity or a NaN in the low part. It
is then multiplied only by the other operand's high part, which is zero only if that operand is. The unguarded
splits save those instructions: any overflow gives a non-finite result, which the caller must recompute.
"""

from collections.abc import Iterable, Sequence

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value, Variable
from gcomp.schedule.gpu.target import Precision

# An unsplit value; or its high and low part, which `split_float16` follows with the magnitude.
Parts = tuple[Value, ...]

_TF32_MASK, _EXPONENT_MASK, _SIGN_AND_EXPONENT_MASK = 0xFFFFE000, 0x7F800000, 0xFF800000
_TF32_HALF_ULP, _TF32_SHIFT = 2.0**-11, 2.0**13
_FLOAT32_MAX, _FLOAT16_MAX = (2 - 2.0**-23) * 2.0**127, 65504.0
# The largest finite magnitude of a row is scaled into [2^14, 2^15). The low part of an element then stays a
# normal float16 down to 2^-17 of that magnitude, and no element's error exceeds 2^-39 of it.
_SCALED_MAGNITUDE = 2.0**14
_MIN_MAGNITUDE, _MAX_MAGNITUDE, _MIN_UNGUARDED_MAGNITUDE = 2.0**-110, 2.0**126, 2.0**-100
# An upper bound on a scaled product of up to 2^7 terms.
_PRODUCT_BOUND = 2.0**39
# The unguarded float16 split scales its low part by this, to the range of the high part.
_LOW_SCALE = 2.0**11
_MAX_PENDING_SUMS = 2


def round_to_tf32(value: Value) -> Value:
    """Round to nearest. Tensor cores would truncate."""
    rounded = _add_half_ulp(value)
    return ir.mask_bits(ir.select(ir.unary("abs", rounded) <= _FLOAT32_MAX, rounded, value), _TF32_MASK)


def split_tf32(value: Value) -> Parts:
    # An infinity's high part is 1, so that its product with a low part cannot overflow to the other sign.
    bound = ir.select(ir.unary("abs", value) <= _FLOAT32_MAX, _FLOAT32_MAX, 1.0)
    high = ir.mask_bits(ir.minimum(ir.maximum(_add_half_ulp(value), 0.0 - bound), bound), _TF32_MASK)
    return high, value - high


def split_float16(value: Value, axis: int) -> Parts:
    """Split `value * 2^14 / magnitude`, where the magnitude is a power of two that is constant on `axis`."""
    absolute = ir.unary("abs", value)
    largest = ir.max_along(ir.select(absolute <= _FLOAT32_MAX, absolute, 0.0), axis)
    magnitude = ir.minimum(ir.maximum(ir.mask_bits(largest, _EXPONENT_MASK), _MIN_MAGNITUDE), _MAX_MAGNITUDE)
    scaled = value * (_SCALED_MAGNITUDE / magnitude)
    high = ir.cast(ir.minimum(ir.maximum(scaled, -_FLOAT16_MAX), _FLOAT16_MAX), "half")
    return high, ir.cast(scaled - ir.cast(high, "real"), "half"), magnitude


def multiply_splits(left: Parts, right: Parts) -> Value:
    """Return `left @ right`, for two results of `split_tf32` or of `split_float16`."""
    product = _sum_products([(left, right)], ir.zeros((left[0].shape[0], right[0].shape[1])))
    if len(left) == 2:
        return product
    # In this order, no intermediate value overflows unless the result does.
    return product * (left[2] * (1 / _PRODUCT_BOUND)) * right[2] * (_PRODUCT_BOUND / _SCALED_MAGNITUDE**2)


def count_parts(precision: Precision) -> int:
    return 2 if precision == "tf32x3" else 1


def split_unguarded(value: Value, precision: Precision) -> Parts:
    """Round to nearest for TF32, and keep the remainder for `tf32x3`."""
    if precision not in ("tf32", "tf32x3"):
        return (value,)
    shifted = value * _TF32_SHIFT
    high = (shifted + value) - shifted
    return (high, value - high)[: count_parts(precision)]


def compute_float16_unit(magnitude: Value) -> Value:
    """Return a power of two such that `magnitude / unit` is below 2^15."""
    power = ir.maximum(ir.mask_bits(magnitude, _EXPONENT_MASK), _MIN_UNGUARDED_MAGNITUDE)
    return power * (1 / _SCALED_MAGNITUDE)


def split_float16_unguarded(value: Value) -> Parts:
    """The error is at most `max(2^-22 * abs(value), 2^-36)`."""
    high = ir.cast(value, "half")
    return high, ir.cast((value - ir.cast(high, "real")) * _LOW_SCALE, "half")


def accumulate_products(
    builder: KernelBuilder, products: Iterable[tuple[Variable, Parts, Parts]], transposed: bool
) -> None:
    """Emit `total += left @ right`, or `right @ left` if `transposed`, for operands of unguarded splits."""
    pairs_by_total: dict[Variable, list[tuple[Parts, Parts]]] = {}
    for total, left, right in products:
        left, right = (right, left) if transposed else (left, right)
        if len(left) == 1:
            builder.assign(total, ir.dot(left[0], right[0], builder.state(total)))
        else:
            pairs_by_total.setdefault(total, []).append((left, right))
    # The shortest sums come first, since they release registers soonest.
    totals = sorted(pairs_by_total, key=lambda total: len(pairs_by_total[total]))
    for index, total in enumerate(totals):
        zeros, low_scale = ir.zeros(total.shape), _LOW_SCALE if left[0].kind == "half" else 1
        if index >= _MAX_PENDING_SUMS:
            # Without this dependence, the compiler defers every addition to the end of the loop, and spills.
            zeros = builder.state(totals[index - _MAX_PENDING_SUMS]) * 0.0
        builder.accumulate(total, _sum_products(pairs_by_total[total], zeros, low_scale))


def _sum_products(pairs: Sequence[tuple[Parts, Parts]], zeros: Value, low_scale: float = 1) -> Value:
    """Tensor cores round towards zero, so small terms come first, and callers keep long sums outside them."""
    result = zeros
    for left, right in pairs:
        result = ir.dot(left[0], right[1], ir.dot(left[1], right[0], result, split=True), split=True)
    result *= 1 / low_scale
    for left, right in pairs:
        result = ir.dot(left[0], right[0], result, split=True)
    return result


def _add_half_ulp(value: Value) -> Value:
    """Add half of TF32's unit in the last place to the magnitude."""
    return value + ir.mask_bits(value, _SIGN_AND_EXPONENT_MASK) * _TF32_HALF_ULP
