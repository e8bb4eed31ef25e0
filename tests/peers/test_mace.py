import copy
from types import SimpleNamespace

import pytest
import torch

import gcomp
from bench import hosts
from bench.hosts import create_mace_prediction
from tests.peers import potentials
from tests.peers.potentials import STRUCTURES, accelerate_copy, assert_agree, create_crystal, list_details
from tests.peers.small_potentials import create_potential_arguments

pytest.importorskip("mace")

PLAIN, DENSITY = (
    ("RealAgnostic", "RealAgnosticResidual"),
    ("RealAgnosticDensity", "RealAgnosticDensityResidual"),
)


def create_small_model(blocks=PLAIN, dtype=torch.float64, **options):
    torch.manual_seed(0)
    settings = {"r_max": 4.0, "max_ell": 2, "radial_MLP": [16, 16], "avg_num_neighbors": 4.0} | options
    with hosts.use_default_dtype(dtype):
        return hosts.create_mace(potentials.ELEMENTS.values(), "8x0e+8x1o", blocks, **settings)


@pytest.fixture(scope="module")
def pair():
    host = create_small_model()
    return accelerate_copy(host), host


@pytest.fixture(autouse=True)
def in_float64():
    with hosts.use_default_dtype(torch.float64):
        yield


@pytest.mark.parametrize("name", STRUCTURES)
def test_results_and_weight_gradients_match_in_float64(pair, name):
    assert "Left: 0" in list_details(pair[0])
    assert_agree(*pair, create_mace_prediction(pair[1], STRUCTURES[name]), 1e-10)


def test_they_match_on_pairs_of_edges(pair):
    assert "Left: 0" in list_details(pair[0])
    potentials.assert_agree_on_pairs(*pair, create_mace_prediction(pair[1], STRUCTURES["batch"]), 1e-10)


def test_density_blocks_match_with_a_separate_cutoff_and_one_product_for_all_species():
    host = create_small_model(DENSITY, apply_cutoff=False, use_agnostic_product=True, pair_repulsion=True)
    ours = accelerate_copy(host)
    assert "one program" in list_details(ours)
    assert_agree(ours, host, create_mace_prediction(host, STRUCTURES["batch"]), 1e-10)
    potentials.assert_agree_on_pairs(ours, host, create_mace_prediction(host, STRUCTURES["batch"]), 1e-10)
    ours.radial_embedding.register_forward_hook(lambda module, args, output: None)
    assert_agree(ours, host, create_mace_prediction(host, STRUCTURES["batch"]), 1e-10)
    assert all(f"{name}InteractionBlock)" in list_details(ours).partition("Left")[0] for name in DENSITY)


def test_each_of_two_heads_matches():
    host = create_small_model(
        atomic_inter_scale=[1.0, 2.0], atomic_inter_shift=[0.0, 0.5], heads=["pbe", "scan"]
    )
    host.atomic_energies_fn.atomic_energies = torch.randn(2, len(potentials.ELEMENTS))
    model, (batch,) = accelerate_copy(host), hosts.create_mace_loader(host, STRUCTURES["molecule"], 1)
    arguments = create_potential_arguments(STRUCTURES["molecule"][0], list(potentials.ELEMENTS), 4.0)
    for index, head in enumerate(host.heads):
        actual, expected = (m(batch.to_dict() | {"head": torch.tensor([index])}) for m in (model, host))
        converted = gcomp.atoms.predict(gcomp.interop.convert_potential(host, head=head), *arguments)
        results = [actual["energy"], actual["forces"], converted.energy[None], converted.forces]
        potentials.assert_within(results, [expected["energy"], expected["forces"]] * 2, 1e-10)
    assert "one program" in list_details(model) and "host's code" not in list_details(model)


def test_the_reduced_basis_matches(pair):
    pytest.importorskip("cuequivariance")
    host = create_small_model(use_reduced_cg=True)
    assert sum(map(torch.numel, host.parameters())) < sum(map(torch.numel, pair[1].parameters()))
    ours = accelerate_copy(host)
    assert "Left: 0" in list_details(ours)
    assert_agree(ours, host, create_mace_prediction(host, STRUCTURES["batch"]), 1e-10)


def test_float32_matches_up_to_degree_three():
    host = create_small_model(dtype=torch.float32, max_ell=3)
    with hosts.use_default_dtype(torch.float32):
        ours = accelerate_copy(host)
        assert_agree(ours, host, create_mace_prediction(host, STRUCTURES["batch"]), 1e-5, training=False)


def test_mixed_attributes_and_their_gradient_match(pair):
    (batch,) = hosts.create_mace_loader(pair[1], STRUCTURES["molecule"], 1)
    attributes = torch.rand_like(batch.node_attrs).requires_grad_()

    def predict(model):
        energy = model(batch.to_dict() | {"node_attrs": attributes}, compute_force=False)["energy"]
        return [energy, *torch.autograd.grad(energy, attributes)]

    assert_agree(*pair, predict, 1e-10, training=False)


def test_ghost_atoms_send_but_do_not_receive(pair):
    def predict(model):
        torch.manual_seed(0)
        edges = torch.randn(9, 9), torch.randn(9, 10), torch.stack([torch.arange(9) % 5, torch.arange(9) % 3])
        ghosts = {"lammps_class": object(), "lammps_natoms": (3, 2), "first_layer": True}
        return [*model.interactions[1](torch.eye(5), torch.randn(5, 32), *edges, **ghosts)]

    assert_agree(*pair, predict, 1e-12, training=False)


def test_its_calculator_gives_the_same_results_and_hessian(pair):
    from mace.calculators import MACECalculator

    calculators = [MACECalculator(models=copy.deepcopy(model), default_dtype="float64") for model in pair]
    ours, theirs = (
        [*potentials.run_calculator(c, create_crystal()), c.get_hessian(create_crystal())]
        for c in calculators
    )
    potentials.assert_within(ours, theirs, 1e-10)


def test_its_training_loop_takes_the_same_steps(pair):
    from mace.modules import WeightedEnergyForcesLoss
    from mace.tools.train import train_one_epoch

    models = [copy.deepcopy(model).train() for model in pair]
    for model in models:
        train_one_epoch(
            model,
            WeightedEnergyForcesLoss(),
            hosts.create_mace_loader(model, list(map(potentials.add_labels, STRUCTURES["batch"])), 2),
            torch.optim.SGD(model.parameters(), 1e-2),
            epoch=0,
            output_args={"forces": True, "virials": False, "stress": False},
            max_grad_norm=10.0,
            ema=None,
            logger=SimpleNamespace(log=lambda metrics: None),
            device=torch.device("cpu"),
            distributed=False,
        )
    potentials.assert_trained_alike(*models, pair[1])


def test_tables_match_with_two_atoms_almost_on_top_of_each_other(pair):
    ours, structure = accelerate_copy(pair[1], tabulate=True), create_crystal(4)
    structure.positions[1] = structure.positions[0] + 0.01
    assert_agree(ours, pair[1], create_mace_prediction(ours, [structure]), 1e-5)
    assert "2 tables" in list_details(ours)
