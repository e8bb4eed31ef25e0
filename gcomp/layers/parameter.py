"""`parameter`: learned invariants that all rows share."""

from gcomp.layers.framework.operands import SHARED, Number
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.symbolic.types import FeatureType


@layer("parameter", aliases=("Parameter", "learnable"))
def parameter(site: Site, T: FeatureType, init: Number = 1.0) -> Feature:
    # After a restricted argument, `T` is a type of the subgroup.
    if all(representation.is_trivial for _, representation in T.summands):
        T = site.group.invariants(T.dim)
    site.require_invariant(T, "T", "a learned direction would break the symmetry: scale a feature instead")
    weight = site.weight("weight", T.dim, mean=init, deviation=0)
    return site.feature(T, SHARED, lambda emit: emit.get_value(weight))
