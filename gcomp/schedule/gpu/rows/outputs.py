"""Assigns the stores of tasks to buffers. No two programs may write one element, so overlapping writes go to
separate parts of a buffer, which are summed at the end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Operand, Value
from gcomp.schedule.gpu.rows.task import Region, Task
from gcomp.schedule.module_builder import ModuleBuilder


class Destination(NamedTuple):
    """A `[parts, height, width]` buffer."""

    buffer: Buffer
    height: Value
    width: int
    is_shared: bool = False

    def compute_offset(self, part: Value, row: Value, column: Operand) -> Value:
        start = 0 if part.op == "constant" and part.data == 0 else part * self.height * self.width
        return start + row * self.width + column


class OutputAllocator:
    """`widths` has the outputs, then the workspaces. A shared output has `slice_count` rows in each part.

    `parts[task][n]` has the part of each copy's nth region, and `is_written[tensor]` is a `[parts, width]`
    mask. `reductions` are the steps that complete the results.
    """

    def __init__(
        self, module: ModuleBuilder, widths: dict[int, int], tasks: Sequence[Task], slice_count: Value
    ) -> None:
        self.is_written = {tensor: np.zeros((1, width), bool) for tensor, width in widths.items()}
        self.parts: dict[Task, list[tuple[int, ...]]] = {}
        for task in tasks:
            by_copy = [[self._reserve_parts(task, region) for region in copy] for copy in task.regions]
            self.parts[task] = list(zip(*by_copy))
        self.reductions: list[ir.ReducePartials] = []
        self.destinations: dict[int, Destination] = {}
        for (tensor, is_written), result in zip(self.is_written.items(), module.outputs):
            assert result.shape is not None
            is_shared, buffer, (part_count, width) = len(result.shape) == 1, result, is_written.shape
            if is_written.any() and (is_shared or part_count > 1):
                row_count = slice_count * part_count if is_shared else part_count
                buffer = module.allocate("parts", "real", (row_count, *result.shape))
                self.reductions.append(ir.ReducePartials(result, buffer))
            buffer.zeroed = not is_written.all()
            height = slice_count if is_shared else result.shape[0]
            self.destinations[tensor] = Destination(buffer, height, width, is_shared)

    def _reserve_parts(self, task: Task, region: Region) -> int:
        """Return the first part in which `region` is free. A sum over lanes needs a part for each tile."""
        is_written, columns = self.is_written[region.tensor], region.list_columns()
        count = 1 if region.stride else task.tile_count
        used = np.flatnonzero(is_written[:, columns].any(axis=1)).tolist()
        first = next((a + 1 for a, b in zip([-1, *used], used) if b - a > count), max(used, default=-1) + 1)
        if (missing_count := first + count - len(is_written)) > 0:
            is_written = self.is_written[region.tensor] = np.pad(is_written, ((0, missing_count), (0, 0)))
        is_written[first : first + count, columns] = True
        return first

    def list_written_ranges(self, tensor: int) -> list[tuple[int, int, int]]:
        """Return the part, the start and the stop of each range of adjacent written columns."""
        parts, bounds = np.nonzero(np.diff(self.is_written[tensor], prepend=False, append=False))
        return list(zip(parts[::2].tolist(), bounds[::2].tolist(), bounds[1::2].tolist()))
