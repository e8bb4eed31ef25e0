"""Files that `record_release.py` wrote with release 03e60db open in this version."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import gcomp
from tests.oracles.compare import assert_close
from tests.stored.fixtures import flatten_all
from tests.stored.record_release import PACKAGE_NAME, create_nn_modules

RELEASE_DIRECTORY = Path(__file__).with_name("release-03e60db")

RUN_PACKAGE_MODEL = f"""
import torch
call = torch.load({str(RELEASE_DIRECTORY / "package-model.pt")!r}, weights_only=False)
assert type(call["module"]).__module__ == {PACKAGE_NAME!r}
torch.testing.assert_close(call["module"](*call["arguments"]), call["outputs"], rtol=1e-12, atol=1e-12)
"""


@pytest.fixture(autouse=True)
def reference_backend(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")


def assert_reproduces_outputs(module, call):
    assert flatten_all(call["outputs"]).abs().max() > 0
    assert_close(flatten_all(module(*call["arguments"])), flatten_all(call["outputs"]))


@pytest.mark.parametrize(("file_name", "module_count"), [("models.pt", 3), ("nn-modules.pt", 6)])
def test_pickled_modules_reproduce_their_outputs(file_name, module_count):
    calls = torch.load(RELEASE_DIRECTORY / file_name, weights_only=False)
    assert len(calls) == module_count
    for call in calls.values():
        assert_reproduces_outputs(call["module"], call)
        call["module"].load_state_dict(call["module"].state_dict())


def test_nn_state_dicts_load_strictly():
    calls = torch.load(RELEASE_DIRECTORY / "nn-state-dicts.pt", weights_only=True)
    for name, module in create_nn_modules().items():
        module.load_state_dict(calls[name]["module"])
        assert_reproduces_outputs(module, calls[name])


def test_pickled_graph_loads_with_weights_only_and_refills():
    graph_class, graph = gcomp.Graph, torch.load(RELEASE_DIRECTORY / "graph.pt", weights_only=True)
    assert isinstance(graph, graph_class)
    assert (graph.num_edges, graph.num_nodes, graph.num_receivers, graph.num_graphs) == (4, 4, 3, 3)
    convolution = gcomp.nn.TensorProductConv("0e", "0e", "0e", [(0, 0, 0, "uvu", False)])
    x, y = torch.tensor([[1.0], [2.0], [4.0], [8.0]]), torch.ones(4, 1)
    assert convolution(x, y, None, graph).flatten().tolist() == [4, 9, 1]
    graph.refill(torch.tensor([[0, 1, 2, 3], [0, 0, 0, 2]]))
    assert convolution(x, y, None, graph).flatten().tolist() == [7, 0, 8]


def test_built_package_runs_or_names_the_command_that_rebuilds_it(tmp_path):
    with zipfile.ZipFile(RELEASE_DIRECTORY / "package.zip") as archive:
        archive.extractall(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(gcomp.__file__).parents[1])}

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    process = run_python("-c", RUN_PACKAGE_MODEL)
    if rebuild := re.search(r"ImportError: .* run `(gcomp build .*)`", process.stderr):
        assert run_python("-m", *shlex.split(rebuild[1])).returncode == 0
        process = run_python("-c", RUN_PACKAGE_MODEL)
    assert process.returncode == 0, process.stderr
