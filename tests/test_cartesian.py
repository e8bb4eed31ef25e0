import pytest
import torch
from e3nn import io

from gcomp.cartesian import CartesianTensor
from tests.oracles.compare import assert_close
from tests.oracles.e3nn_graph import o3, use_float64
from tests.specs import draw_normal

FORMULAS = [
    "i",
    "ij",
    "ij=ji",
    "ij=-ji",
    "ijk",
    "ijk=ikj",
    "ijk=-jik=-ikj",
    "ijk=jki",
    "ijkl=jikl=klij",
    "ijkl=-jikl",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_order_and_signs_are_those_of_e3nn(formula):
    actual = CartesianTensor(formula)
    data, vectors = (
        draw_normal(2, *actual.change_of_basis.shape[1:]),
        draw_normal(actual.change_of_basis.dim() - 1, 2, 3),
    )
    with use_float64():
        expected = io.CartesianTensor(formula)
        product = expected.reduced_tensor_products()
    assert o3.Irreps(str(actual.irreps)) == o3.Irreps(expected)
    irreps = actual.from_cartesian(data)
    assert_close(irreps, expected.from_cartesian(data, product))
    assert_close(actual.to_cartesian(irreps), expected.to_cartesian(irreps, product))
    assert_close(actual.from_vectors(*vectors), product(*vectors))


def test_a_round_trip_keeps_the_symmetric_part():
    symmetric, data = CartesianTensor("ij=ji"), torch.randn(3, 3)
    assert_close(symmetric.to_cartesian(symmetric.from_cartesian(data)), (data + data.T) / 2)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "should start with"),
        ("ii", "different letters"),
        ("abcdefg", "1 to 6"),
        ("ij=jk", "'jk' in 'ij=jk' should be a reordering"),
        ("ij=ji=-ji", "only the zero tensor"),
    ],
)
def test_an_invalid_formula_is_reported(formula, message):
    with pytest.raises(ValueError, match=message):
        CartesianTensor(formula)


def test_a_wrong_shape_is_reported():
    with pytest.raises(ValueError, match=r"data should have the shape \[..., 3, 3\], got \[2, 9\]"):
        CartesianTensor("ij").from_cartesian(torch.ones(2, 9))
