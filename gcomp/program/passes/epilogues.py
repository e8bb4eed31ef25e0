"""Fuses a row-wise kernel into the convolution before it, which then writes its grid once."""

from collections.abc import Callable
from dataclasses import replace

from gcomp.algebra.convolution import Convolution
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import ProgramBuilder
from gcomp.program.derivative import split_epilogue
from gcomp.program.ir import KernelNode, Node, Program
from gcomp.program.passes.inlining import merge_layers

# The code of an epilogue that changes the layout grows with the width. Past this width, one more pass over
# the grid costs little beside the products.
_MAX_INTERLEAVED_WIDTH = 1024


def fuse_epilogues(program: Program) -> Program:
    current: dict[Node, Node] = {node: node for node in program.nodes}
    for node in program.kernels:
        users = program.users[node.outputs[0]]
        is_private = len(users) == 1 and node.outputs[0] not in program.outputs
        if is_private and (fused := _fuse(node, current[users[0]])):
            current[users[0]] = fused
            del current[node]
    return program.replace_nodes(current.values())


def _fuse(node: KernelNode, user: Node) -> KernelNode | None:
    conv, target = node.operation, node.outputs[0]
    if not (isinstance(conv, Convolution) and not conv.epilogue and isinstance(user, KernelNode)):
        return None
    if not isinstance(op := user.operation, RowwiseOp) or user.operands.count(target) != 1:
        return None
    order = sorted(range(len(user.operands)), key=lambda n: user.operands[n] is not target)
    loops = tuple(loop.remap_operands({old: new for new, old in enumerate(order)}) for loop in op.loops)
    epilogue = replace(op, inputs=tuple(op.inputs[n] for n in order), loops=loops)
    if not conv.can_fuse_epilogue(epilogue):
        return None
    fused = replace(conv, epilogue=epilogue)
    if (
        fused.fused_epilogue
        and fused.fused_epilogue.interleaves
        and conv.target.width > _MAX_INTERLEAVED_WIDTH
    ):
        return None
    operands = node.operands + tuple(user.operands[n] for n in order[1:])
    return replace(
        node, operation=fused, operands=operands, outputs=user.outputs, layers=merge_layers(node, user)
    )


def split_epilogues(program: Program, predicate: Callable[[KernelNode], bool] = lambda node: True) -> Program:
    """Undo the fusion of each convolution for which `predicate` holds."""
    builder = ProgramBuilder(program)
    for node in program.nodes:
        if isinstance(node, KernelNode) and getattr(node.operation, "epilogue", None) and predicate(node):
            builder.nodes += split_epilogue(builder, node)
        else:
            builder.append(node)
    return program.replace_nodes(builder.nodes)
