"""Runs a potential on one domain of a structure, as a rank of a parallel simulation does."""

from typing import NamedTuple

import torch

from gcomp.atoms.inputs import Potential
from gcomp.atoms.prediction import compute_energies_and_gradients
from gcomp.runtime.domain import Domain
from gcomp.runtime.graph import Graph


class Requirements(NamedTuple):
    """What a model needs from a decomposition."""

    needs_symmetry: bool
    # The width of each exchange of a forward pass, on a graph that is symmetric only if that is needed
    exchange_widths: tuple[int, ...]


def compute_domain_gradients(
    model: Potential, domain: Domain, species: torch.Tensor, vectors: torch.Tensor, edge_index: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the energies of the owned atoms, and the gradient of all domains' energy in `vectors`. All
    receivers of `edge_index` are owned."""

    def compute_owned_energies(species: torch.Tensor, vectors: torch.Tensor, graph: Graph) -> torch.Tensor:
        if domain.is_symmetric:
            vectors = torch.cat([vectors, -vectors.index_select(0, crossing)])
        energies = model(species, vectors, graph).reshape(-1)
        return torch.where(
            torch.arange(len(energies), device=energies.device) < domain.owned_count, energies, 0
        )

    if domain.is_symmetric:
        crossing = (edge_index[0] >= domain.owned_count).nonzero()[:, 0]
        edge_index = torch.cat([edge_index, edge_index[:, crossing].flip(0)], 1)
    with domain.activate(), torch.no_grad():
        graph = Graph(edge_index, domain.node_count, non_blocking=True)
        energies, gradients = compute_energies_and_gradients(compute_owned_energies, species, vectors, graph)
    return energies[: domain.owned_count], gradients


class _ImageTransport:
    """Eight owned nodes are followed by an image of each."""

    def __init__(self) -> None:
        self.widths: list[int] = []

    def fill_ghost_rows(self, rows: torch.Tensor) -> None:
        self.widths.append(rows[0].numel())
        owned, ghosts = rows[:8], rows[8:16]
        ghosts.copy_(owned)

    def accumulate_ghost_rows(self, rows: torch.Tensor) -> None:
        owned, ghosts = rows[:8], rows[8:16]
        owned.add_(ghosts)


def find_requirements(
    model: Potential, species_count: int, cutoff: float, reference: torch.Tensor
) -> Requirements:
    """Compare `model` on a cluster with and without ghosts. Raises `ValueError` if the results differ."""
    corners = torch.cartesian_prod(*[torch.arange(2.0)] * 3)
    positions = (0.4 * cutoff * (corners + 0.1 * torch.arange(24.0).view(8, 3).sin())).to(reference)
    senders, receivers = edge_index = (1 - torch.eye(8)).nonzero().T.to(reference.device)
    species = torch.arange(8, device=reference.device) % min(species_count, 2)
    vectors = positions[senders] - positions[receivers]

    def sum_forces(energies: torch.Tensor, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """An edge and its reverse may divide their gradient in any way."""
        return energies, torch.zeros_like(positions).index_add(0, receivers, gradients).index_add(
            0, senders, -gradients
        )

    with torch.no_grad():
        expected = sum_forces(*compute_energies_and_gradients(model, species, vectors, Graph(edge_index, 8)))
    # The edges between an even and an odd atom come from images. Further ghosts change the composition.
    domain_species = torch.cat([species, species, species[::2]])
    edge_index = torch.stack([senders + 8 * ((senders + receivers) % 2), receivers])
    tolerance, cause = torch.finfo(reference.dtype).eps ** 0.5, None
    for is_symmetric in (False, True):
        domain = Domain(8, len(domain_species), is_symmetric, transport := _ImageTransport())
        try:
            actual = sum_forces(*compute_domain_gradients(model, domain, domain_species, vectors, edge_index))
        except ValueError as error:
            cause = error
            continue
        cause = None
        if all((a - b).abs().max() <= tolerance * b.abs().max() for a, b in zip(actual, expected)):
            return Requirements(is_symmetric, tuple(transport.widths))
    raise ValueError(
        f"the model cannot run on a domain of a structure: {cause}"
        if cause
        else "the model's energies or forces change when some neighbours are ghost atoms; all its message "
        "passing must be in one model from a spec, or in one from gcomp.interop.convert_potential"
    ) from cause
