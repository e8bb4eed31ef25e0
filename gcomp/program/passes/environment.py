"""Moves the environment sums and the products of an Allegro layer from the edges to their receivers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gcomp.algebra import environment
from gcomp.algebra.derivative import derive_vjp
from gcomp.algebra.linearity import is_linear
from gcomp.algebra.rewrites import has_singularity, is_copy
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import ProgramBuilder, get_extent
from gcomp.program.cost import EDGES_PER_NODE, estimate_row_flops
from gcomp.program.ir import KernelNode, Node, Program, Value
from gcomp.program.passes.cleanup import eliminate_common_subexpressions, eliminate_dead_code


class _Step(NamedTuple):
    """A channel-wise kernel that is linear in operand `number`. Its other rows come from `gathers`."""

    node: KernelNode
    number: int
    gathers: dict[Value, KernelNode]


def reassociate_environment_sums(program: Program) -> Program:
    """Replace the sum of `(x @ matrix) * basis` over a node's edges by `(sum of x * basis) @ matrix`."""
    builder = ProgramBuilder(program)
    for node in program.nodes:
        source = program.producers.get(node.inputs[0]) if _is_copy(node, "row", 0) else None
        if not (isinstance(source, KernelNode) and _add_moments(builder, program, source, node)):  # type: ignore[arg-type]
            builder.append(node)
    return program.replace_nodes(builder.nodes)


def _add_moments(builder: ProgramBuilder, program: Program, source: KernelNode, scatter: KernelNode) -> bool:
    """Add the nodes that replace `scatter`, if that is profitable. Returns whether it is."""
    op, value = source.operation, source.outputs[0]
    if not (isinstance(op, RowwiseOp) and (terms := environment.list_weighted_terms(op))):
        return False
    summation, projection = environment.split_into_moments(op)
    cost = estimate_row_flops(summation) + estimate_row_flops(projection) / EDGES_PER_NODE
    if program.users[value] != [scatter] or value in program.outputs or cost >= estimate_row_flops(op):
        return False
    builder.layers, operands = scatter.layers, list(source.operands)
    operands[terms[0].weight.rows] = _apply_to_used(builder, summation, operands, scatter.indices)
    builder.layers = source.layers
    _apply_to_used(builder, projection, operands)
    builder.nodes[-1] = replace(builder.nodes[-1], outputs=scatter.outputs)
    return True


def move_products_to_nodes(program: Program) -> Program:
    """Transpose each chain of channel-wise products with gathered rows that ends in one number a channel.

    That number is linear in the start of the chain, with coefficients that depend only on the node. They are
    the chain's gradient, so the derivatives of the products compute them once for each node.
    """
    builder, edges = ProgramBuilder(program), set()
    for node in program.nodes:
        if isinstance(node, KernelNode) and (steps := _list_steps(program, node)):
            _add_contraction(builder, program, steps)
            edges.add(node.outputs[0].shape[0])
        else:
            builder.append(node)
    if not edges:
        return program

    def estimate_cost(program: Program) -> int:
        return sum(
            estimate_row_flops(node.operation) * (EDGES_PER_NODE if get_extent(node.sizes[0]) in edges else 1)
            for node in program.kernels
        )

    # If another node reads the middle of a chain, the products on edges remain.
    result = eliminate_dead_code(eliminate_common_subexpressions(program.replace_nodes(builder.nodes)))
    return min(program, result, key=estimate_cost)


def _list_steps(program: Program, last: KernelNode) -> list[_Step]:
    """Return the chain that ends in `last`, in reverse order, if it gathers rows and reduces components."""
    channel_count, steps = int(last.outputs[0].shape[1]) if last.is_row_local else 0, list[_Step]()
    node: Node | None = last
    while channel_count > 1 and (step := _find_step(program, node, channel_count)):
        gathers = [gather for known in (*steps, step) for gather in known.gathers.values()]
        if len({(gather.indices, gather.operands[0].shape[0]) for gather in gathers}) > 1:
            break
        steps.append(step)
        node = program.producers.get(step.node.operands[step.number])
    is_reduction = steps and last.operands[steps[0].number].shape[1] != channel_count
    return steps if is_reduction and any(step.gathers for step in steps) else []


def _find_step(program: Program, node: Node | None, channel_count: int) -> _Step | None:
    if not (isinstance(node, KernelNode) and node.is_row_local and len(node.outputs) == 1):
        return None
    op, producers = node.operation, {x: program.producers.get(x) for x in node.row_operands}
    assert isinstance(op, RowwiseOp)
    gathers = {x: n for x, n in producers.items() if isinstance(n, KernelNode) and _is_copy(n, 0, "row")}
    numbers = tuple(n for n, x in enumerate(node.operands) if x in producers and x not in gathers)
    is_step = len(numbers) == 1 and environment.is_channelwise(op, channel_count) and is_linear(op, numbers)
    return _Step(node, numbers[0], gathers) if is_step and not has_singularity(op) else None


def _add_contraction(builder: ProgramBuilder, program: Program, steps: Sequence[_Step]) -> None:
    gather = next(gather for step in steps for gather in step.gathers.values())
    (table,), (output,) = gather.operands, steps[0].node.outputs
    channel_count = int(output.shape[1])
    builder.layers = steps[0].node.layers
    coefficients = builder.apply(environment.create_ones(int(table.shape[1]), channel_count), table)
    for node, number, gathers in steps:
        (term,), builder.layers = derive_vjp(node.operation, (number,), (0,)), node.layers
        available = [*(gathers[x].operands[0] if x in gathers else x for x in node.operands), coefficients]
        assert isinstance(term.operation, RowwiseOp)
        transposed = replace(term.operation, name=f"transposed_{node.operation.name}")
        coefficients = builder.apply(transposed, *(available[n] for n in term.arguments), name="coefficients")
    start = steps[-1].node.operands[steps[-1].number]
    op, operands = environment.create_contraction(int(start.shape[1]), channel_count), [start]
    source = program.producers.get(start)
    if isinstance(source, KernelNode) and isinstance(source.operation, RowwiseOp):
        terms = environment.list_weighted_terms(source.operation)
        if {(term.lanes, term.destination.offset % channel_count) for term in terms} == {(channel_count, 0)}:
            products, op = environment.split_contraction(source.operation)
            builder.layers = source.layers
            operands = [*source.operands, _apply_to_used(builder, products, source.operands)]
    builder.layers = next(step.node.layers for step in steps if step.gathers)
    _apply_to_used(builder, op, [*operands, coefficients], gather.indices)
    builder.nodes[-1] = replace(builder.nodes[-1], outputs=(output,))


def _is_copy(node: Node | None, *accesses: str | int) -> bool:
    """Whether `node` copies whole rows, with these `accesses` to its operand and its output."""
    if not (isinstance(node, KernelNode) and isinstance(op := node.operation, RowwiseOp)):
        return False
    return tuple(spec.access for spec in op.tensors) == accesses and is_copy(op)


def _apply_to_used(
    builder: ProgramBuilder, op: RowwiseOp, operands: Sequence[Value], indices: Sequence[Value] = ()
) -> Value:
    op, inputs, _ = op.remove_unused_operands()
    return builder.apply(op, *(operands[n] for n in inputs), indices=indices)
