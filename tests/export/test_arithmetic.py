"""Arithmetic, parameters and radial bases, as plain torch and as ONNX."""

import pytest

from gcomp.export import to_torch
from tests.export.cases import PLANES, ROWS, as_tuple, create_trained_model, draw_arguments
from tests.export.test_to_onnx import assert_onnx_matches
from tests.oracles.compare import assert_close

POINTWISE = """
    exp(1 - x) * x ** 3 + log(abs(x) + 1) / sqrt(x * x + 2) + (abs(x) + 0.5) ** parameter(trivial),
    sin(x) * cos(x) + erf(x) + softplus(30 * x) / 30 + leaky_relu(x, 0.2) + 2 ** x,
    min(x, 0.3) + max(x, -x, 0.5) * parameter(2 * trivial), softmax(x), softmax(concat(x, x, -x)),
    concat(x, broadcast(exp(parameter(2 * trivial)), x)), broadcast(parameter(trivial), x)
""".strip()
BASES = (
    "gaussian(norm(x), 5, 3.0) |> mlp(4, bias=true, activation=gelu), bessel(norm(x), 3, 4.0, trainable=true)"
)
CASES = [("p4", "x: grid of 2 * regular", POINTWISE, PLANES), ("O3", "x: 1o", BASES, ROWS)]


@pytest.mark.parametrize("case", CASES, ids=["pointwise", "bases"])
def test_plain_torch_matches(case, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    module = create_trained_model(*case[:3])
    arguments = draw_arguments(module, case[3][0])
    for actual, expected in zip(to_torch(module)(*arguments), as_tuple(module(*arguments)), strict=True):
        assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=["pointwise", "bases"])
def test_onnxruntime_matches(case, tmp_path, monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert_onnx_matches(create_trained_model(*case[:3]), case[3], tmp_path / "model.onnx")
