from math import sqrt

import pytest
import torch

from gcomp.action import act
from tests.oracles.compare import assert_close
from tests.specs import assert_equivariant, create_model, draw_normal

pytestmark = pytest.mark.usefixtures("reference")


def get_axial_coordinates(side):
    return torch.meshgrid(*[torch.arange(side, dtype=torch.float64) - side // 2] * 2, indexing="ij")


def create_hexagon_mask(side):
    return sum(get_axial_coordinates(side)).abs() <= side // 2


def get_cartesian_coordinates(side):
    """How far down and how far to the right each cell lies."""
    row, column = get_axial_coordinates(side)
    return torch.stack([row * sqrt(3) / 2, column + row / 2])[None] * create_hexagon_mask(side)


def test_the_first_rotation_is_60_degrees_counterclockwise_and_the_flip_is_left_to_right():
    down, right = get_cartesian_coordinates(5).split(1, dim=1)
    assert_close(act("p6m", "trivial", 1, right), right / 2 - down * sqrt(3) / 2)
    assert_close(act("p6m", "2 * trivial", 6, get_cartesian_coordinates(5)), torch.cat([down, -right], 1))


def test_positions_in_an_orthonormal_frame_along_the_axes_are_a_vector_field():
    row, column = get_axial_coordinates(5)
    positions = torch.stack([row + column / 2, column * sqrt(3) / 2])[None] * create_hexagon_mask(5)
    for element in range(12):
        assert_close(act("p6m", "vector", element, positions), positions)


def test_kernel_3_has_seven_taps():
    built, x = (
        create_model("p6", "x: grid of trivial", "conv(x, regular, 3, padding=1, bias=false)"),
        draw_normal(1, 1, 5, 5),
    )
    assert built.conv_1.weight.numel() == 7
    assert (
        built(x * (get_cartesian_coordinates(5).norm(dim=1) == 0) * create_hexagon_mask(5))[0, 0, 1:4, 1:4]
        != 0
    ).equal(create_hexagon_mask(3))


@pytest.mark.parametrize(
    "result",
    [
        "conv(x, regular + vector, 3, padding=2) |> conv(regular, 5, stride=2, padding=1)",
        "x |> sigmoid |> batch_norm",
        "x |> linear(regular, bias=true) |> instance_norm |> layer_norm",
        "x * broadcast(x |> global_pool(mean) |> group_pool(max), x)",
        "pool(x, max, 3, stride=2, padding=1) |> upsample(2, linear) + x",
        "pool(x, mean, 3, stride=1, padding=1)",
        "conv_transpose(x, regular, 3, stride=2, padding=1)",
        "restrict(x, p2) |> conv(regular, 3, padding=1)",
    ],
)
def test_cells_outside_the_hexagon_are_never_read_and_stay_zero(result):
    built, x = create_model("p6", "x: grid of regular", result), draw_normal(2, 6, 5, 5)
    y = built(x)
    assert y.equal(built(x.masked_fill(~create_hexagon_mask(5), torch.nan)))
    assert not y[..., ~create_hexagon_mask(y.shape[-1])].any()
    assert_equivariant(built, x)


def test_norms_and_pools_count_only_the_cells():
    x = -1 - draw_normal(2, 1, 7, 7).abs()
    cells = x[..., create_hexagon_mask(7)]

    def run(result):
        return create_model("p3", "x: grid of trivial", result)(x)

    assert_close(run("global_pool(x, mean)"), cells.mean(-1))
    assert_close(run("global_pool(x, max)"), cells.amax(-1))
    for mode in ("max", "mean"):
        assert (run(f"pool(x, {mode}, 3, stride=1, padding=1)")[..., create_hexagon_mask(7)] < -1).all()
    normed = create_model("p3", "x: grid of trivial", "batch_norm(x)")
    start = normed.batch_norm_1.running_mean.clone()
    normed(x)
    assert_close(normed.batch_norm_1.running_mean, 0.9 * start + 0.1 * cells.mean())


def test_upsampling_keeps_a_linear_function():
    assert_close(
        create_model("p6m", "x: grid of 2 * trivial", "upsample(x, 3, linear)")(get_cartesian_coordinates(5)),
        get_cartesian_coordinates(13) / 3,
    )


def test_the_size_is_guarded_at_the_call():
    built = create_model("p6m", "x: grid of trivial", "conv(x, regular, 3, stride=2, padding=1)")
    with pytest.raises(ValueError, match=r"hexagon's centre.*give `x` a height of 5 or 9, not 7$"):
        built(draw_normal(1, 1, 7, 7))
    for size in ([6, 6], [5, 9]):
        with pytest.raises(ValueError, match="a hexagon needs an odd n"):
            built(draw_normal(1, 1, *size))


def test_an_empty_batch_passes():
    built = create_model("p6", "x: grid of trivial", "conv(x, regular, 3) |> pool(max, 3, stride=1)")
    assert built(draw_normal(0, 1, 7, 7)).shape == (0, 6, 3, 3)
