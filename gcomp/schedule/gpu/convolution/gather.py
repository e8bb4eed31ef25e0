"""The kernel that copies windows of the source grid into a dense buffer, with zeros outside the grid."""

from collections.abc import Sequence
from typing import NamedTuple

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule.gpu.convolution.form import ChannelView
from gcomp.schedule.gpu.convolution.grids import GridIndexer, divide_lanes
from gcomp.schedule.gpu.indexing import (
    combine_masks,
    count_tiles,
    divide_index,
    mask_tail,
    round_up_to_power_of_two,
)
from gcomp.schedule.module_builder import unravel_index

_TILE_ELEMENTS = 1024
_MAX_LANES = 128


class Windows(NamedTuple):
    """The window at coordinates p of an array of `shape` holds the source at `p * stride + tap` for each tap.

    Each tap has the channels `[slices, components, pitch]` of `view`, and zeros fill a row up to `row_width`.
    With `chunk_fields`, they are `[slices, chunks, components, chunk_fields]`.
    """

    shape: Sequence[Value]
    stride: Sequence[int]
    taps: Sequence[Sequence[int]]
    view: ChannelView
    pitch: int
    row_width: int
    chunk_fields: int | None = None


def emit_gather(
    grids: GridIndexer,
    role: str,
    windows: Windows,
    buffer: Buffer,
    row_count: Value,
    first_row: Value | int = 0,
    magnitudes: Buffer | None = None,
) -> None:
    """Copy `row_count` windows, from `first_row` on. `magnitudes` receives the largest magnitude of each."""
    module, view, row_width = grids.module, windows.view, windows.row_width
    tap_width = view.slices * view.components * windows.pitch
    lane_count = min(round_up_to_power_of_two(row_width), _MAX_LANES)
    tile_rows = _TILE_ELEMENTS // lane_count
    builder = KernelBuilder(module.kernel_module, role, ir.ceil_div(row_count, tile_rows), num_warps=4)
    row, lanes = builder.program * tile_rows + ir.lanes(tile_rows, 0, 2), ir.lanes(lane_count, 1, 2)
    image, *index = map(builder.define, unravel_index(first_row + row, windows.shape))
    in_range, largest = builder.define(row < row_count), builder.variable(ir.zeros((tile_rows, lane_count)))
    with builder.loop(0, count_tiles(row_width, lane_count)) as tile:
        column = tile * lane_count + lanes
        tap, channel = divide_lanes(tile, lanes, tap_width) if len(windows.taps) > 1 else (ir.lift(0), column)
        in_window = mask_tail(column, len(windows.taps) * tap_width, lane_count)
        tap = ir.minimum(tap, len(windows.taps) - 1) if in_window is not None else tap
        position = [
            coordinate * stride + grids.load_entry(builder, offsets, tap)
            for coordinate, stride, offsets in zip(index, windows.stride, zip(*windows.taps))
        ]
        source_row, exists = grids.locate_source(image, position)
        source_channel, is_field = _map_channel(windows, channel)
        offset = source_row * view.channels.width + source_channel
        value = builder.load(module.inputs[0], offset, combine_masks(exists, in_window, is_field))
        mask = combine_masks(in_range, mask_tail(column, row_width, lane_count))
        builder.store(buffer, row * row_width + column, value, mask)
        if magnitudes:
            builder.assign(largest, ir.maximum(builder.state(largest), ir.unary("abs", value)))
    if magnitudes:
        builder.store(magnitudes, row, ir.max_along(builder.state(largest), 1), in_range)


def _map_channel(windows: Windows, channel: Value) -> tuple[Value, Value | None]:
    """Return the source channel for a channel of the copy, and a mask that excludes the padding."""
    view, pitch = windows.view, windows.pitch
    chunk_fields = windows.chunk_fields or pitch
    if chunk_fields == pitch == view.fields and (view.slices == 1 or view.channels.components == 1):
        return channel, None
    index, field = divide_index(channel, chunk_fields)
    index, component = divide_index(index, view.components)
    slice_index, chunk = divide_index(index, pitch // chunk_fields)
    field += chunk * chunk_fields
    return view.get_channel(slice_index, component, field), mask_tail(field, view.fields, pitch)
