"""`concat`: the direct sum."""

from itertools import accumulate

from gcomp.algebra.expression import read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import access_field, lower_assembly
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.symbolic.types import FeatureType


@layer("concat", aliases=("cat", "concatenate", "direct_sum", "tensor_directsum"))
def concat(site: Site, a: Feature, *others: Feature) -> Feature:
    site.require_one_domain(a, *others)
    parts, types = (a, *others), [part.type for part in (a, *others)]
    target = FeatureType.of(summand for type in types for summand in type.summands)

    def lower(emit: Emitter) -> Value:
        is_mul_ir = result in emit.mul_ir_features
        return emit.map(_lower_mul_ir(types) if is_mul_ir else _lower_ir_mul(types, target), *parts)

    result = site.feature(target, a.domain, lower, *parts, any_layout=True)
    return result


def _lower_mul_ir(types: list[FeatureType]) -> RowwiseOp:
    bounds = list(accumulate((type.dim for type in types), initial=0))
    return lower_assembly("concat", list(map(slice, bounds, bounds[1:])), bounds[-1])


def _lower_ir_mul(types: list[FeatureType], target: FeatureType) -> RowwiseOp:
    loops, first_field = [], 0
    for operand, type in enumerate(types):
        for index, (fields, _) in enumerate(type.summands):
            values = map(read, access_ir_mul(operand, type, index))
            loops.append(make_loop(fields, zip(access_field(len(types), target, first_field), values)))
            first_field += fields
    return create_op("concat", [type.dim for type in types], target.dim, loops)
