"""The passes keep the values and the derivatives of specs whose radial networks have unusual structure."""

import pytest
import torch
from torch.testing import assert_close

import gcomp
from gcomp.runtime.extern_ops import pairs
from tests.specs import draw_normal, load_package, load_unfused, randomize_weights

SPEC = """
group O3
block Pool(x, g) {{
    return global_pool(x, max, g) |> broadcast(g)
}}
model M(x: nodes of 2x0e, r: edges of 1o, d: edges of 0e, g: graph, g2: graph) {{
    basis = bessel(norm(r), 2, 9.0)
    return {}
}}
"""
RESULTS = {
    "radial_is_also_y": "point_conv(x, basis, basis, g)",
    "length_is_an_argument": "point_conv(Pool(linear(x), g), r, d, g)",
    "network_spans_a_pooling": "point_conv(Pool(point_conv(x, d, basis, g), g), r, linear(basis), g)",
    "two_graphs": "point_conv(x, r, basis, g) + point_conv(x, r, basis, g2)",
    "weights_before_the_length": "point_conv(x, r, mlp(norm(linear(r)), 2), g)",
    "constant_network": "point_conv(x, r, linear(basis - basis, bias=true), g)",
}


def compute_derivatives(model, x, r, d, *graphs):
    """Return the result, its gradient in `r` and `d`, and that gradient's own in all inputs and weights."""
    result, leaves = model(x, r, d, *graphs), [r, d, x, *model.parameters()]
    forces = torch.autograd.grad(result.square().sum(), (r, d), create_graph=True, materialize_grads=True)
    loss = sum((force * torch.arange(len(force))[:, None]).sum() for force in forces)
    return result, forces, torch.autograd.grad(loss, leaves, materialize_grads=True)


@pytest.mark.parametrize("name", RESULTS)
def test_paired_derivatives_match_the_unfused_program(name, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    monkeypatch.setattr(pairs, "MIN_EDGES_PER_THREAD", 0)
    text = SPEC.format(RESULTS[name])
    model, unfused = randomize_weights(load_package(text).M().double()), load_unfused(text)().double()
    unfused.load_state_dict(model.state_dict())
    index, r = torch.tensor([[0, 1, 2, 1, 2, 2], [1, 2, 2, 0, 1, 2]]), draw_normal(3, 3)
    r, batch = torch.cat([r, -r]), torch.tensor([0, 0, 1])
    tensors = [x.requires_grad_() for x in (draw_normal(3, 2), r, r.norm(dim=1, keepdim=True))]
    arguments = *tensors, gcomp.Graph(index, 3, batch=batch), gcomp.Graph(index.roll(1, 1), 3)
    assert_close(compute_derivatives(model, *arguments), compute_derivatives(unfused, *arguments))
