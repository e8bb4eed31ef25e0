import pytest
import torch
import torch.nn.functional as F
from e3nn import nn as e3nn

import gcomp
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.specs import assert_equivariant, create_model, draw_normal

NO_EDGES, BATCH = torch.zeros(2, 0, dtype=torch.long), torch.tensor([2, 0, 0, 2, 2, 0])
# One over the root mean square of silu(chi / sqrt(dim)), integrated with mpmath.
GAINS = {1: 1.223617810015905, 3: 1.3000150521211826}


def bind_weights(built, scope):
    """The model as a function of its input, its weight and its bias."""

    def call(x, weight, bias, *others):
        state = {f"{scope}.weight": weight, f"{scope}.bias": bias}
        return torch.func.functional_call(built, state, (x, *others))

    return call


def test_layer_norm_of_invariants_is_torchs():
    call = bind_weights(create_model("O3", "x: 9x0e", "layer_norm(x)"), "layer_norm_1")
    inputs = [draw_normal(4, 9), draw_normal(9), draw_normal(9)]
    assert_matches(call, lambda x, weight, bias: F.layer_norm(x, [9], weight, bias), inputs, order=2)


def test_layer_norm_has_third_derivatives():
    def oracle(x, weight, bias):
        centred = x - x.mean(1, keepdim=True)
        return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt() * weight + bias

    call = bind_weights(create_model("O3", "x: 9x0e", "layer_norm(x)"), "layer_norm_1")
    assert_matches(call, oracle, [draw_normal(4, 9), draw_normal(9), draw_normal(9)], order=3)


def test_layer_norm_joins_the_fields_of_each_representation(device):
    def oracle(x, weight, bias):
        scalars = F.layer_norm(x[:, [6, 7, 11]], [3], weight[[2, 3, 5]], bias)
        vectors = torch.cat([x[:, :6], x[:, 8:11]], 1)
        vectors = F.rms_norm(vectors, [9], weight[[0, 1, 4]].repeat_interleave(3), 1e-5)
        return torch.cat([vectors[:, :6], scalars[:, :2], vectors[:, 6:], scalars[:, 2:]], 1)

    call = bind_weights(create_model("O3", "x: 2x1o + 2x0e + 1o + 0e", "layer_norm(x)"), "layer_norm_1")
    assert_matches(call, oracle, [draw_normal(3, 12), draw_normal(6), draw_normal(3)], 2, device)


def test_instance_norm_of_a_grid_is_torchs_on_each_field(device):
    def oracle(x, weight, bias):
        return F.instance_norm(x.unflatten(1, (3, 4)), weight=weight, bias=bias).flatten(1, 2)

    call = bind_weights(create_model("p4", "x: grid of 3 * regular", "instance_norm(x)"), "instance_norm_1")
    assert_matches(call, oracle, [draw_normal(2, 12, 2, 3), draw_normal(3), draw_normal(3)], 1, device)


def test_instance_norm_of_nodes_is_e3nns_on_each_graph():
    type = "2x0e + 2x1o + 0o"
    call = bind_weights(
        create_model("O3", f"x: nodes of {type}, g: graph", "instance_norm(x, g)"), "instance_norm_1"
    )
    reference_model, graph = (
        e3nn.BatchNorm(type, instance=True).double(),
        gcomp.Graph(NO_EDGES, 6, batch=BATCH),
    )
    order = BATCH.argsort()

    def oracle(x, weight, bias):
        normalized = torch.func.functional_call(
            reference_model, {"weight": weight, "bias": bias}, x[order].view(2, 3, 9)
        )
        return normalized.view(6, 9)[order.argsort()]

    assert_matches(
        lambda *inputs: call(*inputs, graph), oracle, [draw_normal(6, 9), draw_normal(5), draw_normal(2)], 2
    )


def test_batch_norm_of_irreps_is_e3nns():
    type = "2x1o + 3x0e + 2x0o + 2e + 0e"
    call, reference_model = (
        bind_weights(create_model("O3", f"x: {type}", "batch_norm(x)"), "batch_norm_1"),
        e3nn.BatchNorm(type),
    )

    def oracle(x, weight, bias):
        return torch.func.functional_call(reference_model.double(), {"weight": weight, "bias": bias}, x)

    assert_matches(call, oracle, [draw_normal(6, 17) + 1, draw_normal(9), draw_normal(4)], order=2)


@pytest.mark.parametrize("name", ["layer_norm", "instance_norm"])
def test_a_large_mean_keeps_the_variance_accurate(name):
    built = create_model("p4", "x: grid of 4 * regular", f"{name}(x)")
    x = draw_normal(2, 16, 4, 4).mul(8).round()
    assert_close(built(x + 1e9), built(x))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 3e-3)])
def test_instance_norm_stays_accurate_on_a_large_image(dtype, tolerance):
    x = (draw_normal(1, 2, 400, 400) + 2).to(dtype)
    built = create_model("p4", "x: grid of 2 * trivial", "instance_norm(x)").to(dtype)
    built.reset_parameters()
    expected = F.instance_norm(x.double())
    assert (built(x) - expected).abs().max() < tolerance * expected.abs().max()


def test_norm_activation_is_e3nns_with_silu(device):
    built = create_model("O3", "x: 2x1o + 2x0o", "norm_activation(x)")

    def oracle(x, bias):
        parts = []
        for type, dim, part, shift in [("2x1o", 3, x[:, :6], bias[:2]), ("2x0o", 1, x[:, 6:], bias[2:])]:
            function = lambda length: GAINS[dim] * length * torch.sigmoid(length / dim**0.5 + shift)  # noqa: B023, E731
            parts.append(e3nn.NormActivation(type, function)(part))
        return torch.cat(parts, 1)

    def call(x, bias):
        return torch.func.functional_call(built, {"norm_activation_1.bias": bias}, x)

    assert_matches(call, oracle, [draw_normal(3, 8), draw_normal(4)], 2, device)


def test_norm_activation_keeps_the_variance():
    built = create_model("p4m", "x: 4 * (trivial + vector + regular)", "norm_activation(x)")
    built.reset_parameters()
    result = built(draw_normal(20_000, 44))
    assert [result[:, s].square().mean().item() for s in built.outputs[0].slices] == pytest.approx(
        [1] * 3, abs=0.02
    )


def test_dropout_drops_whole_fields_with_torchs_random_numbers(device):
    built = create_model("O3", "x: 2x1o + 0e", "dropout(x, 0.25)")

    def call(x):
        torch.manual_seed(5)
        return built(x)

    torch.manual_seed(5)
    factors = F.dropout(torch.ones(8, 3, dtype=torch.float64, device=device), 0.25).cpu()
    assert factors.unique().tolist() == [0, 4 / 3]
    assert_matches(call, lambda x: x * factors[:, [0, 0, 0, 1, 1, 1, 2]], [draw_normal(8, 7)], device=device)
    x = draw_normal(8, 7).to(device)
    assert torch.equal(built.eval()(x), x)


TYPES = {
    "O3": ("", "2x0e + 2x0o + 2x1o + 2e"),
    "SO3": ("", "2x1o + 2x0o + 1e"),
    "p4m": ("grid of ", "2 * regular + 2 * trivial + vector + 2 * irrep(1)"),
    "C(5)": ("", "regular + 2 * irrep(1) + 2 * trivial"),
    "S(3)": ("", "2 * defining + irrep(1) + irrep(2)"),
}


@pytest.mark.parametrize("group", TYPES)
@pytest.mark.parametrize("call", ["layer_norm(x)", "norm_activation(x)", "gate(linear(x, gated({})))"])
def test_it_is_equivariant_and_finite_at_zero(group, call):
    domain, type = TYPES[group]
    built = create_model(group, f"x: {domain}{type}", call.format(type))
    x = draw_normal(2, built.inputs["x"].width, *[3, 4] * bool(domain))
    assert_equivariant(built, x)
    assert all(gradient.isfinite().all() for (gradient,) in compute_derivatives(built, [0 * x], 2))


def test_instance_norm_is_equivariant_and_finite_at_zero():
    built, x = (
        create_model("p4m", f"x: {''.join(TYPES['p4m'])}", "instance_norm(x)"),
        draw_normal(2, 22, 3, 4),
    )
    assert_equivariant(built, x)
    assert all(gradient.isfinite().all() for (gradient,) in compute_derivatives(built, [0 * x], 2))
    assert built(x[:0]).shape == (0, 22, 3, 4)


def test_a_hexagon_counts_only_its_cells():
    built = create_model(
        "p6", "x: grid of 2 * trivial", "instance_norm(x) + broadcast(global_pool(x, mean), x)"
    )
    built.reset_parameters()
    x = draw_normal(2, 2, 5, 5)
    inside = built(x)[0, 0] != 0
    cells = x[:, :, inside]
    assert inside.sum() == 19
    assert_close(built(x)[:, :, inside], F.instance_norm(cells) + cells.mean(2, keepdim=True))
    assert_equivariant(built, x)


def test_the_layers_work_in_a_subgroup():
    layers = (
        "restrict(p4) |> instance_norm |> layer_norm |> norm_activation |> select(regular, after=regular)"
    )
    built = create_model("p4m", "x: grid of regular", f"x |> {layers}")
    assert_equivariant(built, draw_normal(2, 8, 3, 3))
