"""Outputs with a span, where adjacent targets overlap. Each target accumulates into a private row, and a
final kernel sums the overlapping parts."""

from dataclasses import replace

from gcomp.algebra.rowwise import OperandSpec, RowwiseOp
from gcomp.kernel import ir
from gcomp.kernel.builder import KernelBuilder
from gcomp.schedule.gpu.indexing import count_tiles

_LANE_COUNT = 256


def remove_spans(op: RowwiseOp) -> RowwiseOp:
    return replace(op, outputs=tuple(OperandSpec(spec.columns, spec.access) for spec in op.outputs))


def fold_spans(op: RowwiseOp, module: ir.KernelModule) -> ir.KernelModule:
    """Extend the `module` of `remove_spans(op)` to that of `op`."""
    for index, (spec, source) in enumerate(zip(op.outputs, module.results)):
        if spec.span == 1:
            continue
        assert source.shape is not None
        target_count, tile_count = source.shape[0], count_tiles(spec.width, _LANE_COUNT)
        row_count = target_count + (spec.span - 1)
        module.results[index] = ir.Buffer(f"{source.name}_folded", "data", (row_count, ir.lift(spec.width)))
        module.allocations.append(module.results[index])
        builder = KernelBuilder(module, f"fold_{source.name}", row_count * tile_count, num_warps=2)
        row = builder.program // tile_count
        column = builder.program % tile_count * _LANE_COUNT + ir.lanes(_LANE_COUNT)
        mask, total = column < spec.width, ir.zeros((_LANE_COUNT,))
        for part in range(spec.span):
            offset = (row - part) * spec.columns + part * spec.width + column
            in_bounds = mask & (offset >= 0) & (offset < target_count * spec.columns)
            total += builder.load(source, offset, in_bounds)
        builder.store(module.results[index], row * spec.width + column, total, mask)
    return module
