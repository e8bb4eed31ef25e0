"""`global_pool` reduces a grid, or each graph's nodes, to one row. `broadcast` expands such rows again."""

from functools import partial
from typing import Annotated, Literal

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.indices import FeatureOrIndex, gather_index
from gcomp.layers.framework.instances import check_batch_shape, index_instances
from gcomp.layers.framework.norms import lower_mean
from gcomp.layers.framework.operands import SHARED, map_features
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import (
    Feature,
    GraphInput,
    Grid,
    IndexInput,
    Rows,
    SpecValue,
    describe_value,
)
from gcomp.lowering import indexed
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.support.diagnostics import Span, SpecError


def get_instance_domain(site: Site, x: Feature, graph: GraphInput | None, example: str) -> Rows:
    """Return the domain with one row per graph or image. `example` is the argument list to suggest."""
    if graph:
        site.require_kind(x, "nodes", "x")
        return graph.graphs
    if not isinstance(x.domain, Grid):
        fix = f"name the graph, as in `{site.layer}({example})`" if x.domain.kind == "nodes" else ""
        raise site.error(f"`{site.layer}` needs a grid, or nodes and their graph, not `{x}` alone", fix)
    return Rows("rows", x.domain.origin)


@layer("global_pool", aliases=("adaptive_avg_pool2d", "global_add_pool", "global_mean_pool", "scatter"))
def global_pool(
    site: Site, x: Feature, mode: Literal["max", "mean", "sum"], graph: GraphInput | None = None
) -> Feature:
    if mode == "max":
        site.require_permutation(x, "max pooling", "pool by `mean` or `sum`")
    instances = get_instance_domain(site, x, graph, f"{mode}, g")

    def lower(emit: Emitter) -> Value:
        if isinstance(x.domain, Grid):
            return emit.call("pool_grid", x, emit.get_shape(x.domain), mode)
        assert graph
        batch, scatter = emit.prepare_batch(graph, x.domain), indexed.lower_scatter(x.type.dim)
        if mode == "max":
            return emit.call("pool_segment_maxima", x, batch)
        if mode == "sum":
            return emit.map(scatter, x, indices=[batch])
        sums = emit.map(scatter, emit.upcast(x), indices=[batch])
        count_type = emit.get_type(instances, 1)
        counts = emit.query("count_segment_rows", sums, batch, type=count_type, name="counts")
        return emit.downcast(emit.map(lower_mean(x.type.dim, "row"), sums, counts))

    return site.feature(x.type, instances, lower, x, any_layout=True)


class _GraphOrFeature:
    def coerce(self, value: SpecValue, span: Span, subject: str) -> GraphInput | Feature:
        if isinstance(value, GraphInput | Feature):
            return value
        raise SpecError(span, f"{subject} should be a graph or a feature, not {describe_value(value)}")


@layer("broadcast", aliases=("expand", "unpool"))
def broadcast(
    site: Site, x: FeatureOrIndex, onto: Annotated[GraphInput | Feature, _GraphOrFeature()]
) -> Feature | IndexInput:
    if x.domain == SHARED and isinstance(onto, Feature):
        return map_features(
            site, x.type, partial(_lower_expansion, x.type.dim, onto.type.dim), x, onto, any_layout=True
        )
    site.require_kind(x, "rows", "x")
    if isinstance(onto, GraphInput):
        return (
            gather_index("broadcast", x, onto)
            if isinstance(x, IndexInput)
            else _broadcast_to_nodes(site, x, onto)
        )
    if isinstance(x, IndexInput):
        raise site.error("`broadcast` takes an index only onto a graph", "`embed` it first", "onto")
    if onto.domain.has_leading_dimensions:
        return _broadcast_to_tokens(site, x, onto)
    if not isinstance(grid := onto.domain, Grid):
        expected = "a graph, or a feature on a grid or on the rows of a plain argument"
        raise site.error(f"`onto` of `broadcast` should be {expected}, not {describe_value(onto)}", at="onto")

    def lower(emit: Emitter) -> Value:
        emit.check_same_size(Rows("rows", grid.origin), x.domain)
        # A gather, so that the layers after it read the rows and nothing is copied to the pixels.
        index = index_instances(emit, grid)
        lines = index.spread_to_lines(emit, emit.get_value(x))
        return emit.map(indexed.lower_gather(x.type.dim), lines, indices=index.inner)

    # `onto` is an input although only its size is read: the size inherits the symmetry of its layers.
    return site.feature(x.type, grid, lower, x, onto, any_layout=True)


def _lower_expansion(width: int, reference_width: int) -> RowwiseOp:
    """Copy input 0 to each row. Input 1 is not read: it gives the row count."""
    loop = make_loop(width, [(StridedAccess(2, 0), read(StridedAccess(0, 0)))])
    return create_op("expand", (width, reference_width), width, [loop])


def _broadcast_to_tokens(site: Site, x: Feature, onto: Feature) -> Feature:
    def lower(emit: Emitter) -> Value:
        check_batch_shape(emit, onto.domain, x.domain, is_sequence=False)
        return emit.call("spread_over_tokens", x, emit.get_leading_shape(onto.domain))

    return site.feature(x.type, onto.domain, lower, x, onto, any_layout=True)


def _broadcast_to_nodes(site: Site, x: Feature, graph: GraphInput) -> Feature:
    def lower(emit: Emitter) -> Value:
        return emit.map(indexed.lower_gather(x.type.dim), x, indices=[emit.prepare_batch(graph, None)])

    return site.feature(x.type, graph.receivers, lower, x, any_layout=True)
