"""The layers of modern image models, in plain torch and in ONNX."""

import pytest
import torch

from gcomp.export import to_onnx, to_torch
from tests.oracles.compare import assert_close
from tests.specs import create_model

ATTENTION = "attention(linear(x), x, linear(x, 4 * vector), 2)"
FILM = "group_norm(x, 2) * (1 + broadcast(linear(t, 2 * regular), x)) |> silu |> drop_path(0.5)"
# The group, the ports, the result, and the shapes of two calls
CASES = {
    "blur": ("p4m", "x: grid of vector", "x |> disk_mask |> blur_pool", [(1, 2, 7, 7)], [(3, 2, 9, 5)]),
    "hexagon": (
        "p6",
        "x: grid of vector",
        "x |> linear |> disk_mask |> blur_pool",
        [(1, 2, 9, 9)],
        [(3, 2, 5, 5)],
    ),
    "pixels": ("p4", "x: grid of 2 * regular", ATTENTION, [(1, 8, 2, 3)], [(3, 8, 4, 2)]),
    "tokens": ("p4", "x: 2 * regular", f"{ATTENTION} |> group_norm(2)", [(1, 3, 8)], [(3, 5, 8)]),
    "film": (
        "p4",
        "x: grid of 2 * regular, t: trivial",
        FILM,
        [(1, 8, 5, 4), (1, 1)],
        [(3, 8, 6, 7), (3, 1)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_plain_torch_agrees_at_any_size(name):
    model = create_model(*CASES[name][:3]).float().eval()
    plain = to_torch(model)
    for shapes in CASES[name][3:]:
        arguments = [torch.randn(shape) for shape in shapes]
        assert_close(plain(*arguments), model.double()(*(x.double() for x in arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_onnx_agrees_at_another_size(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path = create_model(*CASES[name][:3]).float().eval(), tmp_path / "model.onnx"
    examples, arguments = ([torch.randn(shape) for shape in shapes] for shapes in CASES[name][3:])
    to_onnx(model, path, *examples)
    inputs = {port: x.numpy() for port, x in zip(model.inputs, arguments)}
    (result,) = onnxruntime.InferenceSession(path).run(None, inputs)
    assert_close(torch.from_numpy(result), model.double()(*(x.double() for x in arguments)))
