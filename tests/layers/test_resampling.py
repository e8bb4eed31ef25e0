"""Going up, grouped convolution, and the lattices with a third axis."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gcomp.action import act
from gcomp.checker.report import format_report
from gcomp.support.diagnostics import SpecError
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import (
    assert_equivariant,
    check_model,
    create_model,
    draw_normal,
    format_spec,
    load_package,
)

pytestmark = pytest.mark.usefixtures("reference")


@pytest.mark.parametrize("groups", [1, 2])
def test_the_p1_transposed_convolution_is_torchs(groups):
    arguments = f"[3, 2], stride=[2, 3], padding=[1, 0], dilation=[1, 2], output_padding=1, groups={groups}"
    built = create_model("p1", "x: grid of 4 * trivial", f"conv_transpose(x, 6 * trivial, {arguments})")
    weight, bias = built.conv_transpose_1.weight, built.conv_transpose_1.bias
    filters = weight.unflatten(2, (groups, -1)).permute(2, 1, 3, 0).reshape(4, -1, 3, 2)
    x = draw_normal(2, 4, 3, 4)
    assert_close(built(x), F.conv_transpose2d(x, filters, bias, (2, 3), (1, 0), 1, groups, (1, 2)))


@pytest.mark.parametrize("groups", [2, 4])
def test_the_p1_grouped_convolution_is_torchs(groups):
    built = create_model(
        "p1", "x: grid of 4 * trivial", f"conv(x, 8 * trivial, 3, groups={groups}, bias=false)"
    )
    filters, x = built.conv_1.weight.permute(2, 1, 0).unflatten(2, (3, 3)), draw_normal(2, 4, 4, 5)
    assert_close(built(x), F.conv2d(x, filters, groups=groups))


def test_a_depthwise_convolution_keeps_fields_apart_and_is_equivariant():
    built, x = (
        create_model("p4m", "x: grid of 3 * regular", "conv(x, 3 * regular, 3, groups=3)"),
        draw_normal(1, 24, 4, 5),
    )
    other = torch.cat([draw_normal(1, 8, 4, 5), x[:, 8:]], 1)
    assert (built(x) != built(other)).any((0, 2, 3)).tolist() == [True] * 8 + [False] * 16
    assert_equivariant(built, x)


def test_doubling_8x8_is_rejected_for_kernel_3_and_exact_for_kernels_2_and_4():
    def doubling(arguments):
        return create_model(
            "p4m", "x: grid[8, 8] of trivial", f"conv_transpose(x, regular, stride=2, {arguments})"
        )

    with pytest.raises(SpecError, match="off centre"):
        doubling("kernel=3, padding=1, output_padding=1")
    for built in map(doubling, ("kernel=2", "kernel=4, padding=1")):
        assert built(draw_normal(1, 1, 8, 8)).shape[2:] == (16, 16)
        assert_equivariant(built, draw_normal(1, 1, 8, 8))


@pytest.mark.parametrize(
    "result", ["conv_transpose(x, vector, 4, 2, 1, boundary=circular)", "upsample(x, 2, linear, circular)"]
)
def test_upsampling_on_a_periodic_grid_commutes_with_cyclic_shifts(result):
    built, x = create_model("p4", "x: grid of vector", result), draw_normal(1, 2, 3, 4)
    assert_close(built(x.roll((1, 2), (2, 3))), built(x).roll((2, 4), (2, 3)))
    assert "any, cyclically" in format_report(
        check_model(format_spec("p4", "x: grid of vector", result)).models[0]
    )


@pytest.mark.parametrize(
    ("group", "size", "result", "oracle"),
    [
        ("p4", [3, 2], "upsample(x, 3)", lambda x: F.interpolate(x, scale_factor=3)),
        ("p4", [3, 2], "upsample(x, 2, linear)", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
        ("p432", [2, 3, 2], "upsample(x, 3, linear)", lambda x: F.interpolate(x, None, 3, "trilinear")),
        ("p432", [2, 4, 2], "pool(x, max, 2)", lambda x: F.max_pool3d(x, 2)),
        ("p432", [3, 5, 3], "pool(x, mean, 3, 2, 1)", lambda x: F.avg_pool3d(x, 3, 2, 1)),
    ],
)
def test_resampling_is_torchs_and_equivariant(group, size, result, oracle):
    built, x = create_model(group, "x: grid of 2 * trivial", result), draw_normal(2, 2, *size)
    assert_matches(built, oracle, [x])
    assert_equivariant(built, x)


def test_a_u_net_follows_its_sizes_down_and_up():
    result = "concat(x, x |> pool(max, 2) |> upsample |> pool(mean, 2) |> conv_transpose(regular, 2, 2))"
    assert_equivariant(create_model("p4", "x: grid of regular", result), draw_normal(1, 4, 4, 6))
    with pytest.raises(ValueError, match="needs grids of one batch and size"):
        create_model("p1", "x: grid of regular", result)(draw_normal(1, 1, 5, 6))


def test_a_stride_after_upsampling_is_guarded():
    built = create_model("p432", "x: grid of trivial", "x |> upsample(3) |> pool(max, 2)")
    with pytest.raises(ValueError, match=r"has input depth 9.*give `x` a depth of 2 or 4, not 3"):
        built(draw_normal(1, 1, 3, 2, 2))


def test_pooling_47x47_by_two_is_rejected_with_sizes_that_work():
    with pytest.raises(SpecError, match="give `x` a height of 46 or 48"):
        check_model(format_spec("p4m", "x: grid[47, 47] of trivial", "pool(x, max, 2)"))


def test_the_gradient_of_a_volume_is_a_vector_field():
    def gradient(x):
        return torch.cat(torch.gradient(x, dim=(2, 3, 4)), 1)

    x = draw_normal(1, 1, 3, 4, 5)
    for element in range(48):
        assert_close(
            gradient(act("pm3m", "trivial", element, x)), act("pm3m", "vector", element, gradient(x))
        )


@pytest.mark.parametrize(
    "layer",
    [
        "conv(8 * regular + 8 * vector, 3, padding=1, boundary=circular)",
        "conv(16 * regular, [3, 1], padding=1, boundary=circular, groups=2)",
        "conv_transpose(16 * regular, 4, 2, 1, boundary=circular) |> conv(16 * regular, 2, 2)",
    ],
)
def test_the_variance_lasts_through_ten_layers(layer):
    built = load_package(format_spec("p4", "x: grid of 16 * regular", "x" + f" |> {layer}" * 10)).M()
    assert 0.5 < built(torch.randn(2, 64, 6, 6)).var() < 2


@pytest.mark.parametrize("factor", [3, 7, 23, 31])
def test_nearest_repeats_each_pixel_whatever_the_factor(factor):
    x = draw_normal(1, 2, 3, 211).float()
    built = create_model("p1", "x: grid of 2 * trivial", f"upsample(x, {factor})")
    assert torch.equal(built(x), x.repeat_interleave(factor, 2).repeat_interleave(factor, 3))


@pytest.mark.parametrize(("group", "sides"), [("matrices([[-1]])", [5]), ("p4", [5, 3]), ("p432", [3, 3, 3])])
def test_a_max_pool_has_a_vectorized_hessian(group, sides):
    built, x = (
        create_model(group, "x: grid of 2 * trivial", "pool(x, max, 3, 2, 1)"),
        draw_normal(1, 2, *sides),
    )
    oracle = getattr(F, f"max_pool{len(sides)}d")
    hessian = torch.autograd.functional.hessian
    expected = hessian(lambda x: oracle(x, 3, 2, 1).pow(3).sum(), x)
    assert_close(hessian(lambda x: built(x).pow(3).sum(), x, vectorize=True), expected)


def test_a_max_pool_has_second_derivatives_under_checkpointing():
    built = create_model("p4", "x: grid of 2 * trivial", "pool(x, max, 2) |> tanh")

    def checkpointed(x):
        return checkpoint(built, x, use_reentrant=False)

    assert_matches(checkpointed, lambda x: F.max_pool2d(x, 2).tanh(), [draw_normal(1, 2, 4, 4)], order=2)
