"""Layout assignment: finds the features that can stay in `mul_ir`, the layout of arguments and results."""

from collections import defaultdict
from collections.abc import Sequence

from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import has_one_layout
from gcomp.support.traversal import postorder


def find_mul_ir_features(features: Sequence[Feature]) -> set[Feature]:
    """A layer with `any_layout` ties its inputs and its result to one layout. Any other needs `ir_mul`."""
    ties: dict[Feature, list[Feature]] = defaultdict(list)
    ir_mul_features = []
    for feature in features:
        members = [f for f in (feature, *feature.inputs) if not has_one_layout(f.type)]
        ir_mul_features += [] if feature.any_layout else members
        for member in members:
            ties[member] += members
    return set(ties) - set(postorder(ir_mul_features, ties.__getitem__))
