"""Derivatives of operations. They are operations too, so no backward kernel is written by hand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import pi, sqrt
from typing import NamedTuple

from gcomp.algebra.convolution import Convolution, Operand
from gcomp.algebra.expression import Expr, MemoryAccess, add_all, apply, find_dependents, if_at_most, read
from gcomp.algebra.functions import compute_power
from gcomp.algebra.operation import Operation
from gcomp.algebra.rowwise import RowwiseOp, VectorLoop, make_loop


class DerivativeTerm(NamedTuple):
    """One call in a derivative. Results with the same index in several terms are summed.

    `arguments` index the primal inputs, followed by the cotangents of all outputs (in a VJP) or the tangents
    of all inputs (in a JVP). `sizes` index the primal sizes. The index tensors are those of the primal call.
    """

    operation: Operation
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    sizes: tuple[int, ...]


def derive_vjp(op: Operation, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> list[DerivativeTerm]:
    """Return the gradients of `inputs`, given the cotangents of `outputs`. Zero gradients are omitted."""
    if isinstance(op, RowwiseOp):
        return _derive_rowwise_vjp(op, inputs, outputs)
    if op.epilogue:
        raise ValueError(f"{op.name}: differentiate the convolution and its epilogue separately")
    return [term for output in outputs for term in _derive_convolution_vjp(op, inputs, output)]


def derive_jvp(op: Operation, inputs: tuple[int, ...]) -> list[DerivativeTerm]:
    """Return the tangents of the outputs, given those of `inputs`.

    A VJP is linear in its cotangents, so its own VJP with respect to them is the JVP.
    """
    input_count, terms = len(op.inputs), []
    for vjp in derive_vjp(op, inputs, tuple(range(len(op.outputs)))):
        cotangents = tuple(n for n, argument in enumerate(vjp.arguments) if argument >= input_count)
        available = vjp.arguments + tuple(input_count + result for result in vjp.results)
        for term in derive_vjp(vjp.operation, cotangents, tuple(range(len(vjp.results)))):
            tangent_op = replace(term.operation, name=f"{op.name}_tangent")
            arguments = tuple(available[argument] for argument in term.arguments)
            results = tuple(vjp.arguments[result] - input_count for result in term.results)
            sizes = tuple(vjp.sizes[size] for size in term.sizes)
            terms.append(DerivativeTerm(tangent_op, arguments, results, sizes))
    return terms


# The derivative of each function, in terms of its argument x and its value y.
_DERIVATIVES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: apply("reciprocal", x),
    "sqrt": lambda x, y: 0.5 * apply("reciprocal", y),
    "reciprocal": lambda x, y: -(y * y),
    "sigmoid": lambda x, y: y * (1 - y),
    "softplus": lambda x, y: apply("sigmoid", x),
    "tanh": lambda x, y: 1 - y * y,
    "erf": lambda x, y: 2 / sqrt(pi) * apply("exp", -(x * x)),
    "sinpi": lambda x, y: pi * apply("cospi", x),
    "cospi": lambda x, y: -pi * apply("sinpi", x),
}


def _pull_back(expr: Expr, adjoint: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Yield each argument of `expr` with its contribution from `adjoint`, the adjoint of `expr`."""
    args = expr.args
    if expr.op == "sum":
        yield from ((arg, coefficient * adjoint) for coefficient, arg in zip(expr.data, args))
    elif expr.op == "product":
        yield args[0], args[1] * adjoint
        yield args[1], args[0] * adjoint
    elif expr.op == "power":
        base, exponent = args
        yield base, exponent * compute_power(base, exponent - 1) * adjoint
        yield exponent, expr * apply("log", if_at_most(base, 0, 1, base)) * adjoint
    elif expr.op in ("if_at_most", "maximum"):
        left, right, then, otherwise = args if expr.op == "if_at_most" else (args[1], args[0], *args)
        yield then, if_at_most(left, right, adjoint, 0)
        yield otherwise, if_at_most(left, right, 0, adjoint)
    else:
        yield args[0], _DERIVATIVES[expr.op](args[0], expr) * adjoint


def _derive_loop_vjp(loop: VectorLoop, gradients: dict[int, int], cotangents: set[int]) -> VectorLoop:
    """`gradients` maps inputs to their gradient operands. An output's index now denotes its cotangent."""
    writes: list[tuple[MemoryAccess, Expr]] = []

    def add_gradient(access: MemoryAccess, value: Expr) -> None:
        operands = (operand for operand in access.tensors if operand in gradients)
        writes.extend((access.remap_operands({operand: gradients[operand]}), value) for operand in operands)

    adjoints: dict[Expr, list[Expr]] = {}
    for access, value in loop.writes:
        if max(access.tensors) in cotangents:
            adjoints.setdefault(value, []).append(read(access))
            add_gradient(access, value)

    for expr in reversed(find_dependents(adjoints, lambda access: bool(gradients.keys() & access.tensors))):
        if expr.op == "read" and expr in adjoints:
            add_gradient(expr.data, add_all(adjoints[expr]))
        elif expr in adjoints:
            for arg, contribution in _pull_back(expr, add_all(adjoints[expr])):
                adjoints.setdefault(arg, []).append(contribution)
    return make_loop(loop.lanes, writes)


def _derive_rowwise_vjp(
    op: RowwiseOp, inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> list[DerivativeTerm]:
    gradients = {operand: index for index, operand in enumerate(inputs, len(op.tensors))}
    cotangents = {len(op.inputs) + output for output in outputs}
    loops = tuple(_derive_loop_vjp(loop, gradients, cotangents) for loop in op.loops)
    # Equal rows of an input have different gradients.
    gradient_specs = tuple(op.inputs[n]._replace(class_index=None) for n in inputs)
    vjp = RowwiseOp(f"{op.name}_grad", op.tensors, gradient_specs, loops, op.index_count)
    vjp, arguments, results = vjp.remove_unused_operands()
    sizes = tuple(range(len(op.size_names)))
    return (
        [DerivativeTerm(vjp, tuple(arguments), tuple(inputs[n] for n in results), sizes)] if results else []
    )


def _derive_convolution_vjp(conv: Convolution, inputs: tuple[int, ...], output: int) -> list[DerivativeTerm]:
    result, partner = conv.outputs[output], conv.inputs[1 + output]
    indices: dict[Operand, int] = {"source": 0, partner: 1 + output, result: len(conv.inputs) + output}
    batch, source, target = conv.grids(range(len(conv.size_names)))

    def create_term(outputs: tuple[Operand, ...], is_adjoint: bool) -> DerivativeTerm:
        form = replace(conv.adjoint() if is_adjoint else conv, name=f"{conv.name}_grad", outputs=outputs)
        roles = indices | ({"source": indices["target"], "target": indices["source"]} if is_adjoint else {})
        arguments, results = (tuple(roles[name] for name in names) for names in (form.inputs, outputs))
        sizes = (batch, *target, *source) if is_adjoint else (batch, *source, *target)
        return DerivativeTerm(form, arguments, results, sizes)

    # With a stride, the adjoint's patches are sparse. With a divisor, the primal's are.
    has_dense_adjoint = partner == "filter" and set(conv.stride) == {1}
    # Both gradients can share one gather of the target's patches, unless the source's are much smaller.
    if has_dense_adjoint and {0, 1 + output} <= set(inputs) and conv.target.width <= 4 * conv.source.width:
        return [create_term(("target", "filter"), True)]
    terms = [create_term(("target",), True)] if 0 in inputs else []
    if 1 + output in inputs:
        terms.append(create_term((partner,), has_dense_adjoint and set(conv.divisor) != {1}))
    return terms
