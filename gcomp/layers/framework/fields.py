"""Operations on whole rows, and access to the fields of a type."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from gcomp.algebra.expression import Expr, StridedAccess, read
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.lowering.layout import Layout, access_ir_mul, select_channels
from gcomp.lowering.operations import create_op
from gcomp.symbolic.types import FeatureType, Summand


def elementwise(name: str, width: int, function: Callable[..., Expr], operands: int = 1) -> RowwiseOp:
    """Apply `function` to each column. Lanes span the whole row, whatever the multiplicities."""
    value = function(*(read(StridedAccess(operand, 0)) for operand in range(operands)))
    loop = make_loop(width, [(StridedAccess(operands, 0), value)])
    return create_op(name, [width] * operands, width, [loop])


def lower_assembly(name: str, parts: Sequence[slice], width: int) -> RowwiseOp:
    """Add input n into the columns `parts[n]` of the output. Two parts are either equal or disjoint."""
    writes = defaultdict(list)
    for operand, part in enumerate(parts):
        write = StridedAccess(len(parts), part.start), read(StridedAccess(operand, 0))
        writes[part.start, part.stop].append(write)
    loops = (make_loop(stop - start, writes[start, stop]) for start, stop in sorted(writes))
    return create_op(name, [part.stop - part.start for part in parts], width, loops)


def lower_fieldwise(
    name: str, type: FeatureType, layout: Layout, function: Callable[..., Expr], weight_count: int = 0
) -> RowwiseOp:
    """Map each component of input 0 to `function(component, field dim, *per_field)`.

    `per_field` reads the field's column in input 1, and in the `weight_count` shared inputs after it.
    """
    field_count, loops = count_fields(type), []
    weights = [OperandSpec(field_count, "shared")] * weight_count
    inputs = [OperandSpec(type.dim), OperandSpec(field_count), *weights]
    for index, first, (multiplicity, representation) in enumerate_summands(type):
        per_field = [read(StridedAccess(n, first)) for n in range(1, len(inputs))]
        values = (function(read(access), representation.dim, *per_field) for access in layout(0, type, index))
        loops.append(make_loop(multiplicity, zip(layout(len(inputs), type, index), values)))
    return create_op(name, inputs, type.dim, loops)


def count_fields(type: FeatureType) -> int:
    return sum(summand.multiplicity for summand in type.summands)


def enumerate_summands(type: FeatureType) -> Iterator[tuple[int, int, Summand]]:
    """Yield each summand's index, the index of its first field, and the summand."""
    first_fields = accumulate((summand.multiplicity for summand in type.summands), initial=0)
    return zip(range(len(type.summands)), first_fields, type.summands)


def access_field(
    operand: int, type: FeatureType, field: int, layout: Layout = access_ir_mul
) -> list[StridedAccess]:
    """Access the components of the field at index `field`. Further lanes access the following fields."""
    summands = enumerate_summands(type)
    index, first = next((n, first) for n, first, summand in summands if field < first + summand.multiplicity)
    return select_channels(layout(operand, type, index), field - first, 1)
