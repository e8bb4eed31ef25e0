import copy
import subprocess
import sys

import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.md.verlet import VelocityVerlet

from gcomp.atoms.ase import Calculator
from tests.atoms.potentials import CUTOFF, ELEMENTS, STRUCTURES, Springs, create_small_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def attach_calculator(name, model):
    atoms = STRUCTURES[name]()
    atoms.calc = Calculator(model, ELEMENTS, CUTOFF)
    return atoms


@pytest.mark.parametrize("make", [create_small_model, Springs])
@pytest.mark.parametrize("name", STRUCTURES)
def test_forces_are_the_finite_differences_of_the_energy(name, make):
    atoms = attach_calculator(name, make())
    assert atoms.get_potential_energies().sum() == atoms.get_potential_energy()
    assert atoms.get_forces() == pytest.approx(calculate_numerical_forces(atoms, 1e-5), rel=1e-7, abs=1e-7)
    assert (np.abs(atoms.get_forces()).max() > 1e-3) == (len(atoms) > 1)


@pytest.mark.parametrize("name", ["slab", "crystal", "tiny cell"])
def test_stress_is_the_finite_difference_strain_derivative(name):
    atoms = attach_calculator(name, create_small_model())
    stress = atoms.get_stress()
    assert np.abs(stress - calculate_numerical_stress(atoms, 1e-6)).max() < 1e-7 * np.abs(stress).max()


def test_a_larger_cell_of_the_same_crystal_has_the_same_energy_for_each_atom():
    small = attach_calculator("tiny cell", create_small_model())
    large = small.repeat((3, 2, 5))
    large.calc = small.calc
    assert large.get_potential_energy() == pytest.approx(30 * small.get_potential_energy(), rel=1e-12)
    assert large.get_stress() == pytest.approx(small.get_stress(), rel=1e-10)


def test_dynamics_conserves_energy_to_the_integrators_order():
    model, errors = create_small_model(), []
    for steps in (100, 200):
        atoms, totals = attach_calculator("slab", model), []
        for _ in VelocityVerlet(atoms, 20 / steps * units.fs).irun(steps):
            totals.append(atoms.get_total_energy())
        errors.append(np.ptp(totals))
    assert errors[0] < 1e-3 * atoms.get_kinetic_energy()
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)


def test_it_follows_the_models_precision():
    model = create_small_model()
    exact = attach_calculator("crystal", model).get_forces()
    forces = attach_calculator("crystal", model.float()).get_forces()
    assert forces.dtype == np.float64
    assert 0 < np.abs(forces - exact).max() < 1e-5 * np.abs(exact).max()


def test_what_it_cannot_compute_is_reported():
    with pytest.raises(ValueError, match="holds N, Fe, but the model knows only O, H, Cu"):
        Calculator(Springs(), ELEMENTS, CUTOFF).get_potential_energy(Atoms("FeHN"))
    with pytest.raises(PropertyNotImplementedError, match="three lattice vectors"):
        attach_calculator("molecule", Springs()).get_stress()


def test_a_cutoff_shorter_than_the_specs_is_rejected():
    with pytest.raises(ValueError, match=rf"cutoff=3\.0 would drop edges .* cutoff={CUTOFF}"):
        Calculator(create_small_model(), ELEMENTS, 3.0)


def test_a_force_at_the_cutoff_of_a_torch_model_gets_a_warning():
    with pytest.warns(UserWarning, match="is its own cutoff longer"):
        Calculator(Springs(), ELEMENTS, CUTOFF - 0.2)


def test_only_the_ase_module_imports_ase_and_vesin():
    code = "import sys, gcomp.atoms; print([name for name in ('ase', 'vesin') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("failure", ["stress of a molecule", "unknown element"])
def test_results_of_the_previous_structure_do_not_survive_an_exception(failure):
    model = create_small_model()
    crystal = attach_calculator("crystal", model)
    crystal.get_potential_energy()
    other = STRUCTURES["molecule"]() if failure == "stress of a molecule" else Atoms("Fe")
    other.calc = crystal.calc
    with pytest.raises((PropertyNotImplementedError, ValueError)):
        other.get_properties(["energy", "stress"])
    if failure == "unknown element":
        with pytest.raises(ValueError, match="holds Fe"):
            other.get_potential_energy()
    else:
        assert other.get_potential_energy() == attach_calculator("molecule", model).get_potential_energy()


def test_a_model_that_resumed_training_is_evaluated_in_eval_mode():
    class NoisySprings(Springs):
        def forward(self, *arguments):
            return super().forward(*arguments) + self.training

    atoms = attach_calculator("molecule", model := NoisySprings())
    model.train()
    assert atoms.get_potential_energy() == attach_calculator("molecule", Springs()).get_potential_energy()
    assert model.training


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_reused_neighbor_list_follows_every_change_of_the_structure(name):
    random, atoms = np.random.default_rng(0), STRUCTURES[name]()
    reused = Calculator(Springs(), ELEMENTS, CUTOFF, skin=1.0)
    for step in range(40):
        atoms.positions += random.normal(0, 0.08, atoms.positions.shape)
        if step % 8 == 7:
            atoms.set_cell(atoms.cell * 0.93)
        elif step == 12:
            atoms.wrap()
        elif step == 20:
            atoms.append("H")
        elif step == 33:
            atoms.pbc = False
        expected = Calculator(Springs(), ELEMENTS, CUTOFF, skin=0)
        assert reused.get_potential_energy(atoms) == pytest.approx(expected.get_potential_energy(atoms))
        assert reused.get_forces(atoms) == pytest.approx(expected.get_forces(atoms), abs=1e-9)
    assert copy.deepcopy(reused).get_forces(atoms.copy()) == pytest.approx(reused.get_forces(atoms))
