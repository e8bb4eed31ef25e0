"""Checks the tensors that describe structures."""

from typing import Any

import torch

from gcomp.runtime import checks
from gcomp.runtime.graph import Graph, as_graph


def check_vectors(value: Any, name: str) -> None:
    checks.check_feature(name, value, ("rows", 3), value, name)


def check_shape(value: Any, name: str, shape: tuple[int, ...], reference: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} should be a tensor, got {type(value).__name__}")
    if value.shape != shape or value.device != reference.device:
        raise ValueError(
            f"{name} should have the shape {list(shape)}, on {reference.device}; "
            f"got {list(value.shape)} on {value.device}"
        )


def coerce_graph(value: Any, atoms: int, edges: int | None, reference: torch.Tensor) -> Graph:
    graph = as_graph(value, atoms, edges, "graph", reference.device)
    if graph.num_receivers > atoms:
        raise ValueError(f"the receivers should be the first of the {atoms} atoms, got {graph.num_receivers}")
    return graph


def coerce_cells(cell: torch.Tensor, graph: Graph, reference: torch.Tensor) -> torch.Tensor:
    """Return `cell` as `[structures, 3, 3]`, in the dtype of `reference`."""
    if graph.batch is None:
        check_shape(cell, "cell, for a graph with no batch,", (3, 3), reference)
        return cell.to(reference.dtype)[None]
    shape = (graph.batch.targets, 3, 3)
    check_shape(cell, "cell, with one entry for each graph of the batch,", shape, reference)
    return cell.to(reference.dtype)
