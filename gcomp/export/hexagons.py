"""The extern ops on hexagonal grids, in forms that can be traced and that ONNX has.

The node of a hexagon's rows records its square array, so that row-wise operations can run on that. Unless
another node reads the packed rows, only a mask before each window remains.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from gcomp.runtime.extern_ops import hexagons
from gcomp.runtime.extern_ops.grids import grid_to_rows, rows_to_grid
from gcomp.runtime.lattice import create_hexagon_mask


def pack_hexagon(x: Any, square: Any) -> Any:
    area, cells = square[1] * square[2], hexagons.measure_hexagon(square)[2]
    inside = _create_mask(square).flatten()
    positions = torch.where(inside, torch.arange(area, device=inside.device), area)
    indices = positions.topk(cells, largest=False)[0]
    rows = x.reshape(square[0], area, x.shape[1]).index_select(1, indices).flatten(0, 1)
    array: Any = rows_to_grid(x, square)
    rows.node.meta.update(array=array.node, square=square)
    return rows


def unpack_hexagon(x: Any, square: Any) -> Any:
    inside = _create_mask(square)
    if "array" in x.node.meta:
        array: Any = fx.Proxy(x.node.meta["array"], x.tracer)
    else:
        cells = x.reshape(square[0], hexagons.measure_hexagon(square)[2], x.shape[1])
        indices = (inside.flatten().long().cumsum(0) - 1).clamp(min=0)
        array = rows_to_grid(cells.index_select(1, indices).flatten(0, 1), square)
    return grid_to_rows(array.masked_fill(~inside, 0))


def upsample_triangles(x: Any, square: Any, factor: int) -> Any:
    """A transposed convolution of each channel with the extern op's response to one cell."""
    cell = torch.eye(9, dtype=torch.float64)[:, 4:5]
    kernel = hexagons.upsample_triangles(cell, (1, 3, 3), factor).view(1, 1, 2 * factor + 1, -1)
    grid = rows_to_grid(x, square)
    planes = F.conv_transpose2d(grid.flatten(0, 1)[:, None], kernel, None, factor, factor)
    return grid_to_rows(planes.reshape(square[0], grid.size(1), planes.size(2), planes.size(3)))


def _create_mask(square: Any) -> Any:
    """On the device of the model's first argument, so that layers can share it."""
    side = square[1]
    return create_hexagon_mask(side, side.tracer.proxy(next(iter(side.node.graph.nodes))).device)
