"""Reverse and forward differentiation of programs. A derivative is a program, so any order is possible."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from gcomp.algebra import derivative
from gcomp.algebra.convolution import Convolution
from gcomp.algebra.derivative import DerivativeTerm
from gcomp.algebra.epilogue_gradient import derive_epilogue_vjp, find_epilogue_rule
from gcomp.algebra.expression import ONE, StridedAccess
from gcomp.algebra.radial import derive_radial_vjp
from gcomp.algebra.rewrites import find_copied_input
from gcomp.algebra.rowwise import OperandSpec, RowwiseOp, make_loop
from gcomp.program.builder import ProgramBuilder, get_kernel_key
from gcomp.program.ir import (
    LINEAR_ARGUMENT_COUNTS,
    ExternCall,
    KernelNode,
    Node,
    Program,
    SizeType,
    TensorType,
    Value,
)
from gcomp.program.radial import RadialNetwork, find_radial_networks

# Each input that a cotangent reaches, and one term of its gradient. None stands for zeros.
Contributions = Iterable[tuple[Value, Value | None]]

_derive_vjp_terms, _derive_jvp_terms = cache(derivative.derive_vjp), cache(derivative.derive_jvp)
# The derivative of a length in itself. Its operand only ties it to the length's network.
_ONES = RowwiseOp("ones", (OperandSpec(1),), (OperandSpec(1),), (make_loop(1, [(StridedAccess(1, 0), ONE)]),))


def get_differentiable_inputs(node: Node) -> tuple[Value, ...]:
    if isinstance(node, ExternCall):
        return node.arguments[: LINEAR_ARGUMENT_COUNTS.get(node.function, 0)]
    assert isinstance(node, KernelNode), "a program that is differentiated holds no calls"
    return node.operands


def compute_dependencies(nodes: Iterable[Node], masks: Mapping[Value, int]) -> dict[Value, int]:
    """Propagate bit masks from some values to each value that depends on them differentiably."""
    masks = dict(masks)
    for node in nodes:
        mask = 0
        for value in get_differentiable_inputs(node):
            mask |= masks.get(value, 0)
        masks |= dict.fromkeys(node.outputs if mask else (), mask)
    return masks


def derive_jvp(builder: ProgramBuilder, nodes: Iterable[Node], tangents: dict[Value, Value]) -> None:
    """Add the nodes that propagate `tangents` through `nodes`, and record the results in it. A value
    without an entry has the tangent zero. No convolution may have an epilogue."""
    for node in nodes:
        operands = get_differentiable_inputs(node)
        seeded = tuple(n for n, operand in enumerate(operands) if operand in tangents)
        terms: Contributions = [(node.outputs[0], tangents[operands[n]]) for n in seeded]
        if seeded and isinstance(node, KernelNode):
            available = [*operands, *map(tangents.get, operands)]
            kernels = _derive_jvp_terms(node.operation, seeded)
            # A user may modify an output and its tangent in place, so the tangent is never an input's.
            terms = _apply_terms(builder, node, kernels, available, node.outputs, propagates_copies=False)
        for output, term in filter(all, terms):
            tangents[output] = builder.add(tangents.get(output), term)  # type: ignore[arg-type]


def derive_vjp(
    builder: ProgramBuilder, program: Program, inputs: Collection[Value], cotangents: Mapping[Value, Value]
) -> dict[Value, Value | None]:
    """Add the nodes that compute the gradients of `inputs`, given `cotangents` of any values of `program`.

    Returns the gradient of each input that a cotangent reaches, or None if it is zero nevertheless. The new
    nodes read values of `program`. Each epilogue must have a rule: see `split_epilogues`.
    """
    active = set(compute_dependencies(program.nodes, dict.fromkeys(inputs, 1)))
    forward_mode: dict[Node, tuple[Value, dict[Value, Value]]] = {}
    for network in find_radial_networks(program):
        read = {operand for node in network.kernels for operand in node.operands}
        parameters = dict.fromkeys(active & read - network.values, 1)
        length = network.marker.arguments[0]
        is_free = forward_mode.keys().isdisjoint(network.consumers) and network.values.isdisjoint(cotangents)
        if length in active and is_free and _prefers_forward_mode(network, bool(parameters)):
            # From here on, cotangents flow through the network only to its parameters.
            active -= network.values - compute_dependencies(network.kernels, parameters).keys()
            (root,) = network.marker.outputs
            builder.reusable_kernels |= {get_kernel_key(node): node for node in network.kernels}
            slopes = {root: builder.apply(_ONES, root, name="slope")}
            derive_jvp(builder, network.kernels, slopes)
            forward_mode |= dict.fromkeys(network.consumers, (length, slopes))

    gradients: dict[Value, Value | None] = dict(cotangents)
    for node in reversed(program.nodes):
        if gradients.keys().isdisjoint(node.outputs):
            continue
        operands, builder.layers = get_differentiable_inputs(node), node.layers
        required = tuple(n for n, operand in enumerate(operands) if operand in active)
        grad_outputs = list(map(gradients.get, node.outputs))
        terms: list[tuple[Value, Value | None]] = [(operands[n], None) for n in required]
        if node in forward_mode:
            terms += _apply_radial_vjp(builder, node, required, grad_outputs, *forward_mode[node])
        elif isinstance(node, KernelNode):
            terms += _apply_vjp(builder, node, required, grad_outputs)
        else:
            terms += [(operands[n], grad_outputs[0]) for n in required]
        for value, term in terms:
            gradients[value] = builder.add(gradients.get(value), term) if term else gradients.get(value)
    return {value: gradients[value] for value in inputs if value in gradients}


def _prefers_forward_mode(network: RadialNetwork, has_active_parameters: bool) -> bool:
    """In forward mode a convolution projects the network's slope, and needs no gradient of its radial
    features for the length's. That gradient would be a sum over a pair of edges, so pairs require it.
    Without pairs it saves work unless the parameters need that gradient anyway."""
    kernels = [
        n for n in network.consumers if isinstance(n, KernelNode) and isinstance(n.operation, RowwiseOp)
    ]
    if len(kernels) < len(network.consumers) or any(
        operand in network.values and spec.access != "row"  # type: ignore[union-attr]
        for node in kernels
        for operand, spec in zip(node.operands, node.operation.inputs)
    ):
        return False
    return bool(network.pairing) or (not has_active_parameters and all(n.indices for n in kernels))


def _apply_terms(
    builder: ProgramBuilder,
    node: KernelNode,
    terms: Iterable[DerivativeTerm],
    available: Sequence[Value | None],
    targets: Sequence[Value],
    propagates_copies: bool = True,
) -> Iterator[tuple[Value, Value]]:
    """Add the kernels of a derivative of `node`. `available` and `targets` are what each term's `arguments`
    and `results` index. Yields each target with its term."""
    for operation, arguments, results, size_numbers in terms:
        operands = [x for number in arguments if (x := available[number])]
        types, sizes = [targets[n].type for n in results], [node.sizes[n] for n in size_numbers]
        outputs = builder.add_kernel(operation, operands, node.indices, sizes, types, name="d")
        for number, (result, output) in enumerate(zip(results, outputs)):
            is_rowwise = propagates_copies and isinstance(operation, RowwiseOp)
            copied = find_copied_input(operation, number) if is_rowwise else None
            yield targets[result], output if copied is None else operands[copied]


def _list_seeded(grad_outputs: Sequence[Value | None]) -> tuple[int, ...]:
    return tuple(n for n, grad_output in enumerate(grad_outputs) if grad_output)


def _apply_vjp(
    builder: ProgramBuilder, node: KernelNode, required: tuple[int, ...], grad_outputs: Sequence[Value | None]
) -> Contributions:
    if not (required and (seeded := _list_seeded(grad_outputs))):
        return ()
    if isinstance(node.operation, Convolution) and node.operation.epilogue:
        return _apply_epilogue_vjp(builder, node, required, grad_outputs[0])
    terms = _derive_vjp_terms(node.operation, required, seeded)
    return _apply_terms(builder, node, terms, [*node.operands, *grad_outputs], node.operands)


def _apply_radial_vjp(
    builder: ProgramBuilder,
    node: Node,
    required: tuple[int, ...],
    grad_outputs: Sequence[Value | None],
    length: Value,
    slopes: Mapping[Value, Value],
) -> Contributions:
    assert isinstance(node, KernelNode)
    # A slope that is also an operand is read once, so its matrix products are shared.
    operands = [*node.operands]
    operands += dict.fromkeys(slopes[x] for x in node.operands if x in slopes and slopes[x] not in operands)
    slope_numbers = tuple((n, operands.index(slopes[x])) for n, x in enumerate(node.operands) if x in slopes)
    terms = derive_radial_vjp(node.operation, slope_numbers, required, _list_seeded(grad_outputs))
    available = [*operands, length, *grad_outputs]
    return [(length, None), *_apply_terms(builder, node, terms, available, [*operands, length])]


def split_epilogue(builder: ProgramBuilder, node: KernelNode) -> tuple[KernelNode, KernelNode]:
    """Return the convolution of `node` and its epilogue, as two nodes that are not yet in `builder`."""
    conv, (output,) = node.operation, node.outputs
    assert isinstance(conv, Convolution) and conv.epilogue
    batch, _, sides = conv.grids(node.sizes)  # type: ignore[arg-type]
    row_type = SizeType(str(output.shape[0]))
    sizes = builder.add_extern("count_pixels", conv.hexagonal, batch, *sides, outputs={"pixels": row_type})
    target = Value("h", TensorType((output.shape[0], conv.target.width)))
    return (
        replace(node, operation=replace(conv, epilogue=None), operands=node.operands[:2], outputs=(target,)),
        replace(node, operation=conv.epilogue, operands=(target, *node.operands[2:]), sizes=sizes),
    )


def _apply_epilogue_vjp(
    builder: ProgramBuilder, node: KernelNode, required: tuple[int, ...], grad_output: Value | None
) -> Iterator[tuple[Value, Value | None]]:
    """The fused kernel does not store the epilogue's argument, so the rule reads its result instead."""
    convolution, epilogue = split_epilogue(builder, node)
    rule, operands = find_epilogue_rule(epilogue.operation), epilogue.operands
    assert rule, f"{node.operation.name}: the epilogue's gradient needs its argument"
    # The source and the filter both reach the epilogue's first operand.
    sources = {number: rule.sources[max(number - 1, 0)] for number in required}
    gradients = {len(operands): grad_output}
    if missing := tuple(sorted(set(sources.values()) - gradients.keys())):
        terms, available = derive_epilogue_vjp(epilogue.operation, missing), [*node.outputs, *operands[1:]]
        # Distinct targets, since one value may be several operands.
        targets = [replace(operand) for operand in operands]
        for target, term in _apply_terms(builder, epilogue, terms, [*available, grad_output], targets):
            gradients[targets.index(target)] = term
    yield from ((node.operands[n], gradients.get(source)) for n, source in sources.items() if n > 1)
    convolution_inputs = tuple(number for number in required if number < 2)
    yield from _apply_vjp(builder, convolution, convolution_inputs, [gradients.get(rule.sources[0])])
