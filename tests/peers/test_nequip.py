import copy
from unittest import mock

import pytest
import torch

from bench.hosts import use_default_dtype
from tests.peers import potentials
from tests.peers.potentials import STRUCTURES, accelerate_copy, assert_agree, create_crystal, list_details

pytest.importorskip("nequip")

NAMES = list(potentials.ELEMENTS)


def use_global_state():
    import e3nn
    from nequip.utils.global_state import set_global_state

    # With NequIP's defaults for e3nn, a SevenNet model of a later test could not be copied.
    with use_default_dtype(torch.float64), mock.patch.dict(e3nn._OPT_DEFAULTS):
        set_global_state()
        yield


global_state = pytest.fixture(use_global_state, scope="module", autouse=True)


def create_settings(**options):
    return {
        "seed": 0,
        "model_dtype": "float64",
        "type_names": NAMES,
        "r_max": 4.0,
        "num_layers": 3,
        "l_max": 2,
        "num_features": [8, 4, 2],
        "radial_mlp_width": 16,
        "avg_num_neighbors": dict(zip(NAMES, (3.0, 4.0, 5.0, 6.0, 7.0))),
        "per_type_energy_shifts": 0.1,
        "per_type_energy_scales": 1.0,
        "bessel_trainable": True,
    } | options


def create_small_model(**options):
    from nequip.model import NequIPGNNModel

    return NequIPGNNModel(**create_settings(**options)).eval()


def create_transforms():
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform

    return [
        ChemicalSpeciesToAtomTypeMapper(NAMES, {name: name for name in NAMES}),
        NeighborListTransform(4.0),
    ]


def create_batch(structures):
    from nequip.data import AtomicDataDict, from_ase

    to_types, to_edges = create_transforms()
    return AtomicDataDict.batched_from_list([to_edges(to_types(from_ase(atoms))) for atoms in structures])


def create_prediction(structures):
    data = create_batch(structures)

    def predict(model):
        out = model({key: value.detach() for key, value in data.items()})
        return [out[name] for name in ("total_energy", "forces", "stress")]

    return predict


@pytest.fixture(scope="module")
def pair():
    host = create_small_model()
    return accelerate_copy(host), host


@pytest.mark.parametrize("name", STRUCTURES)
def test_results_and_weight_gradients_match_in_float64(pair, name):
    assert "one program" in list_details(pair[0])
    assert_agree(*pair, create_prediction(STRUCTURES[name]), 1e-10)


def test_they_match_on_pairs_of_edges(pair):
    assert "one program" in list_details(pair[0])
    potentials.assert_agree_on_pairs(*pair, create_prediction(STRUCTURES["batch"]), 1e-10)


@pytest.mark.parametrize(
    "structures", [STRUCTURES["crystal"], STRUCTURES["batch"]], ids=["few atoms", "many"]
)
def test_a_wide_type_embedding_matches(structures):
    host = create_small_model(type_embed_num_features=12, num_layers=2, l_max=1, num_features=4)
    model = accelerate_copy(host)
    assert_agree(model, host, create_prediction(structures), 1e-10)
    assert "one program" in list_details(model) and "host's code" not in list_details(model)


@pytest.mark.parametrize("preset", ["S", "M", "L", "XL"])
def test_each_preset_is_one_program(monkeypatch, preset):
    """With its degrees and its type embedding, and fewer channels and layers."""
    from nequip.model import PresetNequIPGNNModel

    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    settings = {name: x for name, x in create_settings().items() if name != "l_max"}
    features = [4, 3, 2, 2, 1][: ["S", "M", "L", "XL"].index(preset) + 2]
    host = PresetNequIPGNNModel(
        preset=preset, **settings | {"num_features": features, "num_layers": 2}
    ).eval()
    model = accelerate_copy(host)
    assert_agree(model, host, create_prediction(STRUCTURES["crystal"]), 1e-10)
    assert "one program" in list_details(model) and "host's code" not in list_details(model)


def test_hooked_layers_match():
    models = [create_small_model(), accelerate_copy(create_small_model())]
    for model in models:
        model.model.func.layer1_convnet.register_forward_hook(lambda module, args, data: None)
    assert_agree(*models, create_prediction(STRUCTURES["batch"]), 1e-10)
    assert list_details(models[1]).partition("Left")[0].count("(InteractionBlock)") == 3


def test_its_calculator_gives_the_same_results(pair):
    from nequip.integrations.ase import NequIPCalculator

    calculators = [NequIPCalculator(model, "cpu", transforms=create_transforms()) for model in pair]
    potentials.assert_within(*(potentials.run_calculator(c, create_crystal(2)) for c in calculators), 1e-10)


def test_its_lightning_module_takes_the_same_steps(pair):
    import lightning
    from nequip.train import NequIPLightningModule

    models = [copy.deepcopy(model).train() for model in pair]
    batches = [create_batch(map(potentials.add_labels, STRUCTURES["batch"]))] * 2
    for model in models:
        module = NequIPLightningModule(
            {"_target_": "nequip.model.NequIPGNNModel", **create_settings()},
            num_datasets={"train": 1, "val": 0, "test": 0, "predict": 0},
            optimizer={"_target_": "torch.optim.SGD", "lr": 1e-3},
            loss={"_target_": "nequip.train.EnergyForceLoss"},
        )
        module.model["sole_model"] = model
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    potentials.assert_trained_alike(*models, pair[1])


def test_a_trace_through_the_forces_serves_other_structures(pair):
    from nequip.utils.fx import nequip_make_fx

    first, second = (create_batch([create_crystal(n), *STRUCTURES["molecule"]]) for n in (1, 2))
    fields = [key for key in pair[0].model_input_fields if key in first]

    def forces(*tensors):
        return [pair[0](dict(zip(fields, tensors)))["forces"]]

    traced = nequip_make_fx(forces, first, fields)
    assert "gcomp.run" in traced.code
    potentials.assert_within(traced(*(second[key] for key in fields)), [pair[1](second)["forces"]], 1e-10)


def test_tables_match_in_float32_with_cutoffs_that_depend_on_the_species():
    host = create_small_model(model_dtype="float32", per_edge_type_cutoff={"C": 3.3, "Si": {"Si": 3.7}})
    ours = accelerate_copy(host, tabulate=True)
    assert_agree(ours, host, create_prediction([create_crystal(3)]), 1e-5, training=False)
    assert "3 tables" in list_details(ours)


def test_float32_matches_on_pairs_of_edges_whose_lengths_are_float64():
    host = create_small_model(model_dtype="float32")
    potentials.assert_agree_on_pairs(
        accelerate_copy(host), host, create_prediction([create_crystal(2)]), 1e-5
    )
