"""`convert_potential` gives the host's energies, forces and weight gradients through `gcomp.atoms`."""

import copy
import io

import pytest
import torch

import gcomp
from gcomp.interop import convert_potential
from tests.atoms.cuda_graphs import DEVICES, record_captures
from tests.peers.potentials import assert_within
from tests.peers.small_potentials import (
    CPU_REPEATS,
    CUTOFF,
    DEVICE_REPEATS,
    HOSTS,
    SPECIES,
    build_crystal,
    compute_gradients,
    compute_loss,
    create_accelerated_model,
    create_host_model,
    create_potential_arguments,
    get_predictor,
    select_device_code,
)

for_each_host = pytest.mark.parametrize("name", HOSTS)


def create_arguments(name=None):
    species, vectors, graph = create_potential_arguments(build_crystal(CPU_REPEATS), SPECIES, CUTOFF)
    # SevenNet's data loader rounds the vectors to float32.
    return species, vectors.float().double() if name == "sevennet" else vectors, graph


def assert_matches_host(name, potential, tolerance=1e-9):
    prediction = gcomp.atoms.predict(potential, *create_arguments(name))
    outputs = prediction._asdict(), get_predictor(name)(potential.host)
    parameters = list(potential.host.parameters())
    results = [
        [x["energy"].sum(), x["forces"], compute_gradients(compute_loss(x), parameters)] for x in outputs
    ]
    assert_within(*results, tolerance)


@for_each_host
@pytest.mark.parametrize(("tabulate", "tolerance"), [(False, 1e-9), (True, 1e-5)])
def test_a_converted_potential_matches_and_shares_the_parameters(name, tabulate, tolerance):
    host = create_host_model(name)
    potential = convert_potential(host, tabulate=tabulate)
    assert potential.elements == tuple(SPECIES) and potential.cutoff == pytest.approx(CUTOFF)
    assert all(a is b for a, b in zip(potential.parameters(), host.parameters(), strict=True))
    assert not gcomp.interop.report(host).swapped
    for weight in host.parameters():
        weight.data.mul_(1.1)
    assert_matches_host(name, potential, tolerance)


@for_each_host
def test_a_copy_of_a_converted_accelerated_model_runs_in_the_calculator(name):
    pytest.importorskip("vesin")
    from gcomp.atoms.ase import Calculator

    potential, crystal = (
        copy.deepcopy(convert_potential(create_accelerated_model(name))),
        build_crystal(CPU_REPEATS),
    )
    crystal.calc = Calculator(potential)
    expected = get_predictor(name)(create_host_model(name))["forces"]
    assert_within([crystal.get_forces()], [expected], 1e-5 if name == "sevennet" else 1e-9)


@for_each_host
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("tabulate", "tolerance"), [(False, 1e-9), (True, 1e-5)])
def test_one_cuda_graph_replays_a_converted_potential(name, device, tabulate, tolerance, monkeypatch):
    potential = convert_potential(create_host_model(name).to(device), tabulate=tabulate).eval()
    captures, predictor = record_captures(device, monkeypatch), gcomp.atoms.CudaGraphPredictor(CUTOFF)
    crystal = build_crystal(DEVICE_REPEATS if tabulate else CPU_REPEATS)
    for seed in range(2):
        crystal.rattle(0.01, seed=seed)
        arguments = [x.to(device) for x in create_potential_arguments(crystal, SPECIES, CUTOFF)]
        with select_device_code():
            actual, expected = predictor(potential, *arguments), gcomp.atoms.predict(potential, *arguments)
        assert_within(actual[:2], expected[:2], tolerance)
    assert len(captures) == 1


@for_each_host
def test_edges_beyond_the_cutoff_contribute_nothing(name):
    potential, crystal = convert_potential(create_host_model(name)), build_crystal(CPU_REPEATS)
    cell = torch.tensor(crystal.cell.array)
    actual, expected = (
        gcomp.atoms.predict(potential, *create_potential_arguments(crystal, SPECIES, cutoff), cell)
        for cutoff in (1.3 * CUTOFF, CUTOFF)
    )
    assert_within(actual, expected, 1e-9)


@pytest.mark.parametrize("name", ["sevennet", "nequip"])
def test_a_converted_potential_compiles_as_one_graph(name):
    potential, arguments = convert_potential(create_host_model(name)), create_arguments()
    torch.compiler.reset()
    compiled = torch.compile(potential, backend="eager", fullgraph=True)
    assert_within([compiled(*arguments)], [potential(*arguments)], 1e-12)


def test_a_pickled_potential_matches():
    torch.save(convert_potential(create_host_model("sevennet")), file := io.BytesIO())
    file.seek(0)
    assert_matches_host("sevennet", torch.load(file, weights_only=False))


@for_each_host
def test_a_hook_is_an_error_and_is_never_ignored(name):
    host = create_host_model(name)
    potential = convert_potential(host)
    host.get_submodule(HOSTS[name].radial_name).register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(RuntimeError, match="hooked"):
        potential(*create_arguments())
    with pytest.raises(ValueError, match=r"cannot convert.*hook"):
        convert_potential(host)


@for_each_host
def test_invalid_arguments_are_rejected(name):
    potential, (species, vectors, graph) = convert_potential(create_host_model(name)), create_arguments()
    with pytest.raises(IndexError, match="species holds 2"):
        potential(species + 1, vectors, graph)
    with pytest.raises(ValueError, match="vectors had a shape"):
        potential(species, vectors[:, :2], graph)
    with pytest.raises(ValueError, match="should be receivers"):
        potential(species, vectors[:0], gcomp.Graph(torch.zeros(2, 0, dtype=torch.int64), len(species), 1))
    with pytest.raises(ValueError, match="head should be one of"):
        convert_potential(potential.host, head="missing")


def test_another_model_is_rejected():
    with pytest.raises(ValueError, match="holds 0 potentials"):
        convert_potential(torch.nn.Linear(2, 2))
