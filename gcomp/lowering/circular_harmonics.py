"""The harmonics of a direction in the plane."""

from math import sqrt

from gcomp.algebra.expression import ONE, ZERO, StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.lowering.geometry import normalize_vector
from gcomp.lowering.operations import create_op


def lower_circular_harmonics(max_frequency: int) -> RowwiseOp:
    """1, then `sqrt(2)` times the cosine and the sine of each frequency, which are 0 at the zero vector."""
    x, y = normalize_vector([read(StridedAccess(0, axis, 0)) for axis in range(2)])
    cosine, sine, values = ONE, ZERO, [ONE]
    for _ in range(max_frequency):
        cosine, sine = cosine * x - sine * y, sine * x + cosine * y
        values += [sqrt(2) * cosine, sqrt(2) * sine]
    writes = [(StridedAccess(1, column, 0), value) for column, value in enumerate(values)]
    return create_op("harmonics", [2], len(values), [make_loop(1, writes)])
