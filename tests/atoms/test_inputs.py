"""Further inputs by name, per-atom stresses, labels and reference energies."""

from functools import cache

import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

import gcomp
from gcomp.atoms import CudaGraphPredictor, predict
from gcomp.atoms.ase import Calculator, structures
from gcomp.atoms.labels import batch_inputs, batch_labels, fit_reference_energies
from tests.atoms.cuda_graphs import DEVICES, record_captures
from tests.atoms.potentials import CUTOFF, ELEMENTS, STRUCTURES, Springs
from tests.oracles.compare import assert_close
from tests.specs import load_package

SPEC = f"""
group O3
model M(
    species: nodes of index[3], r: edges of 1o, g: graph,
    charge: 0e, spin: index[3], field: 1o, moment: nodes of 0e
) {{
    scale = lookup(sender(species, g), [1, 2, 4]) * envelope(norm(r), {CUTOFF})
    dipole = aggregate(reverse(r * scale, r, g), g)
    return dot(dipole, broadcast(field, g)) + broadcast(charge * lookup(spin, [1, 10, 100]), g) * moment
}}
"""
NAMES = ["charge", "spin", "field", "moment"]


@cache
def load_model():
    return load_package(SPEC).M()


def create_frames():
    frames = [STRUCTURES["crystal"](), STRUCTURES["molecule"]()]
    for n, frame in enumerate(frames):
        frame.info |= {"charge": -1 - n, "spin": n, "field": np.array([0.1, n, -0.3])}
        frame.new_array("moment", np.arange(1.0, len(frame) + 1))
    return frames


def convert(atoms, device=None):
    return structures(atoms, ELEMENTS, CUTOFF, torch.float64, device)


def test_a_batch_equals_its_structures_with_plain_numbers_as_inputs():
    frames = create_frames()
    batch = predict(load_model(), *convert(frames), **batch_inputs(frames, NAMES, torch.float64))
    singles = [predict(load_model(), *convert(f), **f.info, moment=f.arrays["moment"]) for f in frames]
    assert_close(batch.energy, torch.stack([single.energy for single in singles]))
    assert_close(batch.forces, torch.cat([single.forces for single in singles]))
    without_field = predict(
        load_model(), *convert(frames), charge=[-1, -2], spin=1, field=[0, 0, 0], moment=1
    )
    assert without_field.energy.tolist() == [-20, -80]


def test_the_energy_has_a_gradient_in_an_input():
    field, arguments = torch.ones(3, dtype=torch.float64, requires_grad=True), convert(create_frames()[1])
    energy = predict(load_model(), *arguments, charge=0, spin=0, field=field, moment=0).energy
    assert energy != 0
    assert_close(torch.autograd.grad(energy, field)[0].sum(), energy)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"feld": 1}, TypeError, "no input 'feld'; its further inputs are .*'field'"),
        ({"field": [1, 2]}, ValueError, r"field is `1o`, so it should have the shape \[2, 3\]"),
        ({"charge": "one"}, TypeError, "charge should be a number"),
    ],
)
def test_a_bad_input_is_named(inputs, error, message):
    with pytest.raises(error, match=message):
        predict(load_model(), *convert(create_frames()), **inputs)


def test_the_calculator_follows_changes_of_its_inputs():
    atoms = create_frames()[1]
    atoms.calc = Calculator(load_model(), ELEMENTS, CUTOFF)

    def assert_is_current(**overrides):
        inputs = atoms.info | {"moment": atoms.arrays["moment"]} | overrides
        assert atoms.get_potential_energy() == pytest.approx(
            predict(load_model(), *convert(atoms), **inputs).energy.item()
        )

    assert_is_current()
    atoms.info["field"][0] = 5
    assert_is_current()
    atoms.arrays["moment"][0] = 7
    assert_is_current()
    atoms.calc.set(charge=3)
    assert_is_current(charge=3)
    del atoms.info["spin"]
    with pytest.raises(ValueError, match=r"no input 'spin'; set atoms\.info"):
        atoms.get_potential_energy()


def test_a_torch_model_gets_a_number_for_each_structure_and_its_cutoff_is_checked():
    class Charged(Springs):
        def forward(self, species, vectors, graph, charge):
            return super().forward(species, vectors, graph) * charge[graph.batch.index]

    atoms = STRUCTURES["molecule"]()
    atoms.calc = Calculator(Charged(), ELEMENTS, CUTOFF, charge=2)
    assert atoms.get_potential_energy() == pytest.approx(
        2 * predict(Springs(), *convert(atoms)).energy.item()
    )
    with pytest.warns(UserWarning, match="energies will jump"):
        Calculator(Charged(), ELEMENTS, 2.0, charge=2).get_potential_energy(atoms)


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_reads_new_inputs_and_pads_a_model_with_reverse(device, monkeypatch):
    captures, predictor = record_captures(device, monkeypatch), CudaGraphPredictor(CUTOFF)
    arguments = load_model(), *convert(create_frames(), device)
    for n in range(2):
        inputs = {"charge": n, "spin": [n, 2], "field": [n, 1, 2], "moment": 1, "atom_stresses": True}
        torch.testing.assert_close(predictor(*arguments, **inputs), predict(*arguments, **inputs))
    assert len(captures) == 1


class ShiftedLennardJones(torch.nn.Module):
    def forward(self, species, vectors, graph):
        c6 = vectors.square().sum(1) ** -3
        pairs = 2 * (c6 * c6 - c6 - CUTOFF**-12 + CUTOFF**-6)
        return vectors.new_zeros(graph.num_receivers).index_add(0, graph.receivers.index, pairs)


@pytest.mark.filterwarnings("ignore:the model gives a force")
def test_atom_stresses_are_those_of_ases_pair_potential():
    atoms = STRUCTURES["crystal"]().repeat((2, 1, 1))
    atoms.rattle(0.2)
    atoms.calc = Calculator(ShiftedLennardJones(), ELEMENTS, CUTOFF)
    atoms.get_forces()
    np.testing.assert_allclose(atoms.get_stresses(), LennardJones(rc=CUTOFF).get_stresses(atoms), atol=1e-13)


def test_atom_stresses_sum_to_each_structures_stress_with_ghosts_too():
    frames = [STRUCTURES[name]() for name in ("slab", "crystal", "molecule")]
    species, vectors, graph, cell = convert(frames)
    prediction = predict(Springs(), species, vectors, graph, cell, atom_stresses=True)
    parts = prediction.atom_stresses.split([len(frame) for frame in frames])
    assert_close(torch.stack([part.sum(0) for part in parts]), prediction.stress)
    count, senders = len(species), graph.senders.index
    ghosts = gcomp.Graph(
        torch.stack([senders + count, graph.receivers.index]), 2 * count, count, graph.batch.index
    )
    unfolded = predict(Springs(), species.repeat(2), vectors, ghosts, cell, atom_stresses=True)
    assert_close(sum(unfolded.atom_stresses.split(count)), prediction.atom_stresses)
    with pytest.raises(ValueError, match="needs a cell"):
        predict(Springs(), species, vectors, graph, atom_stresses=True)


def test_labels_have_the_shapes_of_a_prediction_and_ignore_constraints():
    frames = create_frames()
    for frame in frames:
        frame.calc = EMT()
    forces, stress = (
        np.concatenate([frame.get_forces() for frame in frames]),
        frames[0].get_stress(voigt=False),
    )
    frames[1].set_constraint(FixAtoms([0]))
    labels = batch_labels(frames, {"H": 1, "O": 10, "Cu": 100}, torch.float64, stress_key="stress")
    np.testing.assert_allclose(
        labels.energy + torch.tensor([110, 22]), [frame.get_potential_energy() for frame in frames]
    )
    assert np.array_equal(labels.forces, forces) and labels.atom_counts.tolist() == [2, 4]
    np.testing.assert_allclose(labels.stress, [stress, np.zeros((3, 3))])
    with pytest.raises(ValueError, match="no entry for Cu, O"):
        batch_labels(frames, {"H": 1})
    frames[1].positions[1] += 1
    with pytest.raises(ValueError, match="structure 1 has no finite `energy`"):
        batch_labels(frames)


def test_reference_energies_are_recovered_and_subtracted_before_rounding():
    expected, frames = (
        {"C": -1029.86, "H": -13.61, "O": -2042.61},
        list(map(molecule, ("H2O", "CH4", "CO", "C2H6"))),
    )
    for frame in frames:
        frame.info["REF_energy"] = sum(expected[symbol] for symbol in frame.symbols)
        frame.calc = SinglePointCalculator(frame, energy=frame.info["REF_energy"] + 1e-5)
    assert (fitted := fit_reference_energies(frames, "REF_energy")) == pytest.approx(expected, abs=1e-9)
    assert batch_labels(frames, fitted, forces_key=None).energy.tolist() == pytest.approx(
        [1e-5] * 4, rel=1e-5
    )
