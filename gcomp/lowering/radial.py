"""The weights of a point convolution: projected from radial features, or interpolated in a table."""

from dataclasses import replace
from functools import cache, reduce
from math import comb, prod
from operator import mul
from typing import NamedTuple

from gcomp.algebra.expression import (
    Expr,
    MatmulAccess,
    MemoryAccess,
    StridedAccess,
    add_all,
    if_at_most,
    read,
)
from gcomp.algebra.rewrites import substitute_reads
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop

# A weight is the polynomial through this many knots. With six, an accurate table is small
# enough for the cache.
STENCIL = 6
KNOTS = 512
# A network of the species has knots for each pair of them. A call that would need more rows is exact.
MAX_TABLE_ROWS = 2**15
# The largest interpolation error of a table, relative to the root mean square of the radial network
TOLERANCE = 1e-3
# Lagrange's remainder is at most this times the sixth difference, even between the outermost knots.
LAGRANGE_REMAINDER = 0.0235


class Projected(NamedTuple):
    """The product of each row's `depth` radial features and a `[depth, columns]` matrix."""

    depth: int
    columns: int

    @property
    def tensors(self) -> tuple[OperandSpec, ...]:
        return OperandSpec(self.depth), OperandSpec(self.depth * self.columns, "shared")

    def weight(self, first_operand: int, column: int) -> Expr:
        return read(MatmulAccess(first_operand, 0, self.depth, first_operand + 1, column, self.columns))

    def table(self) -> RowwiseOp:
        """Return the operation that stores all the weights of each row."""
        product = make_loop(self.columns, [(StridedAccess(2, 0), self.weight(0, 0))])
        return RowwiseOp("radial_table", self.tensors, (OperandSpec(self.columns),), (product,))


@cache
def lower_lagrange_weights(cutoff: float | None, density: float | None) -> RowwiseOp:
    """From (length, first knot) to Lagrange's weights, where knot n lies at `n / density`. If `density` is
    None, it is a third operand. From `cutoff` on, if it is given, the last knot has the weight 1."""
    length, first, density_operand = (read(StridedAccess(operand, 0, 0)) for operand in range(3))
    inputs = (OperandSpec(1), OperandSpec(1), OperandSpec(1, "shared"))[: 2 if density else 3]
    position = length * (density or density_operand) - first
    position = if_at_most(cutoff, length, STENCIL - 1, position) if cutoff else position
    writes = []
    for knot in range(STENCIL):
        others = [other for other in range(STENCIL) if other != knot]
        numerator = reduce(mul, (position - other for other in others))
        denominator = prod(knot - other for other in others)
        writes.append((StridedAccess(len(inputs), knot, 0), numerator / denominator))
    return RowwiseOp("lagrange_weights", inputs, (OperandSpec(STENCIL),), (make_loop(1, writes),))


@cache
def lower_error_estimate(width: int) -> RowwiseOp:
    """From a network's values at `STENCIL + 1` consecutive knots to two sums over its `width` channels: the
    squared interpolation error between those knots, and the squared value at the first."""
    values = [read(StridedAccess(0, knot * width)) for knot in range(STENCIL + 1)]
    difference = add_all((-1) ** knot * comb(STENCIL, knot) * x for knot, x in enumerate(values))
    terms = (LAGRANGE_REMAINDER * difference, values[0])
    loop = make_loop(width, [(StridedAccess(1, column, 0), x * x) for column, x in enumerate(terms)])
    return RowwiseOp("table_error", (OperandSpec(width, 0, STENCIL + 1),), (OperandSpec(2),), (loop,), 1)


@cache
def tabulate_convolution(conv: RowwiseOp, radial: int) -> tuple[RowwiseOp, RowwiseOp, int]:
    """Replace the products of operand `radial` and a matrix by interpolation in a table.

    Returns the new convolution, the operation that computes the table from the network's values at the knots
    and the matrix, and the matrix's operand index. The table replaces the matrix, and Lagrange's weights
    replace `radial`.
    """
    product = next(read for loop in conv.loops for read in loop.reads if isinstance(read, MatmulAccess))
    table, column_count = product.matrix, product.pitch

    def interpolate(access: MemoryAccess) -> Expr:
        if not isinstance(access, MatmulAccess):
            return read(access)
        rows = (StridedAccess(table, knot * column_count + access.offset) for knot in range(STENCIL))
        return add_all(read(StridedAccess(radial, knot, 0)) * read(row) for knot, row in enumerate(rows))

    specs = {radial: OperandSpec(STENCIL), table: OperandSpec(column_count, conv.index_count, STENCIL)}
    inputs = tuple(specs.get(number, spec) for number, spec in enumerate(conv.inputs))
    loops = tuple(substitute_reads(loop, interpolate) for loop in conv.loops)
    tabulated = replace(conv, inputs=inputs, loops=loops, index_count=conv.index_count + 1)
    return tabulated, Projected(product.depth, column_count).table(), table
