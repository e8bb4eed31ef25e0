import pytest
import torch
import torch.nn.functional as F

from bench.reference_models.lattice import transform
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import assert_equivariant, create_model, draw_normal, format_spec, load_package


@pytest.mark.parametrize("boundary", ["zeros", "circular", "reflect", "replicate"])
def test_the_p1_convolution_is_torchs(boundary):
    arguments = f"[3, 2], stride=[2, 1], padding=[1, 2], dilation=[1, 2], boundary={boundary}"
    built = create_model("p1", "x: grid of 2 * trivial", f"conv(x, 3 * trivial, {arguments})")
    reference_model = torch.nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 2), (1, 2), padding_mode=boundary).double()
    reference_model.weight.data = built.conv_1.weight.permute(2, 1, 0).reshape(3, 2, 3, 2)
    reference_model.bias.data = built.conv_1.bias
    assert_matches(built, reference_model, [draw_normal(2, 2, 6, 5)])


@pytest.mark.parametrize("group", ["p1", "p2", "pm", "pmm", "p4", "p4m"])
def test_a_convolution_between_sums_of_types_is_equivariant(group):
    result = "conv(x, vector + 2 * regular + trivial, 3, stride=2, padding=1, boundary=reflect)"
    built = create_model(group, "x: grid of 2 * vector + trivial", result)
    assert_equivariant(built, draw_normal(2, 5, 5, 7))


@pytest.mark.parametrize(
    "result",
    [
        "conv(x, regular, 2, stride=2)",
        "conv(x, irrep(2) + trivial, 3, dilation=2, padding=2, boundary=circular)",
        "conv(x, 2 * regular, [3, 1], padding=1)",
        "pool(x, max, 4, stride=2, padding=1)",
        "x |> relu |> group_pool(max)",
        "global_pool(x, max)",
    ],
)
def test_grid_layers_are_equivariant(result):
    assert_equivariant(create_model("p4m", "x: grid of 2 * regular", result), draw_normal(2, 16, 4, 6))


def test_a_rotating_stencil_is_plain_for_the_identity_element():
    built, x = (
        create_model("p4", "x: grid of trivial", "conv(x, regular, [3, 1], bias=false)"),
        draw_normal(1, 1, 5, 6),
    )
    assert_close(built(x)[:, :1], F.conv2d(x[..., 1:-1], built.conv_1.weight.view(1, 1, 3, 1)))


def test_an_unreached_summand_is_zero_on_request():
    built = create_model("p4", "x: grid of trivial", "conv(x, vector + trivial, 1, unreached=zero)")
    assert built(draw_normal(1, 1, 2, 2)).abs().sum((0, 2, 3)).gt(0).tolist() == [False, False, True]


def test_a_convolution_starts_out_keeping_the_variance():
    spec = format_spec("p4m", "x: grid of 9 * regular + 9 * vector", "conv(x, 16 * regular + 16 * vector, 3)")
    built = load_package(spec).M()
    y = built(torch.randn(4, 90, 8, 8))
    assert [y[:, part].var().item() for part in built.outputs[0].slices] == pytest.approx([1, 1], rel=0.15)


@pytest.mark.parametrize(
    ("result", "oracle"),
    [
        ("pool(x, max, 2)", lambda x: F.max_pool2d(x, 2)),
        ("pool(x, mean, 3, stride=1, padding=1)", lambda x: F.avg_pool2d(x, 3, 1, 1)),
        ("group_pool(x, max)", lambda x: torch.cat([x[:, :8].unflatten(1, (2, 4)).amax(2), x[:, 8:]], 1)),
        ("group_pool(x, mean)", lambda x: torch.cat([x[:, :8].unflatten(1, (2, 4)).mean(2), x[:, 8:]], 1)),
        ("global_pool(x, max)", lambda x: x.amax((2, 3))),
        ("global_pool(x, mean)", lambda x: x.mean((2, 3))),
        ("global_pool(x, sum)", lambda x: x.sum((2, 3))),
    ],
)
def test_pooling(result, oracle):
    assert_matches(
        create_model("p4", "x: grid of 2 * regular + trivial", result), oracle, [draw_normal(2, 9, 4, 6)]
    )


def test_equal_pixels_share_the_gradient_of_a_global_maximum_evenly():
    built = create_model("p4", "x: grid of trivial", "global_pool(x, max)")
    x = torch.tensor([[[[1.0, 1.0], [1.0, 0.0]]]], dtype=torch.float64)
    assert built(x).item() == 1
    assert_close(torch.func.grad(lambda x: built(x).sum())(x), x / 3)
    assert_close(torch.autograd.grad(built(x.requires_grad_()), x)[0], x.detach() / 3)


def test_an_undeclared_size_is_guarded_at_the_call():
    built = create_model("p4", "image: grid of trivial", "conv(image, regular, 3, stride=2, padding=1)")
    assert_equivariant(built, draw_normal(1, 1, 9, 9))
    with pytest.raises(ValueError, match=r"`conv_1` has input width 8.*give `image` a width of 7 or 9"):
        built(draw_normal(1, 1, 9, 8))


def test_a_grid_smaller_than_the_kernel_is_rejected():
    with pytest.raises(ValueError, match="has input height 2, but requires at least 3"):
        create_model("p4", "x: grid of trivial", "conv(x, regular, 3)")(draw_normal(1, 1, 2, 5))


def test_grids_with_as_many_pixels_but_other_sides_do_not_mix():
    built = create_model("p4", "a: grid of trivial, b: grid of trivial", "a + b")
    with pytest.raises(ValueError, match=r"\[1, 2, 3\] from a and \[1, 3, 2\] from b"):
        built(draw_normal(1, 1, 2, 3), draw_normal(1, 1, 3, 2))


@pytest.mark.parametrize("element", range(8))
def test_a_port_acts_as_escnn_does(element):
    port, x = create_model("p4m", "x: grid of 2 * regular", "x").inputs["x"], draw_normal(1, 16, 3, 4)
    assert_close(port.act(element, x), transform(x.unflatten(1, (2, 8)), element).flatten(1, 2))


def test_an_image_gradient_is_a_vector_field():
    ports = create_model("p4m", "image: grid of trivial, slope: grid of vector", "image").inputs
    image = draw_normal(1, 1, 4, 5)

    def gradient(x):
        return torch.cat(torch.gradient(x, dim=(2, 3)), 1)

    for element in range(8):
        assert_close(
            gradient(ports["image"].act(element, image)), ports["slope"].act(element, gradient(image))
        )
