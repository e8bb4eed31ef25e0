import pytest
import torch
import torch.nn.functional as F

import gcomp
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import assert_equivariant, create_model, draw_normal

# One over the root mean square on a standard normal, integrated to 30 digits with mpmath.
SILU, SIGMOID, TANH = 1.676532470331091, 1.8462285453386054, 1.5925374197228315


@pytest.mark.parametrize("name", ["relu", "silu", "gelu", "elu", "tanh", "sigmoid"])
def test_pointwise_functions_are_torchs(name):
    built = create_model("p4", "x: 2 * regular + trivial", f"{name}(x)")
    assert_matches(built, getattr(F, name), [draw_normal(5, 9) * 3], order=2)
    assert built(torch.full((1, 9), torch.nan)).isnan().all()
    assert_matches(built, getattr(F, name), [torch.tensor([[-1000.0, 1000, 0] * 3])])


def split_fields(x):
    return x[:, :6].unflatten(1, (2, 3)), x[:, 6:]


def scale_per_field(function, x, s):
    vectors, scalars = split_fields(x)
    return torch.cat([function(vectors, s[:, :2, None]).flatten(1), function(scalars, s[:, 2:])], 1)


@pytest.mark.parametrize(
    ("result", "oracle"),
    [
        ("2 * x - x / 4", lambda x, s, t: 1.75 * x),
        ("-x + 0 * x", lambda x, s, t: -x),
        ("x - x", lambda x, s, t: x - x),
        ("t * x", lambda x, s, t: t * x),
        ("x / t", lambda x, s, t: x / t),
        ("3 / s", lambda x, s, t: 3 / s),
        ("s * x", lambda x, s, t: scale_per_field(torch.mul, x, s)),
        ("x / s", lambda x, s, t: scale_per_field(torch.div, x, s)),
        ("concat(s, t, x)", lambda x, s, t: torch.cat([s, t, x], 1)),
        ("norm(x)", lambda x, s, t: torch.cat([split_fields(x)[0].norm(dim=2), split_fields(x)[1].abs()], 1)),
    ],
)
def test_arithmetic(result, oracle):
    built = create_model("O3", "x: 2x1o + 0o, s: 3x0e, t: 0e", result)
    assert_matches(built, oracle, [draw_normal(4, 7), draw_normal(4, 3), draw_normal(4, 1)])


def test_concat_merges_equal_neighbours():
    built = create_model("O3", "a: 0e + 2x1o, b: 3x1o + 0e", "concat(a, b)")
    assert built.outputs[0].text == "0e + 5x1o + 0e"
    assert_matches(built, lambda a, b: torch.cat([a, b], 1), [draw_normal(2, 7), draw_normal(2, 10)])


def test_the_gates_are_the_last_invariants_wherever_they_lie():
    def oracle(x):
        scalars, gates = x[:, :1], x[:, [1, 11, 12]]
        vectors = x[:, 2:11].unflatten(1, (3, 3)) * SIGMOID * gates.sigmoid()[..., None]
        return torch.cat([SILU * F.silu(scalars), vectors.flatten(1), TANH * x[:, 13:].tanh()], 1)

    assert_matches(create_model("O3", "x: 2x0e + 3x1o + 2x0e + 0o", "gate(x)"), oracle, [draw_normal(4, 14)])


@pytest.mark.parametrize("type", ["2x1o", "0o + 2x0e + 1o + 2e", "1o + 0e + 1o", "3x0e"])
def test_gate_undoes_gated(type):
    built = create_model("O3", f"x: gated({type})", "gate(x)")
    assert built.outputs[0].text == type
    assert_equivariant(built, draw_normal(3, built.inputs["x"].width))


@pytest.mark.filterwarnings("ignore:.*ends in SiLU")
def test_mlp():
    built, x = create_model("O3", "x: 3x0e", "mlp(x, 20, 5)"), draw_normal(4, 3)
    first, second = built.mlp_1.weight_0.view(3, 20), built.mlp_1.weight_1.view(20, 5)
    assert_close(built(x), SILU * F.silu(SILU * F.silu(x @ first / 3**0.5) @ second / 20**0.5))


@pytest.mark.parametrize(
    ("group", "type", "result"),
    [
        ("O3", "2x0e + 2x1o", "linear(x, 1o + 3x0e + 1e, bias=true, unreached=zero)"),
        ("O3", "3x0o", "tanh(x)"),
        ("O3", "1e", "harmonics(x, 3)"),
        ("SO3", "1o", "harmonics(x, 2) |> linear(1e + 2o)"),
        ("p4m", "2 * regular", "linear(x, gated(regular + 2 * vector), bias=true) |> gate"),
        ("pm", "2 * vector", "linear(x, bias=true) |> tanh"),
    ],
)
def test_layers_on_rows_are_equivariant(group, type, result):
    built = create_model(group, f"x: {type}", result)
    assert_equivariant(built, draw_normal(3, built.inputs["x"].width))


def test_a_linear_layer_that_reaches_nothing_gives_zeros():
    built = create_model("O3", "x: 1o", "linear(x, 2x0e, unreached=zero)")
    assert_matches(built, lambda x: 0 * x[:, :2], [draw_normal(3, 3)])


def test_envelope():
    built, d = create_model("O3", "d: 0e", "envelope(d, 2, p=2)"), draw_normal(9, 1).abs() * 2
    assert_close(built(d), (1 - 6 * (d / 2) ** 2 + 8 * (d / 2) ** 3 - 3 * (d / 2) ** 4) * (d < 2))


def test_embed_checks_its_index():
    built = create_model("O3", "z: nodes of index[3]", "embed(z, 4x0e)")
    assert_close(built(torch.tensor([2, 0], dtype=torch.int32)), built.embed_1.weight[[2, 0]])
    for wrong in (-1, 3):
        with pytest.raises(IndexError, match=f"z holds {wrong} at position 1"):
            built(torch.tensor([0, wrong]))


@pytest.mark.parametrize(("mode", "reduce"), [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)])
def test_pooling_each_graph(mode, reduce):
    built, batch = (
        create_model("O3", "x: nodes of 2x0e, g: graph", f"global_pool(x, {mode}, g)"),
        torch.tensor([2, 0, 2, 2, 0]),
    )
    graph = gcomp.Graph(torch.zeros(2, 0, dtype=torch.long), 5, batch=batch)

    def oracle(x):
        return torch.stack([reduce(x[batch == 0], 0), x.new_zeros(2), reduce(x[batch == 2], 0)])

    assert_matches(lambda x: built(x, graph), oracle, [draw_normal(5, 2)])
    with pytest.raises(TypeError, match=r"g should be a gcomp\.Graph"):
        built(draw_normal(5, 2), torch.zeros(2, 0, dtype=torch.long))


def test_more_senders_than_receivers():
    parameters, result = "x: nodes of 2x1o, r: edges of 1o, g: graph", "point_conv(x, r, norm(r), g)"
    built, x, r = create_model("O3", parameters, result), draw_normal(5, 6), draw_normal(4, 3)
    edges = torch.tensor([[4, 3, 0, 4], [0, 1, 1, 1]])
    ghosts = gcomp.Graph(edges, 5, num_receivers=2)
    assert_close(built(x, r, ghosts), built(x, r, edges)[:2])
    with pytest.raises(ValueError, match="2 from the receivers of g and 5 from x"):
        create_model("O3", parameters, f"concat({result}, x)")(x, r, ghosts)
