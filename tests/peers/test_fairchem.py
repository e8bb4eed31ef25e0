"""eSEN and UMA with random weights. Most cases use the reference back end, which compiles nothing."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
from ase.neighborlist import neighbor_list

import gcomp
from bench.esen_hosts import create_esen, create_esen_batch, create_esen_prediction
from gcomp.atoms.ase import Calculator
from tests.peers.potentials import STRUCTURES, accelerate_copy, assert_agree, assert_within, list_details
from tests.specs import randomize_weights

pytest.importorskip("fairchem")

from fairchem.core.models.uma import escn_md, escn_moe
from fairchem.core.modules.normalization.element_references import ElementReferences
from fairchem.core.modules.normalization.normalizer import Normalizer
from fairchem.core.units.mlip_unit.api.inference import InferenceSettings, MergeMoleConsistencyError

SMALL = {"num_layers": 2, "sphere_channels": 6, "hidden_channels": 4, "edge_channels": 5, "cutoff": 3.5}
SMALL |= {"num_distance_basis": 7, "regress_stress": True}
EXPERTS = {"num_experts": 3, "use_composition_embedding": True}
DATASETS = {"omat": "omat", "omol": "omol"}
BATCH = [atoms.copy() for atoms in STRUCTURES["batch"]]
for number, structure in enumerate(BATCH):
    structure.info |= {"charge": number - 1, "spin": number}


@pytest.fixture(autouse=True)
def use_reference_backend(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")


def create_host(**options):
    return randomize_weights(create_esen(**SMALL | options).double())


def assert_one_program(model):
    swapped, _, left = list_details(model).partition("Left")
    assert "Backbone): one program" in swapped and "host" not in swapped and "blocks" not in left


@pytest.mark.parametrize(
    "options",
    [
        {"otf_graph": True, "cs_emb_grad": True, "dataset_emb_grad": True},
        {"lmax": 3, "mmax": 1, "norm_type": "layer_norm", "chg_spin_emb_type": "pos_emb", "num_layers": 1},
        {"lmax": 5, "norm_type": "layer_norm_sh", "use_dataset_embedding": False, "num_layers": 1},
        {
            "ff_type": "grid",
            "use_quaternion_wigner": False,
            "num_layers": 1,
            "activation_checkpointing": True,
        },
        {"charge_balanced_channels": [1, 2], "spin_balanced_channels": [4]},
        {**EXPERTS, "spin_balanced_channels": [0]},
    ],
    ids=["graph", "degree 3", "degree 5", "grid", "balanced", "experts"],
)
def test_energies_forces_stress_and_weight_gradients_match(options):
    host = create_host(**options)
    model = accelerate_copy(host)
    assert_agree(model, host, create_esen_prediction(host, BATCH), 1e-9)
    assert_agree(model, host, create_esen_prediction(host, STRUCTURES["atom"]), 1e-9, training=False)
    assert_one_program(model)


@pytest.mark.parametrize("limit", [2**30, 0], ids=["saved", "recomputed"])
def test_generated_kernels_match_in_float32(monkeypatch, limit):
    """At this width, the messages are one kernel, and use three products."""
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    monkeypatch.setenv("GCOMP_WORKSPACE_BYTES", str(limit))
    host = create_host(sphere_channels=32, hidden_channels=32, num_layers=1).float()
    model, predict = accelerate_copy(host), create_esen_prediction(host, BATCH)
    assert_agree(model, host, predict, 1e-4, training=False)
    with torch.profiler.profile() as profile:
        predict(model)
    assert [event.name for event in profile.events()].count("gcomp::messages") >= 2


@pytest.mark.slow
def test_triton_runs_the_program(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    host = create_host(num_layers=1, lmax=1, mmax=1, cutoff=2.0, charge_balanced_channels=[0])
    model, batch = accelerate_copy(host).to(device), create_esen_batch(host, BATCH[1:2])
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    actual, expected = model(batch.clone().to(device))["head"], host(batch)["head"]
    assert_within([x.cpu() for x in actual.values()], expected.values(), 1e-9)


def test_direct_forces_need_no_gradient():
    host = create_host(direct_forces=True, regress_stress=False)
    host.output_heads["forces"] = escn_md.Linear_Force_Head(host.backbone).double()
    model, batch = accelerate_copy(host), create_esen_batch(host, BATCH)
    with torch.no_grad():
        assert_within(*([x(batch.clone())["forces"]["forces"]] for x in (model, host)), 1e-10)


@pytest.mark.slow
def test_it_runs_under_torch_compile():
    host = create_host(num_layers=1).requires_grad_(False)
    model, predict = accelerate_copy(host), create_esen_prediction(host, BATCH[:1])
    with torch.profiler.profile() as profile:
        assert_within(predict(torch.compile(model, backend="aot_eager", dynamic=True)), predict(host), 1e-9)
    assert any(event.name.startswith("gcomp::") for event in profile.events())


def test_hessians_match():
    host = create_host(num_layers=1, regress_hessian=True)
    batch = create_esen_batch(host, BATCH[1:2])
    assert_within(*([x(batch.clone())["head"]["hessian"]] for x in (accelerate_copy(host), host)), 1e-8)


def test_copies_and_pickles_keep_the_program():
    host = create_host(**EXPERTS, moe_type="so2m0", num_layers=1)
    model, file = accelerate_copy(host), io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_agree(other, host, create_esen_prediction(host, BATCH[:1]), 1e-9, training=False)
        assert_one_program(other)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"act_type": "s2"}, "depends on a random rotation"),
        ({"execution_mode": "umas_fast_pytorch"}, "execution_mode='general'"),
        ({**EXPERTS, "moe_type": "all"}, "MOLE where the host has its Linear"),
    ],
)
def test_what_has_no_translation_is_reported(options, reason):
    host = create_host(**options)
    with pytest.warns(UserWarning, match="found no module"):
        assert reason in list_details(gcomp.accelerate(host))
    with pytest.raises(ValueError, match=reason):
        gcomp.interop.convert_potential(host)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda x: x.blocks[0].edge_wise.register_forward_hook(lambda *args: 2 * args[2]), "hooked"),
        (lambda x: setattr(x, "cutoff", 3.0), "cutoff was changed"),
    ],
)
def test_an_edited_model_runs_the_host(edit, reason):
    host = create_host(num_layers=1)
    model = accelerate_copy(host)
    for x in (model, host):
        edit(x.backbone)
    assert_agree(model, host, create_esen_prediction(host, BATCH), 1e-9, training=False)
    assert reason in list_details(model)


def create_graph_arguments(structures, cutoff):
    indices, vectors, start = [], [], 0
    for atoms in structures:
        receivers, senders, differences = map(torch.tensor, neighbor_list("ijD", atoms, cutoff))
        indices.append(torch.stack([senders, receivers]) + start)
        vectors.append(differences)
        start += len(atoms)
    batch = torch.arange(len(structures)).repeat_interleave(torch.tensor([*map(len, structures)]))
    order = torch.randperm(sum(map(len, vectors)))
    species = torch.cat([torch.tensor(atoms.numbers) for atoms in structures])
    return (
        species,
        torch.cat(vectors)[order],
        gcomp.Graph(torch.cat(indices, 1)[:, order], start, batch=batch),
    )


def test_a_converted_uma_has_the_energies_of_its_dataset_in_its_units():
    host = create_host(**EXPERTS, dataset_mapping=DATASETS, charge_balanced_channels=[0], num_layers=1)
    arguments = {"head_kwargs": {"wrap_property": False}, "dataset_mapping": DATASETS}
    head_path = "fairchem.core.models.uma.escn_md.MLP_EFS_Head"
    host.output_heads["head"] = escn_moe.DatasetSpecificMoEWrapper(
        host.backbone, head_path, False, **arguments
    )
    references, normalizer = ElementReferences(torch.randn(100).double()), Normalizer(0.5, 2.0)
    task = SimpleNamespace(
        property="energy", datasets=["omol"], normalizer=normalizer, element_references=references
    )
    host._tasks = {"omol_energy": task}
    with pytest.raises(ValueError, match=r"one of the model's heads, \['omat', 'omol'\]"):
        gcomp.interop.convert_potential(host.double().eval())
    potential = gcomp.interop.convert_potential(host, head="omol")
    inputs = {name: [atoms.info[name] for atoms in BATCH] for name in ("charge", "spin")}
    actual = gcomp.atoms.predict(potential, *create_graph_arguments(BATCH, potential.cutoff), **inputs)
    out = host(batch := create_esen_batch(host, BATCH, "omol"))["head"]
    expected = references.undo_refs(batch, normalizer.denorm(out["omol_energy"])), 2 * out["omol_forces"]
    assert_within(actual[:2], expected, 1e-9)
    with pytest.raises(ValueError, match="one for each of 4 systems; got 2"):
        potential(*create_graph_arguments(BATCH, potential.cutoff), charge=[0, 1], spin=0)


def test_merged_experts_serve_only_their_system():
    host, atoms = create_host(**EXPERTS, num_layers=1), BATCH[1].copy()
    expected = create_esen_prediction(host, [atoms])(host)
    host.prepare_for_inference(create_esen_batch(host, [atoms]), InferenceSettings(merge_mole=True))
    atoms.calc = Calculator(gcomp.interop.convert_potential(host.double()))
    actual = atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress(voigt=False).reshape(1, 9)
    # The host merges in float32.
    assert_within(actual, [expected[0][0], *expected[1:]], 1e-5)
    atoms.info["charge"] = 2
    with pytest.raises(MergeMoleConsistencyError, match="Charge differs"):
        atoms.get_potential_energy()


def test_a_backbone_alone_has_no_energy():
    with pytest.raises(ValueError, match="0 energy heads"):
        gcomp.interop.convert_potential(create_host(num_layers=1).backbone)
