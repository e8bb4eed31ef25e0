"""`select`: a part of a direct sum."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial

from gcomp.algebra.expression import read
from gcomp.algebra.rowwise import RowwiseOp, VectorLoop, make_loop
from gcomp.layers.framework.fields import access_field, enumerate_summands
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.operations import create_op
from gcomp.symbolic.types import FeatureType, Representation

_EMPTY_TYPE = FeatureType(())


@layer("select", aliases=("slice", "narrow", "split", "Extract"))
def select(site: Site, x: Feature, T: FeatureType, after: FeatureType = _EMPTY_TYPE) -> Feature:
    present, skipped = _count_multiplicities(x.type), _count_multiplicities(after)
    for rep, required in _count_multiplicities(after + T).items():
        if required > present[rep]:
            reason = f"`select` needs {required} `{rep}`, but `{x.type}` has {present[rep]}"
            argument = "after" if skipped[rep] > present[rep] else "T"
            raise site.error(reason, "it only picks fields; `linear` makes new ones", argument)
    return site.map_rows(T, partial(lower_select, x.type, T, after), x)


def _count_multiplicities(type: FeatureType) -> Counter[Representation]:
    return sum((Counter({rep: fields}) for fields, rep in type.summands), Counter())


@cache
def lower_select(source: FeatureType, target: FeatureType, after: FeatureType = _EMPTY_TYPE) -> RowwiseOp:
    return create_op("select", [source.dim], target.dim, _iter_copies(source, target, after))


def _iter_copies(source: FeatureType, target: FeatureType, after: FeatureType) -> Iterator[VectorLoop]:
    used = _count_multiplicities(after)
    for _, written, (fields, rep) in enumerate_summands(target):
        # Positions count only the source's fields of this representation.
        position, start = 0, used[rep]
        for _, first, (available, other) in enumerate_summands(source):
            if other == rep:
                low, high = max(start, position), min(start + fields, position + available)
                if low < high:
                    values = map(read, access_field(0, source, first + low - position))
                    yield make_loop(high - low, zip(access_field(1, target, written + low - start), values))
                position += available
        used[rep] += fields
