import runpy
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import torch
import typer
from ase import Atoms
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import covalent_radii

import gcomp
from gcomp.atoms.ase import Calculator, structures
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES, assert_equivariant, randomize_weights
from tests.test_docs import ROOT, find_code_blocks


def parse_figures(script, directory, *options):
    """The number that ends each line of the form `what: number`."""
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / script, *options], cwd=directory, encoding="utf-8"
    )
    return [float(line.split()[-1].rstrip("%")) for line in output.splitlines() if ": " in line]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--spec", EXAMPLES / "mace_zbl.geq"]])
def test_the_potential_learns_and_conserves_energy(options, tmp_path):
    energy_error, force_error, force, kinetic, total = parse_figures("train_potential.py", tmp_path, *options)
    assert energy_error < 5
    assert force_error < 0.1 * force
    assert total < 0.01 * kinetic
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def compute_zbl_energy(first, second, distance):
    """As Ziegler, Biersack and Littmark, with MACE's screening length and envelope."""
    x = distance / (0.4543 * 0.529 / (first**0.3 + second**0.3))
    screening = np.dot(
        [0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4028, 0.2016]))
    )
    u = min(distance / (covalent_radii[first] + covalent_radii[second]), 1)
    return 14.3996 * first * second / distance * screening * (1 - 28 * u**6 + 48 * u**7 - 21 * u**8)


def test_an_untrained_mace_is_its_repulsion_and_its_reference_energies(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    energies = {"C": -1029.86, "H": -13.61, "N": -1485.3, "O": -2042.61}
    model = (
        gcomp.load(EXAMPLES / "mace_zbl.geq", channels=2, energies=[*energies.values()]).Potential().double()
    )
    calculator = Calculator(model, list(energies), 4.0)
    for symbols, distance in (("HH", 0.2), ("CO", 0.6), ("NH", 0.9), ("CC", 1.6)):
        dimer = Atoms(symbols, [(0, 0, 0), (0, 0, distance)], calculator=calculator)
        repulsion = dimer.get_potential_energy() - sum(map(energies.get, symbols))
        closer, exact, farther = (compute_zbl_energy(*dimer.numbers, distance + h) for h in (-1e-6, 0, 1e-6))
        assert repulsion == pytest.approx(exact, abs=1e-10)
        assert dimer.get_forces()[1, 2] == pytest.approx((closer - farther) / 2e-6, rel=1e-7)


@pytest.mark.slow
def test_attention_learns_the_dipoles(tmp_path):
    (percent,) = parse_figures("train_dipole.py", tmp_path)
    assert percent < 10


def test_the_dipole_rotates_with_the_molecules_and_ignores_padding_edges():
    model = randomize_weights(gcomp.load(EXAMPLES / "attention.geq").Dipole().double())
    frames = [molecule("CH3CONH2"), molecule("H2O"), molecule("H")]
    exact, padded = (structures(frames, ["H", "C", "N", "O"], cutoff, torch.float64) for cutoff in (3, 9))
    assert_equivariant(model, *exact[:3])
    assert padded.graph.num_edges > exact.graph.num_edges
    assert_close(model(*padded[:3]), model(*exact[:3]))


@pytest.mark.parametrize(("labels", "missing"), [({}, "energy"), ({"energy": 1.0}, "forces")])
def test_a_missing_label_is_reported(labels, missing, tmp_path):
    frames = [*ase.io.read(EXAMPLES / "molecules.extxyz", ":2"), molecule("H2O")]
    frames[2].calc = SinglePointCalculator(frames[2], **labels)
    ase.io.write(tmp_path / "data.extxyz", frames)
    read_frames = runpy.run_path(str(EXAMPLES / "train_potential.py"))["read_frames"]
    with pytest.raises(typer.BadParameter, match=f"structure 2 has no finite `{missing}`"):
        read_frames(tmp_path / "data.extxyz")


def test_the_python_in_the_potentials_page_runs(monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    names = {}
    exec("".join(find_code_blocks(ROOT / "docs" / "potentials.md", "python")), names)
    assert names["prediction"].stress.shape == (2, 3, 3)
    assert names["hessian_row"][0, 2] == -names["hessian_row"][1, 2] != 0
