from math import sqrt

import numpy as np
import pytest
import sympy

from gcomp.symbolic.exact import find_exact_matrices
from gcomp.symbolic.fourier import derive_fourier_basis
from gcomp.symbolic.representations import (
    RepresentationSpec,
    create_representation,
    irreps,
    regular,
    trivial,
    vector,
)
from gcomp.symbolic.sharing import count_invariants
from tests.symbolic.groups_under_test import GROUPS

every_group = pytest.mark.parametrize("group", GROUPS.values(), ids=str)


@every_group
def test_representations_are_orthogonal_and_multiply_as_the_group(group):
    for matrices in (r.matrices for r in (regular(group), vector(group), *irreps(group))):
        assert np.abs(matrices @ matrices.swapaxes(1, 2) - np.eye(matrices.shape[1])).max() < 1e-12
        for s in group.generators:
            assert np.abs(matrices @ matrices[s] - matrices[group.products[:, s]]).max() < 1e-12


@every_group
def test_irreps_are_distinct_and_complete(group):
    all_irreps = irreps(group)
    assert all_irreps[0] == trivial(group) and all_irreps[0].is_trivial
    assert all(count_invariants(a, b) == 0 for a in all_irreps for b in all_irreps if a is not b)
    assert sum(r.dim**2 // r.commutant_dim for r in all_irreps) == group.order


def test_irreps_have_real_complex_and_quaternionic_type():
    assert [(r.dim, r.commutant_dim) for r in irreps(GROUPS["p4"])] == [(1, 1), (1, 1), (2, 2)]
    assert [(r.dim, r.commutant_dim) for r in irreps(GROUPS["Q8"])] == [(1, 1)] * 4 + [(4, 4)]


def test_the_order_and_bases_of_irreps_are_pinned():
    p4, p4m = GROUPS["p4"], GROUPS["p4m"]
    signs = [r.matrices[[1, 4], 0, 0].tolist() for r in irreps(p4m)[:4]]
    assert signs == [[1, 1], [1, -1], [-1, 1], [-1, -1]]
    assert irreps(p4m)[4] == vector(p4m) and irreps(p4)[2] == vector(p4)
    assert irreps(p4)[1].character.tolist() == [1, -1, 1, -1]
    assert irreps(GROUPS["p6m"])[4].matrices[1].tolist() == [[0.5, -sqrt(3) / 2], [sqrt(3) / 2, 0.5]]


@pytest.mark.parametrize("name", ["C5", "D5", "D8", "S5", "Q8", "p6m", "pm3m"])
def test_entries_are_exact_numbers_rounded_once(name):
    for r in irreps(GROUPS[name]):
        exact = find_exact_matrices(r.group, r.matrices)
        floats = {entry: float(sympy.N(entry, 40)) for entry in set(exact.flat)}
        assert r.matrices.ravel().tolist() == [floats[entry] for entry in exact.flat]


def test_a_non_homomorphism_has_no_exact_matrices():
    group = GROUPS["D5"]
    assert find_exact_matrices(group, irreps(group)[2].matrices[::-1]) is None


def test_permutation_and_signed_permutation_types_are_detected():
    group = GROUPS["p4m"]
    representations = [trivial(group), regular(group), vector(group), irreps(group)[1], vector(GROUPS["p6m"])]
    assert [r.is_permutation for r in representations] == [True, True, False, False, False]
    assert [r.is_signed_permutation for r in representations] == [True, True, True, True, False]


def test_an_unknown_irrep_is_rejected():
    with pytest.raises(ValueError, match="irreps 0 to 2"):
        create_representation(GROUPS["p4"], RepresentationSpec("irrep", -1))


@every_group
def test_the_fourier_basis_is_orthogonal_and_transforms_as_the_irreps(group):
    for representation in (regular(group), vector(group)):
        copies = derive_fourier_basis(representation)
        basis = np.concatenate([copy.rows for copy in copies])
        basis = basis / np.linalg.norm(basis, axis=1, keepdims=True)
        assert np.abs(basis @ basis.T - np.eye(representation.dim)).max() < 1e-12
        for index, rows in copies:
            if irreps(group)[index].commutant_dim == 1:
                transformed = representation.matrices @ rows.T
                assert np.abs(transformed - rows.T @ irreps(group)[index].matrices).max() < 1e-12
