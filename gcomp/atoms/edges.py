"""From positions, cells and shifts to edge vectors."""

import torch

from gcomp.atoms import operations
from gcomp.atoms.arguments import check_shape, check_vectors, coerce_cells, coerce_graph
from gcomp.runtime.graph import Graph


def edge_vectors(
    positions: torch.Tensor,
    graph: Graph | torch.Tensor,
    cell: torch.Tensor | None = None,
    shifts: torch.Tensor | None = None,
) -> torch.Tensor:
    """`positions[sender] - positions[receiver] + shifts @ cell`, as `[edges, 3]`.

    The rows of `cell` are the lattice vectors. It is `[3, 3]`, or `[graphs, 3, 3]` if the graph has a batch.
    `shifts` is `[edges, 3]`, and counts the cells to the sender's image.
    """
    check_vectors(positions, "positions")
    graph = coerce_graph(graph, positions.shape[0], None, positions)
    atoms = graph.num_receivers
    ends = (positions, positions[:atoms])
    edges = (*graph.senders, *graph.receivers, [graph.num_edges, graph.num_nodes, atoms])
    if cell is None and shifts is None:
        return operations.open_differences(*ends, *edges)
    if cell is None or shifts is None:
        raise ValueError("a periodic structure needs both cell and shifts, but only one of them is given")
    check_shape(shifts, "shifts", (graph.num_edges, 3), positions)
    cells = coerce_cells(cell, graph, positions).flatten(1)
    if graph.batch is None:
        cells = cells.expand(atoms, 9)
    else:
        cells = operations.gather_cells(cells, *graph.batch, [atoms, graph.batch.targets])
    return operations.periodic_differences(*ends, shifts.to(positions.dtype), cells, *edges)
