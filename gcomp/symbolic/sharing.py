"""Weight sharing: the solutions of the equivariance constraint.

A filter K[tap] from source components to target components is equivariant if
`K[g tap] = target(g) K[tap] source(g)^T`: if it is an invariant of the three actions together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gcomp.symbolic.representations import FiniteRepresentation
from gcomp.symbolic.roots import round_to_roots


class FilterEntry(NamedTuple):
    """One position of a weight in the filter, and the weight's coefficient there."""

    tap: int
    source: int
    target: int
    coefficient: float


# The entries of each weight
SharingPattern = tuple[tuple[FilterEntry, ...], ...]


def count_invariants(*factors: FiniteRepresentation) -> int:
    """The number of independent invariants of a tensor product, from the characters or the orbits."""
    if not factors[0].group.is_listed:
        return len(find_orbits(*factors))
    return round(np.prod([factor.character for factor in factors], axis=0).mean())


@cache
def derive_sharing_pattern(
    taps: FiniteRepresentation, source: FiniteRepresentation, target: FiniteRepresentation
) -> SharingPattern:
    """Return an orthogonal basis of the equivariant filters.

    Each basis filter is 1 at its first nonzero position, in `[target, source, tap]` order. For permutation
    representations the basis filters are the indicator functions of the orbits of positions.
    """
    factors, pattern = (target, source, taps), []
    if all(factor.is_permutation for factor in factors):
        basis = [(positions, np.ones(len(positions))) for positions in find_orbits(*factors)]
    else:
        basis = list(_derive_invariants([factor.matrices for factor in factors]))
    for positions, values in basis:
        indices = np.unravel_index(positions, (target.dim, source.dim, taps.dim))[::-1]
        pattern.append(tuple(map(FilterEntry, *(axis.tolist() for axis in indices), values.tolist())))
    return tuple(pattern)


def expand_sharing_pattern(
    taps: FiniteRepresentation, source: FiniteRepresentation, target: FiniteRepresentation
) -> np.ndarray:
    """Return the basis filters as a dense `[weight, target, source, tap]` array."""
    pattern = derive_sharing_pattern(taps, source, target)
    filters = np.zeros((len(pattern), target.dim, source.dim, taps.dim))
    for weight, entries in enumerate(pattern):
        for entry in entries:
            filters[weight, entry.target, entry.source, entry.tap] = entry.coefficient
    return filters


def find_orbits(*factors: FiniteRepresentation) -> list[np.ndarray]:
    """Return the sorted orbits of flat positions in a product of permutation representations.

    Only the generators are used, so the group need not be enumerated.
    """
    shape, permutations = [factor.dim for factor in factors], []
    for generator in factors[0].group.generators:
        images = np.ix_(*(factor.matrices[generator].argmax(axis=0) for factor in factors))
        permutations.append(np.ravel_multi_index(images, shape).ravel())
    # Label propagation: each position converges to the smallest position in its orbit.
    labels = np.arange(len(permutations[0]))
    while ((lower := np.min([labels[labels], *(labels[p] for p in permutations)], axis=0)) < labels).any():
        labels = lower
    positions = np.argsort(labels, kind="stable")
    return np.split(positions, np.flatnonzero(np.diff(labels[positions])) + 1)


def _derive_invariants(actions: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Gram-Schmidt on the group averages of the unit tensors. Yields flat positions and their values."""
    shape = [action.shape[1] for action in actions]
    # The diagonal of the projector onto the invariants that are still missing.
    residual = _average_outer_products([np.einsum("gii->gi", action) for action in actions])
    basis_by_position: dict[int, list[tuple[np.ndarray, np.ndarray, float]]] = defaultdict(list)
    for pivot in range(len(residual)):
        if residual[pivot] < 1e-9:
            continue
        columns = [action[:, :, n] for action, n in zip(actions, np.unravel_index(pivot, shape))]
        tensor = _average_outer_products(columns)
        for positions, values, overlap in basis_by_position[pivot]:
            tensor[positions] -= overlap * values
        positions = np.flatnonzero(np.abs(tensor) > 1e-12)
        values = round_to_roots(tensor[positions] / tensor[pivot])
        overlaps = values / (values @ values)
        residual[positions] -= values * overlaps
        for position, overlap in zip(positions.tolist(), overlaps.tolist()):
            basis_by_position[position].append((positions, values, overlap))
        yield positions, values


def _average_outer_products(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """The mean over the group, which is the first axis, of the flattened outer product."""
    first, second, third = vectors
    order = len(first)
    return ((first[:, :, None] * second[:, None, :]).reshape(order, -1).T @ third).ravel() / order
