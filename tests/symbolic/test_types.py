from gcomp.symbolic.groups import lattice_group
from gcomp.symbolic.o3 import parse_irreps
from gcomp.symbolic.representations import regular, trivial
from gcomp.symbolic.types import FeatureType


def test_a_sum_keeps_its_order_and_merges_equal_neighbours():
    total = parse_irreps("1o + 32x0e + 0x2e") + parse_irreps("64x0e + 1o")
    assert str(total) == "1o + 96x0e + 1o"
    assert (total.dim, total.offsets) == (102, (0, 3, 99))
    assert total.slices[1] == slice(3, 99)


def test_a_factor_multiplies_each_multiplicity():
    group = lattice_group("p4")
    type = FeatureType.of([(1, trivial(group)), (2, regular(group))])
    assert str(type) == "trivial + 2 * regular"
    assert str(3 * type) == "3 * trivial + 6 * regular"
    assert (0 * type).dim == 0
