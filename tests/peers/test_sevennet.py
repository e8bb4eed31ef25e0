import copy
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gcomp
from bench.hosts import create_sevennet_prediction, load_sevennet_0
from tests.peers import potentials
from tests.peers.potentials import STRUCTURES, accelerate_copy, assert_agree, create_crystal, list_details
from tests.peers.small_potentials import (
    HOSTS,
    compute_gradients,
    compute_loss,
    create_potential_arguments,
    select_device_code,
)

pytest.importorskip("sevenn")

MODAL_LAYERS = ("node_embedding", "self_inter_intro", "self_inter_outro", "output_block")


@pytest.fixture(scope="module")
def single():
    host = load_sevennet_0()
    return accelerate_copy(host), host


@pytest.fixture(scope="module")
def double():
    """Neither is a copy: e3nn rounds its constants anew when it copies a module."""
    models = gcomp.accelerate(load_sevennet_0()).double(), load_sevennet_0().double()
    for model in models:
        # The host makes its one-hot features in float32, whatever its weights are.
        model.onehot_to_feature_x.linear.register_forward_pre_hook(lambda module, args: args[0].double())
    return models


def test_the_trained_model_is_one_program(single):
    assert "the model (AtomGraphSequential): one program" in list_details(single[0]).partition("Left")[0]


def test_modalities_biases_species_weights_and_a_nonlinear_readout_match():
    options = {"use_modality": True, "_modal_map": {"pbe": 0, "scan": 1}, "_number_of_modalities": 2}
    options |= dict.fromkeys([f"use_modal_{name}" for name in MODAL_LAYERS], True)
    options |= {
        "use_modal_wise_shift": False,
        "use_modal_wise_scale": False,
        "self_connection_type": "nequip",
    }
    options |= {"use_bias_in_linear": True, "readout_as_fcn": True, "is_parity": True, "lmax": 2}
    options |= {"readout_fcn_activation": "silu", "readout_fcn_hidden_neurons": [6]}
    host = HOSTS["sevennet"].build_model(torch.float32, **options)
    for weight in host.parameters():
        weight.data.add_(0.1)
    model, structure = accelerate_copy(host), create_crystal(2)
    predict = HOSTS["sevennet"].create_predictor(host, structure, data_modality="scan")
    actual, expected = predict(model), predict(host)
    converted = gcomp.interop.convert_potential(host, head="scan")
    arguments = create_potential_arguments(structure, converted.elements, converted.cutoff, torch.float32)
    forces = gcomp.atoms.predict(converted, *arguments).forces
    gradients = [
        compute_gradients(compute_loss(x), m.parameters()) for x, m in ((actual, model), (expected, host))
    ]
    potentials.assert_within(
        [actual["forces"], forces, gradients[0]], [expected["forces"]] * 2 + gradients[1:], 1e-4
    )
    assert "one program" in list_details(model) and "host's code" not in list_details(model)


@pytest.mark.parametrize("name", STRUCTURES)
def test_results_and_weight_gradients_match_in_float64(double, name):
    assert_agree(*double, create_sevennet_prediction(double[1], STRUCTURES[name]), 1e-10)


def test_they_match_on_pairs_of_edges(double):
    potentials.assert_agree_on_pairs(
        *double, create_sevennet_prediction(double[1], STRUCTURES["batch"]), 1e-10
    )


def test_weights_of_many_species_match_without_reading_the_attributes():
    from sevenn.util import chemical_species_preprocess

    options = chemical_species_preprocess(["H", "Li", "B", "C", "N", "O", "F", "Na", "Si"])
    host = HOSTS["sevennet"].build_model(torch.float32, self_connection_type="nequip", **options)
    model, predict = accelerate_copy(host), create_sevennet_prediction(host, [create_crystal(2)])
    with select_device_code():
        assert_agree(model, host, predict, 1e-4, training=False)
    assert "one program" in list_details(model) and "host's code" not in list_details(model)


def test_its_calculator_runs_a_saved_copy(single):
    from sevenn.calculator import SevenNetCalculator

    torch.save(single[0], file := io.BytesIO())
    file.seek(0)
    models = (torch.load(file, weights_only=False), single[1])
    ours, theirs = (
        potentials.run_calculator(SevenNetCalculator(model), create_crystal(2)) for model in models
    )
    assert list_details(models[0]) == list_details(single[0])
    potentials.assert_within(ours, theirs, 1e-5)


def test_its_trainer_takes_the_same_step(single):
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import atoms_to_graph
    from sevenn.train.loss import ForceLoss, PerAtomEnergyLoss
    from sevenn.train.trainer import Trainer
    from torch_geometric.loader import DataLoader

    frames = map(potentials.add_labels, STRUCTURES["batch"])
    graphs = [AtomGraphData.from_numpy_dict(atoms_to_graph(s, 5.0, y_from_calc=True)) for s in frames]
    models = [copy.deepcopy(model) for model in single]
    for model in models:
        losses = [(kind(criterion=torch.nn.MSELoss()), 1.0) for kind in (PerAtomEnergyLoss, ForceLoss)]
        trainer = Trainer(model, losses, torch.optim.SGD, {"lr": 1e-2}, device="cpu")
        trainer.run_one_epoch(DataLoader(graphs, batch_size=4), is_train=True)
    potentials.assert_trained_alike(*models, single[1])


def test_tables_match_on_both_sides_of_the_switch_in_its_cutoff(single):
    ours, structure = accelerate_copy(single[1], tabulate=True), create_crystal(3)
    structure.rattle(0.15, seed=2)
    assert_agree(ours, single[1], create_sevennet_prediction(ours, [structure]), 1e-5, training=False)
    assert "5 tables" in list_details(ours)


def test_a_hooked_linear_layer_leaves_the_convolution_swapped_alone(single):
    host = copy.deepcopy(single[1])
    host.get_submodule("4_self_interaction_2").register_forward_hook(lambda m, a, d: d | {"x": 2 * d["x"]})
    ours = accelerate_copy(host)
    assert "4_convolution (IrrepsConvolution)" in list_details(ours).partition("Left")[0]
    assert_agree(ours, host, create_sevennet_prediction(host, STRUCTURES["molecule"]), 1e-5, training=False)


def test_a_checkpoint_with_other_signs_changes_the_program():
    ours, host = gcomp.accelerate(load_sevennet_0()), load_sevennet_0()
    state = host.state_dict()
    state["1_convolution.convolution._compiled_main_left_right._w3j_1_2_2"].neg_()
    ours.load_state_dict(state, strict=True)
    assert "one program" in list_details(ours).partition("Left")[0]
    assert_agree(ours, host, create_sevennet_prediction(host, STRUCTURES["molecule"]), 1e-5, training=False)


def test_the_example_follows_the_same_trajectory_and_draws_it(tmp_path):
    script, picture = Path(__file__).parents[2] / "examples" / "accelerate_sevennet.py", tmp_path / "plot.png"
    command = [sys.executable, script, "--cells=1", "--steps=4", f"--output={picture}"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    gaps = [float(gap) for gap in re.findall(r"within (\S+) eV", printed)]
    assert len(gaps) == 3 and max(gaps) < 1e-5
    assert picture.read_bytes().startswith(b"\x89PNG")


LARGE_CRYSTAL = """
import resource
import numpy as np
from ase.build import bulk
from sevenn.calculator import SevenNetCalculator
import gcomp

cell = bulk("Si", cubic=True)
cell.rattle(0.05, seed=0)
crystal = cell.repeat(14)
cell.calc = crystal.calc = SevenNetCalculator("7net-0", device="cpu")
expected = np.tile(cell.get_forces(), (14**3, 1))
gcomp.accelerate(crystal.calc.model)
error = abs(crystal.get_forces() - expected).max() / abs(expected).max()
print(len(crystal), error, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def test_20_000_atoms_fit_in_8_gb_and_have_the_forces_of_their_unit_cell():
    atoms, error, peak = map(
        float, subprocess.check_output([sys.executable, "-c", LARGE_CRYSTAL]).split()[-3:]
    )
    assert atoms > 20_000
    assert error < 1e-4
    assert peak < 8e9
