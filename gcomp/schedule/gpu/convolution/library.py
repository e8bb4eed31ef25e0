"""The schedule that passes the expanded filter to the vendor's libraries.

cuDNN computes the target and the filter's gradient. In float32 cuBLAS computes that gradient from explicit
patches, since torch takes the precision of cuDNN's from a global flag whose default is TF32.
"""

from math import gcd, prod
from typing import NamedTuple

from gcomp.algebra.convolution import Channels, Convolution, Operand
from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule.cost import get_element_bytes
from gcomp.schedule.filters import LaunchConfig, TileLayout, pack_filter, unpack_filter
from gcomp.schedule.gpu.convolution.epilogue import EpilogueEmitter
from gcomp.schedule.gpu.convolution.form import ChannelView
from gcomp.schedule.gpu.convolution.gather import Windows, emit_gather
from gcomp.schedule.gpu.convolution.grids import GridIndexer
from gcomp.schedule.gpu.indexing import VECTOR_BYTES, round_up, round_up_to_power_of_two
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.spectral import build_dense_form

_RUNTIME_MODULE = "gcomp.jit.library_convolution"
MAX_PATCH_BYTES = 2**28


class _Geometry(NamedTuple):
    """torch's parameters for each axis, and the index of each tap in the flattened kernel."""

    is_transposed: bool
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    tap_indices: list[int]


def supports_operand(conv: Convolution, operand: Operand) -> bool:
    if operand == "filter" and (conv.groups > 1 or conv.hexagonal):
        return False
    has_distinct_taps = len(set(conv.taps)) == len(conv.taps)
    return has_distinct_taps and len(conv.stride) <= 3 and {1} in (set(conv.stride), set(conv.divisor))


def choose_launch_config(conv: Convolution) -> LaunchConfig:
    """Return the launch shape of the kernels that transform the filter, with one warp for small blocks."""
    lane_count = min(round_up_to_power_of_two(max(conv.group_fields)), 32)
    return LaunchConfig(lane_count, options={"num_warps": 4 if lane_count == 32 else 1}, rows=16)


def _compute_geometry(conv: Convolution) -> _Geometry:
    is_transposed = set(conv.divisor) != {1}
    taps = [tuple(-n for n in tap) for tap in conv.taps] if is_transposed else conv.taps
    first = [min(offsets) for offsets in zip(*taps)]
    dilation = tuple(gcd(*(n - low for n in offsets)) or 1 for offsets, low in zip(zip(*taps), first))
    indices = [[(n - low) // step for n, low, step in zip(tap, first, dilation)] for tap in taps]
    kernel = tuple(max(axis) + 1 for axis in zip(*indices))
    flat = [sum(n * prod(kernel[axis + 1 :]) for axis, n in enumerate(index)) for index in indices]
    stride = conv.divisor if is_transposed else conv.stride
    return _Geometry(is_transposed, kernel, stride, tuple(-low for low in first), dilation, flat)


def emit_target(grids: GridIndexer, target: GpuTarget) -> None:
    conv, module, geometry = grids.conv, grids.module, _compute_geometry(grids.conv)
    epilogue = EpilogueEmitter(grids, target.double)
    # The order of the filter's rows sets the layout of the library's result at no cost.
    interleaves = epilogue.interleaves and not geometry.is_transposed
    tiles = _allocate_expanded_filter(grids, geometry, interleaves)
    pack_filter(module, conv, build_dense_form(conv), tiles, choose_launch_config(conv))
    needs_reordering = epilogue.interleaves or _reorders_channels(conv.target, conv.groups)
    has_output_order = interleaves or not needs_reordering
    is_output = has_output_order and not conv.hexagonal
    result = epilogue.output if is_output else module.allocate("convolved", "data", [])
    result.shape = None
    source, allow_tf32 = _stage_source(grids), target.precision == "tf32"
    arguments = (source, tiles.buffer, allow_tf32, *_list_parameters(grids, geometry))
    module.kernel_module.steps.append(ir.LibraryCall(f"{_RUNTIME_MODULE}.convolve", arguments, (result,)))
    # The library may multiply narrow groups as one block-diagonal matrix.
    repairs = conv.groups > 1
    if repairs or not (is_output and epilogue.is_identity):
        epilogue.emit_pass(result, None if has_output_order else conv.groups, True, repairs)


def _list_parameters(grids: GridIndexer, geometry: _Geometry) -> tuple[object, ...]:
    sizes = (grids.batch, *grids.source.shape, *grids.target.shape)
    is_transposed, _, stride, padding, dilation, _ = geometry
    return sizes, stride, padding, dilation, grids.conv.groups, is_transposed


def _reorders_channels(channels: Channels, groups: int) -> bool:
    """Whether the library's `[group, component, field]` differs from `[component, group, field]`."""
    return channels.components > 1 and groups > 1


def _stage_source(grids: GridIndexer) -> Buffer:
    """Return the source as a full array with the library's order of channels, copied only if it differs."""
    conv, shape = grids.conv, grids.source.shape
    if not (conv.hexagonal or _reorders_channels(conv.source, conv.groups)):
        return grids.module.inputs[0]
    row_count: Value = prod(shape, start=grids.batch)
    staged = grids.module.allocate("staged", "data", [row_count, conv.source.width])
    view = ChannelView(conv.source, conv.groups, False)
    windows = Windows(shape, conv.divisor, [[0] * len(shape)], view, view.fields, conv.source.width)
    emit_gather(grids, "stage", windows, staged, row_count)
    return staged


def _allocate_expanded_filter(grids: GridIndexer, geometry: _Geometry, interleaves: bool) -> TileLayout:
    """Lay out `[target channels, *kernel, source channels / groups]`, or the reverse if transposed."""
    conv, block_form = grids.conv, build_dense_form(grids.conv)
    outer, inner = (conv.source, conv.target) if geometry.is_transposed else (conv.target, conv.source)
    tap_width, tap_count = inner.width // conv.groups, prod(geometry.kernel)
    row_width = tap_count * tap_width
    # Rows are `[group, field, component]` if interleaved, and otherwise `[group, component, field]`.
    field_step, component_step = (outer.components, 1) if interleaves else (1, outer.fields // conv.groups)
    offsets = []
    for _, patch_slot, target_component in block_form.blocks:
        tap, source_component = divmod(patch_slot, conv.source.components)
        components = (source_component, target_component)
        row, column = components if geometry.is_transposed else components[::-1]
        in_row = geometry.tap_indices[tap] * tap_width + column * (inner.fields // conv.groups)
        offsets.append(row * component_step * row_width + in_row)
    has_gaps = len(offsets) < tap_count * conv.source.components * conv.target.components
    weight = grids.module.allocate("expanded", "data", [outer.width, *geometry.kernel, tap_width], has_gaps)
    group_size, pitches = outer.width // conv.groups * row_width, [field_step * row_width] * len(offsets)
    return TileLayout(
        weight, offsets, pitches, not geometry.is_transposed, lambda group, _: group * group_size
    )


def emit_filter_gradient(grids: GridIndexer, target: GpuTarget) -> None:
    conv, module = grids.conv, grids.module
    if target.dtype == "float32" and target.precision != "tf32":
        tiles = _emit_patch_products(grids, target)
    else:
        geometry = _compute_geometry(conv)
        tiles = _allocate_expanded_filter(grids, geometry, False)
        operands = (module.inputs[0], tiles.buffer, module.inputs[conv.inputs.index("target")])
        arguments = (*operands, *_list_parameters(grids, geometry))
        function = f"{_RUNTIME_MODULE}.compute_weight_gradient"
        module.kernel_module.steps.append(ir.LibraryCall(function, arguments, (tiles.buffer,)))
    unpack_filter(module, conv, build_dense_form(conv), tiles, choose_launch_config(conv))


def _emit_patch_products(grids: GridIndexer, target: GpuTarget) -> TileLayout:
    """Patches are gathered and multiplied in chunks of at most `MAX_PATCH_BYTES`, in a fixed order."""
    conv, module, item_bytes = grids.conv, grids.module, get_element_bytes("data", target.dtype)
    row_width = round_up(len(conv.taps) * conv.source.width, VECTOR_BYTES // item_bytes)
    chunk_count = ir.ceil_div(grids.pixel_count, max(MAX_PATCH_BYTES // (row_width * item_bytes * 8), 1) * 8)
    # A multiple of 8 rows keeps each chunk of the target aligned to 16 bytes.
    chunk_rows = ir.ceil_div(grids.pixel_count, chunk_count * 8) * 8
    patches = module.allocate("patches", "data", [chunk_rows, row_width])
    gradient = module.allocate("expanded", "real", [row_width, conv.target.width])

    first_row = ir.size("first_row")
    row_count = ir.minimum(chunk_rows, grids.pixel_count - first_row)
    view = ChannelView(conv.source, 1, True)
    windows = Windows(grids.target.shape, conv.stride, conv.taps, view, view.fields, row_width)
    emit_gather(grids, "patches", windows, patches, ir.evaluate_on_host(row_count), first_row)
    arguments = (gradient, patches, module.inputs[conv.inputs.index("target")], first_row, row_count)
    steps = [
        module.kernel_module.steps.pop(),
        ir.LibraryCall(f"{_RUNTIME_MODULE}.multiply_patches", arguments),
    ]
    module.kernel_module.steps.append(ir.HostLoop(first_row, grids.pixel_count, chunk_rows, steps))

    block_form, pitch = build_dense_form(conv), conv.target.width
    offsets = [i * conv.source.fields * pitch + o * conv.target.fields for _, i, o in block_form.blocks]
    return TileLayout(gradient, offsets, [pitch] * len(offsets))
