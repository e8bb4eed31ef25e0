"""The frame of an edge: how an irrep of O(3) splits under the stabiliser of the polar axis, and the
recurrence that gives the rows of its Wigner matrix.

The polar axis is y, as in e3nn. Components `l + m` and `l - m` of degree l are the cosine and the sine of
order m.
"""

from collections import defaultdict
from fractions import Fraction
from functools import cache
from itertools import product
from typing import NamedTuple, cast

from gcomp.symbolic.o3 import Irrep, compute_coupling_squares
from gcomp.symbolic.types import FeatureType

# Maps (row of the lower degree, row of degree 1, column of the lower degree, column of degree 1) to the
# signed square of the coefficient of the product of those two entries.
RecurrenceTerms = dict[tuple[int, int, int, int], Fraction]
_POLAR_AXIS = 1


class FrameSummand(NamedTuple):
    """Fields of one irrep of SO(2) or O(2). `is_sign` marks frequency 0 that a reflection negates."""

    multiplicity: int
    frequency: int
    is_sign: bool = False


class FrameComponent(NamedTuple):
    """`sign` times the rotated `component` of a summand lies at `column` of the `ir_mul` row in the frame."""

    component: int
    column: int
    sign: int


def list_frame_summands(type: FeatureType, mmax: int, has_reflections: bool) -> list[FrameSummand]:
    """Return the restriction of `type` up to order `mmax`: trivial, sign, and then rising frequencies."""
    multiplicities: dict[tuple[int, bool], int] = defaultdict(int)
    for multiplicity, irrep in type.summands:
        for key in _list_orders(cast(Irrep, irrep), mmax, has_reflections):
            multiplicities[key] += multiplicity
    return [FrameSummand(count, *key) for key, count in sorted(multiplicities.items()) if count]


def locate_frame_components(
    type: FeatureType, mmax: int, has_reflections: bool
) -> list[list[FrameComponent]]:
    """Return the components of each summand of `type` that the frame keeps. A pair (cosine, sine) of a
    pseudotensor becomes (sine, -cosine), so that a reflection is diag(1, -1) on every frequency."""
    next_columns, pitches, width = {}, {}, 0
    for count, frequency, is_sign in list_frame_summands(type, mmax, has_reflections):
        next_columns[frequency, is_sign], pitches[frequency] = width, count
        width += count * (2 if frequency else 1)
    summands: list[list[FrameComponent]] = []
    for multiplicity, representation in type.summands:
        irrep = cast(Irrep, representation)
        summands.append([])
        for m, is_sign in _list_orders(irrep, mmax, has_reflections) if multiplicity else ():
            cosine, sine = irrep.degree + m, irrep.degree - m
            pair = [(sine, 1), (cosine, -1)] if _is_odd(irrep, has_reflections) else [(cosine, 1), (sine, 1)]
            for index, (component, sign) in enumerate(pair if m else pair[:1]):
                column = next_columns[m, is_sign] + index * pitches[m]
                summands[-1].append(FrameComponent(component, column, sign))
            next_columns[m, is_sign] += multiplicity
    return summands


def _is_odd(irrep: Irrep, has_reflections: bool) -> bool:
    """Whether a reflection that keeps the polar axis negates the component of order 0."""
    return has_reflections and irrep.parity != (-1) ** irrep.degree


def _list_orders(irrep: Irrep, mmax: int, has_reflections: bool) -> list[tuple[int, bool]]:
    return [(m, m == 0 and _is_odd(irrep, has_reflections)) for m in range(min(irrep.degree, mmax) + 1)]


@cache
def compute_wigner_recurrence(degree: int, row: int) -> list[RecurrenceTerms]:
    """Return each entry in `row` of the Wigner matrix of `degree`, in terms of degrees `degree - 1` and 1.

    The coupling C intertwines them: `(D[degree - 1] x D[1]) C = C D[degree]`. One row of that equation, with
    the polar axis as the second factor, gives order m from order m alone. The two highest orders are new, and
    follow from the orthogonality of C. So the rows up to some order never need a higher one.
    """
    squares = compute_coupling_squares(degree - 1, 1, degree)
    if 0 < row < 2 * degree:
        rows = {(row - 1, _POLAR_AXIS): 1 / squares[row - 1, _POLAR_AXIS, row]}
    else:
        rows = {(a, b): (2 * degree + 1) ** 2 * square for (a, b, c), square in squares.items() if c == row}
    entries: list[RecurrenceTerms] = [{} for _ in range(2 * degree + 1)]
    for ((a, b), row_square), ((i, j, column), square) in product(rows.items(), squares.items()):
        entries[column][a, b, i, j] = row_square * square
    return entries
