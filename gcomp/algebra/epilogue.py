"""Recognises the row-wise operations that can be fused into a convolution as its epilogue."""

from typing import NamedTuple

from gcomp.algebra.expression import Expr, StridedAccess, read, substitute
from gcomp.algebra.rowwise import RowwiseOp


class Epilogue(NamedTuple):
    """`value` has one lane for each column of the target, which is operand 0. If `interleaves`, the result
    is transposed to the layout `[field, component]`."""

    value: Expr
    interleaves: bool


def match_epilogue(op: RowwiseOp, components: int, fields: int) -> Epilogue | None:
    """Return None unless `op` is elementwise on rows of `[components, fields]`, up to a transpose."""
    if len(op.outputs) != 1 or op.index_count or len(op.loops) != 1:
        return None
    (loop,), width = op.loops, components * fields
    if any(spec.width != width or spec.access != "row" for spec in (op.inputs[0], op.outputs[0])):
        return None
    if not all(isinstance(access, StridedAccess) and access.stride == 1 for access in loop.reads):
        return None
    output, writes = len(op.inputs), dict(loop.writes)
    if loop.lanes == width and writes.keys() == {StridedAccess(output, 0)}:
        return Epilogue(writes[StridedAccess(output, 0)], False)
    first = writes.get(StridedAccess(output, 0, components))
    if first is None or loop.lanes != fields:
        return None
    expected = {StridedAccess(output, c, components): _shift(first, c * fields) for c in range(components)}
    return Epilogue(first, True) if writes == expected else None


def _shift(value: Expr, column_count: int) -> Expr:
    return substitute([value], lambda access: read(access._replace(offset=access.offset + column_count)))[0]
