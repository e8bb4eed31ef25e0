"""The main kernel of a row-wise operation: the loop over tiles, and the loops over the rows of a tile."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import reduce
from typing import Any, NamedTuple

from gcomp.algebra.expression import MatmulAccess, StridedAccess, walk
from gcomp.algebra.pipeline import Pipeline
from gcomp.algebra.rowwise import RowAccess, RowwiseOp, VectorLoop
from gcomp.kernel import ir
from gcomp.kernel.ir import Value
from gcomp.schedule.cpu.builder import CpuKernelBuilder, count_programs
from gcomp.schedule.cpu.matmul import TILE_ROW_COUNT
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.module_builder import ModuleBuilder, load_index

# The rows of a tile fill the widest vector, or several register tiles of a matmul.
_STREAMING_TILE_SIZE, _MATMUL_TILE_SIZE = 16, TILE_ROW_COUNT
_MAX_RUN_LENGTH = 4
# With wider rows, reading several at once costs more memory bandwidth than it saves in stores.
_MAX_RUN_CACHE_LINES = 40
# In rows, or in runs.
_PREFETCH_DISTANCE = 2


def count_instructions(loop: VectorLoop) -> int:
    """Estimate the instruction count for one row and one vector of lanes."""
    depths = sum(access.depth for access in loop.accesses if isinstance(access, MatmulAccess))
    return depths + sum(len(expr.args) or 1 for expr in walk(write.value for write in loop.writes))


def _choose_sort_index(ops: list[RowwiseOp], line_size: int) -> int | None:
    """Return the index with the most memory traffic."""
    # Out of order, a row that is narrower than a cache line costs a whole line. Only a scatter is worth that.
    is_narrow = all(spec.width < line_size for op in ops for spec in op.tensors if spec.access != "shared")
    if is_narrow and not any(spec.indices for op in ops for spec in op.outputs):
        return None
    traffic: Counter[RowAccess] = Counter()
    for op, loop in ((stage, loop) for stage in ops for loop in stage.loops):
        for tensor, offset, _ in (access for access in loop.accesses if isinstance(access, StridedAccess)):
            traffic[op.tensors[tensor].locate_row(offset)[0]] += loop.lanes * (1 + (tensor >= len(op.inputs)))
    # With a span, adjacent segments share rows, so no program could own one.
    overlapping = {spec.access for op in ops for spec in op.tensors if spec.span > 1}
    candidates = (n for n in range(ops[0].index_count) if traffic[n] and n not in overlapping)
    return max(candidates, key=traffic.__getitem__, default=None)


class Row(NamedTuple):
    """Row `position` of the current tile. `indices` has the operand row for each `RowAccess`, and
    `continues_segment` is true if the previous row is in the same segment of the sort index."""

    position: Value
    indices: dict[Any, Value]
    prefetch_index: Value
    continues_segment: Value | bool = False


class TileBuilder(CpuKernelBuilder):
    """Visits the rows in the order of `sort_index`, if there is one. The current tile has the positions
    `range(tile_start, tile_start + tile_length)` of that order.

    If `sums_runs`, runs of rows in one segment are summed in registers. That requires narrow input rows, and
    that all writes are contiguous vectors scattered by the sort index.
    """

    def __init__(self, pipeline: Pipeline, target: CpuTarget) -> None:
        interface, ops = pipeline.interface, [stage.op for stage in pipeline.stages]
        self._stages, self._arguments = pipeline.stages, ModuleBuilder(interface, ["threads"])
        self._specs, self.sort_index = (
            [spec for op in ops for spec in op.tensors],
            _choose_sort_index(ops, target.line_size),
        )
        self.row_count, *self.segment_counts = (self._arguments.sizes[name] for name in interface.size_names)
        loops = [loop for op in ops for loop in op.loops]
        work = sum(count_instructions(loop) * target.count_vectors(loop.lanes) for loop in loops)
        programs = count_programs(self.row_count * work)
        super().__init__(self._arguments.kernel_module, target, "tiles", programs)
        has_matmul = any(isinstance(access, MatmulAccess) for loop in loops for access in loop.accesses)
        self.tile_size = _MATMUL_TILE_SIZE if has_matmul else _STREAMING_TILE_SIZE
        self._lookahead = _PREFETCH_DISTANCE * (_MAX_RUN_LENGTH if any(map(self._can_sum_runs, ops)) else 1)
        widths = enumerate(pipeline.buffer_widths, len(interface.tensors))
        shapes = {number: (self.tile_size, target.get_pitch(width)) for number, width in widths}
        self._intermediates = self.allocate_private(shapes, zeroed=True)

    def _can_sum_runs(self, op: RowwiseOp) -> bool:
        writes = [(lanes, access) for lanes, writes in op.loops for access, _ in writes]
        row_width = sum(spec.width for spec in op.inputs if spec.access == "row")
        return (
            row_width <= _MAX_RUN_CACHE_LINES * self.target.line_size
            and all(spec.access == self.sort_index for spec in op.outputs)
            and all(lanes > 1 and isinstance(a, StridedAccess) and a.stride == 1 for lanes, a in writes)
        )

    def iterate_stages(self) -> Iterator[int]:
        """Make each stage the current one, and yield its index. `op`, `operands` and `sums_runs` are then
        those of the stage, and `tile_operands` has the matrix of each operand that is an intermediate."""
        arguments, intermediates = self._arguments, self._intermediates
        buffers = [*arguments.inputs, *arguments.outputs, *(x.buffer for x in intermediates.values())]
        for index, (op, numbers) in enumerate(self._stages):
            self.op, self.operands, self.sums_runs = op, copy(arguments), self._can_sum_runs(op)
            self.operands.inputs = [buffers[number] for number in numbers[: len(op.inputs)]]
            self.operands.outputs = [buffers[number] for number in numbers[len(op.inputs) :]]
            self.tile_operands = {n: intermediates[x] for n, x in enumerate(numbers) if x in intermediates}
            # Makes the names of a stage's further kernels unique.
            self.stage_suffix = str(index or "")
            yield index

    @contextmanager
    def loop_over_tiles(self) -> Iterator[None]:
        """Loop over this program's rows. Each tile first copies the `Row.indices` of its rows to lists."""
        sort_index, bounds = self.sort_index, list(self.partition(self.row_count))
        used_indices = sorted({index for spec in self._specs for index in spec.indices})
        names = [*used_indices, *(() if sort_index is None else ("row", "continues"))]
        shape = (self.tile_size + self._lookahead, 1)
        self._lists = self.allocate_private(dict.fromkeys(names, shape), "index")
        # An output segment belongs to one program, so the bounds are rounded down to segment starts.
        if any(spec.access == sort_index for op, _ in self._stages for spec in op.outputs):
            for n, bound in enumerate(bounds):
                start = self._load_segment_start(self._load_row_index(bound), sort_index)
                bounds[n] = self.define(ir.select(bound < self.row_count, start, self.row_count))
        with self.loop(bounds[0], bounds[1], self.tile_size) as self.tile_start:
            self.tile_length = self.define(ir.minimum(bounds[1] - self.tile_start, self.tile_size))
            if names:
                with self.loop(0, self.tile_length + self._lookahead) as position:
                    row = self._load_row_index(self.tile_start + position)
                    values = [self._load_segment(row, index) for index in used_indices]
                    if sort_index is not None:
                        continues = self._load_segment_start(row, sort_index) < self.tile_start + position
                        values += [row, ir.select(continues, 1, 0)]
                    for name, value in zip(names, values):
                        self.store(*self._lists[name].locate(position), value)
            yield

    def _load_row_index(self, position: Value) -> Value:
        position = ir.minimum(position, self.row_count - 1)
        if self.sort_index is None:
            return position
        return load_index(self, self.operands.indices[self.sort_index].order, position, self.row_count)

    def _load_segment(self, row: Value, index: int) -> Value:
        # An operand's row count is checked only against its first index, so clamp to that one's count too.
        checked = sorted({index, *(spec.indices[0] for spec in self._specs if index in spec.indices)})
        limit = reduce(ir.minimum, (self.segment_counts[n] for n in checked))
        return load_index(self, self.operands.indices[index].index, row, limit)

    def _load_segment_start(self, row: Value, index: Any) -> Value:
        starts = self.operands.indices[index].starts
        return load_index(self, starts, self._load_segment(row, index), self.row_count)

    def load_row(self, position: Value) -> Row:
        indices = {"shared": ir.lift(0), "row": self.tile_start + position}
        indices |= {name: self.load(*column.locate(position)) for name, column in self._lists.items()}
        if self.sort_index is None:
            return Row(position, indices, indices["row"] + self._lookahead)
        prefetch_index = self.load(*self._lists["row"].shift(position, 0).locate(self._lookahead))
        return Row(position, indices, prefetch_index, ir.equal(indices["continues"], 1))

    @contextmanager
    def loop_over_rows(self) -> Iterator[Row]:
        with self.loop(0, self.tile_length) as position:
            yield self.load_row(position)

    @contextmanager
    def loop_over_runs(self) -> Iterator[tuple[Row, Value]]:
        """Yield the first row of a short run in one segment, and the position after its last row."""
        length, next_start = self.tile_length, self.variable(ir.lift(0))
        with self.loop(0, length) as position, self.if_then(ir.equal(position, self.state(next_start))):
            stop = position + 1
            for step in range(1, _MAX_RUN_LENGTH):
                continues = self.load(*self._lists["continues"].locate(ir.minimum(position + step, length)))
                stop += ir.select(ir.equal(stop, position + step), continues, 0)
            stop = self.define(ir.minimum(stop, length))
            self.assign(next_start, stop)
            yield self.load_row(position), stop
