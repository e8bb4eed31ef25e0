"""Rotations into the frame of each edge, where the edge lies on the polar axis, and back.

The Wigner matrices are an operation of their own, as the harmonics are, so that their chain rule runs once an
edge and not on the channel lanes.
"""

from collections.abc import Iterator, Sequence
from functools import cache

from gcomp.algebra.expression import ONE, Expr, StridedAccess, apply, combine, if_at_most, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.lowering.geometry import normalize_vector
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.symbolic.edge_frames import (
    compute_wigner_recurrence,
    list_frame_summands,
    locate_frame_components,
)
from gcomp.symbolic.roots import compute_float_root
from gcomp.symbolic.types import FeatureType

# The degree, row and column of an entry of a Wigner matrix
_Entry = tuple[int, int, int]


def lower_edge_rotation(type: FeatureType, mmax: int) -> RowwiseOp:
    """From an edge vector to the rows, up to order `mmax`, of the Wigner matrices that rotate `type` into its
    frame. A zero vector has no frame: its matrices are zero above degree 0, which keeps equivariance."""
    return _lower_wigner_matrices(tuple(_list_entries(type, mmax)))


def lower_to_edge_frame(type: FeatureType, mmax: int, has_reflections: bool) -> RowwiseOp:
    """From a row of `type` and the result of `lower_edge_rotation` to a row of `list_frame_summands`."""
    loops = [
        make_loop(lanes, [(z._replace(tensor=2), entry * read(x)) for x, z, entry in terms])
        for lanes, terms in _list_terms(type, mmax, has_reflections)
    ]
    widths = [type.dim, len(_list_entries(type, mmax))]
    return create_op("to_edge_frame", widths, _get_frame_width(type, mmax), loops)


def lower_from_edge_frame(type: FeatureType, mmax: int, has_reflections: bool) -> RowwiseOp:
    """The transpose of `lower_to_edge_frame`: from a row in the frame and the rotation to a row of `type`."""
    loops = [
        make_loop(lanes, [(x._replace(tensor=2), entry * read(z)) for x, z, entry in terms])
        for lanes, terms in _list_terms(type, mmax, has_reflections)
    ]
    widths = [_get_frame_width(type, mmax), len(_list_entries(type, mmax))]
    return create_op("from_edge_frame", widths, type.dim, loops)


def _get_frame_width(type: FeatureType, mmax: int) -> int:
    return sum(count * (2 if m else 1) for count, m, _ in list_frame_summands(type, mmax, False))


def _list_entries(type: FeatureType, mmax: int) -> list[_Entry]:
    """Degree 1 is always included, so that the row of a type of scalars is not empty."""
    degrees = {1} | {irrep.dim // 2 for _, irrep in type.summands}
    return [
        (degree, degree + m, column)
        for degree in sorted(degrees - {0})
        for m in range(-min(degree, mmax), min(degree, mmax) + 1)
        for column in range(2 * degree + 1)
    ]


def _list_terms(
    type: FeatureType, mmax: int, has_reflections: bool
) -> Iterator[tuple[int, list[tuple[StridedAccess, StridedAccess, Expr]]]]:
    """Yield each summand's lane count and terms: a component outside the frame, one inside, and the matrix
    entry between them. Both components are accesses of operand 0."""
    entries = {entry: read(StridedAccess(1, n, 0)) for n, entry in enumerate(_list_entries(type, mmax))}
    for summand, components in enumerate(locate_frame_components(type, mmax, has_reflections)):
        lanes, irrep = type.summands[summand]
        terms = [
            (x, x._replace(offset=offset), sign * entries.get((irrep.dim // 2, row, column), ONE))
            for row, offset, sign in components
            for column, x in enumerate(access_ir_mul(0, type, summand))
        ]
        if terms:
            yield lanes, terms


@cache
def _lower_wigner_matrices(entries: tuple[_Entry, ...]) -> RowwiseOp:
    matrix = _build_rotation_matrix(normalize_vector([read(StridedAccess(0, axis, 0)) for axis in range(3)]))

    @cache
    def build_entry(degree: int, row: int, column: int) -> Expr:
        if degree == 1:
            return matrix[row][column]
        return combine(
            (compute_float_root(square), build_entry(degree - 1, a, i) * matrix[b][j])
            for (a, b, i, j), square in compute_wigner_recurrence(degree, row)[column].items()
        )

    writes = [(StridedAccess(1, n, 0), build_entry(*entry)) for n, entry in enumerate(entries)]
    return create_op("edge_rotation", [3], len(entries), [make_loop(1, writes)])


def _build_rotation_matrix(direction: Sequence[Expr]) -> list[list[Expr]]:
    """Return a rotation whose middle row is `direction`, or zeros if that is zero.

    No frame is smooth on the whole sphere, so each hemisphere has a chart. The upper one is the shortest
    rotation onto the pole, and the lower one first turns by pi about x. Each is singular only at the other
    pole. They differ by a rotation about the edge, on which no result or derivative may depend.
    """
    x, y, z = direction
    sign = if_at_most(0, y, 1, -1)
    unit = if_at_most(x * x + y * y + z * z, 0.5, 0, 1)
    scale = apply("reciprocal", 1 + sign * y)
    shear = -(scale * x) * z
    return [
        [unit - (scale * x) * x, -(sign * x), shear],
        [x, y, z],
        [sign * shear, -z, sign * (unit - (scale * z) * z)],
    ]
