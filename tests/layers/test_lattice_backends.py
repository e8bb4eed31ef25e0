"""The other lattices and the newer windows, on every back end."""

import pytest
import torch

from tests.oracles.compare import assert_close
from tests.specs import create_model, draw_normal

CASES = [
    ("p3", "regular", [3, 3], "conv(x, regular, 3, padding=1) |> batch_norm |> pool(max, 3, 1, 1)"),
    ("p4", "regular", [2, 2], "conv_transpose(x, vector, 4, 2, 1)"),
    ("p4", "trivial", [3, 3], "conv(x, 2 * regular, [[0, 0], [1, 0]]) |> restrict(p2) |> group_pool(max)"),
    ("p1", "2 * trivial", [4, 4], "conv(x, trivial, [[0, 0], [1, 2]], stride=[2, 1], origin=[1, 0])"),
    ("p432", "trivial", [2, 2, 3], "conv(x, quotient(p4), 2) |> upsample"),
    ("matrices([[-1]])", "regular", [5], "conv(x, regular, 3, 2, 1)"),
]


def compute_values_and_gradients(built, x):
    x = x.clone().requires_grad_()
    y = built(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *built.parameters()])]


@pytest.mark.parametrize("backend", ["llvm", "triton"], indirect=True)
@pytest.mark.parametrize(("group", "source", "size", "result"), CASES)
def test_values_and_gradients_match_the_reference(backend, device, monkeypatch, group, source, size, result):
    built = create_model(group, f"x: grid of {source}", result)
    x = draw_normal(2, built.inputs["x"].width, *size)
    found = compute_values_and_gradients(built.to(device), x.to(device))
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    expected = compute_values_and_gradients(built.cpu(), x)
    assert_close(*(torch.cat([value.cpu().flatten() for value in values]) for values in (found, expected)))


def test_a_hexagonal_u_net_is_one_graph_for_torch_compile(reference):
    result = "x |> conv(regular, 3, padding=1) |> pool(max, 3, 2, 1) |> upsample(2, linear)"
    built = create_model("p3", "x: grid of trivial", f"concat(x, {result})")
    compiled, x = torch.compile(built, fullgraph=True, backend="aot_eager"), draw_normal(2, 1, 5, 5)
    for found, expected in zip(
        compute_values_and_gradients(compiled, x), compute_values_and_gradients(built, x)
    ):
        assert_close(found, expected)
