"""Backward programs with fused accumulations, against the same operations called one by one."""

import pytest
import torch

from tests.oracles.compare import assert_matches
from tests.specs import create_model, draw_normal, format_spec, load_unfused


@pytest.fixture(autouse=True)
def use_reference_backend(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")


def list_backward_calls(result, x):
    with torch.profiler.profile() as profile:
        torch.autograd.grad(result, x, torch.ones_like(result))
    return [event.name for event in profile.events() if event.name.startswith(("gcomp::", "aten::add"))]


@pytest.mark.parametrize(
    ("type", "call"),
    [
        ("5x0e", "layer_norm(x)"),
        ("2x0e + 2x1o + 0e", "layer_norm(linear(x)) + x"),
        ("5x0e", "x * dot(x, silu(x))"),
        ("3x0e + 2x1o", "batch_norm(x) + x"),
        ("5x0e", "x |> batch_norm |> silu"),
        ("5x0e", "batch_norm(x) * batch_norm(linear(x, bias=true))"),
    ],
)
def test_derivatives_are_those_of_the_ops_one_by_one(type, call):
    built = create_model("O3", f"x: {type}", call)
    unfused = load_unfused(format_spec("O3", f"x: {type}", call))().double()
    unfused.load_state_dict(built.state_dict())
    assert_matches(built, unfused, [draw_normal(4, built.inputs["x"].width)], order=3)


@pytest.mark.parametrize("norm", ["layer_norm", "batch_norm", "instance_norm"])
def test_the_gradient_of_a_norm_is_written_once(norm):
    built, x = (
        create_model("p4", "x: grid of 5 * trivial", f"{norm}(x)"),
        draw_normal(2, 5, 2, 3).requires_grad_(),
    )
    names = list_backward_calls(built(x), x)
    assert names and all(name.startswith("gcomp::") for name in names)


def test_the_gradient_of_a_sum_is_its_cotangent():
    x, y, cotangent = (
        draw_normal(4, 5).requires_grad_(),
        draw_normal(4, 5).requires_grad_(),
        draw_normal(4, 5),
    )
    gradients = torch.autograd.grad(create_model("O3", "x: 5x0e, y: 5x0e", "x + y")(x, y), [x, y], cotangent)
    assert [gradient.data_ptr() for gradient in gradients] == [cotangent.data_ptr()] * 2
