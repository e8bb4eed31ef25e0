"""A tabulated radial network against the exact one, which other tests hold to e3nn."""

import re

import pytest
import torch

import gcomp
from gcomp.support.diagnostics import SpecError

SPEC = """
group O3
model Net(x: nodes of 3x0e + 2x1o, r: edges of 1o, g: graph) {{
    d = norm(r)
    return point_conv(x, harmonics(r, 1), {radial}, g, keep=0e + 1o{options})
}}
"""
RADIAL = "mlp(bessel(d, 3, 2.0), 8) * envelope(d, 1.9)"
SHARP_RADIAL = "mlp(bessel(d, 128, 2.0), 16, 16)"


@pytest.fixture
def build(tmp_path):
    def build(options="", radial=RADIAL):
        path = tmp_path / "net.geq"
        path.write_text(SPEC.format(radial=radial, options=options))
        torch.manual_seed(1)
        return gcomp.load(path).Net().double()

    return build


def draw_edges(lengths, device="cpu"):
    lengths = torch.tensor(lengths, dtype=torch.float64)
    r = torch.nn.functional.normalize(torch.randn(len(lengths), 3, dtype=torch.float64)) * lengths[:, None]
    x, graph = torch.randn(3, 9, dtype=torch.float64), torch.randint(3, (2, len(lengths)))
    return x.to(device), r.to(device).requires_grad_(), graph.to(device)


def run_force_training(model, x, r, graph):
    out = model(x, r, graph)
    (forces,) = torch.autograd.grad(out.sin().sum(), r, create_graph=True)
    return out, forces, *torch.autograd.grad(forces.square().sum(), list(model.parameters()))


def compute_max_error(actual, expected):
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(actual, expected, strict=True))


def test_values_forces_and_their_gradients_follow_the_exact_network(build):
    inputs = draw_edges([0, 1e-3, *torch.linspace(0.01, 2.2, 500).tolist()])
    assert (
        compute_max_error(
            run_force_training(build(", tabulate=true"), *inputs), run_force_training(build(), *inputs)
        )
        < 1e-5
    )


def test_more_knots_give_a_smaller_error(build):
    inputs = draw_edges(torch.linspace(0.1, 1.8, 100).tolist())
    exact = run_force_training(build(), *inputs)
    coarse, fine = (run_force_training(build(f", tabulate=true, knots={n}"), *inputs) for n in (64, 512))
    assert compute_max_error(fine, exact) < compute_max_error(coarse, exact) / 1000


@pytest.mark.parametrize("backend", ["llvm", "triton"], indirect=True)
def test_compiled_back_ends_match_the_reference(build, backend, device, monkeypatch):
    model, inputs = (
        build(", tabulate=true, knots=9, tolerance=10").to(device),
        draw_edges([0.1, 0.9, 1.0, 1.95], device),
    )
    actual = run_force_training(model, *inputs)
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert compute_max_error(actual, run_force_training(model, *inputs)) < 1e-12


def test_edges_past_the_cutoff_add_exactly_zero(build):
    results = run_force_training(build(", tabulate=true"), *draw_edges([2.0 + 1e-15, 2.001, 50.0, 1e9]))
    assert all(not result.any() for result in results)


def test_the_table_follows_a_fused_optimiser(build):
    exact, tabulated, inputs = build(), build(", tabulate=true"), draw_edges([0.5, 1.0, 1.5])
    before = tabulated(*inputs)
    before.sum().backward()
    torch.optim.Adam(tabulated.parameters(), lr=0.1, fused=True).step()
    exact.load_state_dict(tabulated.state_dict())
    assert (
        compute_max_error([tabulated(*inputs)], [exact(*inputs)])
        < 1e-6
        < compute_max_error([before], [exact(*inputs)])
    )


@pytest.mark.parametrize(
    ("radial", "options", "message"),
    [
        ("mlp(d, 8)", ", tabulate=true", "constant from a cutoff on"),
        ("relu(bessel(d, 3, 2.0))", ", tabulate=true", "takes in `relu`"),
        ("bessel(d - d * d, 3, 2.0)", ", tabulate=true", "constant from a cutoff on"),
        ("bessel(d, 3, 2.0) * norm(2 * r)", ", tabulate=true", "one `norm`"),
        ("sender(bessel(norm(linear(x, 1o)), 3, 2.0), g)", ", tabulate=true", "one `norm`"),
        (RADIAL, ", knots=64", "no meaning without a table"),
        (RADIAL, ", tolerance=0.1", "`tolerance` has no meaning without a table"),
    ],
)
def test_what_cannot_be_tabulated_is_rejected(build, radial, options, message):
    with pytest.raises(SpecError, match=message):
        build(options, radial)


def test_a_sharp_network_raises_and_names_knots_that_are_enough(build):
    inputs = draw_edges(torch.linspace(0.3, 1.9, 200).tolist())
    expected = build(radial=SHARP_RADIAL)(*inputs)
    assert (
        compute_max_error([build(", tabulate=true, tolerance=10", SHARP_RADIAL)(*inputs)], [expected]) > 1e-3
    )
    with pytest.raises(RuntimeError, match=r"point_conv_1: .* too sharp for knots=512") as raised:
        build(", tabulate=true", SHARP_RADIAL)(*inputs)
    knots_argument = re.search(r"try (knots=\d+)", str(raised.value))[1]
    assert (
        compute_max_error([build(f", tabulate=true, {knots_argument}", SHARP_RADIAL)(*inputs)], [expected])
        < 1e-3
    )


@pytest.mark.parametrize("knot_count", [40, 100, 300])
def test_the_estimate_is_within_a_small_factor_above_the_true_error(knot_count):
    def build_probe(options):
        text = SPEC.format(radial="bessel(d, 6, 2.0)", options=options).replace("3x0e + 2x1o", "6x0e")
        model = gcomp.loads(text.replace("0e + 1o", "0e")).Net().double()
        model.point_conv_1.weight.data = torch.eye(6, dtype=torch.float64).flatten()
        return model

    # Each node has one self edge, so its output is proportional to the radial network at that length.
    vectors = torch.linspace(0, 2, 2000, dtype=torch.float64)[:, None] * torch.tensor([1.0, 0, 0])
    inputs = torch.ones(2000, 6, dtype=torch.float64), vectors, torch.arange(2000).expand(2, -1)
    expected = build_probe("")(*inputs)
    errors = (build_probe(f", tabulate=true, knots={knot_count}, tolerance=1")(*inputs) - expected).norm(
        dim=1
    )
    true_error = (errors.max() / expected.square().sum(1).mean().sqrt()).item()
    with pytest.raises(RuntimeError, match="too sharp"):
        build_probe(f", tabulate=true, knots={knot_count}, tolerance={0.8 * true_error}")(*inputs)
    build_probe(f", tabulate=true, knots={knot_count}, tolerance={6 * true_error}")(*inputs)


def test_only_the_lengths_that_occur_are_checked(build):
    model = build(", tabulate=true", "mlp(bessel(d, 32, 2.0), 16, 16)")
    model(*draw_edges([1.0, 1.5, 3.0]))
    with pytest.raises(RuntimeError, match="too sharp"):
        model(*draw_edges(torch.linspace(0, 0.3, 50).tolist()))


def call_with_vmap_over_weights(model, inputs):
    weights = {name: torch.stack([0 * weight, weight]) for name, weight in model.named_parameters()}
    return lambda *values: torch.vmap(lambda own: torch.func.functional_call(model, own, values))(weights)[1]


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, inputs: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, inputs: torch.export.export(model, inputs).run_decompositions().module(),
        call_with_vmap_over_weights,
    ],
    ids=["compile", "export", "vmap"],
)
def test_the_check_survives_tracing_and_transforms(build, transform):
    model = build(", tabulate=true", "mlp(bessel(d, 32, 2.0), 16, 16)")
    smooth_inputs = draw_edges(torch.linspace(1, 2, 50).tolist())
    function = transform(model, smooth_inputs)
    assert compute_max_error([function(*smooth_inputs)], [model(*smooth_inputs)]) < 1e-12
    with pytest.raises(RuntimeError, match="too sharp"):
        function(*draw_edges(torch.linspace(0, 0.3, 50).tolist()))
