"""Steerable convolutions run on the kernels of the subgroup that keeps the grid."""

from dataclasses import replace

import pytest

from tests.gpu.checked import assert_matches_reference, run_reference
from tests.gpu.chip import assert_fits
from tests.oracles.compare import assert_close
from tests.schedule.test_cpu_steerable import C8, D8, DEGREES, FREQUENCIES, create_convolution
from tests.schedule.test_gpu_convolution import METHODS, create_inputs, run_method

pytest.importorskip("triton")

BOTH = ("target", "filter")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_matches_the_reference(method):
    conv = replace(create_convolution("SO2", (2, 3), FREQUENCIES[1:], FREQUENCIES[:1]), outputs=BOTH)
    tensors = create_inputs(conv, sizes := [1, 3, 4, 3, 4])
    for actual, expected in zip(
        run_method(conv, tensors, sizes, method), run_reference(conv, tensors, sizes)
    ):
        assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [(C8, (4, 4)), (D8, (16, 16), None, None, 1), ("O3", (8, 8), DEGREES[:2])],
    ids=["C8", "one tap", "O3"],
)
def test_the_default_schedule_matches_the_reference_and_fits_sm_90(arguments):
    conv = replace(create_convolution(*arguments), outputs=BOTH)
    assert_matches_reference(conv, [1, *[2] * 2 * len(conv.stride)])
    assert_fits(conv)


@pytest.mark.slow
def test_a_wide_d8_convolution_fits_sm_90():
    assert_fits(replace(create_convolution(D8, (24, 48), size=5), outputs=BOTH))
