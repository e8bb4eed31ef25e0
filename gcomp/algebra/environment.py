"""Reassociates the operations of an Allegro layer, so that most of their work runs once for each node."""

from functools import cache
from typing import NamedTuple

from gcomp.algebra.expression import ONE, Expr, MatmulAccess, StridedAccess, add_all, read, substitute, walk
from gcomp.algebra.linearity import is_linear
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, make_loop, varies_by_lane


class WeightedTerm(NamedTuple):
    """`destination += factor * weight`, where `factor` is equal on all lanes."""

    lanes: int
    destination: StridedAccess
    factor: Expr
    weight: MatmulAccess


@cache
def list_weighted_terms(op: RowwiseOp) -> list[WeightedTerm]:
    """Return the terms of `op` if it multiplies a basis, such as the harmonics, by weights that are matrix
    products of one whole row. Otherwise return no term."""
    terms = []
    for loop in op.loops:
        weights = list(filter(varies_by_lane, loop.reads))
        if len(weights) != 1 or not isinstance(weight := weights[0], MatmulAccess):
            return []
        if any(weight.rows in access.tensors for access in loop.reads if access != weight):
            return []
        factors = substitute((w.value for w in loop.writes), lambda a: ONE if varies_by_lane(a) else read(a))
        for (destination, _), factor in zip(loop.writes, factors):
            if not (isinstance(destination, StridedAccess) and destination.stride == 1):
                return []
            terms.append(WeightedTerm(loop.lanes, destination, factor, weight))
    rows = {(term.weight.rows, term.weight.depth) for term in terms}
    has_basis = any(expr.op == "read" for expr in walk(term.factor for term in terms))
    if len(rows) != 1 or not has_basis or op.index_count or [spec.access for spec in op.outputs] != ["row"]:
        return []
    number, depth = rows.pop()
    return terms if op.inputs[number].width == depth and is_linear(op, (number,)) else []


@cache
def split_into_moments(op: RowwiseOp) -> tuple[RowwiseOp, RowwiseOp]:
    """Split the sum of `op` over each segment of an index. `op` has weighted terms.

    The first result sums the row times each factor: the moments. The second takes them in place of the row,
    and multiplies them by the matrix. Both keep the numbering of the inputs of `op`.
    """
    terms, output = list_weighted_terms(op), len(op.inputs)
    number, depth = terms[0].weight.rows, terms[0].weight.depth
    starts = {factor: n * depth for n, factor in enumerate(dict.fromkeys(term.factor for term in terms))}
    row, width = read(StridedAccess(number, 0)), len(starts) * depth
    sums = (make_loop(depth, [(StridedAccess(output, start), x * row)]) for x, start in starts.items())
    projections = (
        make_loop(lanes, [(destination, read(weight._replace(start=starts[factor])))])
        for lanes, destination, factor, weight in terms
    )
    inputs = tuple(OperandSpec(width) if n == number else spec for n, spec in enumerate(op.inputs))
    return (
        RowwiseOp("moments", op.inputs, (OperandSpec(width, 0),), tuple(sums), 1),
        RowwiseOp("moment_projection", inputs, op.outputs, tuple(projections)),
    )


@cache
def is_channelwise(op: RowwiseOp, channel_count: int) -> bool:
    """Whether columns interact only if they are equal modulo `channel_count`."""

    def keeps_channels(loop: VectorLoop) -> bool:
        return loop.lanes % channel_count == 0 and all(
            isinstance(a, StridedAccess)
            and (op.tensors[a.tensor].access == "shared" or (a.stride, a.offset % channel_count) == (1, 0))
            for a in loop.accesses
        )

    return all(map(keeps_channels, op.loops))


def create_contraction(width: int, channel_count: int) -> RowwiseOp:
    """From (x, indexed coefficients) to the sum of their products in each channel."""
    starts = range(0, width, channel_count)
    value = add_all(read(StridedAccess(0, n)) * read(StridedAccess(1, n)) for n in starts)
    loop = make_loop(channel_count, [(StridedAccess(2, 0), value)])
    inputs = OperandSpec(width), OperandSpec(width, 0)
    return RowwiseOp("contraction", inputs, (OperandSpec(channel_count),), (loop,), 1)


@cache
def split_contraction(op: RowwiseOp) -> tuple[RowwiseOp, RowwiseOp]:
    """Return `create_contraction` of the result of `op`, whose weighted terms have a lane for each channel.

    The first result computes the weights. The second takes the inputs of `op`, the weights and the
    coefficients. So all contractions share the matrix products, and the result of `op` is never stored.
    """
    terms, count = list_weighted_terms(op), len(op.inputs)
    lanes = terms[0].lanes
    starts = {weight: n * lanes for n, weight in enumerate(dict.fromkeys(term.weight for term in terms))}
    products = (make_loop(lanes, [(StridedAccess(count, start), read(x))]) for x, start in starts.items())
    value = add_all(
        read(StridedAccess(count, start))
        * add_all(t.factor * read(t.destination._replace(tensor=count + 1)) for t in terms if t.weight == x)
        for x, start in starts.items()
    )
    weights, loop = OperandSpec(len(starts) * lanes), make_loop(lanes, [(StridedAccess(count + 2, 0), value)])
    inputs = *op.inputs, weights, OperandSpec(op.outputs[0].width, 0)
    return (
        RowwiseOp("linear", op.inputs, (weights,), tuple(products)),
        RowwiseOp("contraction", inputs, (OperandSpec(lanes),), (loop,), 1),
    )


def create_ones(operand_width: int, width: int) -> RowwiseOp:
    """The operand only gives the dtype and the row count."""
    loop = make_loop(width, [(StridedAccess(1, 0), ONE)])
    return RowwiseOp("ones", (OperandSpec(operand_width),), (OperandSpec(width),), (loop,))
