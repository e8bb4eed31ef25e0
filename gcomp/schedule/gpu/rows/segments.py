"""Segmented sums over the rows that an index maps to each target, in registers and in a fixed order.

The rows, sorted by target, have a cut at each multiple of a piece size. A segment's head piece ends at the
first cut that is a whole piece past its start. Each tail piece has a program and a row of a buffer, which a
final kernel sums. So a long segment does not serialize the launch, and the host never reads a degree.

In a chunk of rows, the cuts count from the chunk's start. A head piece belongs to the chunk in which its
segment starts, and the segment's rows in later chunks are all in tail pieces.
"""

from collections.abc import Sequence

from gcomp.algebra.expression import Expr, StridedAccess
from gcomp.algebra.rowwise import RowAccess
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.gpu.indexing import MAX_REGISTERS, narrow, round_up_to_power_of_two
from gcomp.schedule.gpu.rows.context import Context, Rows
from gcomp.schedule.gpu.rows.outputs import Destination
from gcomp.schedule.gpu.rows.task import Task, summarize_tasks
from gcomp.schedule.gpu.rows.vector_program import VectorProgram

# For each multiprocessor: about twice the warps that it can hold, and a bound on the buffer of tail pieces.
_WARP_COUNT, _MAX_PIECE_COUNT = 32, 16
_MIN_PIECE_SIZE = 16
# The maximum tile of the kernel that sums tail pieces.
_FINISH_COLUMNS, _FINISH_ELEMENTS, _FINISH_ROWS = 1024, 4096, 32


class Segments:
    """The traversal of the tasks whose row access is index `k`."""

    def __init__(self, context: Context, k: int, tasks: Sequence[Task]) -> None:
        self.context, self.k, self.window = context, k, context.window
        self.row_count, self.target_count = (context.module.sizes[name] for name in ("rows", f"targets{k}"))
        instance_count, tile_rows = summarize_tasks(tasks, k)
        warp_count = context.target.multiprocessor_count * min(_WARP_COUNT, _MAX_PIECE_COUNT * instance_count)
        max_cut_count = max(1, warp_count // instance_count)
        min_size, capacity = max(_MIN_PIECE_SIZE, tile_rows), self.window.capacity
        self.piece_size = ir.evaluate_on_host(ir.ceil_div(capacity, max_cut_count * min_size) * min_size)
        self.cut_count = ir.evaluate_on_host(ir.ceil_div(self.window.row_count, self.piece_size))
        self.head_count = self.target_count
        if self.window.is_chunk:
            # Programs for 5/4 of the average number of heads in a chunk. If there are more, programs loop.
            estimate = ir.ceil_div(5 * self.target_count * capacity, 4 * self.row_count)
            self.head_count = ir.evaluate_on_host(ir.minimum(estimate, self.target_count))
        self.tails, height = {}, ir.evaluate_on_host(ir.ceil_div(capacity, self.piece_size))
        for tensor, is_written in context.outputs.is_written.items():
            if context.operands[tensor].access == k and is_written.any():
                part_count, width = is_written.shape
                buffer = context.module.allocate("pieces", "real", (part_count, height, width))
                self.tails[tensor] = Destination(buffer, height, width)

    def count_units(self, task: Task) -> Value:
        """The piece after each cut comes first, then the head pieces."""
        return self.cut_count + self.head_count

    def emit(self, program: VectorProgram, unit: Value) -> None:
        builder, head_index = program.builder, narrow(unit - self.cut_count)
        if not self.window.is_chunk:
            self._emit_piece(program, unit, head_index)
            return
        first = narrow(self._find_next_target(builder, self.window.start) + head_index)
        remaining = narrow(ir.maximum(self._find_next_target(builder, self.window.stop) - first, 0))
        stride = narrow(self.head_count)
        with builder.loop(0, ir.select(head_index < 0, 1, narrow(remaining + stride - 1) // stride)) as step:
            self._emit_piece(program, unit, narrow(first + step * stride))

    def _emit_piece(self, program: VectorProgram, unit: Value, head_target: Value) -> None:
        builder, is_head, cut = program.builder, unit >= self.cut_count, self._locate_cut(unit)
        target_variable = builder.variable(head_target)
        with builder.if_then(unit < self.cut_count):
            builder.assign(target_variable, self.context.load_segment(builder, self.k, cut))
        target = builder.state(target_variable)
        segment_start, segment_stop, head_stop = self._load_bounds(builder, target)
        with builder.if_then(is_head | (head_stop <= cut)):
            start = narrow(ir.select(is_head, ir.maximum(segment_start, self.window.start), cut))
            stop = narrow(ir.minimum(segment_stop, ir.select(is_head, head_stop, cut + self.piece_size)))
            # Triton's unroller takes the trip count as unsigned, and an invalid index could make it negative.
            stop = ir.maximum(stop, start)
            program.emit_prologue({self.k: target})
            task, pipeline = program.task, _LoadPipeline(program, self.k, start)
            options = {"loop_unroll_factor": task.unroll} if task.unroll > 1 else {}
            with builder.loop(start, stop, task.tile.rows, **options) as position:
                mask = program.get_positions(position) < stop if task.tile.rows > 1 else None
                program.emit_body(*pipeline.advance(position, mask))
            program.reduce_rows()
            with builder.if_then(is_head):
                program.store_sums(target, self.context.outputs.destinations)
            with builder.if_then(unit < self.cut_count):
                program.store_sums(unit, self.tails)

    def _locate_cut(self, unit: Value) -> Value:
        return self.window.start + unit * self.piece_size

    def _find_next_target(self, builder: KernelBuilder, position: Value) -> Value:
        """Return the first target whose head piece belongs to a chunk at or after `position`."""
        target = builder.variable(ir.select(position > 0, self.target_count, 0))
        with builder.if_then((position > 0) & (position < self.row_count)):
            builder.assign(target, self.context.load_segment(builder, self.k, position - 1) + 1)
        return builder.state(target)

    def _load_bounds(self, builder: KernelBuilder, target: Value) -> tuple[Value, Value, Value]:
        """Return the start of `target`'s segment, its stop within the window, and the stop of its head piece.

        The last is the window's start if the segment starts in an earlier chunk.
        """
        start, stop = (self.context.load_start(builder, self.k, target + n) for n in range(2))
        offset, size = narrow(start - self.window.start), narrow(self.piece_size)
        head_stop = self._locate_cut(narrow(offset + size - 1) // size + 1)
        return start, ir.minimum(stop, self.window.stop), ir.select(offset < 0, self.window.start, head_stop)

    def emit_finish(self, tensor: int) -> None:
        """Add the kernel in which the programs of a segment's first tail piece sum all its tail pieces."""
        context, tails, output = self.context, self.tails[tensor], self.context.outputs.destinations[tensor]
        ranges = context.outputs.list_written_ranges(tensor)
        width = min(_FINISH_COLUMNS, round_up_to_power_of_two(max(stop - start for _, start, stop in ranges)))
        height = min(_FINISH_ROWS, _FINISH_ELEMENTS // width)
        tiles = [(part, n, stop) for part, start, stop in ranges for n in range(start, stop, width)]
        program_count, options = self.cut_count * len(tiles), {"num_warps": 4, "maxnreg": MAX_REGISTERS}
        builder = KernelBuilder(context.module.kernel_module, f"finish{tensor}", program_count, **options)
        unit, tile = builder.program // len(tiles), builder.program % len(tiles)
        target = context.load_segment(builder, self.k, self._locate_cut(unit))
        _, segment_stop, head_stop = self._load_bounds(builder, target)
        with builder.if_then(ir.equal(head_stop, self._locate_cut(unit))):
            part, start, stop = (context.look_up(builder, values, tile) for values in zip(*tiles))
            column = start + ir.lanes(width, 1, 2)
            end = builder.define(ir.ceil_div(segment_stop - self.window.start, self.piece_size))
            mask, total = column < stop, builder.variable(ir.zeros((height, width)))
            with builder.loop(unit, end, height) as first:
                piece = first + ir.lanes(height, 0, 2)
                offset = tails.compute_offset(part, piece, column)
                builder.accumulate(total, builder.load(tails.buffer, offset, mask & (piece < end)))
            offset = output.compute_offset(part, target, column)
            value = builder.load(output.buffer, offset, mask) + ir.sum_along(builder.state(total))
            builder.store(output.buffer, offset, value, mask)


class _LoadPipeline:
    """A gather is three dependent loads: order, index, data. This issues the first two in earlier iterations
    of the loop over index `k`, and the loads of per-row inputs too if the task prefetches."""

    def __init__(self, program: VectorProgram, k: int, start: Value) -> None:
        self.program, self.k, self.builder, self.height = program, k, program.builder, program.task.tile.rows
        row, self.next_row = self._load_row(start, 0), self.builder.variable(self._load_row(start, 1))
        indices = program.load_indices(row)
        self.indices = {access: self.builder.variable(value) for access, value in indices.items()}
        self.inputs = {expr: self.builder.variable(x) for expr, x in self._prefetch(start, indices).items()}

    def advance(self, position: Value, mask: Value | None) -> tuple[Rows, dict[Expr, Value]]:
        """Return the rows at `position`, and their prefetched inputs."""
        builder = self.builder
        indices = {access: narrow(builder.state(variable)) for access, variable in self.indices.items()}
        inputs = {expr: builder.state(variable) for expr, variable in self.inputs.items()}
        next_indices = self.program.load_indices(narrow(builder.state(self.next_row)))
        for access, value in next_indices.items():
            builder.assign(self.indices[access], value)
        for expr, value in self._prefetch(position + self.height, next_indices).items():
            builder.assign(self.inputs[expr], value)
        builder.assign(self.next_row, self._load_row(position, 2))
        return Rows(position if self.height == 1 else self._clamp_position(position), indices, mask), inputs

    def _load_row(self, position: Value, distance: int) -> Value:
        positions = self.program.get_positions(position + distance * self.height)
        return self.program.context.load_sorted_row(self.builder, self.k, positions)

    def _clamp_position(self, position: Value) -> Value:
        last = narrow(self.program.context.window.stop - 1)
        return ir.minimum(narrow(self.program.get_positions(position)), last)

    def _prefetch(self, position: Value, indices: dict[RowAccess, Value]) -> dict[Expr, Value]:
        def is_prefetched(access: StridedAccess) -> bool:
            is_per_row = self.program.get_row_access(access) == "row"
            return self.program.task.prefetch and is_per_row and access.stride > 0

        return self.program.load_reads(Rows(self._clamp_position(position), indices), is_prefetched)
