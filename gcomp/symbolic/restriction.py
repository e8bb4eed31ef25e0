"""Restriction of a representation to a subgroup, as a direct sum of the subgroup's representations."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.planar import PlanarIrrep, is_polygon_group
from gcomp.symbolic.representations import (
    FiniteRepresentation,
    create_representation,
    frequency,
    get_planar_spec,
    irreps,
    quotient,
    trivial,
    vector,
)
from gcomp.symbolic.roots import round_to_roots
from gcomp.symbolic.sharing import expand_sharing_pattern, find_orbits
from gcomp.symbolic.subgroups import generate_subgroup, list_cosets


class RestrictedSummand(NamedTuple):
    """The orthonormal `rows` map the original components to those of the subgroup's representation."""

    representation: FiniteRepresentation
    rows: np.ndarray


@cache
def restrict_representation(
    representation: FiniteRepresentation | PlanarIrrep, subgroup: FiniteGroup
) -> tuple[RestrictedSummand, ...]:
    """Split a permutation representation into orbits, keep rotations, and split any other into irreps."""
    if isinstance(representation, PlanarIrrep):
        rotation = create_representation(subgroup, get_planar_spec(representation))
        return (RestrictedSummand(rotation, np.eye(rotation.dim)),)
    matrices = np.array([representation.get_matrix(element) for element in subgroup.elements])
    restricted = FiniteRepresentation(subgroup, representation.name, matrices)
    if subgroup.rank and representation == vector(representation.group) and restricted == vector(subgroup):
        return (RestrictedSummand(vector(subgroup), np.eye(restricted.dim)),)
    is_rotation = representation.spec.kind == "frequency" and (
        subgroup.rank == 2 or is_polygon_group(subgroup)
    )
    if is_rotation and restricted == (rotation := frequency(subgroup, representation.spec.argument)):
        return (RestrictedSummand(rotation, np.eye(2)),)
    if representation.is_permutation:
        return tuple(_restrict_to_orbit(restricted, orbit[0]) for orbit in find_orbits(restricted))
    return tuple(_split_into_irreps(restricted))


def _restrict_to_orbit(restricted: FiniteRepresentation, component: int) -> RestrictedSummand:
    group, images = restricted.group, restricted.matrices[:, :, component]
    stabilizer = generate_subgroup(group, np.flatnonzero(images[:, component]).tolist())
    return RestrictedSummand(quotient(group, stabilizer), images[list_cosets(group, stabilizer)[:, 0]])


def _split_into_irreps(restricted: FiniteRepresentation) -> Iterator[RestrictedSummand]:
    """By Schur's lemma, the rows of an equivariant map onto an irrep are orthogonal and equally long."""
    projector = np.eye(restricted.dim)
    for irrep in irreps(restricted.group):
        for basis_map in expand_sharing_pattern(trivial(restricted.group), restricted, irrep):
            rows = basis_map[..., 0] @ projector
            if (length := np.linalg.norm(rows[0])) > 1e-7:
                rows = round_to_roots(rows / length)
                projector = projector - rows.T @ rows
                yield RestrictedSummand(irrep, rows)
