"""Distributes rows over programs, where no sum goes through an index: in tiles, or in slices."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value
from gcomp.schedule.gpu.rows.context import Context
from gcomp.schedule.gpu.rows.task import Task, summarize_tasks
from gcomp.schedule.gpu.target import GpuTarget

# For each multiprocessor. Persistent programs run in three waves of two.
_PROGRAM_COUNTS = {"shared": 8, "row": 6}


def emit_row_tile(
    context: Context, builder: KernelBuilder, offset: Value, emit_tile: Callable[[Value, Value], None]
) -> None:
    """Call `emit_tile(first, stop)` at `offset` in the window. A tile past the last class is skipped."""
    first, stop = context.window.start + offset, context.load_stop(builder)
    with nullcontext() if stop is context.window.stop else builder.if_then(first < stop):
        emit_tile(first, stop)


def count_slices(row_count: Value, tasks: Sequence[Task], access: Any, target: GpuTarget) -> Value:
    """Return the number of slices with which the tasks with `access` fill the GPU."""
    instance_count, tile_rows = summarize_tasks(tasks, access)
    max_count = max(1, target.multiprocessor_count * _PROGRAM_COUNTS[access] // instance_count)
    size = ir.ceil_div(row_count, max_count * tile_rows) * tile_rows
    return ir.evaluate_on_host(ir.ceil_div(row_count, size))


class Tiles:
    """One program for each tile of rows."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def count_units(self, task: Task) -> Value:
        return ir.ceil_div(self.context.window.row_count, task.tile.rows)

    def emit(self, program: Any, unit: Value) -> None:
        emit_row_tile(self.context, program.builder, unit * program.task.tile.rows, program.emit_tile)


class Slices:
    """`count` slices of rows, some possibly empty, for programs that keep a sum or a matrix in a loop."""

    def __init__(self, context: Context, count: Value, tasks: Sequence[Task]) -> None:
        self.context, self.count, self.tile_rows = context, count, max(task.tile.rows for task in tasks)
        self.size = ir.evaluate_on_host(self._compute_size(context.window.row_count))

    def _compute_size(self, row_count: Value) -> Value:
        return ir.ceil_div(row_count, self.count * self.tile_rows) * self.tile_rows

    def count_units(self, task: Task) -> Value:
        return self.count

    def emit(self, program: Any, unit: Value) -> None:
        window, stop = self.context.window, self.context.load_stop(program.builder)
        # Only the device knows the class count. Dividing it there keeps all programs busy.
        size = self.size if stop is window.stop else self._compute_size(stop - window.start)
        start = window.start + unit * size
        program.emit_slice(unit, start, ir.minimum(start + size, stop))
