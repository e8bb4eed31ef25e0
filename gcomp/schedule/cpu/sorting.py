"""A counting sort of an index, which also copies it and clamps it to its range."""

from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.kernel.ir import Buffer


def build_counting_sort(name: str) -> ir.KernelModule:
    """Build a module that returns the three `IndexBuffers` and the number of out-of-range entries.

    Its sizes are the row count, the segment count (at least 1) and the thread count.
    """
    module = ir.KernelModule(name, ["rows", "targets", "threads"], [Buffer("input", "index")])
    row_count, segment_count, _ = map(ir.size, module.sizes)
    index, order = (Buffer(part, "index", (row_count,)) for part in ("index", "order"))
    starts = Buffer("starts", "index", (segment_count + 1,), zeroed=True)
    error_count = Buffer("error_count", "index", (ir.lift(1),))
    module.results = module.allocations = [index, order, starts, error_count]
    builder = KernelBuilder(module, "sort", 1)

    clamped_count = builder.variable(ir.lift(0))
    with builder.loop(0, row_count) as row:
        value = builder.load(module.arguments[0], row)
        segment = builder.define(ir.maximum(ir.minimum(value, segment_count - 1), 0))
        builder.accumulate(clamped_count, ir.select(ir.equal(value, segment), 0, 1))
        builder.store(index, row, segment)
        builder.store(starts, segment, builder.load(starts, segment) + 1)
    builder.store(error_count, 0, builder.state(clamped_count))

    # The prefix sums of the counts are the segment ends. Filling each segment backwards leaves its start.
    end = builder.variable(ir.lift(0))
    with builder.loop(0, segment_count + 1) as segment:
        builder.accumulate(end, builder.load(starts, segment))
        builder.store(starts, segment, builder.state(end))
    with builder.loop(0, row_count) as step:
        row = builder.define(row_count - 1 - step)
        segment = builder.load(index, row)
        position = builder.define(builder.load(starts, segment) - 1)
        builder.store(starts, segment, position)
        builder.store(order, position, row)
    return module
