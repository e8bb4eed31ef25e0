"""Functions of hexagonal grids. Between layers only the cells of the hexagon have rows, so its shape is
`(batch, cells, 1)`. `square` is the shape of the array around it."""

import torch

from gcomp.algebra.sampling import count_hexagon_cells
from gcomp.runtime.constants import cache_on_cpu
from gcomp.runtime.lattice import create_hexagon_mask
from gcomp.symbolic.stencils import IntTuple, compute_hexagonal_distance


def measure_hexagon(square: IntTuple) -> tuple[int, ...]:
    """Return the row count, and then the packed shape."""
    cells = count_hexagon_cells(square[1])
    return square[0] * cells, square[0], cells, 1


def pack_hexagon(x: torch.Tensor, square: IntTuple) -> torch.Tensor:
    return x.index_select(0, _get_cell_rows(x, square[0], square[1]))


def unpack_hexagon(x: torch.Tensor, square: IntTuple) -> torch.Tensor:
    # `index_add_` moves whole rows at once, unlike `index_copy_`.
    zeros = x.new_zeros(square[0] * square[1] * square[2], x.shape[1])
    return zeros.index_add_(0, _get_cell_rows(x, square[0], square[1]), x)


def upsample_triangles(x: torch.Tensor, square: IntTuple, factor: int) -> torch.Tensor:
    """Linear interpolation inside each triangle of neighbouring cells."""
    side, reach = factor * (square[1] - 1) + 1, factor - 1
    spread = x.new_zeros(square[0], side + 2 * reach, side + 2 * reach, x.shape[1])
    spread[:, reach : reach + side : factor, reach : reach + side : factor] = x.reshape(*square, x.shape[1])
    result = x.new_zeros(square[0], side, side, x.shape[1])
    for row in range(2 * reach + 1):
        for column in range(2 * reach + 1):
            if (weight := 1 - compute_hexagonal_distance((row - reach, column - reach)) / factor) > 0:
                result = result + weight * spread[:, row : row + side, column : column + side]
    return result.flatten(0, 2)


@cache_on_cpu
def _get_cell_rows(reference: torch.Tensor, batch: int, side: int) -> torch.Tensor:
    """Return the cells' rows in the array."""
    # Unlike `nonzero`, sorting has a size that is known beforehand.
    outside = ~create_hexagon_mask(side, reference.device).flatten()
    cells = outside.to(torch.uint8).argsort(stable=True)[: count_hexagon_cells(side)]
    return (torch.arange(batch, device=reference.device)[:, None] * (side * side) + cells).flatten()
