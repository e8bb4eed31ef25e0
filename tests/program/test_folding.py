"""Scales and linear maps merge with their neighbours, and move from gathered rows to their table."""

import pytest
import torch

from gcomp.algebra.expression import StridedAccess, read
from gcomp.algebra.folding import find_column_scales, scale_operand
from gcomp.algebra.rowwise import make_loop
from gcomp.lowering.operations import create_op
from gcomp.program.cost import estimate_row_flops
from gcomp.program.passes.folding import MIN_FOLDED_ROW_COUNT
from gcomp.runtime import extern_ops
from tests.oracles.compare import assert_close
from tests.program.graph_models import assert_matches_unfused, list_kernel_names
from tests.specs import build_program, create_model, draw_normal, format_spec, list_operations

POINTS = "x: nodes of 2x0e + 2x1o, r: edges of 1o, g: graph"
CONVOLUTION = "point_conv({}, harmonics(r, 1), {}, g, keep=0e + 1o)"
RADIAL = "bessel(norm(r), 3, cutoff=9.0)"


@pytest.fixture
def reference_backend(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "reference")


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize(
    "result",
    [
        CONVOLUTION.format("x", RADIAL) + " / 4 |> linear",
        CONVOLUTION.format("x", RADIAL) + " / 4 |> norm_activation",
        CONVOLUTION.format("norm_activation(x) * 3", RADIAL + " / 2"),
    ],
)
def test_a_scale_folds_into_a_neighbour(result):
    assert not any("scale" in name for name in list_kernel_names(POINTS, result))
    assert_matches_unfused(POINTS, result, order=2)


def test_a_scale_before_a_linear_map_has_no_kernel():
    assert list_kernel_names("x: 4x0e", "linear(x / 2)") == ["linear"]


def test_a_scale_adds_no_work_on_the_lanes_of_a_convolution():
    def count_flops(channels, features):
        parameters = f"x: nodes of {channels}x0e + {channels}x1o, r: edges of 1o, g: graph"
        operations = list_operations(format_spec("O3", parameters, CONVOLUTION.format(features, RADIAL)))
        return next(estimate_row_flops(op) for op in operations if op.name == "point_conv")

    narrow, wide = (count_flops(n, "x * 3") - count_flops(n, "x") for n in (8, 16))
    assert narrow == wide


def test_factors_that_differ_within_a_loop_do_not_fold():
    writes = [
        (StridedAccess(1, 2 * n), factor * read(StridedAccess(0, 2 * n))) for n, factor in enumerate([2, 3])
    ]
    scales = find_column_scales(create_op("scale", [4], 4, [make_loop(2, writes)]))
    assert scales == (2, 2, 3, 3)
    (linear,) = list_operations(format_spec("O3", "x: 4x0e", "linear(x)"))
    assert scale_operand(linear, 0, scales) is None


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize(
    "result", ["embed(species, 4x0e) |> linear |> silu", "layer_norm(embed(species, 4x0e))"]
)
def test_layers_after_an_embedding_run_on_its_table(result):
    parameters = "species: nodes of index[3]"
    kernels = build_program(format_spec("O3", parameters, result)).kernels
    assert kernels[0].sizes == (3,) and "gather" not in [node.operation.name for node in kernels[:-1]]
    assert_matches_unfused(parameters, result, order=2)


def test_a_large_table_is_gathered_first():
    assert list_kernel_names("species: nodes of index[1000]", "linear(embed(species, 64x0e))")[0] == "gather"


WIDE = "x: nodes of 5x0e + 3x1o + 2x0e"
CHAINS = [
    "x |> linear(400x0e + 300x1o) |> linear(2x0e + 4x1o)",
    "linear(x, 300x1o + 200x0e + 100x0e) / 3 |> linear(1o + 3x0e) |> linear",
]


@pytest.fixture
def flag_calls(monkeypatch):
    """Makes every row count large enough, and records each test of one."""
    calls = []
    monkeypatch.setattr(extern_ops, "has_many_rows", lambda *arguments: calls.append(arguments) or True)
    return calls


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize("result", CHAINS)
def test_a_product_of_matrices_keeps_values_and_derivatives(flag_calls, result):
    assert_matches_unfused(WIDE, result, order=3)
    assert len(flag_calls) == 1


@pytest.mark.usefixtures("flag_calls")
def test_a_product_of_matrices_runs_on_every_backend(device):
    parameters, result = "x: nodes of 8x0e", "x |> linear(256x0e) |> linear(3x0e)"
    assert create_model("O3", parameters, result)._driver.program.find_calls("has_many_rows")
    assert_matches_unfused(parameters, result, 1, device)


def test_a_bottleneck_is_not_folded():
    model = create_model("O3", "x: 256x0e", "x |> linear(8x0e) |> linear(256x0e)")
    assert not model._driver.program.find_calls("select")


@pytest.mark.usefixtures("reference_backend")
def test_only_eager_calls_with_many_rows_multiply_the_matrices():
    model = create_model("O3", "x: 8x0e", "x |> linear(256x0e) |> linear(4x0e)")

    def has_product(x):
        with torch.profiler.profile() as profile:
            model(x)
        return any("matrix_product" in event.name for event in profile.events())

    few, many = draw_normal(MIN_FOLDED_ROW_COUNT - 1, 8), draw_normal(MIN_FOLDED_ROW_COUNT, 8)
    assert has_product(many) and not has_product(few)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    assert_close(compiled(few), model(few))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(many), model(many))


@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize(
    "result",
    ["parameter(0e) / {}", "linear(log({}), 2x0e)", "sqrt(parameter(0e) * {})", "{} ** parameter(0e, 0.23)"],
)
def test_a_singularity_at_an_absent_species_leaves_gradients_finite(result):
    assert_matches_unfused("species: nodes of index[3]", result.format("lookup(species, [1, 2, 0])"), 2)
