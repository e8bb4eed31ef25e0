"""The band-limited solutions of the kernel constraint, for groups that need not map the grid to itself.

The group acts on each ring harmonic by a representation, so a filter that is a harmonic times a tensor is
equivariant if that tensor is an invariant of harmonic, source and target together.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, product
from math import gcd
from typing import Any, NamedTuple, cast

import numpy as np

from gcomp.symbolic.groups import (
    MAX_SIZE,
    POINT_GROUPS,
    FiniteGroup,
    GroupError,
    create_polygon_group,
    lattice_group,
)
from gcomp.symbolic.o3 import Irrep, clebsch_gordan, wigner_d
from gcomp.symbolic.planar import (
    PLANAR_GROUPS,
    PlanarIrrep,
    compute_frequency_matrices,
    is_polygon_group,
    list_planar_elements,
)
from gcomp.symbolic.representations import (
    FiniteRepresentation,
    as_finite,
    create_representation,
    frequency,
    get_planar_spec,
)
from gcomp.symbolic.rings import DECIMALS, MIN_ENERGY, Harmonic, Rings, sample_harmonics
from gcomp.symbolic.sharing import FilterEntry, SharingPattern, expand_sharing_pattern
from gcomp.symbolic.subgroups import as_polygon_group, embed_planar_subgroup
from gcomp.symbolic.types import Representation

# C(n) or D(n), or one of the names SO2, O2, SO3 and O3
SteerableGroup = FiniteGroup | str

_LATTICE_SUBGROUPS = {"SO2": "p4", "O2": "p4m", "SO3": "p432", "O3": "pm3m"}


class IrrepRows(NamedTuple):
    """One copy of an irrep, with `rows` that transform as its components. A complex irrep commutes with a
    rotation, so an equivariant map mixes its two rows."""

    irrep: int
    rows: np.ndarray
    is_complex: bool = False


# The indices of a subspace that the group keeps, and its split into irreps
Subspace = tuple[list[int], list[IrrepRows]]


@cache
def find_lattice_subgroup(group: SteerableGroup) -> FiniteGroup:
    """Return the lattice group of the elements of `group` that map the grid to itself."""
    if isinstance(group, str):
        return lattice_group(_LATTICE_SUBGROUPS[group])
    rotation_count, has_reflections = classify_polygon_group(group)
    key = gcd(rotation_count, 4), has_reflections
    return lattice_group(next(name for name in POINT_GROUPS if POINT_GROUPS[name] == key))


def keeps_grid(group: SteerableGroup) -> bool:
    return not isinstance(group, str) and group.order == find_lattice_subgroup(group).order


def find_planar_subgroup(group: SteerableGroup, written: FiniteGroup) -> FiniteGroup:
    """Return the subgroup C(n) or D(n) of a planar `group`. `written` may be the name of a lattice group."""
    if not is_polygon_group(polygon := as_polygon_group(written)):
        raise GroupError(f"a subgroup of {group} is written as C(n) or D(n) here, not as {written}")
    if group == "SO2" and classify_polygon_group(polygon)[1]:
        raise GroupError(f"{written} is no subgroup of {group}")
    return polygon if isinstance(group, str) else embed_planar_subgroup(group, polygon)


def classify_polygon_group(group: FiniteGroup) -> tuple[int, bool]:
    """Return the number of rotations in a finite planar group, and whether it has reflections."""
    reflections = [is_reflection for _, is_reflection in list_planar_elements(group)]
    return reflections.count(False), any(reflections)


def list_subgroup_elements(group: SteerableGroup, subgroup: FiniteGroup) -> list[Any]:
    """Return each element of a lattice or polygon `subgroup` as an element of `group`: its index, or its
    orthogonal matrix if `group` is continuous."""
    if isinstance(group, str):
        return (subgroup.orthogonal_matrices if subgroup.rank else frequency(subgroup, 1).matrices).tolist()
    elements = list_planar_elements(group)
    return [elements.index((angle % 1, flip)) for angle, flip in list_planar_elements(subgroup)]


@cache
def restrict_to_lattice(representation: Representation, lattice: FiniteGroup) -> FiniteRepresentation:
    """Return the action of the lattice subgroup on the same components."""
    if isinstance(representation, FiniteRepresentation):
        matrices = representation.matrices[list_subgroup_elements(representation.group, lattice)]
    elif isinstance(representation, Irrep):
        matrices = np.array([wigner_d(representation, matrix) for matrix in lattice.matrices]).round(DECIMALS)
    else:
        matrices = create_representation(lattice, get_planar_spec(cast(PlanarIrrep, representation))).matrices
    return FiniteRepresentation(lattice, str(representation), matrices)


@dataclass(frozen=True)
class SteerableBasis:
    """The filters from the direct sum of `sources` to that of `targets`.

    They are ordered by ring, frequency, source, target and invariant. A profile is one component of a
    harmonic, and the `tap` of an entry of `pattern` is the index of a profile.
    """

    group: SteerableGroup
    sources: tuple[Representation, ...]
    targets: tuple[Representation, ...]
    rings: Rings

    @property
    def harmonics(self) -> tuple[Harmonic, ...]:
        return self._solution[0]

    @property
    def pattern(self) -> SharingPattern:
        return self._solution[1]

    @property
    def profiles(self) -> np.ndarray:
        """`[profile, tap]`"""
        return np.concatenate([harmonic.values for harmonic in self.harmonics])

    @cached_property
    def _solution(self) -> tuple[tuple[Harmonic, ...], SharingPattern]:
        harmonics, pattern, first_profile = [], list[tuple[FilterEntry, ...]](), 0
        for harmonic in sample_harmonics(self.rings):
            previous_count = len(pattern)
            for (first_source, source), (first_target, target) in product(*map(_locate, self._factors)):
                for tensor in _solve_constraint(self._get_action(harmonic.frequency), source, target):
                    # The taps may all lie on the zeros of one component of the harmonic.
                    if ((tensor @ harmonic.values) ** 2).sum() > MIN_ENERGY:
                        pattern.append(_list_entries(tensor, first_profile, first_source, first_target))
            if len(pattern) > previous_count:
                harmonics.append(harmonic)
                first_profile += len(harmonic.values)
        return tuple(harmonics), tuple(pattern)

    @cached_property
    def _polygon(self) -> FiniteGroup | None:
        """A finite planar group with the same invariants and irreps up to the frequencies in use."""
        if self.group not in PLANAR_GROUPS:
            return None if isinstance(self.group, str) else self.group
        highest = max(cast(PlanarIrrep, irrep).frequency for irrep in self.sources + self.targets)
        total = highest + max(self.rings.max_frequencies)
        if 2 * total >= MAX_SIZE:
            reason = f"the frequencies of a field and a ring may sum to at most {MAX_SIZE // 2 - 1}"
            raise GroupError(f"{reason}, and these sum to {total}")
        return create_polygon_group(max(2 * total + 1, 3), self.group == "O2")

    @cached_property
    def _factors(self) -> list[Sequence[Representation]]:
        """The sources and the targets, with those of SO2 and O2 restricted to `_polygon`."""
        if self.group not in PLANAR_GROUPS:
            return [self.sources, self.targets]
        assert self._polygon
        specs = (
            [get_planar_spec(cast(PlanarIrrep, r)) for r in reps] for reps in (self.sources, self.targets)
        )
        return [[create_representation(self._polygon, spec) for spec in side] for side in specs]

    def _get_action(self, k: int) -> Representation:
        """Return the representation by which the harmonics of frequency `k` transform."""
        if self._polygon:
            return frequency(self._polygon, k)
        return Irrep(k, (-1) ** k if self.group == "O3" else 1)

    def decompose_patch(self, side: int) -> Iterator[tuple[list[tuple[int, int]], list[IrrepRows]]]:
        """Yield each orbit of (profile, component) pairs of the sources, or for `side` 1 of the targets, and
        its split into irreps."""
        first_profiles = accumulate((len(harmonic.values) for harmonic in self.harmonics), initial=0)
        for harmonic, first_profile in zip(self.harmonics, first_profiles):
            for first, rep in _locate(self._factors[side]):
                for indices, copies in _decompose_product(self._get_action(harmonic.frequency), rep):
                    yield [(first_profile + n // rep.dim, first + n % rep.dim) for n in indices], copies

    def decompose_fields(self, side: int) -> Iterator[Subspace]:
        """Yield each orbit of the components of the sources, or for `side` 1 of the targets."""
        for first, rep in _locate(self._factors[side]):
            for indices, copies in _decompose_product(self._get_action(0), rep):
                yield [first + n for n in indices], copies


derive_steerable_basis = cache(SteerableBasis)


def _locate(representations: Sequence[Representation]) -> Iterator[tuple[int, Representation]]:
    """Yield the first component of each representation in their direct sum, and the representation."""
    return zip(accumulate((rep.dim for rep in representations), initial=0), representations)


def _list_entries(tensor: np.ndarray, profile: int, source: int, target: int) -> tuple[FilterEntry, ...]:
    positions = np.argwhere(tensor).tolist()
    return tuple(
        FilterEntry(profile + p, source + s, target + t, float(tensor[t, s, p])) for t, s, p in positions
    )


@cache
def _solve_constraint(harmonic: Representation, source: Representation, target: Representation) -> np.ndarray:
    """Return the invariants as `[weight, target, source, harmonic]`. Each keeps the variance of a field."""
    if not (isinstance(harmonic, Irrep) and isinstance(source, Irrep) and isinstance(target, Irrep)):
        tensors = expand_sharing_pattern(*map(as_finite, (harmonic, source, target)))
    elif target in harmonic * source:
        tensors = clebsch_gordan(harmonic.degree, source.degree, target.degree).T[None]
    else:
        return np.zeros(0)
    energies = (tensors**2).sum(axis=(1, 2, 3), keepdims=True) / target.dim
    return (tensors / np.sqrt(energies)).round(DECIMALS)


@cache
def _decompose_product(harmonic: Representation, field: Representation) -> list[Subspace]:
    """Split the tensor product, with the harmonic's components as the outer index."""
    if isinstance(harmonic, Irrep) and isinstance(field, Irrep):
        copies = []
        for irrep in harmonic * field:
            rows = clebsch_gordan(harmonic.degree, field.degree, irrep.degree).reshape(-1, irrep.dim).T
            copies.append(IrrepRows(2 * irrep.degree + (irrep.parity < 0), _normalize_rows(rows)))
        return [(list(range(harmonic.dim * field.dim)), copies)]
    harmonic, field = as_finite(harmonic), as_finite(field)
    size, irreps = harmonic.dim * field.dim, list_planar_irreps(field.group)
    action = np.einsum("gab,gij->gaibj", harmonic.matrices, field.matrices).reshape(-1, size, size)
    return list(decompose_action(action, irreps))


def intersect_polygon_groups(groups: Iterable[FiniteGroup]) -> FiniteGroup:
    rotation_counts, reflections = zip(*map(classify_polygon_group, groups))
    return create_polygon_group(gcd(*rotation_counts), all(reflections))


@cache
def list_planar_irreps(group: FiniteGroup) -> list[np.ndarray]:
    """Return the `[order, dim, dim]` matrices of each real irrep of a finite planar group, by frequency."""
    (rotation_count, has_reflections), irreps = classify_polygon_group(group), []
    for k in range(rotation_count // 2 + 1):
        matrices = compute_frequency_matrices(group, k)
        diagonal = [matrices[:, :1, :1], matrices[:, 1:, 1:]][: 1 + has_reflections]
        irreps += [matrices] if 2 * k % rotation_count else diagonal
    return irreps


def decompose_action(action: np.ndarray, irreps: Sequence[np.ndarray]) -> Iterator[Subspace]:
    """Split the `[order, dim, dim]` matrices of a representation into orbits of components, and those into
    `irreps`, which are of real or complex type."""
    is_linked, remaining = np.abs(action).sum(axis=0) > 1e-9, set(range(action.shape[1]))
    while remaining:
        indices = [min(remaining)]
        for index in indices:
            indices += [n for n in np.flatnonzero(is_linked[index]).tolist() if n not in indices]
        remaining -= set(indices)
        yield indices, find_irrep_rows(action[:, np.array(indices)[:, None], indices], irreps)


def find_irrep_rows(action: np.ndarray, irreps: Sequence[np.ndarray]) -> list[IrrepRows]:
    copies = []
    for index, irrep in enumerate(irreps):
        is_complex = bool((np.einsum("gii->g", irrep) ** 2).mean() > 1.5)
        # Up to a factor, the first operator is a projector, and the others map its image to the other rows.
        operators = np.tensordot(irrep[:, :, 0].T, action, 1)
        projector = np.eye(action.shape[1])
        for column in operators[0]:
            if np.linalg.norm(seed := projector @ column) > 1e-6:
                rows = operators @ seed
                projector = projector - rows.T @ rows / (rows[0] @ rows[0])
                copies.append(IrrepRows(index, _normalize_rows(rows), is_complex))
    return copies


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scale the largest entry to 1. Rounding makes equal entries equal floats, which butterflies need."""
    return (rows / np.abs(rows).max()).round(DECIMALS - 1) + 0.0
