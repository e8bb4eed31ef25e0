"""Transforms a tile of pixels into panels that stay in the cache, multiplies them, and transforms back."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple, cast

from gcomp.algebra.convolution import Convolution
from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Operand, Value
from gcomp.schedule.cpu.builder import Matrix, Strip
from gcomp.schedule.cpu.convolution import cost_model
from gcomp.schedule.cpu.convolution.epilogue import emit_epilogue
from gcomp.schedule.cpu.convolution.grids import GridBuilder, MemberOffsets
from gcomp.schedule.cpu.convolution.layout import OrbitClass
from gcomp.schedule.cpu.convolution.profiles import Projections
from gcomp.schedule.cpu.convolution.weights import allocate_matrices, get_filter_launch, pack_weights
from gcomp.schedule.cpu.matmul import IndirectMatrix, Matmul, count_tiles
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.filters import unpack_filter
from gcomp.schedule.spectral import Modes, apply_inverse_transform, iterate_amplitudes

# Prefetching more cache lines at once would fill the processor's miss queue and stall it.
_MAX_PREFETCH_LINES = 16

# The panel of each product.
Panels = dict[int, Matrix]


class _Transfer(NamedTuple):
    """One strip of one orbit. `addresses` has the panel address of each mode, for one or two pixels."""

    modes: Modes
    strip: Strip
    members: MemberOffsets
    addresses: list[list[tuple[Buffer, Value]]]


class PanelSchedule(GridBuilder):
    def __init__(self, op: Convolution, target: CpuTarget) -> None:
        layout = cost_model.choose_layout(op, target)
        pixel_cost = cost_model.estimate_pixel_cost(layout)
        super().__init__(op, layout, pixel_cost, cost_model.choose_tile_size(layout))
        self.weights = pack_weights(self) if layout.outputs != ("filter",) else None
        if "filter" in self.outputs:
            _, transposed = cost_model.choose_gradient_layout(layout)
            self.gradients, self.gradient_tiles = allocate_matrices(self, transposed, True, self.programs)
        self.move_to_end()
        depths = {index: shape.depth for index, shape in layout.shapes.items()}
        widths = {index: shape.width for index, shape in layout.shapes.items()}
        self.patches = self._allocate_panels({} if layout.is_indirect else depths)
        self.target_inputs = self._allocate_panels(widths if "target" in self.inputs else {})
        self.target_outputs = self._allocate_panels(widths if "target" in self.outputs else {})
        self.projections = Projections(self) if layout.uses_profiles else None
        # The rows of a dense panel are the target's rows, so an epilogue can read them directly.
        self.epilogue_reads_panel = layout.is_dense and layout.slice_count == 1 and op.epilogue is not None

    def _allocate_panels(self, widths: dict[int, int]) -> Panels:
        """They are zeroed, because matmuls read the padding."""
        shapes, get_pitch = self.layout.shapes, self.target.get_pitch
        sizes = {n: (self.tile_size * shapes[n].rows, get_pitch(width)) for n, width in widths.items()}
        return self.allocate_private(sizes, zeroed=True)

    def build_module(self) -> ir.KernelModule:
        if "source" in self.outputs:
            bounds, owned = self.partition_source()
            self._zero_range(self.source, *(bound * self.conv.source.width for bound in owned))
            with self.loop_over_tiles(bounds, owned) as (first, count):
                self._emit_tile(first, count)
            emit_epilogue(self, owned[0], owned[1])
        else:
            with self.loop_over_tiles(self.define_partition(self.pixel_count), []) as (first, count):
                self._emit_tile(first, count)
                panel = self.target_outputs[0] if self.epilogue_reads_panel else None
                emit_epilogue(self, first, first + count, panel)
        if "filter" in self.outputs:
            launch = get_filter_launch(self.layout)
            unpack_filter(self.operands, self.conv, self.layout.form, self.gradient_tiles, launch)
        return self.module

    def _zero_range(self, buffer: Buffer, start: Value, stop: Value) -> None:
        for offsets in self.iterate_range(start, stop):
            self.store(buffer, offsets, 0.0)

    def _emit_tile(self, first: Value, count: Value) -> None:
        layout, prefetch = self.layout, self._create_prefetcher(first)
        with self.loop(0, layout.slice_count) as slice_index:
            if self.target_inputs:
                transfers = self._iterate_target(self.target_inputs, first, count, slice_index)
                self._gather(self.inputs["target"], transfers)
            for index, panel in self.target_outputs.items() if layout.pass_count > 1 else ():
                self._zero_range(panel.buffer, panel.start, panel.at(count * layout.shapes[index].rows))
            with self.loop(0, layout.pass_count) as pass_index:
                transfers = self._iterate_patches(count, slice_index, pass_index)
                grid = self.projections.matrix.buffer if self.projections else self.source
                if "source" in self.inputs and self.patches:
                    self._gather(grid, transfers)
                for matmul in self._generate_matmuls(count, slice_index * layout.pass_count + pass_index):
                    matmul.emit(self, prefetch)
                if "source" in self.outputs:
                    self._scatter(grid, transfers, accumulates=not self.projections)
            if self.target_outputs and not self.epilogue_reads_panel:
                transfers = self._iterate_target(self.target_outputs, first, count, slice_index)
                self._scatter(self.outputs["target"], transfers, accumulates=False)

    def _generate_matmuls(self, pixel_count: Operand, copy: Operand) -> Iterator[Matmul]:
        """`copy` selects the weights and gradients of a slice and pass."""
        for index, (rows_per_pixel, depth, width) in self.layout.shapes.items():
            rows = pixel_count * rows_per_pixel
            if "filter" in self.outputs:
                sides = [(self.patches[index], depth), (self.target_inputs[index], width)]
                (a, height), (b, columns) = sides[::-1] if self.gradient_tiles.transposed else sides
                gradient = self.gradients.get_matrices(self.program, copy)[index]
                yield Matmul(a.transpose(), b, gradient, (height, rows, columns), accumulates=True)
            if self.weights:
                weights = self.weights.get_matrices(copy=copy)[index]
                depth, columns, fold = self.layout.weight_shapes[index]
                shape = (rows, depth, columns)
                if "source" in self.outputs:
                    yield Matmul(self.target_inputs[index], weights, self.patches[index], shape, False, fold)
                else:
                    indirect = IndirectMatrix(self.source, self.tap_table, self.conv.source.width)
                    patches, result = self.patches.get(index, indirect), self.target_outputs[index]
                    yield Matmul(patches, weights, result, shape, self.layout.pass_count > 1, fold)

    def _create_prefetcher(self, first: Value) -> Callable[[], None]:
        """Return a function to call before each register tile of the tile at pixel `first`. It prefetches
        part of this tile's output and of the next tile's input, to overlap memory traffic and matmuls."""
        conv, layout, size, line_size = self.conv, self.layout, self.tile_size, self.target.line_size
        source_size = size * prod(conv.stride) // prod(conv.divisor)
        regions = [(self.source, self.estimate_patch_end(first + size), source_size, conv.source.width)]
        if "target" in self.inputs:
            regions.append((self.inputs["target"], first + size, size, conv.target.width))
        if "target" in self.outputs:
            regions.append((self.outputs["target"], first, size, conv.target.width))
            extras = zip(self.operands.inputs[2:], conv.epilogue.inputs[1:] if conv.epilogue else ())
            regions += [(buffer, first, size, spec.width) for buffer, spec in extras if spec.access == "row"]
        matmuls = self._generate_matmuls(size, 0)
        tile_count = sum(count_tiles(self.target, cast(int, m.shape[0]), m.shape[2], m.fold) for m in matmuls)
        call_count = layout.slice_count * layout.pass_count * tile_count
        cursors = [self.variable(pixel * width) for _, pixel, _, width in regions]

        def prefetch() -> None:
            for (buffer, _, pixel_count, width), cursor in zip(regions, cursors):
                line_count = min(-(-pixel_count * width // (call_count * line_size)), _MAX_PREFETCH_LINES)
                start = self.state(cursor)
                for line in range(line_count):
                    self.prefetch(buffer, start + line * line_size)
                self.assign(cursor, start + line_count * line_size)

        return prefetch

    def _iterate_patches(self, count: Value, slice_index: Value, pass_index: Value) -> Iterator[_Transfer]:
        layout, fields, is_gather = self.layout, self.layout.fields[0], "source" in self.inputs
        classes, lengths = zip(*(layout.coalesce(orbit_class, fields) for orbit_class in layout.classes))
        # If the fields fill at most half a vector, two pixels share the butterflies. Tile sizes are even.
        step = 2 if is_gather and not layout.is_dense and 2 * fields <= self.target.lanes else 1
        patches = (
            self.projections.iterate_patches(count, step)
            if self.projections
            else self.iterate_patches(count, step, slice_index * fields)
        )
        for pixel, patch in patches:
            for strip in self.iterate_narrow_strips(lengths[0], can_overlap=is_gather):
                for orbit_class in classes:
                    for orbit, members in patch(orbit_class, pass_index):
                        locate = partial(self._locate_modes, self.patches, orbit_class, orbit, fields, strip)
                        addresses = [locate(pixel + n) for n in range(step)]
                        yield _Transfer(orbit_class.modes, strip, members, addresses)

    def _iterate_target(
        self, panels: Panels, first: Value, count: Value, slice_index: Value
    ) -> Iterator[_Transfer]:
        fields = self.layout.fields[1]
        orbit_class, length = self.layout.coalesce(self.layout.target_class, fields)
        with self.loop(0, count) as pixel:
            offsets = self.get_target_offsets(first + pixel, orbit_class, slice_index * fields)
            for strip in self.iterate_narrow_strips(length, can_overlap=True):
                addresses = self._locate_modes(panels, orbit_class, 0, fields, strip, pixel)
                yield _Transfer(orbit_class.modes, strip, [[offset] for offset in offsets], [addresses])

    def _locate_modes(
        self, panels: Panels, orbit_class: OrbitClass, orbit: Operand, fields: int, strip: Strip, pixel: Value
    ) -> list[tuple[Buffer, Value]]:
        addresses = []
        for mode in orbit_class.modes:
            panel, rows = panels[mode.product], self.layout.shapes[mode.product].rows
            # The variable terms come first, so that the modes of a product share them.
            orbit_width = orbit_class.slot_counts[mode.product] * fields
            start = panel.at(pixel * rows) + strip.start + orbit * orbit_width
            offset = mode.row * panel.row_stride + orbit_class.get_slot(mode) * fields
            addresses.append((panel.buffer, start + offset + ir.lanes(strip.width)))
        return addresses

    def _gather(self, grid: Buffer, transfers: Iterator[_Transfer]) -> None:
        """The vectors of two pixels are concatenated for the transform, and split afterwards."""
        for modes, strip, members, addresses in transfers:
            is_paired, width = len(addresses) > 1, strip.width
            loads = ([self.load(grid, strip.at(start), strip.mask) for start in starts] for starts in members)
            values = [ir.shuffle(parts, range(2 * width)) if is_paired else parts[0] for parts in loads]
            for mode, amplitude in iterate_amplitudes(self, modes, values):
                for start, pixel_addresses in zip((0, width), addresses):
                    part = ir.shuffle([amplitude], range(start, start + width)) if is_paired else amplitude
                    self.store(*pixel_addresses[mode], part, strip.mask)

    def _scatter(self, grid: Buffer, transfers: Iterator[_Transfer], accumulates: bool) -> None:
        for modes, strip, members, (addresses,) in transfers:
            values = apply_inverse_transform(modes, [self.load(*address) for address in addresses])
            offsets = [strip.at(start) for (start,) in members]
            if accumulates:
                values = [new + self.load(grid, offset, strip.mask) for new, offset in zip(values, offsets)]
            for offset, value in zip(offsets, values):
                self.store(grid, offset, value, strip.mask)
