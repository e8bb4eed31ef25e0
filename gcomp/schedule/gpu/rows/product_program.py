"""Emits one program of a product task, and the kernel that splits a per-row operand beforehand."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from gcomp.algebra.expression import StridedAccess
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Value, Variable
from gcomp.schedule.gpu import splits
from gcomp.schedule.gpu.indexing import combine_masks, count_tiles
from gcomp.schedule.gpu.rows.context import Context, LaneRange, Rows
from gcomp.schedule.gpu.rows.product_tasks import ProductTask, TermGroup
from gcomp.schedule.gpu.rows.products import Term
from gcomp.schedule.gpu.rows.task import choose_dot_extent
from gcomp.schedule.gpu.rows.traversals import emit_row_tile

_SPLIT_TILE_ELEMENTS = 1024

# For each position of a window: the high and the low part side by side, and the magnitude.
SplitBuffers = tuple[Buffer, Buffer]


def emit_split(context: Context, role: str, access: StridedAccess, depth: int, extent: int) -> SplitBuffers:
    """Split `depth` columns of each row into float16 parts, padded to `extent`.

    In the product's own loop, each tile of columns would repeat this work, with twice the barriers.
    """
    module, window, row_count = context.module, context.window, _SPLIT_TILE_ELEMENTS // extent
    parts = module.allocate("split", "half", (window.capacity, 2 * extent))
    magnitudes = module.allocate("magnitudes", "real", (window.capacity,))
    builder = KernelBuilder(module.kernel_module, role, ir.ceil_div(window.row_count, row_count), num_warps=4)
    lane, columns = ir.lanes(row_count, 0, 2), LaneRange(ir.lift(0), extent, depth)

    def emit_tile(first: Value, stop: Value) -> None:
        rows, row = context.locate_rows(builder, first, stop, lane), builder.program * row_count + lane
        column = access.offset + columns.get_offsets(1, access.stride)
        value = context.load(builder, access.tensor, rows, column, columns.get_mask(1))
        high, low, magnitude = splits.split_float16(value, 1)
        for shift, part in ((0, high), (extent, low)):
            builder.store(parts, row * (2 * extent) + columns.get_offsets(1) + shift, part, rows.mask)
        builder.store(magnitudes, row, magnitude, rows.mask)

    emit_row_tile(context, builder, builder.program * row_count, emit_tile)
    return parts, magnitudes


class ProductProgram:
    """`instance` selects the copy of `task` and its output tile. `presplit` is the result of `emit_split`."""

    def __init__(
        self,
        context: Context,
        builder: KernelBuilder,
        task: ProductTask,
        instance: Value,
        presplit: SplitBuffers | None,
    ) -> None:
        self.context, self.builder, self.task, self.presplit = context, builder, task, presplit
        self.region = task.regions[0][0]
        self.copy, tile = instance // task.tile_count, instance % task.tile_count
        width, height = task.tile.lanes, choose_dot_extent(self.region.depth)
        column_tile_count = count_tiles(self.region.lanes, width)
        self.columns = LaneRange(tile % column_tile_count * width, width, self.region.lanes)
        self.matrix_rows = LaneRange(tile // column_tile_count * height, height, self.region.depth)
        self.split = cache(splits.split_float16 if task.split_float16 else lambda x, _: splits.split_tf32(x))
        self.part = context.look_up(builder, context.outputs.parts[task][0], self.copy)
        self.first_column = context.look_up(builder, (region.offset for (region,) in task.regions), self.copy)

    def emit_tile(self, first: Value, stop: Value) -> None:
        """Compute the per-row results at the positions from `first`."""
        rows = self.context.locate_rows(self.builder, first, stop, ir.lanes(self.task.tile.rows, 0, 2))

        def add_term(total: Variable, term: Term, left: Value, right: Value) -> None:
            extent = choose_dot_extent(term.depth, self.task.step)
            with self.builder.loop(0, term.depth, extent) as k:
                steps = LaneRange(k, extent, term.depth)
                block = self._load(term.left, rows, left, steps, 1, None)
                self._accumulate_product(total, block, self._load_matrix(term, right, steps))

        self._store_rows(first, rows, self._sum_terms(self.task.tile.rows, add_term))

    def emit_slice(self, index: Value, start: Value, stop: Value) -> None:
        """Compute partial sum `index` of a shared result, or the rows of a persistent task."""
        if self.task.is_persistent:
            self._emit_persistent_loop(start, stop)
            return

        def add_term(total: Variable, term: Term, left: Value, right: Value) -> None:
            with self.builder.loop(start, stop, self.task.step) as first:
                lanes = (ir.lanes(self.task.step, axis, 2) for axis in range(2))
                rows, transposed = (self.context.locate_rows(self.builder, first, stop, n) for n in lanes)
                left_block = self._load(term.left, transposed, left, self.matrix_rows, 0, transposed.mask)
                right_block = self._load(term.right, rows, right, self.columns, 1, rows.mask)
                self._accumulate_product(total, left_block, right_block)

        total, rows = self._sum_terms(self.matrix_rows.extent, add_term), self.matrix_rows
        self._store(index, rows.get_offsets(0, self.region.pitch), total, rows.get_mask(0))

    def _emit_persistent_loop(self, start: Value, stop: Value) -> None:
        """Load and split the matrix once, and multiply all rows of the slice by it."""
        (group,), builder, extent = self.task.term_groups, self.builder, self.task.step
        term, (left, right) = group[0][0], self._look_up_offsets(group, self.copy)
        steps, lane = LaneRange(ir.lift(0), extent, term.depth), ir.lanes(self.task.tile.rows, 0, 2)
        matrix = self._load_matrix(term, right, steps)
        for part in self.split(matrix, 0) if self.context.target.precision == "tf32x3" else ():
            builder.define(part)
        with builder.loop(start, stop, self.task.tile.rows, num_stages=self.task.stages) as first:
            rows = self.context.locate_rows(builder, first, stop, lane)
            if self.presplit:
                (parts, magnitudes), row = self.presplit, first - self.context.window.start
                offset = row * (2 * extent) + lane * (2 * extent) + ir.lanes(extent, 1, 2)
                high, low = (builder.load(parts, offset + shift, rows.mask) for shift in (0, extent))
                magnitude = builder.load(magnitudes, row + lane, rows.mask)
                product = splits.multiply_splits((high, low, magnitude), self.split(matrix, 0))
            else:
                product = self._multiply(self._load(term.left, rows, left, steps, 1, None), matrix)
            self._store_rows(first, rows, term.coefficient * product)

    def _multiply(self, left: Value, right: Value, total: Value | None = None) -> Value:
        """Return `left @ right`, plus `total` if it is given."""
        if self.context.target.precision == "tf32x3":
            # Triton's own tf32x3 needs more registers.
            product = splits.multiply_splits(self.split(left, 1), self.split(right, 0))
            return product if total is None else total + product
        if self.context.target.precision == "tf32":
            left, right = splits.round_to_tf32(left), splits.round_to_tf32(right)
        return ir.dot(left, right, ir.zeros((left.shape[0], right.shape[1])) if total is None else total)

    def _accumulate_product(self, total: Variable, left: Value, right: Value) -> None:
        self.builder.assign(total, self._multiply(left, right, self.builder.state(total)))

    def _load(
        self, access: StridedAccess, rows: Rows, start: Value, lanes: LaneRange, axis: int, mask: Value | None
    ) -> Value:
        column = start + lanes.get_offsets(axis, access.stride)
        return self.context.load(self.builder, access.tensor, rows, column, lanes.get_mask(axis), mask)

    def _load_matrix(self, term: Term, start: Value, steps: LaneRange) -> Value:
        offset = start + steps.get_offsets(0, term.pitch) + self.columns.get_offsets(1, term.right.stride)
        masks = self.columns.get_mask(1), steps.get_mask(0)
        return self.context.load(self.builder, term.right.tensor, None, offset, *masks)

    def _look_up_offsets(self, group: TermGroup, index: Value) -> tuple[Value, Value]:
        terms = [term for copy in group for term in copy]
        left = self.context.look_up(self.builder, (term.left.offset for term in terms), index)
        return left, self.context.look_up(self.builder, (term.right.offset for term in terms), index)

    def _sum_terms(self, height: int, add_term: Callable[[Variable, Term, Value, Value], None]) -> Value:
        """Groups with equal coefficients share one accumulator."""
        by_coefficient: dict[float, list[TermGroup]] = defaultdict(list)
        for group in self.task.term_groups:
            by_coefficient[group[0][0].coefficient].append(group)
        result = ir.lift(0.0, "real")
        for coefficient, groups in by_coefficient.items():
            total = self.builder.variable(ir.zeros((height, self.columns.extent)))
            for group in groups:
                with self.builder.loop(0, term_count := len(group[0])) as index:
                    offsets = self._look_up_offsets(group, self.copy * term_count + index)
                    add_term(total, group[0][0], *offsets)
            result = self.builder.define(result + coefficient * self.builder.state(total))
        return result

    def _store_rows(self, first: Value, rows: Rows, value: Value) -> None:
        """Unless the rows are scattered, their offsets in the tile are constants."""
        window, is_workspace = self.context.window, self.region.tensor in self.context.workspaces
        if window.sort_index is not None and not is_workspace:
            self._store(rows.indices["row"], ir.lift(0), value, rows.mask)
        else:
            offsets = ir.lanes(value.shape[0], 0, 2) * self.context.operands[self.region.tensor].width
            self._store(first - window.start if is_workspace else first, offsets, value, rows.mask)

    def _store(self, row: Value, column: Value, value: Value, mask: Value | None) -> None:
        output = self.context.outputs.destinations[self.region.tensor]
        column += self.first_column + self.columns.get_offsets(1, self.region.stride)
        mask = combine_masks(mask, self.columns.get_mask(1))
        self.context.store(self.builder, output, output.compute_offset(self.part, row, column), value, mask)
