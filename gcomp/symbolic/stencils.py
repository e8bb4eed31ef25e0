"""The taps of a kernel or a pooling window, and the group's action on them."""

from collections.abc import Iterable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from gcomp.symbolic.groups import FiniteGroup, GroupError
from gcomp.symbolic.representations import FiniteRepresentation, build_permutation_matrices

IntTuple = tuple[int, ...]


class Stencil(NamedTuple):
    """`taps` are relative to the corner of their bounding box, which has this `size` and the offset `corner`.

    The leading taps are those that the spec declares. The others are their images under the group.
    """

    taps: tuple[IntTuple, ...]
    declared_count: int
    size: IntTuple
    corner: IntTuple

    @property
    def rotates_with_group(self) -> bool:
        return self.declared_count < len(self.taps)


def compute_hexagonal_distance(offset: Iterable[int]) -> int:
    """The number of steps from cell to cell, for an offset in axial coordinates."""
    row, column = offset
    return max(abs(row), abs(column), abs(row + column))


def preserves_hexagons(group: FiniteGroup) -> bool:
    if group.rank != 2:
        return False
    images = (matrix @ step for matrix in group.matrices for step in ((1, 0), (0, 1), (1, -1)))
    return all(compute_hexagonal_distance(image) == 1 for image in images)


@cache
def create_box_stencil(group: FiniteGroup, size: IntTuple, hexagonal: bool = False) -> Stencil:
    """All taps of a box, or of the hexagon in it, in row-major order. They rotate about the centre."""
    # Doubled, so that the half-integer offsets of an even kernel are integers.
    doubled = product(*(range(1 - side, side, 2) for side in size))
    offsets = [offset for offset in doubled if not hexagonal or compute_hexagonal_distance(offset) < size[0]]
    return _close_under_group(group, offsets, hexagonal)


@cache
def create_listed_stencil(
    group: FiniteGroup, offsets: tuple[IntTuple, ...], hexagonal: bool = False
) -> Stencil:
    """The taps at `offsets` and their images under the group, which rotates them about the offset zero."""
    return _close_under_group(group, [tuple(2 * n for n in offset) for offset in offsets], hexagonal)


def _close_under_group(group: FiniteGroup, doubled: list[IntTuple], hexagonal: bool) -> Stencil:
    images = (np.array(doubled) @ group.matrices.swapaxes(1, 2)).reshape(-1, group.rank)
    points = np.array(list(dict.fromkeys(map(tuple, images.tolist()))))
    low, high = points.min(axis=0), points.max(axis=0)
    if hexagonal:
        high = np.full(2, max(map(compute_hexagonal_distance, points)))
        low = -high
    if ((points - low) % 2).any():
        raise GroupError(f"{group} rotates the taps of this kernel to positions between the pixels")
    taps = tuple(map(tuple, ((points - low) // 2).tolist()))
    size, corner = (high - low) // 2 + 1, -(-low // 2)
    return Stencil(taps, len(doubled), tuple(size.tolist()), tuple(corner.tolist()))


@cache
def compute_tap_permutations(group: FiniteGroup, stencil: Stencil) -> np.ndarray:
    """Return an array whose entry `[g, tap]` is the index of the image of `tap` under g."""
    doubled = 2 * np.array(stencil.taps) + 1 - stencil.size
    indices = {tuple(offset): index for index, offset in enumerate(doubled.tolist())}
    return np.array([[indices[tuple(o)] for o in (doubled @ matrix.T).tolist()] for matrix in group.matrices])


@cache
def create_tap_representation(group: FiniteGroup, stencil: Stencil) -> FiniteRepresentation:
    matrices = build_permutation_matrices(compute_tap_permutations(group, stencil))
    return FiniteRepresentation(group, "stencil", matrices)
