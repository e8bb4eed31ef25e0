"""Gather and scatter-add of whole rows: between nodes and edges, or between graphs and their nodes."""

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.operations import create_op


def lower_gather(width: int) -> RowwiseOp:
    """`out[r] = x[index[r]]`."""
    return _lower_copy("gather", OperandSpec(width, 0), OperandSpec(width))


def lower_scatter(width: int) -> RowwiseOp:
    """`out[index[r]] += x[r]`."""
    return _lower_copy("scatter", OperandSpec(width), OperandSpec(width, 0))


def _lower_copy(name: str, source: OperandSpec, target: OperandSpec) -> RowwiseOp:
    copy = make_loop(source.width, [(StridedAccess(1, 0), read(StridedAccess(0, 0)))])
    return create_op(name, [source], target, [copy])
