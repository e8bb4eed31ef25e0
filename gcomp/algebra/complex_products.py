"""Complex multiplication with three matrix products instead of four:

real = x A - y B,    imaginary = x B + y A = (x + y) (A + B) - x A - y B
"""

from itertools import combinations
from typing import NamedTuple

from gcomp.algebra.expression import Expr, MatmulAccess, StridedAccess, combine, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, Write, make_loop

# With a smaller matrix, the further sums cost about as much as the product that they save.
MIN_MATRIX_SIDE = 32


class ComplexProducts(NamedTuple):
    """`extend_rows` appends each `x + y` to operand `rows`. `add_matrices` makes each `A + B` from operand
    `matrix`. `product` takes the first in place of that operand, and the second as a further input."""

    rows: int
    matrix: int
    extend_rows: RowwiseOp
    add_matrices: RowwiseOp
    product: RowwiseOp


def split_complex_products(op: RowwiseOp) -> ComplexProducts | None:
    """Return None unless `op` holds a complex product that is large enough, of one operand with one other."""
    reads = {access for loop in op.loops for access in loop.reads if isinstance(access, MatmulAccess)}
    if len({access.tensors for access in reads}) != 1:
        return None
    (rows, matrix), sums = next(iter(reads)).tensors, len(op.inputs)
    shift = {n: n + 1 for n in range(sums, len(op.tensors))}
    loops = [loop.remap_operands(shift) for loop in op.loops]
    # The first column of each sum, by its two terms' first columns and its length
    row_sums, matrix_sums = dict[tuple[int, int, int], int](), dict[tuple[int, int, int, float], int]()
    row_width, matrix_width = op.inputs[rows].width, 0
    result: list[VectorLoop] = []
    for lanes, writes in loops:
        for destination, value in writes:
            terms, position = _get_terms(value), len(result)
            for x_b, y_a in combinations(_list_products(terms, lanes), 2):
                x_a, y_b = x_b._replace(offset=y_a.offset), y_a._replace(offset=x_b.offset)
                if not (read(x_b) in terms and read(y_a) in terms and x_b.depth == y_a.depth):
                    continue
                if (found := _find_real_part(result, lanes, x_a, y_b, terms)) is None:
                    continue
                factor = terms.pop(read(x_b))
                ratio, position = terms.pop(read(y_a)) / factor, min(position, found)
                if (row_key := (x_a.start, y_b.start, x_a.depth)) not in row_sums:
                    row_sums[row_key], row_width = row_width, row_width + x_a.depth
                if (key := (x_a.offset, y_b.offset, x_a.depth * lanes, ratio)) not in matrix_sums:
                    matrix_sums[key], matrix_width = matrix_width, matrix_width + x_a.depth * lanes
                both = x_a._replace(start=row_sums[row_key], matrix=sums, offset=matrix_sums[key])
                terms[read(both) - ratio * read(x_a) - read(y_b)] = factor
            # Both parts go in one loop, which shares their products.
            write = Write(destination, combine((factor, term) for term, factor in terms.items()))
            previous = result[position].writes if position < len(result) else ()
            result[position : position + 1] = [make_loop(lanes, (*previous, write))]
    if not row_sums:
        return None
    inputs = [*op.inputs, OperandSpec(matrix_width, "shared")]
    inputs[rows] = OperandSpec(row_width)
    additions = tuple(
        make_loop(size, [(StridedAccess(1, offset), ratio * _read(a) + _read(b))])
        for (a, b, size, ratio), offset in matrix_sums.items()
    )
    return ComplexProducts(
        rows,
        matrix,
        RowwiseOp(
            "sum_parts", (op.inputs[rows],), (inputs[rows],), _extend_rows(op.inputs[rows].width, row_sums)
        ),
        RowwiseOp("sum_matrices", (op.inputs[matrix],), (inputs[sums],), additions),
        RowwiseOp(op.name, tuple(inputs), op.outputs, tuple(result), op.index_count),
    )


def _read(column: int) -> Expr:
    return read(StridedAccess(0, column))


def _get_terms(value: Expr) -> dict[Expr, float]:
    return dict(zip(value.args, value.data)) if value.op == "sum" else {value: 1.0}


def _list_products(terms: dict[Expr, float], lanes: int) -> list[MatmulAccess]:
    """Return the products with a contiguous matrix that is large enough."""
    accesses = (term.data for term in terms if isinstance(term.data, MatmulAccess))
    return [x for x in accesses if x.pitch == lanes and min(x.depth, lanes) >= MIN_MATRIX_SIDE]


def _find_real_part(
    loops: list[VectorLoop], lanes: int, x_a: MatmulAccess, y_b: MatmulAccess, imaginary: dict[Expr, float]
) -> int | None:
    """Return the index of a loop that sums `x_a` and `y_b`, with the signs of a complex product."""
    sign = imaginary[read(x_a._replace(offset=y_b.offset))] * imaginary[read(y_b._replace(offset=x_a.offset))]
    for index, loop in enumerate(loops):
        for terms in (_get_terms(value) for _, value in loop.writes if loop.lanes == lanes):
            if sign * terms.get(read(x_a), 0) * terms.get(read(y_b), 0) < 0:
                return index
    return None


def _extend_rows(width: int, sums: dict[tuple[int, int, int], int]) -> tuple[VectorLoop, ...]:
    """A sum is in one loop with the copies of its terms, so that an inlined producer computes those once."""
    loops, uncopied = [], set(range(width))
    for (x, y, lanes), column in sums.items():
        writes = [(StridedAccess(1, column), _read(x) + _read(y))]
        for start in (x, y):
            if uncopied.issuperset(columns := range(start, start + lanes)):
                writes.append((StridedAccess(1, start), _read(start)))
                uncopied.difference_update(columns)
        loops.append(make_loop(lanes, writes))
    for start in sorted(uncopied - {column + 1 for column in uncopied}):
        stop = next(column for column in range(start, width + 1) if column not in uncopied)
        loops.append(make_loop(stop - start, [(StridedAccess(1, start), _read(start))]))
    return tuple(loops)
