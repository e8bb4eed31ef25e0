import numpy as np
import pytest
import torch

from gcomp.symbolic.groups import FiniteGroup, lattice_group
from gcomp.symbolic.representations import regular, vector
from tests.oracles.group_correlation import POINT_GROUPS
from tests.symbolic.groups_under_test import GROUPS


def test_generators_give_the_whole_group():
    orders = {"p1": 1, "p2": 2, "pm": 2, "pmm": 4, "D5": 10, "A5": 60, "Q8": 8, "p6m": 12, "pm3m": 48}
    assert {name: GROUPS[name].order for name in orders} == orders


@pytest.mark.parametrize("group", GROUPS.values(), ids=str)
def test_the_table_of_products_follows_the_matrices(group):
    assert np.array_equal(group.matrices[group.products], group.matrices[:, None] @ group.matrices)
    assert not group.products[range(group.order), group.inverses].any()


@pytest.mark.parametrize("name", ["p4", "p4m"])
def test_elements_are_ordered_by_flip_then_rotation(name):
    assert np.array_equal(lattice_group(name).matrices, POINT_GROUPS[name])


def test_regular_channels_move_as_in_escnn():
    matrices = regular(lattice_group("p4m")).matrices
    assert (matrices[1] @ np.arange(8)).tolist() == [3, 0, 1, 2, 7, 4, 5, 6]
    assert (matrices[4] @ np.arange(8)).tolist() == [4, 7, 6, 5, 0, 3, 2, 1]


@pytest.mark.parametrize("element", range(8))
def test_the_gradient_of_an_image_is_a_vector(element):
    def transform(x):
        return torch.rot90(x.flip(-1) if element >= 4 else x, element % 4, (-2, -1))

    image = torch.randn(6, 8, dtype=torch.float64)
    matrix = torch.tensor(vector(lattice_group("p4m")).matrices[element])
    transformed = torch.einsum("ij,jyx->iyx", matrix, transform(torch.stack(torch.gradient(image))))
    assert torch.equal(transformed, torch.stack(torch.gradient(transform(image))))


@pytest.mark.parametrize("generators", [[[[1, 1], [0, 1]]], [[[2, 1], [1, 1]]], [[[1, 2**20], [0, 1]]]])
def test_an_infinite_group_is_rejected(generators):
    with pytest.raises(ValueError, match="infinite"):
        FiniteGroup.from_matrices("shear", generators)


def test_a_large_group_is_rejected_with_the_limit():
    with pytest.raises(ValueError, match="limit of 256"):
        FiniteGroup.from_permutations("S7", [[1, 2, 3, 4, 5, 6, 0], [1, 0, 2, 3, 4, 5, 6]])


@pytest.mark.parametrize(
    ("build", "generators", "message"),
    [
        (FiniteGroup.from_matrices, [], "one or more generators"),
        (FiniteGroup.from_matrices, [[[1]], [[1, 0], [0, 1]]], "of one size"),
        (FiniteGroup.from_matrices, [[[1, 0], [0]]], "square matrix"),
        (FiniteGroup.from_matrices, [[[0.6, -0.8], [0.8, 0.6]]], "of integers"),
        (FiniteGroup.from_matrices, [[[1, 0], [0, 0]]], "determinant"),
        (FiniteGroup.from_permutations, [[0, 0, 1]], "no permutation"),
        (FiniteGroup.from_permutations, [range(10**6)], "limit of 64"),
    ],
)
def test_invalid_generators_are_reported(build, generators, message):
    with pytest.raises(ValueError, match=message):
        build("bad", generators)


@pytest.mark.parametrize(
    ("name", "order", "index", "matrix"),
    [
        ("p3", 3, 1, ((-1, -1), (1, 0))),
        ("p6", 6, 5, ((1, 1), (-1, 0))),
        ("p6m", 12, 7, ((1, 1), (0, -1))),
        ("p432", 24, 4, ((0, 0, 1), (1, 0, 0), (0, 1, 0))),
        ("pm3m", 48, 24, ((1, 0, 0), (0, 1, 0), (0, 0, -1))),
    ],
)
def test_the_hexagonal_and_cubic_elements_are_pinned(name, order, index, matrix):
    assert (lattice_group(name).order, lattice_group(name).elements[index]) == (order, matrix)
