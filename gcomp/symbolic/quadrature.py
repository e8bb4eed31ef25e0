"""Quadrature rules on the circle and the sphere, and the harmonics at their points.

Each rule is invariant under negation of any coordinate, so it lists only the points with no negative one.
"""

from functools import cache
from itertools import combinations_with_replacement, permutations
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Legendre

from gcomp.symbolic.groups import lattice_group
from gcomp.symbolic.o3 import clebsch_gordan

# The point counts of the Lebedev rules that are exact to degree 5, 11, 17, ...
SPHERE_SAMPLE_COUNTS = tuple(12 * level**2 + 2 for level in range(1, 6))
# The subgroup of each continuous group that maps the points of every rule onto each other
SAMPLE_SYMMETRIES = {"SO2": "p2", "O2": "pmm", "SO3": "p432", "O3": "pm3m"}
_NEWTON_STEPS = 12


class Quadrature(NamedTuple):
    """Each of `points` stands for all its reflections, each of which has the same entry of `weights`."""

    points: np.ndarray
    weights: np.ndarray


def create_circle_rule(sample_count: int) -> Quadrature:
    """Return an even `sample_count` of equally spaced points, which is exact below that frequency."""
    steps = np.arange(sample_count // 4 + 1)
    # Both coordinates are sines, so that those on an axis are exactly zero.
    points = np.sin(np.stack([sample_count - 4 * steps, 4 * steps], axis=1) * np.pi / (2 * sample_count))
    return Quadrature(points, np.full(len(points), 1 / sample_count))


@cache
def derive_sphere_rule(sample_count: int) -> Quadrature:
    """Return the Lebedev rule with `sample_count` points, which has the symmetry of the cube.

    Newton's method moves a triangular mesh of the octahedron until the rule integrates the reproducing kernel
    of the harmonics up to its degree. Steps of least norm keep each point on its mirror planes.
    """
    side = 3 * (SPHERE_SAMPLE_COUNTS.index(sample_count) + 1)
    mesh = [m for m in combinations_with_replacement(range(side + 1), 3) if sum(m) == side]
    mesh = [m for m in mesh if len({n % 3 for n in m}) == 1]
    images = [dict(zip(permutations(m), permutations(range(3)))) for m in mesh]
    orbit_sizes = np.array([len(image) * 2 ** np.count_nonzero(m) for m, image in zip(mesh, images)])
    points, weights = _normalize(np.sin(np.array(mesh) * np.pi / (2 * side))), orbit_sizes / sample_count
    kernel = Legendre(2 * np.arange(2 * side) + 1)
    directions = _normalize(np.sin(np.outer(np.arange(1, 8 * len(mesh) + 8), np.sqrt([2, 3, 5]))))
    tests = np.einsum("gij,tj->tgi", lattice_group("pm3m").matrices, directions)
    for _ in range(_NEWTON_STEPS):
        cosines = tests @ points.T
        values = kernel(cosines).mean(axis=1)
        tangents = tests[:, :, None] - cosines[..., None] * points
        slopes = (kernel.deriv()(cosines)[..., None] * tangents).mean(axis=1) * weights[:, None]
        jacobian = np.hstack([values, slopes.reshape(len(tests), -1)])
        step = np.linalg.lstsq(jacobian, 1 - values @ weights, rcond=1e-10)[0]
        weights = weights + step[: len(mesh)]
        points = _normalize((points + step[len(mesh) :].reshape(-1, 3)) * (points != 0))
    octant = [point[list(order)] for point, image in zip(points, images) for order in image.values()]
    return Quadrature(np.array(octant), np.repeat(weights / orbit_sizes, list(map(len, images))))


def evaluate_harmonics(degree: int, points: np.ndarray) -> np.ndarray:
    """Return `[point, component]` values of mean square 1, at unit vectors in the plane or in space."""
    if points.shape[1] == 2 and degree:
        powers = np.sqrt(2) * (points @ [1, 1j]) ** degree
        return np.stack([powers.real, powers.imag], axis=1)
    values = np.ones((len(points), 1))
    for lower in range(degree):
        values = _normalize(np.einsum("pi,pj,ijk->pk", values, points, clebsch_gordan(lower, 1, lower + 1)))
    return values * np.sqrt(2 * degree + 1)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
