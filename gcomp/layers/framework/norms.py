"""Shared by the normalisation layers.

A field of a permutation representation is centred and has a bias. Any other is only scaled.

Moments are taken about the `sample`: the mean, without a gradient. About a distant value the variance would
cancel, and about the differentiable mean the gradient would need one more pass over the rows.

In `batch_norm` and `instance_norm` the passes over the rows treat all columns alike. Work that differs by
field runs on the statistics between those passes.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from gcomp.algebra.expression import ONE, ZERO, Expr, StridedAccess, add_all, apply, read
from gcomp.algebra.rowwise import OperandSpec, RowAccess, RowwiseOp, make_loop
from gcomp.layers.framework.fields import count_fields, enumerate_summands
from gcomp.layers.framework.site import Site
from gcomp.layers.framework.values import Weight
from gcomp.lowering.layout import Layout
from gcomp.lowering.operations import create_op
from gcomp.symbolic.types import FeatureType


def count_centred(type: FeatureType) -> int:
    return sum(fields for fields, rep in type.summands if rep.is_permutation)


class NormConfig(NamedTuple):
    """`epsilon` is added to each variance. Without `is_affine`, the layer has no weight and no bias."""

    type: FeatureType
    epsilon: float
    is_affine: bool

    @property
    def weight_specs(self) -> tuple[OperandSpec, ...]:
        counts = (count_fields(self.type), count_centred(self.type)) if self.is_affine else ()
        return tuple(OperandSpec(count, "shared") for count in counts if count)

    def compute_inverse_deviation(self, variance: Expr) -> Expr:
        return apply("reciprocal", apply("sqrt", variance + self.epsilon))


def declare_affine_weights(site: Site, config: NormConfig) -> list[Weight]:
    entries = zip(("weight", "bias"), (1, 0), config.weight_specs)
    return [site.weight(name, spec.width, mean=value, deviation=0) for name, value, spec in entries]


@cache
def lower_mean(width: int, access: RowAccess) -> RowwiseOp:
    """From (sums, row count)."""
    loop = make_loop(width, [(StridedAccess(2, 0), read_column(0, 0) / read(StridedAccess(1, 0, 0)))])
    specs = OperandSpec(width, access), OperandSpec(1, access)
    return RowwiseOp("mean", specs, specs[:1], (loop,))


def read_column(operand: int, column: int) -> Expr:
    return read(StridedAccess(operand, column))


class SummandFields(NamedTuple):
    """One summand, with its `components` in a row of `width`.

    `first` is the index of its first field. `centred` is that index among the centred fields, or None.
    """

    lanes: int
    components: list[StridedAccess]
    width: int
    first: int
    centred: int | None
    config: NormConfig

    def access_columns(self, operand: int, part: int = 0) -> list[StridedAccess]:
        """Access the components in row `part` of an operand that concatenates several rows."""
        start = part * self.width
        return [StridedAccess(operand, start + offset, stride) for _, offset, stride in self.components]

    def compute_statistics(self, moments: int, sample: int, rows: Expr) -> tuple[Expr, Expr]:
        """Return the mean and the variance, from the operands at the indices `moments` and `sample`."""
        shifts, squares = ([read(a) / rows for a in self.access_columns(moments, part)] for part in (0, 1))
        means = [read(access) + shift for access, shift in zip(self.access_columns(sample), shifts)]
        mean = ZERO if self.centred is None else add_all(means) / len(means)
        variances = (q - s * s + (m - mean) * (m - mean) for q, s, m in zip(squares, shifts, means))
        return mean, add_all(variances) / len(means)

    def read_weights(self, weight: int) -> tuple[Expr, Expr]:
        """Return the weight and the bias, from the operands `weight` and `weight + 1`."""
        if not self.config.is_affine:
            return ONE, ZERO
        bias = ZERO if self.centred is None else read_column(weight + 1, self.centred)
        return read_column(weight, self.first), bias

    def list_coefficient_writes(
        self, mean: Expr, variance: Expr, weight: int, output: int
    ) -> list[tuple[StridedAccess, Expr]]:
        """Return the writes of each column's centre, scale and shift. The bias is operand `weight + 1`."""
        factor, shift = self.read_weights(weight)
        parts = enumerate((mean, factor * self.config.compute_inverse_deviation(variance), shift))
        return [(access, value) for part, value in parts for access in self.access_columns(output, part)]


def iter_summands(config: NormConfig, layout: Layout) -> Iterator[SummandFields]:
    type, centred = config.type, 0
    for index, first, (lanes, rep) in enumerate_summands(type):
        first_centred = centred if rep.is_permutation else None
        yield SummandFields(lanes, layout(0, type, index), type.dim, first, first_centred, config)
        centred += lanes * rep.is_permutation


def lower_statistics(width: int, access: RowAccess) -> tuple[RowwiseOp, RowwiseOp]:
    """Return the two passes that precede the coefficients: the sums, and the moments."""
    return _lower_sums(width, access), _lower_moments(width, access)


@cache
def _lower_sums(width: int, access: RowAccess) -> RowwiseOp:
    loop = make_loop(width, [(StridedAccess(1, 0), read_column(0, 0))])
    return create_op("sums", [width], OperandSpec(width, access), [loop])


@cache
def _lower_moments(width: int, access: RowAccess) -> RowwiseOp:
    """From (x, sample) to the sums of each column's distances from the sample, and of their squares."""
    distance = read_column(0, 0) - read_column(1, 0)
    sums = make_loop(width, [(StridedAccess(2, 0), distance), (StridedAccess(2, width), distance * distance)])
    return create_op("moments", (width, OperandSpec(width, access)), OperandSpec(2 * width, access), [sums])


@cache
def lower_normalize(width: int, access: RowAccess) -> RowwiseOp:
    """From (x, coefficients) to `(x - centre) * scale + shift`."""
    value = (read_column(0, 0) - read_column(1, 0)) * read_column(1, width) + read_column(1, 2 * width)
    loop = make_loop(width, [(StridedAccess(2, 0), value)])
    return create_op("normalize", (width, OperandSpec(3 * width, access)), width, [loop])
