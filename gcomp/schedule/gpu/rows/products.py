"""Extracts the writes that are pure matrix products from a row-wise op, and unrolls shallow products."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from gcomp.algebra import expression
from gcomp.algebra.expression import Expr, MatmulAccess, MemoryAccess, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, Write, make_loop
from gcomp.schedule.gpu.rows.task import MIN_DOT_EXTENT, Region


class Term(NamedTuple):
    """`coefficient` times the product of the per-row operand `left` with `right`.

    For a per-row result, `right` is a matrix: column j gets `left[k] * right[j + k * pitch]` for each
    `k < depth`, where j and k are scaled by the strides. For a shared result, `right` is per-row too, and
    element (k, j) gets `left[k] * right[j]` from each row.
    """

    coefficient: float
    left: StridedAccess
    right: StridedAccess
    depth: int = 0
    pitch: int = 0


Products = dict[Region, list[Term]]


def extract_products(op: RowwiseOp) -> tuple[Products, list[VectorLoop]]:
    """Return the pure products, and the loops with the remaining writes."""
    products: Products = defaultdict(list)
    loops = []
    for lanes, writes in (make_loop(*loop) for loop in op.loops):
        if remaining := tuple(w for w in writes if not add_product(op.tensors, products, lanes, w)):
            loops.append(VectorLoop(lanes, remaining))
    # Unrolled on a graph, each group of paths would store a separate part of every edge's gradient.
    return products, loops if op.index_count else [*map(_unroll_shallow_products, loops)]


def add_product(operands: Sequence[OperandSpec], products: Products, lanes: int, write: Write) -> bool:
    """Add `write` to `products` if it is a sum of matrix products. Return whether it is."""

    def is_per_row(access: object) -> bool:
        return isinstance(access, StridedAccess) and operands[access.tensor].access == "row"

    output, value = write
    summands = zip(value.data, value.args) if value.op == "sum" else [(1.0, value)]
    terms: list[tuple[float, Any]] = [(c, expr.data if expr.op == "read" else None) for c, expr in summands]
    if isinstance(output, StridedAccess):
        has_lane_sum = lanes > 1 and not output.stride
        if has_lane_sum or not is_per_row(output) or not all(isinstance(a, MatmulAccess) for _, a in terms):
            return False
        products[Region(output.tensor, output.offset, lanes, output.stride or 1)] += [
            Term(c, StridedAccess(a.rows, a.start), StridedAccess(a.matrix, a.offset), a.depth, a.pitch)
            for c, a in terms
        ]
        return True
    if not all(is_per_row(access) for _, access in terms):
        return False
    rows, start, depth, matrix, offset, pitch = output
    if rows > matrix:  # Outputs are numbered after the inputs.
        right = StridedAccess(matrix, offset, pitch)
        products[Region(rows, start, depth, 1)] += [Term(c, access, right, lanes, 1) for c, access in terms]
    else:
        left = StridedAccess(rows, start)
        products[Region(matrix, offset, lanes, 1, depth, pitch)] += [Term(c, left, a) for c, a in terms]
    return True


def _unroll_shallow_products(loop: VectorLoop) -> VectorLoop:
    """Replace the products whose `dot` would be mostly padding with multiply-adds."""

    def expand_read(access: MemoryAccess) -> Expr:
        pairs = _list_factors(access)
        return expression.add_all(read(x) * read(y) for x, y in pairs) if pairs else read(access)

    if not any(map(_list_factors, loop.accesses)):
        return loop
    writes: list[tuple[MemoryAccess, Expr]] = []
    values = expression.substitute((write.value for write in loop.writes), expand_read)
    for (access, _), value in zip(loop.writes, values):
        pairs = map(sorted, _list_factors(access))  # Outputs are numbered after the inputs.
        writes += [(output, read(factor) * value) for factor, output in pairs] or [(access, value)]
    return make_loop(loop.lanes, writes)


def _list_factors(access: MemoryAccess) -> list[tuple[StridedAccess, StridedAccess]]:
    """Return both factors of each term of a shallow `MatmulAccess`, and nothing for any other access."""
    if not isinstance(access, MatmulAccess) or access.depth > MIN_DOT_EXTENT // 2:
        return []
    rows, start, depth, matrix, offset, pitch = access
    return [
        (StridedAccess(rows, start + k, 0), StridedAccess(matrix, offset + k * pitch)) for k in range(depth)
    ]
