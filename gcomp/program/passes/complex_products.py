"""Computes the complex matrix products on edges, as in a linear map of SO(2), with three real ones."""

from dataclasses import replace

from gcomp.algebra.complex_products import split_complex_products
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.program.builder import ProgramBuilder, get_extent
from gcomp.program.ir import KernelNode, Program
from gcomp.program.regions import list_edge_extents


def use_three_products(program: Program) -> Program:
    """Each call adds the matrices, which pays only for many rows. A graph's edges are many."""
    builder, edge_extents = ProgramBuilder(program), list_edge_extents(program)
    for node in program.nodes:
        is_rowwise = isinstance(node, KernelNode) and isinstance(node.operation, RowwiseOp)
        if is_rowwise and get_extent(node.sizes[0]) in edge_extents:  # type: ignore[union-attr]
            node = _rewrite_kernel(builder, node)  # type: ignore[arg-type]
        builder.append(node)
    return program.replace_nodes(builder.nodes)


def _rewrite_kernel(builder: ProgramBuilder, node: KernelNode) -> KernelNode:
    if not (split := split_complex_products(node.operation)):  # type: ignore[arg-type]
        return node
    builder.layers, operands = node.layers, list(node.operands)
    operands.append(builder.apply(split.add_matrices, operands[split.matrix], name="matrices"))
    operands[split.rows] = builder.apply(split.extend_rows, operands[split.rows])
    return replace(node, operation=split.product, operands=tuple(operands))
