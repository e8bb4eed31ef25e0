import copy

import pytest
import torch

import gcomp
from tests.peers import potentials, small_potentials
from tests.peers.potentials import STRUCTURES, accelerate_copy, assert_agree, create_crystal, list_details
from tests.peers.test_nequip import NAMES, create_batch, create_prediction, global_state  # noqa: F401

pytest.importorskip("allegro")

BESSEL, SPLINE = ({"_target_": f"allegro.nn.TwoBody{name}ScalarEmbed"} for name in ("Bessel", "Spline"))
ZBL = {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": NAMES}
CUTOFFS = {"C": 3.3, "Si": {"Si": 3.7}}
MLPS = ("scalar_embed", "allegro", "readout")
OPTIONS = {
    "splines, cutoffs and ZBL": {
        "radial_chemical_embed": SPLINE | {"num_splines": 6, "spline_span": 4},
        "per_edge_type_cutoff": CUTOFFS,
        "pair_potential": ZBL,
    },
    "three layers with parity": {"num_layers": 3, "l_max": 2},
    "three layers without": {"num_layers": 3, "l_max": 2, "parity": False},
    "shared weights": {"tp_path_channel_coupling": False, "weight_individual_irreps": False},
    "one layer of degree 3": {"num_layers": 1, "l_max": 3, "avg_num_neighbors": 5.0},
    "one path": {"l_max": 0, "tp_path_channel_coupling": False},
    "narrow": {"num_scalar_features": 6, "num_tensor_features": 3, "allegro_mlp_hidden_layers_width": 5},
    "one channel": {"num_tensor_features": 1},
    "no hidden layers": {f"{name}_mlp_hidden_layers_depth": 0 for name in MLPS},
    "other activations": {
        **{f"{name}_mlp_nonlinearity": x for name, x in zip(MLPS, (None, "mish", "gelu"))},
        "allegro_mlp_hidden_layers_depth": 2,
        "forward_normalize": False,
    },
}


def create_settings(**options):
    return {
        "seed": 0,
        "model_dtype": "float64",
        "type_names": NAMES,
        "r_max": 4.0,
        "l_max": 1,
        "radial_chemical_embed": BESSEL | {"bessel_trainable": True},
        "num_scalar_features": 16,
        "num_tensor_features": 16,
        **{f"{name}_mlp_hidden_layers_width": 16 for name in MLPS},
        "avg_num_neighbors": dict(zip(NAMES, (3.0, 4.0, 5.0, 6.0, 7.0))),
        "per_type_energy_shifts": 0.1,
        "per_type_energy_scales": 1.3,
    } | options


def create_small_model(**options):
    from allegro.model import AllegroModel

    return AllegroModel(**create_settings(**options)).eval()


def assert_one_program(model):
    assert "one program" in (details := list_details(model)) and "host's code" not in details, details


@pytest.fixture(scope="module")
def pair():
    host = create_small_model()
    return accelerate_copy(host), host


@pytest.mark.parametrize("name", STRUCTURES)
def test_results_and_weight_gradients_match_in_float64(pair, name):
    assert_agree(*pair, create_prediction(STRUCTURES[name]), 1e-10)
    assert_one_program(pair[0])


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matches(monkeypatch, name):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    model = accelerate_copy(host := create_small_model(**OPTIONS[name]))
    assert_agree(model, host, create_prediction(STRUCTURES["molecule"] + STRUCTURES["crystal"]), 1e-10)
    assert_one_program(model)


@pytest.mark.parametrize("removed_keys", [(), ("batch", "num_atoms")], ids=["batch", "one structure"])
def test_it_returns_the_same_entries(pair, removed_keys):
    data = {key: x for key, x in create_batch(STRUCTURES["crystal"]).items() if key not in removed_keys}
    actual, expected = (model(small_potentials.clone_tensors(data)) for model in pair)
    assert actual.keys() == expected.keys()
    potentials.assert_within([actual[key] for key in expected], expected.values(), 1e-10)


@pytest.mark.parametrize("embedding", [BESSEL | {"bessel_trainable": True}, SPLINE], ids=["bessel", "spline"])
def test_float32_models_with_float64_parameters_match_when_converted(embedding):
    options = {"radial_chemical_embed": embedding, "per_edge_type_cutoff": CUTOFFS, "pair_potential": ZBL}
    host, crystal = create_small_model(model_dtype="float32", **options), create_crystal(2)
    expected = create_prediction([crystal])(host)
    potential = gcomp.interop.convert_potential(host)
    assert (potential.elements, potential.cutoff) == (tuple(NAMES), 4.0)
    arguments = small_potentials.create_potential_arguments(crystal, NAMES, 4.0)
    actual = gcomp.atoms.predict(potential, *arguments, torch.tensor(crystal.cell.array))
    potentials.assert_within([x.flatten() for x in actual[:3]], [x.flatten() for x in expected], 2e-5)


def test_a_hooked_model_keeps_kernels_for_its_products(pair):
    model, host = map(copy.deepcopy, pair)
    for module in (model, host):
        module.model.func.allegro.latents[0].register_forward_hook(lambda module, args, output: 2 * output)
    assert_agree(model, host, create_prediction(STRUCTURES["batch"]), 1e-10)
    swapped, _, left = list_details(model).partition("Left")
    assert swapped.count("(Contracter)") == 2 and "was hooked" in left


def test_an_unknown_module_is_reported(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    host = create_small_model(num_layers=1)
    host.model.func.edge_readout.mlp_module.mlp[1] = torch.nn.Softsign()
    model = accelerate_copy(host)
    assert_agree(model, host, create_prediction(STRUCTURES["crystal"]), 1e-10)
    swapped, _, left = list_details(model).partition("Left")
    assert "(Contracter)" in swapped and "Softsign" in left
    with pytest.raises(ValueError, match="Softsign"):
        gcomp.interop.convert_potential(host)


def test_an_embedding_of_the_user_runs_before_the_program(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    host = create_small_model(num_layers=1, radial_chemical_embed=SPLINE)
    embedding = host.model.func.radial_chemical_embed
    embedding.__class__ = type("UserEmbedding", (type(embedding),), {})
    model = accelerate_copy(host)
    assert_agree(model, host, create_prediction(STRUCTURES["crystal"]), 1e-10)
    assert_one_program(model)
    assert "radial_chemical_embed.spline.class_embed" in list_details(model).partition("Left")[2]


def test_tables_are_refused_with_a_warning(pair):
    with pytest.warns(UserWarning, match="makes no tables"):
        assert "no tables" in list_details(accelerate_copy(pair[1], tabulate=True))


def test_edge_vectors_and_ghost_atoms_match(pair):
    """As LAMMPS calls it: without positions, and with atoms that receive no edge."""
    species, vectors, graph = small_potentials.create_potential_arguments(create_crystal(2), NAMES, 4.0)
    is_local = graph.receivers.index < 5
    edge_index = torch.stack([graph.receivers.index, graph.senders.index])[:, is_local]
    data = {"atom_types": species, "edge_vectors": vectors[is_local], "edge_index": edge_index}
    data |= {"batch": torch.zeros_like(species), "num_atoms": torch.tensor([len(species)])}
    outputs = [model(small_potentials.clone_tensors(data)) for model in pair]
    potentials.assert_within(*([x["atomic_energy"], x["edge_forces"]] for x in outputs), 1e-10)
    assert_one_program(pair[0])


@pytest.mark.parametrize("embedding", [BESSEL, SPLINE], ids=["bessel", "spline"])
def test_a_trace_through_the_forces_serves_other_structures(monkeypatch, embedding):
    from nequip.utils.fx import nequip_make_fx

    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    model = accelerate_copy(host := create_small_model(num_layers=1, radial_chemical_embed=embedding))
    first, second = (create_batch([create_crystal(), *STRUCTURES[name]]) for name in ("molecule", "slab"))
    fields = [key for key in model.model_input_fields if key in first]
    traced = nequip_make_fx(lambda *tensors: [model(dict(zip(fields, tensors)))["forces"]], first, fields)
    assert "gcomp.run" in traced.code
    potentials.assert_within(traced(*(second[key] for key in fields)), [host(second)["forces"]], 1e-10)
