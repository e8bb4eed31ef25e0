"""`instance_norm` and `group_norm`: each field, or each group of fields, is normalised over an image's pixels
or a graph's nodes."""

from functools import cache

from gcomp.algebra.expression import StridedAccess, add_all, read
from gcomp.algebra.rowwise import OperandSpec, RowAccess, RowwiseOp, make_loop
from gcomp.layers.framework import norms
from gcomp.layers.framework.arguments import Length, Width
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.instances import index_instances
from gcomp.layers.framework.norms import NormConfig
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature, GraphInput, Grid
from gcomp.layers.global_pool import get_instance_domain
from gcomp.lowering.layout import Layout, select_channels
from gcomp.lowering.operations import create_op
from gcomp.program.ir import Value
from gcomp.support.limits import NORM_EPSILON
from gcomp.symbolic.types import FeatureType, Summand


@layer("instance_norm", aliases=("InstanceNorm2d", "InstanceNorm3d", "graph_norm"))
def instance_norm(
    site: Site, x: Feature, graph: GraphInput | None = None, eps: Length = NORM_EPSILON, affine: bool = True
) -> Feature:
    get_instance_domain(site, x, graph, "g")
    return _normalize_instances(site, x, graph, NormConfig(x.type, eps, affine), None)


@layer("group_norm", aliases=("GroupNorm", "gn"))
def group_norm(
    site: Site,
    x: Feature,
    groups: Width,
    graph: GraphInput | None = None,
    eps: Length = NORM_EPSILON,
    affine: bool = True,
) -> Feature:
    site.require_equal_groups(x.type, groups, "groups")
    return _normalize_instances(site, x, graph, NormConfig(x.type, eps, affine), groups)


def _normalize_instances(
    site: Site, x: Feature, graph: GraphInput | None, config: NormConfig, groups: int | None
) -> Feature:
    """With neither a grid nor a `graph`, each row is an instance."""
    instances = get_instance_domain(site, x, graph, "g") if graph or isinstance(x.domain, Grid) else x.domain
    weights, width = norms.declare_affine_weights(site, config), x.type.dim

    def lower(emit: Emitter) -> Value:
        wide, parameters, layout = emit.upcast(x), list(map(emit.upcast, weights)), emit.get_layout(x)
        index = index_instances(emit, x.domain, graph)
        access: RowAccess = 0 if index.inner else "row"

        def average_groups(sums: Value, part_count: int) -> Value:
            operations = _lower_group_means(x.type.summands * part_count, layout, groups) if groups else ()
            for operation in operations:
                sums = emit.map(operation, sums, name="group_means")
            return sums

        sum_rows, sum_moments = norms.lower_statistics(width, access)
        sample, type = emit.stop_gradient(wide), emit.get_type(instances, 1)
        if graph:
            totals = emit.map(sum_rows, sample, indices=index.inner)
            counts = emit.query("count_segment_rows", totals, *index.inner, type=type, name="counts")
            sample = emit.map(norms.lower_mean(width, "row"), totals, counts, name="sample")
        elif isinstance(x.domain, Grid):
            batch_size, *sides = shape = emit.get_shape(x.domain)
            sample_type = emit.get_type(instances, width)
            sample = emit.query("estimate_image_means", wide, shape, type=sample_type, name="sample")
            counts = emit.query("fill_column", sample, batch_size, tuple(sides), type=type, name="counts")
        else:
            row_count = emit.get_row_count(x.domain)
            counts = emit.query("fill_column", sample, row_count, (1,), type=type, name="counts")
        sample = average_groups(sample, 1)
        moments = emit.map(sum_moments, wide, index.spread_to_lines(emit, sample), indices=index.inner)
        operands = average_groups(index.reduce_lines(emit, moments), 2), sample, counts, *parameters
        coefficients = index.spread_to_lines(emit, emit.map(_lower_coefficients(config, layout), *operands))
        normalize = norms.lower_normalize(width, access)
        return emit.downcast(emit.map(normalize, wide, coefficients, indices=index.inner))

    return site.feature(x.type, x.domain, lower, x, any_layout=True)


@cache
def _lower_group_means(
    summands: tuple[Summand, ...], layout: Layout, groups: int
) -> tuple[RowwiseOp, RowwiseOp]:
    """Return two operations that in sequence replace each column by the mean of its group's columns."""
    type, reductions, expansions = FeatureType(summands), [], []
    for index, summand in enumerate(summands):
        size, components = summand.multiplicity // groups, layout(0, type, index)
        # The lanes span the groups or the fields of one group, whichever gives less code.
        if size <= groups:
            columns = [a for field in range(size) for a in select_channels(components, field, size)]
            parts = [(groups, columns, StridedAccess(1, index * groups))]
        else:
            parts = [
                (size, select_channels(components, n * size, 1), StridedAccess(1, index * groups + n, 0))
                for n in range(groups)
            ]
        for lanes, columns, mean in parts:
            reductions.append(
                make_loop(lanes, [(mean, add_all(map(read, columns)) * (groups / summand.dim))])
            )
            value = read(mean._replace(tensor=0))
            expansions.append(make_loop(lanes, ((column._replace(tensor=1), value) for column in columns)))
    count = groups * len(summands)
    return (
        create_op("group_means", [type.dim], count, reductions),
        create_op("spread", [count], type.dim, expansions),
    )


@cache
def _lower_coefficients(config: NormConfig, layout: Layout) -> RowwiseOp:
    """For each instance, from (moments, sample, rows, weight, bias) to the coefficients."""
    width = config.type.dim
    inputs = (OperandSpec(2 * width), OperandSpec(width), OperandSpec(1), *config.weight_specs)
    rows, loops = read(StridedAccess(2, 0, 0)), []
    for fields in norms.iter_summands(config, layout):
        writes = fields.list_coefficient_writes(*fields.compute_statistics(0, 1, rows), 3, len(inputs))
        loops.append(make_loop(fields.lanes, writes))
    return create_op("instance_statistics", inputs, 3 * width, loops)
