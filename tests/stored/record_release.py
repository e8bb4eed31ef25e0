"""Writes one file of each stored kind with the gcomp on `PYTHONPATH`.

`python tests/stored/record_release.py DIRECTORY` runs once for each release, and never replaces a directory.
"""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import gcomp
from gcomp import compiler
from tests.stored.fixtures import SPECS, build_model, draw_arguments

PACKAGE_NAME = "stored_potential"
INSTRUCTIONS = [(0, 1, 0, "uvu", True), (1, 1, 1, "uvu", True)]
PRODUCT_IRREPS = ("2x0e + 2x1o", "0e + 1o", "2x1o + 2x0e")


def create_nn_modules():
    modules = {
        "linear": gcomp.nn.Linear("2x0e + 2x1o", "3x0e + 1o", biases=True),
        "product": gcomp.nn.TensorProduct(*PRODUCT_IRREPS, INSTRUCTIONS),
        "fully_connected": gcomp.nn.FullyConnectedTensorProduct(*PRODUCT_IRREPS),
        "convolution": gcomp.nn.TensorProductConv(*PRODUCT_IRREPS, INSTRUCTIONS, internal_weights=True),
        "gate": gcomp.nn.Gate("4x0e", [torch.nn.functional.silu], "0e", [torch.sigmoid], "1o"),
        "harmonics": gcomp.nn.SphericalHarmonics([0, 1, 2], True, "component"),
    }
    return {name: module.double() for name, module in modules.items()}


def create_nn_arguments():
    x, y = torch.randn(3, 8).double(), torch.randn(3, 4).double()
    return {
        "linear": (x,),
        "product": (x, y),
        "fully_connected": (x, y),
        "convolution": (x, y, None, torch.tensor([[0, 1, 2], [1, 1, 0]])),
        "gate": (x,),
        "harmonics": (y[:, 1:].clone(),),
    }


@torch.no_grad()
def record_call(module, inputs):
    return {"module": module, "arguments": inputs, "outputs": module(*inputs)}


def record_models(output_directory):
    calls = {}
    for name in ("points", "sets", "tables"):
        model = build_model(name)
        model.train()(*draw_arguments(model))  # Updates the running statistics.
        calls[name] = record_call(model.eval(), draw_arguments(model))
    torch.save(calls, output_directory / "models.pt")


def record_nn_modules(output_directory):
    modules, inputs = create_nn_modules(), create_nn_arguments()
    calls = {name: record_call(module, inputs[name]) for name, module in modules.items()}
    torch.save(calls, output_directory / "nn-modules.pt")
    states = {name: call | {"module": call["module"].state_dict()} for name, call in calls.items()}
    torch.save(states, output_directory / "nn-state-dicts.pt")


def record_graph(output_directory):
    edge_index, batch = torch.tensor([[3, 0, 2, 0], [1, 2, 0, 1]]), torch.tensor([0, 0, 1])
    torch.save(gcomp.Graph(edge_index, 4, 3, batch, num_graphs=3), output_directory / "graph.pt")


def record_package(output_directory):
    """Writes an archive, because a formatter must not touch the package's checksummed files."""
    with tempfile.TemporaryDirectory() as build_directory:
        spec_path = Path(build_directory, f"{PACKAGE_NAME}.geq")
        spec_path.write_text(SPECS["points"].read_text())
        package_directory = compiler.build(compiler.check(spec_path, {"channels": 1}))
        with zipfile.ZipFile(output_directory / "package.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in [spec_path, *sorted(package_directory.iterdir())]:
                archive.write(path, path.relative_to(build_directory))
        sys.path.insert(0, build_directory)
        model = __import__(PACKAGE_NAME).M().double()
        torch.save(record_call(model, draw_arguments(model)), output_directory / "package-model.pt")


if __name__ == "__main__":
    os.environ["GCOMP_BACKEND"] = "reference"
    torch.manual_seed(0)
    (directory := Path(sys.argv[1])).mkdir()
    for record in (record_models, record_nn_modules, record_graph, record_package):
        record(directory)
