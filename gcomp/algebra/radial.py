"""Rewrites of operations over edges in which some inputs are functions of the edge's length."""

from dataclasses import replace
from functools import cache

from gcomp.algebra.derivative import DerivativeTerm, derive_vjp
from gcomp.algebra.expression import ZERO, Expr, MemoryAccess, StridedAccess, read
from gcomp.algebra.rewrites import substitute_reads
from gcomp.algebra.rowwise import OperandSpec, RowAccess, RowwiseOp, make_loop


@cache
def derive_radial_vjp(
    op: RowwiseOp, slopes: tuple[tuple[int, int], ...], inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> list[DerivativeTerm]:
    """As `derive_vjp`, with the gradient of the length too, by forward mode through the radial inputs.

    `slopes` pairs the index of each radial input with that of its derivative in the length. Those that are no
    inputs of `op` are numbered after them, and the length comes last.
    """
    expanded, terms = _expand_to_first_order(op, dict(slopes)), []
    length = len(expanded.inputs) - 1
    for term in derive_vjp(expanded, (*inputs, length), outputs):
        assert isinstance(term.operation, RowwiseOp)
        change = StridedAccess(term.arguments.index(length) if length in term.arguments else -1, 0, 0)

        def set_change_to_zero(access: MemoryAccess, change: MemoryAccess = change) -> Expr:
            return ZERO if access == change else read(access)

        loops = tuple(substitute_reads(loop, set_change_to_zero) for loop in term.operation.loops)
        operation, kept_inputs, kept_outputs = replace(term.operation, loops=loops).remove_unused_operands()
        arguments = tuple(term.arguments[n] for n in kept_inputs)
        if results := tuple(term.results[n] for n in kept_outputs):
            terms.append(DerivativeTerm(operation, arguments, results, term.sizes))
    return terms


def _expand_to_first_order(op: RowwiseOp, slopes: dict[int, int]) -> RowwiseOp:
    """Return `op` after a small change of the length, which is its last input."""
    new_slopes = {slope: op.inputs[n] for n, slope in slopes.items() if slope >= len(op.inputs)}
    inputs = (*op.inputs, *(spec for _, spec in sorted(new_slopes.items())), OperandSpec(1))
    output_mapping = {len(op.inputs) + n: len(inputs) + n for n in range(len(op.outputs))}
    change = read(StridedAccess(len(inputs) - 1, 0, 0))

    def expand(access: MemoryAccess) -> Expr:
        slope = access.remap_operands(slopes)
        return read(access) if slope == access else read(access) + change * read(slope)

    loops = []
    for loop in op.loops:
        writes = substitute_reads(loop.remap_operands(output_mapping), expand).writes
        # A write to a matrix has a radial input as a factor.
        factors = [(a.remap_operands(slopes), change * v) for a, v in writes if slopes.keys() & a.tensors]
        loops.append(make_loop(loop.lanes, [*writes, *factors]))
    return replace(op, inputs=inputs, loops=tuple(loops))


@cache
def pair_convolution(op: RowwiseOp, pair_operands: tuple[int, ...]) -> RowwiseOp:
    """Return `op`, which has senders and receivers, with one iteration for an edge and its reverse. Two
    further indices select those edges. `pair_operands` have one row for both."""
    accesses: dict[RowAccess, RowAccess] = {0: (0, 1), 1: (1, 0), "row": (2, 3), "shared": "shared"}
    specs = tuple(
        spec if number in pair_operands else spec._replace(access=accesses[spec.access])
        for number, spec in enumerate(op.tensors)
    )

    def reverse(access: MemoryAccess) -> MemoryAccess:
        if isinstance(access, StridedAccess) and specs[access.tensor].indices:
            return access._replace(offset=access.offset + specs[access.tensor].width)
        return access

    loops = []
    for loop in op.loops:
        writes = substitute_reads(loop, lambda access: read(reverse(access))).writes
        loops.append(make_loop(loop.lanes, [*loop.writes, *((reverse(a), value) for a, value in writes)]))
    count = len(op.inputs)
    return RowwiseOp(f"{op.name}_pairs", specs[:count], specs[count:], tuple(loops), index_count=4)
