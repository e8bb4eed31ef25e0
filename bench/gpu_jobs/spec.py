"""`nequip.geq` and `mace.geq`, eager and as CUDA graphs, beside the same models in e3nn."""

from collections.abc import Iterator
from copy import deepcopy

import ase.io
import numpy as np
import torch
from torch import nn

import gcomp
from bench.bases import build_dense_bases
from bench.gpu_jobs.workloads import Check, Workload, capture_cuda_graph
from bench.inputs import EXAMPLES, Atoms, create_system
from bench.measure import Settings, Work
from bench.peers import replace_convolutions
from bench.reference_models import copy_weights, list_weights, mace, points
from bench.suites.potentials import compute_energy_and_forces, create_inference_step, create_training_step
from gcomp.atoms import predict
from gcomp.atoms.ase import structures
from gcomp.atoms.replay import CudaGraphPredictor

_MOLECULE_BATCH_SIZE = 32


def create_workloads(name: str, mode: str, library: str, settings: Settings) -> Iterator[Check | Workload]:
    reference, cutoff = (points.NequIP(), 5.0) if name == "nequip" else (mace.MACE(build_dense_bases), 6.0)
    model = getattr(gcomp.load(EXAMPLES / f"{name}.geq"), type(reference).__name__)()
    copy_weights(model, reference)
    model, reference = model.to(settings.device), reference.to(settings.device)
    oracle = deepcopy(reference).double()
    create_step = create_inference_step if mode == "forces" else create_training_step
    on_gpu = settings.device.type == "cuda"

    if (name, mode) == ("nequip", "training"):
        yield from _create_molecule_workloads(model, reference, library, cutoff, settings)
    for index, atom_count in enumerate((100, 3000 if mode == "forces" else 1000) if on_gpu else (21,)):
        system = create_system(atom_count, cutoff, settings)
        species = torch.randint(2, (system.count,), device=settings.device)
        if library == "gcomp":
            graph = gcomp.Graph(system.edge_index, system.count)
            steps = {"": create_step(model, species, system, graph)}
            if mode == "forces":
                steps["padded replay"] = _create_replay_step(model, species, system.vectors, graph, cutoff)
            if on_gpu:
                steps["CUDA graph"] = capture_cuda_graph(steps[""])
        else:
            steps = {"": create_step(replace_convolutions(reference, library, system), species, system)}
        for variant, step in steps.items():
            if index == 0:
                expected = create_step(oracle, species, system._replace(vectors=system.vectors.double()))
                yield Check(variant or "eager", step, expected, 1e-3)
            yield Workload(f"{system.count} atoms", str(system), step, variant)


def _create_replay_step(
    model: nn.Module, species: torch.Tensor, vectors: torch.Tensor, graph: gcomp.Graph, cutoff: float
) -> Work:
    """Unlike a bare replay, this includes copying, padding and sorting the edges, as dynamics needs."""
    predictor = CudaGraphPredictor(cutoff)
    return lambda: predictor(model, species, vectors, graph)[:2]


def _create_molecule_workloads(
    model: nn.Module, reference: nn.Module, library: str, cutoff: float, settings: Settings
) -> Iterator[Check | Workload]:
    """The parameter gradients of a loss on the labelled forces of `molecules.extxyz`."""
    frame_count = _MOLECULE_BATCH_SIZE if settings.device.type == "cuda" else 2
    frames = ase.io.read(EXAMPLES / "molecules.extxyz", f":{frame_count}")
    elements = sorted({symbol for frame in frames for symbol in frame.symbols})
    species, vectors, graph, _ = structures(frames, elements, cutoff, device=settings.device)
    labels = vectors.new_tensor(np.vstack([frame.get_forces() for frame in frames]))
    system = Atoms(len(species), torch.stack([graph.senders.index, graph.receivers.index]), vectors)

    def compute_gradients(model: nn.Module, forces: torch.Tensor) -> list[torch.Tensor]:
        loss = (forces - labels).square().mean()
        return [torch.cat([g.flatten() for g in torch.autograd.grad(loss, list_weights(model))])]

    def create_peer_step(peer: nn.Module, system: Atoms) -> Work:
        return lambda: compute_gradients(peer, compute_energy_and_forces(peer, species, system, True)[1])

    def run_gcomp_step() -> list[torch.Tensor]:
        return compute_gradients(model, predict(model, species, vectors, graph).forces)

    step = run_gcomp_step
    if library != "gcomp":
        step = create_peer_step(replace_convolutions(reference, library, system), system)
    expected = create_peer_step(deepcopy(reference).double(), system._replace(vectors=vectors.double()))
    yield Check("molecules.extxyz", step, expected, 1e-3)
    yield Workload("molecules.extxyz", f"{frame_count} molecules, {system}", step)
