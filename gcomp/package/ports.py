"""A model's arguments and results, as the plain data from which the runtime makes its ports."""

from typing import Any

import numpy as np

from gcomp.algebra.sampling import SizeConstraint, SizeExpression
from gcomp.checker.inputs import Input
from gcomp.checker.model import CheckedModel
from gcomp.checker.symmetry import is_steered
from gcomp.layers.framework.values import Feature, GraphInput, Grid, IndexInput
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.planar import PlanarIrrep
from gcomp.symbolic.representations import FiniteRepresentation, get_planar_spec
from gcomp.symbolic.steerable import list_subgroup_elements


def describe_port(model: CheckedModel, name: str, value: Input, is_input: bool) -> dict[str, Any]:
    port: dict[str, Any] = {"name": name, "text": str(value)}
    if isinstance(value, GraphInput):
        return port
    if isinstance(value, IndexInput):
        return port | {"count": value.count}
    model_group, port_group, grid = model.builder.group.finite, value.group.finite, value.domain
    windows: list[list[SizeConstraint]] = []
    shapes = []
    hexagonal = isinstance(grid, Grid) and model.builder.group.is_hexagonal
    if isinstance(grid, Grid):
        not_empty = SizeConstraint(model.name, SizeExpression(), 1, 1, 1, hexagonal, 0, hexagonal)
        constraints = model.builder.windows if is_input else {}
        windows = [[*constraints.get((name, axis), ()), not_empty] for axis in range(len(grid.sides))]
        # A 90-degree rotation maps a 6x8 grid to an 8x6 one, which must be accepted too.
        matrices = value.group.lattice.matrices[: 1 if hexagonal else None]
        if grid.shape:
            shapes = list(dict.fromkeys(map(tuple, (np.abs(matrices) @ grid.shape).tolist())))
    if subgroup := _find_exact_subgroup(model, value):
        port["exact_elements"] = list_subgroup_elements(model.builder.group.abstract, subgroup)
    return port | {
        "group": value.group.name,
        "summands": [(fields, str(rep), rep.dim) for fields, rep in value.type.summands],
        "width": value.type.dim,
        "windows": windows,
        "shapes": shapes,
        "generators": [group.definition for group in (model_group, port_group) if group],
        "representations": [
            get_planar_spec(rep) if isinstance(rep, PlanarIrrep) else rep.spec
            for _, rep in value.type.summands
            if isinstance(rep, FiniteRepresentation | PlanarIrrep)
        ],
        "hexagonal": hexagonal,
    }


def _find_exact_subgroup(model: CheckedModel, value: Feature) -> FiniteGroup | None:
    """Return the subgroup that acts exactly on `value`, if its elements are not among those of the spec."""
    if is_steered(model.builder.group, model.features):
        return value.group.lattice
    return value.group.finite if model.builder.group.is_planar else None
