"""Convolutions with one field in each group. The groups are on the vector lanes, so no panel is needed."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, reduce
from itertools import product
from math import prod
from operator import and_

from gcomp.algebra.convolution import Convolution
from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule import spectral
from gcomp.schedule.cpu.builder import Scratch, Strip
from gcomp.schedule.cpu.convolution.epilogue import emit_epilogue
from gcomp.schedule.cpu.convolution.grids import GridBuilder, Patch
from gcomp.schedule.cpu.convolution.layout import Layout
from gcomp.schedule.cpu.convolution.weights import get_filter_launch
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.filters import TileLayout, pack_filter, unpack_filter
from gcomp.schedule.module_builder import unravel_index

_TILE_SIZE = 96
# In vector instructions, including the loads and butterflies.
_WORK_PER_PRODUCT = 4
# Up to this many pixels of a line share their loads of the source, the weights and the weight gradients.
_MAX_UNROLL = 4
# Bounds the code size of a transposed convolution.
_MAX_PHASES = 8

# A (remainder, modulus) of each leading coordinate of a target pixel
_Phase = tuple[tuple[int, int], ...]


class DepthwiseSchedule(GridBuilder):
    """A product's matrix has one row for each patch slot, and `pitch` columns for each target slot."""

    def __init__(self, op: Convolution, target: CpuTarget) -> None:
        form = spectral.build_block_diagonal_form(op, op.factorization)
        work = _WORK_PER_PRODUCT * len(op.outputs) * form.multiplications * target.count_vectors(op.groups)
        super().__init__(op, Layout(op, op.outputs, target, form), work, _TILE_SIZE)
        # Spare registers are spent on unrolling over pixels first, and then on wider strips.
        orbit_size = max(len(orbit.members) for orbit in form.orbits)
        live_count = len(op.outputs) * len(form.target_modes) + orbit_size
        max_factor = 1 << max(target.accumulator_count // live_count, 1).bit_length() - 1
        self.unroll = min(max_factor, _MAX_UNROLL)
        self.strip_width = target.lanes * max_factor // self.unroll
        self.pitch = -(-op.groups // self.strip_width) * self.strip_width
        shapes = {n: (depth, width * self.pitch) for n, (_, depth, width) in form.products.items()}
        self.weights = Scratch(self.module, shapes if "target" in op.outputs else {}, zeroed=True)
        gradient_shapes = shapes if "filter" in op.outputs else {}
        self.gradients = Scratch(self.module, gradient_shapes, self.programs, zeroed=True)

    def build_module(self) -> ir.KernelModule:
        op, form, launch = self.op, self.layout.form, get_filter_launch(self.layout)
        # The filter has the layout of an ungrouped convolution from one field to all.
        ungrouped = replace(op, source=op.source._replace(fields=1), groups=1, swapped_filter=False)
        if "target" in op.outputs:
            pack_filter(self.operands, ungrouped, form, self._get_tiles(self.weights), launch)
            self.move_to_end()
        with self.loop_over_tiles(self.define_partition(self.pixel_count), []) as (first, count):
            with self.loop_over_lines(first, first + count) as (line, begin, end):
                self._emit_line(first, line, begin, end)
            emit_epilogue(self, first, first + count)
        if "filter" in op.outputs:
            tiles = self._get_tiles(self.gradients)
            tiles = tiles._replace(partial_count=self.programs, partial_stride=self.gradients.stride)
            unpack_filter(self.operands, ungrouped, form, tiles, launch)
        return self.module

    def _get_tiles(self, scratch: Scratch) -> TileLayout:
        matrices, blocks = scratch.get_matrices(), self.layout.locate_blocks()
        offsets = [matrices[index].at(row, slot * self.pitch).data for _, index, row, slot in blocks]
        return TileLayout(scratch.buffer, offsets, [0] * len(offsets))

    def _emit_line(self, first: Value, line: Value, begin: Value, end: Value) -> None:
        """Process pixels `range(begin, end)` of the tile at pixel `first`, which are in `line`.

        In a transposed convolution, most taps of a pixel fall between the source pixels. So each phase, which
        is the coordinates modulo `periods`, gets code without those taps.
        """
        periods = self.op.divisor if prod(self.op.divisor) <= _MAX_PHASES else (1,) * len(self.op.divisor)
        *line_periods, period = periods
        period = period if self.unroll % period == 0 else 1
        _, *coordinates = unravel_index(line, self.target_grid.shape[:-1])
        x = first + begin - self.target_grid.get_line(line).origin
        start = self.define(ir.minimum(begin + (period - x % period) % period, end))
        stop = self.define(end - (end - start) % self.unroll)
        for phase in product(*map(range, line_periods)):
            conditions = [ir.equal(c % n, k) for c, n, k in zip(coordinates, line_periods, phase) if n > 1]
            with self.if_then(reduce(and_, conditions)) if conditions else nullcontext():
                phases = [(*zip(phase, line_periods), (n, period)) for n in range(self.unroll)]
                self._emit_pixels(first, start, stop, phases)
                for bounds in [(begin, start)] * (period > 1) + [(stop, end)] * (self.unroll > 1):
                    self._emit_pixels(first, *bounds, [phases[0][:-1]])

    def _emit_pixels(self, first: Value, start: Value, stop: Value, phases: list[_Phase]) -> None:
        """Process pixels `range(start, stop)` of the tile at pixel `first`, in runs that have `phases`."""
        unroll = len(phases)
        with self.loop(start, stop, unroll) as pixel:
            patch, target_class = self.get_patch(pixel, unroll, is_one_line=True), self.layout.target_class
            targets = [self.get_target_offsets(first + pixel + n, target_class) for n in range(unroll)]
            for strip in self.iterate_narrow_strips(self.op.groups, False, self.strip_width):
                self._emit_strip(patch, targets, phases, strip)

    def _emit_strip(
        self, patch: Patch, targets: list[list[Value]], phases: list[_Phase], strip: Strip
    ) -> None:
        weights, gradients = self.weights.get_matrices(), self.gradients.get_matrices(self.program)
        target_modes, zero = self.layout.form.target_modes, ir.zeros((strip.width,))

        @cache
        def load(grid: Buffer, start: Value) -> Value:
            # Strips skip through memory, which defeats the hardware prefetcher. This is for the next run.
            distance = self.unroll * self.op.stride[-1] * self.op.source.width
            for line in range(0, strip.length, self.target.line_size) if grid is self.source else ():
                self.prefetch(grid, start + strip.start + (line + distance))
            return self.load(grid, strip.at(start), strip.mask)

        def transform(modes: spectral.Modes, grid: Buffer, offsets: Iterable[Value]) -> list[Value]:
            return spectral.apply_transform(modes, [load(grid, offset) for offset in offsets])

        sums = [[self.variable(zero) for _ in target_modes] for _ in targets if weights]
        cotangents = [transform(target_modes, self.inputs["target"], pixel) for pixel in targets if gradients]
        for orbit_class in self.layout.classes:
            # The (patch mode, target mode) pairs of each block: one for each row of its product.
            mode_pairs: dict[spectral.BlockKey, list[tuple[int, int]]] = {}
            for block, i, o in spectral.list_matmuls(orbit_class.modes, target_modes):
                mode_pairs.setdefault(block, []).append((i, o))
            for orbit, members in patch(orbit_class, ir.lift(0)):
                orbits = [orbit_class.orbits[orbit]] if isinstance(orbit, int) else orbit_class.orbits
                taps = [self.op.taps[tap] for members in orbits for tap, _ in members]
                inputs = {
                    n: transform(orbit_class.modes, self.source, offsets)
                    for n, offsets in enumerate(zip(*members))
                    if any(_is_on_source_pixel(tap, phases[n], self.op.stride) for tap in taps)
                }
                if not inputs:
                    continue
                for (index, _, target_slot), pairs in mode_pairs.items():
                    patch_slot = orbit_class.get_slot(orbit_class.modes[pairs[0][0]], orbit)
                    origin = patch_slot, target_slot * self.pitch
                    if weights:
                        weight = self.load(weights[index].buffer, strip.at(weights[index].at(*origin)))
                        for (n, x), (i, o) in product(inputs.items(), pairs):
                            self.accumulate(sums[n][o], x[i] * weight)
                    if gradients:
                        address = gradients[index].buffer, strip.at(gradients[index].at(*origin))
                        terms = (x[i] * cotangents[n][o] for n, x in inputs.items() for i, o in pairs)
                        self.store(*address, sum(terms, self.load(*address)))
        for offsets, pixel_sums in zip(targets, sums):
            amplitudes = [self.state(total) for total in pixel_sums]
            for offset, value in zip(offsets, spectral.apply_inverse_transform(target_modes, amplitudes)):
                self.store(self.outputs["target"], strip.at(offset), value, strip.mask)


def _is_on_source_pixel(tap: tuple[int, ...], phase: _Phase, stride: tuple[int, ...]) -> bool:
    return all((k * step + offset) % n == 0 for offset, (k, n), step in zip(tap, phase, stride))
