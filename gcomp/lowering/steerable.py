"""Steerable convolution. Its weights are the coefficients of the basis, so no filter is expanded.

The operation carries two factorizations. That of its taps is block diagonal under the subgroup that keeps
the grid. That of its profiles is block diagonal under the whole group.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, product

import numpy as np

from gcomp.algebra.convolution import BasisVector, Channels, Convolution, Factorization, Orbit, Profiles
from gcomp.lowering.convolution import list_pattern_entries
from gcomp.symbolic.fourier import find_patch_orbits
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.representations import FiniteRepresentation, irreps, trivial
from gcomp.symbolic.steerable import (
    IrrepRows,
    SteerableBasis,
    Subspace,
    find_irrep_rows,
    find_lattice_subgroup,
    restrict_to_lattice,
)
from gcomp.symbolic.stencils import IntTuple, create_box_stencil, create_tap_representation
from gcomp.symbolic.types import Representation

# The (tap or profile, component) members of an orbit, and its split into irreps
_SplitOrbit = tuple[list[tuple[int, int]], list[IrrepRows]]


def lower_steerable_convolution(
    basis: SteerableBasis, source_fields: int, target_fields: int, stride: IntTuple, padding: IntTuple
) -> Convolution:
    """`padding` is the leading padding. `basis` must have at least one filter."""
    rings = basis.rings
    taps = product(*([n * rings.dilation - pad for n in range(rings.size)] for pad in padding))
    (factorization, adjoint_factorization), profiles = _factorize_basis(basis)
    return Convolution(
        name="conv",
        taps=tuple(taps),
        stride=stride,
        divisor=(1,) * rings.rank,
        source=Channels(sum(rep.dim for rep in basis.sources), source_fields),
        target=Channels(sum(rep.dim for rep in basis.targets), target_fields),
        weights=len(basis.pattern),
        entries=list_pattern_entries(basis.pattern),
        factorization=factorization,
        adjoint_factorization=adjoint_factorization,
        profiles=profiles,
    )


@cache
def _factorize_basis(basis: SteerableBasis) -> tuple[list[Factorization], Profiles | None]:
    """Return the factorization of the taps and its adjoint, and the profiles unless they are the taps."""
    by_profile = [_factorize(basis.decompose_patch(n), basis.decompose_fields(1 - n)) for n in (0, 1)]
    if basis.profiles.tolist() == [[1.0]]:
        return by_profile, None
    lattice, sides = find_lattice_subgroup(basis.group), (basis.sources, basis.targets)
    taps = create_tap_representation(lattice, create_box_stencil(lattice, (basis.rings.size,) * lattice.rank))
    by_tap = []
    for sources, targets in (sides, sides[::-1]):
        subspaces = _list_orbits(lattice, trivial(lattice), targets)
        components = (([component for _, component in members], copies) for members, copies in subspaces)
        by_tap.append(_factorize(_list_orbits(lattice, taps, sources), components))
    return by_tap, Profiles(tuple(map(tuple, basis.profiles.tolist())), *by_profile)


def _list_orbits(
    lattice: FiniteGroup, taps: FiniteRepresentation, fields: Sequence[Representation]
) -> list[_SplitOrbit]:
    return [
        ([(tap, first + component) for tap, component in members], _split_into_irreps(action))
        for first, rep in zip(accumulate((rep.dim for rep in fields), initial=0), fields)
        for members, action in find_patch_orbits(taps, restrict_to_lattice(rep, lattice))
    ]


@cache
def _split_into_irreps(action: FiniteRepresentation) -> list[IrrepRows]:
    return find_irrep_rows(action.matrices, [irrep.matrices for irrep in irreps(action.group)])


def _factorize(patch: Iterable[_SplitOrbit], target: Iterable[Subspace]) -> Factorization:
    counts, subspaces = Counter[int](), list(target)
    orbits = tuple(Orbit(tuple(members), _list_modes(copies, counts)) for members, copies in patch)
    identity = np.eye(sum(len(indices) for indices, _ in subspaces))
    embedded = [c._replace(rows=c.rows @ identity[indices]) for indices, copies in subspaces for c in copies]
    return Factorization(orbits, _list_modes(embedded, Counter()))


def _list_modes(copies: Iterable[IrrepRows], counts: Counter[int]) -> tuple[BasisVector, ...]:
    """Each copy takes the next slot of its irrep in `counts`. The rows of a complex one take a slot each."""
    modes: list[BasisVector] = []
    for irrep, rows, is_complex in copies:
        for slot in rows[:, None] if is_complex else [rows]:
            modes += (BasisVector(irrep, n, counts[irrep], tuple(row)) for n, row in enumerate(slot.tolist()))
            counts[irrep] += 1
    return tuple(modes)
