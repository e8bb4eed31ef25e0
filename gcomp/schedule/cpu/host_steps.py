"""Lowers zero-filling and `ReducePartials` to kernels, so that a whole module runs in one native call."""

from dataclasses import replace

from gcomp.kernel import ir
from gcomp.schedule.cpu.builder import WORK_PER_VECTOR, CpuKernelBuilder, count_programs
from gcomp.schedule.cpu.target import CpuTarget

# Partial sums are added in blocks of this many, to bound the rounding error.
_PARTIALS_PER_BLOCK = 32


def lower_host_steps(module: ir.KernelModule, target: CpuTarget) -> ir.KernelModule:
    """Return a module whose steps are all kernels, and which zeroes its `zeroed` buffers itself."""
    result, zeroed = replace(module, steps=[]), [buffer for buffer in module.allocations if buffer.zeroed]

    def add_kernel(role: str, buffers: list[ir.Buffer]) -> CpuKernelBuilder:
        work = sum(buffer.count_elements() for buffer in buffers) * WORK_PER_VECTOR // target.lanes
        return CpuKernelBuilder(result, target, role, count_programs(work))

    if shared := [buffer for buffer in zeroed if not buffer.private]:
        builder = add_kernel("zero", shared)
        for buffer in shared:
            for offsets in builder.iterate_elements(buffer.count_elements()):
                builder.store(buffer, offsets, 0)
    private = [buffer for buffer in zeroed if buffer.private]
    for index, step in enumerate(module.steps):
        if isinstance(step, ir.ReducePartials):
            _emit_reduction(add_kernel(f"sum{index}", [step.parts]), step)
        elif isinstance(step, ir.Kernel):
            # Each program zeroes its own rows before their first use, which puts them in its own cache.
            prologue = CpuKernelBuilder(ir.KernelModule("", []), target, "zero", step.programs)
            for buffer in [buffer for buffer in private if buffer in step.buffers]:
                programs, stride = buffer.shape or ()
                assert programs is step.programs
                prologue.zero_row(buffer, prologue.program * stride, buffer.private)
                private.remove(buffer)
            result.steps.append(replace(step, body=prologue.kernel.body + step.body))
    return result


def _emit_reduction(builder: CpuKernelBuilder, step: ir.ReducePartials) -> None:
    length, (partial_count, *_) = builder.define(step.target.count_elements()), step.parts.shape or ()
    for offsets in builder.iterate_elements(length):
        first, lanes = offsets.args if offsets.shape else (offsets, 0)
        total = builder.variable(ir.zeros(offsets.shape))
        with builder.loop(0, partial_count, _PARTIALS_PER_BLOCK) as start:
            block_sum = builder.variable(ir.zeros(offsets.shape))
            with builder.loop(start, ir.minimum(start + _PARTIALS_PER_BLOCK, partial_count)) as partial:
                builder.accumulate(block_sum, builder.load(step.parts, partial * length + first + lanes))
            builder.accumulate(total, builder.state(block_sum))
        builder.store(step.target, offsets, builder.state(total))
