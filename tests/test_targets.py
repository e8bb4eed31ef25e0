import re

import pytest
import torch
from typer.testing import CliRunner

import gcomp
from gcomp.algebra.operation import compute_digest
from gcomp.cli import workload
from gcomp.cli.main import app
from gcomp.jit import cache
from gcomp.jit import launcher as dispatch
from tests.gpu.chip import compile_reports
from tests.specs import EXAMPLES, format_spec, load_package

NET = format_spec("p2", "x: grid of trivial", "conv(x, 2 * regular, 1, bias=false)")


def build(*arguments):
    return CliRunner().invoke(app, ["build", *map(str, arguments)], catch_exceptions=False)


def draw_images():
    return [torch.randn(2, 1, 28, 28)], 0


def draw_atoms():
    return [torch.randint(4, (3,)), torch.randn(5, 3), torch.randint(3, (2, 5))], 1


@pytest.mark.parametrize(
    "spec, name, make", [("p4cnn", "P4CNN", draw_images), ("nequip", "NequIP", draw_atoms)]
)
def test_the_workload_is_what_real_runs_call(spec, name, make, monkeypatch):
    # These widths are no other test's, so no runner is prepared for them yet.
    text = (EXAMPLES / f"{spec}.geq").read_text().replace("10 *", "19 *").replace("32x", "19x")
    package, ran = load_package(text.replace("64, 64", "19, 19")), set()

    class RecordingBackend:
        def get_variant(dtype, device):
            return None

        def prepare(operation, digest, variant):
            ran.add(digest)
            return lambda tensors, sizes: [*map(torch.ones, operation.shapes(sizes)[len(operation.inputs) :])]

    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    monkeypatch.setitem(dispatch._modules, "reference", RecordingBackend)
    for model in (getattr(package, name)().train(), getattr(package, name)().eval()):
        arguments, position = make()
        with torch.no_grad():
            model(*arguments)
        model(*arguments).abs().mean().backward()
        x = arguments[position].requires_grad_()
        torch.autograd.grad(model(*arguments).sum(), x)
        energy = model(*arguments).sum()
        (forces,) = torch.autograd.grad(energy, x, create_graph=True)
        (energy**2 + forces.square().mean()).backward()
    assert {compute_digest(call.operation) for call in workload.list_kernel_calls(package)} == ran


def test_a_grid_of_any_size_gets_one_that_its_strides_fit():
    package = load_package(
        format_spec("p4", "x: grid of trivial", "conv(x, regular, 3, stride=2, padding=1)")
    )
    assert (64, 33, 33, 17, 17) in [call.sizes for call in workload.list_kernel_calls(package)]


@pytest.mark.parametrize(
    "parameters, result", [("r: edges of 1o", "norm(r)"), ("s: nodes of index[2]", "embed(s, 0e) |> silu")]
)
def test_a_model_needs_neither_weights_nor_differentiable_inputs(parameters, result):
    assert any(
        "grad" in call.operation.name
        for call in workload.list_kernel_calls(load_package(format_spec("O3", parameters, result)))
    )


def test_building_for_targets_lists_each_kernel_and_fills_the_cache(tmp_path):
    pytest.importorskip("triton")
    spec = tmp_path / "net.geq"
    spec.write_text(NET)
    lines = build(spec, "--target", "cuda:90", "--target", "hip:gfx942").stdout
    rows = re.findall(r"^  \w+ +(\d+) +(\d+) +\d+ +\S+e\+\d+ +\S+e\+\d+ +[\d.]+$", lines, re.M)
    totals = re.findall(r"Compiled (\d+) kernels for (cuda:90|hip:gfx942) in float32 \(\w+\); 0 spill", lines)
    assert len(totals) == 2 and len(rows) == sum(int(count) for count, _ in totals)
    assert all(0 < int(registers) <= 512 for registers, _ in rows)
    assert "predicted by a model of an H200, not measured" in lines

    before = set(cache.get_cache_directory().rglob("*.bin"))
    kernels = [
        kernel
        for call in workload.list_kernel_calls(gcomp.load(spec))
        for kernel in compile_reports(call.operation, code=False)
    ]
    assert (
        len(kernels) == int(totals[0][0])
        and set(cache.get_cache_directory().rglob("*.bin")) == before != set()
    )


@pytest.mark.parametrize("name", ["sm_90", "cuda", "cuda:77", "hip:gfx999", "cpu"])
def test_an_unknown_target_is_refused_before_anything_is_written(tmp_path, name):
    spec = tmp_path / "net.geq"
    spec.write_text(NET)
    result = build(spec, "--target", "cuda:90", "--target", name)
    assert (
        result.exit_code == 1 and f"`{name}` is no known GPU" in result.stderr and "cuda:90" in result.stderr
    )
    assert list(tmp_path.iterdir()) == [spec]
