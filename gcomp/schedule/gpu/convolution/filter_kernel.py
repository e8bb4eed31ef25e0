"""The filter's gradient, as a split reduction: a program owns some columns and fields, and sums over a part
of the pixels. The parts are then added in a fixed order."""

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.filters import TileLayout, unpack_filter
from gcomp.schedule.gpu import splits
from gcomp.schedule.gpu.convolution.config import Tiling
from gcomp.schedule.gpu.convolution.form import OrbitClass
from gcomp.schedule.gpu.convolution.library import choose_launch_config
from gcomp.schedule.gpu.convolution.patches import Patches
from gcomp.schedule.gpu.convolution.repair import emit_filter_repair
from gcomp.schedule.gpu.indexing import combine_masks, count_tiles, divide_index, mask_tail, narrow
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.spectral import BlockKey, apply_transform

# A part is long enough to amortise its store, and short enough that rounding errors do not accumulate.
_MIN_STEPS_PER_PART, _MAX_STEPS_PER_PART = 4, 1024
# At 255 registers for each thread.
_WARPS_PER_MULTIPROCESSOR = 8


class FilterKernel:
    """One kernel for each orbit class. Each step of its loop takes one tile of consecutive pixels.

    A first kernel transforms and splits the target, in the order in which tensor cores read it:
    `[step, slice, field tile, mode, part, field, pixel]`. It also tabulates the first row of each patch.
    """

    def __init__(self, patches: Patches, tiling: Tiling, target: GpuTarget) -> None:
        self.patches, self.tiling, self.precision = patches, tiling, target.precision
        # On NVIDIA, Triton divides the stages between the loads of the rows and those that depend on them.
        self.loop_stages = 2 * tiling.stages - 1 if target.backend == "cuda" else tiling.stages
        self.module, self.form, self.grids, form = patches.module, patches.form, patches.grids, patches.form
        self.classes = form.list_classes(tiling.pass_count)
        self.starts: dict[tuple[OrbitClass, BlockKey], int] = {}
        self.slice_size = 0
        for orbit_class in self.classes:
            for key in form.list_matrices(orbit_class):
                self.starts[orbit_class, key] = self.slice_size
                self.slice_size += form.count_columns(orbit_class) * form.target.fields
        self.field_tiles = count_tiles(form.target.fields, tiling.fields)
        self.step_count = ir.ceil_div(self.grids.pixel_count, tiling.pixels)
        resident_programs = target.multiprocessor_count * max(_WARPS_PER_MULTIPROCESSOR // tiling.warps, 1)
        max_parts = _choose_part_count(max(map(self._count_output_tiles, self.classes)), resident_programs)
        balanced_steps = ir.maximum(ir.ceil_div(self.step_count, max_parts), _MIN_STEPS_PER_PART)
        self.steps_per_part = ir.minimum(balanced_steps, _MAX_STEPS_PER_PART)
        self.part_count = ir.ceil_div(self.step_count, self.steps_per_part)
        self.plane_size = tiling.fields * tiling.pixels
        self.tile_size = len(form.target_modes) * splits.count_parts(self.precision) * self.plane_size
        self.tile_count = self.step_count * (form.slices * self.field_tiles)
        self.transformed = self.module.allocate("transformed", "data", [self.tile_count, self.tile_size])
        self.patch_rows = self.module.allocate("rows", "index", [self.step_count, tiling.pixels])
        shape = (self.part_count, form.slices, self.slice_size)
        self.partial_sums = self.module.allocate("parts", "real", shape)

    def _count_output_tiles(self, orbit_class: OrbitClass) -> int:
        column_tiles = count_tiles(self.form.count_columns(orbit_class), self.tiling.columns)
        return self.form.slices * column_tiles * self.field_tiles

    def emit(self) -> None:
        form, module, pitch = self.form, self.module, self.form.target.fields
        self._emit_transform()
        for index, orbit_class in enumerate(self.classes):
            self._emit_products(f"filter{index}", orbit_class)
        matrices = module.allocate("matrices", "real", [form.slices, self.slice_size])
        module.kernel_module.steps.append(ir.ReducePartials(matrices, self.partial_sums))

        def locate_group(group: Value, pitch: Value) -> Value:
            slice_index, column, field = form.locate_group(group)
            return slice_index * self.slice_size + column * pitch + field

        blocks = form.locate_blocks(self.tiling.pass_count)
        offsets = [self.starts[b.orbit_class, b.matrix] + b.column * pitch + b.field for b in blocks]
        tiles = TileLayout(matrices, offsets, [pitch] * len(offsets), False, locate_group)
        unpack_filter(module, form.conv, form.block_form, tiles, choose_launch_config(form.conv))
        emit_filter_repair(self.grids)

    def _locate_planes(self, tile: Value, mode: int) -> list[Value]:
        """Return the `[pixels, fields]` offsets of each part of a mode's transformed values."""
        tiling, part_count = self.tiling, splits.count_parts(self.precision)
        pixel, field = tiling.create_lanes(tiling.pixels, 0), tiling.create_lanes(tiling.fields, 1)
        offset = tile * self.tile_size + (field * tiling.pixels + pixel)
        return [offset + (mode * part_count + part) * self.plane_size for part in range(part_count)]

    def _emit_transform(self) -> None:
        form, conv, tiling = self.form, self.form.conv, self.tiling
        builder = KernelBuilder(self.module.kernel_module, "transform", self.tile_count, num_warps=4)
        step, index = divide_index(builder.program, form.slices * self.field_tiles)
        slice_index, field_tile = divide_index(index, self.field_tiles)
        pixel = step * tiling.pixels + tiling.create_lanes(tiling.pixels, 0)
        field = field_tile * tiling.fields + tiling.create_lanes(tiling.fields, 1)
        row, exists = self.grids.locate_target(pixel)
        mask = combine_masks(exists, mask_tail(field, form.target.fields, tiling.fields))
        grid = self.module.inputs[conv.inputs.index("target")]
        channels = (form.target.get_channel(slice_index, n, field) for n in range(form.target.components))
        values = [builder.load(grid, row * conv.target.width + channel, mask) for channel in channels]
        for mode, value in enumerate(apply_transform(form.target_modes, values)):
            parts = splits.split_unguarded(value, self.precision)
            for plane, part in zip(self._locate_planes(builder.program, mode), parts):
                builder.store(self.transformed, plane, part)
        with builder.if_then(ir.equal(index, 0)):
            builder.store(self.patch_rows, pixel, self.patches.locate_patch(pixel))

    def _emit_products(self, role: str, orbit_class: OrbitClass) -> None:
        form, tiling, patches = self.form, self.tiling, self.patches
        column_count, matmuls = form.count_columns(orbit_class), form.list_matmuls(orbit_class)
        program_count = self.part_count * self._count_output_tiles(orbit_class)
        builder = KernelBuilder(self.module.kernel_module, role, program_count, **tiling.options)
        index, field_tile = divide_index(builder.program, self.field_tiles)
        index, column_tile = divide_index(index, count_tiles(column_count, tiling.columns))
        part, slice_index = divide_index(index, form.slices)
        lanes = tiling.create_lanes(tiling.columns, 0)
        # As variables, the terms of the offsets are added once and not carried through the loop.
        offsets = [
            builder.state(builder.variable(offset + slice_index * patches.slice_width))
            for offset in patches.compute_offsets(builder, orbit_class, column_tile, lanes)
        ]
        shape = (lanes + tiling.create_lanes(tiling.fields, 1)).shape
        totals = {key: builder.variable(ir.zeros(shape)) for key in form.list_matrices(orbit_class)}

        steps_per_part, step_count = map(ir.evaluate_on_host, (self.steps_per_part, self.step_count))
        first_step = part * steps_per_part
        stop = narrow(ir.minimum(steps_per_part, step_count - first_step))
        with builder.loop(0, stop, num_stages=self.loop_stages) as counter:
            step = first_step + counter
            row = builder.load(self.patch_rows, step * tiling.pixels + tiling.create_lanes(tiling.pixels, 1))
            values = patches.load_transformed(builder, orbit_class, row * patches.width, offsets)
            left = [splits.split_unguarded(value, self.precision) for value in values]
            tile = (step * form.slices + slice_index) * self.field_tiles + field_tile
            right = {
                mode: tuple(builder.load(self.transformed, n) for n in self._locate_planes(tile, mode))
                for mode in sorted({mode for _, _, mode in matmuls})
            }
            products = ((totals[key], left[i], right[o]) for key, i, o in matmuls)
            splits.accumulate_products(builder, products, tiling.transposed)

        column = column_tile * tiling.columns + lanes
        field = field_tile * tiling.fields + tiling.create_lanes(tiling.fields, 1)
        offset = (part * form.slices + slice_index) * self.slice_size + column * form.target.fields + field
        column_mask = mask_tail(column, column_count, tiling.columns)
        mask = combine_masks(column_mask, mask_tail(field, form.target.fields, tiling.fields))
        for key, total in totals.items():
            start = self.starts[orbit_class, key]
            builder.store(self.partial_sums, offset + start, builder.state(total), mask)


def _choose_part_count(tile_count: int, resident_programs: int) -> int:
    """Return the smallest number of parts whose programs fill up to three waves about as well as any."""

    def compute_idle_fraction(part_count: int) -> float:
        program_count = part_count * tile_count
        return 1 - program_count / (count_tiles(program_count, resident_programs) * resident_programs)

    counts = [max(waves * resident_programs // tile_count, 1) for waves in (1, 2, 3)]
    return min(counts, key=lambda count: round(compute_idle_fraction(count) * 5))
