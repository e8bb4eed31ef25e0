"""Weights that an index selects for each row: the `per` argument of some layers."""

from collections.abc import Callable

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.indices import emit_index
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, IndexInput
from gcomp.program.ir import IndexType, Value
from gcomp.symbolic.types import FeatureType


def apply_weighted(
    site: Site,
    x: Feature,
    target: FeatureType,
    count: int,
    per: IndexInput | None,
    lower_operation: Callable[[], RowwiseOp],
) -> Feature:
    """Apply an operation to `x` and `count` weights or, with `per`, that many for each index value."""
    if per and per.domain.kind != x.domain.kind:
        raise site.error(f"`per` needs an index for each row of `{x}`, but it is `{per}`", at="per")
    shape = (per.count, count) if per else (count,)
    weight = site.weight("weight", *shape) if count else None

    def lower(emit: Emitter) -> Value:
        if not weight:
            return emit.call("create_zeros", x, emit.get_row_count(x.domain), target.dim)
        if not per:
            return emit.map(lower_operation(), x, weight)
        return emit.map(lower_operation(), x, weight, indices=[prepare_species(emit, per)])

    return site.feature(target, x.domain, lower, x)


def prepare_species(emit: Emitter, index: IndexInput) -> Value:
    arguments = emit_index(emit, index), index.count, index.name
    type = IndexType(emit.get_symbol(index.domain), index.count)
    return emit.query("prepare_index", *arguments, type=type, name=index.name.partition("(")[0])
