"""`symmetric_contraction`: every equivariant polynomial up to some order, channel by channel."""

from functools import cache, partial
from math import comb
from typing import Annotated

from gcomp.layers.framework.arguments import IntegerRange
from gcomp.layers.framework.outputs import Unreached, require_reached
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, IndexInput
from gcomp.layers.species import apply_weighted
from gcomp.lowering import contraction as lowering
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.polynomials import count_polynomials
from gcomp.symbolic.types import FeatureType

# Limits one channel's monomials times its result's components, which determines the kernel size.
_MAX_TERMS = 250_000

_lower_contraction = cache(lowering.lower_symmetric_contraction)


@layer("symmetric_contraction", aliases=("SymmetricContraction", "product_basis"))
def symmetric_contraction(
    site: Site,
    x: Feature,
    T: FeatureType,
    order: Annotated[int, IntegerRange(1, 4)],
    per: IndexInput | None = None,
    unreached: Unreached = "error",
) -> Feature:
    site.require_o3()
    channels = x.type.summands[0].multiplicity
    for name, type, fix in (("x", x.type, "put a `linear` before it"), ("T", T, "put a `linear` after it")):
        if mismatch := next((summand for summand in type.summands if summand.multiplicity != channels), None):
            reason = f"`{site.layer}` works channel by channel, so `{mismatch}` should have"
            raise site.error(f"{reason} {channels} channels, as `{x.type.summands[0]}` has", fix, name)
    terms = comb(x.type.dim // channels + order, order) * (T.dim // channels)
    if terms > _MAX_TERMS:
        reason = f"`{site.layer}` may pair at most {_MAX_TERMS:,} monomials and outputs"
        raise site.error(f"{reason}, and this has {terms:,}", "lower the order or the degrees")
    count = partial(count_polynomials, lowering.list_irreps(x.type), order)
    if unreached == "error":
        require_reached(site, x.type, T, lambda irrep: isinstance(irrep, Irrep) and count(irrep) > 0)
    weights = channels * sum(map(count, lowering.list_irreps(T)))
    lower = partial(_lower_contraction, x.type, T, order, per is not None)
    return apply_weighted(site, x, T, weights, per, lower)
