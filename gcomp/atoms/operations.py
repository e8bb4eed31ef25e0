"""The sums between atoms and edges. As row-wise operations they are deterministic in every derivative."""

from itertools import product

from gcomp.algebra.expression import Expr, StridedAccess, add_all, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering import indexed
from gcomp.runtime.ops import define

_SENDER, _RECEIVER = 0, 1
_ENDS: tuple[OperandSpec, ...] = (OperandSpec(3, _SENDER), OperandSpec(3, _RECEIVER))
_AXES = range(3)


def _access(operand: int, column: int) -> StridedAccess:
    return StridedAccess(operand, column, 0)


def _read(operand: int, column: int) -> Expr:
    return read(_access(operand, column))


def _lower_differences(periodic: bool) -> RowwiseOp:
    """From the positions at both ends, then the shifts and each receiver's cell, to the edge vectors."""
    inputs = _ENDS + (OperandSpec(3), OperandSpec(9, _RECEIVER)) * periodic
    writes = []
    for axis in _AXES:
        value = _read(0, axis) - _read(1, axis)
        if periodic:
            value += add_all(_read(2, k) * _read(3, 3 * k + axis) for k in _AXES)
        writes.append((_access(len(inputs), axis), value))
    return RowwiseOp("edge_vectors", inputs, (OperandSpec(3),), (make_loop(1, writes),), index_count=2)


def _lower_forces(*virial_ends: int) -> RowwiseOp:
    """From dE/dr to its sums by sender and by receiver. With `virial_ends`, r is a second input, and each
    edge's virial is summed at each of those ends."""
    inputs = (OperandSpec(3),) * (2 if virial_ends else 1)
    outputs = _ENDS + tuple(OperandSpec(9, end) for end in virial_ends)
    writes = [(_access(len(inputs) + end, axis), _read(0, axis)) for end in range(2) for axis in _AXES]
    for output, i, j in product(range(4, 4 + len(virial_ends)), _AXES, _AXES):
        virial = (_read(0, i) * _read(1, j) + _read(0, j) * _read(1, i)) / 2
        writes.append((_access(output, 3 * i + j), virial))
    return RowwiseOp("forces", inputs, outputs, (make_loop(1, writes),), index_count=2)


# Defined here and not on first use, which `torch.compile` could not trace.
open_differences = define(_lower_differences(periodic=False))
periodic_differences = define(_lower_differences(periodic=True))
sum_gradients, sum_gradients_and_virials = define(_lower_forces()), define(_lower_forces(_RECEIVER))
sum_gradients_and_atom_virials = define(_lower_forces(_RECEIVER, _SENDER))
gather_cells = define(indexed.lower_gather(9))
sum_per_structure = {width: define(indexed.lower_scatter(width)) for width in (1, 9)}
