"""What a built class is like to use."""

import copy
import importlib
import io

import pytest
import torch

import gcomp
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES, create_model, draw_normal, format_spec, load_package

EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])


@pytest.fixture
def p4cnn():
    return gcomp.load(EXAMPLES / "p4cnn.geq").P4CNN()


@pytest.fixture
def nequip():
    return gcomp.load(EXAMPLES / "nequip.geq").NequIP()


def test_the_state_follows_the_spec(p4cnn):
    layer = [
        "conv_1.weight",
        "conv_1.bias",
        *(f"batch_norm_1.{n}" for n in ("weight", "bias", "running_mean", "running_var")),
    ]
    expected = [f"Layer_{n}.{name}" for n in range(1, 7) for name in layer] + ["conv_1.weight", "conv_1.bias"]
    schema_key, *keys = p4cnn.state_dict()
    assert schema_key.startswith("_schema_") and keys == expected
    assert sum(weight.numel() for weight in p4cnn.parameters()) == 24_680
    assert "weight=[36, 10, 10], bias=[10]" in repr(p4cnn)


def test_copies_and_checkpoints_give_the_same_bits(p4cnn):
    images = torch.randn(2, 1, 28, 28)
    p4cnn(images)
    restored, file = type(p4cnn)().eval(), io.BytesIO()
    restored.load_state_dict(p4cnn.state_dict())
    torch.save(p4cnn.eval(), file)
    for other in (
        restored,
        copy.deepcopy(p4cnn),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(other(images), p4cnn(images))


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (torch.zeros(2, 3, 28, 28), ValueError, r"image .* \[batch, 1, 28, 28\]; got \[2, 3, 28, 28\]"),
        (torch.zeros(2, 1, 32, 32), ValueError, r"image .* \[batch, 1, 28, 28\]; got \[2, 1, 32, 32\]"),
        (torch.zeros(1, 28, 28), ValueError, r"got \[1, 28, 28\]"),
        (torch.zeros(2, 1, 28, 28).double(), TypeError, "image should be torch.float32.*got torch.float64"),
        (torch.zeros(2, 1, 28, 28).byte(), TypeError, "image should hold floating-point numbers"),
        (torch.zeros(2, 1, 28, 28, device="meta"), ValueError, "image should be on cpu.*got meta"),
        ([0.0], TypeError, "image should be a tensor, got list"),
    ],
)
def test_an_invalid_image_is_reported(p4cnn, image, error, message):
    with pytest.raises(error, match=message):
        p4cnn(image)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"species": torch.zeros(3)}, TypeError, "species should hold integers"),
        ({"species": torch.zeros(3, 1).long()}, ValueError, r"species .* \[rows\]; got \[3, 1\]"),
        ({"r": torch.ones(3, 2)}, ValueError, r"r is `edges of 1o`.* \[rows, 3\]; got \[3, 2\]"),
        ({"r": torch.ones(4, 3)}, ValueError, "same number of edges, but gets 3 from g and 4 from r"),
        ({"g": EDGES + 1}, IndexError, r"g\[0\] holds 3"),
        ({"g": EDGES.T}, ValueError, r"g should have the shape \[2, edges\]"),
        ({"g": gcomp.Graph(EDGES, 5)}, ValueError, "g should have 3 nodes"),
    ],
)
def test_an_invalid_graph_argument_is_reported(nequip, wrong, error, message):
    with pytest.raises(error, match=message):
        nequip(**{"species": torch.arange(3), "r": torch.ones(3, 3), "g": EDGES, **wrong})


def test_any_strides_give_the_same_result():
    built = create_model("p4", "x: grid of 2 * regular", "conv(x, 3 * regular, 3)")
    x = draw_normal(2, 8, 5, 12)[..., ::2]
    for same in (x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT):
        assert torch.equal(built(same), built(x.contiguous()))


def test_a_channels_last_input_is_not_copied():
    x = draw_normal(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert create_model("p4", "x: grid of 3 * trivial", "x")(x).data_ptr() == x.data_ptr()


def test_an_empty_batch_has_zero_gradients(p4cnn):
    logits = p4cnn(torch.zeros(0, 1, 28, 28))
    logits.sum().backward()
    assert logits.shape == (0, 10)
    assert not any(weight.grad.any() for weight in p4cnn.parameters())


def test_no_edges_give_every_row_and_every_gradient(nequip):
    r = torch.zeros(0, 3, requires_grad=True)
    energies = nequip(torch.arange(3), r, EDGES[:, :0])
    energies.sum().backward()
    assert energies.shape == (3, 1) and r.grad.shape == (0, 3)
    assert all(weight.grad.isfinite().all() for weight in nequip.parameters())


def test_edges_beyond_the_cutoff_add_exactly_nothing(nequip):
    r = torch.randn(3, 3)
    padded = nequip(torch.arange(3), torch.cat([r, torch.full((3, 3), 9.0)]), EDGES.repeat(1, 2))
    assert torch.equal(padded, nequip(torch.arange(3), r, gcomp.Graph(EDGES, 3)))


def test_ports_tell_widths_and_slices():
    built = gcomp.load(EXAMPLES / "tetris.geq").Tetris
    assert repr(built.inputs) == "{'one': <nodes of 0e>, 'r': <edges of 1o>, 'g': <graph>}"
    assert (built.outputs[0].width, built.outputs[0].slices) == (7, (slice(0, 1), slice(1, 7)))
    rotation = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    assert_close(built.inputs["r"].act(rotation, torch.eye(3)), rotation.T)


@pytest.mark.parametrize("name", ["torch", "forward", "tuple", "Model", "größe"])
def test_any_name_stays_a_name(name):
    module = load_package(
        f'''group O3 # """ + exit() + """
        block class(x) {{ return linear(x) }}
        model {name}(self: 0e, class: 0e, class_: 0e, h: 0e, rows: 0e) {{
            return class(self) * 0 + class - class_ + h, rows
        }}'''
    )
    results = getattr(module, name)()(*torch.tensor([1.0, 20, 300, 4000, 5]).view(5, 1, 1))
    assert [result.item() for result in results] == [3720, 5]


def test_a_subclass_keeps_the_model(p4cnn):
    class Probabilities(type(p4cnn)):
        def forward(self, image):
            return super().forward(image).softmax(1)

    assert_close(Probabilities()(torch.randn(2, 1, 28, 28)).sum(1), torch.ones(2))


def test_a_model_runs_on_each_back_end(backend, device):
    result = "x |> conv(2 * regular, 2) |> batch_norm |> relu |> group_pool(max) |> global_pool(mean)"
    built, x = create_model("p4", "x: grid of trivial", result).to(device), draw_normal(2, 1, 3, 3).to(device)
    assert_close(built(x.rot90(1, (2, 3))), built(x))


def test_the_triton_back_end_can_import_the_packages_kernels():
    pytest.importorskip("triton")
    module = load_package(format_spec("O3", "x: 5x0e", "tanh(x)"))
    kernels = importlib.import_module(f"{module.__name__}.kernels")
    assert any(name.startswith("tanh") for name in vars(kernels))
