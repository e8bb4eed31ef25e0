"""Functions of grids, which here are `[pixels, width]` tensors with a `shape` of `(batch, *sides)`."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from gcomp.algebra.sampling import Stage, count_hexagon_cells, resize
from gcomp.runtime.constants import cache_on_cpu
from gcomp.runtime.extern_ops.graphs import index_equal_segments
from gcomp.runtime.index import PreparedIndex, prepare_index
from gcomp.runtime.lattice import create_hexagon_mask
from gcomp.support.torch_internals import (
    get_current_node,
    get_max_pool_indices,
    has_default_dispatch_keys,
    has_saved_tensor_hooks,
    requires_dispatcher,
)
from gcomp.symbolic.stencils import IntTuple

_MEAN_POOLS = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
_SAMPLE_STRIDE = 16
_LINEAR = ("linear", "bilinear", "trilinear")


def count_pixels(is_hexagonal: bool, batch_size: int, *sides: int) -> int:
    return batch_size * (count_hexagon_cells(sides[0]) if is_hexagonal else prod(sides))


def measure_grid(shape: IntTuple, stages: tuple[tuple[Stage, ...], ...]) -> tuple[int, ...]:
    """The pixels, the batch and the sides of a later grid, from the shape of the model's input."""
    pixels, sides = shape[0], []
    for length, along in zip(shape[1:], stages):
        sides.append(resize(length, along))
        pixels = pixels * sides[-1]
    return (pixels, shape[0], *sides)


def grid_to_rows(grid: torch.Tensor) -> torch.Tensor:
    """A view, if the channels come last in memory."""
    return grid.movedim(1, -1).flatten(0, -2)


def rows_to_grid(x: torch.Tensor, shape: IntTuple) -> torch.Tensor:
    return x.reshape(*shape, x.shape[1]).movedim(-1, 1)


def pad(x: torch.Tensor, shape: IntTuple, padding: IntTuple, boundary: str) -> torch.Tensor:
    mode = "constant" if boundary == "zeros" else boundary
    return grid_to_rows(F.pad(rows_to_grid(x, shape), _list_pad_widths(padding), mode))


def index_padding(
    reference: torch.Tensor, shape: IntTuple, padding: IntTuple, boundary: str
) -> PreparedIndex:
    """Return the pixel that each pixel of the padded grid copies."""
    pixel_count = count_pixels(False, *shape)
    pixels = torch.arange(pixel_count, device=reference.device)[:, None]
    return prepare_index(pad(pixels, shape, padding, boundary)[:, 0], pixel_count, "the padding")


def index_lines(reference: torch.Tensor, shape: IntTuple) -> tuple[PreparedIndex, int, PreparedIndex]:
    """Return the index from pixels to lines, the line count, and the index from lines to images."""
    return _get_line_indices(reference, shape)


@cache_on_cpu
def _get_line_indices(reference: torch.Tensor, shape: IntTuple) -> tuple[PreparedIndex, int, PreparedIndex]:
    line_count, to_images = shape[0] * shape[1], index_equal_segments(reference, *shape[:2])
    return index_equal_segments(reference, line_count, prod(shape[2:])), line_count, to_images


def estimate_image_means(x: torch.Tensor, shape: IntTuple) -> torch.Tensor:
    """Return the mean of one in `_SAMPLE_STRIDE` pixels, without a gradient. Its squared distance from the
    true mean is at most `_SAMPLE_STRIDE` times the variance, which bounds the cancellation in the moments."""
    return x.detach().reshape(shape[0], prod(shape[1:]), x.shape[1])[:, ::_SAMPLE_STRIDE].mean(1)


def pool_windows(
    x: torch.Tensor, shape: IntTuple, mode: str, size: IntTuple, stride: IntTuple, padding: IntTuple
) -> torch.Tensor:
    grid = rows_to_grid(x, shape)
    if mode == "max":
        return grid_to_rows(_max_pool(grid, size, stride, padding))
    if len(size) == 3 and any(padding):
        # With its own padding, `avg_pool3d` rejects a grid that is smaller than the window.
        grid, padding = F.pad(grid, _list_pad_widths(padding)), (0, 0, 0)
    return grid_to_rows(_MEAN_POOLS[len(size) - 1](grid, size, stride, padding))


def _max_pool(grid: torch.Tensor, size: IntTuple, stride: IntTuple, padding: IntTuple) -> torch.Tensor:
    if len(size) == 1:
        return _max_pool(grid.unsqueeze(2), (1, *size), (1, *stride), (0, *padding)).squeeze(2)
    pooled = (F.max_pool2d if len(size) == 2 else F.max_pool3d)(grid, size, stride, padding)
    # `checkpoint` allows a saved tensor to be unpacked only once.
    if _is_eager(pooled) and pooled.grad_fn and not has_saved_tensor_hooks():
        pooled.grad_fn.register_hook(_record_as_scatter)
    return pooled


def _record_as_scatter(gradients: Any, grad_outputs: Any) -> tuple[torch.Tensor] | None:
    """With channels last, torch's second derivative of a max pool fails under `vectorize=True`."""
    if not torch.is_grad_enabled() or gradients[0] is None:
        return None
    indices = get_max_pool_indices(get_current_node())
    zeros = indices.new_zeros(gradients[0].shape, dtype=grad_outputs[0].dtype).flatten(2)
    grad_output = grad_outputs[0].reshape(indices.flatten(2).shape)
    return (zeros.scatter_add(2, indices.flatten(2), grad_output).view_as(gradients[0]),)


def pool_taps(
    x: torch.Tensor,
    shape: IntTuple,
    sides: IntTuple,
    mode: str,
    reads: tuple[tuple[IntTuple, ...], ...],
    stride: IntTuple,
    padding: IntTuple,
    hexagonal: bool,
) -> torch.Tensor:
    """Pools onto a grid with these `sides`. A row is split into equal parts, each with a list in `reads`.
    An entry names a part, and then a tap. Where all taps lie outside the grid the result is zero."""

    def pool_padded(grid: torch.Tensor, outside: float) -> torch.Tensor:
        padded, parts = F.pad(grid, [0, 0, 0, 0, *_list_pad_widths(padding)], value=outside), []
        for entries in reads:
            values = []
            for part, *tap in entries:
                window = [slice(t, t + (n - 1) * step + 1, step) for t, n, step in zip(tap, sides, stride)]
                values.append(padded[(slice(None), *window)].select(-2, part))
            parts.append(torch.stack(values).amax(0) if mode == "max" else torch.stack(values).mean(0))
        return torch.stack(parts, dim=-2)

    grid = x.reshape(*shape, len(reads), x.shape[1] // len(reads))
    inside = create_hexagon_mask(shape[1], x.device)[None, :, :, None, None] if hexagonal else None
    if mode == "max":
        result = pool_padded(grid if inside is None else grid.masked_fill(~inside, -torch.inf), -torch.inf)
        result = result.masked_fill(result == -torch.inf, 0)
    else:
        result = pool_padded(grid, 0)
        if inside is not None:
            coverage = pool_padded(inside.to(x.dtype).expand(-1, -1, -1, len(reads), -1), 0)
            result = result / coverage.masked_fill(coverage == 0, 1)
    return result.flatten(-2).flatten(0, -2)


def pool_grid(x: torch.Tensor, shape: IntTuple, mode: str) -> torch.Tensor:
    grid = x.reshape(*shape, x.shape[1])
    if mode == "max" and _is_eager(x) and x.is_cpu and not x.requires_grad:
        # torch does not vectorise the channels beyond a multiple of 32, so reduce over whole lines first.
        # That would split a gradient unevenly among equal pixels.
        grid = grid.amax(1, keepdim=True)
    pixels = grid.flatten(1, -2)
    return pixels.amax(1) if mode == "max" else pixels.mean(1) if mode == "mean" else pixels.sum(1)


def upsample(x: torch.Tensor, shape: IntTuple, factors: IntTuple, mode: str, is_padded: bool) -> torch.Tensor:
    """A grid that `is_padded` comes with one pixel of padding, which the result lacks."""
    sides = [side * factor for side, factor in zip(shape[1:], factors)]
    # Plain `nearest` rounds the wrong way for some factors that are no powers of two.
    nearest = "nearest" if all(factor.bit_count() == 1 for factor in factors) else "nearest-exact"
    mode = nearest if mode == "nearest" else _LINEAR[len(sides) - 1]
    larger = F.interpolate(rows_to_grid(x, shape), sides, mode=mode)
    return grid_to_rows(F.pad(larger, [-end for end in _list_pad_widths(factors)]) if is_padded else larger)


def _list_pad_widths(padding: IntTuple) -> list[int]:
    return [amount for amount in reversed(padding) for _ in range(2)]


def _is_eager(x: torch.Tensor) -> bool:
    return not requires_dispatcher() and has_default_dispatch_keys(x)
