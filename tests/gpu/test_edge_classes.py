"""Models whose edges of equal length share their radial weights, on the Triton kernels."""

from itertools import pairwise

import pytest
import torch
from typer.testing import CliRunner

import gcomp
from gcomp.algebra.operation import compute_digest
from gcomp.algebra.rowwise import RowwiseOp
from gcomp.cli.main import app
from gcomp.cli.workload import list_kernel_calls
from gcomp.runtime.extern_ops import classify_edges
from gcomp.schedule import gpu
from gcomp.schedule.gpu.counts import count_kernels
from gcomp.schedule.gpu.target import GpuTarget
from tests.gpu.checked import DEVICE
from tests.oracles.compare import assert_close

pytest.importorskip("triton")

SPEC = """group O3
const channels = 256
model Net(x: nodes of channels * 0e, r: edges of 1o, scale: edges of 0e, g: graph) {{
    basis = {basis}
    return point_conv(point_conv(x, harmonics(r, 0), basis, g), harmonics(r, 0), basis, g)
}}"""
RADIAL = "bessel(norm(r), 10, cutoff=5.0)"
NODE_COUNT, PAIR_COUNT = 3, 4


def create_arguments():
    """Pairs of edges, and one edge without a reverse."""
    edges, vectors = torch.randint(NODE_COUNT, (2, PAIR_COUNT + 1)), torch.randn(PAIR_COUNT + 1, 3)
    edges, vectors = torch.cat([edges, edges.flip(0)[:, 1:]], 1), torch.cat([vectors, -vectors[1:]])
    tensors = [torch.randn(NODE_COUNT, 256), vectors, torch.randn(len(vectors), 1)]
    return *(x.to(DEVICE).requires_grad_() for x in tensors), gcomp.Graph(edges.to(DEVICE), NODE_COUNT)


def compute_results(model, x, r, scale, graph):
    """Return the output, the forces, and the gradients of a loss on the forces."""
    output = model(x, r, scale, graph)
    (forces,) = torch.autograd.grad(output.square().sum(), r, create_graph=True)
    return output, forces, *torch.autograd.grad(forces.square().sum(), [r, *model.parameters()])


def list_hinted_calls(basis, **constants):
    calls = list_kernel_calls(gcomp.loads(SPEC.format(basis=basis), **constants))
    rowwise_calls = [call for call in calls if isinstance(call.operation, RowwiseOp)]
    return [call for call in rowwise_calls if any(spec.class_index for spec in call.operation.inputs)]


def test_a_model_matches_the_reference_through_its_second_derivative(monkeypatch):
    model, arguments = gcomp.loads(SPEC.format(basis=RADIAL)).Net().to(DEVICE), create_arguments()
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    expected = compute_results(model, *arguments)
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    for actual, reference in zip(compute_results(model, *arguments), expected, strict=True):
        assert_close(actual, reference.double())


@pytest.mark.parametrize("transform", ["compile", "vmap", "jvp", "no edges"])
def test_classes_work_under_transforms(transform, monkeypatch):
    model, (x, r, scale, graph) = gcomp.loads(SPEC.format(basis=RADIAL)).Net().to(DEVICE), create_arguments()
    if transform == "no edges":
        r, scale, graph = r[:0], scale[:0], gcomp.Graph(graph.senders.index.new_empty(2, 0), NODE_COUNT)

    def run(r):
        return model(x, r, scale, graph)

    functions = {
        "compile": torch.compile(run, backend="aot_eager", fullgraph=True),
        "vmap": lambda r: torch.vmap(run)(torch.stack([r, r.roll(1, 0)])),
        "jvp": lambda r: torch.func.jvp(run, (r,), (r.flip(0),))[1],
    }
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    actual = functions.get(transform, run)(r)
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    torch.testing.assert_close(
        actual, (functions | {"compile": run}).get(transform, run)(r), atol=1e-4, rtol=1e-4
    )


def test_the_products_of_a_model_and_of_its_derivatives_skip_half_their_tiles():
    target, fractions = GpuTarget.parse("cuda:90"), []
    for operation, sizes in list_hinted_calls(RADIAL):
        counts = count_kernels(operation, gpu.schedule(operation, target), sizes, target)
        # The depth is padded to 16, and three float16 products count as 1.5.
        full_flops = 1.5 * 2 * 16 * 256 * sizes[0]
        products = (
            each for kernel, each in counts.items() if kernel.buffers[-1].name.startswith("workspace")
        )
        fractions.append([round(each.tensor_flops / full_flops, 1) for each in products if each.tensor_flops])
    # The forward pass has one product. Forces have a second one, of the derivative in the length.
    assert [0.5] in fractions and [0.5, 0.5] in fractions
    # A cotangent of the radial features differs between an edge and its reverse.
    assert {fraction for each in fractions for fraction in each} <= {0.5, 1.0}


def test_forces_sort_once_and_reuse_the_weights_of_the_forward_pass(monkeypatch):
    model, (x, r, scale, graph) = gcomp.loads(SPEC.format(basis=RADIAL)).Net().to(DEVICE), create_arguments()
    monkeypatch.setenv("GCOMP_BACKEND", "triton")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        energy = model(x, r, scale, graph).sum()
        (before,) = torch.autograd.grad(energy, x, retain_graph=True)
        torch.autograd.grad(energy, r, retain_graph=True)
    assert [event.name for event in profile.events()].count("aten::cumsum") == 1
    for matrix in model.parameters():
        matrix.data.mul_(2)
    assert torch.equal(torch.autograd.grad(energy, x)[0], before)


def test_a_built_package_holds_the_kernels_that_a_gpu_runs(tmp_path):
    (tmp_path / "net.geq").write_text(SPEC.format(basis=RADIAL))
    digest = compute_digest(list_hinted_calls(RADIAL)[0].operation)
    assert (
        CliRunner().invoke(app, ["build", str(tmp_path / "net.geq"), "-o", str(tmp_path / "net")]).exit_code
        == 0
    )
    assert f"point_conv_{digest[:8]}" in next(tmp_path.rglob("kernels.py")).read_text()


def test_weights_that_depend_on_more_than_the_length_or_are_few_get_no_classes():
    assert not list_hinted_calls(f"{RADIAL} * scale")
    assert not list_hinted_calls(RADIAL, channels=255)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "lengths", [[], [2.0], [3.0, 0.0, torch.nan, 1.0, 3.0, -0.0, 1.0, torch.nan, 3.0]], ids=len
)
def test_edges_are_in_one_class_if_their_lengths_have_equal_bits(lengths, dtype):
    index, order, starts = classify_edges(torch.tensor(lengths, dtype=dtype, device=DEVICE)[:, None])
    groups = [order[start:stop].tolist() for start, stop in pairwise(starts)]
    expected = {text: [n for n, x in enumerate(lengths) if repr(x) == text] for text in map(repr, lengths)}
    assert len(groups) == len(lengths) and sorted(groups[: len(expected)]) == sorted(expected.values())
    assert all(index[edge] == number for number, group in enumerate(groups) for edge in group)
