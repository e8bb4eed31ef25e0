"""The blocks and options of MACE's foundation models, at a small size and with random weights."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.data import atomic_numbers

import gcomp
from bench import hosts
from gcomp.interop import convert_potential
from tests.atoms import test_decomposition as domains
from tests.peers import potentials
from tests.peers.potentials import STRUCTURES, assert_agree, assert_within, list_details
from tests.peers.small_potentials import count_fast_paths, create_potential_arguments, select_device_code

pytest.importorskip("mace")

from e3nn.o3 import Irreps
from mace.modules import NonLinearBiasReadoutBlock
from mace.modules.lora import inject_lora, merge_lora_weights

CUTOFF, TOLERANCE = 4.0, 1e-9
NUMBERS = tuple(potentials.ELEMENTS.values())
NONLINEAR = ("RealAgnosticResidualNonLinear",) * 2
EMBEDDINGS = {
    "total_charge": {"type": "categorical", "per": "graph", "num_classes": 5, "emb_dim": 3, "offset": 2},
    "total_spin": {"type": "continuous", "per": "graph", "in_dim": 1, "emb_dim": 3},
}
VARIANTS = {
    "MPA": {
        "blocks": ("RealAgnosticDensity", "RealAgnosticDensityResidual"),
        "distance_transform": "Agnesi",
        "pair_repulsion": True,
    },
    "MH": {
        "blocks": NONLINEAR,
        "distance_transform": "Agnesi",
        "pair_repulsion": True,
        "apply_cutoff": False,
        "use_agnostic_product": True,
        "edge_irreps": Irreps("2x0e+2x1o"),
        "use_edge_irreps_first": True,
        "heads": ["pbe", "scan"],
        "atomic_inter_scale": [1.0, 2.0],
        "atomic_inter_shift": [0.0, 0.5],
        "readout_cls": NonLinearBiasReadoutBlock,
    },
    "OMOL": {
        "blocks": NONLINEAR,
        "distance_transform": "Soft",
        "use_last_readout_only": True,
        "readout_cls": NonLinearBiasReadoutBlock,
        "embedding_specs": EMBEDDINGS,
        "use_embedding_readout": True,
    },
}


@pytest.fixture(autouse=True)
def use_host_settings():
    # With optimised TorchScript, the host's in-place sum of embeddings raises from its second call on.
    with hosts.use_default_dtype(torch.float64), torch.jit.optimized_execution(False):
        yield


def perturb_weights(model):
    """LoRA's second factors, the biases and the density's factor start at zero."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def add_lora(model):
    torch.manual_seed(0)
    inject_lora(model, rank=2)
    return perturb_weights(model)


@cache
def build_host(name, numbers=NUMBERS):
    torch.manual_seed(0)
    sizes = {"r_max": CUTOFF, "num_bessel": 4, "max_ell": 1, "correlation": 2, "radial_MLP": [8, 8]}
    host = hosts.create_mace(numbers, "4x0e+4x1o", **sizes | VARIANTS[name])
    host.atomic_energies_fn.atomic_energies = torch.randn(len(host.heads), len(numbers))
    return perturb_weights(host)


@cache
def build_accelerated(name):
    return potentials.accelerate_copy(build_host(name))


def create_prediction(model, structures):
    """Neighbouring structures differ in their head, their charge and their spin."""
    steps = torch.arange(len(structures))
    inputs = {"head": steps % len(model.heads), "total_charge": steps - 1.0, "total_spin": steps + 1.0}
    return hosts.create_mace_prediction(model, structures, **inputs)


def assert_runs_one_program(model):
    assert "one program" in list_details(model) and "host's code" not in list_details(model)


@pytest.mark.parametrize("name", VARIANTS)
def test_results_and_weight_gradients_match(name):
    host, model = build_host(name), build_accelerated(name)
    assert_agree(model, host, create_prediction(host, STRUCTURES["batch"]), TOLERANCE)
    assert_runs_one_program(model)


@pytest.mark.parametrize(("name", "symbols"), [("MPA", "SiC"), ("MH", "Si2")])
def test_they_match_on_pairs_of_edges(name, symbols):
    host, crystal = build_host(name), potentials.create_crystal()
    crystal.symbols = symbols
    potentials.assert_agree_on_pairs(
        build_accelerated(name), host, create_prediction(host, [crystal]), TOLERANCE
    )


def create_alloy(symbols, repeat):
    alloy = potentials.rattle_atoms(bulk("Cu").repeat(repeat))
    alloy.symbols = [symbols[n % len(symbols)] for n in range(len(alloy))]
    return alloy


@pytest.mark.parametrize("name", ["MPA", "MH"])
def test_tables_cover_the_pairs_that_occur_among_89_elements(name):
    host = build_host(name, tuple(range(1, 90)))
    model, alloy = potentials.accelerate_copy(host, tabulate=True), create_alloy(["H", "Ac"], 5)
    assert_agree(model, host, create_prediction(host, [alloy]), 1e-5)
    assert "2 tables" in list_details(model)
    alloy.numbers = [1 + n % 89 for n in range(len(alloy))]
    assert_agree(model, host, create_prediction(host, [alloy]), TOLERANCE, training=False)
    assert "1 calls were exact, since there were too few edges" in list_details(model)


@pytest.mark.parametrize("name", ["MPA", "MH"])
def test_a_gpu_s_tables_have_knots_for_each_pair(name):
    host = build_host(name, (1, 29))
    model = potentials.accelerate_copy(host, tabulate=True)
    predict = create_prediction(host, [create_alloy(["H", "Cu"], 13)])
    with select_device_code(), count_fast_paths() as counts:
        assert_agree(model, host, predict, 1e-5, training=False)
    assert counts["tables"] == 1


def test_mixed_attributes_of_a_nonlinear_block_get_no_table():
    host, alloy = build_host("MH", (1, 29)), create_alloy(["H", "Cu"], 5)
    model = potentials.accelerate_copy(host, tabulate=True)
    predict = hosts.create_mace_prediction(host, [alloy], node_attrs=torch.rand(len(alloy), 2))
    assert_agree(model, host, predict, TOLERANCE, training=False)
    assert "node_attrs were not one-hot" in list_details(model)


@pytest.mark.parametrize(("name", "is_injected_first"), [("MPA", True), ("MH", False)])
def test_lora_matches_and_may_be_merged(name, is_injected_first):
    host = add_lora(copy.deepcopy(build_host(name)))
    if is_injected_first:
        model = potentials.accelerate_copy(host)
    else:
        model = add_lora(copy.deepcopy(build_accelerated(name)))
    predict = create_prediction(host, STRUCTURES["batch"])
    assert_agree(model, host, predict, TOLERANCE)
    assert_runs_one_program(model)
    assert_agree(merge_lora_weights(model), host, predict, TOLERANCE, training=False)
    assert_runs_one_program(model)


def test_the_blocks_match_on_their_own():
    host, model = build_host("MH"), copy.deepcopy(build_accelerated("MH"))
    model.radial_embedding.register_forward_hook(lambda module, args, output: None)
    assert_agree(model, host, create_prediction(host, STRUCTURES["batch"]), TOLERANCE)
    assert list_details(model).partition("Left")[0].count("NonLinearInteractionBlock)") == 2

    def predict_with_ghosts(model):
        torch.manual_seed(0)
        edges = torch.randn(9, 4), torch.randn(9, 4), torch.stack([torch.arange(9) % 5, torch.arange(9) % 3])
        ghosts = {"lammps_class": object(), "lammps_natoms": (3, 2), "first_layer": True}
        return [*model.interactions[1](torch.eye(5), torch.randn(5, 16), *edges, **ghosts)]

    assert_agree(model, host, predict_with_ghosts, TOLERANCE, training=False)


@pytest.mark.parametrize(("name", "head"), [("MPA", "Default"), ("MH", "scan")])
def test_a_converted_potential_matches_and_ignores_edges_beyond_the_cutoff(name, head):
    host, (atoms,) = build_host(name), STRUCTURES["crystal"]
    arguments = create_potential_arguments(atoms, potentials.ELEMENTS, 1.3 * CUTOFF)
    actual = gcomp.atoms.predict(
        convert_potential(host, head=head), *arguments, torch.tensor(atoms.cell.array)
    )
    expected = hosts.create_mace_prediction(host, [atoms], head=torch.tensor([host.heads.index(head)]))(host)
    assert_within([actual.energy[None], actual.forces, actual.stress[None]], expected, TOLERANCE)


def test_a_converted_potential_takes_the_charge_and_the_spin_of_each_structure():
    host, structures = build_host("OMOL"), STRUCTURES["crystal"] + STRUCTURES["molecule"]
    potential = convert_potential(host)
    parts = [create_potential_arguments(atoms, potentials.ELEMENTS, 1.3 * CUTOFF) for atoms in structures]
    species, vectors = (torch.cat([part[n] for part in parts]) for n in range(2))
    ends = [torch.stack([graph.senders.index, graph.receivers.index]) for _, _, graph in parts]
    batch = torch.arange(2).repeat_interleave(torch.tensor([len(atoms) for atoms in structures]))
    graph = gcomp.Graph(torch.cat([ends[0], ends[1] + len(structures[0])], 1), len(species), batch=batch)
    bound = partial(potential, total_charge=torch.tensor([-1, 0]), total_spin=torch.tensor([[1.0], [2.0]]))
    actual = gcomp.atoms.predict(bound, species, vectors, graph)
    assert_within(actual[:2], create_prediction(host, structures)(host)[:2], TOLERANCE)
    with pytest.raises(TypeError, match=r"requires the keyword inputs \['total_charge', 'total_spin'\]"):
        potential(species, vectors, graph, total_charge=0)
    with pytest.raises(ValueError, match=r"total_spin should have the shape \[2\]"):
        bound(species, vectors, graph, total_spin=1)


def test_the_first_convolution_of_few_species_multiplies_by_its_matrix_on_the_nodes(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    sizes = {"r_max": CUTOFF, "max_ell": 1, "correlation": 1, "num_interactions": 1, "radial_MLP": [32]}
    host = hosts.create_mace(NUMBERS, "64x0e", **sizes | VARIANTS["MPA"])
    model, predict = potentials.accelerate_copy(host), create_prediction(host, STRUCTURES["crystal"])
    with torch.profiler.profile() as profile:
        assert_agree(model, host, predict, TOLERANCE)
    assert any("point_conv_moments" in event.name for event in profile.events())


def test_a_hook_on_the_node_embedding_keeps_the_rest_in_one_program():
    host = copy.deepcopy(build_host("MPA"))
    host.node_embedding.register_forward_hook(lambda module, args, output: 2 * output)
    model = potentials.accelerate_copy(host)
    assert_agree(model, host, create_prediction(host, STRUCTURES["crystal"]), TOLERANCE, training=False)
    assert_runs_one_program(model)


def test_conversion_names_an_unknown_block():
    blocks = "RealAgnostic", "RealAgnosticAttResidual"
    host = hosts.create_mace(NUMBERS, "4x0e+4x1o", blocks, r_max=CUTOFF, max_ell=1, correlation=2)
    with pytest.raises(ValueError, match="RealAgnosticAttResidualInteractionBlock"):
        convert_potential(host)


def test_domains_with_ghost_atoms_match_the_whole_structure(tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    sizes = {"r_max": domains.CUTOFF, "num_bessel": 4, "max_ell": 1, "correlation": 2, "radial_MLP": [8]}
    numbers = [atomic_numbers.get(element, element) for element in domains.ELEMENTS]
    host, structure = (
        hosts.create_mace(numbers, "4x0e+4x1o", **sizes | VARIANTS["MH"]),
        domains.create_crystal(),
    )
    host.atomic_energies_fn.atomic_energies = torch.zeros(2, len(numbers))
    pair_style = domains.load_pair_style(convert_potential(perturb_weights(host), head="pbe"), tmp_path)
    world, forces = (threading.Barrier(2, timeout=120), threading.Lock(), {}), np.zeros((12, 3))
    ranks = [domains.KokkosData(world, rank, structure, np.arange(12) // 7) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(pair_style.compute_forces, ranks))
    for data in ranks:
        np.add.at(forces, data.atoms, data.f)
    assert_within([forces], hosts.create_mace_prediction(host, [structure])(host)[1:2], TOLERANCE)
