"""Decides whether a row-wise operation is linear in some of its inputs, taken together."""

from functools import cache
from itertools import product

from gcomp.algebra.expression import ZERO, Expr, MemoryAccess
from gcomp.algebra.rewrites import list_expressions
from gcomp.algebra.rowwise import RowwiseOp

# Stands for every higher degree, and for every other function.
_NONLINEAR = 2


def is_linear(op: RowwiseOp, inputs: tuple[int, ...]) -> bool:
    return _compute_degrees(op, inputs) == {1}


def is_affine(op: RowwiseOp, inputs: tuple[int, ...]) -> bool:
    return _compute_degrees(op, inputs) <= {0, 1}


@cache
def _compute_degrees(op: RowwiseOp, inputs: tuple[int, ...]) -> set[int]:
    """Return the degrees in `inputs` that the terms of the outputs may have."""

    def count_inputs(access: MemoryAccess) -> set[int]:
        return {sum(operand in inputs for operand in access.tensors)}

    def multiply(first: set[int], second: set[int]) -> set[int]:
        return {min(a + b, _NONLINEAR) for a, b in product(first, second)}

    degrees: dict[Expr, set[int]] = {}
    for expr in list_expressions(op):
        args = [degrees[arg] for arg in expr.args]
        if expr.op == "read":
            degrees[expr] = count_inputs(expr.data)
        elif expr.op == "product":
            degrees[expr] = multiply(*args)
        elif expr.op == "sum" or expr is ZERO:
            degrees[expr] = set().union(*args)
        elif expr.op == "if_at_most" and args[0] | args[1] <= {0}:
            degrees[expr] = args[2] | args[3]
        else:
            degrees[expr] = {0} if set().union(*args) <= {0} else {_NONLINEAR}
    writes = (write for loop in op.loops for write in loop.writes)
    return set().union(
        *(multiply(count_inputs(destination), degrees[value]) for destination, value in writes)
    )
