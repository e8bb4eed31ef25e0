"""Finite groups of integer matrices, enumerated from their generators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import factorial
from typing import NamedTuple

import numpy as np

from gcomp.symbolic.roots import round_to_roots

Matrix = tuple[tuple[int, ...], ...]

MAX_ORDER = 256
# The largest row count of a generator matrix, or point count of a permutation
MAX_SIZE = 64
# Small enough that no product of two matrices overflows.
_MAX_ENTRY = 2**20


class GroupError(ValueError):
    """A group, a subgroup or a representation that does not exist, or is too large."""


class Generators(NamedTuple):
    """The serialisable definition of a group."""

    name: str
    rank: int
    matrices: tuple[Matrix, ...]
    is_listed: bool = True


@dataclass(frozen=True)
class FiniteGroup:
    """Create one with `from_matrices` or `from_permutations`. `rank` is the lattice's, or 0 without one.

    The identity is element 0. Each generator extends the subgroup H enumerated so far by cosets H t, so a
    rotation r and a flip m give 1, r, r^2, ..., m, r m, r^2 m, ... A large symmetric group is not enumerated
    (`is_listed` is false): `elements` then holds only the identity and the generators.
    """

    name: str
    rank: int
    elements: tuple[Matrix, ...]
    generators: tuple[int, ...]
    is_listed: bool = True

    @classmethod
    def from_matrices(cls, name: str, generators: Sequence[Sequence[Sequence[int]]]) -> FiniteGroup:
        """A point group. Its matrices act on offsets whose entries follow the axes of the grid."""
        rank = _get_common_size(generators)
        for matrix in generators:
            if not all(len(row) == rank and all(map(_is_small_integer, row)) for row in matrix):
                raise GroupError(f"{matrix} is no square matrix of integers up to {_MAX_ENTRY}")
            if abs(round(np.linalg.det(np.array(matrix)))) != 1:
                raise GroupError(f"{matrix} is no symmetry of a lattice: its determinant is not 1 or -1")
        matrices = tuple(as_matrix(np.array(matrix, np.int64)) for matrix in generators)
        return generate_group(Generators(name, rank, matrices))

    @classmethod
    def from_permutations(cls, name: str, generators: Sequence[Sequence[int]]) -> FiniteGroup:
        """A group with no lattice. The generator p takes point i to point `p[i]`."""
        _get_common_size(generators)
        return generate_group(Generators(name, 0, tuple(map(build_permutation_matrix, generators))))

    @property
    def definition(self) -> Generators:
        matrices = tuple(self.elements[index] for index in self.generators)
        return Generators(self.name, self.rank, matrices, self.is_listed)

    @property
    def order(self) -> int:
        self.require_listed()
        return len(self.elements)

    def require_listed(self) -> None:
        if not self.is_listed:
            raise GroupError(f"this needs a list of the elements of {self}, which has more than {MAX_ORDER}")

    @cached_property
    def index_by_matrix(self) -> dict[Matrix, int]:
        self.require_listed()
        return {matrix: index for index, matrix in enumerate(self.elements)}

    @property
    def is_oblique(self) -> bool:
        """Whether some element is not a signed permutation matrix."""
        return bool((np.abs(self.matrices).sum(axis=1) != 1).any())

    @cached_property
    def matrices(self) -> np.ndarray:
        """The elements, as one array."""
        return make_read_only(np.array(self.elements, np.int64))

    @cached_property
    def orthogonal_matrices(self) -> np.ndarray:
        """The elements, with oblique lattice axes orthonormalised in order."""
        frame = np.linalg.cholesky((self.matrices.swapaxes(1, 2) @ self.matrices).mean(axis=0)).T
        return make_read_only(round_to_roots(frame @ self.matrices @ np.linalg.inv(frame)))

    @cached_property
    def products(self) -> np.ndarray:
        """`products[g, h]` is the index of the element g h."""
        self.require_listed()
        indices = {matrix.tobytes(): index for index, matrix in enumerate(self.matrices)}
        right_products = (self.matrices @ self.matrices[s] for s in self.generators)
        steps = [np.array([indices[m.tobytes()] for m in matrices]) for matrices in right_products]
        # The column of h s follows from that of h, so only generators are multiplied as matrices.
        columns, reached = {0: np.arange(self.order)}, [0]
        for h in reached:
            for step in steps:
                if (product := int(step[h])) not in columns:
                    columns[product] = step[columns[h]]
                    reached.append(product)
        return make_read_only(np.stack([columns[h] for h in range(self.order)], axis=1))

    @cached_property
    def inverses(self) -> np.ndarray:
        return make_read_only(self.products.argmin(axis=1))

    def __hash__(self) -> int:
        """Omits `elements`, which is slow to hash, since groups are frequent cache keys."""
        return hash((self.name, self.generators))

    def __str__(self) -> str:
        return self.name


@cache
def generate_group(generators: Generators) -> FiniteGroup:
    name, rank, matrices, is_listed = generators
    if is_listed:
        elements = _list_elements(name, [np.array(matrix, np.int64) for matrix in matrices])
    else:
        elements = (build_permutation_matrix(range(len(matrices[0]))), *matrices)
    return FiniteGroup(name, rank, elements, tuple(map(elements.index, matrices)), is_listed)


def build_permutation_matrix(images: Sequence[int]) -> Matrix:
    if sorted(images) != list(range(len(images))):
        raise GroupError(f"{list(images)} is no permutation of the numbers from 0 to {len(images) - 1}")
    return as_matrix(np.eye(len(images), dtype=np.int64)[:, np.array(images, int)])


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Clear the writeable flag of a cached array, which all callers share."""
    array.flags.writeable = False
    return array


def _is_small_integer(entry: float) -> bool:
    return abs(entry) <= _MAX_ENTRY and entry == int(entry)


def _get_common_size(generators: Sequence[Sequence[object]]) -> int:
    sizes = sorted({len(generator) for generator in generators})
    if len(sizes) != 1 or sizes == [0]:
        raise GroupError(f"a group needs one or more generators of one size, got the sizes {sizes}")
    if sizes[0] > MAX_SIZE:
        raise GroupError(f"a generator of size {sizes[0]} is past the limit of {MAX_SIZE}")
    return sizes[0]


def as_matrix(matrix: np.ndarray) -> Matrix:
    return tuple(map(tuple, matrix.tolist()))


def _list_elements(name: str, generators: Sequence[np.ndarray]) -> tuple[Matrix, ...]:
    """Dimino's algorithm."""
    identity = np.eye(len(generators[0]), dtype=np.int64)
    elements = {as_matrix(identity): identity}
    for count in range(1, len(generators) + 1):
        subgroup, cosets = np.array(list(elements.values())), [identity]
        for step in (coset @ generator for coset in cosets for generator in generators[:count]):
            if as_matrix(step) in elements:
                continue
            cosets.append(step)
            members = subgroup @ step
            elements.update((as_matrix(member), member) for member in members)
            if len(elements) > MAX_ORDER or np.abs(members).max() > _MAX_ENTRY:
                raise GroupError(f"{name} is infinite, or has more than the limit of {MAX_ORDER} elements")
    return tuple(elements)


# On (row, column) offsets, these are `rot90(x, 1, (-2, -1))`, its square, and `flip(x, [-1])`.
_ROTATION_90 = ((0, -1), (1, 0))
_ROTATION_180 = ((-1, 0), (0, -1))
_FLIP = ((1, 0), (0, -1))
# In axial coordinates, where each row lies half a cell to the right of the one above it.
_ROTATION_60 = ((0, -1), (1, 1))
_ROTATION_120 = ((-1, -1), (1, 0))
_AXIAL_FLIP = ((1, 0), (-1, -1))
# On (depth, row, column) offsets: the same rotation, a rotation about the long diagonal, and the same flip.
_CUBE_ROTATIONS: list[Matrix] = [((1, 0, 0), (0, 0, -1), (0, 1, 0)), ((0, 0, 1), (1, 0, 0), (0, 1, 0))]
_CUBE_FLIP = ((1, 0, 0), (0, 1, 0), (0, 0, -1))

_GENERATORS: dict[str, list[Matrix]] = {
    "p1": [((1, 0), (0, 1))],
    "p2": [_ROTATION_180],
    "pm": [_FLIP],
    "pmm": [_ROTATION_180, _FLIP],
    "p4": [_ROTATION_90],
    "p4m": [_ROTATION_90, _FLIP],
    "p3": [_ROTATION_120],
    "p6": [_ROTATION_60],
    "p6m": [_ROTATION_60, _AXIAL_FLIP],
    "p432": _CUBE_ROTATIONS,
    "pm3m": [*_CUBE_ROTATIONS, _CUBE_FLIP],
}
LATTICE_GROUPS = tuple(_GENERATORS)
# The point group of each planar lattice group, as its rotation count and whether it has reflections
POINT_GROUPS = {
    **{name: (count, False) for name, count in {"p1": 1, "p2": 2, "p3": 3, "p4": 4, "p6": 6}.items()},
    **{name: (count, True) for name, count in {"pm": 1, "pmm": 2, "p4m": 4, "p6m": 6}.items()},
}


@cache
def lattice_group(name: str) -> FiniteGroup:
    """The point group of a named lattice group."""
    if name not in _GENERATORS:
        raise GroupError(f"unknown lattice group {name!r}; choose from {', '.join(LATTICE_GROUPS)}")
    return FiniteGroup.from_matrices(name, _GENERATORS[name])


def cyclic(points: int) -> FiniteGroup:
    return FiniteGroup.from_permutations(f"C({points})", [_create_cycle(points)])


def dihedral(points: int) -> FiniteGroup:
    """D(1) and D(2) move the corners of a square, since a polygon has at least 3."""
    if points < 3:
        return FiniteGroup.from_permutations(f"D({points})", [[2, 3, 0, 1], [0, 3, 2, 1]][2 - points :])
    reflection = [-n % points for n in range(points)]
    return FiniteGroup.from_permutations(f"D({points})", [_create_cycle(points), reflection])


def create_polygon_group(rotation_count: int, has_reflections: bool) -> FiniteGroup:
    return (dihedral if has_reflections else cyclic)(rotation_count)


def symmetric(points: int) -> FiniteGroup:
    swap = [1, 0, *range(2, points)] if points > 1 else [0]
    matrices = (build_permutation_matrix(_create_cycle(points)), build_permutation_matrix(swap))
    return generate_group(Generators(f"S({points})", 0, matrices, factorial(points) <= MAX_ORDER))


def _create_cycle(points: int) -> list[int]:
    return [*range(1, points), 0]
