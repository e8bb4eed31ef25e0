"""`batch_norm`: each field is normalised over all rows and all its components."""

from functools import cache, partial

from gcomp.algebra.expression import ZERO, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.layers.framework import norms
from gcomp.layers.framework.arguments import Length
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.fields import count_fields
from gcomp.layers.framework.norms import NormConfig, count_centred, read_column
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import Layout
from gcomp.program.ir import TensorType, Type, Value
from gcomp.support.limits import NORM_EPSILON


@layer("batch_norm", aliases=("bn", "BatchNorm2d", "BatchNorm1d", "InnerBatchNorm"))
def batch_norm(site: Site, x: Feature, eps: Length = NORM_EPSILON, affine: bool = True) -> Feature:
    type, fields, centred = x.type, count_fields(x.type), count_centred(x.type)
    weights = norms.declare_affine_weights(site, config := NormConfig(type, eps, affine))
    site.weight("running_mean", centred, deviation=0, trained=False)
    site.weight("running_var", fields, mean=1, deviation=0, trained=False).epsilon = eps
    # A directly preceding bias only shifts the mean, so it is folded into the statistics.
    source, offset = (x.bias.unbiased, [x.bias.weight]) if x.bias and centred == fields else (x, [])

    def lower(emit: Emitter) -> Value:
        form = (config, emit.get_layout(source), bool(offset))
        module, parameters = emit.get_attribute(*site.path), list(map(emit.upcast, weights + offset))
        uses_batch = emit.query("uses_batch_statistics", module)
        *statistics, row_count = _emit_moments(emit, module, source)
        operands = [*statistics, *parameters]
        measured, tracked = emit.add_kernel(lower_batch_coefficients(*form), operands, name="affine")
        arguments = module, tracked, row_count
        emit.add_extern("update_running_statistics", *arguments, outputs={}, kind="effect", guard=uses_batch)
        running = [
            emit.query("get_running_statistic", module, name, type=TensorType((count,)), name=name)
            for name, count in {"running_var": fields, "running_mean": centred}.items()
            if count
        ]
        from_running = emit.map(lower_running_coefficients(*form), *running, *parameters, name="affine")
        coefficients = emit.select(uses_batch, measured, from_running)
        return emit.map(norms.lower_normalize(type.dim, "shared"), source, emit.downcast(coefficients))

    return site.feature(type, x.domain, lower, source, any_layout=True)


def _emit_moments(emit: Emitter, module: Value, x: Feature) -> tuple[Value, ...]:
    """Return the moments, the sample and the row count of the batch, which may span several processes, and an
    integer that is zero if the batch is empty."""
    (sum_rows, sum_moments), wide = norms.lower_statistics(x.type.dim, "shared"), emit.upcast(x)
    row_count, is_synchronized = emit.get_row_count(x.domain), emit.query("is_synchronized", module)
    sizes = row_count, 2 if any(rep.is_trivial for _, rep in x.type.summands) else 1
    totals = emit.map(sum_rows, emit.stop_gradient(wide), name="totals")
    local = (
        totals,
        emit.query(
            "count_batch_rows", emit.upcast(emit.reference), *sizes, type=TensorType((1,)), name="count"
        ),
    )
    types: dict[str, Type] = {"totals": totals.type, "count": local[1].type, "rows": row_count.type}
    shared = emit.add_extern("reduce_totals", module, totals, *sizes, outputs=types, kind="autograd")
    totals, count, row_count = map(partial(emit.select, is_synchronized), shared, (*local, row_count))
    sample = emit.map(norms.lower_mean(x.type.dim, "shared"), totals, count, name="sample")
    moments = emit.map(sum_moments, wide, sample, name="moments")
    shared_moments = emit.call("reduce_moments", module, moments, type=moments.type, name="moments")
    return emit.select(is_synchronized, shared_moments, moments), sample, count, row_count


def _get_shared_specs(*widths: int) -> tuple[OperandSpec, ...]:
    return tuple(OperandSpec(width, "shared") for width in widths if width)


def _get_weight_specs(config: NormConfig, has_offset: bool) -> tuple[OperandSpec, ...]:
    return config.weight_specs + _get_shared_specs(count_fields(config.type) * has_offset)


@cache
def lower_batch_coefficients(config: NormConfig, layout: Layout, has_offset: bool) -> RowwiseOp:
    """From (moments, sample, rows, weight, bias, offset) to the coefficients and the tracked statistics.

    Those are the means of the centred fields, followed by the unbiased variances of all fields.
    """
    type = config.type
    inputs = _get_shared_specs(2 * type.dim, type.dim, 1) + _get_weight_specs(config, has_offset)
    rows = read(StridedAccess(2, 0, 0))
    tracked, centred, loops = len(inputs) + 1, count_centred(type), []
    for fields in norms.iter_summands(config, layout):
        mean, variance = fields.compute_statistics(0, 1, rows)
        writes = fields.list_coefficient_writes(mean, variance, 3, len(inputs))
        if fields.centred is not None:
            count = rows * len(fields.components)
            variance *= count / (count - 1)
            offset = read_column(len(inputs) - 1, fields.first) if has_offset else ZERO
            writes.append((StridedAccess(tracked, fields.centred), mean + offset))
        writes.append((StridedAccess(tracked, centred + fields.first), variance))
        loops.append(make_loop(fields.lanes, writes))
    outputs = _get_shared_specs(3 * type.dim, centred + count_fields(type))
    return RowwiseOp("statistics", inputs, outputs, tuple(loops))


@cache
def lower_running_coefficients(config: NormConfig, layout: Layout, has_offset: bool) -> RowwiseOp:
    """From (variances, means, weight, bias, offset) to the coefficients."""
    type = config.type
    statistics, loops = _get_shared_specs(count_fields(type), count_centred(type)), []
    inputs = statistics + _get_weight_specs(config, has_offset)
    for fields in norms.iter_summands(config, layout):
        mean = ZERO if fields.centred is None else read_column(1, fields.centred)
        mean -= read_column(len(inputs) - 1, fields.first) if has_offset else ZERO
        variance = read_column(0, fields.first)
        writes = fields.list_coefficient_writes(mean, variance, len(statistics), len(inputs))
        loops.append(make_loop(fields.lanes, writes))
    return RowwiseOp("coefficients", inputs, _get_shared_specs(3 * type.dim), tuple(loops))
