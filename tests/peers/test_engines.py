"""Converted potentials on domains with ghost atoms, and as native libraries."""

import pytest
import torch

from gcomp.atoms import predict
from gcomp.atoms.lammps import save_model
from gcomp.export import to_native
from gcomp.interop import convert_potential
from tests.export.native import Library
from tests.peers.small_potentials import (
    CPU_REPEATS,
    CUTOFF,
    HOSTS,
    SPECIES,
    build_crystal,
    create_host_model,
    create_potential_arguments,
)


@pytest.mark.parametrize("name", HOSTS)
def test_a_host_exchanges_ghosts_between_its_layers(name, tmp_path):
    """Saving compares the energies and the forces with and without ghosts."""
    save_model(convert_potential(create_host_model(name)), tmp_path / "model.pt")
    requirements = torch.load(tmp_path / "model.pt", weights_only=False).requirements
    assert requirements.exchange_widths and not requirements.needs_symmetry


@pytest.mark.parametrize("name", HOSTS)
def test_a_native_library_matches_the_converted_potential(name, tmp_path):
    to_native(potential := convert_potential(create_host_model(name)), tmp_path)
    arguments = create_potential_arguments(build_crystal(CPU_REPEATS), SPECIES, CUTOFF)
    status, (_, energies, forces, _) = Library(tmp_path).run_potential(*arguments)
    with torch.no_grad():
        expected = predict(potential, *arguments)
    assert status == 0 and f"#define MODEL_CUTOFF {CUTOFF}" in (tmp_path / "model.h").read_text()
    assert energies == pytest.approx(expected.atom_energies.numpy(), abs=1e-9)
    assert forces == pytest.approx(expected.forces.flatten().numpy(), abs=1e-9)
