"""Small queries and rewrites of row-wise operations, for the passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from gcomp.algebra.expression import Expr, MemoryAccess, StridedAccess, read, substitute, walk
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, VectorLoop, Write, make_loop

# Past this many expression nodes, arithmetic and not memory bounds an operation.
_MAX_MEMORY_BOUND_EXPRESSION_COUNT = 96


def list_expressions(op: RowwiseOp) -> list[Expr]:
    return list(walk(write.value for loop in op.loops for write in loop.writes))


@cache
def has_singularity(op: RowwiseOp) -> bool:
    """Whether `op` or its derivative is infinite or NaN at some finite input, as an unguarded `1 / x` is.

    Such an `op` must not move to rows that no gather reads: their zero gradient times infinity is NaN.
    """
    functions = "log", "sqrt", "reciprocal", "power"
    return any(expr.op in functions and expr.args[0].op == "read" for expr in list_expressions(op))


def join_names(first: RowwiseOp, second: RowwiseOp) -> str:
    return "_".join(dict.fromkeys(f"{first.name}_{second.name}".split("_")))


def substitute_reads(loop: VectorLoop, replace_read: Callable[[MemoryAccess], Expr]) -> VectorLoop:
    values = substitute((write.value for write in loop.writes), replace_read)
    return make_loop(loop.lanes, zip((write.destination for write in loop.writes), values))


@cache
def select_outputs(op: RowwiseOp, outputs: tuple[int, ...]) -> tuple[RowwiseOp, list[int], list[int]]:
    """Return the operation that computes only `outputs`, as `remove_unused_operands` does."""
    targets = {len(op.inputs) + output for output in outputs}
    loops = tuple(
        VectorLoop(lanes, tuple(write for write in writes if op.target(write.destination) in targets))
        for lanes, writes in op.loops
    )
    return replace(op, loops=loops).remove_unused_operands()


@cache
def find_copied_input(op: RowwiseOp, output: int) -> int | None:
    """Return the index of the input that `output` equals, if any."""
    spec = op.outputs[output]
    if spec.access != "row" or spec not in op.inputs:
        return None
    part, inputs, _ = select_outputs(op, (output,))
    copy = VectorLoop(spec.width, (Write(StridedAccess(1, 0), read(StridedAccess(0, 0))),))
    return inputs[0] if part.inputs == (spec,) and part.loops == (copy,) else None


def is_copy(op: RowwiseOp) -> bool:
    """Whether `op` copies whole rows, possibly as a gather or a scatter."""
    width = op.outputs[0].width
    copy = VectorLoop(width, (Write(StridedAccess(1, 0), read(StridedAccess(0, 0))),))
    return [spec.columns for spec in op.tensors] == [width, width] and op.loops == (copy,)


@cache
def is_memory_bound(op: RowwiseOp) -> bool:
    """Whether `op` is small, uses its lanes, and has no matrix product."""
    return (
        any(loop.lanes > 1 for loop in op.loops)
        and len(list_expressions(op)) <= _MAX_MEMORY_BOUND_EXPRESSION_COUNT
        and all(isinstance(access, StridedAccess) for loop in op.loops for access in loop.accesses)
    )


def add_term(
    op: RowwiseOp, output: int, term: RowwiseOp, term_inputs: Sequence[int], new_inputs: Sequence[OperandSpec]
) -> RowwiseOp:
    """Return `op` with `new_inputs` appended, and with the result of `term` added to `output`. `term_inputs`
    has the index of each input of `term` in the result."""
    inputs = (*op.inputs, *new_inputs)
    op_mapping = {len(op.inputs) + n: len(inputs) + n for n in range(len(op.outputs))}
    term_mapping = dict(enumerate([*term_inputs, len(inputs) + output]))
    loops = [loop.remap_operands(op_mapping) for loop in op.loops]
    loops += [loop.remap_operands(term_mapping) for loop in term.loops]
    return replace(op, name=join_names(term, op), inputs=inputs, loops=tuple(loops))
