"""Row-wise operations on a CPU. Rows are processed in tiles, sorted by the index with the most traffic.

For each tile:

1. lane-invariant expressions are computed with rows on the vector lanes (`scalars`);
2. each merged loop gets its matmul reads from a matmul over the tile (`matmuls`), runs with channels on the
   vector lanes (`loops`), and passes its matmul writes to further matmuls;
3. the sums over lanes are written to the outputs.

A pipeline takes each tile through all its stages, so their intermediates exist only for that tile.
"""

from gcomp.algebra.expression import StridedAccess
from gcomp.algebra.pipeline import Pipeline
from gcomp.algebra.rowwise import RowwiseOp, VectorLoop, varies_by_lane
from gcomp.kernel import ir
from gcomp.schedule.cpu.rows.loops import emit_loops
from gcomp.schedule.cpu.rows.matmuls import TileMatmuls
from gcomp.schedule.cpu.rows.memory import Memory
from gcomp.schedule.cpu.rows.reductions import BlockedSummation
from gcomp.schedule.cpu.rows.scalars import Scalars
from gcomp.schedule.cpu.rows.tiles import TileBuilder
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.grouping import merge_loops


def schedule_rowwise(op: RowwiseOp, target: CpuTarget) -> ir.KernelModule:
    return schedule_pipeline(Pipeline.of(op), target)


def schedule_pipeline(pipeline: Pipeline, target: CpuTarget) -> ir.KernelModule:
    builder = TileBuilder(pipeline, target)
    stages = [_StageEmitter(builder) for _ in builder.iterate_stages()]
    with builder.loop_over_tiles():
        for index in builder.iterate_stages():
            stages[index].emit_tile()
    for index in builder.iterate_stages():
        stages[index].emit_reductions()
    return builder.module


class _StageEmitter:
    """For the current stage of `builder`."""

    def __init__(self, builder: TileBuilder) -> None:
        op, target = builder.op, builder.target

        def fits_in_registers(loop: VectorLoop) -> bool:
            if builder.sums_runs:
                return len(loop.writes) <= target.accumulator_count
            return sum(map(varies_by_lane, loop.reads)) <= target.register_count // 2

        loops = merge_loops([loop for loop in op.loops if not _is_scalar(loop)], fits_in_registers)
        self.memory = Memory(builder)
        self.matmuls = TileMatmuls(self.memory, loops)
        self.scalars = Scalars(self.memory, list(filter(_is_scalar, op.loops)), loops)
        self.summation = BlockedSummation(builder)
        # One loop's columns of a lookup table stay in the L1 cache for a whole tile; all columns would not.
        reads_table = builder.sums_runs and any(spec.span > 1 for spec in op.inputs)
        self.separate_loops = [loop for loop in loops if reads_table or self.matmuls.batches[loop]]
        self.fused_loops = [loop for loop in loops if loop not in self.separate_loops]

    def emit_tile(self) -> None:
        scalars, matmuls = self.scalars, self.matmuls
        self.memory.begin_tile()
        self.summation.begin_tile()
        scalars.compute_tile()
        matmuls.gather_rows()
        if self.fused_loops:
            emit_loops(self.fused_loops, scalars, {})
        for loop in self.separate_loops:
            emit_loops([loop], scalars, matmuls.emit_reads(loop))
            matmuls.emit_writes(loop)
        scalars.write_outputs()
        matmuls.write_row_gradients()

    def emit_reductions(self) -> None:
        self.summation.flush()
        self.memory.add_reductions()
        self.matmuls.add_unpack_kernel()


def _is_scalar(loop: VectorLoop) -> bool:
    return loop.lanes == 1 and all(isinstance(access, StridedAccess) for access in loop.accesses)
