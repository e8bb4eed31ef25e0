"""The mask of `disk_mask`."""

import torch

from gcomp.runtime.constants import cache_on_cpu
from gcomp.runtime.extern_ops.grids import grid_to_rows, rows_to_grid
from gcomp.symbolic.stencils import IntTuple


def mask_disk(x: torch.Tensor, shape: IntTuple, margin: float, sigma: float, hexagonal: bool) -> torch.Tensor:
    """`margin` is in percent of the radius."""
    return grid_to_rows(rows_to_grid(x, shape) * _get_mask(x, shape[1:], margin, sigma, hexagonal))


@cache_on_cpu
def _get_mask(x: torch.Tensor, sides: IntTuple, margin: float, sigma: float, hexagonal: bool) -> torch.Tensor:
    axes = [torch.arange(side, dtype=torch.float64, device=x.device) for side in sides]
    axes = [axis - axis[-1] / 2 for axis in axes]
    offsets = [axis.view(-1, *[1] * (len(axes) - 1 - n)) for n, axis in enumerate(axes)]
    squares = sum(offset * offset for offset in offsets)
    squared_radius = (torch.stack([axis[-1] for axis in axes]).min() * (1 - margin / 100)) ** 2
    if hexagonal:
        # The axes are 60 degrees apart, and the disk touches the middle of each side.
        squares, squared_radius = squares + offsets[0] * offsets[1], 0.75 * squared_radius
    exponents = (squared_radius - squares).clamp(max=0) / sigma**2
    # Subnormal factors would make each later layer slow.
    return exponents.exp().masked_fill(exponents < -40, 0).to(x.dtype)
