"""The vendor library calls of a GPU convolution. Grids are contiguous, with channels last.

A `weight` is torch's filter with axis 1 moved last. `sizes` holds the batch, the source's shape and the
target's shape. `padding` applies before each axis and may be negative; the padding after it follows from the
target's shape.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from gcomp.support import torch_internals
from gcomp.support.forking import create_fork_safe_lock

_flags_lock = create_fork_safe_lock()


def convolve(
    source: torch.Tensor, weight: torch.Tensor, allow_tf32: bool, sizes: Sequence[int], *geometry: Any
) -> torch.Tensor:
    """Return the `[pixels, channels]` target. `geometry` has the further arguments of `_Call`."""
    call = _Call(weight, sizes, *geometry)
    with torch.autocast(source.device.type, enabled=False):
        result = torch_internals.convolve(
            call.prepare_source(source),
            call.to_library_axes(weight),
            bias=None,
            **call.parameters,
            benchmark=False,
            deterministic=True,
            cudnn_enabled=torch.backends.cudnn.enabled,
            allow_tf32=allow_tf32,
        )
    before, after = ([-count for count in counts] for counts in call.target_crop)
    target = _pad_grid(call.from_library_axes(result), before, after)
    # Autograd forbids in-place changes to a view that a custom function returns, so detach it.
    return target.contiguous().view(-1, target.shape[-1]).detach()


def compute_weight_gradient(
    source: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, sizes: Sequence[int], *geometry: Any
) -> torch.Tensor:
    """Return the gradient of `weight`, whose values are not read, from the gradient `target`.

    cuDNN takes its precision from a global flag here, so float32 data may be rounded to TF32.
    """
    call = _Call(weight, sizes, *geometry)
    gradient = _pad_grid(target.detach().view(sizes[0], *sizes[1 + call.rank :], -1), *call.target_crop)
    operands = call.to_library_axes(gradient), call.prepare_source(source), call.to_library_axes(weight)
    with _select_deterministic_algorithms():
        _, result, _ = torch.ops.aten.convolution_backward.default(
            *operands, None, *call.parameters.values(), [False, True, False]
        )
    return call.from_library_axes(result).contiguous()


@contextmanager
def _select_deterministic_algorithms() -> Iterator[None]:
    """torch's weight gradient has no arguments for these flags. While its kernels are enqueued, they also
    hold for the convolutions of other threads."""
    cudnn = torch.backends.cudnn
    with _flags_lock:
        previous = cudnn.deterministic, cudnn.benchmark
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = previous


class _Call:
    """torch's `parameters` for a convolution. Padding that those cannot express is applied to the source
    beforehand, or cropped from the result: `source_padding` and `target_crop` have the counts at both
    ends."""

    def __init__(
        self,
        weight: torch.Tensor,
        sizes: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        is_transposed: bool,
    ) -> None:
        self.rank = rank = len(stride)
        self.source_shape = sizes[: 1 + rank]
        spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[1:-1], dilation)]
        axes = list(zip(sizes[1 : 1 + rank], sizes[1 + rank :], stride, spans, padding))
        zeros, extra = [0] * rank, [0] * rank
        self.source_padding: tuple[Sequence[int], Sequence[int]] = (zeros, zeros)
        self.target_crop: tuple[Sequence[int], Sequence[int]] = (zeros, zeros)
        if is_transposed:
            after = [(n - 1) * step + span - before - m for n, m, step, span, before in axes]
            extra = [before - end for before, end in zip(padding, after)]
            if min(padding) < 0 or not all(0 <= count < step for count, step in zip(extra, stride)):
                self.target_crop = (padding, after)
                padding = extra = zeros
        elif not all(p >= 0 and (n + 2 * p - span) // step + 1 == m for n, m, step, span, p in axes):
            after = [(m - 1) * step + span - before - n for n, m, step, span, before in axes]
            self.source_padding = (padding, after)
            padding = zeros
        # Only two and three spatial axes have a channels-last format, so one axis gets a unit axis before it.
        unit_count = int(rank == 1)
        self.parameters: dict[str, Any] = {
            "stride": [1] * unit_count + [*stride],
            "padding": [0] * unit_count + [*padding],
            "dilation": [1] * unit_count + [*dilation],
            "transposed": is_transposed,
            "output_padding": [0] * unit_count + [*extra],
            "groups": groups,
        }

    def prepare_source(self, source: torch.Tensor) -> torch.Tensor:
        grid = source.detach().view(*self.source_shape, -1)
        return self.to_library_axes(_pad_grid(grid, *self.source_padding))

    def to_library_axes(self, grid: torch.Tensor) -> torch.Tensor:
        return (grid.unsqueeze(1) if self.rank == 1 else grid).movedim(-1, 1)

    def from_library_axes(self, images: torch.Tensor) -> torch.Tensor:
        grid = images.movedim(1, -1)
        return grid.squeeze(1) if self.rank == 1 else grid


def _pad_grid(grid: torch.Tensor, before: Sequence[int], after: Sequence[int]) -> torch.Tensor:
    """Add zeros at both ends of each spatial axis, or crop where a count is negative."""
    counts = [0, 0, *(count for pair in zip(before[::-1], after[::-1]) for count in pair)]
    # Padding comes first, since the crop at one end may exceed the extent of the grid.
    if max(counts):
        grid = F.pad(grid, [max(count, 0) for count in counts])
    return F.pad(grid, [min(count, 0) for count in counts]) if min(counts) else grid


def multiply_patches(
    gradient: torch.Tensor, patches: torch.Tensor, target: torch.Tensor, first_row: int, row_count: int
) -> None:
    """Add `patches.T @ target` over `row_count` rows to `gradient`, which the first chunk overwrites.

    cuBLAS reads the flag that also selects gcomp's precision.
    """
    left, right = patches[:row_count].T, target.detach()[first_row : first_row + row_count]
    product = torch.empty_like(gradient) if first_row else gradient
    # Autocast ignores calls with `out`.
    torch.mm(left, right, out=product)
    if first_row:
        gradient.add_(product)
