"""`restrict` and `sample`: restriction to a subgroup, keeping all channels or only the subgroup's."""

from functools import cache

from gcomp.algebra.expression import combine, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import access_field
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import Layout, select_channels
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.symbolic.groups import FiniteGroup
from gcomp.symbolic.restriction import RestrictedSummand, restrict_representation
from gcomp.symbolic.types import FeatureType

_Runs = list[tuple[int, list[RestrictedSummand]]]


@layer("restrict", aliases=("RestrictionModule",))
def restrict(site: Site, x: Feature, H: FiniteGroup) -> Feature:
    return _restrict_feature(site, x, H, None)


@layer("sample", aliases=("subsample",))
def sample(site: Site, x: Feature, H: FiniteGroup) -> Feature:
    site.require_permutation(x, "sampling a subgroup", "keep all channels with `restrict`")
    return _restrict_feature(site, x, H, 1)


def _restrict_feature(site: Site, x: Feature, H: FiniteGroup, piece_count: int | None) -> Feature:
    subgroup = site.subgroup(H, "H")
    runs = _group_pieces(x.type, subgroup, piece_count)
    summands = x.type.summands
    target = FeatureType.of((summands[n].multiplicity * len(run), run[0].representation) for n, run in runs)

    def lower(emit: Emitter) -> Value:
        return emit.map(_lower_restriction(x.type, target, runs, *map(emit.get_layout, (x, result))), x)

    result = site.feature(target, x.domain, lower, x, any_layout=True)
    return result


@cache
def _group_pieces(type: FeatureType, subgroup: FiniteGroup, piece_count: int | None) -> _Runs:
    """Return each summand's index with its first `piece_count` pieces, grouped by representation."""
    runs = []
    for index, (_, rep) in enumerate(type.summands):
        pieces = restrict_representation(rep, subgroup)[:piece_count]
        runs += [
            (index, [p for p in pieces if p.representation == k])
            for k in dict.fromkeys(p.representation for p in pieces)
        ]
    return runs


def _lower_restriction(
    source: FeatureType, target: FeatureType, runs: _Runs, before: Layout, after: Layout
) -> RowwiseOp:
    """The pieces of one source field become adjacent target fields."""
    loops, first = [], 0
    for index, run in runs:
        fields, components = source.summands[index].multiplicity, before(0, source, index)
        for position, piece in enumerate(run):
            outputs = select_channels(access_field(1, target, first, after), position, len(run))
            values = (combine(zip(row, map(read, components))) for row in piece.rows.tolist())
            loops.append(make_loop(fields, zip(outputs, values)))
        first += fields * len(run)
    return create_op("restrict", [source.dim], target.dim, loops)
