"""Structures of every kind, and the comparison of an accelerated potential with its host."""

import copy
from unittest import mock

import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.singlepoint import SinglePointCalculator

import gcomp
from gcomp.runtime.extern_ops import pairs

ELEMENTS = {"H": 1, "C": 6, "O": 8, "Si": 14, "Cu": 29}


def rattle_atoms(atoms):
    atoms.rattle(0.05, seed=1)
    return atoms


def create_crystal(repeat=1):
    return rattle_atoms(bulk("SiC", "zincblende", 4.36).repeat(repeat))


# The crystal's cell is so small that atoms meet their own images.
STRUCTURES = {
    "molecule": [rattle_atoms(molecule("CH3OH", vacuum=8))],
    "crystal": [create_crystal()],
    "slab": [rattle_atoms(fcc111("Cu", (1, 2, 2), vacuum=8))],
    "atom": [Atoms("O", cell=[20, 20, 20])],
}
STRUCTURES["batch"] = [atoms for (atoms,) in STRUCTURES.values()]


def add_labels(atoms):
    atoms = atoms.copy()
    atoms.info["energy"], atoms.arrays["forces"] = -5.0 * len(atoms), 0 * atoms.positions
    atoms.calc = SinglePointCalculator(atoms, energy=atoms.info["energy"], forces=atoms.arrays["forces"])
    return atoms


def accelerate_copy(host, **options):
    return gcomp.accelerate(copy.deepcopy(host), **options)


def compute_results(model, predict, training):
    """Energies, forces and stress and, in training, the weight gradients of a loss on all three."""
    outputs = predict(model.train(training))
    if training:
        loss = sum((output - 0.1).square().sum() for output in outputs)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        outputs += torch.autograd.grad(loss, weights, materialize_grads=True)
    model.eval()
    return outputs


def assert_within(actual, expected, tolerance):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = torch.as_tensor(ours).detach(), torch.as_tensor(theirs).detach()
        assert ours.shape == theirs.shape
        if theirs.numel():
            assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max(), f"result {number}"


def assert_agree(ours, host, predict, tolerance, training=True):
    assert_within(
        compute_results(ours, predict, training), compute_results(host, predict, training), tolerance
    )


def assert_agree_on_pairs(ours, host, predict, tolerance):
    """Without a lower threshold, the structures would have too few edges for pairs."""
    find_pairs, results = pairs._find_pairs, []

    def record_pairs(*args):
        results.append(find_pairs(*args))
        return results[-1]

    with mock.patch.multiple(pairs, MIN_EDGES_PER_THREAD=0, _find_pairs=record_pairs):
        for training in (False, True):
            assert_agree(ours, host, predict, tolerance, training)
    assert len(results) == 2 and all(results)


def run_calculator(calculator, atoms):
    atoms = atoms.copy()
    atoms.calc = calculator
    return [atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()]


def assert_trained_alike(ours, host, before):
    """The steps that the weights took, all together."""
    start = torch.nn.utils.parameters_to_vector(before.parameters())
    steps = [torch.nn.utils.parameters_to_vector(model.parameters()) - start for model in (ours, host)]
    assert steps[1].any()
    assert_within(steps[:1], steps[1:], 1e-4)


def list_details(model):
    return str(gcomp.interop.report(model))
