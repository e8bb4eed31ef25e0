"""`layer_norm`: in each row, all fields of one representation are normalised together.

torch's `layer_norm` is not used: its third derivatives and its nested forward ones are wrong.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from gcomp.algebra.expression import ZERO, Expr, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.layers.framework import norms
from gcomp.layers.framework.arguments import Length
from gcomp.layers.framework.emitter import Emitter
from gcomp.layers.framework.norms import NormConfig, read_column
from gcomp.layers.framework.registry import layer
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Feature
from gcomp.lowering.layout import Layout
from gcomp.program.ir import Value
from gcomp.support.limits import NORM_EPSILON
from gcomp.symbolic.types import FeatureType, Representation


@layer("layer_norm", aliases=("ln", "LayerNorm", "rms_norm", "FieldNorm"))
def layer_norm(site: Site, x: Feature, eps: Length = NORM_EPSILON, affine: bool = True) -> Feature:
    weights = norms.declare_affine_weights(site, config := NormConfig(x.type, eps, affine))

    def lower(emit: Emitter) -> Value:
        type, wide, parameters = x.type, emit.upcast(x), list(map(emit.upcast, weights))
        has_means = norms.count_centred(type)
        means = [emit.map(_lower_means(type), emit.stop_gradient(wide), name="samples")] if has_means else []
        moments = emit.map(_lower_moments(type), wide, *means)
        scales = emit.map(_lower_scales(config), moments, *means, name="scales")
        return emit.downcast(
            emit.map(_lower_normalize(config, emit.get_layout(x)), wide, scales, *parameters)
        )

    return site.feature(x.type, x.domain, lower, x, any_layout=True)


class _Statistics(NamedTuple):
    """The statistics of one representation, which has `size` values in a row.

    The other fields are columns: of its variance and, if it is centred, of its mean and of its mean's sample.
    """

    size: int
    variance: int
    mean: int | None
    sample: int


@cache
def _assign_statistics(type: FeatureType) -> dict[Representation, _Statistics]:
    representations = list(dict.fromkeys(rep for _, rep in type.summands))
    statistics, centred = {}, 0
    for column, rep in enumerate(representations):
        size = sum(summand.dim for summand in type.summands if summand.representation == rep)
        mean = len(representations) + centred if rep.is_permutation else None
        statistics[rep] = _Statistics(size, column, mean, centred)
        centred += rep.is_permutation
    return statistics


def _get_operand_specs(type: FeatureType) -> tuple[OperandSpec, list[OperandSpec]]:
    """Return the operand of the statistics and, if any representation is centred, that of the samples."""
    centred = sum(rep.is_permutation for rep in _assign_statistics(type))
    return OperandSpec(len(_assign_statistics(type)) + centred), [OperandSpec(centred)] * bool(centred)


def _iter_summands(type: FeatureType) -> Iterator[tuple[int, Expr, _Statistics]]:
    """Yield each summand's width, a read with one lane for each of its columns, and its statistics."""
    for summand, offset in zip(type.summands, type.offsets):
        yield summand.dim, read_column(0, offset), _assign_statistics(type)[summand.representation]


def _access_scalar(operand: int, column: int) -> StridedAccess:
    return StridedAccess(operand, column, 0)


@cache
def _lower_means(type: FeatureType) -> RowwiseOp:
    loops = tuple(
        make_loop(lanes, [(_access_scalar(1, stats.sample), value / stats.size)])
        for lanes, value, stats in _iter_summands(type)
        if stats.mean is not None
    )
    return RowwiseOp("layer_means", (OperandSpec(type.dim),), tuple(_get_operand_specs(type)[1]), loops)


@cache
def _lower_moments(type: FeatureType) -> RowwiseOp:
    """From (x, samples) to the sums of the squared distances, and of the distances."""
    (statistics, samples), loops = _get_operand_specs(type), []
    output = 1 + len(samples)
    for lanes, value, stats in _iter_summands(type):
        distance = value if stats.mean is None else value - read(_access_scalar(1, stats.sample))
        writes = [] if stats.mean is None else [(_access_scalar(output, stats.mean), distance)]
        square = _access_scalar(output, stats.variance), distance * distance
        loops.append(make_loop(lanes, [square, *writes]))
    return RowwiseOp("layer_moments", (OperandSpec(type.dim), *samples), (statistics,), tuple(loops))


@cache
def _lower_scales(config: NormConfig) -> RowwiseOp:
    """From (moments, samples) to the inverse deviations and the means."""
    (statistics, samples), writes = _get_operand_specs(config.type), []
    output = 1 + len(samples)
    for stats in _assign_statistics(config.type).values():
        variance = read(_access_scalar(0, stats.variance)) / stats.size
        if stats.mean is not None:
            shift = read(_access_scalar(0, stats.mean)) / stats.size
            variance -= shift * shift
            writes.append((_access_scalar(output, stats.mean), read(_access_scalar(1, stats.sample)) + shift))
        writes.append((_access_scalar(output, stats.variance), config.compute_inverse_deviation(variance)))
    return RowwiseOp("layer_scales", (statistics, *samples), (statistics,), (make_loop(1, writes),))


@cache
def _lower_normalize(config: NormConfig, layout: Layout) -> RowwiseOp:
    type = config.type
    inputs, loops = (OperandSpec(type.dim), _get_operand_specs(type)[0], *config.weight_specs), []
    for fields, summand in zip(norms.iter_summands(config, layout), type.summands):
        stats = _assign_statistics(type)[summand.representation]
        mean = ZERO if stats.mean is None else read(_access_scalar(1, stats.mean))
        weight, bias = fields.read_weights(2)
        scale = weight * read(_access_scalar(1, stats.variance))
        values = ((read(access) - mean) * scale + bias for access in fields.components)
        loops.append(make_loop(fields.lanes, zip(fields.access_columns(len(inputs)), values)))
    return RowwiseOp("layer_norm", inputs, (OperandSpec(type.dim),), tuple(loops))
