"""The oracles are torch's FFT on the circle, and e3nn's harmonics on a fine grid of the sphere."""

from math import pi, sqrt

import numpy as np
import pytest
import torch
from torch.nn import functional

from gcomp.checker.report import format_report
from gcomp.cli.verification import verify_model
from gcomp.symbolic.quadrature import SPHERE_SAMPLE_COUNTS, derive_sphere_rule
from gcomp.testing import assert_equivariant
from tests.oracles.compare import assert_matches
from tests.oracles.e3nn_graph import o3
from tests.specs import check_model, create_model, draw_normal, format_spec

CIRCLE = "3 * (trivial + frequency(1) + frequency(2))"
TWO_CIRCLES = "2 * (trivial + pseudoscalar + 2 * frequency(1) + 2 * frequency(2))"


def activate_on_circle(x, sample_count, function):
    scalars, *pairs = x.split([3, 6, 6], dim=1)
    pairs = [pair.unflatten(1, (3, 2)) for pair in pairs]
    spectrum = torch.stack([scalars + 0j, *((p[..., 0] - 1j * p[..., 1]) / sqrt(2) for p in pairs)], dim=2)
    signal = torch.fft.irfft(spectrum / sqrt(5), sample_count, norm="forward")
    mean, *bands = (torch.fft.rfft(function(signal), norm="forward")[..., :3] * sqrt(5)).unbind(2)
    return torch.cat([mean.real, *(sqrt(2) * torch.stack([z.real, -z.imag], 2).flatten(1) for z in bands)], 1)


def test_the_circle_matches_a_fourier_transform(backend, device):
    model = create_model("SO2", f"x: {CIRCLE}", "fourier_activation(x, silu)").to(device)
    assert_matches(
        model, lambda x: activate_on_circle(x, 12, functional.silu), [draw_normal(5, 15)], 2, device
    )


@pytest.mark.parametrize(
    ("samples", "expected_count", "function"), [(6, 6, "elu"), (9, 10, "tanh"), (50, 50, "relu")]
)
def test_a_sample_count_is_rounded_up_to_an_even_one(reference, samples, expected_count, function):
    model = create_model("O2", f"x: {CIRCLE}", f"fourier_activation(x, {function}, samples={samples})")
    assert_matches(
        model,
        lambda x: activate_on_circle(x, expected_count, getattr(functional, function)),
        [draw_normal(5, 15)],
    )


@pytest.mark.parametrize(("level", "sample_count"), list(enumerate(SPHERE_SAMPLE_COUNTS)))
def test_a_sphere_rule_integrates_polynomials(level, sample_count):
    points, weights = derive_sphere_rule(sample_count)
    image_counts = 2 ** (points != 0).sum(axis=1)
    assert image_counts.sum() == sample_count and weights.min() > 0
    direction, degree = np.array([2, 3, 6]) / 7, 6 * level + 4
    signs = np.array(np.meshgrid(*[[1, -1]] * 3)).reshape(3, -1)
    means = ((points * direction @ signs) ** degree).mean(axis=1)
    assert means @ (weights * image_counts) == pytest.approx(1 / (degree + 1), abs=1e-12)


def activate_on_sphere(x, lmax):
    heights, weights = map(torch.tensor, np.polynomial.legendre.leggauss(24))
    angles, radii = torch.arange(48).double() * pi / 24, (1 - heights[:, None] ** 2).sqrt()
    points = torch.stack([radii * angles.cos(), radii * angles.sin(), heights[:, None].expand(-1, 48)], dim=2)
    harmonics = o3.spherical_harmonics(list(range(lmax + 1)), points.flatten(0, 1), False, "component")
    values = functional.silu(x @ harmonics.T / (lmax + 1))
    return (lmax + 1) * (values * weights.repeat_interleave(48) / 96) @ harmonics


@pytest.mark.parametrize(
    ("lmax", "samples", "bound"), [(1, 50, 1e-5), (2, 50, 1e-2), (2, 302, 1e-6), (4, 194, 1e-2)]
)
def test_the_sphere_converges_to_the_integral(reference, lmax, samples, bound):
    type = " + ".join(f"{degree}e" for degree in range(lmax + 1))
    model = create_model("SO3", f"x: {type}", f"fourier_activation(x, silu, samples={samples})")
    x = draw_normal(8, (lmax + 1) ** 2)
    assert (model(x) - activate_on_sphere(x, lmax)).abs().max() < bound


@pytest.mark.parametrize(
    ("group", "type", "samples"),
    [("O2", TWO_CIRCLES, 64), ("O3", "2 * (0e + 1o + 2e)", 302), ("O3", "0o + 1e + 0e + 1o + 2o", 302)],
)
def test_reflections_are_approximate_symmetries_too(reference, group, type, samples):
    model = create_model(group, f"x: {type}", f"fourier_activation(x, samples={samples})")
    x = draw_normal(8, model.inputs["x"].width)
    assert_equivariant(model, x, tolerance=1e-6)
    # Near zero, SiLU halves its argument.
    torch.testing.assert_close(model(1e-9 * x) * 2e9, x)


@pytest.mark.parametrize(
    ("group", "type", "sides"),
    [("C(5)", CIRCLE, ()), ("D(7)", TWO_CIRCLES, ()), ("p4m", CIRCLE, (4, 4)), ("p6m", TWO_CIRCLES, (3, 3))],
)
def test_it_is_exact_under_a_finite_group(reference, group, type, sides):
    arguments = group, f"x: {'grid of ' * bool(sides)}{type}", "fourier_activation(x, relu, samples=6)"
    model = create_model(*arguments)
    assert_equivariant(model, draw_normal(3, model.inputs["x"].width, *sides))
    assert "approximate" not in format_report(check_model(format_spec(*arguments)).models[0])


@pytest.mark.parametrize(
    ("group", "type", "exact"), [("O2", CIRCLE, "pmm"), ("SO3", "2 * (0e + 1e)", "p432")]
)
def test_check_and_verify_report_the_approximation(group, type, exact):
    arguments = group, f"x: {type}", "fourier_activation(x, relu)"
    (checked,) = check_model(format_spec(*arguments)).models
    expected = f"under {exact}; approximately under the rest of {group}, through fourier_activation_1"
    assert expected in format_report(checked)
    approximate, exact_result, *others = verify_model(checked, create_model(*arguments), 1)
    assert str(approximate).split()[0] == "approx" and 1e-4 < approximate.error < 0.3
    assert exact_result.subject.startswith(exact) and exact_result.tolerance
    assert not any(result.has_failed for result in (approximate, exact_result, *others))
