"""The irreps of O(3), their Clebsch-Gordan coefficients and the spherical harmonics, as in e3nn 0.6."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import product
from math import factorial, prod
from typing import Any

import numpy as np

from gcomp.symbolic.groups import make_read_only
from gcomp.symbolic.roots import compute_exact_root, compute_float_root
from gcomp.symbolic.types import FeatureType, Summand

# The nonzero entries of a tensor with three axes, as signed squares.
SignedSquares = Mapping[tuple[int, int, int], Fraction]


@dataclass(frozen=True, order=True)
class Irrep:
    """Irreps sort by degree, odd before even. `parity` is the sign under inversion."""

    degree: int
    parity: int

    def __post_init__(self) -> None:
        if self.degree < 0 or self.parity not in (1, -1):
            raise ValueError(f"an irrep needs a degree of 0 or more and a parity of 1 or -1, got {self!r}")

    @property
    def dim(self) -> int:
        return 2 * self.degree + 1

    @property
    def is_trivial(self) -> bool:
        return (self.degree, self.parity) == (0, 1)

    @property
    def is_permutation(self) -> bool:
        return self.is_trivial

    @property
    def is_signed_permutation(self) -> bool:
        return self.degree == 0

    def __mul__(self, other: Irrep) -> list[Irrep]:
        """The irreps in the tensor product."""
        degrees = range(abs(self.degree - other.degree), self.degree + other.degree + 1)
        return [Irrep(degree, self.parity * other.parity) for degree in degrees]

    def __str__(self) -> str:
        return f"{self.degree}{'e' if self.parity == 1 else 'o'}"


def parse_irreps(text: str) -> FeatureType:
    """Reads e3nn's notation, and keeps repeated and empty summands. `y` is the harmonics' parity."""
    summands = []
    for term in text.split("+") if text.strip() else ():
        match = re.fullmatch(r"\s*(?:([0-9]+)\s*x\s*)?([0-9]+)([eoy])\s*", term)
        if not match:
            raise ValueError(f"cannot read {term.strip()!r} in {text!r}: irreps look like '32x0e + 1o'")
        degree = int(match[2])
        parity = {"e": 1, "o": -1, "y": (-1) ** degree}[match[3]]
        summands.append(Summand(int(match[1] or 1), Irrep(degree, parity)))
    return FeatureType(tuple(summands))


@cache
def clebsch_gordan(l1: int, l2: int, l3: int) -> np.ndarray:
    """The invariant `[2 l1 + 1, 2 l2 + 1, 2 l3 + 1]` tensor of Frobenius norm one: e3nn's `wigner_3j`."""
    tensor = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for position, square in compute_coupling_squares(l1, l2, l3).items():
        tensor[position] = compute_float_root(square)
    return make_read_only(tensor)


def exact_clebsch_gordan(l1: int, l2: int, l3: int) -> dict[tuple[int, int, int], Any]:
    """The nonzero entries of `clebsch_gordan`, as sympy numbers."""
    squares = compute_coupling_squares(l1, l2, l3)
    return {position: compute_exact_root(square) for position, square in squares.items()}


@cache
def compute_coupling_squares(l1: int, l2: int, l3: int) -> SignedSquares:
    """The SU(2) coefficients in the real basis.

    A real entry draws on the orders (m1, m2) and (-m1, -m2) alone. These two coefficients have the same
    size, so the entry is that size times a sum of phases.
    """
    if not abs(l1 - l2) <= l3 <= l1 + l2:
        raise ValueError(f"the product of degrees {l1} and {l2} holds no degree {l3}")
    phases: dict[tuple[int, int, int], complex] = {}
    sizes: dict[tuple[int, int, int], Fraction] = {}
    for m1, m2 in product(range(-l1, l1 + 1), range(-l2, l2 + 1)):
        square = _compute_racah_square(l1, m1, l2, m2, l3) if abs(m1 + m2) <= l3 else Fraction()
        if not square:
            continue
        size = abs(square) / (2 * l3 + 1) / 2 ** sum(m != 0 for m in (m1, m2, m1 + m2))
        parts = product(*map(_get_real_components, (l1, l2, l3), (m1, m2, m1 + m2)))
        for (i, a), (j, b), (k, c) in parts:
            phases[i, j, k] = phases.get((i, j, k), 0) + a * b * c.conjugate() * (1 if square > 0 else -1)
            sizes[i, j, k] = size
    factors = {position: round(phases[position].real) for position in sorted(phases)}
    return {position: n * abs(n) * sizes[position] for position, n in factors.items() if n}


def _get_real_components(degree: int, m: int) -> list[tuple[int, complex]]:
    """Return the real components of the state of order `m` and their phases, without the 1/sqrt(2)."""
    phase = (-1j) ** (degree % 4)
    if m == 0:
        return [(degree, phase)]
    cosine, sine = (1, -1j) if m < 0 else ((-1) ** m, (-1) ** m * 1j)
    return [(degree + abs(m), phase * cosine), (degree - abs(m), phase * sine)]


def _compute_racah_square(l1: int, m1: int, l2: int, m2: int, l3: int) -> Fraction:
    """The signed square of <l1 m1 l2 m2 | l3 m1+m2>, by Racah's formula."""
    falling, rising = (l1 + l2 - l3, l1 - m1, l2 + m2), (0, l3 - l2 + m1, l3 - l1 - m2)
    series = Fraction()
    for k in range(-min(rising), min(falling) + 1):
        counts = [n - k for n in falling] + [n + k for n in rising]
        series += Fraction((-1) ** k, prod(map(factorial, counts)))
    counts = [l1 + l2 - l3, l1 - l2 + l3, l2 + l3 - l1]
    counts += [degree + sign * m for degree, m in ((l1, m1), (l2, m2), (l3, m1 + m2)) for sign in (1, -1)]
    norm = Fraction((2 * l3 + 1) * prod(map(factorial, counts)), factorial(l1 + l2 + l3 + 1))
    return norm * series * abs(series)


def compute_harmonic_recurrence(degree: int) -> SignedSquares:
    """The c of `Y[degree + 1][k] = sum of c[i, j, k] Y[degree][i] n[j]`, for a unit vector n.

    The scale follows from the polar axis, where only the middle component sqrt(2 l + 1) is not zero.
    """
    squares = compute_coupling_squares(degree, 1, degree + 1)
    scale = Fraction(2 * degree + 3, 2 * degree + 1) / squares[degree, 1, degree + 1]
    return {position: scale * square for position, square in squares.items()}


def exact_harmonics(degree: int, direction: Sequence[Any]) -> list[Any]:
    """The harmonics of one degree, in `component` normalisation, at a unit vector of sympy expressions."""
    import sympy

    values = [sympy.Integer(1)]
    for lower in range(degree):
        terms: list[list[Any]] = [[] for _ in range(2 * lower + 3)]
        for (i, j, k), square in compute_harmonic_recurrence(lower).items():
            terms[k].append(compute_exact_root(square) * values[i] * direction[j])
        values = [sympy.expand(sympy.Add(*parts)) for parts in terms]
    return values


def wigner_d(irrep: Irrep, matrix: np.ndarray) -> np.ndarray:
    """Return the matrix by which `irrep` represents the 3x3 orthogonal `matrix`."""
    matrix = np.asarray(matrix, float)
    inversion = np.sign(np.linalg.det(matrix))
    result = np.ones((1, 1))
    for degree in range(irrep.degree):
        coupling = clebsch_gordan(degree, 1, degree + 1).reshape(-1, 2 * degree + 3)
        result = (2 * degree + 3) * coupling.T @ np.kron(result, inversion * matrix) @ coupling
    return result if irrep.parity == 1 else inversion * result
