"""The main kernel of a convolution: the loop over tiles of pixels, and the addresses of their patches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from operator import and_

from gcomp.algebra.convolution import Convolution
from gcomp.kernel import ir
from gcomp.kernel.ir import Operand, Value
from gcomp.schedule.cpu.builder import CpuKernelBuilder, count_programs
from gcomp.schedule.cpu.convolution.layout import Layout, OrbitClass
from gcomp.schedule.module_builder import ModuleBuilder, unravel_index
from gcomp.schedule.pixels import Line, get_pixel_grids

# The tap table is filled for this many pixels at once.
_TABLE_LANES = 8
# A larger patch is processed in a loop: unrolled, it would compile slowly and overflow the instruction cache.
_MAX_UNROLLED_MEMBERS = 128

# For each member of an orbit, its offset for each pixel. It is lazy, which lowers register pressure.
MemberOffsets = Iterable[list[Value]]
# Takes an orbit class and a pass index. Yields the index of each orbit in that pass, and its members.
Patch = Callable[[OrbitClass, Value], Iterator[tuple[Operand, MemberOffsets]]]


class GridBuilder(CpuKernelBuilder):
    """Operands and grids are named as in `layout.conv`, which may be the adjoint of `op`."""

    def __init__(self, op: Convolution, layout: Layout, pixel_cost: float, tile_size: int) -> None:
        self.op, self.layout, self.conv, self.tile_size = op, layout, layout.conv, tile_size
        self.operands = operands = ModuleBuilder(op, ["threads"])
        aliases = {} if layout.conv is op else {"source": "target", "target": "source"}
        self.inputs = {aliases.get(name, name): buffer for name, buffer in zip(op.inputs, operands.inputs)}
        self.outputs = {aliases.get(name, name): buffer for name, buffer in zip(op.outputs, operands.outputs)}
        self.source = (self.inputs | self.outputs)["source"]
        self.batch_size, *grids = get_pixel_grids(op, operands.sizes)
        self.source_grid, self.target_grid = grids[::-1] if aliases else grids
        self.pixel_count = self.batch_size * self.target_grid.count
        programs = count_programs(self.pixel_count * round(pixel_cost))
        super().__init__(operands.kernel_module, layout.target, "tiles", programs)
        # The source offset for each `[pixel of the tile, tap]`. It is zeroed because indirect matmuls and
        # pixel pairs read past the end of a tile, so every entry must be valid.
        shape = (len(self.conv.taps), tile_size + _TABLE_LANES)
        self.tap_table = self.allocate_private({0: shape}, "index", zeroed=True)[0].transpose()
        self._padding_pixel = self.allocate_private({0: (1, self.conv.source.width)}, zeroed=True)[0]
        self._get_member_table = cache(lambda contents: operands.add_table("members", "index", contents))

    def define_partition(self, count: Value) -> list[Value]:
        return [self.define(bound) for bound in self.partition(count)]

    @contextmanager
    def loop_over_tiles(self, bounds: list[Value], owned: list[Value]) -> Iterator[tuple[Value, Value]]:
        """Yield the first pixel and the pixel count of each tile in `bounds`. Unless `owned` is empty, source
        pixels outside those bounds are treated as padding."""
        with self.loop(bounds[0], bounds[1], self.tile_size) as first:
            count = self.define(ir.minimum(bounds[1] - first, self.tile_size))
            self._fill_tap_table(first, first + count, owned)
            yield first, count

    @contextmanager
    def loop_over_lines(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each line that intersects pixels `range(start, stop)`, and its bounds relative to `start`."""
        with self.loop(*self.target_grid.get_line_bounds(start, stop)) as index:
            line = self.target_grid.get_line(index)
            begin = self.define(ir.maximum(line.origin + line.begin, start) - start)
            end = self.define(ir.minimum(line.origin + line.end, stop) - start)
            with self.if_then(begin < end):
                yield index, begin, end

    def _fill_tap_table(self, start: Value, stop: Value, owned: list[Value]) -> None:
        """Taps outside the grid point to the padding pixel, so that no access needs a mask. That pixel holds
        zeros if the source is an input, and absorbs the writes if it is an output."""
        conv, table, width, padding = self.conv, self.tap_table, self.conv.source.width, self._padding_pixel
        padding_offset = self.define(self.address(padding.buffer) + padding.start - self.address(self.source))
        outer_shape, lanes = self.target_grid.shape[:-1], ir.lanes(_TABLE_LANES)
        with self.loop_over_lines(start, stop) as (line, begin, end):
            image, *coordinates = unravel_index(line, outer_shape)
            source_lines = {}
            for tap in dict.fromkeys(tap[:-1] for tap in conv.taps):
                index, conditions = self._apply_tap(image, coordinates, tap)
                line_exists = [self.define(reduce(and_, conditions))] if conditions else []
                source_line = Line(*map(self.define, self.source_grid.get_line(index)))
                source_lines[tap] = source_line, self.define(source_line.origin * width), line_exists
            first_x = self.define(start - self.target_grid.get_line(line).origin)
            with self.loop(begin, end, _TABLE_LANES) as pixel:
                for tap_index, tap in enumerate(conv.taps):
                    source_line, line_offset, line_exists = source_lines[tap[:-1]]
                    x, conditions = self._apply_tap(ir.lift(0), [first_x + pixel + lanes], tap, len(tap) - 1)
                    offset = line_offset + x * width
                    conditions += [source_line.contains(x)] * conv.hexagonal + line_exists
                    conditions += [owned[0] * width <= offset, offset < owned[1] * width] if owned else []
                    offset = ir.select(reduce(and_, conditions), offset, padding_offset)
                    self.store(table.buffer, table.at(pixel, tap_index) + lanes, offset)

    def _apply_tap(
        self, index: Value, coordinates: list[Value], tap: tuple[int, ...], first_axis: int = 0
    ) -> tuple[Value, list[Value]]:
        """Extend the flat source `index` by the axes from `first_axis` on, at `tap` of target `coordinates`.
        Return the new index, and the conditions for it to be inside the grid."""
        conditions = []
        for axis, coordinate in enumerate(coordinates, first_axis):
            divisor, extent = self.conv.divisor[axis], self.source_grid.shape[axis]
            position = coordinate * self.conv.stride[axis] + tap[axis]
            conditions += [position >= 0] if tap[axis] < 0 else []
            conditions += [ir.equal(position % divisor, 0)] if divisor > 1 else []
            conditions.append(position // divisor < extent)
            index = index * extent + position // divisor
        return index, conditions

    def estimate_patch_end(self, pixel: Value) -> Value:
        """Return about the last source pixel of the patch of target `pixel`. It may be out of bounds."""
        source, target, last_tap = self.source_grid, self.target_grid, max(self.conv.taps)
        if self.conv.hexagonal:
            tap_offset = last_tap[0] * source.shape[1] // self.conv.divisor[0]
            return pixel * source.count // target.count + tap_offset
        image, *coordinates = unravel_index(pixel, target.shape)
        return self._apply_tap(image, coordinates, last_tap)[0]

    def iterate_patches(self, count: Value, step: int, field: Operand) -> Iterator[tuple[Value, Patch]]:
        """Yield the first of each `step` pixels of a tile of `count`, and their patches from `field` on."""
        with self.loop(0, count, step) as pixel:
            yield pixel, self.get_patch(pixel, step, field)

    def get_patch(self, pixel: Value, count: int, field: Operand = 0, is_one_line: bool = False) -> Patch:
        """Return the patches of `count` pixels of the tile, starting at `pixel` and `field`. If the pixels
        are in one line, members that they have in common are the same `Value`."""
        layout, table, conv = self.layout, self.tap_table, self.conv
        row, fields = self.define(table.at(pixel)), conv.source.fields

        def iterate_unrolled(orbit_class: OrbitClass, _: Value) -> Iterator[tuple[Operand, MemberOffsets]]:
            entries: dict[tuple[int, ...], int] = {}
            load_entry = cache(lambda entry: self.load(table.buffer, row + entry) + field)
            load_component = cache(lambda entry, component: load_entry(entry) + component * fields)

            def load_offset(tap: int, component: int, n: int) -> Value:
                (*line, x), entry = conv.taps[tap], tap * table.column_stride + n
                key = (*line, x + n * conv.stride[-1]) if is_one_line else (entry,)
                return load_component(entries.setdefault(key, entry), component)

            for orbit, members in enumerate(orbit_class.orbits):
                yield orbit, ([load_offset(*member, n) for n in range(count)] for member in members)

        def iterate_in_loop(orbit_class: OrbitClass, step: Value) -> Iterator[tuple[Operand, MemberOffsets]]:
            orbit_count = len(orbit_class.orbits) // layout.pass_count
            # Two columns for each member, with a row for each orbit: its tap table entry and its offset.
            member_columns = [
                tuple(zip(*((tap * table.column_stride, component * fields) for tap, component in members)))
                for members in zip(*orbit_class.orbits)
            ]
            varying = list(dict.fromkeys(c for pair in member_columns for c in pair if len(set(c)) > 1))
            contents = tuple(number for table_row in zip(*varying) for number in table_row)

            @cache
            def look_up(column: tuple[int, ...]) -> Operand:
                if column not in varying:
                    return column[0]
                return self.load(self._get_member_table(contents), row_start + varying.index(column))

            def load_offsets(entries: tuple[int, ...], offsets: tuple[int, ...]) -> list[Value]:
                entry = row + look_up(entries)
                starts = [self.load(table.buffer, entry + n) + field for n in range(count)]
                return [start + look_up(offsets) for start in starts]

            with self.loop(0, orbit_count) as orbit:
                row_start = self.define((step * orbit_count + orbit) * len(varying))
                yield orbit, (load_offsets(*columns) for columns in member_columns)

        is_small = sum(len(orbit.members) for orbit in layout.form.orbits) <= _MAX_UNROLLED_MEMBERS
        return iterate_unrolled if is_small and layout.pass_count == 1 else iterate_in_loop

    def get_target_offsets(self, pixel: Value, orbit_class: OrbitClass, field: Operand = 0) -> list[Value]:
        """Return the offset of each member of the target's class at `pixel` of the grid, from `field` on."""
        start = pixel * self.conv.target.width + field
        return [start + component * self.conv.target.fields for _, component in orbit_class.orbits[0]]

    def partition_source(self) -> tuple[list[Value], list[Value]]:
        """Return the bounds of the target pixels that write this program's source pixels, and those of the
        source pixels. A program owns whole slices of the first axis; a patch across two is computed twice."""
        source_extent, target_extent = self.source_grid.shape[0], self.target_grid.shape[0]
        slices = self.define_partition(self.batch_size * source_extent)
        offsets, bounds = [tap[0] for tap in self.conv.taps], []
        for index, offset, is_stop in zip(slices, (max(offsets), min(offsets)), (0, 1)):
            coordinate = ir.maximum(index % source_extent - offset, 0) // self.conv.stride[0] + is_stop
            target_slice = index // source_extent * target_extent + ir.minimum(coordinate, target_extent)
            pixel = self.target_grid.get_slice_start(target_slice)
            bounds.append(self.define(ir.minimum(pixel, self.pixel_count)))
        return bounds, [self.define(self.source_grid.get_slice_start(index)) for index in slices]
