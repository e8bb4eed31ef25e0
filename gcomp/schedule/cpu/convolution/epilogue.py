"""Applies a convolution's epilogue to pixels that are still in the cache."""

from gcomp.algebra.expression import MemoryAccess, StridedAccess, read
from gcomp.kernel.ir import Value
from gcomp.schedule.cpu.builder import Matrix
from gcomp.schedule.cpu.convolution.grids import GridBuilder
from gcomp.schedule.cpu.permutations import permute


def emit_epilogue(builder: GridBuilder, start: Value, stop: Value, panel: Matrix | None = None) -> None:
    """The values of pixels `range(start, stop)` are the rows of `panel`, or else are in the output."""
    op, output = builder.op, builder.operands.outputs[0]
    if not (op.epilogue and op.fused_epilogue):
        return
    (components, fields), width, specs = op.target, op.target.width, op.epilogue.inputs
    values = panel or Matrix(output, start * width, width)

    def load(access: MemoryAccess) -> Value:
        assert isinstance(access, StridedAccess)
        if access.tensor == 0:
            return builder.load(*values.locate(pixel - start, strip))
        row_start = pixel * specs[access.tensor].width if specs[access.tensor].access == "row" else 0
        return builder.load(builder.operands.inputs[1 + access.tensor], strip.at(row_start + access.offset))

    if panel or op.fused_epilogue.value is not read(StridedAccess(0, 0)):
        with builder.loop(start, stop) as pixel:
            for strip in builder.iterate_unmasked_strips(width):
                (value,) = builder.arithmetic.evaluate([op.fused_epilogue.value], load, {})
                builder.store(output, strip.at(pixel * width), value)
    if op.fused_epilogue.interleaves:
        order = [component * fields + field for field in range(fields) for component in range(components)]
        with builder.loop(start, stop) as pixel:
            permute(builder, output, output, pixel, order)
