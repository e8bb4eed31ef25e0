"""The state that the tasks of one stage share: the range of rows, the buffers, and a table of offsets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple

from gcomp.algebra.rowwise import OperandSpec, RowAccess
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer, Operand, Value
from gcomp.schedule.gpu.indexing import combine_masks, mask_tail, narrow
from gcomp.schedule.gpu.rows.outputs import Destination, OutputAllocator
from gcomp.schedule.gpu.target import GpuTarget
from gcomp.schedule.module_builder import ModuleBuilder


class LaneRange(NamedTuple):
    """`extent` consecutive indices from `first`, of which those below `limit` are valid."""

    first: Value
    extent: int
    limit: int

    def get_offsets(self, axis: int, stride: int = 1) -> Value:
        return self.first * stride + ir.lanes(self.extent, axis, 2) * stride

    def get_mask(self, axis: int) -> Value | None:
        return mask_tail(self.get_offsets(axis), self.limit, self.extent)


@dataclass(frozen=True)
class Window:
    """The positions `start` to `stop` of the rows, sorted by `sort_index` if it is given.

    `capacity` is the maximum row count of the windows of one host loop.
    """

    start: Value
    stop: Value
    capacity: Value
    sort_index: int | None = None

    @property
    def is_chunk(self) -> bool:
        return self.start.op != "constant"

    @cached_property
    def row_count(self) -> Value:
        return ir.evaluate_on_host(self.stop - self.start)


class Rows(NamedTuple):
    """The rows at `position` of the window. `indices` has their row in an operand with each access.

    All are in bounds, but only those in `mask` contribute to a result.
    """

    position: Value
    indices: dict[RowAccess, Value]
    mask: Value | None = None


class Workspace(NamedTuple):
    """A buffer with a row for each position of the window.

    Where `is_whole` is 1, it has a row for each row of the op instead or, given a `class_index`, for each
    class of rows.
    """

    buffer: Buffer
    is_whole: Value | None = None
    class_index: int | None = None


@dataclass
class Context:
    """`projection` is the workspace that the kernels fill, while they compute a projection."""

    module: ModuleBuilder
    target: GpuTarget
    operands: Sequence[OperandSpec]
    workspaces: dict[int, Workspace]
    outputs: OutputAllocator
    window: Window
    projection: Workspace | None = None
    _table: Buffer | None = None

    def get_row(self, tensor: int, rows: Rows) -> Value | None:
        """Return the row of `tensor` that `rows` access, or None if it is shared."""
        if tensor not in self.workspaces:
            return rows.indices.get(self.operands[tensor].access)
        row, (_, is_whole, class_index) = rows.position - self.window.start, self.workspaces[tensor]
        if self.window.sort_index is not None:
            row = narrow(row)
        whole_row = rows.indices["row" if class_index is None else class_index]
        return row if is_whole is None else ir.select(is_whole > 0, whole_row, row)

    def load(
        self, builder: KernelBuilder, tensor: int, rows: Rows | None, column: Operand, *masks: Value | None
    ) -> Value:
        row = None if rows is None else self.get_row(tensor, rows)
        offset = column if row is None else row * self.operands[tensor].width + column
        buffer = self.workspaces[tensor].buffer if tensor in self.workspaces else self.module.inputs[tensor]
        return builder.load(buffer, offset, combine_masks(*masks))

    def store(
        self, builder: KernelBuilder, output: Destination, offset: Value, value: Value, mask: Value | None
    ) -> None:
        """In a shared output, each chunk of rows adds to the partial sums of the previous chunks."""
        if output.is_shared and self.window.is_chunk:
            is_later_chunk = ir.broadcast(self.window.start, offset.shape) > 0
            value += builder.load(output.buffer, offset, combine_masks(mask, is_later_chunk))
        builder.store(output.buffer, offset, value, mask)

    def load_stop(self, builder: KernelBuilder) -> Value:
        """Return the end of the positions to process. A projection by class ends at the class count."""
        _, is_whole, class_index = self.projection or (None, None, None)
        if is_whole is None or class_index is None:
            return self.window.stop
        last_class = self.load_segment(builder, class_index, self.module.sizes["rows"] - 1)
        return builder.define(ir.select(is_whole > 0, last_class + 1, self.window.stop))

    def locate_rows(self, builder: KernelBuilder, first: Value, stop: Value, lane: Value) -> Rows:
        """Return the rows that a product reads at the positions `first + lane`.

        A whole workspace is filled in its own order, since the window's order would scatter the stores.
        """
        last = narrow(ir.minimum(stop - first, max(lane.shape)) - 1)
        row = position = first + builder.define(ir.minimum(lane, last))
        if self.window.sort_index is not None:
            row = self.load_sorted_row(builder, self.window.sort_index, position)
        _, is_whole, class_index = self.projection or (None, None, None)
        if is_whole is not None and class_index is not None:
            # Each class is represented by its first row.
            in_bounds = ir.minimum(position, self.module.sizes[f"targets{class_index}"])
            start = self.load_start(builder, class_index, in_bounds)
            row = ir.select(is_whole > 0, self.load_sorted_row(builder, class_index, start), row)
        elif is_whole is not None and row is not position:
            row = ir.select(is_whole > 0, narrow(position), row)
        return Rows(position, {"row": row}, lane <= last)

    def load_target(self, builder: KernelBuilder, k: int, row: Value) -> Value:
        """Return the entry of index `k` for `row`."""
        limit = self.module.sizes[f"targets{k}"]
        if any(workspace.class_index == k for workspace in self.workspaces.values()):
            limit = ir.evaluate_on_host(ir.minimum(limit, self.module.sizes["rows"]))
        return _load_clamped(builder, self.module.indices[k].index, row, limit)

    def load_sorted_row(self, builder: KernelBuilder, k: int, position: Value) -> Value:
        """Return the row at `position` in the order of index `k`. Past the end, return the last one."""
        row_count = self.module.sizes["rows"]
        offset = ir.minimum(narrow(position), narrow(row_count) - 1)
        return _load_clamped(builder, self.module.indices[k].order, offset, row_count)

    def load_segment(self, builder: KernelBuilder, k: int, position: Value) -> Value:
        """Return the target whose segment contains `position`, in the order of index `k`."""
        return self.load_target(builder, k, self.load_sorted_row(builder, k, position))

    def load_start(self, builder: KernelBuilder, k: int, target: Value) -> Value:
        """Return the position at which the segment of `target` starts, in the order of index `k`."""
        return _load_clamped(builder, self.module.indices[k].starts, target, self.module.sizes["rows"] + 1)

    def look_up(self, builder: KernelBuilder, values: Iterable[int], index: Value) -> Value:
        """Return `values[index]`: by arithmetic if they are evenly spaced, or else from the table."""
        values = list(values)
        first, step = values[0], values[:2][-1] - values[0]
        if all(value == first + n * step for n, value in enumerate(values)):
            return index * step + first if step else ir.lift(first)
        self._table = self._table or self.module.add_table("offsets", "index", ())
        # The common factor stays outside the table, so that Triton can prove alignment.
        factor, contents = gcd(*values), self._table.contents or ()
        self._table.contents = (*contents, *(value // factor for value in values))
        return builder.load(self._table, index + len(contents)) * factor


def _load_clamped(builder: KernelBuilder, buffer: Buffer, offset: Operand, limit: Value) -> Value:
    """Load an untrusted index, and clamp it to `0..limit-1`."""
    return ir.maximum(ir.minimum(narrow(builder.load(buffer, offset)), narrow(limit - 1)), 0)
