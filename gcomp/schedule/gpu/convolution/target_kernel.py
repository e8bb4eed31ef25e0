"""The target grid, as an implicit GEMM: a program owns some pixels and fields, and sums over all columns."""

from functools import partial
from itertools import accumulate

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule.filters import TileLayout, pack_filter
from gcomp.schedule.gpu import splits
from gcomp.schedule.gpu.convolution.config import Tiling
from gcomp.schedule.gpu.convolution.epilogue import EpilogueEmitter
from gcomp.schedule.gpu.convolution.form import OrbitClass
from gcomp.schedule.gpu.convolution.library import choose_launch_config
from gcomp.schedule.gpu.convolution.patches import Patches
from gcomp.schedule.gpu.convolution.repair import detect_non_finite, guard_repair
from gcomp.schedule.gpu.indexing import (
    count_tiles,
    divide_index,
    mask_tail,
    round_up,
    round_up_to_power_of_two,
)
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.spectral import apply_inverse_transform

_SPLIT_LANES = 1024


class TargetKernel:
    """The weights are `[parts, slices, fields, row_width]`, already split, where a row holds the columns of
    all matrices. They are padded with zeros to whole tiles, so they are copied to shared memory with no mask,
    in the only order in which tensor cores read 32-bit operands."""

    def __init__(self, patches: Patches, tiling: Tiling, target: GpuTarget) -> None:
        self.patches, self.tiling, self.target = patches, tiling, target
        self.module, self.form, form = patches.module, patches.form, patches.form
        self.classes = form.list_classes(tiling.pass_count)
        keys = [(orbit_class, key) for orbit_class in self.classes for key in form.list_matrices(orbit_class)]
        *starts, self.row_width = accumulate((self._count_columns(c) for c, _ in keys), initial=0)
        self.starts = dict(zip(keys, starts))
        self.field_count = round_up(form.target.fields, tiling.fields)
        self.part_size = form.slices * self.field_count * self.row_width
        self.part_count = splits.count_parts(target.precision)

    def _count_columns(self, orbit_class: OrbitClass) -> int:
        return round_up(self.form.count_columns(orbit_class), self.tiling.columns)

    def emit(self) -> None:
        grids, weights = self.patches.grids, self._pack_weights()
        weights, units = self._split_weights(weights) if self.tiling.float16_split else (weights, None)
        epilogue = EpilogueEmitter(grids, self.target.double)
        if not epilogue.interleaves:
            self._emit_products(weights, units, epilogue)
            return
        # Strided stores from this kernel take longer than a separate pass.
        values = self.module.allocate("convolved", "real", epilogue.output.shape or ())
        self._emit_products(weights, units, EpilogueEmitter(grids, self.target.double, values))
        epilogue.emit_pass(values, 1, has_box_rows=False, repairs=False)

    def _pack_weights(self) -> Buffer:
        form, conv, pitch = self.form, self.form.conv, self.row_width
        blocks = form.locate_blocks(self.tiling.pass_count)
        offsets = [self.starts[b.orbit_class, b.matrix] + b.field * pitch + b.column for b in blocks]
        has_gaps = len(offsets) * conv.group_fields[0] * conv.target.fields < self.part_size
        precision = "ieee" if self.tiling.float16_split else self.target.precision
        shape = (splits.count_parts(precision), self.part_size)
        weights = self.module.allocate("matrices", "data", shape, has_gaps)

        def locate_group(group: Value, pitch: Value) -> Value:
            slice_index, column, field = form.locate_group(group)
            return (slice_index * self.field_count + field) * pitch + column

        split = partial(splits.split_unguarded, precision=precision)
        tiles = TileLayout(
            weights, offsets, [pitch] * len(offsets), True, locate_group, split, self.part_size
        )
        pack_filter(self.module, conv, form.block_form, tiles, choose_launch_config(conv))
        return weights

    def _split_weights(self, weights: Buffer) -> tuple[Buffer, Buffer]:
        """Return the float16 parts, and the unit of each target field."""
        row_count, width = self.part_size // self.row_width, self.row_width
        parts = self.module.allocate("split", "half", [self.part_count, self.part_size])
        units = self.module.allocate("units", "real", [row_count])
        builder = KernelBuilder(self.module.kernel_module, "split", row_count, num_warps=4)
        lanes = ir.lanes(min(round_up_to_power_of_two(width), _SPLIT_LANES))
        largest = builder.variable(ir.zeros(lanes.shape))
        with builder.loop(0, width, lanes.shape[0]) as first:
            value = builder.load(weights, builder.program * width + first + lanes, first + lanes < width)
            builder.assign(largest, ir.maximum(builder.state(largest), ir.unary("abs", value)))
        unit = builder.define(splits.compute_float16_unit(ir.max_along(builder.state(largest))))
        builder.store(units, builder.program, unit)
        with builder.loop(0, width, lanes.shape[0]) as first:
            offset, mask = builder.program * width + first + lanes, first + lanes < width
            value = builder.load(weights, offset, mask) * (1.0 / unit)
            for index, part in enumerate(splits.split_float16_unguarded(value)):
                builder.store(parts, index * self.part_size + offset, part, mask)
        return parts, units

    def _emit_products(self, weights: Buffer, units: Buffer | None, epilogue: EpilogueEmitter) -> None:
        form, tiling, patches = self.form, self.tiling, self.patches
        tile_count = count_tiles(form.target.fields, tiling.fields)
        program_count = ir.ceil_div(patches.grids.pixel_count, tiling.pixels) * form.slices * tile_count
        builder = KernelBuilder(self.module.kernel_module, "target", program_count, **tiling.options)
        # Consecutive programs share their pixels, so the cache serves all but the first.
        index, field_tile = divide_index(builder.program, tile_count)
        pixel_tile, slice_index = divide_index(index, form.slices)
        first_pixel = pixel_tile * tiling.pixels
        pixel = first_pixel + tiling.create_lanes(tiling.pixels, 0)
        field = builder.define(field_tile * tiling.fields + tiling.create_lanes(tiling.fields, 1))
        weight_row, first_row = slice_index * self.field_count + field, patches.locate_patch(pixel)
        start = builder.define(first_row * patches.width + slice_index * patches.slice_width)
        if tiling.reuses_grid:
            # Only copies of less than 16 bytes go through the L1 cache. An opaque zero hides the alignment.
            opaque_zero = ir.evaluate_on_host(patches.grids.batch * 0)
            start = builder.define(start + opaque_zero * (8 // form.item_bytes))
        scale = None
        if units:
            growth = max(sum(map(abs, mode.vector)) for c in self.classes for mode in c.modes)
            unit = splits.compute_float16_unit(patches.load_magnitude(builder, first_row) * growth)
            scale = builder.define(1.0 / unit)

        totals = [builder.variable(ir.zeros((pixel + field).shape)) for _ in form.target_modes]
        for orbit_class in self.classes:
            self._multiply_class(builder, orbit_class, start, scale, weights, weight_row, totals)
        values = apply_inverse_transform(form.target_modes, [builder.state(total) for total in totals])
        if units:
            weight_unit = builder.load(units, weight_row)
            # The larger unit comes first, so that no product underflows before the result does.
            larger, smaller = ir.maximum(unit, weight_unit), ir.minimum(unit, weight_unit)
            values = [value * larger * smaller for value in values]

        mask = mask_tail(field, form.target.fields, tiling.fields)
        probe = builder.define(detect_non_finite(values))
        for component, value in enumerate(values):
            channel = form.target.get_channel(slice_index, component, field)
            epilogue.store(builder, value, pixel, channel, mask)
        with guard_repair(builder, probe), builder.loop(0, form.target.components) as component_index:
            channel = form.target.get_channel(slice_index, component_index, field)
            epilogue.recompute(builder, first_pixel, tiling.pixels, channel, mask)

    def _multiply_class(
        self,
        builder: KernelBuilder,
        orbit_class: OrbitClass,
        start: Value,
        scale: Value | None,
        weights: Buffer,
        weight_row: Value,
        totals: list[ir.Variable],
    ) -> None:
        form, tiling, depth = self.form, self.tiling, self.tiling.columns
        with builder.loop(0, self._count_columns(orbit_class) // depth) as step:
            if self.patches.chunk_fields < form.pitch:
                chunk, orbit = divide_index(step, len(orbit_class.orbits))
                step = orbit * (form.pitch // depth) + chunk
            offsets = self.patches.compute_offsets(builder, orbit_class, step, tiling.create_lanes(depth, 1))
            values = self.patches.load_transformed(builder, orbit_class, start, offsets)
            if scale is None:
                left = [splits.split_unguarded(value, self.target.precision) for value in values]
            else:
                left = [splits.split_float16_unguarded(value * scale) for value in values]
            offset = weight_row * self.row_width + step * depth + tiling.create_lanes(depth, 0)
            right = {
                key: tuple(
                    builder.load(weights, offset + (part * self.part_size + self.starts[orbit_class, key]))
                    for part in range(self.part_count)
                )
                for key in form.list_matrices(orbit_class)
            }
            products = ((totals[o], left[i], right[key]) for key, i, o in form.list_matmuls(orbit_class))
            splits.accumulate_products(builder, products, tiling.transposed)
