"""Finds the exact entries of a representation that is known in floating point, and proves them."""

from collections.abc import Callable
from math import acos, cos, pi
from typing import Any

import numpy as np

from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.roots import compute_exact_root, find_signed_square


def find_exact_matrices(group: FiniteGroup, matrices: np.ndarray) -> np.ndarray | None:
    """Return `matrices` as sympy numbers that satisfy the group's multiplication table exactly, or None.

    The entries must be all square roots of fractions, or all cosines of multiples of 2 pi / (4 order).
    """
    values, indices = np.unique(matrices, return_inverse=True)
    indices = indices.reshape(matrices.shape)
    entries = _match_roots(group, values.tolist(), indices) or _match_cosines(group, values.tolist(), indices)
    return None if entries is None else np.array(entries, object)[indices]


def _match_roots(group: FiniteGroup, values: list[float], indices: np.ndarray) -> list[Any] | None:
    squares = [square for square in map(find_signed_square, values) if square is not None]
    if len(squares) < len(values):
        return None
    # sympy writes each sum of such roots in one way, so equal numbers are equal expressions.
    entries = list(map(compute_exact_root, squares))
    return entries if _is_homomorphism(group, np.array(entries, object)[indices], lambda e: e == 0) else None


def _match_cosines(group: FiniteGroup, values: list[float], indices: np.ndarray) -> list[Any] | None:
    import sympy

    # Quarter steps make the sines cosines too.
    period = 4 * group.order
    steps = [round(acos(max(-1, min(value, 1))) / (2 * pi) * period) for value in values]
    if any(abs(cos(2 * pi * step / period) - value) > 1e-9 for step, value in zip(steps, values)):
        return None
    # With z a primitive root of unity, a polynomial in z is zero if the cyclotomic one divides it.
    ring, z = sympy.ring("z", sympy.QQ)
    modulus = ring(sympy.cyclotomic_poly(period, ring.symbols[0]))
    polynomials = np.empty(len(steps), object)
    for index, step in enumerate(steps):
        polynomials[index] = (z**step + z ** (period - step)) / 2
    if not _is_homomorphism(group, polynomials[indices], lambda error: not error % (z**period - 1) % modulus):
        return None
    return [sympy.cos(2 * sympy.pi * step / period) for step in steps]


def _is_homomorphism(group: FiniteGroup, matrices: np.ndarray, is_zero: Callable[[Any], bool]) -> bool:
    errors = (matrices @ matrices[s] - matrices[group.products[:, s]] for s in group.generators)
    return all(is_zero(entry) for error in errors for entry in error.flat)
