import pytest
import torch

from gcomp.action import act
from gcomp.checker.report import format_report
from tests.oracles.compare import assert_close
from tests.specs import (
    assert_equivariant,
    check_model,
    create_model,
    draw_normal,
    format_spec,
    load_package,
)

pytestmark = pytest.mark.usefixtures("reference")

QUATERNIONS = "permutations([1, 2, 3, 0, 5, 6, 7, 4], [4, 7, 6, 5, 2, 1, 0, 3])"


@pytest.mark.parametrize(
    ("group", "source", "part", "target"),
    [
        ("p4m", "2 * regular + vector", "p4", "4 * regular + vector"),
        ("p4m", "2 * quotient(pm) + irrep(1)", "pm", "4 * trivial + 2 * regular + irrep(1)"),
        ("p6m", "3 * irrep(5)", "p2", "6 * trivial"),
        ("p6m", "2 * irrep(5)", "p3", "2 * irrep(1)"),
        ("p6m", "vector", "matrices([[0, 1], [1, 0]])", "trivial + irrep(1)"),
        ("pm3m", "quotient(p4m)", "p4", "trivial + trivial + regular"),
        ("D(6)", "defining + regular", "C(3)", "6 * regular"),
        ("S(4)", "2 * defining", "S(3)", "2 * quotient(permutations([0, 2, 1, 3])) + 2 * trivial"),
        (QUATERNIONS, "irrep(4)", "permutations([1, 2, 3, 0, 5, 6, 7, 4])", "2 * irrep(2)"),
    ],
)
def test_restriction_is_an_isometry_onto_the_subgroups_own_types(group, source, part, target):
    built = create_model(group, f"x: {source}", f"restrict(x, {part})")
    (written,) = check_model(
        format_spec(group, f"x: {source}", f"restrict(x, {part}) |> linear({target})")
    ).models
    assert built.outputs[0].text == str(written.outputs[0].type)
    x = draw_normal(3, built.inputs["x"].width)
    assert_close(built(x).norm(dim=1), x.norm(dim=1))
    assert_equivariant(built, x)


def test_restricting_p4m_to_p4_moves_no_channel():
    x = draw_normal(2, 24)
    assert create_model("p4m", "x: 3 * regular", "restrict(x, p4)")(x).equal(x)


def test_a_type_means_that_of_the_group_of_the_feature():
    spec = """group p4m
    feature Hidden = 2 * regular
    block Layer(T, x) { return conv(x, T, 3, padding=1) }
    model M(x: grid of trivial) {
        h = Layer(Hidden, x)
        small = restrict(h, p4)
        return Layer(Hidden, small) |> conv(quotient(p2) + irrep(2), 1),
            Layer(Hidden, small), Layer(Hidden, h)
    }"""
    assert [port.width for port in load_package(spec).M.outputs] == [4, 8, 16]
    said = "equivariant under p4 only; the rest of p4m is lost in restrict_1"
    assert said in format_report(check_model(spec).models[0])


def test_a_subgroup_lifts_the_guard_and_loses_the_other_elements():
    built = create_model(
        "p4m", "x: grid of regular", "restrict(x, pm) |> conv(regular, [2, 3], stride=[2, 1])"
    )
    assert_equivariant(built, draw_normal(1, 8, 5, 5))
    with pytest.raises(ValueError, match="only pm acts on this"):
        built.outputs[0].act(1, draw_normal(1, 2, 2, 3))


@pytest.mark.parametrize("mode", ["max", "mean"])
@pytest.mark.parametrize(("group", "over"), [("p6m", "p3"), ("p432", "p4"), ("S(4)", "C(3)")])
def test_coset_pooling_of_any_permutation_type_is_equivariant(group, over, mode):
    built = create_model(
        group, f"x: 2 * regular + quotient({over}) + trivial", f"group_pool(x, {mode}, over={over})"
    )
    assert built.outputs[0].text == f"4 * quotient({over})"
    assert_equivariant(built, draw_normal(2, built.inputs["x"].width))


@pytest.mark.parametrize(
    ("group", "irrep", "maps"), [("S(4)", 3, 1), ("D(7)", 2, 1), ("C(5)", 1, 2), (QUATERNIONS, 4, 4)]
)
def test_real_complex_and_quaternionic_irreps_have_their_maps(group, irrep, maps):
    assert (
        check_model(format_spec(group, f"x: irrep({irrep})", "linear(x)")).models[0].parameter_count == maps
    )
    result = f"linear(x, regular + defining, bias=true) |> relu |> linear(2 * irrep({irrep}))"
    built = create_model(group, f"x: 2 * irrep({irrep}) + defining", result)
    assert_equivariant(built, draw_normal(2, built.inputs["x"].width))


def test_s20_needs_no_list_of_its_elements():
    result = "linear(x, 3 * defining + trivial, bias=true) |> batch_norm |> relu |> linear(defining)"
    built = create_model("S(20)", "x: 2 * defining", result)
    assert built.linear_1.weight.numel() == 2 * (3 * 2 + 1)
    assert_equivariant(built, draw_normal(4, 40), under=[torch.randperm(20) for _ in range(3)])


def test_a_permutation_takes_each_point_to_its_image():
    assert act("S(7)", "defining", [1, 2, 3, 4, 5, 6, 0], torch.arange(7.0)[None])[0, 1] == 0


def test_s20_restricts_to_a_small_subgroup():
    built = create_model("S(20)", "x: defining", "restrict(x, D(20)) |> linear(regular)")
    assert_equivariant(built, draw_normal(2, 20), under=[[(3 - n) % 20 for n in range(20)]])


def test_a_constant_sizes_the_group():
    spec = check_model("group C(2 * n)\nconst n = 2\nmodel M(x: regular) { return x }", n=3)
    assert "equivariant under C(6) (6 elements)" in format_report(spec.models[0])
