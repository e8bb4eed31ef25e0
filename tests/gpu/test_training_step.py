"""A built package's training step on forces, on the Triton kernels: on a GPU, or else in the interpreter."""

from importlib import import_module

import pytest
import torch
from typer.testing import CliRunner

from bench.inputs import Atoms
from bench.reference_models import copy_weights, list_weights, points
from bench.suites.potentials import compute_energy_and_forces
from gcomp.atoms import predict
from gcomp.cli.main import app
from tests.gpu.checked import DEVICE
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES

pytest.importorskip("triton")
ase_io = pytest.importorskip("ase.io")


def compute_gradients(model, forces, labels):
    return torch.autograd.grad((forces - labels.to(forces)).square().mean(), list_weights(model))


@pytest.mark.slow
def test_a_step_of_nequip_on_a_molecule_matches_e3nn(tmp_path, monkeypatch):
    from gcomp.atoms.ase import structures

    (spec := tmp_path / "built_nequip.geq").write_bytes((EXAMPLES / "nequip.geq").read_bytes())
    assert CliRunner().invoke(app, ["build", str(spec)]).exit_code == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    model, oracle = import_module("built_nequip").NequIP(), points.NequIP()
    copy_weights(model, oracle)

    molecule = min(ase_io.read(EXAMPLES / "molecules.extxyz", ":"), key=len)
    labels = torch.from_numpy(molecule.get_forces())
    species, vectors, graph, _ = structures([molecule], ["C", "H", "N", "O"], 5.0, device=DEVICE)
    forces = predict(model.to(DEVICE), species, vectors, graph).forces
    edge_index = torch.stack([graph.senders.index, graph.receivers.index]).cpu()
    system = Atoms(len(molecule), edge_index, vectors.detach().cpu().double())
    _, expected_forces = compute_energy_and_forces(oracle.double(), species.cpu(), system, True)

    assert_close(forces, expected_forces, "forces")
    gradients = compute_gradients(model, forces, labels), compute_gradients(oracle, expected_forces, labels)
    assert_close(*(torch.cat([weight.flatten() for weight in each]) for each in gradients), "gradients")
