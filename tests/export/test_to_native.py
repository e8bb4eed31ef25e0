import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import gcomp
from gcomp.atoms import predict
from gcomp.atoms.ase import structures
from gcomp.export import to_native
from tests.atoms.potentials import CUTOFF, ELEMENTS, STRUCTURES, Springs, create_small_model
from tests.export.native import Library
from tests.specs import EXAMPLES, load_package
from tests.stored.fixtures import SPECS, build_model, draw_arguments

INVALID_INDEX, INVALID_SIZE = 1, 2


@pytest.fixture(scope="module")
def potential(tmp_path_factory):
    model, directory = create_small_model(), tmp_path_factory.mktemp("native")
    to_native(model, directory)
    return model, directory


def convert_structure(name):
    return structures(STRUCTURES[name](), ELEMENTS, CUTOFF, torch.float64)[:3]


def check_potential(model, library, name):
    arguments = convert_structure(name)
    with torch.no_grad():
        expected = predict(model, *arguments, torch.eye(3))
    status, outputs = library.run_potential(*arguments)
    assert status == 0
    for actual, value in zip(
        outputs, (expected.energy, expected.atom_energies, expected.forces, -expected.stress)
    ):
        assert actual == pytest.approx(value.flatten().numpy(), abs=1e-10)


def test_threads_get_the_energy_forces_and_virial_of_any_structure(potential):
    model, library = potential[0], Library(potential[1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: check_potential(model, library, name), [*STRUCTURES] * 4))


@pytest.mark.parametrize(("position", "value"), [(0, 3), (0, -1), (2, 4), (3, -1), (3, 2**40)])
def test_a_bad_index_returns_an_error_and_writes_nothing(potential, position, value):
    species, vectors, graph = convert_structure("molecule")
    arrays = [x.numpy().copy() for x in (species, vectors, graph.senders.index, graph.receivers.index)]
    arrays[position][-1] = value
    status, outputs = Library(potential[1]).compute({"node_count": 4, "edge_count": len(vectors)}, arrays)
    assert status == INVALID_INDEX and all(np.isnan(output).all() for output in outputs)


def run_c_example(model, directory, compiler=("cc",), runner=()):
    """It prints the energy and the forces of a dimer of the first two species."""
    executable, source = directory / "dimer", EXAMPLES / "dimer.c"
    options = ["-std=c99", "-Wall", "-Werror", f"-I{directory}", f"-L{directory}", f"-Wl,-rpath,{directory}"]
    subprocess.run([*compiler, source, *options, "-lmodel", "-o", executable], check=True)
    output = subprocess.run([*runner, executable], capture_output=True, text=True, check=True).stdout
    vectors = torch.tensor([[0, 0, -1.2], [0, 0, 1.2]], dtype=torch.float64)
    expected = predict(model, torch.tensor([0, 1]), vectors, gcomp.Graph(torch.tensor([[0, 1], [1, 0]]), 2))
    numbers = [float(line.split()[-1]) for line in output.splitlines()]
    assert numbers == pytest.approx([expected.energy.item(), *expected.forces[:, 2].tolist()], rel=1e-7)


def test_a_c_program_needs_neither_python_nor_torch(potential):
    run_c_example(*potential)
    libraries = subprocess.run(["ldd", potential[1] / "dimer"], capture_output=True, text=True).stdout
    assert "libmodel" in libraries and "torch" not in libraries and "python" not in libraries


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3"])
def test_other_levels_give_the_same_results(tmp_path, target):
    to_native(model := create_small_model(), tmp_path, target=target)
    check_potential(model, Library(tmp_path), "slab")


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])), reason="no tools")
def test_aarch64_gives_the_same_results_under_emulation(tmp_path):
    to_native(model := create_small_model(), tmp_path, target="aarch64", compiler="aarch64-linux-gnu-gcc")
    run_c_example(
        model, tmp_path, ["aarch64-linux-gnu-gcc"], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    )


def test_a_potential_in_plain_torch_is_exported(tmp_path):
    (model := Springs()).unused = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    to_native(model, tmp_path)
    check_potential(model, Library(tmp_path), "slab")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "pooling")) for name in SPECS]
)
def test_every_layer_matches_at_other_sizes(tmp_path, name):
    model = build_model(name)
    if model._driver.program.find_calls("find_reverse_edges"):
        with pytest.raises(ValueError, match=r"no translation of .*gcomp\.reverse_edges"):
            to_native(model, tmp_path)
        return
    to_native(model, tmp_path)
    for sizes in ({"rows": 1, "side": 6}, {"rows": 2, "nodes": 40, "edges": 300, "side": 9}):
        arguments = draw_arguments(model, **sizes)
        status, outputs = Library(tmp_path).run_model(model, arguments)
        assert status == 0
        for actual, expected in zip(outputs, pytree.tree_leaves(model(*arguments)), strict=True):
            assert actual == pytest.approx(expected.detach().flatten().numpy(), rel=1e-8, abs=1e-10)


def test_a_side_that_breaks_the_symmetry_returns_an_error(tmp_path):
    spec = "group p4\nmodel M(x: grid of trivial) { return conv(x, regular, 2, stride=2) }"
    to_native(model := load_package(spec).M(), tmp_path)
    statuses = [Library(tmp_path).run_model(model, [torch.zeros(1, 1, 4, n)])[0] for n in range(7)]
    assert statuses == [INVALID_SIZE, INVALID_SIZE, 0, INVALID_SIZE, 0, INVALID_SIZE, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "arm"}, ValueError, "target should be one of x86-64-v4"),
        ({"compiler": "no-such-cc"}, FileNotFoundError, "finds no no-such-cc"),
        ({"name": "my model"}, ValueError, "should be a C identifier"),
    ],
)
def test_bad_options_are_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        to_native(Springs(), tmp_path, **options)
