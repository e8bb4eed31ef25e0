import numpy as np
import pytest

from gcomp.checker.report import format_report
from gcomp.checker.symmetry import find_point_symmetry
from gcomp.support.diagnostics import SpecError
from tests.specs import assert_equivariant, check_model, create_model, draw_normal, format_spec

BLOCKS = """
group O3
const width = 2
const twice = 2 * width
block Split(x, n=width, m=n + 1) { return linear(x, n * 0e), linear(x, m * 0e) }
model M(x: 0e) {
    a, b = Split(x)
    repeat width { a = linear(a) }
    repeat 0 { a = x }
    return a, b, Split(x, m=twice)
}
"""


def list_output_widths(spec):
    return [output.type.dim for output in spec.models[0].outputs]


def test_blocks_have_defaults_and_several_results():
    assert list_output_widths(check_model(BLOCKS)) == [2, 3, 2, 4]


def test_every_call_and_iteration_has_its_own_weights():
    assert [".".join(weight.path[:-1]) for weight in check_model(BLOCKS).models[0].weights] == [
        *(
            "Split_1.linear_1",
            "Split_1.linear_2",
            "linear_1",
            "linear_2",
            "Split_2.linear_1",
            "Split_2.linear_2",
        )
    ]


@pytest.mark.parametrize("width", [3, 3.0, np.int64(3)])
def test_an_override_reaches_the_constants_after_it(width):
    assert list_output_widths(check_model(BLOCKS, width=width)) == [3, 4, 3, 6]


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"widht": 3}, "did you mean `width`"),
        ({"width": "wide"}, "cannot be set"),
        ({"width": float("nan")}, "cannot be set"),
    ],
)
def test_an_invalid_override_is_rejected(constants, message):
    with pytest.raises(SpecError, match=message):
        check_model(BLOCKS, **constants)


def test_constants_size_grids_and_indices():
    spec = check_model(
        "group p4\nconst n = 4\nmodel M(x: grid[n, 2 * n] of trivial, z: index[n]) { return x }", n=5
    )
    assert list(map(str, spec.models[0].inputs.values())) == ["grid[5, 10] of trivial", "index[5]"]


def test_so3_ignores_the_parity_letter():
    assert check_model(format_spec("SO3", "x: 1o + 1e", "linear(x, 1e)")).models[0].parameter_count == 2


def test_a_variable_shadows_neither_a_layer_nor_an_enum_value():
    body = "mean = x\n pool = pool(mean, mean, 2)\n return pool(pool, max, 2)"
    spec = f"group p4\nmodel M(x: grid of regular) {{ {body} }}"
    assert "multiples of [4, 4]" in format_report(check_model(spec).models[0])


@pytest.mark.parametrize(
    ("result", "warning"),
    [
        ("mlp(x, 4)", "ends in SiLU"),
        ("mlp(x, 1) / 2 + x", "ends in SiLU"),
        ("mlp(x, 4) |> linear(0e)", None),
        ("mlp(x, 1) * x", None),
        ("First(x, linear(x))", "left out"),
    ],
)
def test_warnings(result, warning):
    warnings = check_model(format_spec("O3", "x: 0e", result) + "block First(a, b) { return a }").warnings
    assert [warning in str(diagnostic) for diagnostic in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("group", "size", "result", "expected"),
    [
        ("p4m", [9, 9], "conv(x, regular, 3, 2, 1, inexact=true)", "under p4m (8 elements)"),
        ("p4m", [8, 8], "conv(x, regular, 3, 2, 1, inexact=true)", "matrices([[0, 1], [1, 0]]) only"),
        ("p4", [8, 8], "conv(x, regular, 3, 2, 1, inexact=true)", "under p1 only"),
        ("p4m", [8, 8], "conv(x, regular, 2, [2, 1], inexact=true)", "under pmm only"),
        ("pmm", [7, 8], "pool(x, max, 2, inexact=true)", "under pm only"),
        ("pm", [7, 8], "pool(x, max, 2)", "under pm (2 elements)"),
    ],
)
def test_the_symmetry_that_is_reported_is_the_one_that_holds(group, size, result, expected):
    parameters = f"x: grid{size} of trivial"
    (checked,) = check_model(format_spec(group, parameters, result)).models
    assert expected in format_report(checked)
    lattice, module, x = (
        checked.builder.group.finite,
        create_model(group, parameters, result),
        draw_normal(1, 1, *size),
    )
    preserved = find_point_symmetry(checked.builder.group, checked.features).element_indices
    assert_equivariant(module, x, under=preserved)
    for element in set(range(lattice.order)) - set(preserved):
        with pytest.raises(AssertionError):
            assert_equivariant(module, x, under=[element])


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("conv(x, regular, 3, padding=1)", "any, away from the border"),
        (
            "conv(x, regular, 3, padding=1, boundary=circular) |> pool(max, 2)",
            "multiples of [2, 2], cyclically",
        ),
        ("pool(x, max, 2) + pool(x, max, 5, stride=1)", "none"),
    ],
)
def test_translations(result, expected):
    assert f"translations: {expected}" in format_report(
        check_model(format_spec("p4", "x: grid[8, 8] of trivial", result)).models[0]
    )
