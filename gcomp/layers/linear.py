"""`linear`: every equivariant linear map between two types."""

from functools import cache, partial

from gcomp.layers.framework.linear_maps import apply_linear
from gcomp.layers.framework.outputs import Init, Unreached, add_bias, apply_init, require_reached
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, IndexInput
from gcomp.layers.species import apply_weighted
from gcomp.lowering import linear as lowering
from gcomp.symbolic.types import FeatureType

_MAX_TERMS = 16_384

lower_linear = cache(lowering.lower_linear)
_count_weights = cache(lowering.count_linear_weights)


@layer("linear", aliases=("dense", "fc", "self_interaction"))
def linear(
    site: Site,
    x: Feature,
    T: FeatureType | None = None,
    bias: bool = False,
    per: IndexInput | None = None,
    unreached: Unreached = "error",
    init: Init = "normal",
) -> Feature:
    target = T or x.type
    if unreached == "error":
        require_reached(site, x.type, target, partial(lowering.is_reachable, x.type))
    if per and (terms := lowering.count_unrolled_terms(x.type, target)) > _MAX_TERMS:
        reason = f"with `per`, `linear` may unroll at most {_MAX_TERMS:,} products, and this has {terms:,}"
        raise site.error(reason, "narrow `x` first, with a `linear` that all species share", "per")
    lower = partial(lower_linear, x.type, target, 0 if per else "shared")
    if (count := _count_weights(x.type, target)) and not per:
        result = apply_linear(site, x, target, site.weight("weight", count), lower)
    else:
        result = apply_weighted(site, x, target, count, per, lower)
    apply_init(site, init)
    return add_bias(site, result) if bias else result
