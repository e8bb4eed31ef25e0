"""`CudaGraphPredictor`, on a GPU and against a mock of CUDA graphs on the CPU."""

import copy

import pytest
import torch

import gcomp
from gcomp.atoms import predict
from gcomp.atoms.ase import Calculator, structures
from gcomp.atoms.replay import CudaGraphPredictor
from tests.atoms.cuda_graphs import DEVICES, record_captures
from tests.atoms.potentials import CUTOFF, ELEMENTS, STRUCTURES, Springs, create_small_model


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def captures(device, monkeypatch):
    return record_captures(device, monkeypatch)


def create_crystal(seed, scale=1.0):
    atoms = STRUCTURES["crystal"]().repeat((2, 2, 1))
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    atoms.rattle(0.1, seed=seed)
    atoms.symbols[seed % len(atoms)] = "H"
    return atoms


def assert_matches_predict(predictor, model, atoms, device):
    arguments = structures(atoms, ELEMENTS, CUTOFF, torch.float64, device)
    actual = predictor(model, *arguments)
    torch.testing.assert_close(actual, predict(model, *arguments), rtol=1e-10, atol=1e-10)
    return actual, arguments.graph.num_edges


@pytest.mark.parametrize("create_model", [create_small_model, Springs])
def test_one_capture_serves_other_edges_species_and_cells(create_model, device, captures):
    predictor, model = CudaGraphPredictor(CUTOFF), create_model().to(device)
    frames = [create_crystal(seed, 1 + seed / 50) for seed in range(4)]
    results = [assert_matches_predict(predictor, model, atoms, device) for atoms in frames]
    assert len(captures) == 1 and len({edge_count for _, edge_count in results}) > 2
    assert len({float(prediction.energy) for prediction, _ in results}) == 4, "results must be copies"
    assert not any(tensor.requires_grad for tensor in results[0][0])


def test_it_recaptures_when_the_atom_count_or_the_capacity_changes(device, captures):
    predictor, model, counts = CudaGraphPredictor(CUTOFF), Springs(), []
    frames = [create_crystal(0, scale) for scale in (1, 0.7, 0.72, 1.3)]
    for atoms in (*frames, STRUCTURES["molecule"](), STRUCTURES["single atom"]()):
        assert_matches_predict(predictor, model, atoms, device)
        counts.append(len(captures))
    assert counts == [1, 2, 2, 3, 4, 5]


def test_a_batch_may_assign_its_atoms_differently(device, captures):
    predictor, model = CudaGraphPredictor(CUTOFF), create_small_model().to(device)
    frames = [create_crystal(0), STRUCTURES["slab"]()]
    for batch in (frames, frames[::-1]):
        assert_matches_predict(predictor, model, batch, device)
    assert len(captures) == 1


def test_weights_are_read_in_place_and_replaced_ones_are_recaptured(device, captures):
    predictor, model = CudaGraphPredictor(CUTOFF), create_small_model().to(device)
    for is_replaced, expected_count in ((False, 1), (False, 1), (True, 2)):
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.9 if is_replaced else parameter.data.mul_(0.9)
        assert_matches_predict(predictor, model, create_crystal(0), device)
        assert len(captures) == expected_count


def test_a_model_that_padding_affects_is_rejected(device, captures):
    def count_neighbors(species, vectors, graph):
        return Springs()(species, vectors, graph) / graph.receivers.starts.diff()

    arguments = structures(create_crystal(0), ELEMENTS, CUTOFF, torch.float64, device)
    for model, cutoff in ((count_neighbors, CUTOFF), (Springs(), 1.0)):
        with pytest.raises(ValueError, match=f"edges longer than cutoff={cutoff} change the model's energy"):
            CudaGraphPredictor(cutoff)(model, *arguments)
    assert not captures


def test_the_calculator_replays_with_one_option(device, captures):
    model = create_small_model().to(device)
    eager, replaying = (Calculator(model, ELEMENTS, CUTOFF, cuda_graph=flag) for flag in (False, True))
    for atoms in (create_crystal(0), create_crystal(1, 1.02)):
        for name in ("energy", "forces", "stress"):
            assert replaying.get_property(name, atoms) == pytest.approx(eager.get_property(name, atoms))
    assert len(captures) == 1
    assert copy.deepcopy(replaying).get_property("energy", atoms) == pytest.approx(eager.results["energy"])


def test_the_calculator_defaults_to_the_elements_and_cutoff_of_the_model():
    model, atoms = Springs(), create_crystal(0)
    expected = Calculator(model, ELEMENTS, CUTOFF).get_potential_energy(atoms)
    for name, value in (("elements", tuple(ELEMENTS)), ("cutoff", CUTOFF)):
        with pytest.raises(TypeError, match=f"needs the argument {name}"):
            Calculator(model)
        setattr(model, name, value)
    assert Calculator(model).get_potential_energy(atoms) == expected


def test_cpu_tensors_run_without_a_capture():
    assert_matches_predict(CudaGraphPredictor(CUTOFF), Springs(), create_crystal(0), "cpu")


def test_invalid_arguments_are_reported():
    with pytest.raises(ValueError, match="cutoff should be a positive length, got 0"):
        CudaGraphPredictor(0)
    graph = gcomp.Graph(torch.tensor([[0], [1]]), 2)
    with pytest.raises(ValueError, match="should have 3 edges"):
        CudaGraphPredictor(CUTOFF)(Springs(), torch.tensor([0, 1]), torch.ones(3, 3), graph)
