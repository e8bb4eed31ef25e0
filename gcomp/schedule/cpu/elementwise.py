"""Schedules a row-wise operation that applies one formula to every column, as a flat loop."""

from gcomp.algebra.expression import MemoryAccess, StridedAccess
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp
from gcomp.kernel import ir
from gcomp.schedule.cpu.builder import WORK_PER_VECTOR, CpuKernelBuilder, count_programs
from gcomp.schedule.cpu.rows.tiles import count_instructions
from gcomp.schedule.cpu.target import CpuTarget
from gcomp.schedule.module_builder import ModuleBuilder, load_index

# A longer formula has enough instruction-level parallelism, and would compile slowly if unrolled.
_MAX_UNROLLED_INSTRUCTIONS = 48


def is_elementwise(op: RowwiseOp) -> bool:
    if len(op.loops) != 1:
        return False
    (loop,), outputs = op.loops, range(len(op.inputs), len(op.tensors))

    def is_flat(access: MemoryAccess) -> bool:
        if not isinstance(access, StridedAccess):
            return False
        spec, is_column = op.tensors[access.tensor], loop.lanes == 1
        if spec.access == "row" or access.tensor in outputs:
            return spec == OperandSpec(loop.lanes) and (access.stride != 0 or is_column)
        # A shared number is broadcast. A column's rows are on the lanes, so it can gather.
        return (is_column and spec.columns == spec.width) or (spec.access, access.stride) == ("shared", 0)

    return all(map(is_flat, loop.accesses)) and sorted(op.target(a) for a, _ in loop.writes) == list(outputs)


def schedule_elementwise(op: RowwiseOp, target: CpuTarget) -> ir.KernelModule:
    operands, (loop,) = ModuleBuilder(op, ["threads"]), op.loops
    element_count, buffers = operands.sizes["rows"] * loop.lanes, operands.inputs + operands.outputs
    work = element_count * (count_instructions(loop) + WORK_PER_VECTOR) // target.lanes
    builder = CpuKernelBuilder(operands.kernel_module, target, "elements", count_programs(work))
    # A polynomial is one long dependency chain, so several are interleaved.
    unroll = target.register_count // 8 if count_instructions(loop) <= _MAX_UNROLLED_INSTRUCTIONS else 1

    def load(access: MemoryAccess) -> ir.Value:
        assert isinstance(access, StridedAccess)
        spec, buffer = op.tensors[access.tensor], buffers[access.tensor]
        if not spec.indices:
            return builder.load(buffer, offsets if spec.access == "row" else ir.lift(access.offset))
        (index,) = spec.indices
        segment_count = operands.sizes[op.size_names[1 + index]]
        rows = load_index(builder, operands.indices[index].index, offsets, segment_count)
        return builder.load(buffer, rows * spec.width + access.offset)

    for offsets in builder.iterate_elements(element_count, unroll):
        values = builder.arithmetic.evaluate((write.value for write in loop.writes), load, {})
        for (access, _), value in zip(loop.writes, values):
            builder.store(buffers[op.target(access)], offsets, value)
    return operands.kernel_module
