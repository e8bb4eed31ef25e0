"""Lets a point convolution of species embeddings multiply by its matrix once a node, and not once an edge."""

from dataclasses import replace

from gcomp.algebra.rowwise import RowwiseOp
from gcomp.algebra.species import create_flattening, split_by_species
from gcomp.lowering.indexed import lower_gather
from gcomp.program.builder import ProgramBuilder
from gcomp.program.cost import EDGES_PER_NODE, estimate_row_flops
from gcomp.program.ir import KernelNode, Program
from gcomp.program.passes.folding import add_identity, is_table_gather

# A FLOP outside a matrix product takes about this many times as long as one inside.
_VECTOR_FACTOR = 2
# The estimate leaves out the memory traffic of the sums, so a narrow advantage is none.
_MIN_SPEEDUP = 1.25
# The work grows with the species count. Past this one, it is not worth an estimate.
_MAX_SPECIES_COUNT = 16


def reassociate_species(program: Program) -> Program:
    builder = ProgramBuilder(program)
    for node in program.nodes:
        gather = program.producers.get(node.operands[0]) if isinstance(node, KernelNode) else None
        if not (is_table_gather(gather) and _add_split_convolution(builder, node, gather)):  # type: ignore[arg-type]
            builder.append(node)
    return program.replace_nodes(builder.nodes)


def _add_split_convolution(builder: ProgramBuilder, node: KernelNode, gather: KernelNode) -> bool:
    """Add the nodes that replace `node`, if that is profitable. Returns whether it is."""
    op, (table,) = node.operation, gather.operands
    species_count, width = map(int, table.shape)
    if not isinstance(op, RowwiseOp) or species_count > _MAX_SPECIES_COUNT:
        return False
    if not (operations := split_by_species(op, species_count)):
        return False
    summation, projection = operations
    # Edge pairs halve the matrix products of `op`, and nothing else.
    paired_cost = estimate_row_flops(op, _VECTOR_FACTOR) - estimate_row_flops(op, 0) / 2
    edge_cost, node_cost = (estimate_row_flops(part, _VECTOR_FACTOR) for part in operations)
    if _MIN_SPEEDUP * (edge_cost + node_cost / EDGES_PER_NODE) > paired_cost:
        return False
    _, harmonics, radial, matrix = node.operands
    builder.layers = node.layers
    identity = add_identity(builder, matrix, species_count)
    one_hot = builder.apply(lower_gather(species_count), identity, indices=gather.indices, name="one_hot")
    flattened = builder.apply(create_flattening(species_count, width), identity, table, name="table")
    moments = builder.apply(summation, one_hot, harmonics, radial, indices=node.indices, name="moments")
    operands = moments, flattened, matrix
    builder.append(replace(node, operation=projection, operands=operands, indices=(), sizes=node.sizes[2:]))
    return True
