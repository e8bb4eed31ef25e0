"""The innermost loops, over the lanes of one row.

Rows are read in memory order. A sum over rows stays in registers for at most a short run of rows, because a
longer run would access memory by column.
"""

from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, StridedAccess, read
from gcomp.algebra.rowwise import VectorLoop, varies_by_lane
from gcomp.kernel import ir
from gcomp.kernel.ir import Value, Variable
from gcomp.schedule.arithmetic import emit_weighted_sum
from gcomp.schedule.cpu.builder import Matrix, Strip
from gcomp.schedule.cpu.rows.memory import find_interleave_groups, is_shuffled
from gcomp.schedule.cpu.rows.scalars import Scalars, find_lane_invariants
from gcomp.schedule.cpu.rows.tiles import Row
from gcomp.support.traversal import postorder

Panels = dict[MatmulAccess, Matrix]


def emit_loops(loops: list[VectorLoop], scalars: Scalars, panels: Panels) -> None:
    """Emit one pass over the rows of the tile that runs all `loops`."""
    if scalars.builder.sums_runs:
        with scalars.builder.loop_over_runs() as (row, stop):
            for loop in loops:
                _LoopEmitter(loop, row, scalars, panels).emit_run(stop)
    else:
        with scalars.builder.loop_over_rows() as row:
            for loop in loops:
                _LoopEmitter(loop, row, scalars, panels).emit_row()


class _LoopEmitter:
    def __init__(self, loop: VectorLoop, row: Row, scalars: Scalars, panels: Panels) -> None:
        self.builder, self.memory, self.scalars = scalars.builder, scalars.memory, scalars
        self.lanes, self.writes, self.panels = loop.lanes, dict(loop.writes), panels
        self.invariants = set(find_lane_invariants(loop))
        self.accesses = [access for access in loop.accesses if isinstance(access, StridedAccess)]
        self.set_row(row)
        self.groups = find_interleave_groups(access for access in self.accesses if access.stride)
        stores = (access for access in self.groups if access in self.writes)
        self.is_initialized = {store: self.memory.register_write(row, store, loop.lanes) for store in stores}

    def set_row(self, row: Row) -> None:
        row_starts = (self.memory.get_row_start(row, tensor, offset) for tensor, offset, _ in self.accesses)
        self.row, self.row_starts = row, dict(zip(self.accesses, map(self.builder.define, row_starts)))
        self.values: dict[Expr, Value] = {}

    def emit_run(self, stop: Value) -> None:
        """Sum the rows from the current one up to position `stop` in registers, and store each sum once."""
        builder, memory, start, row_starts = self.builder, self.memory, self.row.position, self.row_starts
        for strip in builder.iterate_strips(self.lanes, self._choose_run_width()):
            offsets, sums = {}, {}
            for access, is_initialized in self.is_initialized.items():
                offsets[access] = strip.at(row_starts[access] + access.offset)
                old = memory.load_sum(access.tensor, offsets[access], strip.mask, is_initialized)
                sums[access] = builder.variable(ir.zeros((strip.width,)) if old is None else old)
            with builder.loop(start, stop) as position:
                self.set_row(builder.load_row(position))
                memory.prefetch(self.row, self.groups.values(), strip)
                for access, total in sums.items():
                    builder.assign(total, self.add_terms(builder.state(total), self.writes[access], strip))
            for access, total in sums.items():
                value = builder.state(total)
                builder.store(memory.buffers[access.tensor], offsets[access], value, strip.mask)

    def _choose_run_width(self) -> int:
        """With few operands, a strip of several vectors amortises the address computations of each row."""
        target, is_plain = self.builder.target, not self.panels and all(a.stride <= 1 for a in self.accesses)
        counts = (n for n in (4, 2) if is_plain and n * len(self.accesses) <= target.accumulator_count)
        return target.lanes * next((n for n in counts if self.lanes % (n * target.lanes) == 0), 1)

    def emit_row(self) -> None:
        builder, zero = self.builder, ir.zeros((self.builder.target.lanes,))
        sums = {access: builder.variable(zero) for access in self.writes if not varies_by_lane(access)}
        sums_rows = any(self.memory.specs[access.tensor].access == "shared" for access in self.is_initialized)
        avoids_masks = sums_rows and not sums and not self.panels
        iterate_strips = builder.iterate_unmasked_strips if avoids_masks else builder.iterate_strips
        for strip in iterate_strips(self.lanes):
            self.values = {}
            self.memory.prefetch(self.row, self.groups.values(), strip)
            self.emit_strip(strip, sums)
        for access, total in sums.items():
            self.scalars.add_partial_sums(self.row, access, builder.state(total))

    def emit_strip(self, strip: Strip, sums: dict[MemoryAccess, Variable]) -> None:
        builder, memory = self.builder, self.memory
        for access, expr in self.writes.items():
            if isinstance(access, MatmulAccess):
                address = self.panels[access].locate(self.row.position, strip)
                builder.store(*address, self.evaluate_masked(expr, strip))
            elif access in sums and strip.mask is None:
                builder.assign(sums[access], self.add_terms(builder.state(sums[access]), expr, strip))
            elif access in sums:
                builder.accumulate(sums[access], self.evaluate_masked(expr, strip))
            elif not is_shuffled(access):
                offsets = strip.at(self.row_starts[access] + access.offset, access.stride)
                old = memory.load_sum(access.tensor, offsets, strip.mask, self.is_initialized[access])
                value = self.add_terms(old, expr, strip)
                builder.store(memory.buffers[access.tensor], offsets, value, strip.mask)
            elif access == (group := self.groups[access])[-1]:
                writes = {a: (self.evaluate(self.writes[a], strip), self.is_initialized[a]) for a in group}
                memory.add_to_group(writes, self.row_starts[access], strip)

    def evaluate_masked(self, expr: Expr, strip: Strip) -> Value:
        """Zero the inactive lanes, whose values are undefined and must not reach a sum."""
        value = ir.broadcast(self.evaluate(expr, strip), (strip.width,))
        return value if strip.mask is None else ir.select(strip.mask, value, 0.0)

    def add_terms(self, start: Value | None, expr: Expr, strip: Strip) -> Value:
        """Add `expr` to `start` term by term, so that each product contracts to a multiply-add."""
        is_one_term = expr.op != "sum" or expr in self.invariants or expr in self.values
        terms = [(1.0, expr)] if is_one_term else zip(expr.data, expr.args)
        return emit_weighted_sum(((weight, self.evaluate(term, strip)) for weight, term in terms), start)

    def evaluate(self, root: Expr, strip: Strip) -> Value:
        builder, values = self.builder, self.values
        for expr in postorder([root], lambda expr: () if expr in self.invariants else expr.args, values):
            if expr in self.invariants:
                values[expr] = self.scalars.load_value(self.row, expr)
            elif expr.op != "read":
                values[expr] = builder.define(builder.arithmetic.emit_node(expr, values))
            elif isinstance(expr.data, MatmulAccess):
                values[expr] = builder.load(*self.panels[expr.data].locate(self.row.position, strip))
            else:
                group, row_start = self.groups[expr.data], self.row_starts[expr.data]
                values.update(zip(map(read, group), self.memory.load_group(group, row_start, strip)))
        return values[root]
