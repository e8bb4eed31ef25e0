from math import sqrt

import pytest
import torch

from gcomp.nn import SphericalHarmonics
from tests.oracles.compare import (
    assert_close,
    assert_matches,
    assert_matches_differences,
    compute_derivatives,
)
from tests.oracles.e3nn_graph import o3
from tests.specs import draw_normal


@pytest.mark.parametrize("normalize", [True, False])
def test_harmonics_match_e3nn(backend, device, normalize):
    modules = (kind([0, 1, 2, 3], normalize) for kind in (SphericalHarmonics, o3.SphericalHarmonics))
    assert_matches(*modules, [draw_normal(2, 2, 3)], 2, device)


@pytest.mark.parametrize("normalization", ["integral", "component", "norm"])
@pytest.mark.parametrize(
    "irreps_out", [2, [3, 1, 1], "0e + 2x1e", o3.Irreps("1o + 2e"), list(range(12))], ids=str
)
def test_each_way_to_name_degrees_matches_e3nn(monkeypatch, irreps_out, normalization):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    ours, theirs = (
        kind(irreps_out, True, normalization) for kind in (SphericalHarmonics, o3.SphericalHarmonics)
    )
    assert o3.Irreps(str(ours.irreps_out)) == theirs.irreps_out
    assert_matches(ours, theirs, [draw_normal(4, 3)])


def test_degree_13_obeys_the_addition_theorem():
    a, b = torch.nn.functional.normalize(draw_normal(2, 5, 3), dim=2)
    harmonics = SphericalHarmonics(13, True, "norm")
    expected = torch.special.legendre_polynomial_p((a * b).sum(1), 13)
    assert_close((harmonics(a) * harmonics(b)).sum(1), expected)


def test_third_derivatives_match_finite_differences():
    assert_matches_differences(SphericalHarmonics([1, 2], True), [draw_normal(3, 3) + 3], 3)


def test_the_gradient_on_an_axis_is_right():
    x = torch.tensor([0.0, 0, 2], dtype=torch.float64, requires_grad=True)
    SphericalHarmonics(1, True, "component")(x).sum().backward()
    assert_close(x.grad, torch.tensor([1, 1, 0], dtype=torch.float64) * sqrt(3) / 2)


def test_the_zero_vector_has_no_direction_at_any_order():
    (value,), *rounds = compute_derivatives(
        SphericalHarmonics([0, 1, 2], True, "component"), [torch.zeros(3)], 3
    )
    assert value.tolist() == [1] + [0] * 8 and not any(tensors[0].any() for tensors in rounds)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("2o", True), "the harmonics of 1o hold no 2o"),
        (([], True), "at least one degree"),
        ((-1, True), "none below 0"),
        ((1, True, "unit"), "integral, component, norm; got 'unit'"),
        ((1, True, "norm", "2e"), "irreps_in should be 1o or 1e"),
    ],
)
def test_an_invalid_option_is_reported(arguments, message):
    with pytest.raises(ValueError, match=message):
        SphericalHarmonics(*arguments)
