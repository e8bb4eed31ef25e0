"""Recomputes a tile whose result is not finite, term by term from the definition of the convolution.

The fast kernels can produce a NaN where plain arithmetic does not: the group transform or a split overflows,
an infinity is multiplied by a zero of the padding, or a block-diagonal matrix carries it to another group.
None of these can produce a wrong finite value, so one test for each tile detects them all.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gcomp.algebra.convolution import PatternEntry
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.gpu.convolution.grids import GridIndexer, flatten_index
from gcomp.schedule.gpu.indexing import count_tiles, divide_index, round_up_to_power_of_two
from gcomp.schedule.module_builder import unravel_index

_FILTER_TILE_ELEMENTS, _MAX_FILTER_LANES = 512, 32


class _Term(NamedTuple):
    """A `PatternEntry` as kernel values."""

    tap: list[Value]
    source: Value
    target: Value
    weight: Value
    coefficient: Value


def detect_non_finite(values: Iterable[Value]) -> Value:
    """Return a block that is NaN where any of `values` is not finite, and zero elsewhere."""
    first, *others = (value * 0.0 for value in values)
    return sum(others, first)


@contextmanager
def guard_repair(builder: KernelBuilder, probe: Value) -> Iterator[None]:
    """Run the body if `probe` holds a NaN. Its stores overwrite the program's earlier ones."""
    # The cost model takes a variable at its first value, so it does not count the body.
    needs_repair = builder.variable(ir.lift(0))
    builder.assign(needs_repair, ir.select(ir.equal(ir.sum_along(probe, None), 0.0), 0, 1))
    with builder.if_then(builder.state(needs_repair) > 0):
        builder.barrier()
        yield


@contextmanager
def _loop_over_terms(
    builder: KernelBuilder, grids: GridIndexer, key: str, index: Value
) -> Iterator[tuple[_Term, Value]]:
    """Loop over the entries whose attribute `key` equals `index`. Yield each, and how many remain with it."""
    conv, module = grids.conv, grids.module
    key_count = conv.weights if key == "weight" else conv.target.components
    groups: list[list[PatternEntry]] = [[] for _ in range(key_count)]
    for entry in conv.tap_entries:
        groups[getattr(entry, key)].append(entry)
    length, padding = max(map(len, groups)), PatternEntry(0, 0, 0, 0, 0.0)
    entries = [entry for group in groups for entry in group + [padding] * (length - len(group))]
    # One integer holds the four indices of an entry, which keeps the table small.
    extents = (conv.source.components, conv.target.components, conv.weights)
    codes = module.add_table("entries", "index", (flatten_index(e[0], e[1:4], extents) for e in entries))
    coefficients = module.add_table("coefficients", "real", (entry.coefficient for entry in entries))
    taps = [module.add_table("taps", "index", offsets) for offsets in zip(*conv.taps)]
    count = builder.load(module.add_table("counts", "index", map(len, groups)), index)
    with builder.loop(0, length) as position:
        code = builder.load(codes, index * length + position)
        tap, *indices = unravel_index(code, [*map(ir.lift, extents)])
        source, target, weight = map(builder.define, indices)
        coefficient = builder.load(coefficients, index * length + position)
        term = _Term([builder.load(table, tap) for table in taps], source, target, weight, coefficient)
        yield term, count - position


def _locate_term(
    grids: GridIndexer, image: Value, index: Sequence[Value], term: _Term
) -> tuple[Value, Value]:
    """Return the offset of the term's first source field for a target pixel, and whether it exists."""
    conv = grids.conv
    row, exists = grids.locate_source(image, [i * s + t for i, s, t in zip(index, conv.stride, term.tap)])
    return row * conv.source.width + term.source * conv.source.fields, exists


def recompute_target(builder: KernelBuilder, grids: GridIndexer, pixel: Value, channel: Value) -> Value:
    """Return the target before its epilogue, for pixels along one axis and channels along the other."""
    conv, (source, weights, *_) = grids.conv, grids.module.inputs
    source_fields, target_fields = conv.group_fields
    component, field = divide_index(ir.minimum(channel, conv.target.width - 1), conv.target.fields)
    group_start = field // target_fields * source_fields
    if conv.swapped_filter:
        filter_start, filter_step = field % target_fields * conv.source.fields + group_start, 1
    else:
        filter_start, filter_step = field, conv.target.fields
    image, *index = map(builder.define, unravel_index(pixel, grids.target.shape))
    total = builder.variable(ir.zeros((pixel + channel).shape))
    with _loop_over_terms(builder, grids, "target", component) as (term, remaining):
        offset, exists = _locate_term(grids, image, index, term)
        offset, exists = builder.define(offset + group_start), builder.define(exists & (remaining > 0))
        weight_offset = builder.define(term.weight * (source_fields * conv.target.fields) + filter_start)
        with builder.loop(0, source_fields) as source_field:
            weight = term.coefficient * builder.load(weights, weight_offset + source_field * filter_step)
            product = builder.load(source, offset + source_field, exists) * weight
            builder.accumulate(total, ir.select(exists, product, 0.0))
    return builder.state(total)


def emit_filter_repair(grids: GridIndexer) -> None:
    """Add the kernel that recomputes each row of the filter's gradient that holds a non-finite value."""
    conv, module = grids.conv, grids.module
    output, target = module.outputs[conv.outputs.index("filter")], module.inputs[conv.inputs.index("target")]
    row_count, group_width = conv.group_fields[::-1] if conv.swapped_filter else conv.group_fields
    width = group_width * conv.groups
    lane_count = min(round_up_to_power_of_two(width), _MAX_FILTER_LANES)
    tile_count, tile_pixels = count_tiles(width, lane_count), _FILTER_TILE_ELEMENTS // lane_count
    builder = KernelBuilder(
        module.kernel_module, "repair", conv.weights * row_count * tile_count, num_warps=4
    )
    filter_row, tile = divide_index(builder.program, tile_count)
    weight, row = divide_index(filter_row, row_count)
    column = tile * lane_count + ir.lanes(lane_count, 1, 2)
    offsets, in_row = filter_row * width + column, column < width
    with guard_repair(builder, detect_non_finite([builder.load(output, offsets, in_row)])):
        fields = (column // group_width * row_count + row, column)
        source_field, target_field = fields[::-1] if conv.swapped_filter else fields
        outer_shape = grids.target.shape[:-1]
        total = builder.variable(ir.zeros((tile_pixels, lane_count)))
        with (
            _loop_over_terms(builder, grids, "weight", weight) as (term, remaining),
            builder.loop(0, ir.select(remaining > 0, grids.line_count, 0)) as line_index,
        ):
            # Triton's interpreter cannot combine a scalar mask with a block.
            blocks = (ir.broadcast(n, (tile_pixels, 1)) for n in unravel_index(line_index, outer_shape))
            image, *index = map(builder.define, blocks)
            line = grids.target.get_line(line_index)
            with builder.loop(line.begin, line.end, tile_pixels) as first:
                position = first + ir.lanes(tile_pixels, 0, 2)
                offset, exists = _locate_term(grids, image, [*index, position], term)
                mask = exists & (position < line.end) & in_row
                target_row = line.origin + position
                target_offset = target_row * conv.target.width + term.target * conv.target.fields
                left = term.coefficient * builder.load(module.inputs[0], offset + source_field, mask)
                builder.accumulate(total, left * builder.load(target, target_offset + target_field, mask))
        builder.store(output, offsets, ir.sum_along(builder.state(total), 0), in_row)
