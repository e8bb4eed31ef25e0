"""Emits one program of a vector task: its loads, arithmetic, accumulators and stores."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import cast

from gcomp.algebra.expression import Expr, StridedAccess, read
from gcomp.algebra.rowwise import RowAccess
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Value, Variable
from gcomp.schedule.arithmetic import Arithmetic, emit_weighted_sum
from gcomp.schedule.gpu.indexing import combine_masks
from gcomp.schedule.gpu.rows.context import Context, LaneRange, Rows
from gcomp.schedule.gpu.rows.outputs import Destination
from gcomp.schedule.gpu.rows.passes import InterleavedAccess
from gcomp.schedule.gpu.rows.vector_tasks import VectorTask


class VectorProgram:
    """`instance` selects the copy of `task` and its tile of lanes."""

    def __init__(self, context: Context, builder: KernelBuilder, task: VectorTask, instance: Value) -> None:
        self.context, self.builder, self.task = context, builder, task
        loop, self.shape, copy = task.loops[0], task.tile[:2], instance // task.tile_count
        self.reads = cast(list[StridedAccess], loop.reads)
        self.writes = cast(dict[StridedAccess, Expr], dict(loop.writes))
        self.lane_tile = instance % task.tile_count if task.tile_count > 1 else ir.lift(0)
        self.lanes = LaneRange(self.lane_tile * task.tile.lanes, task.tile.lanes, loop.lanes)
        self.hoisted: dict[Expr, Value] = {}
        self.sums: dict[StridedAccess, Variable] = {}

        # Many accesses shift by the same amount from copy to copy, and share one lookup.
        look_up_shift = cache(lambda *shifts: context.look_up(builder, shifts, copy))

        def look_up(*values: int) -> Value:
            return look_up_shift(*(value - values[0] for value in values)) + values[0]

        accesses = zip(*(each.accesses for each in task.loops))
        self.offsets = {copies[0]: look_up(*(access.offset for access in copies)) for copies in accesses}
        self.parts = {a: look_up(*parts) for a, parts in zip(self.writes, context.outputs.parts[task])}

    def emit_tile(self, first: Value, stop: Value) -> None:
        positions = self.get_positions(first)
        row = self.builder.define(ir.minimum(positions, stop - 1))
        self.emit_body(Rows(row, self.load_indices(row), positions < stop), {})

    def emit_slice(self, index: Value, start: Value, stop: Value) -> None:
        self.emit_prologue({})
        with self.builder.loop(start, stop, self.task.tile.rows) as first:
            self.emit_tile(first, stop)
        self.reduce_rows()
        self.store_sums(index, self.context.outputs.destinations)

    def get_positions(self, first: Value) -> Value:
        """Return consecutive positions from `first`, one for each row of the tile."""
        return first + ir.lanes(self.task.tile.rows, 0, 2) if self.task.tile.rows > 1 else first

    def load_indices(self, row: Value) -> dict[RowAccess, Value]:
        """Return the operand row that `row` addresses through each access."""
        index_count = len(self.context.module.indices)
        return {"row": row, **{k: self.context.load_target(self.builder, k, row) for k in range(index_count)}}

    def emit_prologue(self, invariant_indices: dict[RowAccess, Value]) -> None:
        """Before a loop over rows, load the loop-invariant inputs and clear the accumulators."""
        rows, accesses = Rows(ir.lift(0), invariant_indices), ("shared", *invariant_indices)
        self.hoisted = self.load_reads(rows, lambda access: self.get_row_access(access) in accesses)
        for access in self.writes:
            if self.get_row_access(access) != "row":
                self.sums[access] = self.builder.variable(ir.zeros(self.shape))

    def load_reads(self, rows: Rows, predicate: Callable[[StridedAccess], bool]) -> dict[Expr, Value]:
        return {read(access): self._load(access, rows) for access in self.reads if predicate(access)}

    def emit_body(self, rows: Rows, prefetched: dict[Expr, Value]) -> None:
        """Add to the accumulators, and store the per-row results."""
        # Neither Triton nor ptxas moves a load past a store, so all loads come first and all stores last.
        values, arithmetic = self.hoisted | prefetched, Arithmetic(self.context.target.double)
        values |= self.load_reads(rows, lambda access: read(access) not in values)
        results: dict[StridedAccess, Value] = {}
        for access, expr in self.writes.items():
            coefficients = dict(zip(expr.args, expr.data)) if expr.op == "sum" else {expr: 1.0}
            summands = arithmetic.evaluate(coefficients, lambda access: values[read(access)], values)
            terms = zip(coefficients.values(), summands)
            if access not in self.sums:
                results[access] = self.builder.define(ir.broadcast(emit_weighted_sum(terms), self.shape))
                continue
            # Starting from the old sum, every term is one multiply-add. A masked row's term may be NaN.
            old = self.builder.state(total := self.sums[access])
            new = emit_weighted_sum(terms, old)
            self.builder.assign(total, new if rows.mask is None else ir.select(rows.mask, new, old))
        for access, value in results.items():
            row = cast(Value, self.context.get_row(access.tensor, rows))
            self._store(access, value, self.context.outputs.destinations[access.tensor], row, rows.mask)

    def reduce_rows(self) -> None:
        """After the loop, sum each accumulator over the rows of the tile."""
        if self.task.tile.rows > 1:
            for access, variable in self.sums.items():
                self.sums[access] = self.builder.variable(ir.sum_along(self.builder.state(variable), 0))

    def store_sums(self, row: Value, destinations: Mapping[int, Destination]) -> None:
        for access, variable in self.sums.items():
            self._store(access, self.builder.state(variable), destinations[access.tensor], row, None)

    def get_row_access(self, access: StridedAccess) -> RowAccess:
        return self.context.operands[access.tensor].access

    def _store(
        self, access: StridedAccess, value: Value, output: Destination, row: Value, mask: Value | None
    ) -> None:
        column, part, lane_mask = self.offsets[access], self.parts[access], self.lanes.get_mask(1)
        if access.stride:
            column, mask = column + self.lanes.get_offsets(1, access.stride), combine_masks(mask, lane_mask)
        else:
            part += self.lane_tile
            if self.lanes.extent > 1:
                value = ir.sum_along(value if lane_mask is None else ir.select(lane_mask, value, 0.0), 1)
        offset = ir.broadcast(output.compute_offset(part, row, column), value.shape)
        self.context.store(self.builder, output, offset, value, mask)

    def _load(self, access: StridedAccess | InterleavedAccess, rows: Rows) -> Value:
        column, mask = self.offsets[access], self.lanes.get_mask(1) if access.stride else None
        if isinstance(access, InterleavedAccess):
            lane = self.lanes.get_offsets(1)
            column += lane // access.period * access.stride + lane % access.period * access.pitch
        elif access.stride:
            column += self.lanes.get_offsets(1, access.stride)
        return self.context.load(self.builder, access.tensor, rows, column, mask)
