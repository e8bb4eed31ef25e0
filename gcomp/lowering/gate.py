"""The gate nonlinearity, for the `gate` layer and for `gcomp.nn.Gate`."""

from collections.abc import Hashable, Iterable
from itertools import groupby
from typing import Any, NamedTuple

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.rowwise import RowwiseOp, make_loop
from gcomp.lowering.layout import select_channels
from gcomp.lowering.operations import create_op


class GateField(NamedTuple):
    """One output field: `activation(input)` for a scalar, or `activation(gate) * input` if it has a gate."""

    representation: Hashable
    inputs: list[StridedAccess]
    outputs: list[StridedAccess]
    activation: Any  # a function of one `Expr`, compared with `==`
    gate_column: int | None = None


def lower_gate(input_width: int, output_width: int, fields: Iterable[GateField]) -> RowwiseOp:
    """Consecutive `fields` that differ only by one stride of each access become the lanes of one loop."""

    def get_run_key(item: tuple[int, GateField]) -> Hashable:
        index, (representation, inputs, outputs, activation, column) = item
        accesses = select_channels(inputs + outputs, -index, 1)
        return representation, activation, *accesses, None if column is None else column - index

    loops = []
    for _, run in groupby(enumerate(fields), get_run_key):
        field, *others = (field for _, field in run)
        if field.gate_column is None:
            values = [field.activation(read(access)) for access in field.inputs]
        else:
            gate = field.activation(read(StridedAccess(0, field.gate_column)))
            values = [gate * read(access) for access in field.inputs]
        loops.append(make_loop(1 + len(others), zip(field.outputs, values)))
    return create_op("gate", [input_width], output_width, loops)
