"""`group_pool`: the maximum or the mean over each coset of a subgroup."""

from functools import cache, partial, reduce
from typing import Literal

import numpy as np

from gcomp.algebra.expression import add_all, apply, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.fields import access_field, count_fields, enumerate_summands
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import access_ir_mul
from gcomp.lowering.operations import create_op
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.representations import FiniteRepresentation, quotient
from gcomp.symbolic.sharing import find_orbits
from gcomp.symbolic.subgroups import list_cosets
from gcomp.symbolic.types import FeatureType, Representation

_maximum = partial(apply, "maximum")


@layer("group_pool", aliases=("GroupPooling", "coset_pool", "rotation_pool"))
def group_pool(
    site: Site, x: Feature, mode: Literal["max", "mean"], over: FiniteGroup | None = None
) -> Feature:
    site.require_permutation(x, "pooling over the group", "take its length with `norm`")
    subgroup = over and site.subgroup(over, "over")
    rep = quotient(site.group.finite, subgroup) if site.group.finite and subgroup else site.group.trivial
    target = FeatureType.of([(count_fields(x.type), rep)])
    return site.map_rows(target, partial(_lower_group_pool, x.type, target, subgroup, mode), x)


@cache
def _lower_group_pool(
    source: FeatureType, target: FeatureType, subgroup: FiniteGroup | None, mode: str
) -> RowwiseOp:
    loops = []
    for index, first, (fields, rep) in enumerate_summands(source):
        components = list(map(read, access_ir_mul(0, source, index)))
        pools = ([components[c] for c in members] for members in _list_pooled_components(rep, subgroup))
        values = (reduce(_maximum, pool) if mode == "max" else add_all(pool) / len(pool) for pool in pools)
        loops.append(make_loop(fields, zip(access_field(1, target, first), values)))
    return create_op(f"group_{mode}", [source.dim], target.dim, loops)


def _list_pooled_components(rep: Representation, subgroup: FiniteGroup | None) -> list[list[int]]:
    """For each coset, return the images under its elements of the first component of each orbit."""
    if not (subgroup and isinstance(rep, FiniteRepresentation)):
        return [list(range(rep.dim))]
    images = rep.matrices[:, :, [orbit[0] for orbit in find_orbits(rep)]].argmax(axis=1)
    return [np.unique(images[coset]).tolist() for coset in list_cosets(rep.group, subgroup)]
