"""Pairs, forward mode in the length and tables, on radial networks that use arithmetic and learned bases."""

import pytest
import torch
from torch.autograd import grad

import gcomp
from gcomp.runtime.extern_ops import pairs as matching
from gcomp.support.diagnostics import SpecError
from tests.oracles.compare import assert_close
from tests.program.test_pairing import NODES, draw_paired_edges, matches  # noqa: F401
from tests.specs import check_model, draw_normal, load_package, load_unfused, randomize_weights

SPEC = """
group O3
model M(s: nodes of index[2], x: nodes of 2x0e + 1o, r: edges of 1o, g: graph) {{
    d = norm(r)
    z = lookup(s, [1, 3])
    radial = {radial}
    h = point_conv(x, harmonics(r, 1), radial, g, keep=0e{options}) |> linear(0e)
    repulsion = sender(z, g) * receiver(z, g) ** 2 * exp(-d * parameter(0e)) / d
    return h / (1 + aggregate(linear(radial, 0e) ** 2, g)) + aggregate(repulsion, g)
}}
"""
NETWORKS = {
    "trainable basis": "mlp(bessel(d, 3, 5.0, trainable=true), 4)",
    "biases": "mlp(gaussian(d, 4, 5.0), 4, 3, bias=true, activation=softplus) * envelope(d, 5.0)",
    "parameters": "mlp(bessel(d, 3, 5.0) * exp(-softplus(parameter(0e)) * d) + parameter(3x0e), 4)",
    "species": "mlp(bessel(d, 3, 5.0) * sqrt(lookup(sender(s, g), [1, 2])), 4, bias=true)",
}


def differentiate(model, species, x, r, edges):
    """Return the energies, the forces, and the gradients of a loss on both."""
    energies = model(species, x, r, gcomp.Graph(edges, NODES))
    (forces,) = grad(energies.sin().sum(), r, create_graph=True)
    loss = (forces * torch.linspace(-1, 2, r.numel()).view_as(r)).sum() + energies.square().sum()
    return energies, forces, *grad(loss, [r, *model.parameters()])


@pytest.mark.parametrize("name", NETWORKS)
def test_every_optimisation_keeps_results_and_second_derivatives(name, matches, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    exact, tabulated = (SPEC.format(radial=NETWORKS[name], options=x) for x in ("", ", tabulate=true"))
    models = load_unfused(exact)(), load_package(exact).M(), load_package(tabulated).M()
    state = randomize_weights(models[0].double()).state_dict()
    for model in models[1:]:
        model.double().load_state_dict(state)
    edges, r = draw_paired_edges(8)
    arguments = torch.tensor([0, 1, 1, 0]), draw_normal(NODES, 5), r.requires_grad_(), edges
    expected, paired = differentiate(models[0], *arguments), differentiate(models[1], *arguments)
    assert name == "species" or (matches and all(matches))
    monkeypatch.setattr(matching, "MIN_EDGES_PER_THREAD", 10**9)
    unpaired, interpolated = differentiate(models[1], *arguments), differentiate(models[2], *arguments)
    for reference, *results in zip(expected, paired, unpaired, interpolated, strict=True):
        assert_close(results[0], reference)
        assert_close(results[1], reference)
        assert (results[2] - reference).abs().max() < 1e-6 * reference.abs().max()


@pytest.mark.parametrize("factor", ["1 / d", "log(2 * d)", "d ** -2", "erf(d) / (d + d * d)"])
def test_a_table_of_a_function_with_a_pole_at_zero_is_refused(factor):
    check_model(
        SPEC.format(radial="envelope(d, 5.0) / (d + 1) * (d / 2) / 2 ** d", options=", tabulate=true")
    )
    with pytest.raises(SpecError, match="a table starts at the length zero"):
        check_model(SPEC.format(radial=f"envelope(d, 5.0) * ({factor})", options=", tabulate=true"))
