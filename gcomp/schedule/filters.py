"""Kernels that convert between a convolution's filter and the blocks of its `BlockDiagonalForm`.

The filter is transformed on every call, so no cached copy can go stale when the weights change.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from gcomp.algebra.convolution import Convolution
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Operand, Value
from gcomp.schedule.module_builder import ModuleBuilder
from gcomp.schedule.spectral import BlockDiagonalForm, Terms


class TileLayout(NamedTuple):
    """The layout of `[source fields, target fields]` tiles in `buffer`. Element (i, o) of tile t is at
    `offsets[t] + i * pitches[t] + o`, with i and o exchanged if `transposed`.

    The tiles of a form are in the order of its blocks. In a grouped convolution a tile has the fields of
    one group, and `group_start(group, pitch)` is that group's offset from the first group.
    """

    buffer: Buffer
    offsets: Sequence[int]
    pitches: Sequence[int]
    transposed: bool = False
    group_start: Callable[[Value, Value], Operand] = lambda group, pitch: 0
    # A value is stored as the parts that `split` returns, `part_stride` elements apart.
    split: Callable[[Value], Sequence[Value]] = lambda value: [value]
    part_stride: int = 0
    # A value is loaded as the sum of `partial_count` partial sums, `partial_stride` elements apart.
    partial_count: Operand = 1
    partial_stride: int = 0


class LaunchConfig(NamedTuple):
    """The block shape `[rows, lanes]`, and the program count: by default, one for each block of rows."""

    lanes: int
    programs: Operand | None = None
    options: dict[str, int] | None = None
    rows: int = 1


def pack_filter(
    operands: ModuleBuilder,
    conv: Convolution,
    form: BlockDiagonalForm,
    blocks: TileLayout,
    config: LaunchConfig,
) -> None:
    """Add the kernel that computes `blocks` from the filter. Padding between tiles is not written."""
    weights = _get_filter_tiles(conv, operands.inputs[conv.inputs.index("filter")])
    _emit_combination(operands, "pack", conv, weights, blocks, list(form.blocks.values()), config)


def unpack_filter(
    operands: ModuleBuilder,
    conv: Convolution,
    form: BlockDiagonalForm,
    blocks: TileLayout,
    config: LaunchConfig,
) -> None:
    """Add the kernel that computes the filter from `blocks`: the adjoint of `pack_filter`."""
    terms: list[Terms] = [()] * conv.weights
    for block_index, block_terms in enumerate(form.blocks.values()):
        for weight, factor in block_terms:
            terms[weight] += ((block_index, factor),)
    weights = _get_filter_tiles(conv, operands.outputs[conv.outputs.index("filter")])
    _emit_combination(operands, "unpack", conv, blocks, weights, terms, config)


def _get_filter_tiles(conv: Convolution, buffer: Buffer) -> TileLayout:
    rows, columns = conv.group_fields[::-1] if conv.swapped_filter else conv.group_fields
    pitch = columns * conv.groups
    offsets = range(0, conv.weights * rows * pitch, rows * pitch)
    return TileLayout(buffer, offsets, [pitch] * conv.weights, conv.swapped_filter, lambda n, _: n * columns)


def _emit_combination(
    operands: ModuleBuilder,
    role: str,
    conv: Convolution,
    source: TileLayout,
    target: TileLayout,
    terms: list[Terms],
    config: LaunchConfig,
) -> None:
    """Compute target tile t as the sum of `terms[t]`. Lanes are contiguous in the source, which is reread."""
    rows, columns = conv.group_fields[::-1] if source.transposed else conv.group_fields
    all_terms = list(chain(*terms))
    starts = operands.add_table("starts", "index", accumulate(map(len, terms), initial=0))
    factors = operands.add_table("factors", "real", (factor for _, factor in all_terms))
    source_layouts = ((source.offsets[tile], source.pitches[tile]) for tile, _ in all_terms)
    reads = operands.add_table("reads", "index", chain(*source_layouts))
    writes = operands.add_table("writes", "index", chain(*zip(target.offsets, target.pitches)))

    height = min(config.rows, 1 << (rows - 1).bit_length())
    band_count = -(-rows // height)
    item_count = len(terms) * conv.groups * band_count
    programs = item_count if config.programs is None else config.programs
    builder = KernelBuilder(operands.kernel_module, role, programs, **(config.options or {}))
    lanes = ir.lanes(config.lanes, 1, 2) if height > 1 else ir.lanes(config.lanes)
    with builder.loop(*builder.partition(item_count)) as item:
        # Consecutive items are tiles of the same rows, which have most of their terms in common.
        tile, band = builder.define(item % len(terms)), builder.define(item // len(terms))
        row = builder.define(band % band_count * height + (ir.lanes(height, 0, 2) if height > 1 else 0))
        group = builder.define(band // band_count) if conv.groups > 1 else ir.lift(0)
        first_term, term_stop = builder.load(starts, tile), builder.load(starts, tile + 1)
        offset, pitch = builder.load(writes, 2 * tile), builder.load(writes, 2 * tile + 1)
        offset += target.group_start(group, pitch)
        with builder.loop(0, columns, config.lanes) as column:
            mask = builder.define(lanes < columns - column) if columns % config.lanes else None
            if rows % height:
                mask = row < rows if mask is None else mask & (row < rows)
            result = builder.variable(ir.zeros((row + lanes).shape))
            with builder.loop(first_term, term_stop) as term:
                origin, step = builder.load(reads, 2 * term), builder.load(reads, 2 * term + 1)
                start = builder.define(origin + source.group_start(group, step) + row * step + column)
                factor = builder.load(factors, term)
                with builder.loop(0, source.partial_count) as partial:
                    value = builder.load(source.buffer, start + partial * source.partial_stride + lanes, mask)
                    builder.accumulate(result, factor * value)
            if source.transposed == target.transposed:
                offsets = offset + row * pitch + column + lanes
            else:
                offsets = offset + row + (column + lanes) * pitch
            for index, value in enumerate(target.split(builder.state(result))):
                builder.store(target.buffer, offsets + index * target.part_stride, value, mask)
