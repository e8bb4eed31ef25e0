"""The kernels of `fourier_activation` and of the planar groups compile for a GPU. None is needed."""

import pytest

from tests.gpu.chip import assert_fits
from tests.gpu.operations import derive_backward
from tests.specs import format_spec, list_operations

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "ports", "result"),
    [
        ("SO2", "x: 64 * (trivial + frequency(1) + frequency(2) + frequency(3))", "fourier_activation(x)"),
        ("O3", "x: 64 * (0e + 1o + 2e)", "fourier_activation(x)"),
        ("SO2", "x: 64 * frequency(2)", "linear(x)"),
        ("O2", "r: vector", "harmonics(r, 4)"),
    ],
)
def test_a_layer_and_its_gradient_fit_the_chip(group, ports, result):
    operations = list_operations(format_spec(group, ports, result))
    assert operations
    for operation in operations:
        assert_fits(operation)
        assert_fits(derive_backward(operation))
