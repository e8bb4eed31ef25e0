"""Reassociates a point convolution whose sender features are the rows of a small table."""

from functools import cache
from itertools import batched

from gcomp.algebra.expression import ONE, Expr, MatmulAccess, StridedAccess, add_all, read, substitute
from gcomp.algebra.linearity import is_linear
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop, varies_by_lane

# The sums of one loop stay in registers.
_MOMENTS_PER_LOOP = 8


@cache
def split_by_species(op: RowwiseOp, species_count: int) -> tuple[RowwiseOp, RowwiseOp] | None:
    """Split the convolution `op`, of (x, y, radial, matrix), in two. Returns None if it has another form.

    The first maps (one-hot species, y, radial) to moments: for each receiver and species, the sums of radial
    times each function of y. The second maps (moments, flattened table of x, matrix) to the output of `op`.
    """
    if [spec.access for spec in op.tensors] != [0, "row", "row", "shared", 1]:
        return None
    x_width, depth = op.inputs[0].width, op.inputs[2].width
    block_size, moments, projections = species_count * depth, dict[Expr, int](), []
    for loop in op.loops:
        match sorted((access for access in loop.reads if access.tensors != (1,)), key=lambda a: a.tensors):
            case [StridedAccess(0) as x, MatmulAccess(2, 0, _, 3) as weight] if weight.depth == depth:
                pass
            case _:
                return None
        if any(varies_by_lane(access) for access in loop.reads if access.tensors == (1,)):
            return None
        factors = substitute((w.value for w in loop.writes), lambda a: read(a) if a.tensors == (1,) else ONE)
        for (destination, _), factor in zip(loop.writes, factors):
            start = moments.setdefault(factor, len(moments)) * block_size
            value = add_all(
                read(StridedAccess(1, n * x_width + x.offset, x.stride))
                * read(weight._replace(rows=0, start=start + n * depth, matrix=2))
                for n in range(species_count)
            )
            projections.append(make_loop(loop.lanes, [(destination.remap_operands({4: 3}), value)]))
    if not (is_linear(op, (0,)) and is_linear(op, (2,))):
        return None
    sums = []
    for n in range(species_count):
        radial = read(StridedAccess(0, n, 0)) * read(StridedAccess(2, 0))
        for batch in batched(moments.items(), _MOMENTS_PER_LOOP):
            writes = ((StridedAccess(3, m * block_size + n * depth), factor * radial) for factor, m in batch)
            sums.append(make_loop(depth, writes))
    width, table = len(moments) * block_size, OperandSpec(species_count * x_width, "shared")
    sum_inputs = OperandSpec(species_count, 0), *op.inputs[1:3]
    projection_inputs, output = (OperandSpec(width), table, op.inputs[3]), OperandSpec(op.outputs[0].width)
    return (
        RowwiseOp(f"{op.name}_moments", sum_inputs, (OperandSpec(width, 1),), tuple(sums), 2),
        RowwiseOp("species_projection", projection_inputs, (output,), tuple(projections)),
    )


def create_flattening(row_count: int, width: int) -> RowwiseOp:
    """From (identity, table) to the table as one shared operand."""
    loop = make_loop(width, [(MatmulAccess(0, 0, row_count, 2, 0, width), read(StridedAccess(1, 0)))])
    inputs = OperandSpec(row_count), OperandSpec(width)
    return RowwiseOp("flatten", inputs, (OperandSpec(row_count * width, "shared"),), (loop,))
