"""Group correlation and the layers that go with it, clause by clause (Cohen and Welling, 2016)."""

from itertools import product

import numpy as np
import pytest
import torch

from gcomp.action import act
from tests.oracles.compare import assert_close
from tests.oracles.group_correlation import POINT_GROUPS, correlate
from tests.specs import create_model, draw_normal

pytestmark = pytest.mark.usefixtures("reference")

MATRICES = POINT_GROUPS["p4m"]
NEIGHBOURS = [[0, 0, 0], [0, 1, 1], [1, -1, 6]]


def find_element_index(matrix):
    return [m.tolist() for m in MATRICES].index(matrix.tolist())


def create_patch(width):
    """Of finite support, far enough from the border to stand for the whole lattice."""
    return torch.nn.functional.pad(draw_normal(1, width, 3, 3), [4] * 4)


def assert_commutes(built, x, step=1, boundary="zeros"):
    """With each rotation, followed by a translation."""
    source, (target,) = built.inputs["x"], built.outputs
    for element in target.elements:
        transformed = source.act(element, x, (step, -2 * step), boundary)
        assert_close(built(transformed), target.act(element, built(x), (1, -2), boundary))


def test_the_action_reads_each_value_from_the_inverse_image():
    x, shift = create_patch(8), np.array([1, -2])
    for u, matrix in enumerate(MATRICES):
        transformed = act("p4m", "regular", u, x, shift)
        for (g, rotation), *site in product(enumerate(MATRICES), range(-2, 3), range(-2, 3)):
            origin = matrix.T @ (site - shift) + 5
            assert (
                transformed[0, g, site[0] + 5, site[1] + 5]
                == x[0, find_element_index(matrix.T @ rotation), *origin]
            )


def test_the_action_is_a_left_action():
    x, t, s, type = draw_normal(1, 10, 5, 5), np.array([1, 3]), np.array([-2, 1]), "regular + vector"
    for (u, first), (v, second) in product(enumerate(MATRICES), repeat=2):
        twice = act("p4m", type, u, act("p4m", type, v, x, s, "circular"), t, "circular")
        assert_close(
            twice, act("p4m", type, find_element_index(first @ second), x, t + first @ s, "circular")
        )


@pytest.mark.parametrize(("source", "components"), [("trivial", 1), ("regular", 8)])
def test_lifting_and_group_correlation_are_their_sums_and_commute(source, components):
    built = create_model("p4m", f"x: grid of {source}", "conv(x, 2 * regular, 3, padding=1, bias=false)")
    x, filters = draw_normal(1, components, 3, 4), built.conv_1.weight.view(components, 3, 3, 1, 2)
    assert_close(built(x), correlate("p4m", x[:, None], filters, padding=1).flatten(1, 2))
    assert_commutes(built, create_patch(components))


@pytest.mark.parametrize("boundary", ["zeros", "circular", "reflect", "replicate"])
@pytest.mark.parametrize("origin", [[0, 0], [2, -1]])
def test_the_plain_layer_is_its_sum(boundary, origin):
    offsets, stride, x = [[1, 2], [-1, 0], [0, -1]], np.array([2, 1]), draw_normal(1, 2, 7, 6)
    arguments = f"{offsets}, stride=[2, 1], padding=1, origin={origin}, boundary={boundary}"
    built = create_model("p1", "x: grid of 2 * trivial", f"conv(x, 3 * trivial, {arguments})")
    mode = {"zeros": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}[boundary]
    extended, y = torch.tensor(np.pad(x[0], [(0, 0), (4, 4), (4, 4)], mode)), built(x)[0]
    assert y.shape[1:] == ((6 - origin[0]) // 2 + 1, 5 - origin[1])
    for p in np.ndindex(y.shape[1:]):
        terms = (
            extended[:, *(4 + stride * p + origin + d)] @ w for d, w in zip(offsets, built.conv_1.weight)
        )
        assert_close(y[:, *p], built.conv_1.bias + sum(terms))


def test_an_origin_and_a_bias_keep_the_translations():
    arguments = "[[0, 0], [0, 1], [2, 0]], origin=[-2, -1], boundary=circular"
    built = create_model("p1", "x: grid of trivial", f"conv(x, 2 * trivial, {arguments})")
    assert_commutes(built, draw_normal(1, 1, 5, 6), boundary="circular")


def test_pointwise_functions_commute():
    assert_commutes(create_model("p4m", "x: grid of regular", "relu(x)"), create_patch(8))


def test_max_pooling_over_a_neighbourhood_in_the_group_is_its_maximum_and_commutes():
    built, x = (
        create_model("p4m", "x: grid of 2 * regular", f"pool(x, max, {NEIGHBOURS}, padding=1)"),
        create_patch(16),
    )
    y, fields = built(x).view(2, 8, 11, 11), x.view(2, 8, 11, 11)
    for (g, rotation), *p in product(enumerate(MATRICES), range(3, 8), range(3, 8)):
        values = [
            fields[:, find_element_index(rotation @ MATRICES[h]), *(p + rotation @ d)] for *d, h in NEIGHBOURS
        ]
        assert y[:, g, *p].equal(torch.stack(values).amax(0))
    assert_commutes(built, x)


def test_sampling_a_subgroup_keeps_its_values_and_its_symmetry():
    built, x = (
        create_model("p4m", "x: grid of regular", "sample(x, pmm) |> pool(max, 1, stride=2)"),
        draw_normal(1, 8, 7, 9),
    )
    assert built.outputs[0].elements == [0, 2, 4, 6]
    assert built(x).equal(x[:, [0, 2, 4, 6], ::2, ::2])
    assert_commutes(built, x, step=2)


def test_coset_pooling_is_the_maximum_over_each_coset_and_commutes():
    built, x = create_model("p4m", "x: grid of regular", "group_pool(x, max, over=pm)"), create_patch(8)
    assert built.outputs[0].text == "grid of quotient(pm)"
    assert built(x).equal(torch.maximum(x[:, :4], x[:, 4:]))
    assert_commutes(built, x)


def test_pooling_over_a_whole_finite_group_is_invariant():
    built, x = create_model("D(5)", "x: 2 * regular", "group_pool(x, max, over=D(5))"), draw_normal(3, 20)
    assert all(built(act("D(5)", "2 * regular", g, x)).equal(built(x)) for g in range(10))


def test_a_stack_commutes():
    wrapped = "3, padding=1, boundary=circular"
    stack = f"x |> conv(regular, {wrapped}) |> relu |> pool(max, 2) |> conv(regular, {wrapped})"
    built = create_model("p4m", "x: grid of trivial", f"{stack} |> group_pool(max, over=p4)")
    assert_commutes(built, draw_normal(1, 1, 6, 8), step=2, boundary="circular")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, torch.ones(1, 4, 3, 3)), "numbered 0 to 3, got 4"),
        ((1, torch.ones(1, 3, 3, 3)), "is no `grid of regular`"),
        ((1, torch.ones(1, 4), [1, 0]), "has 0 entries"),
        ((1, torch.ones(1, 4, 3, 3), [1, 0], "reflect"), "zeros or circular"),
    ],
)
def test_the_action_names_an_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        act("p4", "regular", *arguments)
