"""`sender`, `receiver`, `reverse`, `aggregate` and `softmax`: from nodes onto edges, and back."""

from functools import cache

from gcomp.algebra.expression import Expr, StridedAccess, apply, if_at_most, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.layers.channel_softmax import apply_channel_softmax
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import count_fields
from gcomp.layers.framework.indices import FeatureOrIndex, gather_index
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, GraphInput, IndexInput
from gcomp.lowering import indexed
from gcomp.lowering.operations import create_op
from gcomp.program.ir import IndexType, Value


@layer("sender", aliases=("source", "gather", "index_select"))
def sender(site: Site, x: FeatureOrIndex, graph: GraphInput) -> Feature | IndexInput:
    site.require_kind(x, "nodes", "x")
    if isinstance(x, IndexInput):
        return gather_index("sender", x, graph)

    def lower(emit: Emitter) -> Value:
        return emit.map(indexed.lower_gather(x.type.dim), x, indices=emit.prepare_graph(graph, x.domain)[:1])

    return site.feature(x.type, graph.edges, lower, x, any_layout=True)


@layer("receiver", aliases=("target", "destination"))
def receiver(site: Site, x: FeatureOrIndex, graph: GraphInput) -> Feature | IndexInput:
    site.require_kind(x, "nodes", "x")
    if isinstance(x, IndexInput):
        return gather_index("receiver", x, graph)

    def lower(emit: Emitter) -> Value:
        return emit.map(indexed.lower_gather(x.type.dim), x, indices=_prepare_receivers(emit, site, graph, x))

    return site.feature(x.type, graph.edges, lower, x, any_layout=True)


@layer("reverse", aliases=("reverse_edges", "transpose", "flip"))
def reverse(site: Site, x: Feature, r: Feature, graph: GraphInput) -> Feature:
    site.require_kind(x, "edges", "x")
    site.require_kind(r, "edges", "r")
    if count_fields(r.type) != 1 or r.type.dim > 3 or r.type.summands[0].representation.is_permutation:
        raise site.error(f"`reverse` needs one vector as `r`, not `{r.type}`", "pass the edge vectors", "r")

    def lower(emit: Emitter) -> Value:
        _prepare_receivers(emit, site, graph, x)
        emit.check_same_size(graph.edges, r.domain)
        emit.check_same_size(graph.senders, graph.receivers)
        type = IndexType(*[emit.get_symbol(graph.edges)] * 2)
        edges = emit.query(
            "find_reverse_edges", r, *emit.prepare_graph(graph, None), type=type, name="reverse"
        )
        return emit.map(indexed.lower_gather(x.type.dim), x, indices=[edges])

    return site.feature(x.type, graph.edges, lower, x, r, any_layout=True)


@layer("aggregate", aliases=("scatter_sum", "scatter_add", "index_add", "segment_sum"))
def aggregate(site: Site, x: Feature, graph: GraphInput) -> Feature:
    site.require_kind(x, "edges", "x")

    def lower(emit: Emitter) -> Value:
        receivers = _prepare_receivers(emit, site, graph, x)
        return emit.map(indexed.lower_scatter(x.type.dim), x, indices=receivers)

    return site.feature(x.type, graph.receivers, lower, x, any_layout=True)


@layer("softmax", aliases=("edge_softmax", "scatter_softmax"))
def softmax(
    site: Site, s: Feature, graph: GraphInput | None = None, weight: Feature | None = None
) -> Feature:
    if graph:
        site.require_kind(s, "edges", "s")
    site.require_permutation(s, "`softmax`", "make invariant logits, with `dot` or `norm`")
    if not graph:
        if weight:
            raise site.error("a `softmax` over channels takes no `weight`", "name the graph too", "weight")
        return apply_channel_softmax(site, s)
    if weight:
        site.require_kind(weight, "edges", "weight")
        if weight.type != site.group.invariants(1):
            reason = f"`softmax` needs one invariant (`{site.group.trivial}`) as weight, not `{weight.type}`"
            raise site.error(reason, "pass a function of the length, such as `envelope(d, cutoff)`", "weight")
    inputs = (s, weight) if weight else (s,)

    def lower(emit: Emitter) -> Value:
        indices = _prepare_receivers(emit, site, graph, s)
        for x in inputs:
            emit.check_same_size(graph.edges, x.domain)
        type = emit.get_type(graph.receivers, s.type.dim)
        largest = emit.query("find_largest_logits", *indices, *inputs, type=type, name="largest")
        sum_op, divide_op = _lower_softmax(s.type.dim, bool(weight))
        sums = emit.map(sum_op, largest, *inputs, indices=indices, name="sums")
        return emit.map(divide_op, largest, *inputs, sums, indices=indices)

    return site.feature(s.type, graph.edges, lower, *inputs, any_layout=True)


def _prepare_receivers(emit: Emitter, site: Site, graph: GraphInput, x: Feature) -> tuple[Value, ...]:
    """A bare edge index has as many nodes as the first argument on nodes."""
    domains = (feature.domain for feature in (x, *site.builder.features))
    nodes = next((d for d in domains if d.kind == "nodes" and d.origin in emit.arguments), None)
    return emit.prepare_graph(graph, nodes, is_exact=False)[1:]


@cache
def _lower_softmax(width: int, weighted: bool) -> tuple[RowwiseOp, RowwiseOp]:
    """Return the ops from (largest, logits, weight) to each node's sum, and from all four to the softmax."""
    inputs = (OperandSpec(width, 0), OperandSpec(width), *[OperandSpec(1)] * weighted)
    sums, output = StridedAccess(len(inputs), 0), StridedAccess(len(inputs) + 1, 0)
    weight = read(StridedAccess(2, 0, 0))

    def mask_padding(value: Expr, otherwise: float) -> Expr:
        # A select: a product with zero would propagate infinities, and have a derivative in the weight.
        return if_at_most(weight, 0, otherwise, value) if weighted else value

    term = apply("exp", mask_padding(read(StridedAccess(1, 0)) - read(StridedAccess(0, 0)), 0))
    term = term * mask_padding(weight, 0) if weighted else term
    quotient = mask_padding(term / mask_padding(read(sums), 1), 0)
    per_node = OperandSpec(width, 0)
    summation = create_op("softmax_sums", inputs, per_node, [make_loop(width, [(sums, term)])])
    division = create_op("softmax", (*inputs, per_node), width, [make_loop(width, [(output, quotient)])])
    return summation, division
