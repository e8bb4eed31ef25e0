"""Specialises a program for the values of its flags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gcomp.program.ir import ExternCall, Node, Program, SizeType, Value, extract_program
from gcomp.program.passes.cleanup import has_effect


def list_flags(program: Program) -> list[Value]:
    """Return the flags that select a value or guard a call."""
    selectors = [node.arguments[0] for node in program.find_calls("select")]
    guards = [node.guard for node in program.nodes if isinstance(node, ExternCall) and node.guard]
    return list(dict.fromkeys(selectors + guards))


def split_at_flags(program: Program, flags: Sequence[Value]) -> tuple[Program, Program]:
    """Return a head, which checks the arguments and computes `flags`, and a body with all other nodes. The
    head's outputs are `flags` and then the body's inputs, whose sizes come last."""
    head_nodes = set(extract_program("", program.nodes, flags).nodes)
    for node in filter(_is_unconditional_extern, filter(has_effect, program.nodes)):
        ancestors = [*extract_program("", program.nodes, node.inputs).nodes, node]
        if all(map(_is_unconditional_extern, ancestors)):
            head_nodes.update(ancestors)
    body_nodes = tuple(node for node in program.nodes if node not in head_nodes)
    computed = {output for node in body_nodes for output in node.outputs}
    used = dict.fromkeys([*(value for node in body_nodes for value in node.inputs), *program.outputs])
    passed = tuple(sorted((x for x in used if x not in computed), key=lambda x: isinstance(x.type, SizeType)))
    head = replace(
        program, nodes=tuple(n for n in program.nodes if n in head_nodes), outputs=(*flags, *passed)
    )
    return head, replace(program, inputs=passed, nodes=body_nodes)


def _is_unconditional_extern(node: Node) -> bool:
    return isinstance(node, ExternCall) and node.function != "select" and not node.guard


def resolve_flags(program: Program, flags: Mapping[Value, bool]) -> Program:
    nodes, mapping = list[Node](), dict[Value, Value]()
    for node in program.nodes:
        if not isinstance(node, ExternCall) or _is_unconditional_extern(node):
            nodes.append(node)
        elif node.function == "select":
            flag, if_true, if_false = node.substitute(mapping).arguments
            mapping[node.outputs[0]] = if_true if flags.get(flag) else if_false
        elif node.guard and flags.get(node.guard):
            nodes.append(replace(node, guard=None))
        else:
            # Only the discarded branch of a `select` reads its outputs, so dead code elimination removes it.
            nodes.append(replace(node, guard=None, kind="pure"))
    return program.replace_nodes(nodes, mapping)
