"""One small model for each kind of layer and group: its group, parameters, result and input shapes."""

import torch

from tests.specs import create_model, draw_normal

MIXED = "2 * trivial + 3 * regular + 2 * vector"
PLANES = [(2, 8, 6), (1, 12, 16)]
ODD = [(2, 9, 9), (1, 13, 13)]
VOLUMES = [(2, 4, 6, 4), (1, 6, 4, 8)]
ROWS = [(3,), (1,)]


def square(result, type="2 * regular", group="p4m", sizes=PLANES):
    return group, f"x: grid of {type}", result, sizes


CASES = {
    **{
        group: square(
            "x |> conv(2 * regular, 3, padding=1) |> batch_norm |> relu |> conv(vector, 3)",
            "trivial",
            group,
            sizes,
        )
        for groups, sizes in [("p1 p2 pm pmm p4 p4m", PLANES), ("p3 p6 p6m", ODD), ("p432 pm3m", VOLUMES)]
        for group in groups.split()
    },
    "steerable": square(
        "x |> conv(2 * regular, 5, padding=2) |> batch_norm |> relu |> conv(2 * regular, 3, groups=2)"
        " |> restrict(D(1)) |> conv_transpose(vector, 3, stride=2)",
        "vector",
        "steerable(D(6))",
    ),
    "steerable blocks": square(
        "x |> conv(gated(2 * (trivial + vector + frequency(2))), 3, stride=2) |> gate",
        "trivial + vector",
        "steerable(SO2)",
        ODD,
    ),
    "steerable voxels": square("conv(x, 2x0e + 2x1o, 3, padding=1)", "1o", "steerable(O3)", VOLUMES),
    "one axis": square(
        "x |> conv(2 * regular, 3) |> pool(max, 2)", "vector", "matrices([[-1]])", [(2, 8), (1, 12)]
    ),
    "mixed types": square(f"x |> conv({MIXED} + quotient(pm), 3, padding=1) |> batch_norm", MIXED),
    "stride": square("conv(x, regular, 3, stride=2, padding=1)", sizes=ODD),
    "inexact stride": square("conv(x, regular, 3, 3, inexact=true)"),
    "even kernel": square("conv(x, vector, 4, stride=2, padding=1)"),
    "dilation": square("conv(x, regular, 3, padding=2, dilation=2)"),
    "turning kernel": square("conv(x, regular, [3, 1])"),
    "offsets": square(
        "conv(x, 3 * trivial, [[0, 0], [0, 1], [2, -1]], stride=[2, 1], origin=[1, -1])", group="p1"
    ),
    "depthwise": square("x |> conv(4 * regular, 3, groups=4) |> batch_norm |> silu", "4 * regular"),
    "grouped": square("conv(x, 2 * regular + 4 * vector, 3, groups=2)", "4 * trivial + 2 * regular"),
    **{
        boundary: square(f"conv(x, vector, 3, padding=1, boundary={boundary})", "vector")
        for boundary in ("circular", "reflect", "replicate")
    },
    "transposed": square(f"x |> conv_transpose({MIXED}, 4, 2, 1) |> batch_norm", MIXED),
    "transposed groups": square("conv_transpose(x, 4 * vector, 3, 2, groups=2, dilation=2)"),
    "transposed gaps": square("conv_transpose(x, 2 * trivial, 1, [3, 1], output_padding=[2, 0])", group="p1"),
    "transposed circular": square("conv_transpose(x, regular, 4, 2, 1, boundary=circular)"),
    "transposed unstrided": square("conv_transpose(x, regular, 3)"),
    "unreached": square(
        "conv(x, trivial + vector, 1, unreached=zero), conv(x, vector, 1, unreached=zero)", "trivial"
    ),
    "upsample": square("upsample(x, 3), upsample(x, 2, linear)"),
    "pool": square("pool(x, max, 2), pool(x, mean, 3, 1, 1)"),
    "pool in the group": square(
        "pool(x, max, [[0, 0, 0], [0, 1, 1]]), pool(x, mean, [[0, 0, 0], [1, 0, 2]])"
    ),
    "group_pool": square("group_pool(x, max), group_pool(x, mean), group_pool(x, max, over=p2)"),
    "global_pool": square("global_pool(x, max), global_pool(x, mean), x + broadcast(global_pool(x, sum), x)"),
    "subgroups": square("x |> restrict(pm) |> conv(regular, 3), sample(select(x, 2 * regular), p4)", MIXED),
    "activations": square("relu(x), silu(x), gelu(x), elu(x), tanh(x), sigmoid(x)"),
    "residual": square("relu(x + conv(batch_norm(x), 2 * regular, 3, padding=1)) - 0.5 * x"),
    "concat": square("concat(x, conv(x, vector, 1), x) |> dropout |> linear(regular, bias=true)", MIXED),
    "gate": square(f"x |> conv(gated({MIXED}), 3) |> gate"),
    "lengths": square("norm(x), norm_activation(x), dot(x, linear(x)), x * norm(x), x / dot(x, x)", MIXED),
    "layer_norm": square("layer_norm(x)", MIXED),
    "instance_norm": square("x |> instance_norm |> conv(regular, 3)", MIXED),
    "tensor_product": square(
        "tensor_product(x, linear(x), 2 * regular + vector)", "2 * vector + regular", "p4"
    ),
    "hexagons up and down": square(
        "x |> conv(regular, 3, 2, 1) |> conv_transpose(vector, 3, 2, 1) |> upsample(2, linear)",
        "vector",
        "p6m",
        ODD,
    ),
    "hexagon pools": square(
        "pool(x, max, 3, 2, 1), pool(x, mean, 3, 1, 1), global_pool(x, mean)", "regular", "p6", ODD
    ),
    "hexagon norms": square("x |> instance_norm |> layer_norm", "2 * regular", "p3", ODD),
    "volumes up and down": square(
        "x |> pool(max, 2) |> conv_transpose(vector, 2, 2) |> upsample(2, linear) |> pool(mean, 2)",
        "2 * trivial",
        "p432",
        VOLUMES,
    ),
    "two arguments": (
        "p4",
        "x: grid of vector, y: grid of regular",
        "concat(x, y) |> conv(regular, 3)",
        PLANES,
    ),
    "finite group": (
        "S(4)",
        "x: 6 * defining",
        "x |> linear(regular) |> batch_norm |> gelu |> group_pool(max)",
        ROWS,
    ),
    "large finite group": ("S(20)", "x: 2 * defining", "x |> linear(3 * defining, bias=true) |> relu", ROWS),
    "circle": (
        "SO2",
        "x: 2 * (trivial + vector)",
        "x |> linear(bias=true) |> fourier_activation(elu) |> linear(gated(vector)) |> gate",
        ROWS,
    ),
    "sphere": ("O3", "x: 2 * (0e + 1o)", "x |> linear |> fourier_activation", ROWS),
    "edge frame": (
        "SO3",
        "x: 2x1e + 2e, r: 1e",
        "to_edge_frame(x, r, 1) |> linear |> from_edge_frame(r, 2x1e + 2e)",
        ROWS,
    ),
    "invariants": (
        "O3",
        "x: 1o",
        "x |> norm |> bessel(6, 5.0) |> mlp(8) |> linear(0e), harmonics(x, 2)",
        ROWS,
    ),
}


@torch.no_grad()
def create_trained_model(group, parameters, result):
    """In eval mode, with running statistics that have moved."""
    module = create_model(group, parameters, result).eval()
    for statistic in module.buffers():
        statistic.uniform_(0.5, 2)
    return module


def draw_arguments(module, size):
    batch, *sides = size
    return [draw_normal(batch, port.width, *sides) for port in module.inputs.values()]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
