"""Edge frames in specs. The oracle takes e3nn's Wigner matrices, in a frame of its own with a random roll."""

from functools import partial
from itertools import chain
from math import sqrt

import pytest
import torch

from gcomp import Graph
from gcomp.layers.framework import registry
from gcomp.layers.framework.values import Feature
from gcomp.support.diagnostics import SpecError
from gcomp.testing import assert_equivariant
from tests.oracles.compare import assert_close, assert_matches, compute_derivatives
from tests.oracles.e3nn_graph import o3, use_float64
from tests.specs import check_model, create_model, draw_normal, format_spec

AXES = torch.cat([torch.eye(3), -torch.eye(3)]).double()
# On each axis, next to it, and on both sides of the boundary y = 0 between the charts
VECTORS = torch.cat(
    [
        AXES,
        1.5 * AXES + 1e-7 * AXES.roll(1, 0),
        AXES.new_tensor([[0.3, y, -0.8] for y in (-1e-15, 0, 1e-15, 0.7)]),
    ]
)
PORTS = "x: nodes of {}, r: edges of 1o, g: graph"
CHANNELS, DEGREE = 2, 3
HIDDEN = f"{CHANNELS} * (0e + 1e + 2e + 3e)"


def compute_wigner_matrices(r):
    """Return D for each degree, by fitting e3nn's harmonics of rotated points. The edge goes onto y."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=r.dtype)
    normalize = partial(torch.nn.functional.normalize, dim=1)
    y, points = normalize(r), draw(40, 3)
    x = normalize(torch.linalg.cross(y, draw(len(r), 3)))
    rotated = points @ torch.stack([x, y, torch.linalg.cross(x, y)], dim=2)
    with use_float64():
        harmonics = partial(o3.spherical_harmonics, normalize=False)
        return [
            (torch.linalg.pinv(harmonics(n, points)) @ harmonics(n, rotated)).mT for n in range(DEGREE + 1)
        ]


def convolve_in_frames(x, r, weight, edges, mmax):
    """The SO(2) convolution of eSCN, with the orders m and -m as one complex number."""
    matrices = compute_wigner_matrices(r)
    blocks = x[edges[0]].split([CHANNELS * len(d[0]) for d in matrices], dim=1)
    z = [block.unflatten(1, (CHANNELS, -1)) @ d.mT for block, d in zip(blocks, matrices)]
    y = [torch.zeros_like(block) for block in z]
    for m in range(mmax + 1):
        degrees = range(m, DEGREE + 1)
        cosine, sine = (torch.cat([z[n][..., n + sign * m] for n in degrees], dim=1) for sign in (1, -1))
        size = cosine.shape[1]
        *pair, weight = weight.tensor_split([size**2, 2 * size**2] if m else [size**2])
        real, imaginary = (w.view(size, size) / sqrt(len(pair) * size) for w in (pair[0], pair[-1]))
        outputs = (
            [cosine @ real + sine @ imaginary, sine @ real - cosine @ imaginary] if m else [cosine @ real]
        )
        for sign, output in zip((1, -1), outputs):
            for n, part in zip(degrees, output.split(CHANNELS, dim=1)):
                y[n][..., n + sign * m] = part
    messages = torch.cat([(block @ d).flatten(1) for block, d in zip(y, matrices)], dim=1)
    return torch.zeros_like(x).index_add(0, edges[1], messages)


def assert_convolution_matches(mmax, order, device, dtype=torch.float64):
    result = (
        f"sender(x, g) |> to_edge_frame(r, {mmax}) |> linear |> from_edge_frame(r, {HIDDEN}) |> aggregate(g)"
    )
    model = create_model("SO3", PORTS.format(HIDDEN), result).to(device)
    ((name, weight),), edges = model.named_parameters(), torch.randint(4, (2, len(VECTORS)))
    assert_matches(
        lambda x, r, w: torch.func.functional_call(model, {name: w}, (x, r, edges.to(device))),
        partial(convolve_in_frames, edges=edges, mmax=mmax),
        [tensor.to("cpu", dtype) for tensor in (draw_normal(4, CHANNELS * 16), VECTORS, weight)],
        order,
        device,
    )


def test_a_convolution_matches_e3nn_on_the_axes_and_between_the_charts(backend, device):
    assert_convolution_matches(1, 1 if backend == "triton" else 2, device)


def test_float32_is_accurate_in_every_direction():
    assert_convolution_matches(1, 1, "cpu", torch.float32)


@pytest.mark.parametrize("mmax", [0, 3])
def test_mmax_drops_the_higher_orders(reference, mmax):
    assert_convolution_matches(mmax, 2, "cpu")


def create_message_model(group, layers):
    type = "2x0e + 0o + 2x1o + 1e + 2e + 2o"
    start = "sender(x, g) |> to_edge_frame(r, 1)"
    message = layers.replace("Z", f"({start})").replace("T", f"edge_type({type}, 1)")
    result = f"({message} |> from_edge_frame(r, {type})) * envelope(norm(r), 3.0) |> aggregate(g)"
    return create_model(group, PORTS.format(type), result)


@pytest.mark.parametrize("group", ["SO3", "O3"])
@pytest.mark.parametrize(
    "layers",
    [
        "Z |> linear(gated(T), bias=true) |> gate |> layer_norm |> batch_norm |> norm_activation",
        "concat(Z * linear(norm(Z), 0e), select(Z, 2 * frequency(1) + trivial), norm(r)) |> linear(T)",
        "tensor_product(Z, to_edge_frame(receiver(x, g), r, 2), T)",
        "Z * softmax(dot(linear(Z), Z), g) + linear(norm(r), T, unreached=zero)",
    ],
)
def test_messages_are_equivariant_even_on_edges_of_length_zero(reference, group, layers):
    r = torch.cat([VECTORS, torch.zeros(2, 3)])
    assert_equivariant(
        create_message_model(group, layers), draw_normal(4, 22), r, torch.randint(4, (2, len(r)))
    )


def test_statistics_over_rows_do_not_depend_on_their_frames(reference):
    z = "to_edge_frame(x, axis) |> instance_norm(g) |> group_norm(2, g) |> group_norm(1)"
    model = create_model(
        "SO3", "x: nodes of 2x2e, axis: nodes of 1e, g: graph", f"from_edge_frame({z}, axis, 2x2e)"
    )
    graph = Graph(torch.zeros(2, 0).long(), 6, batch=torch.arange(6) // 3)
    assert_equivariant(model, draw_normal(6, 10), draw_normal(6, 3), graph)


def test_padding_edges_change_no_derivative(reference):
    model = create_message_model("O3", "Z |> linear(gated(T)) |> gate")
    x, edges = draw_normal(4, 22), torch.randint(4, (2, 8))
    padding = 3 * AXES[[1, 4]]
    expected = compute_derivatives(lambda x, r: model(x, r, edges[:, :6]), [x, AXES], 2)
    actual = compute_derivatives(lambda x, r: model(x, torch.cat([r, padding]), edges), [x, AXES], 2)
    for pair in zip(chain(*actual), chain(*expected), strict=True):
        assert_close(*pair)
    at_zero = compute_derivatives(lambda x, r: model(x, r, edges), [x, torch.zeros(8, 3).double()], 2)
    assert all(tensor.isfinite().all() for level in at_zero for tensor in level)


def test_invariants_leave_a_frame_without_a_rotation(reference):
    z = "(sender(x, g) |> to_edge_frame(r) |> linear)"
    result = f"concat(select({z}, 0e + 0o), norm({z}), norm(to_edge_frame(r, -r))) |> aggregate(g)"
    model = create_model("O3", PORTS.format("1o + 1e"), result)
    assert_equivariant(model, draw_normal(4, 6), VECTORS, torch.randint(4, (2, len(VECTORS))))


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ("SO3", "10x0e + 9 * frequency(1) + 4 * frequency(2)"),
        ("O3", "7x0e + 3x0o + 9 * frequency(1) + 4 * frequency(2)"),
    ],
)
def test_edge_type_merges_the_orders(group, expected):
    result = "linear(to_edge_frame(r, r), edge_type(0e + 2x1o + 3x1e + 4x3o, 2), unreached=zero) |> norm"
    (model,) = check_model(format_spec(group, "r: edges of 1o", result)).models
    assert str(model.outputs[0].inputs[0].type) == expected


def test_a_new_layer_keeps_the_frame_or_is_refused(monkeypatch):
    monkeypatch.setattr(registry, "_layers", dict(registry.load_layers()))
    monkeypatch.setattr("gcomp.checker.evaluator.load_layers", lambda: registry._layers)

    @registry.layer("on_rows")
    def declare_rowwise(site, x: Feature):
        return site.map_rows(x.type, None, x)

    @registry.layer("shuffle")
    def declare_unknown(site, x: Feature):
        return site.feature(x.type, x.domain, None, x)

    def check_layer(name, axis):
        result = f"to_edge_frame(r, r) |> {name} |> from_edge_frame({axis}, 1o)"
        check_model(format_spec("O3", "r: edges of 1o, s: edges of 1o", result))

    check_layer("on_rows", "r")
    with pytest.raises(SpecError, match="cannot mix the frames"):
        check_layer("on_rows", "s")
    with pytest.raises(SpecError, match="`shuffle` cannot take"):
        check_layer("shuffle", "r")
