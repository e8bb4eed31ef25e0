import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gcomp.algebra.reference import interpret
from gcomp.program.passes import lower_for_inference
from gcomp.runtime.ops import list_kernel_calls
from tests.oracles.compare import assert_close, assert_matches
from tests.specs import (
    check_model,
    format_spec,
    list_operations,
    load_package,
    load_unfused,
    randomize_weights,
)

POINTS = "x: nodes of 32x0e + 32x1o, r: edges of 1o, g: graph"


@pytest.mark.parametrize(
    ("parameters", "result", "expected"),
    [
        ("r: 1o", "bessel(norm(r), 8, 5)", ["norm_bessel"]),
        ("x: 32x0e", "linear(x) / 2 + linear(x)", ["linear_add"]),
        ("x: 2x1o", "x * 2", ["scale"]),
        ("x: 2x1o", "x * norm(x)", ["to_inner_norm_multiply_public"]),
        ("x: 8x0e", "mlp(x, 64, 64)", ["linear_silu", "linear", "silu"]),
        ("x: 4x0e", "relu(x) |> linear", ["relu", "linear"]),
        ("x: 4x0e", "Square(x * 2)", ["scale_relu_tanh_add"]),
        ("x: 4x0e", "Square(silu(x))", ["silu_relu_tanh_add"]),
        (
            POINTS,
            "point_conv(x * 2, r, norm(r), g, keep=0e) * 2",
            ["to_inner", "norm", "point_conv"],
        ),
    ],
)
def test_what_becomes_one_kernel(parameters, result, expected):
    block = "block Square(x) { return relu(x) + tanh(x) }"
    names = [op.name for op in list_operations(format_spec("O3", parameters, result) + block)]
    assert [sorted(name.split("_")) for name in names] == [sorted(name.split("_")) for name in expected]


def test_bias_batch_norm_and_relu_write_the_grid_once():
    result = "conv(x, 10 * regular, 3) |> batch_norm |> relu |> group_pool(max)"
    with Recorder() as recorder:
        load_package(format_spec("p4", "x: grid of trivial", result)).M()(torch.randn(2, 1, 3, 3))
    assert [name for name, _ in recorder.names] == ["conv", "sums", "moments", "normalize_relu_group_max"]


RESIDUAL = """group p4
model M(x: grid of trivial) {
    h = x |> conv(3 * regular, 3, padding=1) |> relu
    branch = h |> conv(3 * regular, 3, padding=1) |> batch_norm |> relu |> conv(3 * regular, 1)
    return tanh(h + branch) |> conv(trivial, 1, bias=false)
}"""


class Recorder(TorchDispatchMode):
    """Lists the operations that run on the rows of a grid."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for operation in (operation for operation, sizes in list_kernel_calls(op, args) if sizes != (1,)):
            self.names.append((operation.name, getattr(getattr(operation, "epilogue", None), "name", None)))
        return op(*args, **(kwargs or {}))


def test_in_inference_convolutions_are_the_only_passes_over_the_grid():
    built = load_package(RESIDUAL).M().eval()
    with torch.no_grad(), Recorder() as recorder:
        built(torch.randn(2, 1, 3, 3))
    assert recorder.names == [("conv", end) for end in ("bias_relu", "normalize_relu", "bias_add_tanh", None)]


def test_in_training_only_the_batch_norm_leaves_its_convolution():
    with Recorder() as recorder:
        load_package(RESIDUAL).M()(torch.randn(2, 1, 3, 3))
    ends = [end for name, end in recorder.names if name == "conv"]
    assert ends == ["bias_relu", None, "bias_add_tanh", None]


EPILOGUES = [
    "relu({})",
    "tanh({})",
    "sigmoid({})",
    "silu({})",
    "{} + x",
    "relu({} + x)",
    "2 * relu({}) - x",
    "{} - x",
]


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("type", ["3 * trivial", "2 * regular"])
def test_gradients_from_the_result_are_those_of_the_parts(monkeypatch, epilogue, type):
    text = format_spec("p4", f"x: grid of {type}", epilogue.format(f"conv(x, {type}, 3, padding=1)"))
    fused = randomize_weights(load_package(text).M().double())
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    unfused = load_unfused(text)().double()
    unfused.load_state_dict(fused.state_dict())
    x = torch.randn(1, fused.inputs["x"].width, 2, 3).double()

    def bind_weights(model):
        return lambda x, *weights: torch.func.functional_call(model, dict(zip(names, weights)), (x,))

    names, weights = zip(*((name, weight.detach()) for name, weight in fused.named_parameters()))
    assert_matches(bind_weights(fused), bind_weights(unfused), [x, *weights], order=2)
    jacobians = [torch.func.jacrev(model)(x) for model in (fused, unfused)]
    assert_close(*jacobians)


def test_a_fused_residual_layer_trains_on_every_back_end(backend, device, monkeypatch):
    text = format_spec("p2", "x: grid of 2 * regular", "relu(x + conv(x, 2 * regular, 3, padding=1))")
    fused = randomize_weights(load_package(text).M().double()).to(device)
    unfused = load_unfused(text)().double().to(device)
    unfused.load_state_dict(fused.state_dict())
    x, cotangent = torch.randn(2, 1, 4, 2, 3).double().to(device)
    x.requires_grad_()
    gradients = [
        torch.autograd.grad(model(x), [x, *model.parameters()], cotangent) for model in (fused, unfused)
    ]
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected)


def test_a_stack_saves_one_grid_for_each_layer():
    layers = " |> ".join(["conv(3 * trivial, 3, padding=1) |> relu"] * 3)
    built, saved = load_package(format_spec("p1", "x: grid of 3 * trivial", f"x |> {layers}")).M(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        built(torch.randn(2, 3, 5, 5))
    assert len({x.data_ptr() for x in saved if x.shape == (50, 3)}) == 1 + 3


@pytest.mark.parametrize("training", [True, False])
def test_epilogues_change_no_value_or_derivative(backend, device, monkeypatch, training):
    fused = randomize_weights(load_package(RESIDUAL).M().double()).train(training)
    unfused = load_unfused(RESIDUAL)().double().train(training)
    unfused.load_state_dict(fused.state_dict())
    fused, unfused, x = fused.to(device), unfused.to(device), torch.randn(1, 1, 2, 3).double().to(device)
    with torch.no_grad():
        assert_close(fused(x), unfused(x))
    if backend != "triton":
        assert_matches(fused, unfused, [x], order=2)
        frozen = [model.requires_grad_(False) for model in (fused, unfused) if not training]
        for model in frozen:
            assert_close(
                torch.func.jvp(model, (x,), (x,))[1], torch.autograd.functional.jvp(unfused, x, x)[1]
            )


def interpret_kernels(program, row_count):
    """Each operand that no kernel computes gets random numbers, which depend only on where it comes from."""
    values = {}
    for node in program.kernels:
        sizes = [row_count if node.row_operands else 1]
        for x, shape in zip(node.operands, node.operation.shapes(sizes)):
            if x not in values:
                seed = repr([item for item in program.producers[x].arguments if isinstance(item, str)])
                values[x] = np.random.default_rng(list(seed.encode())).normal(size=shape)
        values.update(
            zip(node.outputs, interpret(node.operation, [values[x] for x in node.operands], [], sizes))
        )
    # Each result is a view of a kernel's output.
    return [values[program.producers[x].arguments[0]] for x in program.outputs]


@pytest.mark.parametrize("seed", range(40))
def test_fusion_changes_no_value(seed):
    generator = random.Random(seed)
    forms = [
        "{} + {}", "{} - 2 * {}", "{} * norm({})", "{} * linear({}, 0e)", "linear({}, bias=true)", "{} / 3",
        "gate(linear({}, gated(T)))", "linear(concat({}, {}), T)", "{} * sigmoid(norm({}) |> mlp(6))",
        "{} * envelope(norm(linear({}, 1o)), 9)", "gate(concat({}, 2 * linear({}, 3x0e)))",
    ]  # fmt: skip
    names, lines = ["a", "b"], []
    for number in range(6):
        lines.append(f"h{number} = " + generator.choice(forms).format(names[-1], generator.choice(names)))
        names.append(f"h{number}")
    body = "\n".join([*lines, f"return concat(norm(h5), h5), {generator.choice(names[2:])}"])
    text = f"group O3\nfeature T = 3x0e + 2x1o + 2e\nmodel M(a: T, b: T) {{\n{body}\n}}"
    unfused = check_model(text).models[0].build_program()
    fused = lower_for_inference(unfused)
    assert len(fused.kernels) < len(unfused.kernels)
    for actual, expected in zip(interpret_kernels(fused, 3), interpret_kernels(unfused, 3), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12 * np.abs(expected).max())
