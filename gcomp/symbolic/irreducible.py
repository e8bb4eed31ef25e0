"""The real irreps of a finite group, computed by decomposing its regular representation.

No step depends on a random number or on the basis that an eigensolver picks, so the result is canonical.
"""

from collections.abc import Iterable
from functools import cache
from itertools import product

import numpy as np

from gcomp.symbolic.exact import find_exact_matrices
from gcomp.symbolic.groups import FiniteGroup, make_read_only
from gcomp.symbolic.roots import is_rational, round_to_roots

# Far above rounding errors, and far below the gaps that groups of the allowed orders have.
_TOLERANCE = 1e-7


@cache
def derive_irrep_matrices(group: FiniteGroup) -> tuple[np.ndarray, ...]:
    """Return an `[order, dim, dim]` array for each irrep, by dimension and then by descending character."""
    ideals = (_find_minimal_ideal(group, space) for space in _find_isotypic_spaces(group))
    irreps = [_compute_left_action(group, ideal) for ideal in ideals]
    irreps.sort(key=lambda m: (m.shape[1], (-np.einsum("gii->g", m)).round(6).tolist()))
    return tuple(make_read_only(_round_to_exact(group, matrices)) for matrices in irreps)


def orthonormalize(vectors: Iterable[np.ndarray]) -> np.ndarray:
    """Gram-Schmidt: return orthonormal rows, skipping each vector that depends on the earlier ones."""
    basis: list[np.ndarray] = []
    for vector in vectors:
        for _ in range(2 if basis else 0):  # the second pass removes the rounding errors of the first
            vector = vector - np.array(basis) @ vector @ np.array(basis)
        if (length := np.linalg.norm(vector)) > _TOLERANCE:
            basis.append(vector / length)
    return np.array(basis)


def _split_eigenspaces(group: FiniteGroup, space: np.ndarray, elements: np.ndarray) -> list[np.ndarray]:
    """Splits the columns of `space` by right multiplication with the sum of `elements` and their inverses.

    That commutes with the left action, so each part is a representation again. Eigenvalues descend.
    """
    operator = space.T @ space[group.products[:, elements]].sum(axis=1)
    values, vectors = np.linalg.eigh(operator + operator.T)
    cuts = np.flatnonzero(np.diff(values) > _TOLERANCE) + 1
    return np.split(space @ vectors, cuts, axis=1)[::-1]


def _find_isotypic_spaces(group: FiniteGroup) -> list[np.ndarray]:
    """Return the isotypic components of the regular representation, which the class sums separate."""
    conjugates = group.products[group.products, group.inverses[:, None]]
    spaces = [np.eye(group.order)]
    for members in sorted({tuple(np.unique(column)) for column in conjugates.T}):
        spaces = [part for space in spaces for part in _split_eigenspaces(group, space, np.array(members))]
    return spaces


def _find_minimal_ideal(group: FiniteGroup, space: np.ndarray) -> np.ndarray:
    """One copy of the irrep. The smallest eigenspaces follow axes of symmetry, so matrices are sparse.

    A first pass takes only spaces with a rational idempotent, which keeps a rational irrep rational.
    """
    for rational, element in product((True, False), range(group.order)):
        parts = _split_eigenspaces(group, space, np.array([element]))
        if len(parts) > 1:
            allowed = (part for part in parts if not rational or all(map(is_rational, part @ part[0])))
            space = min(allowed, key=lambda part: part.shape[1], default=space)
    return space


def _compute_left_action(group: FiniteGroup, ideal: np.ndarray) -> np.ndarray:
    """The left action, in the basis that the translates of the ideal's idempotent give."""
    translations = group.products[group.inverses]
    basis = orthonormalize(ideal @ ideal.T).T
    return basis.T @ basis[translations]


def _round_to_exact(group: FiniteGroup, matrices: np.ndarray) -> np.ndarray:
    integers = np.rint(matrices) + 0.0
    # This check is exact too, and avoids importing sympy for the most common groups.
    if np.abs(matrices - integers).max() < _TOLERANCE and all(
        (integers @ integers[s] == integers[group.products[:, s]]).all() for s in group.generators
    ):
        return integers
    exact = find_exact_matrices(group, matrices)
    if exact is None:
        return round_to_roots(matrices)
    floats = {entry: float(entry.evalf(30)) for entry in set(exact.flat)}
    return np.vectorize(floats.get)(exact)
