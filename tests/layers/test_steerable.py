"""`group steerable(G)`: the span of its filters, its exact and approximate symmetry, and its other layers."""

import pickle
from importlib import import_module

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gcomp
from gcomp.checker.report import format_report
from gcomp.cli.explain.page import render_page
from gcomp.cli.rotations import measure_rotation_error
from gcomp.cli.verification import verify_model
from gcomp.testing import sample_elements
from tests.oracles.compare import assert_close, assert_matches
from tests.oracles.steerable import assert_same_span, average_filters, read_basis_filters
from tests.specs import (
    EXAMPLES,
    assert_equivariant,
    check_model,
    create_model,
    draw_normal,
    format_spec,
    list_operations,
)

# (radius, sigma, cutoff): escnn's defaults for a kernel of 5
DEFAULT_RINGS = [(0, 0.005, 0), (1, 0.6, 2), (2, 0.4, 2)]
FREQUENCIES = "(trivial + frequency(1) + frequency(2))"


def format_type(kind):
    return kind if kind == "regular" else f"frequency({kind})"


def get_convolution(group, source, target, options):
    text = format_spec(
        f"steerable({group})", f"x: grid of {source}", f"conv(x, {target}, {options}, bias=false)"
    )
    return next(operation for operation in list_operations(text) if operation.name == "conv")


@pytest.mark.parametrize(
    ("group", "count", "source", "target", "options", "rings"),
    [
        ("C(8)", 8, "regular", "regular", "5", DEFAULT_RINGS),
        ("C(3)", 3, 1, "regular", "5, sigma=0.7", [(r, 0.7, cutoff) for r, _, cutoff in DEFAULT_RINGS]),
        ("C(4)", 4, 0, 0, "3, frequency_cutoff=4", [(0, 0.005, 0), (1, 0.4, 4)]),
        ("D(8)", 8, 0, "regular", "7", [*DEFAULT_RINGS[:2], (2, 0.6, 3), (3, 0.4, 2)]),
        ("D(6)", 6, "regular", 2, "5", DEFAULT_RINGS),
        ("D(2)", 2, "regular", "regular", "2, rings=[0.7], frequency_cutoff=[1]", [(0.7, 0.4, 1)]),
        ("D(1)", 1, "regular", 1, "5", DEFAULT_RINGS),
        ("SO2", 16, 1, 3, "5", DEFAULT_RINGS),
        (
            "O2",
            16,
            2,
            1,
            "4, rings=[0.7, 1.6], sigma=[0.3, 0.5], frequency_cutoff=2",
            [(0.7, 0.3, 1), (1.6, 0.5, 3)],
        ),
    ],
)
def test_the_basis_spans_the_group_averages_of_the_ring_harmonics(
    group, count, source, target, options, rings
):
    filters = get_convolution(group, format_type(source), format_type(target), options).expand_pattern()
    expected = average_filters(count, group[0] in "DO", source, target, int(options[0]), rings)
    assert assert_same_span(filters, expected) == len(filters)


def test_merged_summands_have_the_filters_of_each_pair():
    model = create_model(
        "steerable(SO2)", f"x: grid of {FREQUENCIES}", f"conv(x, {FREQUENCIES}, 5, bias=false)"
    )
    filters, columns = read_basis_filters(model, 5), [slice(0, 1), slice(1, 3), slice(3, 5)]
    ranks = [
        assert_same_span(
            filters[:, columns[t], columns[s]], average_filters(16, False, s, t, 5, DEFAULT_RINGS)
        )
        for s, t in np.ndindex(3, 3)
    ]
    assert sum(ranks) == len(filters)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("conv", {"stride": 2, "padding": 1}),
        ("conv", {"dilation": 2, "groups": 2}),
        pytest.param("conv_transpose", {"stride": 2, "padding": 1}, marks=pytest.mark.slow),
    ],
)
def test_values_and_two_derivatives_match_the_expanded_filter(layer, options):
    arguments = "3, " + ", ".join(f"{name}={value}" for name, value in options.items())
    model = create_model(
        "steerable(C(6))", "x: grid of 2 * regular", f"{layer}(x, 4 * vector, {arguments}, bias=false)"
    )
    basis = torch.tensor(get_convolution("C(6)", "2 * regular", "4 * vector", arguments).expand_pattern())
    ((name, weight),) = model.named_parameters()

    def convolve(x, weight):
        filter = torch.einsum("wio,wtsp->otisp", weight, basis).reshape(8, -1, 3, 3)
        if layer == "conv":
            return F.conv2d(x, filter, **options)
        return F.conv_transpose2d(x, filter.transpose(0, 1), **options)

    def call_model(x, weight):
        return torch.func.functional_call(model, {name: weight}, x)

    assert_matches(call_model, convolve, [draw_normal(2, 12, 7, 5), weight], order=2)


MODELS = {
    "C(8)": (
        "trivial",
        "x |> conv(3 * regular, 3, padding=same) |> batch_norm |> relu |> pool(max, 3, stride=2, padding=1)"
        " |> conv(3 * regular, 3, padding=1, groups=3) |> instance_norm |> conv(vector, 1)",
        "exactly equivariant under p4 (4 elements), and approximately under the rest of C(8)",
    ),
    "D(8)": (
        "vector",
        "x |> conv(regular, 3) |> relu |> restrict(D(2)) |> conv(2 * regular, 3)"
        " |> group_pool(max, over=C(2))",
        "equivariant under pmm only; the rest of D(8) is lost in restrict_1",
    ),
    "O2": (
        "trivial",
        f"x |> conv(gated(2 * {FREQUENCIES}), 5) |> gate |> restrict(D(6)) |> conv(regular, 3) |> relu",
        "exactly equivariant under pmm (4 elements), and approximately under the rest of D(6); "
        "the rest of O2 is lost in restrict_1",
    ),
    "C(4)": (
        "trivial",
        "x |> conv(2 * regular, 3, boundary=circular, padding=1) |> group_pool(mean) |> global_pool(max)",
        "invariant under p4 (4 elements)",
    ),
    "SO3": (
        "1e",
        "x |> conv(2x0e + 2x2e, 3, padding=1) |> batch_norm |> norm_activation |> conv(1e, 3, stride=2)",
        "exactly equivariant under p432 (24 elements), and approximately under the rest of SO3",
    ),
}


def create_example(group):
    source, body, _ = MODELS[group]
    return create_model(f"steerable({group})", f"x: grid of {source}", body)


@pytest.mark.parametrize("group", MODELS)
def test_check_names_the_exact_subgroup_and_the_model_keeps_it(group):
    source, body, expected = MODELS[group]
    (checked,) = check_model(format_spec(f"steerable({group})", f"x: grid of {source}", body)).models
    assert f"symmetry: {expected}" in format_report(checked).split("\n  ")
    model = create_example(group)
    (port,) = model.inputs.values()
    x = draw_normal(2, port.width, *[9, 11, 5][: len(port.windows)])
    assert_equivariant(model, x, under=model.outputs[0].elements)
    gcomp.testing.assert_equivariant(model, x)


@pytest.mark.slow
def test_a_pickled_copy_compiles_as_one_graph():
    model, x = create_example("C(8)").eval(), draw_normal(2, 1, 9, 11)
    compiled = torch.compile(pickle.loads(pickle.dumps(model)), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "name"), [("steerable_c8", "Classifier"), ("wide_resnet", "WideResNet")])
def test_the_examples_export_to_onnx(spec, name, tmp_path):
    model = getattr(gcomp.load(EXAMPLES / f"{spec}.geq"), name)().double().eval()
    import_module("tests.export.test_to_onnx").assert_onnx_matches(
        model, [(2, 29, 29)], tmp_path / "model.onnx"
    )


@pytest.mark.parametrize(
    ("group", "source", "target", "side"),
    [("D(8)", "vector", "regular", 33), ("SO2", "frequency(2)", "vector", 33), ("O3", "1o", "2e + 1e", 21)],
)
def test_the_error_between_pixels_is_small_and_that_of_a_wrong_action_is_not(group, source, target, side):
    model = create_model(
        f"steerable({group})", f"x: grid of {source}", f"conv(x, {target}, 5, padding=2, bias=false)"
    )
    (port,) = model.inputs.values()
    x = draw_normal(1, port.width, *[side] * len(port.windows))
    elements = [1, 11] if group == "D(8)" else sample_elements(group, None)[:2]
    with torch.no_grad():
        assert measure_rotation_error(model, [x], elements) < 0.15
        model.register_forward_hook(
            lambda module, arguments, y: y * torch.arange(y.shape[1]).view(-1, *[1] * (y.dim() - 2))
        )
        assert measure_rotation_error(model, [x], elements) > 0.15


def test_verify_measures_both_symmetries():
    arguments = "steerable(C(8))", "x: grid of trivial", "conv(x, regular, 3)"
    (checked,) = check_model(format_spec(*arguments)).models
    exact, approximate, *others = verify_model(checked, create_model(*arguments), 21)
    assert (exact.subject, approximate.is_approximate) == ("p4, at 4 elements", True)
    assert (
        "C(8), at 4 other elements" in approximate.subject and exact.error < 1e-12 < approximate.error < 0.2
    )
    assert not any(result.has_failed for result in others)


def test_explain_draws_the_harmonics_and_the_basis_filters():
    page = render_page(
        check_model(format_spec("steerable(C(8))", "x: grid of regular", "conv(x, regular, 5)"))
    )
    assert (
        page.count("<figcaption>ring 2, frequency 2<") == 2 and "<figcaption>w44: ring 1, frequency 2" in page
    )
    assert "88 weights for the 1,600 positions" in page


@pytest.mark.parametrize(
    ("group", "written", "name", "elements"),
    [
        ("p4m", "C(4)", "p4", [0, 1, 2, 3]),
        ("p4m", "D(1)", "pm", [0, 4]),
        ("p6m", "D(3)", "D(3)", [0, 2, 4, 6, 8, 10]),
        ("pm3m", "D(1)", "pm", [0, 24]),
        ("D(6)", "D(2)", "D(2)", [0, 3, 6, 9]),
        ("steerable(D(8))", "D(1)", "D(1)", [0, 8]),
        ("steerable(D(8))", "p4", "C(4)", [0, 2, 4, 6]),
    ],
)
def test_subgroups_are_found_by_their_angles(group, written, name, elements):
    model = create_model(group, "x: trivial", f"x |> restrict({written}) |> linear(regular)")
    assert (model.outputs[0].group, model.outputs[0].elements) == (name, elements)


def test_rows_of_o2_restrict_to_a_polygon():
    model = create_model(
        "O2", "x: 2 * vector + pseudoscalar", "x |> restrict(D(3)) |> linear(regular) |> relu"
    )
    assert len(model.outputs[0].elements) == 6
    gcomp.testing.assert_equivariant(model, x := draw_normal(3, 5))
    with pytest.raises(ValueError, match=r"only D\(3\) acts"):
        model.outputs[0].act(1.0, model(x))


@pytest.mark.parametrize(
    ("group", "domain", "exact"), [("SO2", "", "C(2)"), ("steerable(SO2)", "grid of ", "p4")]
)
def test_sampled_activations_before_a_restriction_are_approximate(group, domain, exact):
    arguments = group, f"x: {domain}{FREQUENCIES}", "x |> fourier_activation |> restrict(C(8))"
    (checked,) = check_model(format_spec(*arguments)).models
    assert f"exactly equivariant under {exact} (" in format_report(checked)
    first, second, *_ = verify_model(checked, create_model(*arguments), 9)
    assert first.error < 1e-12 < second.error and second.is_approximate
