"""The gradient of an epilogue, from its result. A fused convolution never stores the epilogue's argument."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gcomp.algebra.derivative import DerivativeTerm, derive_vjp
from gcomp.algebra.expression import ZERO, Expr, StridedAccess, if_at_most, intern_expr, read, walk
from gcomp.algebra.rowwise import RowwiseOp, VectorLoop, Write


class EpilogueRule(NamedTuple):
    """Indices count the epilogue's inputs, and then the cotangent.

    The gradient `reads` these inputs, where 0 stands for the result. The gradient of each input equals
    `sources[input]`: the cotangent, or the gradient of the first input that has the same. So a sum copies
    nothing.
    """

    reads: tuple[int, ...]
    sources: tuple[int, ...]


@cache
def find_epilogue_rule(epilogue: RowwiseOp) -> EpilogueRule | None:
    """Return None if the gradient needs more than the result, as with SiLU."""
    cotangent = len(epilogue.inputs)
    if not (terms := derive_epilogue_vjp(epilogue, tuple(range(cotangent)))):
        return None
    ((op, arguments, results, _),) = terms
    assert isinstance(op, RowwiseOp)
    (loop,) = op.loops

    def describe_gradient(number: int) -> object:
        operand = len(op.inputs) + results.index(number) if number in results else None
        return epilogue.inputs[number], [
            (a[1:], value) for a, value in loop.writes if a.tensors == (operand,)
        ]

    gradients = list(map(describe_gradient, range(cotangent)))
    copy = epilogue.outputs[0], [((0, 1), read(StridedAccess(arguments.index(cotangent), 0)))]
    sources = tuple(cotangent if gradient == copy else gradients.index(gradient) for gradient in gradients)
    return EpilogueRule(tuple(n for n in arguments if n < cotangent), sources)


@cache
def derive_epilogue_vjp(epilogue: RowwiseOp, inputs: tuple[int, ...]) -> list[DerivativeTerm]:
    """As `derive_vjp` for an epilogue that has a rule, but argument 0 is its result."""
    return [new for term in derive_vjp(epilogue, inputs, (0,)) if (new := _use_result(epilogue, term))]


def _use_result(epilogue: RowwiseOp, term: DerivativeTerm) -> DerivativeTerm | None:
    op = term.operation
    assert isinstance(op, RowwiseOp)
    if 0 not in term.arguments:
        return term
    # During the rewrite, the result and the inputs that `op` does not read are numbered after its operands.
    mapping = {n: len(op.tensors) + n for n in range(len(epilogue.tensors))}
    mapping |= {old: new for new, old in enumerate(term.arguments) if old < len(epilogue.inputs)}
    results = {value: read(access) for access, value in epilogue.loops[0].remap_operands(mapping).writes}
    loop = _read_results(op.loops[0], results)
    if any(mapping[0] in access.tensors for access in loop.reads):
        return None
    loop = loop.remap_operands({mapping[len(epilogue.inputs)]: mapping[0]})
    op, kept_inputs, _ = replace(op, loops=(loop,)).remove_unused_operands()
    return term._replace(operation=op, arguments=tuple(term.arguments[n] for n in kept_inputs))


def _read_results(loop: VectorLoop, results: dict[Expr, Expr]) -> VectorLoop:
    """Replace each key of `results` by its read. The result of a ReLU also has the sign of its argument."""
    signs = {
        value.args[0]: result
        for value, result in results.items()
        if value.args and value is if_at_most(value.args[0], 0, 0, value.args[0])
    }
    new = dict(results)
    for expr in walk((write.value for write in loop.writes), new):
        args = [new[arg] for arg in expr.args]
        if expr.op == "if_at_most" and expr.args[1] is ZERO:
            args[0] = signs.get(expr.args[0], args[0])
        new[expr] = intern_expr(expr.op, tuple(args), expr.data)
    return VectorLoop(loop.lanes, tuple(Write(access, new[value]) for access, value in loop.writes))
