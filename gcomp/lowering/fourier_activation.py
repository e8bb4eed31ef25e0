"""A pointwise function of a band-limited signal on the circle or the sphere, projected back on that band.

Each harmonic is even or odd in each coordinate. So the harmonics are summed, by parity, only at the points
with no negative coordinate, and a Walsh-Hadamard transform of these sums gives the samples at their
reflections. On the sphere that takes an eighth of the multiplications of the dense transform.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from gcomp.algebra.expression import Expr, StridedAccess, combine, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.lowering.operations import create_op
from gcomp.symbolic.quadrature import Quadrature, evaluate_harmonics

# Bounds the size of one loop, whose compile time grows faster than that size.
_POINTS_PER_LOOP = 6
_Parities = tuple[bool, ...]


class Band(NamedTuple):
    """The coefficients of one degree, in operand 0.

    A signal with a band that `is_mirrored` lies on two circles or spheres, which a reflection exchanges.
    That band is added on one and subtracted on the other.
    """

    degree: int
    is_mirrored: bool
    components: list[StridedAccess]


def lower_fourier_activation(
    width: int, lane_count: int, bands: Sequence[Band], rule: Quadrature, function: Callable[[Expr], Expr]
) -> RowwiseOp:
    """The signal has unit variance if its coefficients have, and the identity function changes nothing."""
    accesses = [access for band in bands for access in band.components]
    rank, has_mirror = rule.points.shape[1], any(band.is_mirrored for band in bands)
    # The reflections of a point at which no harmonic is zero give the parities.
    probes = np.sqrt([2, 3, 5][:rank]) * np.vstack([np.ones(rank), 1 - 2 * np.eye(rank)])
    signs = np.sign(_evaluate_bands(bands, probes / np.linalg.norm(probes[0])))
    parities = np.vstack([signs[1:] != signs[0], [b.is_mirrored for b in bands for _ in b.components]]).T
    table, scale = _evaluate_bands(bands, rule.points), np.sqrt(len(accesses))
    loops = []
    for indices in batched(range(len(table)), _POINTS_PER_LOOP):
        terms: dict[StridedAccess, list[tuple[float, Expr]]] = defaultdict(list)
        for index in indices:
            axes = np.append(rule.points[index] != 0, has_mirror)
            entries = [
                (tuple(odd[axes].tolist()), value, access)
                for odd, value, access in zip(parities, table[index], accesses)
                if abs(value) > 1e-13
            ]
            sums = {
                key: combine(
                    (value / scale, read(access)) for other, value, access in entries if other == key
                )
                for key in product((False, True), repeat=axes.sum())
            }
            samples = _apply_hadamard_transform(sums)
            sums = _apply_hadamard_transform({key: function(sample) for key, sample in samples.items()})
            weight = rule.weights[index] * scale / (1 + has_mirror)
            for key, value, access in entries:
                terms[access._replace(tensor=1)].append((weight * value, sums[key]))
        loops.append(make_loop(lane_count, [(output, combine(parts)) for output, parts in terms.items()]))
    return create_op("fourier_activation", [width], width, loops)


def _evaluate_bands(bands: Sequence[Band], points: np.ndarray) -> np.ndarray:
    """In the plane, a mirrored pair is rotated by 90 degrees, so that a reflection is diag(1, -1) on it."""
    blocks = [(evaluate_harmonics(band.degree, points), band.is_mirrored) for band in bands]
    return np.hstack(
        [y[:, ::-1] * [-1, 1] if is_mirrored and y.shape[1] == 2 else y for y, is_mirrored in blocks]
    )


def _apply_hadamard_transform(values: dict[_Parities, Expr]) -> dict[_Parities, Expr]:
    for axis in range(len(next(iter(values)))):
        partners = {key: values[*key[:axis], not key[axis], *key[axis + 1 :]] for key in values}
        values = {key: partners[key] - x if key[axis] else x + partners[key] for key, x in values.items()}
    return values
