"""The Fourier transform of any representation of a finite group: its split into irreps."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gcomp.symbolic.groups import make_read_only
from gcomp.symbolic.irreducible import orthonormalize
from gcomp.symbolic.representations import FiniteRepresentation, irreps
from gcomp.symbolic.roots import round_to_roots


class IrrepCopy(NamedTuple):
    """Orthogonal `rows` of equal norm, scaled so that the largest absolute entry is 1.

    For an irrep of real type they span one copy of it and transform as its components do, so an equivariant
    map scales them all by one factor. For other types such a map mixes them, so each row is a copy of its
    own.
    """

    irrep: int
    rows: np.ndarray


@cache
def derive_fourier_basis(representation: FiniteRepresentation) -> tuple[IrrepCopy, ...]:
    """An orthogonal basis, irrep by irrep. For the regular representation it holds the irreps' entries."""
    if not representation.group.is_listed:
        return _split_defining(representation.dim)
    return tuple(
        IrrepCopy(index, make_read_only(round_to_roots(rows / np.abs(rows).max())))
        for index, irrep in enumerate(irreps(representation.group))
        for rows in _find_copies(irrep, representation.matrices)
    )


def _split_defining(point_count: int) -> tuple[IrrepCopy, ...]:
    """A large symmetric group only permutes its points, so their sum and Helmert's contrasts span irreps."""
    contrasts = (np.tri(point_count, k=-1) - np.diag(range(point_count)))[1:]
    total = IrrepCopy(0, np.ones((1, point_count)))
    if point_count == 1:
        return (total,)
    rows = contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True)
    return total, IrrepCopy(1, rows / np.abs(rows).max())


def _find_copies(irrep: FiniteRepresentation, action: np.ndarray) -> Iterator[np.ndarray]:
    weights = irrep.matrices[:, :, 0] if irrep.commutant_dim == 1 else irrep.character[:, None]
    # Up to a factor, the first operator is a projector, and the others map its image to the other rows.
    operators = np.tensordot(weights.T, action, 1)
    for first_row in orthonormalize(operators[0]):
        yield operators @ first_row


def find_patch_orbits(
    taps: FiniteRepresentation, components: FiniteRepresentation
) -> Iterator[tuple[tuple[tuple[int, int], ...], FiniteRepresentation]]:
    """Yield each orbit of (tap, component) pairs, and the group's action on it.

    An orbit starts with the images of its first pair in element order, so the action on a free orbit of a
    permutation representation is exactly the regular representation.
    """
    tap_images = taps.matrices.argmax(axis=1)
    nonzeros = [np.argwhere(components.matrices[:, :, c]) for c in range(components.dim)]
    visited: set[tuple[int, int]] = set()
    for first in ((tap, c) for c in range(components.dim) for tap in range(taps.dim)):
        if first in visited:
            continue
        members = [first]
        visited.add(first)
        for tap, component in members:
            elements, images = nonzeros[component].T
            for member in zip(tap_images[elements, tap].tolist(), images.tolist()):
                if member not in visited:
                    visited.add(member)
                    members.append(member)
        t, c = np.array(members).T
        action = taps.matrices[:, t[:, None], t] * components.matrices[:, c[:, None], c]
        yield tuple(members), FiniteRepresentation(taps.group, "orbit", action)
