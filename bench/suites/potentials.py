"""Whole potentials from `examples/`, beside the same models in e3nn."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import nn

import gcomp
from bench.bases import build_dense_bases
from bench.inputs import EXAMPLES, Atoms, create_system
from bench.measure import Case, Settings, Work
from bench.reference_models import copy_weights, list_weights, mace, points


def compute_energy_and_forces(
    model: nn.Module, species: torch.Tensor, system: Atoms, train: bool, graph: gcomp.Graph | None = None
) -> list[torch.Tensor]:
    """Without a prepared `graph`, the model gets the edge index."""
    vectors = system.vectors.detach().requires_grad_()
    energy = model(species, vectors, system.edge_index if graph is None else graph).sum()
    (gradients,) = torch.autograd.grad(energy, vectors, create_graph=train)
    forces = gradients.new_zeros(system.count, 3).index_add(0, system.edge_index[1], gradients)
    return [energy, forces.index_add(0, system.edge_index[0], -gradients)]


def create_inference_step(
    model: nn.Module, species: torch.Tensor, system: Atoms, graph: gcomp.Graph | None = None
) -> Work:
    return lambda: compute_energy_and_forces(model, species, system, train=False, graph=graph)


def create_training_step(
    model: nn.Module, species: torch.Tensor, system: Atoms, graph: gcomp.Graph | None = None
) -> Work:
    def step() -> list[torch.Tensor]:
        energy, forces = compute_energy_and_forces(model, species, system, train=True, graph=graph)
        loss = (energy / system.count).square() + forces.square().mean()
        return [torch.cat([g.flatten() for g in torch.autograd.grad(loss, list_weights(model))])]

    return step


def _generate_cases(
    name: str, ours: nn.Module, reference: nn.Module, system: Atoms, settings: Settings
) -> Iterator[Case]:
    copy_weights(ours, reference)
    ours, reference = (model.to(settings.device, settings.dtype) for model in (ours, reference))
    species = torch.randint(2, (system.count,), device=settings.device)

    for work, step in (("energy and forces", create_inference_step), ("training step", create_training_step)):
        yield Case(
            f"{name}, {work}",
            str(system),
            step(ours, species, system),
            {"e3nn": step(reference, species, system)},
            1e-3,
            compare_memory=True,
        )


def generate_cases(settings: Settings) -> Iterator[Case]:
    models = [
        ("nequip.geq", "NequIP", points.NequIP(), 5.0, (21, 216)),
        ("mace.geq", "MACE", mace.MACE(build_dense_bases), 6.0, (216,)),
    ]
    for spec, name, reference, cutoff, counts in models:
        exact = (EXAMPLES / spec).read_text()
        tabulated = exact.replace("keep=", "tabulate=true, keep=")
        for count, (label, text) in product(counts, ((spec, exact), (f"{spec}, tabulated", tabulated))):
            ours = getattr(gcomp.loads(text), name)()
            yield from _generate_cases(
                label, ours, reference, create_system(count, cutoff, settings), settings
            )
