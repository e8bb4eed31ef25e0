"""Computes `MatmulAccess`es as matmuls over a tile of rows. Their values exist only in a cached panel."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gcomp.algebra.expression import MatmulAccess, StridedAccess
from gcomp.algebra.rowwise import VectorLoop
from gcomp.kernel import ir
from gcomp.schedule.cpu.builder import WORK_PER_VECTOR, CpuKernelBuilder, Matrix, Scratch, count_programs
from gcomp.schedule.cpu.matmul import Matmul, PanelMatrix, pack_transposed
from gcomp.schedule.cpu.rows.memory import Memory
from gcomp.schedule.cpu.rows.tiles import Row

# In elements. A smaller matrix stays in the L1 cache, or nearly, in any layout.
_MIN_PANEL_MATRIX_SIZE = 2**14
# The result of a matmul: the value of an access, or the gradient of its rows or of its matrix.
Role = Literal["value", "rows", "matrix"]


class RowSlice(NamedTuple):
    """The columns of the `rows` operand of an access."""

    tensor: int
    start: int
    depth: int


class Packing(NamedTuple):
    """Submatrices (tensor, offset, pitch) of shape `[depth, lanes]`, concatenated `step` columns apart."""

    role: Role
    depth: int
    lanes: int
    step: int
    parts: tuple[tuple[int, int, int], ...]

    @property
    def columns(self) -> int:
        return self.step * len(self.parts)


class Batch(NamedTuple):
    """The accesses of a loop that one matmul computes. Their values start at `column` of the panel."""

    rows: RowSlice
    packing: Packing
    accesses: list[MatmulAccess]
    column: int


class TileMatmuls:
    """`packed` has the packed input matrices. `private` has each program's panel, its tile of each row slice,
    and its partial sums of the matrix gradients."""

    def __init__(self, memory: Memory, loops: list[VectorLoop]) -> None:
        """Also add the kernel that packs the input matrices."""
        self.memory, self.builder = memory, memory.builder
        builder, get_pitch = self.builder, self.builder.target.get_pitch
        self.batches = {loop: list(self._find_batches(loop)) for loop in loops}
        batches = [batch for loop_batches in self.batches.values() for batch in loop_batches]
        packings = dict.fromkeys(batch.packing for batch in batches)
        slices, tiles = dict.fromkeys(batch.rows for batch in batches), builder.tile_operands
        # An input that an earlier stage has left in a tile is multiplied where it is.
        resident = [rows for rows in slices if rows.tensor in tiles and rows.tensor < len(builder.op.inputs)]
        self.slices = [rows for rows in slices if rows not in resident]
        self.gradients = [packing for packing in packings if packing.role == "matrix"]

        def get_shape(packing: Packing) -> tuple[int, int]:
            rows, columns = packing.depth, packing.columns
            return (columns, get_pitch(rows)) if packing.role == "rows" else (rows, get_pitch(columns))

        # Packing writes full vectors, but not the rows between the parts of a transposed matrix.
        has_gaps = any(packing.role == "rows" and packing.lanes < packing.step for packing in packings)
        input_shapes = {packing: get_shape(packing) for packing in packings if packing.role != "matrix"}
        self.packed: dict[Packing, Any] = {}
        self.packed |= Scratch(builder.module, input_shapes, zeroed=has_gaps).get_matrices()
        for packing, (depth, pitch) in input_shapes.items():
            columns = packing.depth if packing.role == "rows" else packing.columns
            if depth * pitch >= _MIN_PANEL_MATRIX_SIZE:
                self.packed[packing] = PanelMatrix(self.packed[packing], builder.target, depth, columns)
        shapes: dict[object, tuple[int, int]] = {packing: get_shape(packing) for packing in self.gradients}
        shapes |= {rows: (builder.tile_size, get_pitch(rows.depth)) for rows in self.slices}
        if batches:
            panel_width = max(batch.column + batch.packing.columns for batch in batches)
            shapes["panel"] = (builder.tile_size, get_pitch(panel_width))
        self.scratch = Scratch(builder.module, shapes, builder.programs, zeroed=True)
        self.private = self.scratch.get_matrices(builder.program)
        self.private |= {rows: tiles[rows.tensor].shift(0, rows.start) for rows in resident}
        if self.packed:
            self._add_pack_kernel()
            builder.move_to_end()

    def _find_batches(self, loop: VectorLoop) -> Iterator[Batch]:
        members: dict[tuple[Role, RowSlice], list[MatmulAccess]] = {}
        for access in loop.accesses:
            if isinstance(access, MatmulAccess):
                is_read = max(access.tensors) < len(self.builder.op.inputs)
                role: Role = "value" if is_read else "rows" if access.rows > access.matrix else "matrix"
                members.setdefault((role, RowSlice(*access[:3])), []).append(access)
        column = 0
        for (role, rows), accesses in members.items():
            parts = tuple((access.matrix, access.offset, access.pitch) for access in accesses)
            packing = Packing(role, rows.depth, loop.lanes, self.builder.target.pad(loop.lanes), parts)
            yield Batch(rows, packing, accesses, column)
            column += packing.columns

    def _add_pack_kernel(self) -> None:
        module, target = self.builder.module, self.builder.target
        parts = [(p, n * p.step, part) for p in self.packed for n, part in enumerate(p.parts)]
        work = sum(p.depth * target.count_vectors(p.lanes) for p, _, _ in parts) * WORK_PER_VECTOR
        builder = CpuKernelBuilder(module, target, f"pack{self.builder.stage_suffix}", count_programs(work))
        for index, (packing, column, (tensor, offset, pitch)) in enumerate(parts):
            source, packed = Matrix(self.memory.buffers[tensor], ir.lift(offset), pitch), self.packed[packing]
            with builder.if_then(ir.equal(ir.lift(index) % builder.programs, builder.program)):
                if packing.role == "rows":
                    pack_transposed(builder, source, packed.shift(column, 0), (packing.depth, packing.lanes))
                else:
                    with builder.loop(0, packing.depth) as row:
                        builder.copy_row(*source.locate(row), packed.shift(0, column), row, packing.lanes)

    def _iterate_slices(self, are_outputs: bool) -> Iterator[tuple[Row, RowSlice, ir.Value]]:
        """In a loop over the tile's rows, yield each slice of the inputs or outputs, and its offset."""
        input_count = len(self.builder.op.inputs)
        if slices := [rows for rows in self.slices if (rows.tensor >= input_count) == are_outputs]:
            with self.builder.loop_over_rows() as row:
                for rows in slices:
                    yield row, rows, self.memory.get_row_start(row, rows.tensor) + rows.start

    def gather_rows(self) -> None:
        for row, rows, start in self._iterate_slices(are_outputs=False):
            source = self.memory.buffers[rows.tensor]
            self.builder.copy_row(source, start, self.private[rows], row.position, rows.depth)

    def emit_reads(self, loop: VectorLoop) -> dict[MatmulAccess, Matrix]:
        """Compute the values that `loop` reads. Return the panel of each access, read or written."""
        panels: dict[MatmulAccess, Matrix] = {}
        for rows, packing, accesses, column in self.batches[loop]:
            panel = self.private["panel"].shift(0, column)
            panels |= {access: panel.shift(0, n * packing.step) for n, access in enumerate(accesses)}
            if packing.role == "value":
                shape = (self.builder.tile_length, rows.depth, packing.columns)
                Matmul(self.private[rows], self.packed[packing], panel, shape).emit(self.builder)
        return panels

    def emit_writes(self, loop: VectorLoop) -> None:
        """Accumulate the gradients of rows and matrices from the panel values that `loop` wrote."""
        builder, private, length = self.builder, self.private, self.builder.tile_length
        for rows, packing, _, column in self.batches[loop]:
            panel, tile = private["panel"].shift(0, column), private[rows]
            if packing.role == "rows":
                depth = packing.columns - packing.step + packing.lanes
                Matmul(panel, self.packed[packing], tile, (length, depth, rows.depth), True).emit(builder)
            elif packing.role == "matrix":
                shape = (rows.depth, length, packing.columns)
                Matmul(tile.transpose(), panel, private[packing], shape, True).emit(builder)

    def write_row_gradients(self) -> None:
        """Add the tile's row gradients to the outputs, and zero them for the next tile."""
        builder, memory = self.builder, self.memory
        for row, rows, start in self._iterate_slices(are_outputs=True):
            is_initialized = memory.register_write(row, StridedAccess(rows.tensor, rows.start), rows.depth)
            for strip in builder.iterate_strips(rows.depth):
                address = self.private[rows].locate(row.position, strip)
                value = builder.load(*address)
                memory.add_to(rows.tensor, strip.at(start), value, strip.mask, is_initialized)
                builder.store(*address, 0.0)

    def add_unpack_kernel(self) -> None:
        """Add the kernel that sums all programs' packed matrix gradients into the outputs."""
        if not self.gradients:
            return
        operands = self.builder.operands
        role = f"unpack{self.builder.stage_suffix}"
        builder = CpuKernelBuilder(self.builder.module, self.builder.target, role, 1)
        with builder.loop(0, self.builder.programs) as program:
            matrices = self.scratch.get_matrices(program)
            for packing in self.gradients:
                for index, (tensor, offset, pitch) in enumerate(packing.parts):
                    output = Matrix(operands.outputs[tensor - len(operands.inputs)], ir.lift(offset), pitch)
                    part = matrices[packing].shift(0, index * packing.step)
                    with builder.loop(0, packing.depth) as row:
                        for strip in builder.iterate_strips(packing.lanes):
                            value = builder.load(*part.locate(row, strip))
                            builder.add_to(*output.locate(row, strip), value, strip.mask)
