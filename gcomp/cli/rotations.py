"""Measures the error of a steerable model under the rotations that do not map pixels to pixels."""

from collections.abc import Sequence
from typing import Any

import torch

from gcomp import testing
from gcomp.runtime.model import Model
from gcomp.support.torch_internals import pytree
from gcomp.symbolic.steerable import SteerableGroup, list_subgroup_elements

# In pixels. A grid cannot hold the rotation of finer detail.
_BLUR_SIGMA = 2.0


def list_other_elements(group: SteerableGroup, subgroup: SteerableGroup, exact: Sequence[Any]) -> list[Any]:
    """Return the elements of `subgroup` that are not in `exact`, or a few, as elements of `group`."""
    if isinstance(subgroup, str):
        return testing.sample_elements(subgroup, None)
    return [element for element in list_subgroup_elements(group, subgroup) if element not in exact]


def measure_rotation_error(model: Model, arguments: Sequence[Any], elements: Sequence[Any]) -> float:
    """Return the largest relative error under `elements`. Each input grid is blurred and faded out towards
    its inscribed ball, and result grids are compared in the ball of half that radius."""
    arguments = [
        _smooth_grid(x) if getattr(port, "windows", ()) else x
        for port, x in zip(model.inputs.values(), arguments)
    ]
    results, errors = pytree.tree_leaves(model(*arguments)), []
    for element in elements:
        rotated = model(*(port.act(element, x) for port, x in zip(model.inputs.values(), arguments)))
        for port, actual, result in zip(model.outputs, pytree.tree_leaves(rotated), results):
            expected = port.act(element, result)
            if getattr(port, "windows", ()):
                radii = _compute_radii(result)
                actual, expected = (x[:, :, radii <= radii.min().clamp(min=0.5)] for x in (actual, expected))
            errors.append(testing.compute_relative_error(actual, expected))
    return max(errors)


def _list_offsets(grid: torch.Tensor) -> list[torch.Tensor]:
    return [torch.arange(side).to(grid) - (side - 1) / 2 for side in grid.shape[2:]]


def _compute_radii(grid: torch.Tensor) -> torch.Tensor:
    """Return each pixel's distance from the centre, relative to half the shortest side."""
    return (
        torch.stack(torch.meshgrid(*_list_offsets(grid), indexing="ij")).norm(dim=0) * 2 / min(grid.shape[2:])
    )


def _smooth_grid(grid: torch.Tensor) -> torch.Tensor:
    for axis, offsets in enumerate(_list_offsets(grid), 2):
        blur = torch.exp(-0.5 * ((offsets[:, None] - offsets) / _BLUR_SIGMA) ** 2)
        grid = (grid.movedim(axis, -1) @ (blur / blur.norm(dim=0))).movedim(-1, axis)
    return grid * torch.cos(torch.pi / 2 * _compute_radii(grid).clamp(max=1)) ** 2
