"""Each message names what the user needs in order to fix a common mistake."""

import re

import pytest
import torch

from gcomp.checker.report import format_report
from gcomp.cli.explain.page import render_page
from gcomp.support.diagnostics import SpecError
from tests.specs import check_model, create_model, format_spec

HALVE = " |> conv(regular, 3, stride=2, padding=1)"


def get_error_message(group, ports, result):
    with pytest.raises(SpecError) as caught:
        check_model(format_spec(group, ports, result))
    return str(caught.value)


def get_report(group, ports, result):
    return format_report(*check_model(format_spec(group, ports, result)).models)


def test_check_shows_the_width_of_each_type():
    report = get_report("C(8)", "x: regular", "x |> linear(3 * irrep(1) + frequency(1))")
    assert "widths: regular = 8, irrep(1) = 1, frequency(1) = 2" in report
    assert "widths: regular = 8, regular of p4 = 4" in get_report("p4m", "x: regular", "restrict(x, p4)")


def test_check_names_the_layer_that_loses_the_translations():
    report = get_report("p4", "x: grid of trivial", "disk_mask(x)")
    assert "translations: none, since the position of a pixel matters in disk_mask_1" in report


def test_a_grid_under_a_cyclic_group_suggests_the_lattice_group():
    assert re.search(r"fix: .*\bp4\b", get_error_message("C(4)", "x: grid of trivial", "x"))


def test_a_strided_network_gets_suggestions_that_work_for_all_its_layers():
    message = get_error_message("p4m", "x: grid[224, 224] of trivial", "x" + HALVE * 6)
    assert "use kernel 4 in `conv_1`, `conv_2`, `conv_3`, `conv_4` and `conv_5`; or" in message
    assert "a height of 193 or 257, not 224" in message
    for side, result in [(193, HALVE * 6), (257, HALVE * 6), (224, HALVE.replace("3", "4") * 5 + HALVE)]:
        check_model(format_spec("p4m", f"x: grid[{side}, {side}] of trivial", f"x{result}"))


def test_a_size_that_is_not_declared_gets_the_same_suggestions_in_the_call():
    with pytest.raises(ValueError, match=r"kernel 4 in `conv_1` and `conv_2`; or .* 221 or 225"):
        create_model("p4m", "x: grid of trivial", "x" + HALVE * 2)(torch.zeros(1, 1, 224, 224).double())


def test_a_dilated_kernel_gets_no_suggested_extent():
    assert "use kernel" not in get_error_message(
        "p4", "x: grid[8, 8] of trivial", "conv(x, regular, 3, 2, 2, 2)"
    )


@pytest.mark.parametrize(
    ("grid", "sizes"),
    [
        ("grid[8, 6]", "`grid[8, 6] of trivial` and `grid[3, 2] of trivial`"),
        (
            "grid",
            "`grid[height, width] of trivial` and `grid[(height - 2) // 2, (width - 2) // 2] of trivial`",
        ),
    ],
)
def test_a_sum_of_grids_names_both_sizes(grid, sizes):
    assert sizes in get_error_message("p4", f"x: {grid} of trivial", "x + pool(x, mean, 4, 2)")


def test_a_sum_of_two_arguments_names_both_sizes_in_the_call():
    model = create_model("p4", "x: grid of trivial, y: grid of trivial", "x + y")
    with pytest.raises(ValueError, match=r"\[1, 4, 6\] from x and \[1, 6, 4\] from y"):
        model(torch.zeros(1, 1, 4, 6), torch.zeros(1, 1, 6, 4))


@pytest.mark.parametrize("result", ["x * t", "t * x", "x + t", "concat(x, t)"])
def test_a_grid_with_a_row_suggests_broadcast(result):
    assert "`broadcast(row, grid)`" in get_error_message("p4", "x: grid of trivial, t: trivial", result)


def test_an_unknown_argument_of_mlp_shows_its_widths():
    assert "`mlp(x, widths...)`, with optional `bias=` and `activation=`" in get_error_message(
        "O3", "x: 0e", "mlp(x, hidden=[8, 8])"
    )


@pytest.mark.parametrize(
    ("grid", "resolution"), [("grid[8, 8]", "[4, 4]"), ("grid", "[height // 2, width // 2]")]
)
def test_the_page_lists_each_layer_in_order_with_its_size_and_a_total(grid, resolution):
    result = "x" + " |> conv(regular, 3, padding=1) |> relu" * 2 + " |> pool(max, 2) |> group_pool(max)"
    spec = check_model(format_spec("p4", f"x: {grid} of regular", result))
    table = re.search(r"<table>\s*<tr><th>Layer.*?</table>", render_page(spec), re.S)[0]
    cells = (re.split(r"<t[dh]\b[^>]*>", row)[1:] for row in table.removesuffix("</table>").split("<tr>")[1:])
    heads, *rows, total = ([cell.strip() for cell in row] for row in cells)
    columns = dict(zip(heads, zip(*rows)))
    assert columns["Layer"] == ("conv_1", "relu_1", "conv_2", "relu_2", "pool_1", "group_pool_1")
    assert columns["Channels"] == (*"444441",) and columns["Resolution"][-2:] == (resolution, resolution)
    assert total == ["Total", str(spec.models[0].parameter_count)]
    assert sum(int(cell or 0) for cell in columns["Parameters"]) == int(total[1])
