"""The layers on graphs and the norms, together in one model."""

import pytest
import torch

import gcomp
from gcomp.cli import workload
from tests.gpu.chip import assert_fits
from tests.oracles.compare import assert_close
from tests.specs import check_model, draw_normal, load_package
from tests.test_docs import ROOT, find_code_blocks

SPEC = """
group O3
model M(x: nodes of 32x0e + 8x1o, w: edges of 0e, g: graph) {
    h = x |> instance_norm(g) |> layer_norm |> norm_activation |> dropout(0.1)
    shares = softmax(dot(receiver(h, g), sender(x, g), fieldwise=true), g, weight=w)
    return (shares * sender(h, g) |> aggregate(g)) + broadcast(global_pool(x, mean, g), g) |> select(4x1o)
}
"""


def draw_arguments(edges):
    graph = gcomp.Graph(torch.randint(6, (2, edges)), 6, batch=torch.tensor([0, 0, 0, 2, 2, 2]))
    return draw_normal(6, 56).requires_grad_(), draw_normal(edges, 1).relu(), graph


@pytest.mark.parametrize("edges", [13, 0])
def test_it_compiles_as_one_graph(edges):
    eager, given = load_package(SPEC).M().double().eval(), draw_arguments(edges)
    results = [torch.compile(eager, fullgraph=True, backend="aot_eager")(*given), eager(*given)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), given[0])[0] for result in results))


def test_forward_mode_agrees_with_reverse_mode():
    built, (x, w, graph) = load_package(SPEC).M().double().eval(), draw_arguments(13)
    tangents = (torch.randn_like(x), torch.randn_like(w))

    def function(x, w):
        return built(x, w, graph)

    expected = torch.autograd.functional.jvp(function, (x, w), tangents)[1]
    assert_close(torch.func.jvp(function, (x, w), tangents)[1], expected)


@pytest.mark.slow
def test_its_kernels_fit_sm_90():
    pytest.importorskip("triton")
    for operation, _ in workload.list_kernel_calls(load_package(SPEC)):
        assert_fits(operation)


def test_the_spec_in_the_manual_checks():
    (spec,) = find_code_blocks(ROOT / "docs" / "layers-graphs-and-norms.md", "geq")
    assert str(check_model(spec).models[0].outputs[0]) == "nodes of 8x0e + 4x1o"
