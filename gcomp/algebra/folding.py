"""Folds constant scales and matrix products into the row-wise operations next to them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from gcomp.algebra.expression import (
    Expr,
    MatmulAccess,
    MemoryAccess,
    StridedAccess,
    combine,
    find_dependents,
    read,
)
from gcomp.algebra.linearity import is_linear
from gcomp.algebra.rewrites import join_names
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, make_loop, varies_by_lane


def list_terms(value: Expr) -> list[tuple[float, Expr]]:
    """Return the coefficients and terms of `value`, with nested sums flattened."""
    if value.op != "sum":
        return [(1.0, value)]
    return [(a * b, term) for a, arg in zip(value.data, value.args) for b, term in list_terms(arg)]


def _list_columns(access: MemoryAccess, lanes: int) -> Sequence[int]:
    if isinstance(access, MatmulAccess):
        return range(access.start, access.start + access.depth)
    return [access.offset + lane * access.stride for lane in range(lanes)]


@cache
def find_column_scales(op: RowwiseOp) -> tuple[float, ...] | None:
    """Return the factors, if `op` only multiplies each column of its one input by a constant."""
    if op.tensors != (OperandSpec(op.outputs[0].width),) * 2:
        return None
    scales = [0.0] * op.outputs[0].width
    for lanes, writes in op.loops:
        for destination, value in writes:
            for coefficient, term in list_terms(value):
                if term is not read(destination.remap_operands({1: 0})):
                    return None
                for column in _list_columns(destination, lanes):
                    scales[column] += coefficient
    return tuple(scales) if all(scales) else None


@cache
def scale_operand(op: RowwiseOp, number: int, scales: tuple[float, ...]) -> RowwiseOp | None:
    """Return `op` with the columns of operand `number` multiplied by `scales`. Returns None unless each loop
    that accesses the operand is linear in it, and has one factor for it."""
    loops, is_input = [], number < len(op.inputs)
    for loop in op.loops:
        accesses = [access for access in loop.accesses if number in access.tensors]
        factors = {scales[n % len(scales)] for access in accesses for n in _list_columns(access, loop.lanes)}
        if not factors:
            loops.append(loop)
            continue
        if len(factors) > 1 or (is_input and not is_linear(replace(op, loops=(loop,)), (number,))):
            return None
        factor = factors.pop()
        writes = (
            (destination, _scale(value, factor) if is_input or number in destination.tensors else value)
            for destination, value in loop.writes
        )
        loops.append(make_loop(loop.lanes, writes))
    return replace(op, loops=tuple(loops))


def _scale(value: Expr, factor: float) -> Expr:
    return _absorb_factor(value, factor) or factor * value


def _absorb_factor(value: Expr, factor: float) -> Expr | None:
    """Return `factor * value`, if that needs no further multiplication on the lanes."""
    if not find_dependents([value], varies_by_lane):
        return combine((factor * coefficient, term) for coefficient, term in list_terms(value))
    if value.op == "product":
        left, right = value.args
        if scaled := _absorb_factor(left, factor):
            return scaled * right
        return (scaled := _absorb_factor(right, factor)) and left * scaled
    if value.op != "sum":
        return None
    terms = [
        _absorb_factor(arg, factor * coefficient) if abs(coefficient) == 1 else factor * coefficient * arg
        for coefficient, arg in zip(value.data, value.args)
    ]
    return combine((1.0, term) for term in terms if term) if all(terms) else None


def _list_products(op: RowwiseOp) -> list[tuple[int, StridedAccess, float, MatmulAccess]]:
    """Return the lanes, destination, coefficient and read of each term, if `op` is a sum of products of rows
    and a shared matrix. Otherwise return no term."""
    terms = [
        (lanes, destination, coefficient, term.data)
        for lanes, writes in op.loops
        for destination, value in writes
        for coefficient, term in list_terms(value)
    ]
    is_matmul = all(isinstance(a, StridedAccess) and isinstance(b, MatmulAccess) for _, a, _, b in terms)
    accesses = [spec.access for spec in op.tensors]
    return terms if is_matmul and accesses == ["row", "shared", "row"] else []  # type: ignore[return-value]


@cache
def multiply_linear_maps(
    first: RowwiseOp, second: RowwiseOp
) -> tuple[RowwiseOp, RowwiseOp, RowwiseOp] | None:
    """Return three operations that together equal `second` after `first`, if both are matrix products.

    The first two run on the rows of an identity matrix: (identity, first weights) to the blocks of the first
    matrix, then (identity, those blocks, second weights) to their products. The last maps (rows, products).
    """
    # Equal blocks, such as those of the components of an irrep, are multiplied once.
    columns: dict[tuple[MatmulAccess, int], int] = {}
    offsets: dict[tuple[MatmulAccess, int, int], int] = {}
    writes: dict[tuple[int, StridedAccess], list[tuple[float, Expr]]] = {}
    width = size = 0
    for outer, inner in product(_list_products(second), _list_products(first)):
        (lanes, destination, scale, right), (inner_lanes, middle, coefficient, left) = outer, inner
        overlap = set(_list_columns(middle, inner_lanes)).intersection(_list_columns(right, lanes))
        if not overlap:
            continue
        if len(overlap) < inner_lanes or middle.stride > 1:
            return None
        if (block := (left._replace(start=0), inner_lanes)) not in columns:
            columns[block], width = width, width + inner_lanes
        offset = right.offset + (middle.offset - right.start) * right.pitch
        key = MatmulAccess(1, columns[block], inner_lanes, 2, offset, right.pitch), left.depth, lanes
        if key not in offsets:
            offsets[key], size = size, size + left.depth * lanes
        term = read(left._replace(offset=offsets[key], pitch=lanes))
        writes.setdefault((lanes, destination), []).append((scale * coefficient, term))
    if not writes:
        return None
    identity = OperandSpec(max(depth for _, depth, _ in offsets))
    blocks, products = OperandSpec(width), OperandSpec(size, "shared")
    copies = [make_loop(n, [(StridedAccess(2, column), read(left))]) for (left, n), column in columns.items()]
    multiplications: list[VectorLoop] = [
        make_loop(lanes, [(MatmulAccess(0, 0, depth, 3, offset, lanes), read(right))])
        for (right, depth, lanes), offset in offsets.items()
    ]
    loops = [make_loop(lanes, [(access, combine(terms))]) for (lanes, access), terms in writes.items()]
    return (
        RowwiseOp("matrix_rows", (identity, first.inputs[1]), (blocks,), tuple(copies)),
        RowwiseOp(
            "matrix_product", (identity, blocks, second.inputs[1]), (products,), tuple(multiplications)
        ),
        RowwiseOp(join_names(first, second), (first.inputs[0], products), second.outputs, tuple(loops)),
    )
