"""Stores a convolution's target after its epilogue, in the kernel that computes it or in a separate pass."""

from gcomp.algebra.expression import MemoryAccess, StridedAccess, read
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule.arithmetic import Arithmetic
from gcomp.schedule.gpu.convolution.grids import GridIndexer
from gcomp.schedule.gpu.convolution.repair import detect_non_finite, guard_repair, recompute_target
from gcomp.schedule.gpu.indexing import combine_masks, count_tiles, mask_tail, round_up_to_power_of_two

_TILE_ELEMENTS, _MAX_LANES = 1024, 256
_RECOMPUTED_ELEMENTS = 256


class EpilogueEmitter:
    """Writes the target output, or `buffer` if one is given, in which case it applies no epilogue."""

    def __init__(self, grids: GridIndexer, is_double: bool, buffer: Buffer | None = None) -> None:
        self.grids, self.conv, self.arithmetic = grids, grids.conv, Arithmetic(is_double)
        self.output = buffer or grids.module.outputs[self.conv.outputs.index("target")]
        self.fused = None if buffer else self.conv.fused_epilogue

    @property
    def interleaves(self) -> bool:
        """Whether the output has the layout `[field, component]`."""
        return bool(self.fused and self.fused.interleaves and self.conv.target.components > 1)

    @property
    def is_identity(self) -> bool:
        """Whether values are stored unchanged, whatever the layout."""
        return not self.fused or self.fused.value is read(StridedAccess(0, 0))

    def get_channel(self, column: Value) -> Value:
        """Return the target channel that a column of the output holds."""
        components, fields = self.conv.target
        return column % components * fields + column // components if self.interleaves else column

    def store(
        self, builder: KernelBuilder, value: Value, pixel: Value, column: Value, mask: Value | None
    ) -> None:
        conv, channel = self.conv, self.get_channel(column)
        row, exists = self.grids.locate_target(pixel)
        pixel_mask = combine_masks(exists, mask)

        def load_operand(access: MemoryAccess) -> Value:
            assert conv.epilogue and isinstance(access, StridedAccess)
            if access.tensor == 0:
                return value
            tensor, buffer = conv.epilogue.inputs[access.tensor], self.grids.module.inputs[1 + access.tensor]
            if tensor.access == "shared":
                return builder.load(buffer, channel + access.offset, mask)
            return builder.load(buffer, row * tensor.width + channel + access.offset, pixel_mask)

        result = self.arithmetic.evaluate([self.fused.value], load_operand, {})[0] if self.fused else value
        builder.store(self.output, row * conv.target.width + column, result, pixel_mask)

    def recompute(
        self, builder: KernelBuilder, first_pixel: Value, pixel_count: int, column: Value, mask: Value | None
    ) -> None:
        """Store a tile again, a few pixels at a time, so that this rare path takes few registers."""
        lane_count = max(column.shape)
        row_count = min(max(_RECOMPUTED_ELEMENTS // lane_count, 2), pixel_count)
        with builder.loop(0, pixel_count, row_count) as row:
            pixel = first_pixel + row + ir.lanes(row_count, int(column.shape[0] > 1), 2)
            value = recompute_target(builder, self.grids, pixel, self.get_channel(column))
            self.store(builder, value, pixel, column, mask)

    def emit_pass(self, values: Buffer, groups: int | None, has_box_rows: bool, repairs: bool) -> None:
        """Add the kernel that reads the target from `values`, which may be the output itself.

        Its channels are `[groups, component, field]`, or in the output's order if `groups` is None. With
        `has_box_rows`, it has a row for each pixel of the array around a hexagon.
        """
        grids, (_, fields), width = self.grids, self.conv.target, self.conv.target.width
        lane_count = min(round_up_to_power_of_two(width), _MAX_LANES)
        tile_rows, tile_count = _TILE_ELEMENTS // lane_count, count_tiles(width, lane_count)
        program_count = ir.ceil_div(grids.pixel_count, tile_rows) * tile_count
        builder = KernelBuilder(grids.module.kernel_module, "epilogue", program_count, num_warps=4)
        first_pixel = builder.program // tile_count * tile_rows
        pixel = first_pixel + ir.lanes(tile_rows, 0, 2)
        column = builder.program % tile_count * lane_count + ir.lanes(lane_count, 1, 2)
        mask, (row, exists) = mask_tail(column, width, lane_count), grids.locate_target(pixel)
        index = column if groups is None else self.get_channel(column)
        if groups and groups > 1:
            component, field, group_size = index // fields, index % fields, fields // groups
            index = field // group_size * (width // groups) + component * group_size + field % group_size
        offset = (pixel if has_box_rows else row) * width + index
        value = builder.load(values, offset, combine_masks(exists, mask))
        self.store(builder, value, pixel, column, mask)
        if repairs:
            with guard_repair(builder, detect_non_finite([value])):
                self.recompute(builder, first_pixel, tile_rows, column, mask)
