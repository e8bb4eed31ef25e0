"""Lane-invariant values, such as a Clebsch-Gordan tensor contracted with an edge's harmonics.

They are computed once for each row, vectorised across the rows of a tile.
"""

from gcomp.algebra.expression import ZERO, Expr, MemoryAccess, StridedAccess, find_dependents, walk
from gcomp.algebra.rowwise import VectorLoop, make_loop, varies_by_lane
from gcomp.kernel import ir
from gcomp.kernel.ir import Buffer, Value
from gcomp.schedule.cpu.rows.memory import Memory
from gcomp.schedule.cpu.rows.tiles import Row


def find_lane_invariants(loop: VectorLoop) -> list[Expr]:
    """Return the maximal non-constant subexpressions that are equal on all lanes."""
    roots = [write.value for write in loop.writes]
    varying = find_dependents(roots, varies_by_lane)
    candidates = dict.fromkeys([*roots, *(arg for expr in varying for arg in expr.args)])
    return [expr for expr in candidates if expr not in varying and expr.op != "constant"]


class Scalars:
    """For each row of the tile, `arrays` has one value of each lane-invariant expression, and one vector of
    partial sums for each access that reduces over lanes."""

    def __init__(self, memory: Memory, scalar_loops: list[VectorLoop], loops: list[VectorLoop]) -> None:
        self.memory, self.builder, tile_size = memory, memory.builder, memory.builder.tile_size
        self.writes = dict(make_loop(1, (write for loop in scalar_loops for write in loop.writes)).writes)
        roots = [*self.writes.values(), *(expr for loop in loops for expr in find_lane_invariants(loop))]
        self.results = [expr for expr in dict.fromkeys(roots) if expr.op not in ("read", "constant")]
        self.reads = [expr for expr in walk(self.results) if expr.op == "read"]
        self.reductions = [a for loop in loops for a, _ in loop.writes if not varies_by_lane(a)]
        shapes: dict[object, tuple[int, int]] = dict.fromkeys(self.reads + self.results, (tile_size, 1))
        shapes |= dict.fromkeys(self.reductions, (tile_size, self.builder.target.lanes))
        self.arrays = self.builder.allocate_private(shapes, zeroed=True)
        self._initialized: set[MemoryAccess] = set()

    def _locate_vector(self, key: Expr | MemoryAccess, position: Value) -> tuple[Buffer, Value]:
        return self.arrays[key].buffer, self.arrays[key].at(position) + ir.lanes(self.builder.target.lanes)

    def compute_tile(self) -> None:
        if not self.results:
            return
        builder = self.builder
        with builder.loop_over_rows() as row:
            for expr in self.reads:
                builder.store(*self.arrays[expr].locate(row.position), self.load_value(row, expr))
        with builder.loop(0, builder.tile_length, builder.target.lanes) as position:
            values = {expr: builder.load(*self._locate_vector(expr, position)) for expr in self.reads}
            for expr in walk(self.results, values):
                values[expr] = builder.arithmetic.emit_node(expr, values)
                if expr in self.arrays:
                    builder.store(*self._locate_vector(expr, position), values[expr])

    def load_value(self, row: Row, expr: Expr) -> Value:
        if expr.op == "constant":
            return ir.lift(expr.data, "real")
        if expr.op == "read":
            tensor, offset, _ = expr.data
            row_start = self.memory.get_row_start(row, tensor, offset)
            return self.builder.load(self.memory.buffers[tensor], row_start + offset)
        return self.builder.load(*self.arrays[expr].locate(row.position))

    def add_partial_sums(self, row: Row, access: MemoryAccess, value: Value) -> None:
        write = self.builder.add_to if access in self._initialized else self.builder.store
        write(*self._locate_vector(access, row.position), value)
        self._initialized.add(access)

    def write_outputs(self) -> None:
        """Write the results of the scalar loops and the sums over lanes."""
        builder, memory = self.builder, self.memory
        accesses = dict.fromkeys(a for a in (*self.writes, *self.reductions) if isinstance(a, StridedAccess))
        if not accesses:
            return
        with builder.loop_over_rows() as row:
            for access in accesses:
                value = self.load_value(row, self.writes.get(access, ZERO))
                if access in self.arrays:
                    value += ir.sum_along(builder.load(*self._locate_vector(access, row.position)))
                offset = memory.get_row_start(row, access.tensor, access.offset) + access.offset
                memory.add_to(access.tensor, offset, value, None, memory.register_write(row, access, 1))
