from math import pi, sqrt

import pytest
import sympy
import torch

from gcomp.lowering.geometry import lower_bessel, lower_envelope, lower_harmonics, lower_norm
from gcomp.symbolic.o3 import Irrep, exact_harmonics, parse_irreps, wigner_d
from tests.lowering.execution import run_rowwise, to_ir_mul
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.oracles.e3nn_graph import o3, use_float64

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
VECTOR = parse_irreps("1o")


@both_dtypes
def test_harmonics_match_e3nn(backend, device, dtype):
    def oracle(r):
        return o3.spherical_harmonics([0, 1, 2, 3], r, True, "component")

    assert_matches(
        lambda r: run_rowwise(lower_harmonics(3), r), oracle, [torch.randn(5, 3, dtype=dtype)], 2, device
    )


def test_harmonics_of_degree_13_are_exact_and_equivariant():
    r = torch.tensor([[2.0, -3.0, 6.0], [0.1, 1.0, 0.0]], dtype=torch.float64)
    values = run_rowwise(lower_harmonics(13), r)
    assert_close(values[:, :144], o3.spherical_harmonics(list(range(12)), r, True, "component"))
    exact = exact_harmonics(13, [sympy.Rational(n, 7) for n in (2, -3, 6)])
    assert_close(values[0, 169:], r.new_tensor([float(value.evalf(30)) for value in exact]))
    with use_float64():
        rotation = o3.rand_matrix()
    wigner_matrix = torch.tensor(wigner_d(Irrep(13, -1), rotation.numpy()))
    assert_close(run_rowwise(lower_harmonics(13), r @ rotation.T)[:, 169:], values[:, 169:] @ wigner_matrix.T)


def test_the_gradient_of_harmonics_on_an_axis(backend, device):
    r = torch.tensor([[0.0, 0.0, 2.0]], device=device, requires_grad=True)
    run_rowwise(lower_harmonics(1), r)[:, 1:].sum().backward()
    assert_close(r.grad, torch.tensor([[sqrt(3) / 2, sqrt(3) / 2, 0]]))


def test_each_field_has_its_own_norm(backend, device):
    type = parse_irreps("3x1o + 2e + 2x0o")

    def oracle(x):
        return torch.stack([part.norm(dim=1) for part in x.split([3, 3, 3, 5, 1, 1], dim=1)], dim=1)

    x = torch.randn(4, type.dim, dtype=torch.float64)
    assert_matches(lambda x: run_rowwise(lower_norm(type), to_ir_mul(x, type)), oracle, [x], 2, device)


def compute_envelope(u, p):
    return 1 - (p + 1) * (p + 2) / 2 * u**p + p * (p + 2) * u ** (p + 1) - p * (p + 1) / 2 * u ** (p + 2)


@pytest.mark.parametrize("p", [2, 6])
def test_the_envelope_is_the_usual_polynomial(backend, device, p):
    d = 5 * torch.rand(9, 1, dtype=torch.float64)
    assert_matches(
        lambda d: run_rowwise(lower_envelope(5.0, p), d), lambda d: compute_envelope(d / 5, p), [d], 2, device
    )


@both_dtypes
def test_bessel_matches_its_formula(backend, device, dtype):
    def oracle(d):
        return (
            sqrt(2 / 3)
            * 5
            * torch.sin(torch.arange(1, 5, dtype=d.dtype) * pi * d / 5)
            / d
            * compute_envelope(d / 5, 6)
        )

    d = torch.tensor([[0.25], [0.31], [0.32], [1.0], [2.5], [4.99]], dtype=dtype)
    assert_matches(lambda d: run_rowwise(lower_bessel(4, 5.0), d), oracle, [d], 2, device)


def test_bessel_is_accurate_near_zero():
    lengths, d = [1e-9, 1e-4, 0.01, 0.156, 0.157], sympy.Symbol("d")
    formula = (
        sympy.sqrt(sympy.Rational(2, 3))
        * 5
        * sympy.sin(8 * sympy.pi * d / 5)
        / d
        * compute_envelope(d / 5, 6)
    )
    points = torch.tensor(lengths, dtype=torch.float64)[:, None].requires_grad_()
    values = run_rowwise(lower_bessel(8, 5.0), points)[:, -1:]
    for order in range(4):
        exact = sympy.nsimplify(formula).diff(d, order)
        assert_close(
            values, points.new_tensor([[float(exact.subs(d, sympy.Float(x, 80)).evalf(30))] for x in lengths])
        )
        (values,) = torch.autograd.grad(values.sum(), points, create_graph=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda r: run_rowwise(lower_harmonics(2), r),
        lambda r: run_rowwise(lower_bessel(2, 5.0), run_rowwise(lower_norm(VECTOR), r)),
    ],
    ids=["harmonics", "bessel"],
)
def test_derivatives_at_the_zero_vector_are_zero(backend, device, function):
    r = torch.tensor([[0.0, 0.0, 0.0], [1e-30, 0.0, 0.0]], device=device)
    (value,), *gradients = compute_derivatives(function, [r], 3)
    assert value.abs().max() < 10
    assert all(not gradient.any() for (gradient,) in gradients)


@pytest.mark.parametrize("operation", [lower_bessel(2, 2.7), lower_envelope(2.7)], ids=["bessel", "envelope"])
def test_values_and_derivatives_are_zero_beyond_the_cutoff(backend, device, operation):
    d = torch.tensor([[2.7], [3.0], [1e30], [torch.inf]], device=device)
    assert all(
        not tensor.any() for (tensor,) in compute_derivatives(lambda d: run_rowwise(operation, d), [d], 3)
    )
