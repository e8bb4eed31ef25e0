"""`attention`: scaled dot-product attention over the pixels of a grid, or over a sequence of rows.

Each head has whole fields, so its logits are invariant. Pixels only change their order under the group.
"""

from functools import cache
from math import sqrt

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.arguments import Width
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.instances import check_batch_shape, get_sequence
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, Grid
from gcomp.lowering.layout import Layout, access_mul_ir, has_one_layout, select_channels
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.symbolic.types import FeatureType


@layer("attention", aliases=("scaled_dot_product_attention", "MultiheadAttention", "self_attention", "sdpa"))
def attention(site: Site, q: Feature, k: Feature, v: Feature, heads: Width = 1) -> Feature:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if not (isinstance(x.domain, Grid) or x.domain.has_leading_dimensions):
            is_pooled = x.domain.kind == "rows"
            reason = (
                f"`attention` needs `{name}` on a grid or on the rows of a plain argument, but it has one "
            )
            reason += f"row for each {'sample of the batch' if is_pooled else x.domain.kind[:-1]}"
            fix = "attend before pooling" if is_pooled else "on a graph, use `dot`, `softmax` and `aggregate`"
            raise site.error(reason, fix, name)
        site.require_equal_groups(x.type, heads, "heads")
    site.require_one_domain(k, v)
    if q.type != k.type:
        reason = (
            f"`attention` needs `q` and `k` of one type for invariant logits, not `{q.type}` and `{k.type}`"
        )
        raise site.error(reason, "map one to the other's type with `linear`", "k")
    # torch's fused kernels need one head width, so the narrower heads are padded with zeros.
    width = max(q.type.dim, v.type.dim)

    def lower(emit: Emitter) -> Value:
        def convert_heads(x: Value, feature: Feature, is_split: bool) -> Value:
            operation = _lower_heads(feature.type, emit.get_layout(feature), heads, width, is_split)
            return emit.map(operation, x) if operation else x

        emit.check_same_size(k.domain, v.domain)
        if q.domain.origin != k.domain.origin:
            check_batch_shape(emit, q.domain, k.domain, is_sequence=True)
        sequences = (get_sequence(emit, x.domain) for x in (q, k))
        operands = (convert_heads(emit.get_value(x), x, True) for x in (q, k, v))
        options = (heads, width // heads), 1 / sqrt(q.type.dim // heads)
        result = emit.call("attend", *operands, *sequences, *options, type=emit.get_type(q.domain, width))
        return convert_heads(result, v, False)

    return site.feature(v.type, q.domain, lower, q, k, v, any_layout=True)


@cache
def _lower_heads(
    type: FeatureType, layout: Layout, heads: int, width: int, is_split: bool
) -> RowwiseOp | None:
    """Return the copy into a row of `width` in which each head is contiguous, or unless `is_split` the copy
    back. Return None if no copy is needed."""
    is_contiguous = len(type.summands) == 1 and (layout is access_mul_ir or has_one_layout(type))
    if width == type.dim and (heads == 1 or is_contiguous):
        return None
    loops, (field_operand, head_operand) = [], (0, 1) if is_split else (1, 0)
    for index, (summand, offset) in enumerate(zip(type.summands, type.offsets)):
        lanes = summand.multiplicity // heads
        for head in range(heads):
            fields = select_channels(layout(field_operand, type, index), head * lanes, 1)
            start = (head * width + offset) // heads
            parts = [StridedAccess(head_operand, start + n * lanes) for n in range(len(fields))]
            sources, targets = (fields, parts) if is_split else (parts, fields)
            loops.append(make_loop(lanes, zip(targets, map(read, sources))))
    if is_split:
        return create_op("split_heads", [type.dim], width, loops)
    return create_op("merge_heads", [width], type.dim, loops)
