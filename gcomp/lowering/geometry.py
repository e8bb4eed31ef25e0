"""Functions of edge vectors and lengths, which stay finite at zero in every derivative.

Both branches of a select are evaluated and differentiated, so the argument of the branch that is not
selected is replaced by one at which it is finite.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from math import factorial, pi, sqrt
from operator import mul

from gcomp.algebra.expression import ONE, ZERO, Expr, StridedAccess, add_all, apply, combine, if_at_most, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.symbolic.o3 import compute_harmonic_recurrence
from gcomp.symbolic.roots import compute_float_root
from gcomp.symbolic.types import FeatureType

# A vector no longer than this counts as zero.
_ZERO_LENGTH = 1e-12
# For x up to the radius, this many terms give sin(pi x) / x and its first derivatives to float64 accuracy.
_SERIES_RADIUS, _SERIES_TERMS = 0.25, 9
# A Gaussian below exp of this is zero. Subnormal values would slow down the matrix product after it.
_MIN_EXPONENT = -46


def lower_harmonics(lmax: int) -> RowwiseOp:
    """The real spherical harmonics of a vector's direction. At the zero vector only degree 0 is not zero."""
    degrees = build_harmonic_polynomials(normalize_vector([_read_column(axis) for axis in range(3)]), lmax)
    return _create_row_op("harmonics", 3, [value for values in degrees for value in values])


def normalize_vector(vector: Sequence[Expr]) -> list[Expr]:
    """The zero vector stays zero."""
    square, length = _compute_length(vector)
    inverse = if_at_most(square, _ZERO_LENGTH**2, 0, apply("reciprocal", length))
    return [component * inverse for component in vector]


def build_harmonic_polynomials(vector: Sequence[Expr], lmax: int) -> list[list[Expr]]:
    """For each degree, the homogeneous polynomials that are the harmonics on the unit sphere."""
    degrees = [[ONE]]
    for degree in range(lmax):
        terms: list[list[tuple[float, Expr]]] = [[] for _ in range(2 * degree + 3)]
        for (i, j, k), coefficient in compute_harmonic_recurrence(degree).items():
            terms[k].append((compute_float_root(coefficient), degrees[-1][i] * vector[j]))
        degrees.append(list(map(combine, terms)))
    return degrees


def lower_norm(type: FeatureType) -> RowwiseOp:
    """The length of each field."""
    loops, field_count = [], 0
    for summand, (lane_count, _) in enumerate(type.summands):
        square, length = _compute_length([read(slot) for slot in access_ir_mul(0, type, summand)])
        value = if_at_most(square, _ZERO_LENGTH**2, 0, length)
        loops.append(make_loop(lane_count, [(StridedAccess(1, field_count, int(lane_count > 1)), value)]))
        field_count += lane_count
    return create_op("norm", [type.dim], field_count, loops)


def lower_envelope(cutoff: float, p: int = 6) -> RowwiseOp:
    """The polynomial that falls from 1 at zero to 0 at the cutoff, where two derivatives vanish too."""
    return _create_row_op("envelope", 1, [compute_envelope(_normalize_length(cutoff), p)])


def lower_bessel(n: int, cutoff: float, p: int = 6) -> RowwiseOp:
    """`sqrt(2/3) sin(k pi u) / u` times the envelope, for k from 1 to n, and u the length over the cutoff."""
    u = _normalize_length(cutoff)
    square, squared_radius = (u * u) * n**2, _SERIES_RADIUS**2
    powers = _list_powers(if_at_most(square, squared_radius, square, 0), _SERIES_TERMS)
    inverse = apply("reciprocal", if_at_most(square, squared_radius, 1, u))
    scale = sqrt(2 / 3) * compute_envelope(u, p)
    values = []
    for k in range(1, n + 1):
        series = [k * pi * (-((k * pi / n) ** 2)) ** m / factorial(2 * m + 1) for m in range(_SERIES_TERMS)]
        taylor_sum = combine(zip(series, powers))
        values.append(scale * if_at_most(square, squared_radius, taylor_sum, apply("sinpi", k * u) * inverse))
    return _create_row_op("bessel", 1, values)


def lower_trainable_bessel(n: int, cutoff: float, p: int = 6) -> RowwiseOp:
    """As `lower_bessel`, with entry k - 1 of a second, shared input added to the frequency k."""
    u = _normalize_length(cutoff)
    scale, writes = sqrt(2 / 3) * compute_envelope(u, p), []
    series = [pi * (-pi * pi) ** m / factorial(2 * m + 1) for m in range(_SERIES_TERMS)]
    for k in range(n):
        frequency = read(StridedAccess(1, k, 0)) + (k + 1)
        x, squared_radius = frequency * u, _SERIES_RADIUS**2
        square = if_at_most(x * x, squared_radius, x * x, 0)
        taylor_sum = frequency * reduce(lambda total, term: total * square + term, reversed(series), ZERO)
        quotient = apply("sinpi", x) / if_at_most(x * x, squared_radius, 1, u)
        writes.append(
            (StridedAccess(2, k, 0), scale * if_at_most(x * x, squared_radius, taylor_sum, quotient))
        )
    return create_op("bessel", [1, OperandSpec(n, "shared")], n, [make_loop(1, writes)])


def lower_gaussian(n: int, cutoff: float, width: float = 1.0) -> RowwiseOp:
    """Gaussians at n equally spaced centres from 0 to `cutoff`, with a deviation of `width` spacings."""
    position, values = _read_column(0) * ((n - 1) / cutoff), []
    for k in range(n):
        offset = position - k
        values.append(compute_flushed_exp(-0.5 / width**2 * (offset * offset)))
    return _create_row_op("gaussian", 1, values)


def compute_flushed_exp(exponent: Expr) -> Expr:
    clamped = if_at_most(exponent, _MIN_EXPONENT, _MIN_EXPONENT, exponent)
    return if_at_most(exponent, _MIN_EXPONENT, 0, apply("exp", clamped))


def _read_column(column: int) -> Expr:
    return read(StridedAccess(0, column, 0))


def _create_row_op(name: str, width: int, values: Sequence[Expr]) -> RowwiseOp:
    writes = [(StridedAccess(1, column, 0), value) for column, value in enumerate(values)]
    return create_op(name, [width], len(values), [make_loop(1, writes)])


def _compute_length(components: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The squared length, and the length, which is 1 for the zero vector."""
    square = add_all(component * component for component in components)
    return square, apply("sqrt", if_at_most(square, _ZERO_LENGTH**2, 1, square))


def _normalize_length(cutoff: float) -> Expr:
    """Return the input over `cutoff`, clamped to the constant 1, whose derivatives all vanish."""
    return if_at_most(cutoff, _read_column(0), 1, _read_column(0) / cutoff)


def _list_powers(base: Expr, count: int) -> list[Expr]:
    return list(accumulate([base] * (count - 1), mul, initial=ONE))


def compute_envelope(u: Expr, p: int) -> Expr:
    """`1 - (p+1)(p+2)/2 u^p + p(p+2) u^(p+1) - p(p+1)/2 u^(p+2)`, factored so that nothing cancels."""
    cofactor = ZERO
    for k in range(p, 0, -1):
        cofactor = cofactor * u + k * (k + 1) / 2
    return _list_powers(1 - u, 4)[3] * cofactor
