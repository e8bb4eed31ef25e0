"""Exported programs run in a process that has only imported gcomp."""

import os
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gcomp.runtime import executor
from tests.oracles.compare import assert_close
from tests.specs import create_model, draw_normal
from tests.stored.fixtures import build_model, draw_arguments, flatten_all, run_with_gradients

RUN_PROGRAMS = """
import pathlib
for path in sorted(pathlib.Path().glob("*.pt2")):
    module = torch.export.load(path).module()
    inputs, expected = torch.load(path.with_suffix(".pt"))
    torch.testing.assert_close(module(*inputs), expected)
    print(path.stem)
"""

RUN_AOTI_PACKAGE = """
import gcomp, torch
inputs, expected = torch.load("forces.pt")
torch.testing.assert_close(torch._inductor.aoti_load_package("forces.pt2")(*inputs), expected)
"""


def run_in_fresh_process(script, directory):
    environment = os.environ | {"GCOMP_CACHE_DIR": str(directory / "empty-cache")}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.PIPE).stdout


def trace_forces():
    """A graph with derivative ops, an index check and a table, and its arguments."""
    model = build_model("tables").requires_grad_(False)
    x, vectors, graph = draw_arguments(model)
    inputs = x, vectors, torch.stack([graph.senders.index, graph.receivers.index])

    def compute_forces(x, vectors, edge_index):
        vectors = vectors.detach().requires_grad_()
        return torch.autograd.grad(model(x, vectors, edge_index).square().sum(), vectors)[0]

    return make_fx(compute_forces)(*inputs), inputs, compute_forces(*inputs)


def list_gcomp_ops(program):
    names = (str(node.target) for node in program.graph.nodes if node.op == "call_function")
    return {name.split(".")[1] for name in names if name.startswith("gcomp.")}


@pytest.mark.parametrize(
    "imports", ["import gcomp, torch", pytest.param("import torch, gcomp", marks=pytest.mark.slow)]
)
def test_programs_load_after_importing_gcomp_alone(imports, tmp_path):
    potential = build_model("points")
    potential_inputs = draw_arguments(potential)
    cases = {
        "forces": trace_forces(),
        "potential": (potential, potential_inputs, potential(*potential_inputs)),
    }
    for name, (module, inputs, expected) in cases.items():
        torch.export.save(torch.export.export(module, inputs), tmp_path / f"{name}.pt2")
        torch.save((inputs, expected.detach()), tmp_path / f"{name}.pt")
    assert run_in_fresh_process(imports + RUN_PROGRAMS, tmp_path).split() == [b"forces", b"potential"]


@pytest.mark.slow
def test_an_aotinductor_package_runs_after_importing_gcomp_alone(tmp_path):
    module, inputs, expected = trace_forces()
    program = torch.export.export(module, inputs)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "forces.pt2"))
    torch.save((inputs, expected), tmp_path / "forces.pt")
    run_in_fresh_process(RUN_AOTI_PACKAGE, tmp_path)


@pytest.mark.parametrize("strict", [False, True])
def test_a_decomposed_program_names_only_fixed_ops_and_keeps_every_rule(strict):
    # The gradient of SiLU needs its argument, so autograd records this convolution in two parts.
    model = create_model("p2", "x: grid of trivial", "x |> conv(regular, 2) |> silu |> layer_norm")
    x = draw_normal(2, 1, 3, 3)
    program = torch.export.export(model, (x,), strict=strict)
    decomposed = program.run_decompositions()
    assert list_gcomp_ops(program) == list_gcomp_ops(decomposed) == {"run"}
    module = decomposed.module()
    weights = [module.get_parameter(name) for name, _ in model.named_parameters()]
    expected = run_with_gradients(model, model.parameters(), [x])
    assert_close(flatten_all(run_with_gradients(module, weights, [x])), flatten_all(expected))
    assert_close(torch.func.jacfwd(module)(x), torch.func.jacrev(model)(x))
    with torch.inference_mode():
        assert_close(module(x), model(x))
    with torch.autocast("cpu"):
        assert torch.equal(module.float()(x.float()), model.float()(x.float()))


def test_a_program_of_another_format_asks_to_be_exported_again(monkeypatch):
    model, x = create_model("O3", "x: 11x0e", "tanh(2.25 * x)"), draw_normal(2, 11)
    text = next(node.args[2] for node in torch.export.export(model, (x,)).graph.nodes if len(node.args) == 3)
    monkeypatch.setattr(executor, "_FORMAT", "0.0")
    with pytest.raises(RuntimeError, match="export the model again"):
        executor.load_executable(text)


@pytest.mark.parametrize(
    "statements",
    [
        "import gcomp, sys, importlib.util as u; u.find_spec('torch'); assert 'torch' not in sys.modules",
        "import torch, gcomp",
        pytest.param("from gcomp import Graph", marks=pytest.mark.slow),
        pytest.param("import gcomp.atoms", marks=pytest.mark.slow),
    ],
)
def test_the_ops_are_registered_in_any_order_of_imports(statements, tmp_path):
    check = "import torch; ops = torch.ops.gcomp; ops.run, ops.checked_index, ops.check_table_error"
    run_in_fresh_process(
        f"{statements}\n{check}\nassert 'gcomp' not in repr(torch.__spec__.loader)", tmp_path
    )
