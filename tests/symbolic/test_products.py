import numpy as np
import pytest
import sympy

from gcomp import symbolic

P4 = symbolic.lattice_group("p4")


def test_the_filter_basis_of_a_lifting_holds_the_rotated_filters():
    basis = symbolic.filter_basis(symbolic.trivial(P4), symbolic.regular(P4), 3)
    filter = np.arange(9.0).reshape(3, 3)
    expanded = np.tensordot(filter.ravel(), basis, 1)[:, 0]
    assert (expanded == [np.rot90(filter, k) for k in range(4)]).all()


def test_a_complex_irrep_lies_once_in_the_regular_representation():
    assert str(symbolic.decompose(symbolic.regular(P4))) == "trivial + irrep(1) + irrep(2)"


def test_the_maps_of_a_set_are_the_identity_and_the_sum_of_the_others():
    points = symbolic.vector(symbolic.symmetric(20))
    assert (symbolic.linear_basis(points, points) == [np.eye(20), 1 - np.eye(20)]).all()


def test_couplings_can_be_made_exact():
    vector = symbolic.Irrep(1, -1)
    (dot,) = symbolic.coupling_basis(vector, vector, symbolic.Irrep(0, 1))
    assert symbolic.exact_array(dot[..., 0]).tomatrix() == sympy.eye(3) / sympy.sqrt(3)


def test_representations_of_different_groups_are_rejected():
    with pytest.raises(symbolic.GroupError, match="one finite group"):
        symbolic.decompose(symbolic.regular(P4), symbolic.Irrep(0, 1))
