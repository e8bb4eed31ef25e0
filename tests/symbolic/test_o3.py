import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import sympy
import torch

from gcomp.symbolic.o3 import (
    Irrep,
    clebsch_gordan,
    exact_clebsch_gordan,
    exact_harmonics,
    parse_irreps,
    wigner_d,
)
from tests.oracles.e3nn_graph import o3, use_float64


def test_coefficients_match_e3nn_with_exact_zeros():
    triples = [t for t in product(range(5), repeat=3) if abs(t[0] - t[1]) <= t[2] <= t[0] + t[1]]
    for triple in [*triples, (4, 8, 12), (7, 6, 8)]:
        expected = o3.wigner_3j(*triple, dtype=torch.float64).numpy()
        assert np.abs(clebsch_gordan(*triple) - expected).max() < 1e-14
        assert np.array_equal(clebsch_gordan(*triple) != 0, np.abs(expected) > 1e-14)


def test_exact_coefficients_have_norm_one():
    assert exact_clebsch_gordan(1, 1, 0) == {(i, i, 0): 1 / sympy.sqrt(3) for i in range(3)}
    assert exact_clebsch_gordan(1, 1, 1)[0, 1, 2] == 1 / sympy.sqrt(6)
    assert sum(entry**2 for entry in exact_clebsch_gordan(4, 8, 12).values()) == 1


def test_degrees_outside_the_triangle_are_rejected():
    with pytest.raises(ValueError, match="no degree 3"):
        clebsch_gordan(1, 1, 3)


def test_exact_harmonics_match_e3nn():
    direction = [sympy.Rational(n, 7) for n in (2, -3, 6)]
    values = exact_harmonics(5, direction)
    point = torch.tensor([2, -3, 6], dtype=torch.float64)
    assert np.allclose(np.array(values, float), o3.spherical_harmonics(5, point, True, "component"), 0, 1e-13)
    assert sympy.expand(sum(value**2 for value in values)) == 11


@pytest.mark.parametrize("inversion", [1, -1])
def test_wigner_matrices_match_e3nn(inversion):
    with use_float64():
        matrix = inversion * o3.rand_matrix()
        for degree, parity in product(range(5), (1, -1)):
            expected = o3.Irrep(degree, parity).D_from_matrix(matrix).numpy()
            assert np.abs(wigner_d(Irrep(degree, parity), matrix.numpy()) - expected).max() < 1e-12


def test_irreps_parse_sort_and_multiply_as_in_e3nn():
    type = parse_irreps("2x1e+0x0e + 1o+1y+0o")
    assert str(type) == "2x1e + 0x0e + 1o + 1o + 0o"
    assert list(map(str, sorted({s.representation for s in type.summands}))) == ["0o", "0e", "1o", "1e"]
    assert list(map(str, Irrep(1, -1) * Irrep(2, 1))) == ["1o", "2o", "3o"]


@pytest.mark.parametrize("text", ["1", "0e+", "-1x0e", "2*1o"])
def test_malformed_irreps_are_rejected(text):
    with pytest.raises(ValueError, match="irreps look like"):
        parse_irreps(text)


def test_common_groups_need_neither_sympy_nor_torch():
    code = (
        "import sys; from gcomp.lowering import convolution, coupling, geometry, linear;"
        "from gcomp.symbolic import groups, o3, representations;"
        "representations.irreps(groups.lattice_group('p4m')); o3.clebsch_gordan(2, 2, 2);"
        "assert not {'sympy', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
