"""`point_conv`: the sum, over incoming edges, of weighted products of the sender and the edge."""

from functools import cache
from typing import Annotated

from gcomp.layers.framework.arguments import IntegerRange, Positive
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.tabulation import find_radial_length
from gcomp.layers.framework.values import Feature, GraphInput
from gcomp.lowering import coupling
from gcomp.lowering.radial import KNOTS, STENCIL, TOLERANCE
from gcomp.program.ir import Value
from gcomp.support import limits
from gcomp.support.diagnostics import join_words
from gcomp.symbolic.o3 import Irrep
from gcomp.symbolic.types import FeatureType

_lower_point_conv = cache(coupling.lower_point_conv)
_ALL_IRREPS = FeatureType.of((1, Irrep(degree, p)) for degree in range(limits.DEGREE + 1) for p in (-1, 1))


@layer("point_conv", aliases=("TensorProductConv", "message_passing", "propagate"))
def point_conv(
    site: Site,
    x: Feature,
    y: Feature,
    radial: Feature,
    graph: GraphInput,
    keep: FeatureType = _ALL_IRREPS,
    tabulate: bool = False,
    knots: Annotated[int, IntegerRange(STENCIL, limits.KNOTS)] = KNOTS,
    tolerance: Annotated[float, Positive()] = TOLERANCE,
) -> Feature:
    site.require_o3()
    site.require_kind(x, "nodes", "x")
    site.require_kind(y, "edges", "y")
    site.require_kind(radial, "edges", "radial")
    site.require_invariant(radial.type, "radial", "pass a function of the length, such as `mlp(basis, 64)`")
    type, paths = coupling.list_point_conv_paths(x.type, y.type, keep)
    if not paths:
        possible, _ = coupling.list_point_conv_paths(x.type, y.type, _ALL_IRREPS)
        fix = f"keep {join_words((f'`{irrep}`' for _, irrep in possible.summands), 'or')}"
        raise site.error(f"the product of `{x.type}` and `{y.type}` holds nothing of `{keep}`", fix, "keep")
    for name in ("knots", "tolerance"):
        if name in site.arguments and not tabulate:
            raise site.error(f"`{name}` has no meaning without a table", "add `tabulate=true`", name)
    # The estimate of a table's error takes one knot more than a stencil.
    knots = max(knots, STENCIL + 1)
    weight = site.weight("weight", radial.type.dim * coupling.count_point_conv_weights(x.type, y.type, keep))
    table = find_radial_length(site, radial) if tabulate else None

    def lower(emit: Emitter) -> Value:
        indices, factors = emit.prepare_graph(graph, x.domain), emit.get_value(radial)
        if table:
            length, cutoff = table
            factors = emit.query("request_table", radial, length, knots, cutoff, tolerance, type=factors.type)
        operation = _lower_point_conv(x.type, y.type, keep, radial.type.dim)
        return emit.map(operation, x, y, factors, weight, indices=indices)

    return site.feature(type, graph.receivers, lower, x, y, radial)
