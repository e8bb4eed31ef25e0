"""Energies and, from their gradients with respect to the edge vectors, forces and stress."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gcomp.atoms import operations
from gcomp.atoms.arguments import check_vectors, coerce_cells, coerce_graph
from gcomp.atoms.inputs import Potential, bind_inputs
from gcomp.runtime.graph import Graph


class Prediction(NamedTuple):
    """`energy` is a number and `stress` is `[3, 3]`. For a batch, each has a first axis over the graphs."""

    energy: torch.Tensor
    forces: torch.Tensor
    stress: torch.Tensor | None
    atom_energies: torch.Tensor


class DetailedPrediction(NamedTuple):
    """A `Prediction` with `atom_stresses`, `[atoms, 3, 3]`, whose sum over a structure is its `stress`."""

    energy: torch.Tensor
    forces: torch.Tensor
    stress: torch.Tensor
    atom_energies: torch.Tensor
    atom_stresses: torch.Tensor


def predict(
    model: Potential,
    species: torch.Tensor,
    vectors: torch.Tensor,
    graph: Graph | torch.Tensor,
    cell: torch.Tensor | None = None,
    *,
    atom_stresses: bool = False,
    **inputs: Any,
) -> Any:
    """Runs `model(species, vectors, graph, **inputs)` and differentiates it.

    It returns a `Prediction`, or with `atom_stresses` a `DetailedPrediction`. A stress needs a `cell`.
    The results can be differentiated again, for training. Under `torch.no_grad()` that cost is saved.
    """
    if torch.is_inference_mode_enabled():
        raise RuntimeError("forces are gradients, which inference mode forbids; use torch.no_grad()")
    if atom_stresses and cell is None:
        raise ValueError("atom_stresses=True needs a cell, by whose volume a stress is divided")
    check_vectors(vectors, "vectors")
    graph = coerce_graph(graph, species.shape[0], vectors.shape[0], vectors)
    cells = None if cell is None else coerce_cells(cell, graph, vectors)
    energies, gradients = compute_energies_and_gradients(bind_inputs(model, inputs), species, vectors, graph)

    edges = (*graph.senders, *graph.receivers, [graph.num_edges, graph.num_nodes, graph.num_receivers])
    if cells is None:
        (sent, received), stress = operations.sum_gradients(gradients, *edges), None
    else:
        add_up = (
            operations.sum_gradients_and_atom_virials
            if atom_stresses
            else operations.sum_gradients_and_virials
        )
        sent, received, *virials = add_up(gradients, vectors, *edges)
        inverse_volume = _compute_inverse_volume(cells, graph)
        stress = _sum_per_structure(virials[0], graph).unflatten(-1, (3, 3)) * inverse_volume
    energy = _sum_per_structure(energies[:, None], graph)[..., 0]
    results = energy, _pad_ghosts(received, graph) - sent, stress, energies
    if not atom_stresses:
        return Prediction(*results)
    # Each end of an edge gets half of its virial.
    halves = (_pad_ghosts(virials[0], graph) + virials[1]).unflatten(-1, (3, 3)) / 2
    if graph.batch is not None:
        # A ghost belongs to the structure of the atoms that it sends to.
        structures = graph.batch.index.new_zeros(graph.num_nodes)
        structures[graph.senders.index] = graph.batch.index[graph.receivers.index]
        structures[: graph.num_receivers] = graph.batch.index
        inverse_volume = inverse_volume[structures]
    return DetailedPrediction._make((*results, halves * inverse_volume))


def _pad_ghosts(x: torch.Tensor, graph: Graph) -> torch.Tensor:
    ghost_count = graph.num_nodes - graph.num_receivers
    return F.pad(x, (0, 0, 0, ghost_count)) if ghost_count else x


def compute_energies_and_gradients(
    model: Potential, species: torch.Tensor, vectors: torch.Tensor, graph: Graph
) -> tuple[torch.Tensor, torch.Tensor]:
    differentiable = torch.is_grad_enabled()
    if not (differentiable and vectors.requires_grad):
        vectors = vectors.detach().requires_grad_()
    with torch.enable_grad():
        energies = _flatten_atom_energies(model(species, vectors, graph), graph.num_receivers)
        (gradients,) = torch.autograd.grad(energies.sum(), vectors, create_graph=differentiable)
    return energies if differentiable else energies.detach(), gradients


def _flatten_atom_energies(energies: Any, atoms: int) -> torch.Tensor:
    if not isinstance(energies, torch.Tensor) or energies.shape not in ((atoms,), (atoms, 1)):
        actual = list(energies.shape) if torch.is_tensor(energies) else f"a {type(energies).__name__}"
        raise ValueError(f"the model should return one energy for each atom, as [{atoms}, 1]; got {actual}")
    return energies.reshape(atoms)


def _sum_per_structure(x: torch.Tensor, graph: Graph) -> torch.Tensor:
    if graph.batch is None:
        return x.sum(0)
    return operations.sum_per_structure[x.shape[1]](x, *graph.batch, [x.shape[0], graph.batch.targets])


def _compute_inverse_volume(cells: torch.Tensor, graph: Graph) -> torch.Tensor:
    """Zero for a cell with no volume, as for an isolated molecule."""
    volumes = (cells[:, 0] * torch.linalg.cross(cells[:, 1], cells[:, 2])).sum(1).abs()
    inverses = torch.where(volumes == 0, torch.inf, volumes).reciprocal()
    return inverses if graph.batch is None else inverses[:, None, None]
