"""`blur_pool`, `disk_mask` and `padding=same`."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from gcomp.support.diagnostics import SpecError
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import assert_equivariant, check_model, create_model, draw_normal, format_spec, load_package


def blur(x, size, sigma, stride):
    rank, width = x.dim() - 2, x.shape[1]
    line = torch.signal.windows.gaussian(size, std=sigma, dtype=torch.float64)
    kernel = math.prod(torch.meshgrid([line / line.sum()] * rank, indexing="ij"))
    convolve = F.conv2d if rank == 2 else F.conv3d
    return convolve(x, kernel.expand(width, 1, *kernel.shape), None, stride, (size - 1) // 2, groups=width)


def test_blur_pool_is_a_strided_gaussian_filter(device):
    model = create_model("p4m", "x: grid of trivial + 2 * vector", "blur_pool(x, sigma=0.4)")
    assert_matches(model, lambda x: blur(x, 3, 0.4, 2), [draw_normal(1, 5, 3, 5)], 1, device)


@pytest.mark.parametrize(
    ("group", "type", "shape", "arguments", "expected"),
    [
        ("p4m", "2 * regular", (2, 16, 7, 5), "", (5, 0.66, 2)),
        ("p4", "trivial", (2, 1, 6, 8), "size=4, sigma=1", (4, 1.0, 2)),
        ("p432", "vector", (1, 3, 3, 4, 3), "1, 0.3", (3, 0.3, 1)),
    ],
)
def test_blur_pool_has_second_derivatives_and_is_equivariant(group, type, shape, arguments, expected):
    model = create_model(group, f"x: grid of {type}", f"x |> blur_pool({arguments}) |> tanh")
    assert_matches(model, lambda x: blur(x, *expected).tanh(), [x := draw_normal(*shape)], 2)
    assert_equivariant(model, x)


@pytest.mark.parametrize("layer", ["blur_pool", "disk_mask(margin=30)"])
def test_hexagonal_grids_keep_their_symmetry(reference, layer):
    assert_equivariant(create_model("p6m", "x: grid of vector", f"x |> {layer}"), draw_normal(1, 2, 9, 9))


@pytest.mark.parametrize(("group", "sides"), [("p4m", (7, 7)), ("p4m", (6, 9)), ("p432", (4, 4, 5))])
def test_disk_mask_decays_outside_the_inscribed_disk(reference, group, sides):
    mask, radius = torch.empty(sides, dtype=torch.float64), 0.9 * (min(sides) - 1) / 2
    for pixel in product(*map(range, sides)):
        distance = math.dist(pixel, [(side - 1) / 2 for side in sides])
        mask[pixel] = math.exp((radius**2 - distance**2) / 1.5**2) if distance > radius else 1
    model = create_model(group, "x: grid of 2 * vector", "disk_mask(x, 10, sigma=1.5)")
    x = draw_normal(2, 2 * len(sides), *sides)
    with torch.inference_mode():
        model(x)
    assert_matches(model, lambda x: x * mask, [x], 2)
    assert_equivariant(model, x)


@pytest.mark.parametrize(
    ("call", "padding", "side", "expected_side"),
    [
        ("conv(x, regular, 5, padding={})", 2, 6, 6),
        ("conv(x, regular, 3, dilation=3, padding={}, boundary=circular)", 3, 6, 6),
        ("conv(x, regular, 3, stride=2, padding={})", 1, 7, 4),
        ("conv(x, regular, 4, stride=2, padding={})", 1, 8, 4),
        ("conv(x, regular, 4, stride=4, padding={})", 0, 8, 2),
        ("conv_transpose(x, regular, 4, stride=2, padding={})", 1, 3, 6),
        ("pool(x, max, 3, stride=1, padding={})", 1, 4, 4),
        ("blur_pool(x, size=6, padding={})", 2, 8, 4),
    ],
)
def test_same_padding_scales_the_sides_by_the_stride(reference, call, padding, side, expected_side):
    model, explicit = (create_model("p4", "x: grid of trivial", call.format(p)) for p in ("same", padding))
    explicit.load_state_dict(model.state_dict())
    result = model(x := draw_normal(1, 1, side, side))
    assert result.shape[2:] == (expected_side, expected_side)
    assert_close(result, explicit(x))


def test_a_constant_named_same_takes_precedence(reference):
    text = format_spec("p4", "x: grid of trivial", "conv(x, regular, 3, padding=same)") + "const same = 2"
    assert load_package(text).M()(torch.randn(1, 1, 4, 4)).shape == (1, 4, 6, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("conv(x, regular, 4, padding=same)", "window of size 3 or 5"),
        ("conv_transpose(x, regular, 3, 2, same)", "exceeds the stride by 0, 2, 4"),
        ("blur_pool(x)", "off centre"),
        ("blur_pool(x, 1, size=[3, 5])", "breaks the symmetry"),
        ("blur_pool(x, sigma=100)", "smaller `sigma`"),
        ("disk_mask(x, 100)", "at least 0 and below 100"),
        ("x |> global_pool(mean) |> disk_mask", "needs `x` on a grid"),
    ],
)
def test_an_invalid_argument_is_refused(call, message):
    with pytest.raises(SpecError, match=message):
        check_model(format_spec("p4", "x: grid[8, 8] of trivial", call))
