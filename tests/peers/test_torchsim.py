import pytest
import torch

from gcomp.atoms.ase import Calculator
from tests.atoms.potentials import CUTOFF, ELEMENTS, STRUCTURES, create_small_model

ts = pytest.importorskip("torch_sim")

from torch_sim.models.interface import validate_model_outputs  # noqa: E402

from gcomp.atoms.torchsim import Model  # noqa: E402
from tests.atoms.potentials import SPEC  # noqa: E402
from tests.specs import load_package  # noqa: E402

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_passes_the_validation_of_torchsim(dtype):
    model = load_package(SPEC.replace("index[3]", "index[5]")).Small().to(dtype)
    validate_model_outputs(Model(model, ["Si", "Mg", "Fe", "C", "H"], CUTOFF), CPU, dtype)


def test_a_batch_of_different_structures_matches_the_calculator():
    model, structures = create_small_model(), [create() for create in STRUCTURES.values()]
    state = ts.io.atoms_to_state(structures, CPU, torch.float64)
    results, calculator = Model(model, ELEMENTS, CUTOFF)(state), Calculator(model, ELEMENTS, CUTOFF)
    for index, structure in enumerate(structures):
        structure.calc = calculator
        assert results["energy"][index].item() == pytest.approx(structure.get_potential_energy())
        assert results["forces"][state.system_idx == index].numpy() == pytest.approx(structure.get_forces())
        if structure.cell.rank == 3:
            assert results["stress"][index].numpy() == pytest.approx(structure.get_stress(voigt=False))


def test_relaxation_lowers_the_forces_and_dynamics_conserves_energy():
    model = Model(create_small_model(), ELEMENTS, CUTOFF)
    state = ts.io.atoms_to_state([STRUCTURES[name]() for name in ("crystal", "slab")], CPU, torch.float64)
    first = model(state)
    relaxed = ts.optimize(state.clone(), model, optimizer=ts.Optimizer.fire, max_steps=100)
    assert (relaxed.energy < first["energy"]).all()
    assert relaxed.forces.abs().max() < first["forces"].abs().max()

    def compute_energies(state):
        kinetic = ts.calc_kinetic_energy(
            masses=state.masses, momenta=state.momenta, system_idx=state.system_idx
        )
        return kinetic, kinetic + state.energy

    state = ts.nve_init(state, model, kT=torch.tensor(0.03))
    _, initial = compute_energies(state)
    for _ in range(50):
        state = ts.nve_step(state, model, dt=torch.tensor(0.01))
    kinetic, final = compute_energies(state)
    assert ((final - initial).abs() < 1e-3 * kinetic).all()


def test_an_unknown_element_is_named():
    structure = STRUCTURES["crystal"]()
    structure.symbols[0] = "Fe"
    with pytest.raises(ValueError, match="holds Fe"):
        Model(create_small_model(), ELEMENTS, CUTOFF)(ts.io.atoms_to_state(structure, CPU, torch.float64))
