"""Scatter-add into outputs: without races between programs, and with a bounded rounding error."""

from gcomp.kernel import ir
from gcomp.schedule.cpu.builder import MIN_GAP, WORK_PER_VECTOR, CpuKernelBuilder, count_programs
from gcomp.schedule.cpu.rows.tiles import TileBuilder

_ROWS_PER_BLOCK = 256


class PrivatizedOutput:
    """An output that is scattered by an index other than the sort index, so any program may write any row.

    Program 0 accumulates into the output, and every other program into a private copy. A program zeroes a row
    when it first touches it, and only touched rows are reduced, so it pays only for the rows it writes.
    """

    def __init__(self, builder: TileBuilder, tensor: int) -> None:
        self.builder, self.spec, operands = builder, builder.op.tensors[tensor], builder.operands
        self.output = operands.outputs[tensor - len(operands.inputs)]
        (self.row_count, width), programs = self.output.shape or (), builder.programs
        self.copies = operands.allocate("copies", "real", (programs - 1, self.row_count, width))
        self.touched = operands.allocate("touched", "index", (programs, self.row_count + MIN_GAP), True)
        copy_offset = builder.address(self.copies) - builder.address(self.output)
        copy_offset += (builder.program - 1) * self.row_count * self.spec.width
        # The offset of this program's rows from the start of the output.
        self.start = builder.define(ir.select(builder.program > 0, copy_offset, 0))

    def zero_new_rows(self) -> None:
        builder, width = self.builder, self.spec.width
        with builder.loop_over_rows() as row:
            for index in self.spec.indices:
                with builder.loop(0, self.spec.span) as step:
                    output_row = row.indices[index] + step
                    flag = builder.program * (self.row_count + MIN_GAP) + output_row
                    with builder.if_then(ir.equal(builder.load(self.touched, flag), 0)):
                        builder.store(self.touched, flag, 1)
                        builder.zero_row(self.output, self.start + output_row * width, width)

    def add_reduction_kernel(self) -> None:
        module, target, programs = self.builder.module, self.builder.target, self.builder.programs
        width, row_count = self.spec.width, self.row_count
        work = row_count * (programs - 1) * (target.count_vectors(width) * WORK_PER_VECTOR)
        builder = CpuKernelBuilder(module, target, f"reduce_{self.output.name}", count_programs(work))
        with builder.loop(*builder.partition(row_count)) as row:
            with builder.if_then(ir.equal(builder.load(self.touched, row), 0)):
                builder.zero_row(self.output, row * width, width)
            with (
                builder.loop(1, programs) as program,
                builder.if_then(builder.load(self.touched, program * (row_count + MIN_GAP) + row) > 0),
            ):
                start = builder.define(((program - 1) * row_count + row) * width)
                for strip in builder.iterate_strips(width):
                    value = builder.load(self.copies, strip.at(start), strip.mask)
                    builder.add_to(self.output, strip.at(row * width), value, strip.mask)


class BlockedSummation:
    """Bounds the rounding error of long segments of the sort index, such as all atoms of a crystal.

    Every `_ROWS_PER_BLOCK` rows, the segment's output row is added to a running total and reset to zero.
    """

    def __init__(self, builder: TileBuilder) -> None:
        self.builder, outputs = builder, zip(builder.operands.outputs, builder.op.outputs)
        shapes = {buffer: (1, spec.width) for buffer, spec in outputs if spec.access == builder.sort_index}
        self.totals = builder.allocate_private(shapes)
        # The segment that the totals belong to, and the position at which its current block starts.
        self.segment, self.block_start = builder.variable(ir.lift(-1)), builder.variable(ir.lift(0))

    def begin_tile(self) -> None:
        builder, sort_index = self.builder, self.builder.sort_index
        if sort_index is None or not self.totals:
            return
        segment = builder.load_row(ir.lift(0)).indices[sort_index]
        segment_start = builder.load(builder.operands.indices[sort_index].starts, segment)
        start = ir.maximum(segment_start, builder.state(self.block_start))
        with builder.if_then(builder.tile_start - start >= _ROWS_PER_BLOCK):
            has_total = builder.define(ir.equal(builder.state(self.segment), segment))
            with builder.if_then(builder.state(self.segment) < segment):
                self.flush()
            for output, total in self.totals.items():
                for strip in builder.iterate_strips(total.row_stride):
                    offsets, address = strip.at(segment * total.row_stride), total.locate(0, strip)
                    value = builder.load(output, offsets, strip.mask)
                    value += ir.select(has_total, builder.load(*address), 0.0)
                    builder.store(*address, value, strip.mask)
                    builder.store(output, offsets, 0.0, strip.mask)
            builder.assign(self.segment, segment)
            builder.assign(self.block_start, builder.tile_start)

    def flush(self) -> None:
        """Add the running totals to the outputs."""
        builder, segment = self.builder, self.builder.state(self.segment)
        with builder.if_then(segment >= 0):
            for output, total in self.totals.items():
                for strip in builder.iterate_strips(total.row_stride):
                    value = builder.load(*total.locate(0, strip))
                    builder.add_to(output, strip.at(segment * total.row_stride), value, strip.mask)
