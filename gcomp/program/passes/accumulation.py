"""Fuses an `add` with its two row-wise producers: the later one computes both terms. So the gradient of a
normalisation is written once."""

from collections import Counter
from dataclasses import replace

from gcomp.algebra.rewrites import add_term, is_memory_bound, select_outputs
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import get_extent
from gcomp.program.ir import KernelNode, Node, Program, Value
from gcomp.program.passes.cleanup import remove_unused_outputs
from gcomp.program.passes.inlining import merge_layers

# In output rows: without fusion, one term is written, both are read and the sum is written.
_SAVED_TRAFFIC = 4


def fuse_accumulations(program: Program) -> Program:
    nodes: dict[int, Node] = dict(enumerate(program.nodes))
    positions = {output: position for position, node in nodes.items() for output in node.outputs}
    use_counts = Counter([*program.outputs, *(value for node in program.nodes for value in node.inputs)])
    for addition in program.find_calls("add"):
        terms = sorted(
            (x for x in addition.inputs if x in positions and use_counts[x] == 1), key=positions.__getitem__
        )
        replaced = list(dict.fromkeys(positions[x] for x in (*terms, *addition.outputs)))
        if len(replaced) == 3 and (
            new_nodes := _fuse(nodes[replaced[0]], nodes[replaced[1]], terms, addition)
        ):
            use_counts.subtract(value for position in replaced for value in nodes.pop(position).inputs)
            nodes.update(zip((replaced[1], replaced[0]), new_nodes))
            use_counts.update(value for node in new_nodes for value in node.inputs)
            positions[addition.outputs[0]] = replaced[1]
    return program.replace_nodes(node for _, node in sorted(nodes.items()))


def _fuse(early: Node, late: Node, terms: list[Value], addition: Node) -> list[Node] | None:
    """Return the replacement of `late`, and that of `early` if it has other outputs."""
    first, second = terms
    if not (isinstance(early, KernelNode) and isinstance(late, KernelNode)):
        return None
    if not (isinstance(early.operation, RowwiseOp) and isinstance(late.operation, RowwiseOp)):
        return None
    if not is_memory_bound(late.operation) or _get_iteration_space(early) != _get_iteration_space(late):
        return None
    term, inputs, _ = select_outputs(early.operation, (early.outputs.index(first),))
    output = late.outputs.index(second)
    if term.outputs != (late.operation.outputs[output],) or term.outputs[0].access != "row":
        return None
    term_operands = list(zip([early.operands[n] for n in inputs], term.inputs))
    late_operands = list(zip(late.operands, late.operation.inputs))
    added = [operand for operand in dict.fromkeys(term_operands) if operand not in late_operands]
    added_traffic = sum(spec.width for _, spec in added if spec.access == "row")
    if not is_memory_bound(term) or added_traffic >= _SAVED_TRAFFIC * term.outputs[0].width:
        return None
    numbers = list(map((late_operands + added).index, term_operands))
    fused = replace(
        late,
        operation=add_term(late.operation, output, term, numbers, [spec for _, spec in added]),
        operands=late.operands + tuple(operand for operand, _ in added),
        outputs=tuple(addition.outputs[0] if x is second else x for x in late.outputs),
        layers=merge_layers(early, late),
    )
    remaining = [x for x in early.outputs if x is not first]
    return [fused, remove_unused_outputs(early, remaining)] if remaining else [fused]


def _get_iteration_space(node: KernelNode) -> object:
    return node.indices, list(map(get_extent, node.sizes))
