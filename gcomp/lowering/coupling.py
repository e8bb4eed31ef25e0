"""Clebsch-Gordan products of O(3) features, and the point convolution that is made of them."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import sqrt
from typing import NamedTuple, cast

import numpy as np

from gcomp.algebra.expression import ZERO, Expr, StridedAccess, add_all, combine, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, make_loop, varies_by_lane
from gcomp.lowering.layout import access_ir_mul, select_channels
from gcomp.lowering.radial import Projected
from gcomp.symbolic.o3 import Irrep, clebsch_gordan
from gcomp.symbolic.types import FeatureType

# The two indices of a map over edges.
SENDERS, RECEIVERS = 0, 1
# The operand index of a point convolution's output
POINT_CONV_OUTPUT = 4


def irrep_of(type: FeatureType, summand: int) -> Irrep:
    return cast(Irrep, type.summands[summand].representation)


def lower_path(
    lanes: int,
    x: Sequence[StridedAccess],
    y: Sequence[StridedAccess],
    out: Sequence[StridedAccess],
    weight: Expr,
    scale: float,
    coupling: np.ndarray | None = None,
) -> VectorLoop:
    """`out[k] += scale * weight * sum of coupling[i, j, k] x[i] y[j]`, by default with O(3)'s coupling.

    The coefficients meet an operand that all lanes share, if there is one, so that a schedule can form
    that matrix once a row. The weight multiplies whichever side of it has fewer components.
    """
    if coupling is None:
        coupling = clebsch_gordan(len(x) // 2, len(y) // 2, len(out) // 2)
    coefficients = scale * coupling
    if varies_by_lane(y[0]) and not varies_by_lane(x[0]):
        x, y, coefficients = y, x, coefficients.swapaxes(0, 1)
    weight_first = varies_by_lane(x[0]) and len(x) <= len(out)
    inputs = [weight * read(slot) if weight_first else read(slot) for slot in x]
    values = []
    for matrix in coefficients.transpose(2, 0, 1).tolist():
        entries = (combine(zip(row, map(read, y))) for row in matrix)
        value = add_all(entry * factor for entry, factor in zip(entries, inputs) if entry is not ZERO)
        values.append(value if weight_first else weight * value)
    return make_loop(lanes, zip(out, values))


class Path(NamedTuple):
    """Summand `x` times summand `y` goes into summand `out`, from that summand's `channel` on."""

    x: int
    y: int
    out: int
    channel: int


class WeightedPath(NamedTuple):
    """The arguments of `lower_path` for one path of a point convolution, except its weights."""

    lanes: int
    x: Sequence[StridedAccess]
    y: Sequence[StridedAccess]
    out: Sequence[StridedAccess]
    scale: float
    coupling: np.ndarray | None = None


def list_point_conv_paths(
    x: FeatureType, y: FeatureType, keep: FeatureType
) -> tuple[FeatureType, list[Path]]:
    """The output type, sorted and merged by irrep, and the paths by summand of x, of y, and degree."""
    kinds = {representation for _, representation in keep.summands}
    channels: Counter[Irrep] = Counter()
    found = []
    for i, (multiplicity, _) in enumerate(x.summands):
        for j in range(len(y.summands)):
            for irrep in irrep_of(x, i) * irrep_of(y, j):
                if irrep in kinds:
                    found.append((i, j, irrep, channels[irrep]))
                    channels[irrep] += multiplicity
    order = sorted(channels)
    output = FeatureType.of((channels[irrep], irrep) for irrep in order)
    return output, [Path(i, j, order.index(irrep), channel) for i, j, irrep, channel in found]


def count_point_conv_weights(x: FeatureType, y: FeatureType, keep: FeatureType) -> int:
    """The weights of one edge. They count by path, field of y, and channel of x."""
    paths = list_point_conv_paths(x, y, keep)[1]
    return sum(x.summands[path.x].multiplicity * y.summands[path.y].multiplicity for path in paths)


def lower_point_conv(x: FeatureType, y: FeatureType, keep: FeatureType, depth: int) -> RowwiseOp:
    """From (x, y, radial, weight) to the sum of each node's messages.

    With inputs and weights of variance one, so has each message.
    """
    output, paths = list_point_conv_paths(x, y, keep)
    weighted_paths = []
    for path in paths:
        lanes, field_count = x.summands[path.x].multiplicity, y.summands[path.y].multiplicity
        inputs = access_ir_mul(0, x, path.x)
        summand = access_ir_mul(POINT_CONV_OUTPUT, output, path.out)
        outputs = select_channels(summand, path.channel, int(lanes > 1))
        scale = sqrt(len(outputs) / (field_count * depth))
        for field in range(field_count):
            harmonics = select_channels(access_ir_mul(1, y, path.y), field, 0)
            weighted_paths.append(WeightedPath(lanes, inputs, harmonics, outputs, scale))
    return lower_weighted_paths(x.dim, y.dim, output.dim, depth, weighted_paths)


def lower_weighted_paths(
    x_width: int, y_width: int, output_width: int, depth: int, paths: Sequence[WeightedPath]
) -> RowwiseOp:
    """Return the point convolution with these `paths`. Each takes the next columns of the weight matrix."""
    *columns, column_count = accumulate((path.lanes for path in paths), initial=0)
    radial = Projected(depth, column_count)
    loops = tuple(
        lower_path(lanes, x, y, out, radial.weight(2, column), scale, coupling)
        for (lanes, x, y, out, scale, coupling), column in zip(paths, columns)
    )
    inputs = (OperandSpec(x_width, SENDERS), OperandSpec(y_width), *radial.tensors)
    return RowwiseOp("point_conv", inputs, (OperandSpec(output_width, RECEIVERS),), loops, index_count=2)
