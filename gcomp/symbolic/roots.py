"""Square roots of fractions, in which most coefficients are exact.

The number sign(q) sqrt(|q|) is held as the fraction q, its signed square.
"""

from fractions import Fraction
from math import isqrt
from typing import Any

import numpy as np

_GUARD_BITS = 128
_MAX_DENOMINATOR = 4096
_TOLERANCE = 1e-13


def compute_float_root(square: Fraction) -> float:
    """Return the value of the signed square as a float, rounded once."""
    numerator, denominator = abs(square.numerator), square.denominator
    size = isqrt(numerator * denominator << 2 * _GUARD_BITS) / (denominator << _GUARD_BITS)
    return -size if square < 0 else size


def compute_exact_root(square: Fraction) -> Any:
    """Return the value of the signed square as a sympy number."""
    import sympy

    return sympy.sign(square) * sympy.sqrt(sympy.Rational(abs(square)))


def is_rational(value: float) -> bool:
    """Whether up to rounding it is a simple fraction."""
    return abs(Fraction(value).limit_denominator(_MAX_DENOMINATOR) - value) < _TOLERANCE


def find_signed_square(value: float) -> Fraction | None:
    """Return the signed square of `value` if that is a simple fraction up to rounding, else None."""
    square = Fraction(value * abs(value)).limit_denominator(_MAX_DENOMINATOR)
    return square if abs(compute_float_root(square) - value) < _TOLERANCE else None


def round_to_roots(array: np.ndarray) -> np.ndarray:
    """Remove the rounding error from each entry that is the root of a simple fraction, such as 0 or 1."""
    values, indices = np.unique(array, return_inverse=True)
    squares = ((value, find_signed_square(value)) for value in values.tolist())
    rounded = [value if square is None else compute_float_root(square) for value, square in squares]
    return np.array(rounded)[indices].reshape(array.shape)
