"""Passes that remove redundant nodes."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from gcomp.algebra.rewrites import select_outputs
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import get_kernel_key
from gcomp.program.ir import ALIAS_FUNCTIONS, ExternCall, KernelNode, Node, Program, Value, is_call


def has_effect(node: Node) -> bool:
    return isinstance(node, ExternCall) and node.kind == "effect"


def eliminate_dead_code(program: Program) -> Program:
    """Remove unused nodes, and the unused outputs of row-wise kernels."""
    used, nodes = set(program.outputs), []
    for node in reversed(program.nodes):
        if has_effect(node) or not used.isdisjoint(node.outputs):
            nodes.append(remove_unused_outputs(node, used))
            used.update(nodes[-1].inputs)
    return program.replace_nodes(reversed(nodes))


def remove_unused_outputs(node: Node, used: Collection[Value]) -> Node:
    numbers = tuple(n for n, output in enumerate(node.outputs) if output in used)
    is_rowwise = isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)
    if not (isinstance(node, KernelNode) and is_rowwise and len(numbers) < len(node.outputs)):
        return node
    operation, inputs, outputs = select_outputs(node.operation, numbers)
    if not inputs or len(outputs) < len(numbers):  # an output is constant
        return node
    operands, values = tuple(node.operands[n] for n in inputs), tuple(node.outputs[n] for n in outputs)
    return replace(node, operation=operation, operands=operands, outputs=values)


def eliminate_common_subexpressions(program: Program) -> Program:
    first_nodes: dict[Hashable, Node] = {}
    # Each output stays a tensor of its own, also behind a view.
    views = program.find_calls("rows_to_grid") + program.find_calls("restore_leading_dimensions")
    outputs = {*program.outputs, *(view.arguments[0] for view in views)}
    mapping: dict[Value, Value] = {}
    for original in program.nodes:
        node = original.substitute(mapping)
        key: Hashable = node
        if isinstance(node, KernelNode):
            key = get_kernel_key(node)
        elif isinstance(node, ExternCall) and not has_effect(node):
            key = node.function, node.arguments, *(output.type for output in node.outputs)
        if not outputs.isdisjoint(node.outputs):
            key = node
        if (first := first_nodes.setdefault(key, node)) is not node:
            mapping.update(zip(node.outputs, first.outputs))
    return program.replace_nodes(first_nodes.values(), mapping)


def remove_aliases(program: Program) -> Program:
    """Remove the identities that only differentiation and pairing need. Outputs stay distinct tensors."""
    nodes, mapping = [], dict[Value, Value]()
    for node in program.nodes:
        if is_call(node, *ALIAS_FUNCTIONS) and node.outputs[0] not in program.outputs:
            mapping[node.outputs[0]] = node.substitute(mapping).inputs[0]
        else:
            nodes.append(node)
    return eliminate_dead_code(program.replace_nodes(nodes, mapping))
