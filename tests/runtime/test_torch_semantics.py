"""Although a group of kernels is one autograd node, a model behaves as a composition of torch's own ops."""

import pytest
import torch
from torch.testing import assert_close

import gcomp
from tests.specs import create_model, draw_normal, load_package

TWO_HEADS = """
group O3
model M(x: 2x0e) {
    h = linear(x)
    return h, linear(h) + h
}
"""


@pytest.fixture(autouse=True)
def select_reference_backend(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")


@pytest.mark.parametrize("training", [True, False])
def test_half_precision_kernels_run_beside_the_float32_kernels_of_norms(training):
    model = create_model("O3", "x: 2x0e", "batch_norm(tanh(x)) + layer_norm(x) + tanh(x) |> batch_norm")
    x = torch.tensor([[-2, 1], [0.5, -1], [1, 3], [2, 0]])
    expected = model.train(training)(x.double())
    assert_close(model.bfloat16()(x.bfloat16()), expected.bfloat16(), atol=0.1, rtol=0.05)


def test_unconnected_results_have_independent_backward_passes_across_a_pooling():
    results = "linear(x), linear(global_pool(linear(x), max, g))"
    model = create_model("O3", "x: nodes of 2x0e, g: graph", results)
    graph = gcomp.Graph(torch.tensor([[0], [1]]), 3, batch=torch.tensor([0, 0, 1]))
    for result in model(draw_normal(3, 2), graph):
        result.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize(
    "group, parameters, shape", [("O3", "x: 2x0e", (3, 2)), ("p4", "x: grid of trivial", (1, 1, 3, 3))]
)
def test_equal_results_do_not_share_memory(group, parameters, shape):
    x = draw_normal(*shape)
    first, second = create_model(group, parameters, "tanh(x), tanh(x)")(x)
    first.zero_()
    assert_close(second, x.tanh())


def test_a_result_may_be_modified_in_place_if_only_an_unused_result_has_saved_it():
    model, x = load_package(TWO_HEADS).M().double(), draw_normal(3, 2)
    (expected,) = torch.autograd.grad(2 * model(x)[0].sum(), model.linear_1.weight)
    model(x)[0].mul_(2).sum().backward()
    assert_close(model.linear_1.weight.grad, expected)


def test_the_hook_of_a_weight_does_not_run_if_its_result_is_unused():
    model = load_package(TWO_HEADS).M().double()
    for weight in model.parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    model(draw_normal(3, 2))[0].sum().backward()
    assert model.linear_1.weight.grad is not None and model.linear_2.weight.grad is None
