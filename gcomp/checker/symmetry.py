"""The symmetry that a model's layers preserve."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gcomp.checker.model import CheckedModel
from gcomp.layers.framework.values import Feature, Grid, Group, list_approximate_layers
from gcomp.support.diagnostics import join_words
from gcomp.symbolic.groups import FiniteGroup, lattice_group
from gcomp.symbolic.quadrature import SAMPLE_SYMMETRIES
from gcomp.symbolic.steerable import (
    SteerableGroup,
    find_lattice_subgroup,
    intersect_polygon_groups,
    keeps_grid,
)
from gcomp.symbolic.subgroups import generate_subgroup


class PointSymmetry(NamedTuple):
    """`element_indices` index the preserved elements of `group`, which is None if no group is enumerated.

    If a larger group is preserved up to sampling errors, as on steerable grids, it is `approximate`.
    """

    name: str
    is_complete: bool
    group: FiniteGroup | None = None
    element_indices: Sequence[int] = ()
    approximate: SteerableGroup | None = None


class Translations(NamedTuple):
    """Shifts by multiples of `period` are preserved: only away from the border, unless `cyclic`."""

    period: list[int]
    cyclic: bool


def is_steered(declared_group: Group, features: Sequence[Feature]) -> bool:
    return declared_group.is_steerable and any(isinstance(feature.domain, Grid) for feature in features)


def find_point_symmetry(declared_group: Group, features: Sequence[Feature]) -> PointSymmetry:
    """Intersect the groups of all `features`, without the elements that their layers break."""
    if not (declared_group.is_steerable or declared_group.is_planar):
        acting = [(group, f.site.broken) for f in features if (group := f.group.finite) and group.is_listed]
        return _intersect_groups(declared_group, acting)
    polygons = {feature.group.finite for feature in features if feature.group.finite}
    remaining = intersect_polygon_groups(polygons) if polygons else declared_group.name
    is_complete = str(remaining) == declared_group.name
    if is_steered(declared_group, features):
        exact = _intersect_groups(declared_group, [(f.group.lattice, f.site.broken) for f in features])
        if len(exact.element_indices) < find_lattice_subgroup(remaining).order:
            return exact
        return exact._replace(
            is_complete=is_complete, approximate=None if keeps_grid(remaining) else remaining
        )
    if isinstance(remaining, str):
        return PointSymmetry(remaining, True)
    polygon = remaining
    if list_approximate_layers(features):
        polygon = intersect_polygon_groups([remaining, lattice_group(SAMPLE_SYMMETRIES[declared_group.name])])
    approximate = None if polygon == remaining else remaining
    return PointSymmetry(polygon.name, is_complete, polygon, range(polygon.order), approximate)


def _intersect_groups(
    declared_group: Group, acting: list[tuple[FiniteGroup, frozenset[int]]]
) -> PointSymmetry:
    if not acting:
        return PointSymmetry(declared_group.name, True)
    group, matrices = acting[0][0], set(acting[0][0].elements)
    for subgroup, broken in acting:
        if subgroup is not group or broken:
            matrices &= {matrix for index, matrix in enumerate(subgroup.elements) if index not in broken}
    indices = sorted(group.index_by_matrix[matrix] for matrix in matrices)
    if group == declared_group.finite and len(indices) == group.order:
        return PointSymmetry(group.name, True, group, indices)
    named = next((g for g, _ in acting if set(g.elements) == matrices), generate_subgroup(group, indices))
    name = named.name if named.order == len(indices) else f"the elements {join_words(indices)} of {group}"
    return PointSymmetry(name, False, group, indices)


def find_translations(model: CheckedModel) -> Translations | None:
    """Return None if the model has no grid, mixes grids of different strides or depends on positions."""
    grids = {f: f.domain for f in model.features if isinstance(f.domain, Grid)}
    strides = {feature: tuple(side.spacing for side in grid.sides) for feature, grid in grids.items()}
    if not strides or any(len({strides[x] for x in f.inputs if x in strides}) > 1 for f in strides):
        return None
    if any(feature.site.depends_on_position for feature in grids):
        return None
    period = [math.lcm(*(spacing.numerator for spacing in spacings)) for spacings in zip(*strides.values())]
    return Translations(period, all(f.site.wraps for f in strides) and not model.builder.group.is_hexagonal)
