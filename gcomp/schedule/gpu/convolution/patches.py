"""The source's patches, gathered from a copy of the grid in which they need no mask.

The copy has a border of zeros, zeros between the pixels if there is a divisor, and its fields padded to
whole 16-byte loads. It costs one pass over the grid, where the products make one for each tap.
"""

from collections.abc import Sequence
from math import prod

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.gpu.convolution.config import Tiling
from gcomp.schedule.gpu.convolution.form import GemmForm, OrbitClass
from gcomp.schedule.gpu.convolution.gather import Windows, emit_gather
from gcomp.schedule.gpu.convolution.grids import GridIndexer, divide_lanes, flatten_index
from gcomp.schedule.gpu.indexing import divide_index, narrow
from gcomp.schedule.module_builder import unravel_index
from gcomp.schedule.spectral import apply_transform


class Patches:
    """A row of the copy is `[slices, chunks, components, chunk_fields]`.

    There is one chunk, unless the target kernel reuses the grid: a chunk then fills whole cache lines.
    """

    def __init__(self, grids: GridIndexer, form: GemmForm, target_tiling: Tiling | None) -> None:
        self.grids, self.module, self.form, conv = grids, grids.module, form, form.conv
        self.first_tap = [min(offsets) for offsets in zip(*conv.taps)]
        self.shape = [
            (extent - 1) * stride + (max(offsets) - min(offsets) + 1)
            for extent, stride, offsets in zip(grids.target.shape, conv.stride, zip(*conv.taps))
        ]
        self.row_count: Value = prod(self.shape, start=grids.batch)
        self.chunk_fields = form.pitch
        if target_tiling and target_tiling.reuses_grid and form.pitch % target_tiling.columns == 0:
            self.chunk_fields = target_tiling.columns
        self.slice_width = form.source.components * form.pitch
        self.width = form.slices * self.slice_width
        self.copy = self.module.allocate("padded", "data", [self.row_count, self.width])
        self.magnitudes = None
        if target_tiling and target_tiling.float16_split:
            self.magnitudes = self.module.allocate("magnitudes", "real", [self.row_count])

    def emit_copy(self) -> None:
        form, stride, taps = self.form, [1] * len(self.shape), [self.first_tap]
        windows = Windows(self.shape, stride, taps, form.source, form.pitch, self.width, self.chunk_fields)
        emit_gather(self.grids, "pad", windows, self.copy, self.row_count, magnitudes=self.magnitudes)

    def locate_patch(self, pixel: Value) -> Value:
        """Return the first row of a target pixel's patch. Pixels past the end repeat the last patch."""
        image, *index = unravel_index(ir.minimum(pixel, self.grids.pixel_count - 1), self.grids.target.shape)
        origin = [coordinate * stride for coordinate, stride in zip(index, self.form.conv.stride)]
        return flatten_index(image, origin, self.shape)

    def load_magnitude(self, builder: KernelBuilder, first_row: Value) -> Value:
        """Return the largest magnitude in each patch."""
        assert self.magnitudes
        taps, largest = self.form.conv.taps, builder.variable(ir.zeros(first_row.shape))
        with builder.loop(0, len(taps)) as tap:
            shift = flatten_index(ir.lift(0), self._load_tap(builder, range(len(taps)), tap), self.shape)
            magnitude = builder.load(self.magnitudes, first_row + shift)
            builder.assign(largest, ir.maximum(builder.state(largest), magnitude))
        return builder.state(largest)

    def compute_offsets(
        self, builder: KernelBuilder, orbit_class: OrbitClass, tile: Value, lanes: Value
    ) -> list[Value]:
        """For each member of the orbits, return the offsets of a tile's columns from the start of a patch.

        Columns past the last one repeat the first orbits.
        """
        pitch, taps = self.form.pitch, self.form.conv.taps
        orbit, field = divide_lanes(tile, lanes, pitch)
        orbit = orbit % len(orbit_class.orbits) if orbit.shape else orbit
        if self.chunk_fields < pitch:
            chunk, field = divide_index(field, self.chunk_fields)
            field += chunk * (self.form.source.components * self.chunk_fields)
        max_line_offset = (max(tap[-1] for tap in taps) - self.first_tap[-1] + 1) * self.width
        offsets = []
        for members in zip(*orbit_class.orbits):
            tap_indices, components = zip(*members)
            *outer, last = self._load_tap(builder, tap_indices, orbit)
            component = self.grids.load_entry(builder, components, orbit)
            in_line = last * self.width + component * self.chunk_fields + field
            # The widest tiles have no register to spare for 64-bit offsets.
            in_line = narrow(in_line) if max_line_offset < 2**31 else in_line
            line = flatten_index(ir.lift(0), outer, self.shape)
            offsets.append(line * (self.shape[-1] * self.width) + in_line)
        return offsets

    def _load_tap(self, builder: KernelBuilder, tap_indices: Sequence[int], index: Value) -> list[Value]:
        """Return the coordinates in a patch of the tap `tap_indices[index]`."""
        axes = zip(zip(*(self.form.conv.taps[tap] for tap in tap_indices)), self.first_tap)
        tables = (tuple(n - first for n in offsets) for offsets, first in axes)
        return [self.grids.load_entry(builder, table, index) for table in tables]

    def load_transformed(
        self, builder: KernelBuilder, orbit_class: OrbitClass, start: Value, offsets: Sequence[Value]
    ) -> list[Value]:
        """Load the members at `offsets` and transform them now, so that no intermediate value stays live."""
        members = [builder.load(self.copy, start + offset) for offset in offsets]
        return [builder.define(value) for value in apply_transform(orbit_class.modes, members)]
