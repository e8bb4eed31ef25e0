"""`dot`: the inner product, which every orthogonal representation keeps."""

from functools import cache, partial
from math import sqrt

from gcomp.algebra.expression import StridedAccess, add_all, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.fields import count_fields, enumerate_summands
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.symbolic.types import FeatureType


@layer("dot", aliases=("inner", "inner_product"))
def dot(site: Site, a: Feature, b: Feature, fieldwise: bool = False) -> Feature:
    site.require_one_domain(a, b)
    if a.type != b.type:
        reason = f"`dot` needs equal types, not `{a.type}` and `{b.type}`"
        raise site.error(reason, "map one to the other's type with `linear`")
    type = site.group.invariants(count_fields(a.type) if fieldwise else 1)
    lower = partial(_lower_field_dot if fieldwise else _lower_row_dot, a.type)
    return site.map_rows(type, lower, a, b, any_layout=not fieldwise)


def _lower_row_dot(type: FeatureType) -> RowwiseOp:
    value = read(StridedAccess(0, 0)) * read(StridedAccess(1, 0)) / sqrt(type.dim)
    return create_op("dot", [type.dim] * 2, 1, [make_loop(type.dim, [(StridedAccess(2, 0, 0), value)])])


@cache
def _lower_field_dot(type: FeatureType) -> RowwiseOp:
    loops = []
    for index, first, (fields, representation) in enumerate_summands(type):
        pairs = zip(access_ir_mul(0, type, index), access_ir_mul(1, type, index))
        value = add_all(read(a) * read(b) for a, b in pairs) / sqrt(representation.dim)
        loops.append(make_loop(fields, [(StridedAccess(2, first), value)]))
    return create_op("dot", [type.dim] * 2, count_fields(type), loops)
