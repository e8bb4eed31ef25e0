"""The constructor of row-wise operations with one output."""

from collections.abc import Iterable

from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop


def create_op(
    name: str, inputs: Iterable[int | OperandSpec], output: int | OperandSpec, loops: Iterable[VectorLoop]
) -> RowwiseOp:
    """An integer is the width of an operand with row access. The index count follows from the accesses."""
    operands = [x if isinstance(x, OperandSpec) else OperandSpec(x) for x in (*inputs, output)]
    index_count = max((x.access + 1 for x in operands if isinstance(x.access, int)), default=0)
    return RowwiseOp(name, tuple(operands[:-1]), (operands[-1],), tuple(loops), index_count)
