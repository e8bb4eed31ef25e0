"""Emits a linear map with shared weights, in the form that costs least."""

from collections.abc import Callable

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import lower_assembly
from gcomp.layers.framework.filters import lower_summand_slice
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Weight
from gcomp.lowering.linear_forms import lower_dense_matrix, prefers_dense_matrix, split_linear
from gcomp.program.ir import TensorType, Value
from gcomp.symbolic.types import FeatureType


def apply_linear(
    site: Site, x: Feature, target: FeatureType, weight: Weight, lower_operation: Callable[[], RowwiseOp]
) -> Feature:
    """`lower_operation` returns the sum of matrix products that maps `x` and `weight` to `target`."""
    is_dense = prefers_dense_matrix(x.type, target)

    def lower(emit: Emitter) -> Value:
        if not is_dense:
            return _emit_blocks(emit, lower_operation(), x, weight, target)
        expand, multiply = lower_dense_matrix(
            lower_operation(), x.type, target, *map(emit.get_layout, (x, y))
        )
        return emit.map(multiply, x, emit.map(expand, weight, name="matrix"))

    y = site.feature(target, x.domain, lower, x, any_layout=is_dense)
    return y


def _emit_blocks(emit: Emitter, op: RowwiseOp, x: Feature, weight: Weight, target: FeatureType) -> Value:
    blocks, remainder = split_linear(op, x.type, target)
    row_count, parts = emit.get_row_count(x.domain), list[Value]()
    for source, _, offset, conv in blocks:
        rows = emit.map(lower_summand_slice(x.type, source), x) if x.type.summands[1:] else emit.get_value(x)
        shape = conv.weights, *conv.group_fields
        filter = emit.call("view_weights", weight, offset, shape, type=TensorType(shape), name="filter")
        types = [emit.get_type(x.domain, conv.target.width)]
        parts += emit.add_kernel(conv, (rows, filter), sizes=(1, row_count, row_count), types=types)
    if len(blocks) > 1 or (blocks and target.summands[1:]):
        slices = [target.slices[block.target] for block in blocks]
        parts = [emit.map(lower_assembly("assemble", slices, target.dim), *parts)]
    return (
        emit.add(parts[0] if parts else None, emit.map(remainder, x, weight)) if remainder.loops else parts[0]
    )
