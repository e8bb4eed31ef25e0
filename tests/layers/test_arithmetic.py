"""Pointwise arithmetic, parameters and their relatives, against torch."""

import math

import pytest
import torch
import torch.nn.functional as F

from gcomp.support.diagnostics import SpecError
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.specs import (
    assert_equivariant,
    check_model,
    create_model,
    draw_normal,
    format_spec,
    list_operations,
    load_package,
    load_unfused,
    randomize_weights,
)

# x has either sign, and y is positive.
FORMULAS = {
    "x + 1": lambda x, y: x + 1,
    "1 - x": lambda x, y: 1 - x,
    "x ** 2 + x ** 5 + x ** 0": lambda x, y: x**2 + x**5 + 1,
    "y ** -3 + y ** 0.23": lambda x, y: y**-3 + y**0.23,
    "y ** x + 2 ** x": lambda x, y: y**x + 2**x,
    "x * y + x / y + 3 / y + 0 / y": lambda x, y: x * y + x / y + 3 / y,
    "exp(x) + log(y) + sqrt(y)": lambda x, y: x.exp() + y.log() + y.sqrt(),
    "sin(3 * x) + cos(y) + erf(x)": lambda x, y: (3 * x).sin() + y.cos() + x.erf(),
    "abs(x) * softplus(x)": lambda x, y: x.abs() * F.softplus(x),
    "leaky_relu(x) * leaky_relu(-x, 0.2)": lambda x, y: F.leaky_relu(x) * F.leaky_relu(-x, 0.2),
    "min(x, y, 0.5) * max(0, x)": lambda x, y: x.minimum(y).clamp(max=0.5) * x.relu(),
    "softmax(x)": lambda x, y: x.softmax(1),
}
ALL_FORMULAS = f"concat({', '.join(FORMULAS)})"


def compute_all_formulas(x, y):
    return torch.cat([formula(x, y) for formula in FORMULAS.values()], 1)


@pytest.mark.parametrize("result", FORMULAS)
def test_a_formula_matches_torch_to_third_order(result, reference):
    built = create_model("p4", "x: regular + trivial, y: regular + trivial", result)
    inputs = [draw_normal(6, 5), draw_normal(6, 5).abs() + 0.3]
    assert_matches(built, FORMULAS[result], inputs, order=3)
    assert_equivariant(built, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_all_formulas_run_on_each_back_end(dtype, device):
    built = create_model("O3", "x: 5x0e, y: 5x0e", ALL_FORMULAS)
    inputs = [draw_normal(6, 5).to(dtype), (draw_normal(6, 5).abs() + 0.5).to(dtype)]
    assert_matches(built, compute_all_formulas, inputs, device=device)


def test_all_formulas_run_on_a_grid(reference):
    built = create_model("p4m", "x: grid of regular + trivial, y: grid of regular + trivial", ALL_FORMULAS)
    inputs = [draw_normal(2, 9, 3, 3), draw_normal(2, 9, 3, 3).abs() + 0.3]
    assert_matches(built, compute_all_formulas, inputs)
    assert_equivariant(built, *inputs)


@pytest.mark.parametrize("layer", ["conv(x, 2 * regular, 3)", "linear(x)"])
@pytest.mark.parametrize(
    "formula",
    [
        "2 * exp(1 - h)",
        "h ** 2 + 1",
        "abs(h)",
        "leaky_relu(h, -0.5)",
        "max(h, 0.1) + 1",
        "softplus(h * parameter(trivial)) + parameter(trivial)",
        "h * parameter(2 * trivial)",
    ],
)
def test_a_formula_fuses_with_the_layers_around_it(layer, formula, reference):
    spec = f"group p4\nmodel M(x: grid of 2 * regular) {{\n h = {layer}\n return linear({formula}) }}"
    fused, unfused = randomize_weights(load_package(spec).M().double()), load_unfused(spec)().double()
    unfused.load_state_dict(fused.state_dict())
    x, gradients = draw_normal(2, 8, 4, 4), []
    assert_matches(fused, unfused, [x], order=2)
    for model in (fused, unfused):
        gradients.append(torch.autograd.grad(model(x).sin().sum(), list(model.parameters())))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected)


def test_a_formula_is_one_kernel():
    result = "softplus(1 - exp(-x ** 2) * parameter(0e)) / max(sqrt(abs(x) + 1), cos(x), 1.2)"
    assert len(list_operations(format_spec("O3", "x: 8x0e", result))) == 1


@pytest.mark.parametrize(("group", "type"), [("O3", "3x0o + 0e"), ("p4m", "2 * vector")])
def test_odd_functions_take_signs(group, type, reference):
    built = create_model(group, f"x: {type}", "sin(x) + erf(x) + x ** 3 + x ** -1 + 2 / x")
    assert_equivariant(built, draw_normal(5, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softplus_is_accurate_and_has_finite_derivatives_everywhere(dtype, device):
    built = create_model("O3", "x: 0e", "softplus(x)")
    x = torch.tensor([-1e30, -1e3, -60, -20, -1e-6, 0, 1, 20, 1e3, 1e30], dtype=dtype)[:, None]
    expected = torch.logaddexp(x.double(), torch.zeros(1).double()).to(dtype)
    torch.testing.assert_close(built(x.to(device)).cpu(), expected, rtol=40 * torch.finfo(dtype).eps, atol=0)
    assert all(level[0].isfinite().all() for level in compute_derivatives(built, [x.to(device)], 2))


@pytest.mark.parametrize(
    ("result", "oracle"),
    [
        ("x ** 2.5", lambda x: x**2.5),
        ("x ** 3", lambda x: x**3),
        ("abs(x)", torch.abs),
        ("log(x)", torch.log),
        ("max(x, 0.5)", lambda x: x.clamp(min=0.5)),
    ],
)
def test_special_values_are_those_of_torch(result, oracle, device):
    built = create_model("O3", "x: 0e", result)
    x = torch.tensor([[0.0], [-2.0], [1e-30], [math.nan], [2.0]], requires_grad=True)
    actual, expected = built(x.to(device)).cpu(), oracle(x)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    is_defined = ~expected.isnan()
    gradients = (torch.autograd.grad(y.sum(), x)[0][is_defined] for y in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_log_is_accurate_from_subnormals_to_infinity(dtype):
    limits = torch.finfo(dtype)
    extremes = [
        limits.tiny * limits.eps,
        limits.tiny / 3,
        limits.tiny,
        1 - limits.eps,
        1,
        limits.max,
        math.inf,
    ]
    x = torch.cat([torch.tensor(extremes, dtype=dtype), torch.linspace(0.4, 3, 999, dtype=dtype)])[:, None]
    actual = create_model("O3", "x: 0e", "log(x)")(x)
    torch.testing.assert_close(actual, x.double().log().to(dtype), rtol=3 * limits.eps, atol=0)


@pytest.mark.parametrize(
    "call", ["linear(x, T, bias=true, init={})", "conv(x, T, 1, init={})", "conv_transpose(x, T, 2, init={})"]
)
def test_a_layer_with_zero_init_starts_at_zero_and_shares_its_checkpoints(call, reference):
    specs = (format_spec("p4", "x: grid of regular", call.format(init)) for init in ("zeros", "normal"))
    zero, normal = (load_package(spec.replace("T", "regular + vector")).M() for spec in specs)
    x = torch.randn(2, 4, 3, 3)
    assert not zero(x).any()
    zero.load_state_dict(normal.state_dict())
    assert zero(x).any() and torch.equal(zero(x), normal(x))
    zero.reset_parameters()
    assert not zero(x).any()


@pytest.mark.parametrize("width", [1, 40])
def test_softmax_over_channels_takes_large_logits(width, device):
    built = create_model("O3", f"x: {width}x0e", "softmax(x)")
    assert_matches(built, lambda x: x.softmax(1), [draw_normal(5, width) + 1e3], 1, device)


def test_parameters_broadcast_and_train(device):
    result = """concat(
        y * parameter(2x0e, init=0.5), x ** softplus(parameter(0e)) - parameter(3x0e) * 2,
        broadcast(parameter(2x0e, init=-3) / parameter(0e), y)
    )"""
    built = create_model("O3", "x: 3x0e, y: 1o + 0e", result).to(device)
    names, weights = zip(*built.named_parameters())

    def compute_expected(x, y, scales, exponent, shift, numerator, denominator):
        scaled = y * scales[[0, 0, 0, 1]]
        quotient = (numerator / denominator).expand(len(x), 2)
        return torch.cat([scaled, x ** F.softplus(exponent) - 2 * shift, quotient], 1)

    def run(x, y, *weights):
        return torch.func.functional_call(built, dict(zip(names, weights)), (x, y))

    inputs = [draw_normal(5, 3).exp(), draw_normal(5, 4), *(weight.cpu() for weight in weights)]
    assert_matches(run, compute_expected, inputs, 1, device)


@pytest.mark.parametrize("width", [1, 3])
def test_one_parameter_acts_as_a_number_on_many_rows(width):
    result = "x / parameter(0e) + parameter(0e), broadcast(parameter(0e), x)"
    built, x = create_model("O3", f"x: {width}x0e", result), draw_normal(101, width)
    divisor, shift, constant = built.parameters()
    assert_close(torch.cat(built(x), 1), torch.cat([x / divisor + shift, constant.expand(101, 1)], 1))


def test_a_parameter_starts_at_its_init_and_scales_a_restricted_grid(reference):
    spec = format_spec("p4m", "x: grid of regular", "restrict(x, p4) * parameter(2 * trivial, init=0.25)")
    x = torch.randn(2, 8, 3, 3)
    assert_close(load_package(spec).M()(x), x / 4)


@pytest.mark.parametrize("group", ["p4", "SO2"])
def test_a_parameter_may_follow_a_restricted_argument(group, reference):
    spec = format_spec(group, "x: 2 * trivial", "max(restrict(x, p2), parameter(trivial, init=0.25))")
    x = draw_normal(5, 2)
    assert_close(load_package(spec).M().double()(x), x.clamp(min=0.25))


@pytest.mark.parametrize("activation", ["relu", "gelu", "elu", "tanh", "softplus", "leaky_relu"])
def test_an_mlp_takes_biases_and_an_activation(activation, reference):
    built = create_model("O3", "x: 3x0e", f"mlp(x, 5, 4, bias=true, activation={activation})")
    function, points = getattr(F, activation), torch.linspace(-12, 12, 400_001, dtype=torch.float64)
    gain = torch.trapezoid(function(points) ** 2 * (-(points**2) / 2).exp() / math.tau**0.5, points) ** -0.5
    x = expected = draw_normal(6, 3)
    for n in range(2):
        weight, bias = (getattr(built.mlp_1, f"{name}_{n}") for name in ("weight", "bias"))
        expected = gain * function(expected @ weight.view(-1, len(bias)) / expected.shape[1] ** 0.5 + bias)
    torch.testing.assert_close(built(x), expected, rtol=1e-9, atol=1e-9)


def test_functions_still_work_on_numbers_and_lists_take_indices(reference):
    spec = """
        group S(max(2, 3))
        const widths = [[2, 3], [5, 7]]
        const factor = exp(log(2)) + min(4, 3, 9) + abs(-1) + erf(0) + softplus(0) + leaky_relu(-2, 0.5)
        model M(x: widths[0, 1] * trivial) { row = widths[-1]\n return x * factor + row[0] }
    """
    x = draw_normal(2, 3)
    assert_close(load_package(spec).M()(x), x * (5 + math.log(2)) + 5)


def test_the_names_of_a_spec_take_precedence_over_new_layers_and_words(reference):
    spec = """
        group O3
        const relu = tanh
        block exp(x, gaussian=3) { return x * gaussian }
        model M(x: 0e) { softplus = exp(x)\n return softplus, mlp(x, 1, activation=relu) }
    """
    built, x = load_package(spec).M().double(), draw_normal(4, 1)
    scaled, hidden = built(x)
    assert_close(scaled, 3 * x)
    assert_close(hidden, -built(-x)[1])
    with pytest.raises(SpecError, match="`tanh` is no value"):
        check_model(spec + "block tanh(x) { return x }")


def test_log_takes_a_base_for_numbers_and_features(reference):
    x = draw_normal(5, 2).exp()
    assert_close(
        load_package(format_spec("O3", "x: 2x0e", "log(x, 10) * log(8, 2)")).M().double()(x), 3 * x.log10()
    )
