"""Rotates, reflects and shifts the pixels of a `[batch, channels, sides...]` grid."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F


def create_hexagon_mask(side: int, device: torch.device) -> torch.Tensor:
    """Which cells of an odd square array belong to its centred hexagon, in axial coordinates."""
    offsets = torch.arange(side, device=device) - side // 2
    return (offsets[:, None] + offsets).abs() <= side // 2


def transform_grid(matrix: np.ndarray, grid: torch.Tensor) -> torch.Tensor:
    """Moves the pixel at offset p from the centre to `matrix @ p`, which exchanges and reverses axes."""
    axes, sources = np.nonzero(matrix)
    permuted = grid.permute(0, 1, *(2 + sources).tolist())
    return permuted.flip((2 + axes[matrix[axes, sources] < 0]).tolist())


def rotate_grid(matrix: np.ndarray, grid: torch.Tensor) -> torch.Tensor:
    """As `transform_grid`, for any orthogonal `matrix`. It interpolates, with zeros outside."""
    if np.allclose(matrix, matrix.round(), rtol=0, atol=1e-9):
        return transform_grid(matrix.round(), grid)
    sides = grid.new_tensor(grid.shape[2:])
    axes = [torch.arange(side).to(grid) - (side - 1) / 2 for side in grid.shape[2:]]
    sources = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1) @ grid.new_tensor(matrix)
    # `grid_sample` takes the last axis first, scaled so that the border is at 1.
    positions = (2 * sources / sides).flip(-1).expand(len(grid), *sources.shape)
    return F.grid_sample(grid, positions, "bicubic" if len(axes) == 2 else "bilinear", align_corners=False)


def transform_hexagon(matrix: np.ndarray, grid: torch.Tensor) -> torch.Tensor:
    """As `transform_grid`, for any matrix that preserves the hexagon. Cells outside it become zero."""
    side = grid.shape[-1]
    cells = create_hexagon_mask(side, torch.device("cpu")).nonzero().T
    images = torch.tensor(matrix) @ (cells - side // 2) + side // 2
    result = torch.zeros_like(grid)
    result[:, :, *images] = grid[:, :, *cells]
    return result


def shift_grid(grid: torch.Tensor, shift: Sequence[int], wraps: bool) -> torch.Tensor:
    """Move the pixel at p to `p + shift`, cyclically if `wraps`, and otherwise filling with zeros."""
    for axis, amount in enumerate(shift, 2):
        grid, side = grid.roll(amount, axis), grid.shape[axis]
        if not wraps:
            sources = torch.arange(side, device=grid.device) - amount
            grid = grid.index_fill(axis, ((sources < 0) | (sources >= side)).nonzero()[:, 0], 0)
    return grid
