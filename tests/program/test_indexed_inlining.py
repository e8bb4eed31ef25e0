"""Gathers and scatters fuse with their neighbours."""

import pytest

from gcomp.algebra.rewrites import is_copy
from tests.program.graph_models import assert_matches_unfused, list_kernel_names
from tests.specs import EXAMPLES, list_operations

PARAMETERS = "x: nodes of 3x0e, e: edges of 3x0e, g: graph"
CASES = [
    ("sender(x, g) * receiver(x, g) + e", ["gather_multiply_add"]),
    ("aggregate(sender(x, g) * e, g)", ["gather_multiply_scatter"]),
    ("aggregate(linear(e) * receiver(x, g), g) + x", ["gather_linear_multiply_scatter", "add"]),
    ("aggregate(sender(x, g), g) * aggregate(e, g)", ["gather_scatter", "scatter", "multiply"]),
    # A matrix product reads the current row only.
    ("linear(sender(x, g)) + e", ["gather", "linear_add"]),
    # A producer on nodes would run once for each edge.
    ("sender(silu(x), g) * e", ["silu", "gather_multiply"]),
]


@pytest.mark.parametrize(("result", "expected"), CASES)
def test_fused_kernels_keep_values_and_derivatives(monkeypatch, result, expected):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")
    assert list_kernel_names(PARAMETERS, result) == expected
    assert_matches_unfused(PARAMETERS, result, order=3)


def test_a_gather_product_and_scatter_run_on_every_backend(device):
    assert_matches_unfused(PARAMETERS, "aggregate(sender(x, g) * linear(e), g)", 1, device)


def test_attention_stores_no_gathered_rows():
    operations = list_operations((EXAMPLES / "attention.geq").read_text(encoding="utf-8"))
    assert not [operation.name for operation in operations if is_copy(operation)]


def test_a_compute_bound_producer_stays_out_of_a_scatter():
    assert list_kernel_names("e: edges of 64x0e, g: graph", "aggregate(linear(e), g)") == [
        "linear",
        "scatter",
    ]


def test_the_harmonics_stay_out_of_a_point_convolution():
    parameters = "x: nodes of 2x0e, r: edges of 1o, g: graph"
    names = list_kernel_names(parameters, "point_conv(x, harmonics(r, 2), mlp(norm(r), 4), g)")
    assert {"harmonics", "point_conv"} <= set(names)
