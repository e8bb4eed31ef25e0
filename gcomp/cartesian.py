"""Conversion between Cartesian tensors and irreps, with e3nn's formulas, order and signs."""

from functools import cache
from math import sqrt

import numpy as np
import torch

from gcomp.runtime.checks import check_feature
from gcomp.symbolic.irreducible import orthonormalize
from gcomp.symbolic.o3 import Irrep, clebsch_gordan
from gcomp.symbolic.types import FeatureType

# The change of basis is dense, with up to 9 ** rank entries.
_MAX_RANK = 6


class CartesianTensor:
    """The tensors with the symmetry of a formula such as `ij`, `ij=ji` or `ijk=-jik`. Each index is a `1o`.

    `change_of_basis` is `[dim, 3, ..., 3]` in float64, with orthonormal rows.
    """

    def __init__(self, formula: str) -> None:
        self.formula = formula
        self.irreps, basis = _derive_basis(formula)
        self.change_of_basis = torch.tensor(basis, device="cpu")
        self.dim, *self._axes = basis.shape

    def from_cartesian(self, data: torch.Tensor) -> torch.Tensor:
        """From `[..., 3, ..., 3]` to `[..., dim]`. The part without the symmetry is projected out."""
        check_feature("data", data, ("...", *self._axes), data)
        return data.flatten(-len(self._axes)) @ self.change_of_basis.to(data).flatten(1).T

    def to_cartesian(self, data: torch.Tensor) -> torch.Tensor:
        """From `[..., dim]` to `[..., 3, ..., 3]`."""
        check_feature("data", data, ("...", self.dim), data)
        return (data @ self.change_of_basis.to(data).flatten(1)).unflatten(-1, self._axes)

    def from_vectors(self, *vectors: torch.Tensor) -> torch.Tensor:
        """Return the irreps of the outer product of `vectors`, one `[..., 3]` tensor for each index."""
        if len(vectors) != len(self._axes):
            raise ValueError(f"{self.formula!r} needs {len(self._axes)} vectors, got {len(vectors)}")
        for index, vector in enumerate(vectors):
            check_feature(f"vector {index}", vector, ("...", 3), vectors[0], "the first")
        outer = vectors[0]
        for vector in vectors[1:]:
            outer = (outer[..., :, None] * vector[..., None, :]).flatten(-2)
        return self.from_cartesian(outer.unflatten(-1, self._axes))

    def __repr__(self) -> str:
        return f"CartesianTensor({self.formula!r}): {self.irreps}"


def _parse_symmetries(formula: str) -> set[tuple[int, tuple[int, ...]]]:
    """Return the group of (sign, axis permutation) pairs that `formula` generates."""
    indices, *others = (term.strip() for term in formula.split("="))
    if not (indices.isalpha() and len(set(indices)) == len(indices) <= _MAX_RANK):
        raise ValueError(f"{formula!r} should start with 1 to {_MAX_RANK} different letters, like 'ij'")
    generators = []
    for term in others:
        letters = term.removeprefix("-")
        if sorted(letters) != sorted(indices):
            raise ValueError(f"{term!r} in {formula!r} should be a reordering of {indices!r}")
        generators.append((1 if letters == term else -1, [indices.index(letter) for letter in letters]))
    symmetries: set[tuple[int, tuple[int, ...]]] = set()
    frontier = {(1, tuple(range(len(indices))))}
    while frontier:
        symmetries |= frontier
        frontier = {(a * b, tuple(p[n] for n in q)) for a, p in frontier for b, q in generators} - symmetries
    return symmetries


def _list_couplings(rank: int) -> list[np.ndarray]:
    """Every way to couple the indices from left to right, as `[2 l + 1, 3, ..., 3]` tensors, sorted by l."""
    tensors = [np.eye(3)]
    for _ in range(rank - 1):
        tensors = [
            sqrt(2 * degree + 1) * np.einsum("kmi,m...->k...i", clebsch_gordan(degree, len(t) // 2, 1), t)
            for t in tensors
            for degree in range(abs(len(t) // 2 - 1), len(t) // 2 + 2)
        ]
        tensors.sort(key=len)
    return tensors


@cache
def _derive_basis(formula: str) -> tuple[FeatureType, np.ndarray]:
    symmetries = sorted(_parse_symmetries(formula))
    rank = len(symmetries[0][1])
    couplings, fields = _list_couplings(rank), []
    for dim in sorted(set(map(len, couplings))):
        same_degree = np.array([tensor for tensor in couplings if len(tensor) == dim])
        # By Schur's lemma, one component shows how the symmetry mixes the couplings.
        first, count = same_degree[:, 0], len(same_degree)
        summed = sum(sign * first.transpose(0, *(1 + n for n in order)) for sign, order in symmetries)
        projector = first.reshape(count, -1) @ np.reshape(summed, (count, -1)).T / len(symmetries)
        fields += [np.tensordot(mixture, same_degree, 1) for mixture in orthonormalize(projector)]
    if not fields:
        raise ValueError(f"only the zero tensor has the symmetry {formula!r}")
    irreps = FeatureType.of((1, Irrep(len(field) // 2, (-1) ** rank)) for field in fields)
    return irreps, np.concatenate(fields)
